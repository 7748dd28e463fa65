"""Accumulation and clipping, against one big batch in plain torch."""

import copy
from functools import partial
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import CancelBatchException, CancelStepException, DataLoaders, Learner
from learnkit.callbacks import EMA, GradientAccumulation, GradientClip, MixedPrecision, ParamScheduler, SchedCos
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp, relative, switch, throw

both = pytest.mark.parametrize("precision", ["fp32", "fp16"])
TOLERANCE = {"fp32": 1e-5, "fp16": 1e-2}


def flat(tensors):
    return torch.cat([t.detach().cpu().flatten() for t in tensors])


def steps_of(model, data, loss_func, precision, cbs, device="cpu"):
    """The gradient of each step, at weights that do not move."""
    found = []
    learn = Learner(DataLoaders(data), copy.deepcopy(model), loss_func, torch.optim.SGD, device=device)
    spy = at(before_step=lambda run: found.append(flat(p.grad for p in run.params)))
    switch(learn, precision).fit(1, 0.0, cbs=[*cbs, spy])
    return found, learn


def big_batch(model, data, loss_func):
    x, y = (torch.cat(column) for column in zip(*data, strict=True))
    return flat(torch.autograd.grad(copy.deepcopy(loss_func).cpu()(model(x), y), list(model.parameters())))


@both
@pytest.mark.parametrize(
    ("norm_type", "max_norm", "applied"), [(2, 1, [0.6, 0.8]), (torch.inf, 2, [1.5, 2]), (2, 9, [3, 4])]
)
def test_the_true_gradient_is_clipped(precision, norm_type, max_norm, applied, device):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = [(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 1))]
    learn = Learner(DataLoaders(data), model, lambda pred, y: pred.sum(), torch.optim.SGD, device=device)
    if precision == "fp16":
        learn.to_fp16(loss_scale=1024)
    learn.fit(1, 1.0, cbs=GradientClip(max_norm, norm_type))
    assert (-exact_state(learn)["weight"][0]).tolist() == pytest.approx(applied, rel=1e-5)


@both
def test_sparse_gradients_are_accumulated_and_clipped(precision):
    model = nn.Embedding(5, 3, sparse=True)
    data = batches(torch.tensor([0, 0, 1, 0]), torch.tensor([1, 1, 2, 0]), 2)
    dense = nn.Embedding.from_pretrained(model.weight.clone(), freeze=False)
    truth = big_batch(dense, data, nn.CrossEntropyLoss())
    learn = switch(Learner(DataLoaders(data), model, nn.CrossEntropyLoss(), torch.optim.SGD), precision)
    learn.fit(1, 1.0, cbs=[GradientAccumulation(4), GradientClip(0.1)])
    moved = flat([dense.weight - exact_state(learn)["weight"]])
    assert relative(moved, 0.1 * truth / truth.norm()) < TOLERANCE[precision]


@both
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("sizes", "n_acc", "windows"),
    [([1] * 8, 8, [8]), ([4, 4, 4, 4, 3], 12, [3, 2]), ([1, 7, 2, 9, 2], 8, [2, 2, 1]), ([8, 8], 4, [1, 1])],
)
def test_each_step_is_that_of_the_big_batch(precision, reduction, sizes, n_acc, windows, device):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))  # Rounding could tip a ReLU over.
    loss_func = nn.CrossEntropyLoss(reduction=reduction)
    data = batches(*blobs(sum(sizes)), sizes)
    found, learn = steps_of(model, data, loss_func, precision, [GradientAccumulation(n_acc)], device)
    assert learn.recorder.losses == pytest.approx([loss_func(model(x), y).item() for x, y in data], rel=1e-2)
    for step, n in zip(found, windows, strict=True):
        window, data = data[:n], data[n:]
        assert relative(step, big_batch(model, window, loss_func)) < TOLERANCE[precision]


