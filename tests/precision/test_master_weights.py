"""Code that is right in plain fp32 torch is right in half precision, whatever it does to weights and gradients."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from learnkit import Callback, DataLoaders, Learner, accuracy
from learnkit.callbacks import EMA, GradientAccumulation
from learnkit.precision import MixedTraining, exact_weights, set_precision
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, relative, switch
from tests.precision.habits import BY_HAND, DATA, HABITS, LR, Net, plain_loop
from tests.precision.hard_models import Code

TOLERANCE = {"fp16": 0.005, "bf16": 0.03}
HALF = pytest.mark.parametrize("precision", TOLERANCE)


def worst_error(found, truth, start):
    """Of any tensor's change since `start`, so that a weight which should have crept and did not is 100% wrong."""
    errors = [0.0]
    for name, before in start.items():
        if before.is_floating_point():
            changes = [state[name].cpu() - before.cpu() for state in (found, truth)]
            errors.append(relative(*changes) if changes[1].any() else float(changes[0].any()))
    return max(errors)


def reference(name, device="cpu"):
    torch.manual_seed(0)
    model = Net().to(device)
    truth = copy.deepcopy(model)
    plain_loop(truth, HABITS[name](truth) if name else {})
    return model, copy.deepcopy(model.state_dict()), truth.state_dict()


def test_there_are_enough_habits():
    assert len(HABITS) >= 25


@pytest.mark.parametrize("name", HABITS)
def test_ignoring_a_habit_would_be_noticed(name):
    _, start, truth = reference(name)
    assert worst_error(reference(None)[2], truth, start) > 3 * max(TOLERANCE.values())


@HALF
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_in_a_fit(name, precision, device):
    model, start, truth = reference(name, device)
    learn = switch(Learner(DataLoaders(DATA), model, F.cross_entropy, torch.optim.SGD, LR, device=device), precision)
    learn.fit(1, cbs=at(**HABITS[name](model)))
    assert worst_error(model.state_dict(), truth, start) < TOLERANCE[precision]
    assert (learn.pins, learn.recorder.skipped, model.head.weight.element_size()) == ({}, [], 2)


@HALF
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_under_mixed_training(name, precision, device):
    model, start, truth = reference(name, device)
    half = MixedTraining(model, torch.optim.SGD(model.parameters()), precision)
    plain_loop(model, HABITS[name](model), half.backward)
    assert worst_error(model.state_dict(), truth, start) < TOLERANCE[precision]


# These edit the half weights in the first pass, before any gradient has shown that the model is being trained.
BEFORE_THE_FIRST_BACKWARD = {"teacher in forward"}


@HALF
@pytest.mark.parametrize("name", sorted(HABITS.keys() - BEFORE_THE_FIRST_BACKWARD))
def test_a_habit_in_a_loop_that_knows_nothing_of_precision(name, precision, device):
    model, start, truth = reference(name, device)
    set_precision(model, precision)
    plain_loop(model, HABITS[name](model))
    assert worst_error(model.state_dict(), truth, start) < TOLERANCE[precision]


@HALF
def test_validation_scores_weights_that_were_changed_after_training(precision):
    learn = switch(learner(), precision)
    learn.fit(1, cbs=at(after_train=lambda run: [p.data.zero_() for p in run.params]))
    assert learn.recorder.history[0]["valid_loss"] == pytest.approx(torch.tensor(3.0).log().item())


def sixty_steps(model, opt):
    for x, y in (DATA * 3)[:60]:
        F.cross_entropy(model(x.to(model[1].bias.device)), y.to(model[1].bias.device)).backward()
        opt.step()
        opt.zero_grad()
    return model.state_dict()


