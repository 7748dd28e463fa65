"""Keep the ranks' loops in step: what a callback raises on one rank is raised on all, at the same event."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from learnkit._utils import cancel
from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import Group, was_passed_on
from learnkit._utils.params import params_of
from learnkit.distributed import replicas
from learnkit.engine.dispatch import Dispatcher
from learnkit.engine.events import EVENTS, IN_A_BATCH, Run, unpredictable_events
from learnkit.state.gradients import changed_gradients, gradient_marks

# Where two ranks raise different ones at once, the later in this list wins.
SIGNALS = (
    cancel.RetryBatchException,
    cancel.CancelStepException,
    cancel.CancelBatchException,
    cancel.CancelValidException,
    cancel.CancelTrainException,
    cancel.CancelEpochException,
    cancel.CancelFitException,
)


class LockstepEvents(Dispatcher):
    """Adds a barrier after each event at which one rank might decide differently from the rest.

    Batches without training have none, since their number may differ from rank to rank.
    """

    def __init__(self, run: Run, group: Group, replicated: bool) -> None:
        super().__init__(run)
        self.group, self.replicated = group, replicated
        self.barriers = set(EVENTS) - IN_A_BATCH
        self.gradients_edited = False  # On some rank, by a callback's own backward pass.
        self.muted = False  # This batch is borrowed from another rank, so no callback may count it.

    def add_batch_barriers(self) -> None:
        """For the events of a training batch at which any rank has a callback that is not `predictable`."""
        # The strategy has a collective of its own at `before_backward`.
        own = unpredictable_events(self.hooks) - {"before_backward"}
        self.barriers.update(*self.group.gather(own))

    def fire(self, event: str) -> None:
        run = self.run
        if event in IN_A_BATCH and not run.training:
            return None if self.muted and event in ("after_batch", "batch_done") else super().fire(event)
        if event in ("after_train", "after_fit"):
            replicas.share_buffers(replicas.buffers_of(run.model), run.device, self.group)
            if self.replicated:
                replicas.correct_drift(run, self.group)
        watched = params_of(run.opt) if event == "after_backward" and event in self.barriers else []
        marks = gradient_marks(watched)
        with self._passing_on():
            super().fire(event)
        if event == "score_epoch":
            run.record.update(self.group.first(run.record, event))
        elif event in self.barriers:
            self._barrier(event, gradients_edited=bool(changed_gradients(watched, marks)))

    def has_scopes(self, event: str) -> bool:
        return True

    @contextmanager
    def scopes(self, event: str) -> Iterator[None]:
        in_step = self.run.training or event not in IN_A_BATCH
        has_barriers = in_step and event in self.barriers
        with self._passing_on() if in_step else nullcontext(), super().scopes(event):
            if has_barriers:
                self._barrier(f"into {event}")
            yield
        if has_barriers:
            self._barrier(event)

    @contextmanager
    def _passing_on(self) -> Iterator[None]:
        try:
            yield
        except Signal as signal:
            for urgency, kind in enumerate(SIGNALS, 1):
                if isinstance(signal, kind) and not was_passed_on(signal):
                    self.group.interrupt(kind(), urgency)
            raise

    def _barrier(self, event: str, gradients_edited: bool = False) -> None:
        stop, edited = self.group.total([bool(self.run.stop), gradients_edited], event)
        self.run.stop = bool(stop)
        self.gradients_edited |= bool(edited)