@both
@pytest.mark.parametrize("counts", [(10, 100), (100, 10), (1, 4000), (0, 4000, 7), (50, 0)])
@pytest.mark.parametrize("weight", [None, [1e-5, 2e-5, 9e-5], [1e4, 1.0, 30.0]])
def test_batches_count_by_their_counted_targets(precision, counts, weight, device):
    model, data = nn.Conv1d(4, 3, 1), []
    for count in counts:
        y = torch.randint(3, (1, 4000))
        y[:, count:] = 255
        data.append((torch.randn(1, 4, 4000), y))
    loss_func = nn.CrossEntropyLoss(weight and torch.tensor(weight), ignore_index=255)
    (step,), _ = steps_of(model, data, loss_func, precision, [GradientAccumulation(len(counts))], device)
    assert relative(step, big_batch(model, data, loss_func)) < TOLERANCE[precision]


@both
def test_a_partial_that_sums_is_not_averaged(precision):
    model, data = mlp(norm=False), batches(*blobs(8), 2)
    (step,), _ = steps_of(model, data, partial(F.cross_entropy, reduction="sum"), precision, [GradientAccumulation(8)])
    assert relative(step, big_batch(model, data, nn.CrossEntropyLoss(reduction="sum"))) < TOLERANCE[precision]


def test_a_bad_batch_costs_only_itself():
    model, loss_func, data = mlp(norm=False), nn.CrossEntropyLoss(), batches(*blobs(12), 4)
    bad = (torch.full((4, 8), torch.nan), data[0][1])
    (step,), _ = steps_of(model, [*data[:2], bad, data[2]], loss_func, "fp16", [GradientAccumulation(12)])
    assert relative(step, big_batch(model, data, loss_func)) < 1e-2


@both
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("signal", "kept"), [(CancelStepException, slice(2, 4)), (CancelBatchException, slice(3))])
def test_a_cancelled_step_clears_the_sum_and_a_cancelled_batch_keeps_it(precision, first, signal, kept):
    model, loss_func, data = mlp(norm=False), nn.CrossEntropyLoss(), batches(*blobs(16), 4)
    cbs = [at(prepare_grads=throw(signal, lambda run: run.iter == 1)), GradientAccumulation(8)]
    found, _ = steps_of(model, data, loss_func, precision, cbs if first else cbs[::-1])
    assert relative(found[0], big_batch(model, data[kept], loss_func)) < TOLERANCE[precision]


@both
def test_another_callbacks_loss_weight_holds(precision):
    model, loss_func, data = mlp(norm=False), nn.CrossEntropyLoss(), batches(*blobs(8), 4)
    halve = at(before_batch=lambda run: setattr(run, "loss_weight", 0.5))
    (step,), _ = steps_of(model, data, loss_func, precision, [GradientAccumulation(8), halve])
    assert relative(2 * step, big_batch(model, data, loss_func)) < TOLERANCE[precision]


def test_every_order_gives_the_same_bits():
    model, data = mlp(), batches(*blobs(40), 4)
    makers = [
        lambda: MixedPrecision(loss_scale=2.0**17, growth_interval=1, audit=False),
        lambda: GradientAccumulation(8),
        lambda: GradientClip(0.5),
        lambda: ParamScheduler({"lr": SchedCos(0.05, 0.001)}),
        lambda: EMA(0.9),
    ]
    results = []
    for order in permutations(makers):
        learn = Learner(DataLoaders(data, data[:1]), copy.deepcopy(model), cbs=[make() for make in order])
        learn.fit(2)
        results.append((exact_state(learn), learn.get_preds()[0], learn.recorder.skipped))
        assert_same_bits(results[-1], results[0])
    assert 3 <= len(results[0][2]) < 10 and max(results[0][2]) >= 10


@pytest.mark.parametrize("make", [lambda: GradientAccumulation(0), lambda: GradientClip(0), lambda: GradientClip(-1)])
def test_invalid_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize("cb", [GradientAccumulation, GradientClip])
def test_lbfgs_is_refused(cb):
    with pytest.raises(ValueError, match="LBFGS"):
        Learner(DataLoaders(batches(*blobs())), mlp(), opt_func=torch.optim.LBFGS).fit(1, cbs=cb)
