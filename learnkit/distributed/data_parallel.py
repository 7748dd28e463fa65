"""The loop of one process among several. What is raised in one of them is raised in all, at the same event."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from learnkit._utils.collectives import Group, forget_passing_on, was_passed_on
from learnkit._utils.torch_private import edits
from learnkit.data import Loader
from learnkit.distributed import replicas
from learnkit.distributed.averaging import Averager, leaves_of
from learnkit.distributed.loss_shares import Shares
from learnkit.distributed.processes import Processes
from learnkit.engine import events
from learnkit.engine.events import EVENTS, CancelBackwardException, Run, Signal
from learnkit.engine.loop import Loop
from learnkit.precision.convert import params_of

# Where two processes raise different ones at once, the later in this list holds.
SIGNALS = (
    events.RetryBatchException,
    events.CancelStepException,
    events.CancelBatchException,
    events.CancelValidException,
    events.CancelTrainException,
    events.CancelEpochException,
    events.CancelFitException,
)
IN_A_BATCH = frozenset(EVENTS[EVENTS.index("before_batch") : EVENTS.index("batch_done") + 1])

_RUNNING: list[nn.Module] = []  # A callback may call a learner in mid-fit.


def loop_for(run: Run) -> Loop:
    return SharedLoop(run, run.world.group) if isinstance(run.world, Processes) else Loop(run)


class SharedLoop(Loop):
    """The processes meet before each backward pass, and after each event at which one of them might go its own way.

    Batches without training are each process's own affair, since their numbers may differ.
    """

    def __init__(self, run: Run, group: Group) -> None:
        super().__init__(run)
        self.group = group
        self.meetings = set(EVENTS) - IN_A_BATCH
        self.fresh = True  # There were no gradients when this batch began.
        self.averaging = False  # The wrapper is at work on this backward pass.
        self.averaged = False  # The gradients are the same in every process.

    def fit(self) -> None:
        run, group = self.run, self.group
        with self._together("a fit"):
            replicas.share_optimizer(run, group)
            self.averager, self.shares = Averager(run, group), Shares(run, on_host=run.device.type == "cpu")
            self.buffers = replicas.buffers_of(run.model, statistics=False)
            own = {event for event in IN_A_BATCH if not all(_raises_in_all(*hook) for hook in self.hooks[event])}
            found = group.gather((own, bool(self.buffers)))
            self.meetings.update(*(theirs for theirs, _ in found))
            self.has_buffers = any(has for _, has in found)
            run.read = partial(self._read, run.read)
            try:
                with replicas.own_chances(run.device, group):
                    super().fit()
            finally:
                del self.averager

    def infer(self, dl: Loader) -> None:
        with self._together("a pass without training"):
            super().infer(dl)

    @contextmanager
    def _together(self, task: str) -> Iterator[None]:
        run, group = self.run, self.group
        _RUNNING.append(run.model)
        try:
            with group.busy_with(task):
                replicas.check_alike(run, group)
                if run.model not in _RUNNING[:-1]:  # In mid-fit they are alike, and may be a swapped-in average.
                    replicas.share_weights(run)
                replicas.share_buffers(replicas.buffers_of(run.model), run.device, group)
                yield
        except Exception as error:
            if not isinstance(error, Signal):
                group.report(error)
            if len(_RUNNING) == 1:
                forget_passing_on(error)
            raise
        finally:
            _RUNNING.pop()

    def _read(self, read: Callable[[Run], Iterator[Any]], run: Run) -> Iterator[Any]:
        if not run.training or read is not Run.read:
            return read(run)
        return run.dl.exact(run.iter, self.group.first(run.dl.draw_seed(), "the start of an epoch"))

    def _fire(self, event: str) -> None:
        run = self.run
        if event in IN_A_BATCH and not run.training:
            return super()._fire(event)
        if event in ("after_train", "after_fit"):
            replicas.share_buffers(replicas.buffers_of(run.model), run.device, self.group)
            replicas.mend_drift(run, self.group)
        marks = self._marks() if event == "after_backward" and event in self.meetings else None
        try:
            super()._fire(event)
        except CancelBackwardException:
            if event == "before_backward":
                self._before_backward(cancelled=True)
            raise
        except Signal as signal:
            self._pass_on(signal)
            raise
        if event == "before_backward":
            self._before_backward(cancelled=False)
        elif event == "score_epoch":
            run.record.update(self.group.first(run.record, event))
        elif event in self.meetings:
            self._meet(event, edited=marks is not None and marks != self._marks())

    def _within(self, event: str, body: Callable[[], None]) -> None:
        if event in IN_A_BATCH and not self.run.training:
            return super()._within(event, body)

        def entered() -> None:
            self._meet(f"into {event}")
            body()

        try:
            super()._within(event, entered if event in self.meetings else body)
        except Signal as signal:
            self._pass_on(signal)
            raise
        if event in self.meetings:
            self._meet(event)

    def _pass_on(self, signal: Signal) -> None:
        for urgency, kind in enumerate(SIGNALS, 1):
            if isinstance(signal, kind) and not was_passed_on(signal):
                self.group.interrupt(kind(), urgency)

    def _meet(self, event: str, edited: bool = False) -> None:
        run = self.run
        stop, edited = map(any, zip(*self.group.gather([bool(run.stop), edited], event), strict=True))
        run.stop, self.averaged = stop, self.averaged and not edited

    def _marks(self) -> list[Any]:
        """These change if a callback adds to the gradients, as by a backward pass of its own."""
        return [p.grad is not None and (id(p.grad), edits(p.grad)) for p in params_of(self.run.opt)]

    def _passes(self) -> None:
        run = self.run
        if run.training:
            self.fresh = self.fresh or all(p.grad is None for p in params_of(run.opt))
            if self.has_buffers:
                replicas.share_buffers(self.buffers, run.device, self.group)
        try:
            super()._passes()
        finally:
            self.fresh = self.fresh and not run.training

    def _forward_and_backward(self) -> None:
        run = self.run
        if not run.training:
            return super()._forward_and_backward()
        weight, self.averaged = run.loss_weight, False
        try:
            super()._forward_and_backward()
            run.loss, self.averaged = self.whole_loss, self.averaging
        except Exception:
            if self.averaging:
                self.averager.finish_failed_pass()
            raise
        finally:
            run.loss_weight, self.averaging = weight, False

    def _before_backward(self, cancelled: bool) -> None:
        """Agree on whether there is a step, on the loss, and on how the gradients are to be averaged."""
        run, averager = self.run, self.averager
        whole = run.will_step and self.fresh and not cancelled and not averager.sparse
        offered = self.shares.offer()
        leaves = leaves_of(run.loss) if whole else None
        flags = [bool(run.will_step), cancelled, leaves is None, not (leaves and averager.wraps(leaves))]
        rows = self.group.gather([*flags, *offered], "before_backward")
        stepping, cancelling, in_part, stale, *totals = map(sum, zip(*rows, strict=True))
        run.will_step, self.whole_loss = bool(stepping), self.shares.settle(totals)
        if cancelling:
            raise CancelBackwardException
        if leaves is not None and not in_part and (not stale or averager.wrap(leaves)):
            averager.expect(run.loss)
            self.averaging = True

    def _step(self) -> None:
        self._average()
        super()._step()

    def _closure(self) -> Tensor:
        loss = super()._closure()
        self._average()
        return loss

    def _average(self) -> None:
        if not self.averaged:
            self.averager.average()
            self.averaged = True

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self.fresh = True


def _raises_in_all(cb: events.Callback, hook: Callable[[Run], Any]) -> bool:
    """learnkit's own callbacks decide from values that every process has."""
    return all(getattr(part, "__module__", "").startswith("learnkit.") for part in (type(cb), hook))
