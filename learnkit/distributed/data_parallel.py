"""The strategy of one rank among several that each hold the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import Group, forget_passing_on
from learnkit._utils.params import params_of
from learnkit.distributed import replicas
from learnkit.distributed.averaging import Averager, leaves_of
from learnkit.distributed.lockstep import LockstepEvents
from learnkit.distributed.loss_shares import Shares
from learnkit.engine.events import Run
from learnkit.engine.strategy import Strategy

_running: list[nn.Module] = []  # A callback may call a learner in mid-fit.


class DataParallel(Strategy):
    """The ranks start from the first one's state, agree before each backward pass, and average their gradients."""

    def __init__(self, run: Run, group: Group) -> None:
        self.run, self.group = run, group
        self.events: LockstepEvents = LockstepEvents(run, group)
        self.averaged: set[str] = set()  # The optimizers whose gradients are the same on every rank.

    @contextmanager
    def running(self) -> Iterator[None]:
        run, group = self.run, self.group
        _running.append(run.model)
        try:
            with group.busy_with("a fit" if run.fitting else "a pass without training"):
                replicas.check_alike(run, group)
                if run.model not in _running[:-1]:  # In mid-fit they are alike, and may be a swapped-in average.
                    self._share_weights()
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
        self._share_optimizer()
        self.events.add_batch_barriers()
        self.averager, self.shares = Averager(run, group), Shares(run, on_host=run.device.type == "cpu")
        self.buffers = replicas.buffers_of(run.model, statistics=False)
        self.has_buffers = any(group.gather(bool(self.buffers)))
        try:
            with replicas.rng_for_each_rank(run.device, group):
                yield
        finally:
            del self.averager

    def _share_weights(self) -> None:
        replicas.share_weights(self.run)

    def _share_optimizer(self) -> None:
        replicas.share_optimizer(self.run, self.group)

    def batches(self) -> Iterator[Any]:
        run = self.run
        if not run.training:
            return super().batches()
        batches = run.dl.exact(run.iter, self.group.first(run.dl.draw_seed(), "the start of an epoch"))
        return self._while_all_have_one(batches) if run.dl.source.is_stream else batches

    def _while_all_have_one(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The shards of a stream may differ in length."""
        while all(self.group.gather((batch := next(batches, None)) is not None, "the next batch")):
            yield batch

    def before_passes(self) -> None:
        if self.run.training and self.has_buffers:
            replicas.share_buffers(self.buffers, self.run.device, self.group)

    def backward(self, backward: Callable[[bool], None], wanted: bool, retain_graph: bool) -> None:
        """First agree on whether there is a step, on the loss, and on how the gradients are to be averaged."""
        run, averager = self.run, self.averager
        self.averaged.discard(run.opt_name)
        whole_step = (
            wanted and run.will_step and not run.custom_step and all(p.grad is None for p in params_of(run.opt))
        )
        offered = self.shares.offer()
        leaves = leaves_of(run.loss) if whole_step and not averager.sparse else None
        flags = [bool(run.will_step), not wanted, leaves is None, not (leaves and averager.wraps(leaves))]
        rows = self.group.gather([*flags, *offered], f"before_backward {run.opt_name}".rstrip())
        stepping, cancelling, in_part, stale, *totals = map(sum, zip(*rows, strict=True))
        run.will_step, whole_loss = bool(stepping), self.shares.settle(totals)
        if leaves is not None and not in_part and (not stale or averager.wrap(leaves)):
            averager.expect(run.loss)
            try:
                backward(retain_graph)
            except Exception:
                averager.finish_failed_pass()
                raise
            self.averaged.add(run.opt_name)
        elif not cancelling:
            backward(retain_graph)
        run.loss = whole_loss

    def average_gradients(self, anew: bool = False) -> None:
        if anew or self.run.opt_name not in self.averaged or self.events.gradients_edited:
            self.averager.average()
        self.averaged.add(self.run.opt_name)
        self.events.gradients_edited = False