@HALF
@pytest.mark.parametrize("made", ["before", "after", "in half, used in fp32"])
@pytest.mark.parametrize("optimizer", BY_HAND)
def test_any_optimizer_trains_it_by_hand(optimizer, made, precision, device):
    model, make = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 3)), BY_HAND[optimizer]
    twin, start = copy.deepcopy(model).to(device), copy.deepcopy(model.state_dict())
    learn = learner(model, device=device)
    early = make(model.parameters())
    switch(learn, precision)
    opt = early if made == "before" else make(model.parameters())
    if made == "in half, used in fp32":
        learn.to_fp32()
    assert (
        worst_error(sixty_steps(model, opt), sixty_steps(twin, make(twin.parameters())), start) < TOLERANCE[precision]
    )
    assert {t.dtype for state in opt.state.values() for t in state.values()} == {torch.float32}
    learn.validate()
    assert model[1].weight.dtype == learn.dtype


@HALF
def test_steps_with_no_optimizer(precision):
    def train(model):
        for x, y in DATA:
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 1e-4 * p.grad
            model.zero_grad()
        return model.state_dict()

    model = nn.Linear(8, 3)
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    set_precision(model, precision)
    assert worst_error(train(model), train(twin), start) < TOLERANCE[precision]


@HALF
def test_a_gan_by_hand_steps_one_net_while_the_others_graph_waits(precision):
    def train(nets):
        (generator, critic), noise = nets, torch.Generator().manual_seed(0)
        opts = [torch.optim.SGD(net.parameters(), 0.05) for net in nets]
        for x, _ in DATA:
            fake = generator(torch.randn(16, 1, 8, generator=noise))
            opts[1].zero_grad()
            (F.softplus(-critic(x[:, None])) + F.softplus(critic(fake.detach()))).mean().backward()
            opts[1].step()
            opts[0].zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            opts[0].step()
        return nets.state_dict()

    nets = nn.ModuleList(nn.Sequential(nn.Conv1d(1, 4, 1), nn.Tanh(), nn.Conv1d(4, 1, 1)) for _ in range(2))
    twin, start = copy.deepcopy(nets), copy.deepcopy(nets.state_dict())
    set_precision(nets, precision)
    assert worst_error(train(nets), train(twin), start) < 2 * TOLERANCE[precision]


def test_a_loss_on_the_weights_alone_trains_them():
    model = nn.Linear(8, 3)
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    set_precision(model, "fp16")
    for net in (model, twin):
        opt = torch.optim.Adam(net.parameters(), 1e-5)
        for _ in range(20):
            opt.zero_grad()
            sum(p.square().sum() for p in net.parameters()).backward()
            opt.step()
    assert worst_error(model.state_dict(), twin.state_dict(), start) < 0.005


def test_optimizer_state_is_loaded_unrounded_or_refused():
    learn = learner(opt_func=torch.optim.Adam, splitter=None).to_fp16()
    learn.fit(1)
    saved = copy.deepcopy(learn.opt.state_dict())
    learn.opt.load_state_dict(saved)
    assert_same_bits(learn.opt.state_dict()["state"], saved["state"])
    learn.to_fp16()
    rounded, exact = (torch.optim.Adam(learn.model.parameters()) for _ in range(2))
    rounded.load_state_dict(saved)
    with exact_weights(learn.model):
        exact.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"rounded to fp16.*exact_weights"):
        rounded.step()
    exact.step()
    assert_same_bits(exact.state_dict()["state"], saved["state"])


@pytest.mark.parametrize("fused", [False, True])
def test_torchs_own_scaler_still_skips_an_overflow(fused):
    model, scaler = mlp(norm=False), torch.amp.GradScaler("cpu", 2.0**24)
    set_precision(model, "fp16")
    opt, start = torch.optim.Adam(model.parameters(), fused=fused), copy.deepcopy(model.state_dict())
    for x, y in DATA:
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert scaler.get_scale() < 2**24
    assert 0 < max((t - start[name]).abs().max() for name, t in model.state_dict().items()) < 0.1


@HALF
def test_two_backward_calls_a_step_through_different_heads(precision):
    def train(model, opt, backward):
        for x, y in DATA:
            for head in (model.head, model.other):
                backward(F.cross_entropy(head(model.body(x)), y))
            opt.step()
            model.zero_grad()
        return model.state_dict()

    model = Net()
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    opt, plain = (torch.optim.SGD(net.parameters(), LR) for net in (model, twin))
    found = train(model, opt, MixedTraining(model, opt, precision).backward)
    assert worst_error(found, train(twin, plain, torch.Tensor.backward), start) < TOLERANCE[precision]


