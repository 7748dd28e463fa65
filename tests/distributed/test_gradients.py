"""Two processes take the steps that one would take on both their batches."""

import copy
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

from learnkit import Learner
from learnkit.callbacks import EMA, GradientAccumulation, GradientClip, MixUp
from learnkit.distributed import averaging
from learnkit.distributed.loss_shares import Shares
from tests.distributed.shared import (
    SGD,
    accumulating,
    assert_alike,
    assert_in_step,
    everyone,
    in_order,
    late_all_reduces,
    learner,
    plain_torch,
)
from tests.helpers import at, batches, blobs, exact_state, mlp, switch

TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}


def assert_as_plain_torch(model, x, y, precision="fp32", n_acc=16, loss_func=None, lr=0.05):
    expected = plain_torch(model, batches(x, y, 2 * n_acc) * 2, loss_func, lr)
    learn = switch(Learner(in_order(x, y, 16), model, loss_func or nn.CrossEntropyLoss(), SGD), precision)
    learn.fit(2, lr, cbs=accumulating(n_acc))
    torch.testing.assert_close(exact_state(learn), expected, atol=TOLERANCE[precision], rtol=0)
    assert_in_step(learn)
    return learn


@pytest.mark.parametrize("n_acc", [16, 48])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_two_batches_of_16_are_one_of_32(rank, precision, n_acc):
    # The last batches have 4 rows in one process and 3 in the other.
    assert_as_plain_torch(mlp(norm=False), *blobs(135), precision, n_acc)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_shuffled_fit_is_that_of_one_process(rank, precision, accumulate):
    def fit(learn, n_acc):
        torch.manual_seed(1)
        learn.fit_one_cycle(2, 0.01, cbs=[GradientClip(0.5), *[GradientAccumulation(n_acc)] * accumulate])

    model = mlp(norm=False)
    one, two = (learner(copy.deepcopy(model), precision, bs, opt_func=torch.optim.AdamW) for bs in (32, 16))
    with one.alone():
        fit(one, 64)
    fit(two, 32)
    close = partial(torch.testing.assert_close, atol=TOLERANCE[precision], rtol=0)
    close(exact_state(two), exact_state(one))
    close(two.recorder.losses, one.recorder.losses)
    close(*([record | {"time": 0} for record in learn.recorder.history] for learn in (two, one)))
    assert_in_step(two)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_is_averaged_once(rank, precision):
    learn, local = learner(precision=precision), []
    size = sum(p.numel() for p in learn.model.parameters())
    look = at(after_backward=lambda run: local.append(len(set(everyone(float(run.params[0].grad.sum())))) > 1))
    with late_all_reduces() as sizes:
        learn.fit(1, cbs=look)
    assert (sizes, local) == ([], [False] * 5)
    with late_all_reduces() as sizes:
        learn.fit(1, cbs=[look, GradientAccumulation(48)])
    assert (sizes, local[5:]) == ([size] * 2, [True] * 5)


@pytest.mark.parametrize(
    ("precision", "n_acc", "on_host"),
    [("fp32", 16, True), ("fp32", 16, False), ("fp16", 16, True), ("fp16", 32, False)],
)
@pytest.mark.parametrize("kind", ["ignored", "all ignored in one", "weighted", "sum"])
def test_each_target_has_the_same_weight(rank, kind, precision, n_acc, on_host):
    x, y = blobs(128)
    if "ignored" in kind:
        y[1:100:2] = -100  # Process 1 gets the odd rows.
        y[1:100:16] = 0 if kind == "ignored" else -100
    options = {"weighted": {"weight": torch.tensor([0.2, 1.0, 3.0])}, "sum": {"reduction": "sum"}}.get(kind, {})
    lr = 0.001 if kind == "sum" else 0.05
    model, loss_func = mlp(norm=False), nn.CrossEntropyLoss(**options)
    first_loss = loss_func(model(x[:32]), y[:32]).item()
    with patch("learnkit.distributed.data_parallel.Shares", lambda run, **_: Shares(run, on_host)):
        learn = assert_as_plain_torch(model, x, y, precision, n_acc, loss_func, lr)
    assert learn.recorder.losses[0] == pytest.approx(first_loss, rel=TOLERANCE[precision])
    assert not learn.recorder.skipped and torch.tensor(learn.recorder.losses).isfinite().all()


class Routed(nn.Module):
    """Rows with a large first feature take a layer that the others do not, and one layer is never used."""

    def __init__(self):
        super().__init__()
        self.main, self.rare, self.unused = nn.Linear(8, 3), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        chosen = x[:, :1] > 6
        return self.main(x) + self.rare(x) * chosen if chosen.any() else self.main(x)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.shared, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.reentrant = reentrant

    def forward(self, x):
        return self.last(self.shared(checkpoint(self.shared, self.first(x).tanh(), use_reentrant=self.reentrant)))


class Tied(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table, self.last = nn.Embedding(12, 8, sparse=sparse), nn.Linear(8, 3)
        self.turn = nn.Parameter(torch.ones(8, dtype=torch.complex64))

    def forward(self, x):
        x = self.table(x[:, :3].argmax(1)) + (x.float() * self.turn).real
        return self.last(x) + self.last(x.flip(1))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["routed", "checkpointed", "reentrant", "tied", "sparse"])
