"""The options and the lasting state of mixed precision, which a fit and `MixedTraining` share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from torch import nn

from learnkit._utils.cancel import RetryBatchException, SkipBatchException
from learnkit.precision.audit.input_range import Ranges
from learnkit.precision.audit.search import Findings
from learnkit.precision.pins import Selector, keep_in_fp32
from learnkit.precision.record import Precision, checked_owners, record
from learnkit.precision.scaling.scaler import LossScaler
from learnkit.precision.scaling.skipped_batches import SkippedBatches
from learnkit.precision.switch import set_precision


@dataclass(eq=False)
class HalfSettings:
    """The options of mixed precision, and what it carries from one call to the next."""

    precision: Precision
    scaler: LossScaler  # That of the only optimizer, or of all as one.
    keep_fp32: Selector | Iterable[Selector] | None = None
    audit: bool = True
    channels_last: bool | None = None
    skipped: SkippedBatches = field(default_factory=SkippedBatches)  # In the latest fit.
    covered: Ranges = field(default_factory=list)  # The sizes of input that this fit's audits vouch for.

    def __post_init__(self) -> None:
        self.finds_scale, self._new_scaler = not self.scaler.calibrated, replace(self.scaler)
        self.scalers = {"": self.scaler}

    def scaler_of(self, optimizer: str) -> LossScaler:
        if optimizer not in self.scalers:
            self.scalers[optimizer] = replace(self._new_scaler)
        return self.scalers[optimizer]

    def switch(self, model: nn.Module) -> None:
        keep_in_fp32(model, self.keep_fp32)
        set_precision(model, self.precision)
        record(model).audited = self.audit

    def recover(self, bad_loss: bool, found: Findings, optimizer: str = "") -> NoReturn:
        """After a loss or gradients that are not finite: retry the batch if that can save it, and else skip it."""
        scaler, suiting = self.scaler_of(optimizer), found.scales.get(optimizer)
        if found.pinned:
            raise RetryBatchException
        overflowed = scaler.dynamic and not bad_loss and not found.broken
        if overflowed and self.finds_scale and (scaler.lower_for_this_batch(suiting) or scaler.try_lower()):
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

    def accept(self, model: nn.Module, optimizer: str = "") -> None:
        """After a backward pass whose loss and gradients are finite."""
        self.scaler_of(optimizer).end_batch()
        checked_owners.add(record(model).owner)
