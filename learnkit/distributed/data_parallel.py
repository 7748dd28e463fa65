"""The strategy of one rank among several that each hold the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import Group, forget_passing_on
from learnkit.distributed import replicas
from learnkit.distributed.averaging import Averager, leaves_of
from learnkit.distributed.lockstep import LockstepEvents
from learnkit.distributed.loss_shares import Shares
from learnkit.distributed.processes import Processes
from learnkit.engine.events import Run
from learnkit.engine.strategy import Strategy
from learnkit.precision.by_hand import params_of

_running: list[nn.Module] = []  # A callback may call a learner in mid-fit.


def strategy_for(run: Run) -> Strategy:
    return DataParallel(run, run.world.group) if isinstance(run.world, Processes) else Strategy(run)


class DataParallel(Strategy):
    """The ranks start from the first one's state, agree before each backward pass, and average their gradients."""

    def __init__(self, run: Run, group: Group) -> None:
        self.run, self.group = run, group
        self.events: LockstepEvents = LockstepEvents(run, group)
        self.averaging = False  # DistributedDataParallel is at work on this backward pass.
        self.averaged = False  # The gradients are the same on every rank.

    @contextmanager
    def running(self) -> Iterator[None]:
        run, group = self.run, self.group
        _running.append(run.model)
        try:
            with group.busy_with("a fit" if run.fitting else "a pass without training"):
                replicas.check_alike(run, group)
                if run.model not in _running[:-1]:  # In mid-fit they are alike, and may be a swapped-in average.
                    replicas.share_weights(run)
                replicas.share_buffers(replicas.buffers_of(run.model), run.device, group)
                with self._fitting() if run.fitting else super().running():
                    yield
        except Exception as error:
            if not isinstance(error, Signal):
                group.report(error)
            if len(_running) == 1:
                forget_passing_on(error)
            raise
        finally:
            _running.pop()

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        run, group = self.run, self.group
        replicas.share_optimizer(run, group)
        self.events.add_batch_barriers()
        self.averager, self.shares = Averager(run, group), Shares(run, on_host=run.device.type == "cpu")
        self.buffers = replicas.buffers_of(run.model, statistics=False)
        self.has_buffers = any(group.gather(bool(self.buffers)))
        try:
            with replicas.rng_for_each_rank(run.device, group):
                yield
        finally:
            del self.averager

    def batches(self) -> Iterator[Any]:
        run = self.run
        if not run.training:
            return super().batches()
        return run.dl.exact(run.iter, self.group.first(run.dl.draw_seed(), "the start of an epoch"))

    def passes(self, forward_and_backward: Callable[[], None]) -> None:
        run = self.run
        if not run.training:
            return forward_and_backward()
        if self.has_buffers:
            replicas.share_buffers(self.buffers, run.device, self.group)
        weight, self.averaged = run.loss_weight, False
        try:
            forward_and_backward()
            run.loss, self.averaged = self.whole_loss, self.averaging
        except Exception:
            if self.averaging:
                self.averager.finish_failed_pass()
            raise
        finally:
            run.loss_weight, self.averaging = weight, False

    def before_backward(self, wanted: bool) -> bool:
        """Agree on whether there is a step, on the loss, and on how the gradients are to be averaged."""
        run, averager = self.run, self.averager
        whole_step = wanted and run.will_step and all(p.grad is None for p in params_of(run.opt))
        offered = self.shares.offer()
        leaves = leaves_of(run.loss) if whole_step and not averager.sparse else None
        flags = [bool(run.will_step), not wanted, leaves is None, not (leaves and averager.wraps(leaves))]
        rows = self.group.gather([*flags, *offered], "before_backward")
        stepping, cancelling, in_part, stale, *totals = map(sum, zip(*rows, strict=True))
        run.will_step, self.whole_loss = bool(stepping), self.shares.settle(totals)
        if leaves is not None and not in_part and (not stale or averager.wrap(leaves)):
            averager.expect(run.loss)
            self.averaging = True
        return not cancelling

    def average_gradients(self) -> None:
        if not self.averaged or self.events.gradients_edited:
            self.averager.average()
        self.averaged, self.events.gradients_edited = True, False
