"""What the loop does about other processes. For a single one that is nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from learnkit.engine.dispatch import Dispatcher
from learnkit.engine.events import Run


class Strategy:
    """One for each call of the Learner. The loop fires its events through `events`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.events = Dispatcher(run)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole call."""
        yield

    def batches(self) -> Iterator[Any]:
        """The batches of `run.dl`, from `run.iter` on."""
        return self.run.dl.exact(self.run.iter)

    def before_passes(self) -> None: ...

    def backward(self, backward: Callable[[bool], None], wanted: bool, retain_graph: bool) -> None:
        """Run the backward pass of `run.loss`, unless a callback has not `wanted` it."""
        if wanted:
            backward(retain_graph)

    def average_gradients(self, anew: bool = False) -> None:
        """Before the gradients of `run.opt` are used. `anew`: they have changed since the last call."""
