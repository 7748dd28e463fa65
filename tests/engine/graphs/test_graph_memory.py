"""Graphs share their memory, give it back, and never make a fit run out of it."""

import gc

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from tests.engine.graphs.twins import Code, counting, data, net, same_as_eager
from tests.helpers import at, batches, blobs
from tests.memory_limit import limited_to, peak_of

pytestmark = pytest.mark.cuda


def wide(width=256):
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU())]
    return nn.Sequential(nn.Linear(8, width), *layers, nn.Dropout(0.1), nn.Linear(width, 3))


def of_sizes(sizes):
    return [blobs(n, seed=seed) for seed, n in enumerate(sizes)]


def test_a_short_last_batch():
    dls = DataLoaders(batches(*blobs(16 * 4 + 5)), batches(*blobs(16 * 2 + 3)))
    counts = same_as_eager(net(), lambda learn: learn.fit(5), dls)
    assert counts.captures == 2 * 2 + 2 and counts.replays >= 2 * (25 - 5) + (15 - 5)


def test_200_different_lengths():
    counts = same_as_eager(
        net(), lambda learn: learn.fit(1), DataLoaders(of_sizes([*range(2, 202), *[*range(2, 22)] * 3])), "fp32"
    )
    assert counts.captures == 2 * 16 and counts.replays >= 2 * 16


def peak(dls, model, cuda_graphs, epochs=4):
    learn = Learner(dls, model, device="cuda", cuda_graphs=cuda_graphs)
    return peak_of(lambda: learn.fit(epochs))


def test_shapes_share_their_memory_and_one_set_of_gradients():
    one, many = (DataLoaders(of_sizes(sizes)) for sizes in ([256] * 6, range(256, 250, -1)))
    with counting() as counts:
        assert peak(many, wide(), None) < 1.3 * peak(one, wide(), None)
    assert counts.captures == 2 * 7


@pytest.mark.parametrize("ends", [None, KeyboardInterrupt, ZeroDivisionError])
def test_graphs_are_freed_when_the_call_ends(ends):
    def end(run):
        kept[:] = run.loss, run.pred
        if ends and run.iter == 6:
            raise ends

    left = []
    for cuda_graphs in (False, None):
        kept, learn = [], Learner(DataLoaders(of_sizes([256] * 8)), wide(), device="cuda", cuda_graphs=cuda_graphs)
        gc.collect(), gc.disable()
        try:
            before = torch.cuda.memory_allocated()
            with counting() as counts:
                learn.fit(1, cbs=at(after_batch=end))
        except (KeyboardInterrupt, ZeroDivisionError) as error:
            kept.append(error)
        finally:
            left.append(torch.cuda.memory_allocated() - before)
            gc.enable()
    assert counts.captures == 2 and left[1] <= 1.02 * left[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("room", [1.02, 1.2, 1.5, 2.0, 3.0])
@pytest.mark.parametrize("larger", ["nothing", "validation", "a late batch"])
def test_a_fit_that_fits_without_graphs_never_fails_with_them(larger, room, precision):
    sizes = [256] * 6 + [1500 if larger == "a late batch" else 250, 256]
    dls = DataLoaders(of_sizes(sizes), of_sizes([6000 if larger == "validation" else 256] * 4))
    needed = []

    def work(learn):
        if learn.cuda_graphs is False:
            needed.append(peak_of(lambda: learn.fit(1)))
        else:
            with limited_to(room * needed[0]):
                learn.fit(1)
        return learn.recorder.history[0]["valid_loss"]

    counts = same_as_eager(wide(128), work, dls, precision)
    assert counts.captures and (counts.replays or room < 3)


def test_an_audit_runs_out_of_memory_while_graphs_are_held():
    rows = of_sizes([512] * 12)
    rows[8] = rows[8][0] * 1e5, rows[8][1]
    needed = []

    def work(learn):
        if learn.cuda_graphs is False:
            needed.append(peak_of(lambda: learn.fit(1)))
        else:
            with limited_to(1.05 * needed[0]):
                learn.fit(1)
        assert learn.pins
        return len(learn.pins)

    assert same_as_eager(wide(64), work, DataLoaders(rows)).replays >= 8


def test_graphs_that_were_dropped_do_not_count_against_the_free_memory():
    learn = Learner(DataLoaders(of_sizes([256] * 20)), wide(32), device="cuda")
    with limited_to(4 * peak_of(lambda: learn.fit(1))), counting() as counts:
        learn.fit(6, cbs=at(before_train=lambda run: setattr(run.model[-2], "p", run.epoch / 10 + 0.1)))
    assert counts.captures == 2 * 6 and counts.replays >= 2 * 6 * 17


def test_running_out_in_a_capture():
    def forward(m, x):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return m.net(x)

    counts = same_as_eager(Code(forward, net=net()), dls=data(), cuda_graphs=True)
    assert (counts.captures, counts.replays) == (1, 0)
