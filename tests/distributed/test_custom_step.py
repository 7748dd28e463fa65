"""Custom steps, and streams that shard themselves, in two processes."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from learnkit import DataLoaders, Learner, ProcessError
from learnkit.callbacks import Checkpoint, GradientAccumulation
from tests.custom_steps import SGD, Gan, Sam, gap, learner_for, mlp, noise_of_rows
from tests.distributed.shared import assert_alike, assert_in_step
from tests.helpers import assert_same_bits, blobs, exact_state, switch
from tests.resuming import Break

X, Y = blobs(200)


@pytest.mark.parametrize("precision, within", [("fp32", 1e-3), ("fp16", 0.02)])
@pytest.mark.parametrize("name", ["gan", "sam", "accumulating gan"])
def test_two_processes_match_one(rank, name, precision, within):
    def fit(learn, bs):
        torch.manual_seed(1)
        learn.fit(2, cbs=GradientAccumulation(2 * bs) if name == "accumulating gan" else None)

    step = Sam() if name == "sam" else Gan(noise_of_rows)
    step.opt_func = SGD if name == "sam" else {"generator": SGD, "critic": lambda p, lr: SGD(p, lr=lr)}
    one, two = (
        learner_for(step, p, DataLoaders.from_arrays(X, Y, bs=bs), lr=0.01) for p, bs in [("fp32", 32), (precision, 16)]
    )
    before = exact_state(one)
    with one.alone():
        fit(one, 32)
    fit(two, 16)
    assert gap(exact_state(two), before, exact_state(one)) < within
    assert_in_step(two)
    rows = [{key: value for key, value in learn.recorder.history[-1].items() if "loss" in key} for learn in (one, two)]
    assert rows[1] == pytest.approx(rows[0], rel=within, abs=within)
    assert_alike(rows[1])


def test_a_gan_resumes_to_the_same_bits(rank):
    def fit(*cbs):
        learn = learner_for(Gan(), "fp16", DataLoaders.from_arrays(X, Y, bs=8))
        learn.fit(steps=25, valid_every=7, cbs=cbs)
        return exact_state(learn)

    with pytest.raises((ZeroDivisionError, ProcessError)):
        fit(Checkpoint("run.pth", every=4), Break(18, lambda: 1 / 0))
    assert_same_bits(fit(Checkpoint("run.pth", every=4)), fit())


def test_steps_that_go_different_ways_are_an_error(rank):
    learn = learner_for(Gan())
    learn.step = lambda run: run.update(run.model.critic(*run.xb).mean(), ["critic", "generator"][rank])
    with pytest.raises(ProcessError, match="out of step"):
        learn.fit(1)


class Shard(IterableDataset):
    def __init__(self, rank, world, n=None):
        self.places = rank, n, world

    def __iter__(self):
        return ((X[i % 200], Y[i % 200]) for i in itertools.islice(itertools.count(), *self.places))


def on_streams(rank, world, n=None, precision="fp32"):
    torch.manual_seed(0)
    dls = DataLoaders(DataLoader(Shard(rank, world, n), 16 // world), DataLoader(Shard(rank, world, 37), 4))
    return switch(Learner(dls, mlp(8, 3), nn.CrossEntropyLoss(), SGD), precision)


@pytest.mark.parametrize(
    "n, length", [(None, {"steps": 12, "valid_every": 5}), (80, {"n_epoch": 2}), (80, {"steps": 12})]
)
def test_a_stream_that_shards_itself_trains_as_the_whole_does_in_one_process(rank, n, length):
    fit = Learner.fit_one_cycle if "steps" in length else Learner.fit  # A schedule needs a length.
    with (one := on_streams(0, 1, n)).alone():
        fit(one, **length)
    fit(two := on_streams(rank, 2, n), **length)
    torch.testing.assert_close(exact_state(two), exact_state(one))
    assert two.recorder.history[-1]["valid_loss"] == pytest.approx(one.recorder.history[-1]["valid_loss"], rel=1e-5)
    assert len(two.get_preds()[1]) == 37


def test_an_epoch_ends_with_the_shortest_shard(rank):
    (learn := on_streams(rank, 2, [80, 40][rank], "fp16")).fit(2)
    assert len(learn.recorder.losses) == 6
    assert_in_step(learn)
