"""Fits that are counted in steps, on finite data and on endless streams."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from learnkit import CancelEpochException, CheckpointError, DataLoaders
from learnkit.callbacks import EMA, Checkpoint, CSVLogger, EarlyStoppingCallback, GradientAccumulation
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, switch, throw
from tests.resuming import arrays, assert_resumes, ctrl_c, new_learner

X, Y = blobs(80)
pytestmark = pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
VALID = batches(*blobs(24, seed=1))


class Endless(IterableDataset):
    def __iter__(self):
        return ((X[i * 7 % 80] + i / 1000, Y[i * 7 % 80]) for i in itertools.count())


class Resumable(IterableDataset):
    """It goes on from where it is, and counts the items that it has had to make."""

    made = 0

    def __init__(self):
        self.place = {"next": 0}

    def __iter__(self):
        while True:
            i, self.place["next"], Resumable.made = self.place["next"], self.place["next"] + 1, Resumable.made + 1
            yield X[i * 7 % 80] + i / 1000, Y[i * 7 % 80]

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place = dict(state)


class Finite(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


DATA = {
    "arrays": arrays,
    "shuffled by torch": lambda: DataLoaders(DataLoader(TensorDataset(X, Y), 8, shuffle=True), VALID),
    "endless": lambda: DataLoaders(DataLoader(Endless(), 8), VALID),
    "finite stream": lambda: DataLoaders(DataLoader(Finite(), 8), VALID),
    "resumable": lambda: DataLoaders(DataLoader(Resumable(), 8), VALID),
    "torchdata": lambda: DataLoaders(StatefulDataLoader(TensorDataset(X, Y), 8, shuffle=True), VALID),
    "torchdata's stream": lambda: DataLoaders(StatefulDataLoader(Resumable(), 8), VALID),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("length", [{"steps": 30}, {"steps": 30, "valid_every": 7}, {"n_epoch": 3, "valid_every": 4}])
def test_steps_train_as_epochs_do_however_often_they_validate(length, precision):
    (by_epochs := switch(new_learner(), precision)).fit(3)
    (learn := switch(new_learner(), precision)).fit(**length)
    assert_same_bits(exact_state(learn), exact_state(by_epochs))
    every = length.get("valid_every", 10)
    assert [row["step"] for row in learn.recorder.history] == [*range(every, 30, every), 30]
    assert learn.recorder.history[-1]["valid_loss"] == by_epochs.recorder.history[-1]["valid_loss"]


@pytest.mark.parametrize("verb", ["fit_one_cycle", "fit_flat_cos"])
def test_schedules_span_the_steps_of_an_endless_stream(verb):
    getattr(by_epochs := new_learner(), verb)(3)
    getattr(learn := new_learner(data=DATA["endless"]), verb)(steps=30, valid_every=8)
    assert learn.recorder.lrs == pytest.approx(by_epochs.recorder.lrs)


def test_an_endless_stream_goes_on_after_each_validation():
    firsts = []
    note = at(after_backward=lambda run: firsts.append(run.xb[0][0]))
    new_learner(data=DATA["endless"]).fit(steps=9, valid_every=2, cbs=note)
    assert_same_bits(firsts, [x[0] for x, _ in itertools.islice(DataLoader(Endless(), 8), 9)])


def test_a_look_at_a_resumable_stream_takes_nothing_from_it():
    firsts = []
    learn = new_learner("fp16", data=DATA["resumable"])
    learn.fit(steps=1, cbs=[Checkpoint("run.pth"), at(after_backward=lambda run: firsts.append(run.xb[0][0]))])
    assert_same_bits(firsts, [X[0]])


def test_a_schedule_on_an_endless_stream_asks_for_steps():
    with pytest.raises(ValueError, match="Pass steps="):
        new_learner(data=DATA["endless"]).fit_one_cycle(1)


def test_steps_are_the_optimizers_under_accumulation():
    (learn := new_learner()).fit(steps=7, valid_every=3, cbs=GradientAccumulation(24))
    assert learn.recorder.epoch_ends == [9, 18, 21]


def test_trackers_and_loggers_see_each_validation():
    cbs = [EarlyStoppingCallback(min_delta=10, patience=2), logger := CSVLogger()]
    new_learner(data=DATA["endless"]).fit(steps=1000, valid_every=3, cbs=cbs)
    assert logger.read_log()["step"].tolist() == [3, 6, 9]


def test_a_cancelled_epoch_loses_no_step():
    cancel = at(after_batch=throw(CancelEpochException, lambda run: run.training and run.seen == 2))
    (learn := new_learner()).fit(steps=15, valid_every=5, cbs=cancel)
    (whole := new_learner()).fit(steps=15)
    assert_same_bits(exact_state(learn), exact_state(whole))


@pytest.mark.parametrize("how", [None, ctrl_c])
@pytest.mark.parametrize("n", [8, 11, 14, 22])
@pytest.mark.parametrize("data", DATA)
def test_resume_is_exact(data, n, how):
    def script(learn, cbs):
        draw = at(before_epoch=lambda run: torch.rand(1))
        learn.fit_one_cycle(steps=26, valid_every=7, cbs=[EMA(0.9), draw, *cbs])

    assert_resumes(script, n, how, every=5, data=DATA[data], precision="fp16" if how else "fp32")


@pytest.mark.parametrize("n", [11, 14, 25])
def test_torchdatas_loader_resumes_in_a_fit_by_epochs(n):
    assert_resumes(lambda learn, cbs: learn.fit(3, cbs=cbs), n, data=DATA["torchdata"])


@pytest.mark.parametrize("data", ["resumable", "torchdata's stream"])
def test_a_loader_with_a_state_is_not_read_again(data):
    def script(learn, cbs):
        Resumable.made = 0
        for _ in range(2):
            learn.fit(steps=100, cbs=cbs)

    assert_resumes(script, 198, data=DATA[data])
    assert Resumable.made < 20 * 8


def test_another_number_of_steps_is_another_run():
    new_learner().fit_one_cycle(steps=3, cbs=Checkpoint("run.pth"))
    with pytest.raises(CheckpointError, match="number of steps was 3 and is now 4"):
        new_learner().fit_one_cycle(steps=4, cbs=Checkpoint("run.pth"))


@pytest.mark.parametrize(
    "length, message",
    [
        ({}, "either"),
        ({"n_epoch": 1, "steps": 1}, "either"),
        ({"steps": 1.5}, "whole"),
        ({"steps": 2, "valid_every": 0}, "from 1 up"),
    ],
)
def test_a_wrong_length_is_refused(length, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_learner().fit(**length)


def test_a_stream_that_cannot_start_again_is_named():
    class Once:
        rest = iter(batches(X, Y))

        def __iter__(self):
            return self.rest

    with pytest.raises(ValueError, match="no batches after step 5"):
        new_learner(data=lambda: DataLoaders(Once())).fit(steps=9)


def test_a_skipped_batch_is_no_step():
    (learn := new_learner().to_fp16(loss_scale=2.0**20)).fit(steps=12)
    assert len(learn.recorder.loss_scales) == 12 + len(learn.recorder.skipped) > 12
