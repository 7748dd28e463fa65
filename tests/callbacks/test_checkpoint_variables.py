"""The state that a custom step keeps in its closure is restored, or the fit is refused at once."""

import itertools
from collections import deque, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from learnkit import CheckpointError, DataLoaders, Learner
from learnkit.callbacks import Checkpoint
from tests.helpers import assert_same_bits, batches, blobs, exact_state
from tests.resuming import Break, Crash

X, Y = blobs(24)


def running_mean():
    mean = np.float64(0)

    def update(value):
        nonlocal mean
        mean = 0.5 * mean + value
        return mean

    return update


def rebinding_a_view():
    """Loading in place would write into the data."""
    last = X[0, 0]

    def update(value):
        nonlocal last
        last = last / 2 + value
        return last

    return update


def default_argument():
    def update(value, seen=[]):  # noqa: B006
        seen.append(value)
        return sum(seen)

    return update


class Meter:
    def __call__(self, value):
        self.total = getattr(self, "total", 0.0) + value
        return self.total


def teacher():
    model = nn.BatchNorm1d(1, affine=False)
    return lambda value: model(torch.tensor([[value], [0.0]])).sum() * 0 + model.running_mean[0]


def twins():
    first, second = running_mean(), running_mean()
    return lambda value: first(value) - second(3 * value)


real = "a global with the name of both an attribute and a closure's variable"


def shadowing():
    real = 0.0

    def update(value):
        nonlocal real
        real += value.real
        return real

    return update


def over(make, update):
    return lambda: partial(update, make())


STATES = {
    "numpy number": running_mean,
    "list": over(list, lambda seen, value: seen.append(value) or sum(seen)),
    "deque": over(partial(deque, maxlen=3), lambda seen, value: seen.append(value) or sum(seen)),
    "dict that grows": over(dict, lambda seen, value: seen.update({len(seen): value}) or sum(seen.values())),
    "array": over(partial(np.zeros, 3), lambda array, value: np.add(array, value, out=array)[0]),
    "large tensor": over(partial(torch.zeros, 2**20 + 1), lambda bank, value: bank[-1].add_(value).item()),
    "view": rebinding_a_view,
    "default argument": default_argument,
    "attribute made in the fit": Meter,
    "module": teacher,
    "name that a global has too": shadowing,
    "two closures of one function": twins,
}


def weighted_by(update):
    def step(run):
        loss = run.compute_loss(run.forward())
        run.update(loss * float(update(loss.item())) if run.training else loss)

    return step


def fit(step, *cbs, device="cpu"):
    torch.manual_seed(0)
    dls = DataLoaders(batches(X, Y, 8))
    learn = Learner(dls, nn.Linear(8, 3), nn.CrossEntropyLoss(), torch.optim.SGD, step=step, device=device)
    learn.fit(2, cbs=cbs)
    return exact_state(learn)


@pytest.mark.parametrize("kind", STATES)
def test_state_in_a_closure_is_restored_twice_over(kind, device):
    data = X.clone()
    for n in (3, 3):
        with pytest.raises(Crash):
            fit(weighted_by(STATES[kind]()), Checkpoint("run.pth", 2), Break(n), device=device)
    resumed = fit(weighted_by(STATES[kind]()), Checkpoint("run.pth"), device=device)
    assert_same_bits((resumed, X), (fit(weighted_by(STATES[kind]()), device=device), data))


def test_constants_are_not_saved_and_an_edit_to_one_is_refused():
    def step(weights, run):
        run.update(run.compute_loss(run.forward()) * weights[0])

    fit(partial(step, torch.ones(2**18)), Checkpoint("run.pth"))
    assert Path("run.pth").stat().st_size < 2**18
    with pytest.raises(CheckpointError, match="the step function computes other values"):
        fit(partial(step, torch.full((2**18,), 2.0)), Checkpoint("run.pth"))


Transition = namedtuple("Transition", "reward")


@pytest.mark.parametrize(
    ("update", "named", "batches_run"),
    [
        (over(partial(itertools.count, 1), lambda count, value: next(count)), "iterator `update.0`", 0),
        (over(list, lambda seen, value: seen.append(Transition(value)) or len(seen)), "list `update.0`", 1),
    ],
)
def test_state_that_cannot_be_saved_is_refused_at_once(update, named, batches_run):
    with pytest.raises(TypeError, match=rf"cannot save the {named}.*state_dict\(\)"):
        fit(weighted_by(update()), Checkpoint("run.pth"), counter := Break(100))
    assert 100 - counter._left == batches_run


def test_a_step_with_a_state_dict_decides_what_is_saved():
    class Step:
        def __init__(self):
            self.load_state_dict({"next": 1})

        def __call__(self, run):
            if run.training:
                self.next = next(self.count) + 1
            run.update(run.compute_loss(run.forward()) * self.next)

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.next, self.count = state["next"], itertools.count(state["next"])

    with pytest.raises(Crash):
        fit(Step(), Checkpoint("run.pth", 2), Break(5))
    assert_same_bits(fit(Step(), Checkpoint("run.pth")), fit(Step()))
