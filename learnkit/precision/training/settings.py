"""The options and the lasting state of mixed precision, which a fit and `MixedTraining` share."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

from torch import nn

from learnkit.precision.audit.input_range import Ranges
from learnkit.precision.audit.search import Findings
from learnkit.precision.pins import Selector, keep_in_fp32
from learnkit.precision.record import Precision, record
from learnkit.precision.scaling.scaler import LossScaler
from learnkit.precision.scaling.skipped_batches import SkippedBatches
from learnkit.precision.switch import set_precision


class Outcome(Enum):
    """What became of one try at a batch."""

    DONE = auto()
    RETRY = auto()  # With new pins, or at another loss scale.
    SKIP_OVERFLOW = auto()  # Only a scaled gradient was not finite, so the loss still counts.
    SKIP = auto()


@dataclass(eq=False)
class HalfSettings:
    """The options of mixed precision, and what it carries from one call to the next."""

    precision: Precision
    scaler: LossScaler  # That of the only optimizer, or of all as one.
    keep_fp32: Selector | Iterable[Selector] | None = None
    audit: bool = True
    channels_last: bool | None = None
    skipped: SkippedBatches = field(default_factory=SkippedBatches)  # In the latest fit.
    audited_ranges: Ranges = field(default_factory=list)  # The input sizes that this fit's audits cover.

    def __post_init__(self) -> None:
        self.finds_scale = not self.scaler.calibrated
        self.scalers = defaultdict(partial(replace, replace(self.scaler)), {"": self.scaler})  # By optimizer.

    def switch(self, model: nn.Module) -> None:
        keep_in_fp32(model, self.keep_fp32)
        set_precision(model, self.precision)
        record(model).audited = self.audit

    def recover(self, bad_loss: bool, found: Findings, optimizer: str = "") -> Outcome:
        """After a loss or gradients that are not finite: retry the batch if that can save it, and else skip it."""
        if found.pinned:
            return Outcome.RETRY
        scaler = self.scalers[optimizer]
        if bad_loss or found.broken or not scaler.dynamic:
            scaler.end_batch()
            self.skipped.add_bad(found.broken or ("scale" if not bad_loss and scaler.scale > 1 else "unknown"))
            return Outcome.SKIP
        if self.finds_scale and (scaler.lower_for_this_batch(found.scales.get(optimizer)) or scaler.try_lower()):
            return Outcome.RETRY
        scaler.back_off()
        if not scaler.calibrated:  # The first scale is still being searched for.
            return Outcome.RETRY
        scaler.end_batch()
        self.skipped.overflows += 1
        return Outcome.SKIP_OVERFLOW
