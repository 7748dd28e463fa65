"""The length of a fit, and the batches of one that is counted in steps."""

import math
from collections.abc import Generator, Iterator
from numbers import Integral
from typing import Any

from learnkit.engine.events import Callback, ReadBatches, Run

VALID_EVERY = 1000  # Steps, for data with no length.


def check_length(n_epoch: int | None, steps: int | None = None, valid_every: int | None = None) -> None:
    if (n_epoch is None) == (steps is None):
        raise TypeError("Give the length of the fit either in epochs, as in fit(3), or in steps: fit(steps=1000).")
    for what, n in (("epochs", n_epoch), ("steps", steps)):
        if n is not None and (not isinstance(n, Integral) or n < 0):
            raise ValueError(f"The number of {what} must be a whole number that is not negative, not {n!r}.")
    if valid_every is not None and (not isinstance(valid_every, Integral) or valid_every < 1):
        raise ValueError(f"valid_every is a number of steps from 1 up, not {valid_every!r}.")


def divide_into_epochs(run: Run) -> None:
    """In a fit by steps, an epoch is the stretch from one validation to the next."""
    if run.n_steps is not None or run.valid_every:
        run.n_steps = total_steps(run)
        run.valid_every = run.valid_every or (VALID_EVERY if run.n_train is None else _steps_in_a_pass(run))
        run.n_epochs = math.ceil(run.n_steps / run.valid_every)


def total_steps(run: Run) -> int:
    if run.n_steps is not None:
        return run.n_steps
    if run.n_train is None:
        raise ValueError(
            "The fit must know its number of steps, but the training data has no length. "
            "Pass steps= in place of the number of epochs, or give the data a __len__."
        )
    return run.n_epochs * _steps_in_a_pass(run)


def _steps_in_a_pass(run: Run) -> int:
    bs = run.train_dl.bs or 1
    return max(1, math.ceil((run.n_train or 0) / max(cb.batches_per_step(bs) for cb in (Callback(), *run.cbs))))


class Feed:
    """One pass over the data after another. `run.iter` is the place in the present pass."""

    def __init__(self, run: Run, read: ReadBatches) -> None:
        self.run, self.batches = run, self._endless(run, read)

    def until_validation(self) -> Iterator[Any]:
        run = self.run
        assert run.n_steps is not None
        while run.step < min((run.epoch + 1) * run.valid_every, run.n_steps):
            yield next(self.batches)

    @staticmethod
    def _endless(run: Run, read: ReadBatches) -> Generator[Any, None, None]:
        while True:
            yield from read()
            if not run.iter:
                raise ValueError(
                    f"The training loader gave no batches after step {run.step}. A fit by steps starts it again "
                    "whenever it ends, so it must be endless or able to start again."
                )
            run.iter = 0
