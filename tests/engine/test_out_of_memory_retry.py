"""A batch that runs out of GPU memory runs again once the caches are released, with the bits of one that did not."""

import random
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit._utils.memory import caches
from learnkit.callbacks import GradientAccumulation, MixUp
from tests.engine.test_compile import replaying
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, switch, throw
from tests.memory_limit import limited_to, peak_of

pytestmark = pytest.mark.cuda


class Ballast:
    """A cache, as CUDA graphs and a dataset on the device are."""

    def __init__(self, n_bytes=1):
        self.held = torch.empty(int(n_bytes), dtype=torch.uint8, device="cuda")
        caches.add(self)

    def release(self):
        was_held, self.held = self.held is not None, None
        return was_held


class Noisy(nn.Module):
    """Draws from every global RNG and counts its calls, in either mode."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3))
        self.last, self.calls = nn.Linear(16, 3), 0

    def forward(self, x):
        self.calls += 1
        h = self.first(x) * (1 + random.random() + np.random.rand() + float(torch.rand(())) + 1 / self.calls)
        return self.last(h + torch.randn_like(h))


def learner(precision, model=Noisy, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    data = batches(*blobs(64))
    learn = Learner(DataLoaders(data, data), model(), F.cross_entropy, device="cuda", **options)
    return switch(learn, precision)


class RunsOut:
    """Raises once, at a place in one batch. `activations` are the outputs of that try that were alive at the next."""

    def __init__(self, where, batch, training=True):
        self.where, self.batch, self.training = where, batch, training
        self.raised, self.outputs, self.activations = 0, [], None
        self.cb = at(around_forward=self.around_forward, after_pred=self.after_pred)

    def throw(self, *args):
        self.raised += 1
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def is_due(self, run):
        return not self.raised and (run.iter, run.training) == (self.batch, self.training)

    def around_forward(self, run):
        if self.raised and self.activations is None:
            self.activations = [ref() for ref in self.outputs if ref() is not None]

        def hook(module, inputs, output):
            self.outputs.append(weakref.ref(output.untyped_storage()))
            if self.where == "forward":
                self.throw()
            elif self.where == "backward":  # The last layer has its gradients by then.
                output.register_hook(self.throw)

        handle = run.model.first.register_forward_hook(hook) if self.is_due(run) else None
        try:
            yield
        finally:
            handle and handle.remove()

    def after_pred(self, run):
        if self.where == "loss" and self.is_due(run):
            self.throw()


def results(learn, *cbs):
    learn.fit(2, 1e-2, cbs=cbs)
    return exact_state(learn), learn.recorder.losses, learn.recorder.history[-1]["valid_loss"], learn.model.calls


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_fit_ends_with_the_same_bits_wherever_it_ran_out(precision, accumulates):
    def others():
        return [GradientAccumulation(48), MixUp()] if accumulates else []

    expected = results(learner(precision), *others())
    for place in [("forward", 0), ("backward", 0), ("loss", 1), ("backward", 2), ("loss", 1, False)]:
        cache, failure = Ballast(), RunsOut(*place)
        assert_same_bits(results(learner(precision), failure.cb, *others()), expected)
        assert (failure.raised, failure.activations, cache.held) == (1, [], None)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_predictions_are_the_same(precision):
    expected = learner(precision).get_preds()
    cache, failure = Ballast(), RunsOut("loss", 2, training=False)
    assert_same_bits(learner(precision, cbs=failure.cb).get_preds(), expected)
    assert failure.raised and cache.held is None


def test_the_caches_give_way_before_a_callback_that_skips_batches_sees_the_error():
    def around_batch(run):
        with suppress(torch.OutOfMemoryError):
            yield

    expected = results(learner("fp32"))
    cache = Ballast()
    assert_same_bits(results(learner("fp32"), RunsOut("backward", 1).cb, at(around_batch=around_batch)), expected)
    assert cache.held is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cached_data_and_graphs_give_way_to_a_step_that_needs_their_memory(precision):
    def fit(needed=0, **options):
        def after_loss(run):
            if (run.epoch, run.iter, run.training) == (1, 2, True):
                held.append(torch.cuda.memory_allocated() - before)
                torch.empty(needed, dtype=torch.uint8, device="cuda")

        torch.manual_seed(0)
        dls = DataLoaders.from_arrays(*blobs(160, features=1024), bs=16)
        blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout()) for _ in range(4))
        model = nn.Sequential(nn.Linear(1024, 16), *blocks, nn.Linear(16, 3))
        learn = switch(Learner(dls, model, device="cuda", **options), precision)
        learn.dls.gpu_share = 0.25 if needed else 0
        with limited_to(limit):
            before = torch.cuda.memory_allocated()
            learn.fit(3, cbs=at(after_loss=after_loss))
        return exact_state(learn), learn.recorder.losses

    held, limit = [], 2**25
    expected = fit(cuda_graphs=False)
    assert_same_bits(fit(limit - held[0] - 2**16), expected)
    without, first_try, second_try = held
    assert first_try > without + 2**19 and second_try < without + 2**16


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("place", [("loss", 10), ("backward", 10), ("loss", 10, False)], ids=str)
def test_a_replayed_batch_runs_again_eagerly(place, precision, monkeypatch):
    def fit(*cbs, **options):
        torch.manual_seed(0)
        data, blocks = batches(*blobs(192)), (nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout())
        model = nn.Sequential(nn.Linear(8, 16), *blocks, nn.Linear(16, 3))
        learn = switch(Learner(DataLoaders(data, data), model, device="cuda", **options), precision)
        learn.fit(2, cbs=[GradientAccumulation(48), *cbs])
        return exact_state(learn), learn.recorder.losses, learn.recorder.history[0]["valid_loss"]

    def after_pred(run):
        if failure.is_due(run):
            before_error.append(len(replays))
            run.pred.register_hook(failure.throw) if failure.where == "backward" else failure.throw()

    failure, replays, before_error, replay = RunsOut(*place), [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert_same_bits(fit(at(after_pred=after_pred)), fit(cuda_graphs=False))
    assert before_error == [len(replays)] and len(replays) > 10


def test_accumulated_gradients_are_not_left_where_a_compiled_graph_writes():
    def fit(compiles):
        learn = learner("fp32", lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))
        learn.independent_rows = True
        (learn.compile(backend=replaying, mode="reduce-overhead") if compiles else learn).fit(
            1, cbs=GradientAccumulation(64)
        )
        return exact_state(learn)

    torch.testing.assert_close(fit(True), fit(False))


def wide():
    return nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Linear(2048, 3))


def test_the_caches_give_way_to_the_optimizers_state():
    whole, learn = learner("fp32", wide), learner("fp32", wide)
    with limited_to(1.2 * (peak := peak_of(lambda: whole.fit(steps=1)))):
        cache = Ballast(0.5 * peak)
        learn.fit(steps=1)
    assert cache.held is None
    assert_same_bits(exact_state(learn), exact_state(whole))


def test_in_fp32_the_copy_of_accumulated_gradients_gives_way_too():
    def fit(learn):
        learn.fit(1, cbs=GradientAccumulation(64))
        return exact_state(learn)

    def deep():
        return nn.Sequential(nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(8)), nn.Linear(512, 3))

    whole, learn = (learner("fp32", deep, opt_func=torch.optim.SGD) for _ in range(2))
    expected = []
    peak = peak_of(lambda: expected.append(fit(whole)))
    cache = Ballast()
    with limited_to(1.2 * peak):
        assert_same_bits(fit(learn), expected[0])
    assert cache.held is None


def plain_step(run):
    run.update(run.compute_loss(run.forward()))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_custom_step_runs_again_up_to_the_end_of_its_first_backward_pass(precision):
    expected = results(learner(precision, step=plain_step), GradientAccumulation(32))
    cache, failure = Ballast(), RunsOut("backward", 1)
    assert_same_bits(results(learner(precision, step=plain_step), failure.cb, GradientAccumulation(32)), expected)
    assert failure.raised and cache.held is None


@pytest.mark.parametrize("done", ["update", "backward", "edited weight", "edited input", "step"])
def test_a_try_that_cannot_be_undone_raises(done):
    def step(run):
        loss = run.compute_loss(run.forward())
        if done in ("update", "backward"):
            getattr(run, done)(loss)
        else:
            (run.xb[0] if done == "edited input" else run.params[0].detach()).mul_(2)
        failure.throw()

    cache, failure = Ballast(), RunsOut(None, None)
    learn = learner("fp32", cbs=at(before_step=failure.throw)) if done == "step" else learner("fp32", step=step)
    with pytest.raises(torch.OutOfMemoryError, match="cuda_graphs=False"):
        learn.fit(1)
    assert failure.raised == 1 and cache.held is None


def test_the_error_names_the_batch_size_the_memory_and_lines_that_help():
    def deep():
        return nn.Sequential(nn.Linear(8, 512), *(nn.Tanh() for _ in range(8)), nn.Linear(512, 3))

    learn = Learner(DataLoaders([blobs(2048)]), deep(), device="cuda")
    with limited_to(0.6 * peak_of(lambda: learn.fit(1))):
        with pytest.raises(torch.OutOfMemoryError, match=r"batch of 2048 ran out.* [\d.]+ .iB .* in use") as caught:
            learn.fit(1)
        lines = [line.partition("#")[0].strip() for line in str(caught.value).splitlines() if line.startswith("    ")]
        assert lines == [
            "learn.to_fp16()",
            "bs=1024",
            "learn.add_cb(GradientAccumulation(2048))",
            "learn.independent_rows = True",
        ]
        learn.independent_rows = True
        learn.fit(1)


@pytest.mark.parametrize("message", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory"])
def test_memory_that_a_library_allocates_itself_counts_too(message):
    cache = Ballast()
    learn = learner("fp32", cbs=at(after_pred=throw(RuntimeError(message), lambda run: cache.held is not None)))
    assert_same_bits(results(learn), results(learner("fp32")))
    assert cache.held is None
