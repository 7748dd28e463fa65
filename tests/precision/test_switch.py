"""to_fp16, to_bf16 and to_fp32, beside everything else that users do to a model."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import DataLoaders, Learner, to_half
from learnkit.callbacks import MixedPrecision
from tests.helpers import assert_same_bits, at, blobs, exact_state, learner, mlp, switch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
HALF = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def check_all_agree(learn, precision, masters=True):
    dtype = DTYPES[precision]
    assert learn.precision == precision
    assert learn.model[0][0].weight.dtype == learn.model[1].bias.dtype == dtype
    assert learn.model[0][1].weight.dtype == learn.model[0][1].running_var.dtype == torch.float32
    assert learn.dls.normalize.mean.dtype == learn.dls.normalize.std.dtype == dtype
    for dl in (learn.dls.train, learn.dls.valid, learn.dls.test_dl(blobs(4)[0])):
        assert next(iter(dl))[0].dtype == dtype
    assert sum(isinstance(cb, MixedPrecision) for cb in learn.cbs) == (precision != "fp32")
    assert {p for group in learn.opt.param_groups for p in group["params"]} == set(learn.model.parameters())
    if masters:
        assert {t.dtype for t in learn.model.state_dict().values() if t.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("order", list(itertools.permutations(DTYPES)), ids="-".join)
def test_model_loaders_and_stats_switch_together_and_lose_no_bit(order, device):
    learn = learner(device=device)
    learn.fit(1)
    before, originals = exact_state(learn), list(learn.model.parameters())
    mean, moments = learn.dls.normalize.mean.clone(), copy.deepcopy(learn.opt.state_dict()["state"])
    for precision in (*order, "fp32"):
        assert switch(learn, precision) is learn
        check_all_agree(learn, precision)
        assert list(learn.model.state_dict()) == list(before)
    assert all(a is b for a, b in zip(learn.model.parameters(), originals, strict=True))
    assert_same_bits(dict(learn.model.state_dict()), before)
    assert_same_bits((learn.dls.normalize.mean, learn.opt.state_dict()["state"]), (mean, moments))


def test_every_verb_agrees_before_and_after_the_switch(device):
    learn, x = learner(device=device), blobs(10, seed=1)[0]
    early = learn.dls.test_dl(x)
    learn.to_fp16().fit(2, 1e-2)
    late = learn.dls.test_dl(x)

    def results():
        assert learn.show_results().axes
        probs = [learn.get_preds(dl)[0] for dl in (None, early, late)] + [learn.predict(x[0])[2]]
        assert {p.dtype for p in probs} == {torch.float32}
        return probs, learn.validate()

    half = results()
    learn.to_fp32()
    torch.testing.assert_close(half, results(), atol=1e-2, rtol=0)
    assert_same_bits(half[0][1], half[0][2])


BY_HAND = {
    "float": (lambda learn: learn.model.float(), "fp32"),
    "half": (lambda learn: learn.model.half(), "fp16"),
    "bfloat16": (lambda learn: learn.model.bfloat16(), "bf16"),
    "type": (lambda learn: learn.model.type(torch.HalfTensor), "fp16"),
    "to": (lambda learn: learn.model.to("cpu", torch.float16), "fp16"),
    "to cpu": (lambda learn: learn.model.to("cpu"), None),
    "part float": (lambda learn: learn.model[0].float(), None),
    "part half": (lambda learn: learn.model[1].half(), None),
    "norm half": (lambda learn: learn.model[0][1].half(), None),
}


@pytest.mark.parametrize("start", DTYPES)
@pytest.mark.parametrize("cast", BY_HAND)
def test_casts_by_hand_lose_nothing(cast, start):
    learn = switch(learner(device="cpu"), start)
    learn.fit(1)
    before, (act, precision) = exact_state(learn), BY_HAND[cast]
    act(learn)
    assert learn.model(blobs(4)[0]).dtype == torch.float32
    learn.validate()
    check_all_agree(learn, precision or start)
    assert_same_bits(exact_state(learn), before)
    learn.fit(1)
    assert not torch.equal(exact_state(learn)["1.weight"], before["1.weight"])


@pytest.mark.parametrize("precision", DTYPES)
def test_to_half_added_by_hand_changes_no_result(precision):
    learn = switch(learner(), precision)
    before = learn.get_preds()
    learn.dls.valid.add_tfm(to_half)
    assert_same_bits(learn.get_preds(), before)


def test_the_callback_is_the_switch():
    results = []
    for make in (lambda: learner().to_fp16(), lambda: learner(cbs=[MixedPrecision()]), learner):
        torch.manual_seed(0)
        learn = make()
        for_one_call = learn.precision == "fp32"
        dtypes = set()
        latest = []
        learn.model[0][2].register_forward_hook(lambda module, args, out, latest=latest: latest.append(out.dtype))
        spy = at(after_batch=lambda run, dtypes=dtypes, latest=latest: dtypes.add(latest[-1]))
        learn.fit(1, cbs=[spy, *[MixedPrecision()] * for_one_call])
        assert dtypes == {torch.float16}
        check_all_agree(learn, "fp32" if for_one_call else "fp16")
        results.append(exact_state(learn))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])
    check_all_agree(learner().to_fp16().remove_cb(MixedPrecision), "fp32")


def test_a_second_switch_does_nothing():
    learn = learner().to_fp16(loss_scale=64)
    weight, cbs = learn.model[1].weight, list(learn.cbs)
    learn.to_fp16()
    assert learn.model[1].weight is weight
    assert learn.cbs == cbs


def test_frozen_weights_keep_their_bits_then_move(device):
    learn = learner(device=device).freeze().to_fp16()
    start = exact_state(learn)
    learn.fit(1)
    frozen = exact_state(learn)
    assert torch.equal(frozen["0.0.weight"], start["0.0.weight"])
    assert not torch.equal(frozen["1.weight"], start["1.weight"])
    learn.unfreeze().fit(1)
    assert not torch.equal(exact_state(learn)["0.0.weight"], start["0.0.weight"])
    assert torch.equal(learn.model[0][0].weight.cpu(), exact_state(learn)["0.0.weight"].half())


EDITS = {
    "load_state_dict": lambda head: head.load_state_dict(
        {k: torch.full(v.shape, 0.5) for k, v in head.state_dict().items()}
    ),
    "init": lambda head: nn.init.constant_(head.weight, 0.5),
    "data in place": lambda head: head.weight.data.fill_(0.5),
    "data assigned": lambda head: setattr(head.weight, "data", torch.full((3, 16), 0.5)),
    "new parameter": lambda head: setattr(head, "weight", nn.Parameter(torch.full((3, 16), 0.5))),
    "state_dict": lambda head: nn.init.constant_(head.state_dict()["weight"], 0.5),
    "state_dict data": lambda head: head.state_dict()["weight"].data.fill_(0.5),
}


@HALF
@pytest.mark.parametrize("edit", EDITS)
def test_edits_to_the_half_model_hold(edit, precision):
    learn = switch(learner(device="cpu"), precision)
    learn.fit(1)
    body = exact_state(learn)["0.0.weight"]
    EDITS[edit](learn.model[1])
    learn.fit(1, lr=0.0)
    assert learn.model[1].weight.dtype == DTYPES[precision]
    assert (learn.to_fp32().model[1].weight == 0.5).all()
    assert_same_bits(learn.model[0][0].weight.data, body)


def test_an_fp32_state_dict_reaches_the_masters_unrounded():
    learn, other = learner().to_fp16(), mlp()
    learn.model.load_state_dict(other.state_dict())
    learn.model.load_state_dict(learn.model.state_dict())
    assert_same_bits(exact_state(learn), dict(other.state_dict()))


def test_a_new_head_is_converted_and_trained_and_the_body_keeps_its_moments():
    learn = learner().to_fp16()
    learn.fit(1)
    learn.model[1] = nn.Linear(16, 3).to(learn.device)
    start = learn.model[1].weight.detach().cpu().clone()
    learn.fit(1)
    check_all_agree(learn, "fp16")
    assert not torch.equal(exact_state(learn)["1.weight"], start)
    assert [int(learn.opt.state[p]["step"]) for p in learn.model.parameters()] == [10, 10, 10, 10, 5, 5]


@pytest.mark.parametrize("through_data", [False, True])
def test_a_callback_that_clamps_the_weights_clamps_the_masters(through_data):
    def clamp(run):
        with torch.no_grad():
            for p in run.model.parameters():
                (p.data if through_data else p).clamp_(-0.125, 0.125)

    largest = []
    learn = learner().to_fp16()
    spy = at(before_step=lambda run: largest.append(max(float(p.detach().abs().max()) for p in run.params)))
    learn.fit(2, 0.1, cbs=[at(after_step=clamp), spy])
    assert max(largest[1:]) == pytest.approx(0.125, abs=1e-4)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: (torch.save(model, f := io.BytesIO()), f.seek(0), torch.load(f, weights_only=False))[2],
    "the same model": lambda model: model,
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_a_half_model_is_whole(how):
    learn = learner().to_fp16(keep_fp32=["0.2"])
    learn.fit(1)
    before = exact_state(learn)
    other = learner(COPIES[how](learn.model))
    check_all_agree(other, "fp16")
    assert other.pins == learn.pins
    assert_same_bits(exact_state(other), before)
    other.fit(1)
    assert not torch.equal(exact_state(other)["1.weight"], before["1.weight"])
    assert_same_bits(exact_state(learn), exact_state(other) if how == "the same model" else before)


def test_a_part_of_a_half_model_can_be_reused():
    learn = learner().to_fp16()
    before = exact_state(learn)["0.0.weight"]
    other = learner(nn.Sequential(copy.deepcopy(learn.model[0]), nn.Linear(16, 3)))
    assert_same_bits(exact_state(other)["0.0.weight"], before)
    other.to_fp16().fit(1)
    check_all_agree(other, "fp16")


def test_two_learners_share_one_dataloaders():
    dls = DataLoaders.from_arrays(*blobs(), normalize=True)
    half, full = Learner(dls, mlp()).to_fp16(), Learner(dls, mlp())
    check_all_agree(half, "fp16")
    check_all_agree(full, "fp32")
    assert dls.one_batch()[0].dtype == torch.float32


def test_an_optimizer_made_from_the_half_weights_gets_the_masters():
    learn = learner().to_fp16()
    learn.opt = torch.optim.SGD(learn.model.parameters(), lr=0.25)
    learn.fit(1)
    check_all_agree(learn, "fp16")
    assert set(learn.recorder.lrs) == {0.25}


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_model_that_arrives_half(dtype, precision):
    learn = learner(mlp().to(dtype))
    check_all_agree(learn, precision, masters=False)
    learn.fit(3, 1e-2)
    check_all_agree(learn, precision)
    assert learn.recorder.losses[-1] < learn.recorder.losses[0]


def test_a_float64_model_trains_in_float64_until_it_is_switched(capsys):
    x, y = blobs()
    learn = Learner(DataLoaders(DataLoader(TensorDataset(x, y), 16)), mlp().double(), device="cpu")
    learn.fit(1)
    assert learn.model[1].weight.dtype == learn.get_preds(learn.dls.train)[0].dtype == torch.float64
    learn.to_fp16().fit(1)
    assert "was float64" in capsys.readouterr().out
    assert learn.model[1].weight.dtype == torch.float16
    assert learn.recorder.history[0]["train_loss"] < 1.2


@pytest.mark.cuda
def test_masters_that_are_not_being_trained_wait_in_host_memory():
    learn = learner(nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 3)), device="cuda")
    weights, before = sum(p.numel() * 4 for p in learn.model.parameters()), torch.cuda.memory_allocated()
    learn.freeze().to_fp16()
    assert before - torch.cuda.memory_allocated() > 0.45 * weights
    learn.fit(1)
    assert all(t.is_cpu for t in learn.model.state_dict().values())
    assert all(p.is_cuda for p in learn.to_fp32().model.parameters())
