"""Make one loss of the processes' losses, in which each counted target has the same weight."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from learnkit.data.targets.losses import option_of
from learnkit.engine.calls.loss_call import counted_targets
from learnkit.engine.events import Run


class Shares:
    """For each batch: `offer`, and then `settle` with the sums of what all have offered."""

    def __init__(self, run: Run, on_host: bool) -> None:
        self.run, self.on_host = run, on_host  # Reading a number from a GPU would make the host wait for it.
        self.loss_func = run.loss_func  # Callbacks may wrap it for a batch.
        self.sums = option_of(run.loss_func, "reduction") == "sum"
        self.weighs = not any(cb.weighs_batches for cb in run.cbs)

    def offer(self) -> list[float]:
        run = self.run
        count = 1 if self.sums else counted_targets(self.loss_func, run.xb, run.yb)
        self.count = float(count) if self.on_host else count
        if isinstance(self.count, Tensor) or not self.count:
            # The mean over no targets is NaN, but the other processes may have some.
            run.loss = run.loss.where(torch.as_tensor(count) > 0, 0.0)
        return [float(count), float(count) * run.loss.item()] if self.on_host else []

    def settle(self, totals: Sequence[float]) -> Tensor:
        """Set this process's `loss_weight`, and return the loss of all."""
        run, size, loss = self.run, self.run.world.size, self.run.loss.detach()
        weight: Tensor | float
        if self.on_host:
            count, total = totals
            weight = self.count * size / count if count else 0.0
            whole = loss.new_full((), total if self.sums else total / count if count else math.nan)
        else:
            both = (torch.stack([torch.ones_like(loss), loss]) * self.count).to(run.device)
            dist.all_reduce(both)
            weight = (self.count * size / both[0]).nan_to_num(0.0)
            whole = both[1] if self.sums else both[1] / both[0]
        if self.sums or self.weighs:
            run.loss_weight = run.loss_weight * (size if self.sums else weight)
        return whole
