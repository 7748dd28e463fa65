"""What is replayed gives the results of eager code, whatever the step does around it."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from learnkit import DataLoaders, Learner, accuracy
from learnkit.callbacks import EMA, Checkpoint, GradientAccumulation, GradientClip, MixUp
from tests.engine.graphs.twins import Code, counting, data, net, same_as_eager
from tests.helpers import at, batches, blobs, exact_state, throw

pytestmark = pytest.mark.cuda

EAGER = 3  # The first batches of a phase.


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_training_validation_and_get_preds_are_replayed(precision):
    def work(learn):
        learn.fit_one_cycle(2)
        return [row["valid_loss"] for row in learn.recorder.history], learn.get_preds(), learn.validate()

    counts = same_as_eager(net(), work, data(10, 8), precision, metrics=accuracy)
    assert counts.replays >= 2 * (20 - EAGER) + (16 - EAGER) + 2 * (8 - EAGER)
    assert counts.captures == 2 + 1 + 1 + 1


def test_a_few_batches_and_a_tiny_model_are_not_worth_a_capture():
    assert not same_as_eager(net(), lambda learn: learn.get_preds(), data(1, 7)).captures
    assert not same_as_eager(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))).captures


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("cb", [lambda: GradientAccumulation(48), MixUp, GradientClip, lambda: EMA(0.9)])
def test_callbacks(cb, precision):
    def work(learn):
        learn.add_cb(cb()).fit(3)
        return [row["valid_loss"] for row in learn.recorder.history]

    assert same_as_eager(net(), work, data(7, 6), precision).replays >= 2 * (21 - EAGER) + 6


def test_lr_find_and_a_fit_after_it():
    def work(learn):
        sweep = learn.lr_find(num_it=20, show_plot=False, stop_div=False)
        learn.fit(1)
        return sweep.losses

    assert same_as_eager(net(), work).replays >= 2 * (20 + 12 - 2 * EAGER)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_predictions_and_gradients_that_are_kept_stay_as_they_were(precision):
    def work(learn):
        kept = []

        def keep(run):
            kept.append((run.pred, run.loss, run.params[0].grad, run.params[1].grad.detach()[:2], run.xb[0].grad))

        learn.fit(1, cbs=at(before_batch=lambda run: run.xb[0].requires_grad_() is None, before_step=keep))
        return kept

    on_gpu = [(x.cuda(), y.cuda()) for x, y in batches(*blobs(192))]
    dls = DataLoaders([(x.clone(), y) for x, y in on_gpu])
    fresh = at(before_batch=lambda run: setattr(run, "xb", (run.xb[0].detach().clone(),)))
    assert same_as_eager(net(), lambda learn: work(learn.add_cb(fresh)), dls, precision).replays >= 2 * (12 - EAGER)


def sam(run):
    if run.backward(run.compute_loss(run.forward())):
        with torch.no_grad():
            before = [p.clone() for p in run.params]
            for p in run.params:
                p += 0.05 * p.grad / (p.grad.norm() + 1e-9)
        run.opt.zero_grad()
        run.backward(run.compute_loss(run.forward()))
        with torch.no_grad():
            for p, old in zip(run.params, before, strict=True):
                p.copy_(old)
        run.update()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sharpness_aware_steps(precision):
    assert same_as_eager(net(), precision=precision, step=sam).replays >= 4 * (12 - EAGER)


def test_an_optimizer_with_a_closure():
    options = {"opt_func": lambda params, lr: torch.optim.LBFGS(params, lr, max_iter=3), "lr": 0.1}
    assert same_as_eager(net(p=0), dls=data(4), precision="fp32", **options).replays >= 10


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_encoder_that_is_called_twice_is_eager_and_the_head_is_replayed(precision):
    model = Code(lambda m, x: m.head(m.encoder(x) * m.encoder(x.flip(1))), encoder=net(out=8), head=net())
    assert same_as_eager(model, precision=precision).replays == 2 * (12 - EAGER)


def test_an_encoder_is_also_called_without_gradients():
    def twice(m, x):
        with torch.no_grad():
            first = m.encoder(x * 2)
        second = m.encoder(x)
        with torch.no_grad():
            return_to = m.encoder(x * 3)
        return second + first - return_to

    assert same_as_eager(Code(twice, encoder=net())).replays >= 3 * (12 - EAGER - 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("penalty_every", [0, 1, 7])
def test_a_gan(penalty_every, precision):
    def step(run):
        (real,), gan = run.xb, run.model
        fake = gan.generator(torch.randn_like(real))
        loss = F.softplus(gan.critic(fake.detach())).mean() + F.softplus(-gan.critic(real)).mean()
        if penalty_every and run.iter % penalty_every == 0:
            real = real.detach().requires_grad_()
            (slope,) = torch.autograd.grad(gan.critic(real).sum(), real, create_graph=True)
            loss = loss + slope.square().mean()
        run.update(loss, "critic")
        run.update(F.softplus(-gan.critic(fake)).mean(), "generator")

    gan = nn.ModuleDict({"generator": net(out=8), "critic": net(out=1)})
    optimizers = dict.fromkeys(gan, torch.optim.Adam)
    assert same_as_eager(gan, precision=precision, step=step, opt_func=optimizers).replays >= 2 * (12 - EAGER)


def normalized():
    return nn.Sequential(spectral_norm(nn.Linear(8, 16)), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 3))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [net, normalized])
@pytest.mark.parametrize("when, replays", [(range(99), 0), ([8], 2 * (20 - EAGER - 2))])
def test_a_second_backward_pass_for_one_call(when, replays, make, precision):
    def work(learn):
        found = []

        def look(run):
            if run.iter in when:
                found.append(torch.autograd.grad(run.loss * 64, run.params, retain_graph=True))

        learn.fit(1, cbs=at(after_loss=look))
        return found

    model = make()
    counts = same_as_eager(model, work, data(20), precision)
    assert counts.replays >= replays and (replays or make is normalized or not counts.captures)


@pytest.mark.parametrize("make", [net, normalized])
def test_a_penalty_on_gradients_that_comes_after_the_capture(make):
    """That batch's sums are made in another order."""

    def penalize(run):
        if run.iter == 8:
            slopes = torch.autograd.grad(run.loss, run.params, create_graph=True)
            run.loss = run.loss + 10 * sum(slope.square().sum() for slope in slopes)

    model, ends = make().state_dict(), []
    for cuda_graphs, cbs in [(False, ()), (False, at(after_loss=penalize)), (None, at(after_loss=penalize))]:
        learn = Learner(data(), make(), opt_func=torch.optim.SGD, lr=0.1, device="cuda", cuda_graphs=cuda_graphs)
        learn.model.load_state_dict(model)
        torch.manual_seed(0)
        with counting() as counts:
            learn.fit(1, cbs=cbs)
        ends.append(exact_state(learn))
    assert counts.replays >= 10 and not torch.allclose(ends[0]["4.weight"], ends[1]["4.weight"], atol=1e-2)
    torch.testing.assert_close(ends[2], ends[1], atol=1e-5, rtol=1e-5)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = net(out=8), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        features = self.body(x)
        return {"first": self.first(features), "second": self.second(features), "features": features, "n": len(x)}


