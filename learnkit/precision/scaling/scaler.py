"""The loss scale, which keeps small gradients from rounding to zero in fp16."""

import math
from dataclasses import dataclass

from learnkit._utils.errors import NonFiniteError

FLOOR, CEILING = 2.0**-40, 2.0**40
START = 2.0**16  # As `GradScaler`'s.
PEAK_LOW, PEAK_HIGH = 2**5, 2**11  # The largest scaled gradient stays below the second, 32 times under overflow.
UNDERFLOW = 2.0**-4  # If the largest scaled gradient is below this, those 1,000 times smaller are losing bits.
FAR_TOO_LOW = 16  # An audit raises a scale only if it could be this many times larger.
SEARCH_STEP, SEARCH_MARGIN = 16, 4  # With no audit, the first scale falls by the one, and then keeps the other spare.


@dataclass
class LossScaler:
    """Halves the scale at each overflow, and doubles it after `growth_interval` clean steps, as `GradScaler` does."""

    scale: float = START
    dynamic: bool = True
    growth_interval: int = 500
    calibrated: bool = False
    clean: int = 0  # Steps since the scale last changed.
    probing: bool = False  # The scale last went up, so an overflow is no surprise.
    lowered: bool = False  # The scale was lowered to suit this batch.
    lowered_last_batch: bool = False  # That batch may have been an outlier.
    # An audit sees the model's loss alone. Callbacks may add to it or scale it, so its scale is tried on the real pass.
    candidate_scale: float | None = None  # What an audit found, until a real pass has fitted.
    correction: float = 1.0  # The scale that suits the real pass, over the one that an audit finds.

    def __post_init__(self) -> None:
        if not FLOOR <= self.scale <= CEILING:
            raise ValueError(f"The loss scale must be between 2**-40 and 2**40, not {self.scale}.")
        if self.growth_interval < 1:
            raise ValueError(f"growth_interval must be at least 1, not {self.growth_interval}.")

    def calibrate(self, scale: float) -> None:
        """Take a scale that an audit found, unless ours is calibrated, suits the usual batch and is not far too low."""
        self.candidate_scale, scale = scale, _bounded(scale * self.correction)
        if not self.calibrated or self.lowered_last_batch or scale > FAR_TOO_LOW * self.scale:
            self.scale, self.calibrated, self.probing = scale, True, False

    def lower_for_this_batch(self, found: float | None) -> bool:
        """After an overflow, take the scale that an audit found, if it is lower."""
        if found is None or (scale := _bounded(found * min(self.correction, 1))) >= self.scale:
            return False
        self.scale, self.clean, self.lowered = scale, 0, True
        return True

    def try_lower(self) -> bool:
        """After an overflow that an audit does not explain, search downwards if the scale is still a candidate."""
        if self.candidate_scale is None or self.probing or self.scale <= FLOOR:
            return False
        self._correct(self.scale / SEARCH_STEP)
        return True

    def settle_candidate(self, peak: float) -> bool:
        """Given the real pass's largest gradient. Returns whether it was so small that the pass must be repeated."""
        suits, underflows = scale_for(peak), 0 < peak * self.scale < UNDERFLOW
        if self.candidate_scale is not None and (underflows or (peak > 0 and suits * SEARCH_MARGIN <= self.scale)):
            self._correct(suits)
        self.candidate_scale = None
        return underflows

    def _correct(self, scale: float) -> None:
        assert self.candidate_scale is not None
        self.scale, self.clean = _bounded(scale), 0
        self.correction = self.scale / self.candidate_scale

    def end_batch(self) -> None:
        self.lowered_last_batch, self.lowered, self.candidate_scale = self.lowered, False, None

    def accept(self) -> None:
        """Note a step with finite gradients."""
        if not self.calibrated and self.scale < START:  # The first scale that fitted may have only just done so.
            self.scale = max(self.scale / SEARCH_MARGIN, FLOOR)
        self.calibrated = True
        self.clean += 1
        if self.dynamic and self.clean >= self.growth_interval:
            self.scale, self.clean, self.probing = min(2 * self.scale, CEILING), 0, True

    def back_off(self) -> None:
        """Note an overflow. Until the first clean step the scale falls faster."""
        self.clean, self.probing = 0, False
        if self.dynamic:
            if self.scale <= FLOOR:
                self.scale, self.calibrated = START, False
                raise NonFiniteError(
                    "The gradients overflow fp16 at every loss scale down to 2**-40. The weights are as they were "
                    "after the last good step. Lower the learning rate, or use to_bf16() or to_fp32()."
                )
            self.scale = max(self.scale / (2 if self.calibrated else SEARCH_STEP), FLOOR)


def _bounded(scale: float) -> float:
    return min(max(scale, FLOOR), CEILING)


def scale_for(peak: float) -> float:
    """The usual start, moved as far as it takes to put the largest gradient between PEAK_LOW / 2 and PEAK_HIGH."""
    if not 0 < peak < math.inf:
        return START
    unit = 2.0 ** -math.ceil(math.log2(peak))
    return min(max(START, PEAK_LOW * unit), PEAK_HIGH * unit, CEILING) if PEAK_HIGH * unit > FLOOR else FLOOR


def new_scaler(precision: str, loss_scale: float | None, dynamic: bool, growth_interval: int) -> LossScaler:
    """With no `loss_scale`, fp16 finds its own on the first batch, and bf16, which has fp32's range, needs none."""
    if precision not in ("fp16", "bf16"):
        raise ValueError(f"Mixed precision is 'fp16' or 'bf16', not {precision!r}.")
    if loss_scale is not None:
        return LossScaler(float(loss_scale), dynamic, growth_interval, calibrated=True)
    if precision == "bf16":
        return LossScaler(1.0, False, growth_interval, calibrated=True)
    return LossScaler(START if dynamic else 512.0, dynamic, growth_interval, calibrated=not dynamic)
