"""What the step does about precision. In fp32 that is nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from learnkit._utils.torch_private import backward
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.training.settings import Outcome

CallModel = Callable[..., Any]
"""`call(net, xb, yb)` gives the model's output."""

_NOTHING = nullcontext()


class Jobs(Protocol):
    """What an audit runs. It is `routine` if nothing has gone wrong."""

    def __call__(self, routine: bool) -> Iterator[Job]: ...


class Policy:
    """One for each call of the Learner. This is fp32's. An `optimizer` is a name, and "" the only one's."""

    def running(self) -> AbstractContextManager[None]:
        """Around the whole call."""
        return _NOTHING

    def inferring(self, jobs: Jobs, batch: Batch) -> AbstractContextManager[None]:
        """Around one try at a batch. Raises `RetryBatchException` in place of an error that new pins prevent."""
        return _NOTHING

    def training(self, jobs: Jobs, batch: Batch, seen: int, is_quiet: bool) -> AbstractContextManager[None]:
        """The same for a training batch, which `seen` others came before.

        is_quiet: nothing has touched the model's attributes since the last batch.
        """
        return _NOTHING

    def scale(self, optimizer: str) -> float:
        return 1.0

    def forward(self, call: CallModel, net: Any, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        return call(net, xb, yb)

    def check_output(self, output: Any) -> None:
        """Have a batch that does not train audited if this is not finite. May raise `RetryBatchException`."""

    def backward(self, loss: Tensor, optimizer: str, inputs: list[Tensor] | None, retain_graph: bool) -> None:
        backward(loss, 1.0, retain_graph, inputs)

    def check(self, loss: Tensor, optimizer: str, needs_gradients: bool) -> bool:
        """Whether the backward pass is accepted. If not, its gradients are dropped, or made finite if needed."""
        return True

    def skip_step_flag(self, loss: Tensor) -> Tensor | None:
        """In place of `check`: a flag on the device, 0 if the pass is plainly fine. None if `check` is needed."""
        return None

    def confirm_step(self, skip_step: Tensor) -> bool:
        """Read that flag. If it is 0, accept the pass and commit the batch; otherwise `check` must decide."""
        return True

    def commit(self) -> None:
        """The batch is about to have effects that cannot be undone, so it must not be retried."""

    def after_step(self, optimizer: str) -> None: ...

    def outcome(self) -> Outcome:
        """Of a training batch. After a pass that was not accepted, this undoes the batch and finds the cause."""
        return Outcome.DONE

    def after_phase(self, training: bool, batches: int) -> None: ...