@pytest.mark.parametrize("joins_at", [0, 8, 99])
def test_an_output_that_the_loss_does_not_use_gives_no_gradient(joins_at):
    def step(run):
        pred = run.model(*run.xb)
        run.update(F.cross_entropy(pred["first"] + (pred["second"] if run.iter >= joins_at else 0), *run.yb))

    model = TwoHeads()
    counts = same_as_eager(model, dls=data(16), cuda_graphs=True, step=step, wd=0.5)
    assert counts.replays >= 2 * (16 - EAGER - 3)
    assert exact_state(counts.learn)["second.weight"].equal(model.second.weight) == (joins_at == 99)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_input_that_is_used_both_inside_and_outside(precision):
    def residual(m, x):
        x = m.stem(x)[:, None]
        return (m.layer(x) + x * x).relu_()[:, 0, :3]

    model = Code(residual, stem=nn.Linear(8, 8), layer=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    assert same_as_eager(model, precision=precision).replays == 2 * (12 - EAGER)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("vouched", [None, True])
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_activation_checkpointing(p, vouched, reentrant):
    def forward(m, x):
        return m.head(checkpoint(m.body, m.stem(x), use_reentrant=reentrant))

    model = Code(forward, stem=nn.Linear(8, 8), body=net(out=8, p=p), head=net(p=p))
    assert same_as_eager(model, dls=data(16), precision="fp32", cuda_graphs=vouched).replays >= 2 * (16 - 2 * EAGER - 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("p", [0.0, 0.2])
def test_recurrent_layers(p, precision):
    def forward(m, x):
        return m.head(m.lstm(x.view(-1, 4, 2))[0][:, -1])

    model = Code(forward, lstm=nn.LSTM(2, 8, 2, batch_first=True, dropout=p), head=nn.Linear(8, 3))
    replays = same_as_eager(model, precision=precision, cuda_graphs=True).replays
    assert replays == 0 if p else replays >= 2 * (12 - EAGER)


def test_a_parameter_that_forward_updates_is_updated_once_a_batch():
    def forward(m, x):
        m.teacher.weight.data.lerp_(m.student[0].weight.data, 0.1)
        return m.student(x) + m.teacher(x)[:, :3]

    model = Code(forward, student=net(), teacher=nn.Linear(8, 16).requires_grad_(False))
    assert same_as_eager(model, precision="fp32", cuda_graphs=True).replays == 2 * (12 - EAGER)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("when", [range(99), [2], [8]])
@pytest.mark.parametrize("how", ["hook", "retain_grad", "grad", "grad with a weight's"])
def test_the_gradient_of_an_output_that_feeds_another(how, when, precision):
    def work(learn):
        kept, found, batch = [], [], [0]

        def forward(m, x):
            output = m.heads(x)
            kept[:] = [output["features"]]
            if how == "hook" and batch[0] in when and kept[0].requires_grad:
                kept[0].register_hook(lambda grad: -grad)
            return output["first"] + output["features"][:, :3]

        def look(run):
            if how == "retain_grad" and run.iter in when:
                kept[0].retain_grad()
            elif how.startswith("grad") and run.iter in when:
                wanted = kept if how == "grad" else [*kept, run.params[0]]
                found.append(torch.autograd.grad(run.loss, wanted, retain_graph=True))

        def keep(run):
            batch[0] += 1
            found.extend(t.grad for t in kept if t.retains_grad)

        learn.model.code = forward
        learn.fit(1, cbs=at(after_loss=look, after_batch=keep))
        return found

    counts = same_as_eager(Code(None, heads=TwoHeads()), work, precision=precision, cuda_graphs=TwoHeads)
    if how == "grad with a weight's" and len(when) > 1:  # Each call has two backward passes, also in the parts.
        assert not counts.captures
    else:
        assert counts.replays >= 10


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_update_of_one_optimizer_is_no_look_at_an_inner_output(precision):
    def step(run):
        output = run.model.heads(*run.xb)
        run.update(F.cross_entropy(output["first"] + run.model.other(output["features"]), *run.yb), "heads")
        run.update(F.cross_entropy(run.model.other(*run.xb), *run.yb), "other")

    model = nn.ModuleDict({"heads": TwoHeads(), "other": nn.Linear(8, 3)})
    options = {"step": step, "opt_func": dict.fromkeys(model, torch.optim.Adam), "cuda_graphs": TwoHeads}
    counts = same_as_eager(model, precision=precision, **options)
    assert counts.replays >= 2 * (12 - EAGER) and counts.captures == 2


@pytest.mark.parametrize("fault", ["overflow", "pin", "skip"])
def test_a_fault_at_step_50(fault):
    def spoil(run):
        if run.iter == 50 and fault == "overflow":
            run.cbs[-2].half_settings.scaler.scale = 2.0**40
        elif run.iter == 50:
            run.xb = (run.xb[0] * (1e5 if fault == "pin" else torch.nan),)

    def work(learn):
        learn.fit(1, cbs=at(before_batch=spoil))
        assert (bool(learn.pins), learn.recorder.skipped) == (fault == "pin", [50] * (fault == "skip"))
        return learn.recorder.loss_scales

    assert same_as_eager(net(), work, data(60)).replays >= 2 * (60 - 2 * EAGER)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_at_step_51(precision):
    def work(learn):
        if learn.cuda_graphs is None:
            with pytest.raises(KeyboardInterrupt):
                stop = at(before_batch=throw(KeyboardInterrupt, lambda run: run.step == 52))
                learn.fit(1, cbs=[Checkpoint("run.pth", every=17), stop])
            resumed = []
            learn.fit(1, cbs=[Checkpoint("run.pth", every=17), at(before_batch=lambda run: resumed.append(run.step))])
            assert resumed[0] in (51, 52)
        else:
            learn.fit(1)

    assert same_as_eager(net(), work, data(60), precision).replays >= 2 * (60 - 2 * EAGER)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_bad_id_in_a_replay_is_named_and_spares_the_gpu(shift, precision):
    rows = batches(torch.randint(9, (160, 4)), torch.randint(3, (160,)))
    rows[8][0][0, 0] = 77
    parts = {"embedding": nn.Embedding(10, 2), "head": net()}
    model = Code(lambda m, x: m.head(m.embedding(x + 1 if shift else x).flatten(1)), **parts)
    learn = getattr(Learner(DataLoaders(rows), model, device="cuda", cuda_graphs=True), f"to_{precision}")()
    with counting() as counts, pytest.raises(ValueError, match=f"given the id {77 + shift}"):
        learn.fit(1)
    assert counts.replays >= 2 * (8 - EAGER) and torch.ones(1, device="cuda").item() == 1
    if not shift:  # It was found on the host, before any step with it.
        assert len(learn.recorder.losses) == 8


def test_nothing_is_captured_while_another_thread_predicts():
    other = Learner(data(1, 1), net(), device="cuda")
    inside, done = threading.Event(), threading.Event()
    wait = at(before_batch=lambda run: (inside.set(), done.wait()))
    thread = threading.Thread(target=other.get_preds, kwargs={"cbs": wait})
    learn, captures = Learner(data(), net(), device="cuda"), []

    def meet(run):
        captures.append(counts.captures)
        if run.iter == 0:
            thread.start(), inside.wait()
        elif run.iter == 7:
            done.set(), thread.join()

    with counting() as counts:
        learn.fit(1, cbs=at(after_batch=meet))
    assert captures == [0] * 8 + [2] * 4


def test_a_callback_predicts_and_copies_the_model_in_mid_fit():
    def work(learn):
        found = []

        def look(run):
            if run.iter == 6 and run.training:
                found.append((learn.get_preds(), copy.deepcopy(run.model).eval()(run.xb[0]), run.model(*run.xb)))

        learn.fit(1, cbs=at(after_step=look))
        return found

    def step(run):
        run.update(run.compute_loss(run.forward()))

    for options in ({}, {"step": step}):
        assert same_as_eager(net(), work, data(12, 8), **options).replays >= 2 * (12 - EAGER - 3)


def test_compiled_blocks_are_replayed():
    def work(learn):
        learn.compile(backend="aot_eager").fit(1)

    model = nn.Sequential(net(out=8), net(out=8), net(out=8), nn.Linear(8, 3))
    assert same_as_eager(model, work).replays == 2 * (12 - EAGER)
