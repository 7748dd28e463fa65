"""The means of what `run.log` was given in one pass."""

from collections import defaultdict

import torch
from torch import Tensor

from learnkit.data.batches import count_items
from learnkit.engine.events import Run

READ_EVERY = 256  # Values. A read makes the host wait for the device.


class Means:
    """Each batch counts by its rows."""

    def __init__(self, sums: dict[str, tuple[float, int]] | None = None) -> None:
        self._sums = defaultdict(lambda: (0.0, 0), sums or {})
        self._unread: list[tuple[str, Tensor | float, int]] = []

    def add(self, run: Run) -> None:
        rows = count_items(run.xb, run.yb)
        self._unread += [(name, value, rows) for name, value in run.logged]
        if len(self._unread) >= READ_EVERY:
            self.sums()

    def sums(self) -> dict[str, tuple[float, int]]:
        """For each name, the total and the rows."""
        found = [value for _, value, _ in self._unread if isinstance(value, Tensor)]
        read = iter(torch.stack([t.to(found[0].device, torch.float32) for t in found]).tolist() if found else ())
        for name, value, rows in self._unread:
            total, n = self._sums[name]
            self._sums[name] = total + rows * (next(read) if isinstance(value, Tensor) else value), n + rows
        self._unread = []
        return dict(self._sums)

    def result(self, run: Run, prefix: str = "") -> dict[str, float]:
        """Over all processes, each of which must call this."""
        ranks = run.world.gather(self.sums())
        parts = {name: [sums[name] for sums in ranks if name in sums] for own in ranks for name in own}
        return {prefix + name: sum(t for t, _ in each) / sum(n for _, n in each) for name, each in parts.items()}