@pytest.mark.parametrize("event", ["before_batch", "after_loss"])
@pytest.mark.parametrize("trouble", ["retried", "skipped"])
def test_a_callbacks_gradient_counts_once_in_a_retried_batch_and_not_in_a_skipped_one(trouble, event):
    data, model = batches(*blobs()), Net()
    twin, start, (x, y) = copy.deepcopy(model), copy.deepcopy(model.state_dict()), data[2]
    spoilt = x.clone()
    spoilt[0, 0] = 5000 if trouble == "retried" else torch.nan
    data[2] = spoilt, y
    extra = at(**{event: lambda run: F.cross_entropy(run.model.other(run.model.body(*run.xb)), *run.yb).backward()})
    learn = Learner(DataLoaders(data), model, F.cross_entropy, torch.optim.SGD, LR).to_fp16()
    learn.fit(1, cbs=extra)
    good = data if trouble == "retried" else data[:2] + data[3:]
    Learner(DataLoaders(good), twin, F.cross_entropy, torch.optim.SGD, LR).fit(1, cbs=extra)
    assert (list(learn.pins), learn.recorder.skipped) == ((["<input>"], []) if trouble == "retried" else ([], [2]))
    assert worst_error(model.state_dict(), twin.state_dict(), start) < 0.01


def test_an_input_that_is_being_optimized_gets_true_gradients():
    found = []
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        watch = at(
            before_batch=lambda run: setattr(run, "xb", (run.xb[0].clone().requires_grad_(),)),
            after_backward=lambda run: found.append(run.xb[0].grad),
        )
        switch(Learner(DataLoaders(DATA[:1]), mlp(norm=False)), precision).fit(1, cbs=watch)
    assert relative(*found) < 0.005


def test_a_weight_that_is_used_many_times_is_cast_once():
    def unrolled(m, x):
        with torch.no_grad():  # A copy from here has no graph, and must not serve the calls below.
            m.cell(x)
        for _ in range(20):
            x = m.cell(x).tanh()
        return x

    def count(run):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
            yield

    x, saved, model = torch.randn(4, 8), [], Code(unrolled, cell=nn.Linear(8, 8))
    learn, start = Learner(DataLoaders([(x, x)]), model, F.mse_loss).to_fp16(audit=False), model.cell.weight.clone()
    learn.fit(1, 0.1, cbs=at(around_forward=count))
    assert len({t.data_ptr() for t in saved if t.shape == (8, 8)}) == 1
    assert not torch.equal(model.cell.weight, start)


def test_a_fit_inside_the_users_own_autocast_sees_each_update():
    states = []
    for enabled in (False, True):
        torch.manual_seed(0)
        learn = learner(device="cpu").to_bf16(audit=False)
        with torch.autocast("cpu", enabled=enabled):
            learn.fit(2, 0.05)
        states.append(exact_state(learn))
    torch.testing.assert_close(*states, atol=0.03, rtol=0)


@HALF
def test_state_dict_and_save_pretrained_hold_the_masters_to_the_bit(precision, device):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model, ids, last = BertForMaskedLM(config), torch.randint(20, (8, 5)), {}
    learn = switch(Learner(DataLoaders([{"input_ids": ids, "labels": ids}] * 3), model, device=device), precision)
    note = at(after_step=lambda run: last.update({n: p.detach().clone() for n, p in model.named_parameters()}))
    learn.fit(1, 1e-6, cbs=note)
    assert model.bert.embeddings.word_embeddings.weight.element_size() == 2
    torch.save(model.state_dict(), "weights.pt")
    model.save_pretrained("pretrained")
    assert_same_bits({name: t for name, t in torch.load("weights.pt", "cpu").items() if name in last}, last)
    saved = load_file("pretrained/model.safetensors")
    assert_same_bits({name: saved[name] for name in last}, last)
    assert_same_bits(dict(BertForMaskedLM.from_pretrained("pretrained").named_parameters()), last)
    assert model.bert.embeddings.word_embeddings.weight.element_size() == 2


