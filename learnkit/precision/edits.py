"""Notice in mid-fit that half weights were edited through `.data`, which leaves no mark on them."""

import torch
from torch import Tensor

from learnkit.precision.pair import Pair
from learnkit.torch_private import norm_each

FIRST_STEPS = 3  # A model that edits its own weights does so from the start.


class Edits:
    """Compares the weights' norms with those they had when the last step left them.

    always: code other than the model's may edit them at any time. late: also between backward and the step.
    """

    def __init__(self, always: bool = False, late: bool = False) -> None:
        self.always, self.late, self.steps = always, late, 0
        self._pairs: list[Pair] = []
        self._norms: Tensor | None = None

    def mark(self, pairs: list[Pair]) -> None:
        self._pairs = pairs
        self._norms = _norms(pairs) if pairs and (self.always or self.steps < FIRST_STEPS) else None

    def alarm(self, pairs: list[Pair]) -> list[Tensor]:
        """A flag that is set if there was an edit, still on the device; or nothing, if there is no need to look."""
        if self._norms is None:
            return []
        if pairs is not self._pairs:  # An audit has made the list anew, and maybe the weights' layout.
            for pair in pairs:
                pair.adopt()
            self.mark(pairs)
            return []
        return [(_norms(pairs) != self._norms).any()]

    def adopt(self) -> None:
        """After an alarm, take the edits into the masters."""
        assert self._norms is not None
        for pair, changed in zip(self._pairs, (_norms(self._pairs) != self._norms).tolist(), strict=True):
            if changed:
                pair.adopt()
                if not pair.half.requires_grad:  # Such as a teacher's moving average, which half would round away.
                    pair.stay_wide()
        self.always = True
        self.mark(self._pairs)


def _norms(pairs: list[Pair]) -> Tensor:
    with torch.no_grad():
        return torch.stack(norm_each([pair.half for pair in pairs]))
