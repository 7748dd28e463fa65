"""The strategy of one rank among several that each hold the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import Group, forget_passing_on
from learnkit._utils.signals import a_signal_waits
from learnkit.distributed import replicas
from learnkit.distributed.averaging import Averager
from learnkit.distributed.lockstep import LockstepEvents
from learnkit.distributed.loss_shares import Shares
from learnkit.engine.events import Run
from learnkit.engine.strategy import Strategy

_running: list[nn.Module] = []  # A callback may call a learner in mid-fit.


class DataParallel(Strategy):
    """The ranks start from rank 0's state, agree before each backward pass, and average their gradients."""

    replicated = True  # Every rank holds all of the weights and the optimizer's state.

    def __init__(self, run: Run, group: Group) -> None:
        self.run, self.group = run, group
        self.events: LockstepEvents = LockstepEvents(run, group, self.replicated)
        self.averaged: set[str] = set()  # The optimizers whose gradients are the same on every rank.

    @contextmanager
    def running(self) -> Iterator[None]:
        run, group = self.run, self.group
        _running.append(run.model)
        try:
            with group.busy_with("a fit" if run.fitting else "a pass without training"):
                replicas.check_alike(run, group)
                # In mid-fit the weights are alike, and may be a swapped-in average.
                if self.replicated and run.model not in _running[:-1]:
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
        if self.replicated:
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
        batches = run.dl.exact(run.iter, self.group.first(run.dl.draw_seed(), "the start of an epoch"))
        return self._while_all_have_one(batches) if run.dl.source.is_stream else batches

    def _while_all_have_one(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The shards of a stream may differ in length."""
        while not self.group.total([(batch := next(batches, None)) is None], "the next batch")[0]:
            yield batch

    def before_passes(self) -> None:
        if self.run.training and self.has_buffers:
            replicas.share_buffers(self.buffers, self.run.device, self.group)

    def backward(self, backward: Callable[[bool], None], wanted: bool, retain_graph: bool) -> None:
        run, averager = self.run, self.averager
        self.averaged.discard(run.opt_name)
        is_whole_step = wanted and run.will_step and run.custom_step is None
        overlaps, is_stale = averager.can_overlap() if is_whole_step else (False, False)
        whole_loss, (cancelled, late, stale) = self._agree(not wanted, not overlaps, is_stale)
        if not late and (not stale or averager.wrap()):
            averager.average_during(partial(backward, retain_graph))
            self.averaged.add(run.opt_name)
        elif not cancelled:
            backward(retain_graph)
        run.loss = whole_loss

    def _agree(self, *flags: bool) -> tuple[Tensor, list[float]]:
        """The one collective before a backward pass. It settles `will_step` and this rank's `loss_weight`.

        Returns the loss of all ranks, and how many have set each flag.
        """
        run, topic = self.run, f"before_backward {self.run.opt_name}".rstrip()
        own = [bool(run.will_step), a_signal_waits(), *flags, *self.shares.offer()]
        stepping, signalled, *totals = self.group.total(own, topic)
        run.will_step, self.group.is_signalled = bool(stepping), bool(signalled)
        return self.shares.settle(totals[len(flags) :]), totals[: len(flags)]

    def average_gradients(self, anew: bool = False) -> None:
        if anew or self.run.opt_name not in self.averaged or self.events.gradients_edited:
            self.averager.average()
        self.averaged.add(self.run.opt_name)
        self.events.gradients_edited = False