@HALF
def test_edits_of_a_state_dict_and_of_the_half_weights_both_hold(precision):
    learn, x = switch(learner(nn.Linear(8, 3), splitter=None), precision), torch.ones(1, 8)
    state = learn.model.state_dict()
    before = state["weight"].clone()
    state["weight"].data[0] = 1 / 3
    learn.model.weight.data[1] = 0.25
    state["bias"].zero_()
    assert learn.model(x)[0, :2].tolist() == pytest.approx([8 / 3, 2], rel=0.01)
    state["weight"][1] += 1
    assert learn.model(x)[0, 1] == 10
    assert_same_bits(exact_state(learn)["weight"], torch.stack([x[0] / 3, x[0] * 1.25, before[2]]))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_dropped_learner_is_freed_at_once(precision):
    def fold():
        learn = switch(learner(cbs=[EMA(), GradientAccumulation(32)], metrics=accuracy), precision)
        learn.lr_find(num_it=6, show_plot=False)
        learn.fit_one_cycle(1)
        learn.get_preds(), learn.predict(blobs(1)[0][0]), learn.summary(), learn.load(learn.save("fold"))
        moment = next(iter(learn.opt.state.values()))["exp_avg"]
        return [weakref.ref(part) for part in (learn, learn.model, learn.model[1].weight, learn.opt, moment)]

    fold()  # Torch's lazy imports keep the frames that they were made in.
    gc.collect()
    gc.disable()
    try:
        for _ in range(14):
            assert [ref() for ref in fold()] == [None] * 5
    finally:
        gc.enable()


def test_loaders_outlive_their_learner():
    dls = learner().to_fp16().dls
    assert dls.one_batch()[0].dtype == dls.normalize.mean.dtype == torch.float16


@pytest.mark.parametrize("held", ["as an attribute", "in a closure"])
def test_the_audit_does_not_advance_a_models_own_generator(held):
    states = []
    for audit in (False, True):
        generator = torch.Generator().manual_seed(0)
        noise = Code(lambda m, h, g=generator: h + torch.randn(h.shape, generator=getattr(m, "generator", g)))
        if held == "as an attribute":
            noise.generator = generator
        learn = learner(nn.Sequential(mlp(), noise), device="cpu").to_fp16(audit=audit, loss_scale=256)
        learn.fit(1)
        assert learn.pins == {}
        states.append(generator.get_state())
    assert_same_bits(*states)


def test_the_audit_does_not_repeat_an_edit_of_a_large_weight():
    def forward(m, x):
        m.large.weight.data.mul_(0.5)
        return m.small(x)

    model = Code(forward, small=nn.Linear(8, 3), large=nn.Linear(300, 300).requires_grad_(False))
    start = model.large.weight.clone()
    Learner(DataLoaders(DATA[:2]), model).to_fp16().fit(1)
    assert_same_bits(model.state_dict()["large.weight"], start / 4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lr_find_does_not_advance_a_callbacks_optimizer(precision):
    class Probe(Callback):
        def __init__(self):
            self.head = nn.Linear(3, 3)
            self.opt = torch.optim.Adam([*self.head.parameters(), bare := nn.Parameter(torch.ones(3))])
            self.loss = lambda pred, y: F.cross_entropy(self.head(pred) * bare, y)

        def after_step(self, run):
            self.loss(run.pred.detach(), *run.yb).backward()
            self.opt.step()
            self.opt.zero_grad()

    learn = switch(learner(cbs=(probe := Probe()), device="cpu"), precision)
    learn.fit(1)
    before = copy.deepcopy((probe.opt.state_dict()["state"], probe.opt.param_groups[0]["params"]))
    learn.lr_find(num_it=8, show_plot=False)
    assert_same_bits((probe.opt.state_dict()["state"], probe.opt.param_groups[0]["params"]), before)
