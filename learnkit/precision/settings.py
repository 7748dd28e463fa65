"""The options and the lasting state of mixed precision, which a fit and `MixedTraining` share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from torch import nn

from learnkit._utils.cancel import RetryBatchException, SkipBatchException
from learnkit.precision.audit.input_range import Ranges
from learnkit.precision.audit.search import Findings
from learnkit.precision.pins import Selector, keep_in_fp32
from learnkit.precision.record import Precision, checked_owners, record
from learnkit.precision.scaler import LossScaler
from learnkit.precision.skipped_batches import SkippedBatches
from learnkit.precision.switch import set_precision


@dataclass(eq=False)
class HalfSettings:
    """The options of mixed precision, and what it carries from one call to the next."""

    precision: Precision
    scaler: LossScaler
    keep_fp32: Selector | Iterable[Selector] | None = None
    audit: bool = True
    channels_last: bool | None = None
    skipped: SkippedBatches = field(default_factory=SkippedBatches)  # In the latest fit.
    covered: Ranges = field(default_factory=list)  # The sizes of input that this fit's audits vouch for.

    def __post_init__(self) -> None:
        self.finds_scale = not self.scaler.calibrated

    def switch(self, model: nn.Module) -> None:
        keep_in_fp32(model, self.keep_fp32)
        set_precision(model, self.precision)
        record(model).audited = self.audit

    def recover(self, bad_loss: bool, found: Findings) -> NoReturn:
        """After a loss or gradients that are not finite: retry the batch if that can save it, and else skip it."""
        scaler = self.scaler
        if found.pinned:
            raise RetryBatchException
        overflowed = scaler.dynamic and not bad_loss and not found.broken
        if overflowed and self.finds_scale and (scaler.lower_for_this_batch(found.scale) or scaler.try_lower()):
            raise RetryBatchException
        if overflowed:
            scaler.back_off()
            if not scaler.calibrated:  # The first scale is still being searched for.
                raise RetryBatchException
        scaler.end_batch()
        if overflowed:
            self.skipped.overflows += 1
        else:
            self.skipped.add_bad(found.broken or ("scale" if not bad_loss and scaler.scale > 1 else "unknown"))
        raise SkipBatchException(overflowed)

    def accept(self, model: nn.Module) -> None:
        """After a batch whose loss and gradients are finite."""
        self.skipped.bad_in_a_row = 0
        self.scaler.end_batch()
        checked_owners.add(record(model).owner)