def test_models_that_a_plain_wrapper_refuses(rank, name, precision):
    x, y = blobs(96)
    x[[3, 64, 65], 0] = 7.0  # In one process, then in neither, then in both.
    kinds = {"routed": Routed, "checkpointed": partial(Recomputed, False), "reentrant": partial(Recomputed, True)}
    assert_as_plain_torch(kinds.get(name, partial(Tied, name == "sparse"))(), x, y, precision)


def test_a_layer_that_is_never_used_costs_no_late_all_reduce(rank):
    with late_all_reduces() as sizes:
        learner(Routed(), "fp16").fit(1)
    assert sizes == []


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_steady_step_pickles_nothing_and_walks_no_graph(rank, precision):
    def counts(n_batches):
        learn = switch(Learner(in_order(*blobs(32 * n_batches), 16), Routed(), nn.CrossEntropyLoss(), SGD), precision)
        with (
            patch.object(pickle, "dumps", wraps=pickle.dumps) as dumps,
            patch.object(averaging, "graph_nodes", wraps=averaging.graph_nodes) as walks,
        ):
            learn.fit(1, 1e-3)
        return dumps.call_count, walks.call_count

    assert counts(6) == counts(9)


def test_a_parameter_that_no_process_reaches_keeps_no_gradient(rank):
    x, y = blobs(128)
    x[[3, 64, 65], 0] = 7.0  # In one process, then in neither, then in both, then in neither.
    learn, found = Learner(in_order(x, y, 16), Routed(), nn.CrossEntropyLoss(), SGD), []
    layers = learn.model.rare, learn.model.unused
    learn.fit(1, cbs=at(before_step=lambda run: found.append([layer.bias.grad is not None for layer in layers])))
    assert found == [[True, False], [False, False], [True, False], [False, False]]


def test_a_half_export_by_one_process_in_mid_fit_does_not_stop_the_averaging(rank):
    model, (x, y) = mlp(norm=False), blobs(128)
    expected = plain_torch(model, batches(x, y, 32))
    learn = Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD)
    learn.fit(1, 0.05, cbs=at(after_batch=lambda run: (rank, run.iter) == (0, 1) and learn.export(precision="fp16")))
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-5, rtol=0)


def test_the_largest_values_of_all_processes(rank):
    world, nan = learner().world, torch.nan
    found = world.largest(torch.tensor([[rank, -rank], [[1.0, nan][rank], 0.5]]))
    torch.testing.assert_close(found, torch.tensor([[1.0, 0.0], [nan, 0.5]]), equal_nan=True)
    assert world.largest(torch.arange(200) * (1 - 2 * rank) + 2**40).equal(torch.arange(200) + 2**40)


def test_a_backward_pass_of_a_callback_counts(rank):
    x, y = blobs(96)
    again = at(after_backward=lambda run: F.cross_entropy(run.model(*run.xb), *run.yb).backward())
    model = mlp(norm=False)
    expected = plain_torch(model, batches(x, y, 32), lambda pred, y: 2 * F.cross_entropy(pred, y))
    learn = Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD)
    learn.fit(1, 0.05, cbs=again)
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-5, rtol=0)


def test_lbfgs_sees_one_loss(rank):
    model, opt = nn.Linear(8, 3), partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    one, two = (Learner(in_order(*blobs(64), bs), copy.deepcopy(model), F.cross_entropy, opt) for bs in (64, 32))
    with one.alone():
        one.fit(1, 1.0)
    two.fit(1, 1.0)
    torch.testing.assert_close(exact_state(two), exact_state(one), atol=1e-4, rtol=0)
    assert_in_step(two)


def test_switching_and_unfreezing_between_fits(rank):
    torch.manual_seed(rank)
    learn = learner(mlp(), splitter=list, cbs=[EMA(), MixUp()])
    for change in ("freeze", "to_fp16", "unfreeze", "to_bf16", "to_fp32", "freeze", "to_fp16"):
        getattr(learn, change)()
        before = everyone(exact_state(learn))[0]["0.0.weight"]
        learn.fit(1)
        assert_in_step(learn)
        assert exact_state(learn)["0.0.weight"].equal(before) != learn.model[0][0].weight.requires_grad
    assert_alike(learn.get_preds()[0].tolist())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_unfreezing_in_mid_fit(rank, precision):
    learn = learner(precision=precision, splitter=list).freeze()
    before = exact_state(learn)["0.0.weight"]
    with late_all_reduces() as sizes:
        learn.fit(2, cbs=at(after_epoch=lambda run: learn.unfreeze()))
    assert not exact_state(learn)["0.0.weight"].equal(before) and not sizes
    assert_in_step(learn)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_compiled_model(rank, precision):
    model, graphs, (x, y) = mlp(norm=False), [], blobs(96)
    expected = plain_torch(model, batches(x, y, 32))
    learn = switch(Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD), precision)
    learn.compile(backend=lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs))
    with late_all_reduces() as sizes:
        learn.fit(1, 0.05)
    torch.testing.assert_close(exact_state(learn), expected, atol=TOLERANCE[precision], rtol=0)
    assert len(graphs) == 1 and not sizes
    assert_in_step(learn)
