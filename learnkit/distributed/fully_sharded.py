"""The strategy of one rank among several that each hold a shard of the model. Every pass is a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from learnkit._utils.collectives import Group
from learnkit._utils.shards import is_sharded, refuse_if_sharded
from learnkit._utils.torch_private import reset_fsdp
from learnkit.data.batches import to_device
from learnkit.distributed.data_parallel import DataParallel
from learnkit.distributed.processes import Processes
from learnkit.engine.events import Run
from learnkit.engine.optim.optimizers import needs_closure, parts_of
from learnkit.engine.strategy import Strategy


def strategy_for(run: Run) -> Strategy:
    if not isinstance(run.world, Processes):
        return Strategy(run)
    return (FullySharded if is_sharded(run.model) else DataParallel)(run, run.world.group)


class FullySharded(DataParallel):
    """FSDP2 averages the gradients in each backward pass, and there are no copies of the weights to keep alike."""

    replicated = False

    def __init__(self, run: Run, group: Group) -> None:
        super().__init__(run, group)
        if run.custom_step is not None:
            refuse_if_sharded(run.model, "A custom step", "Train without learn.shard().")
        if run.fitting and any(map(needs_closure, parts_of(run.opt))):
            refuse_if_sharded(run.model, "An optimizer with a closure", "Use another, such as AdamW.")
        if run.fitting and any(isinstance(part, torch.optim.Adafactor) for part in parts_of(run.opt)):
            refuse_if_sharded(run.model, "Adafactor", "Use another optimizer, such as AdamW.")
        for cb in run.cbs:
            if cb.needs_whole_model:
                refuse_if_sharded(run.model, type(cb).__name__, "Use Checkpoint, or call learn.save in every process.")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            reset_fsdp(self.run.model)

    def batches(self) -> Iterator[Any]:
        return super().batches() if self.run.training else self._until_none_has_one(super().batches())

    def _until_none_has_one(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A rank that has run out goes on taking part in the passes, on another's batch, whose results are dropped."""
        try:
            while any(have := self.group.gather((batch := next(batches, None)) is not None, "the next batch")):
                if not all(have):
                    lender = have.index(True)
                    spare = self.group.gather(batch if self.group.rank == lender else None, "a spare batch")[lender]
                    self.events.muted = batch is None
                    batch = to_device(spare, self.run.device) if batch is None else batch
                yield batch
        finally:
            self.events.muted = False

    def before_passes(self) -> None:
        super().before_passes()
        if not self.run.training:
            reset_fsdp(self.run.model)
            self.group.total([], "a forward pass")  # A batch that one rank cancels is then an error, not a hang.

    def backward(self, backward: Callable[[bool], None], wanted: bool, retain_graph: bool) -> None:
        whole_loss, (cancelled,) = self._agree(not wanted)
        if cancelled:
            reset_fsdp(self.run.model)
        else:
            backward(retain_graph)
        self.run.loss = whole_loss

    def average_gradients(self, anew: bool = False) -> None: ...
