"""Read numbers from the device many at a time, since each read makes the host wait."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from learnkit.data.batches import count_items
from learnkit.engine.events import Run

READ_EVERY = 256  # Values that may wait on the device. Each holds a block of its memory.

Scalar = Tensor | float


def to_floats(values: Sequence[Scalar]) -> list[float]:
    """The numbers, with one read for all the tensors among them."""
    found = [value for value in values if isinstance(value, Tensor)]
    wide = [t.to(found[0].device, torch.promote_types(t.dtype, torch.float32)) for t in found]
    read = iter(torch.stack(wide).tolist() if wide else ())
    return [next(read) if isinstance(value, Tensor) else value for value in values]


class Means:
    """Weighted means, by name."""

    def __init__(self, sums: Mapping[str, tuple[float, float]] | None = None) -> None:
        self._sums = dict(sums or {})
        self._names: list[str] = []
        self._unread: list[Scalar] = []  # A value and its weight for each of `_names`.

    def add(self, name: str, value: Scalar, weight: Scalar) -> None:
        self._names.append(name)
        self._unread += [value, weight]
        if len(self._names) == READ_EVERY:
            self.sums()

    def add_logged(self, run: Run, prefix: str = "") -> None:
        """Add the values that `run.log` was given for this batch, weighted by its rows."""
        for name, value in run.logged:
            self.add(prefix + name, value, count_items(run.xb, run.yb))

    def sums(self) -> dict[str, tuple[float, float]]:
        """For each name, the weighted sum and the sum of the weights."""
        read = to_floats(self._unread)
        for name, value, weight in zip(self._names, read[::2], read[1::2], strict=True):
            if weight:  # A batch with no counted target has a NaN loss.
                total, weights = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + value * weight, weights + weight
        self._names, self._unread = [], []
        return dict(self._sums)

    def result(self, run: Run) -> dict[str, float]:
        """The means over all ranks. This is a collective."""
        ranks = run.world.gather(self.sums())
        parts = {name: [sums[name] for sums in ranks if name in sums] for rank in ranks for name in rank}
        return {name: sum(total for total, _ in each) / sum(n for _, n in each) for name, each in parts.items()}
