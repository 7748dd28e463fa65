"""What the loop does about other processes. For a single one that is nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from learnkit.engine.dispatch import Dispatcher, Events
from learnkit.engine.events import Run


class Strategy:
    """One for each call of the Learner. The loop fires its events through `events`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.events: Events = Dispatcher(run)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole call."""
        yield

    def batches(self) -> Iterator[Any]:
        """The batches of `run.dl`, from `run.iter` on."""
        return self.run.dl.exact(self.run.iter)

    def passes(self, forward_and_backward: Callable[[], None]) -> None:
        forward_and_backward()

    def before_backward(self, wanted: bool) -> bool:
        """Whether there is to be a backward pass, given whether this rank's callbacks want one."""
        return wanted

    def average_gradients(self) -> None:
        """Before the gradients are used."""
