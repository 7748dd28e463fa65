"""What the loop does about precision. In fp32 that is nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from learnkit._utils.torch_private import backward
from learnkit.precision.audit.trace import Batch, Job

Passes = Callable[[], list[Tensor]]
"""Runs a batch's step function. One of the user's own gives its losses."""


class Jobs(Protocol):
    """What an audit runs. It is `routine` if nothing has gone wrong."""

    def __call__(self, routine: bool) -> Iterator[Job]: ...


class Policy:
    """One for each call of the Learner. This is fp32's. An `optimizer` is a name, and "" the only one's."""

    @contextmanager
    def running(self, opts: list[Optimizer], custom_step: bool) -> Iterator[None]:
        """Around the whole call. A fit gives its optimizers."""
        yield

    def scale(self, optimizer: str) -> float:
        return 1.0

    def train(self, passes: Passes, jobs: Jobs, batch: Batch, seen: int) -> None:
        """Run one training batch's `passes`. May raise afterwards, to have the batch retried or skipped."""
        passes()

    def infer(self, passes: Passes, jobs: Jobs, batch: Batch) -> None:
        """Run any other batch's. May raise, to have it retried."""
        passes()

    def forward(self, forward: Callable[[Any], Any], xb: Any) -> Any:
        return forward(xb)

    def backward(self, loss: Tensor, optimizer: str, inputs: list[Tensor] | None, retain_graph: bool) -> None:
        backward(loss, 1.0, retain_graph, inputs)

    def step_ahead(self, loss: Tensor, launch: Callable[[Tensor], None]) -> bool:
        """Before `check`: have the device take the step if the pass plainly counts. If it did, there is no `check`.

        The read from the device then comes after the optimizer has been launched, and not before.
        """
        return False

    def check(self, loss: Tensor, optimizer: str, explicit: bool) -> bool:
        """Whether the backward pass counts. If not, its gradients are dropped, or if it is `explicit` made finite."""
        return True

    def commit(self) -> None:
        """The batch is about to have effects that cannot be undone, so it must not be retried."""

    def before_step(self, optimizer: str) -> None: ...

    def after_phase(self, training: bool, batches: int) -> None: ...
