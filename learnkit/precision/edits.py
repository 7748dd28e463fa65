"""Notice in mid-fit that half weights were edited through `.data`, which leaves no mark on them."""

import torch
from torch import Tensor

from learnkit._utils.torch_private import norm_each
from learnkit.precision.pair import Pair

FIRST_STEPS = 3  # A model that edits its own weights does so from the start.


class Edits:
    """Compares the weights' checksums with those they had when the last step left them.

    always: code other than the model's may edit them at any time. late: also between backward and the step.
    """

    def __init__(self, always: bool = False, late: bool = False) -> None:
        self.always, self.late, self.steps = always, late, 0
        self._pairs: list[Pair] = []
        self._sums: Tensor | None = None

    def mark(self, pairs: list[Pair]) -> None:
        self._pairs = pairs
        self._sums = _checksums(pairs) if pairs and (self.always or self.steps < FIRST_STEPS) else None

    def alarm(self, pairs: list[Pair]) -> list[Tensor]:
        """A flag that is set if there was an edit, still on the device; or nothing, if there is no need to look."""
        if self._sums is None:
            return []
        if pairs is not self._pairs:  # An audit has made the list anew, and maybe the weights' layout.
            for pair in pairs:
                pair.adopt()
            self.mark(pairs)
            return []
        return [(_checksums(pairs) != self._sums).any()]

    def adopt(self) -> None:
        """After an alarm, take the edits into the masters."""
        assert self._sums is not None
        for pair, changed in zip(self._pairs, (_checksums(self._pairs) != self._sums).tolist(), strict=True):
            if changed:
                pair.adopt()
                if not pair.half.requires_grad:  # Such as a teacher's moving average, which half would round away.
                    pair.stay_wide()
        self.always = True
        self.mark(self._pairs)


def _checksums(pairs: list[Pair]) -> Tensor:
    weights = [pair.half.data for pair in pairs]
    if not weights[0].is_cpu:
        return torch.stack(norm_each(weights))  # One kernel for all. On a CPU it would copy each to fp32.
    bits = [t.view(torch.int16 if t.element_size() == 2 else torch.int32) for t in weights]
    return torch.stack([t.sum(dtype=t.dtype) for t in bits])
