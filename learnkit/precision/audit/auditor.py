"""When a batch is audited, and how several ranks agree on what they found."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

from torch import nn

from learnkit.precision.audit import input_range
from learnkit.precision.audit.input_range import Ranges
from learnkit.precision.audit.input_range import is_due as is_due
from learnkit.precision.audit.search import Findings, announce, merged
from learnkit.precision.audit.trace import can_be_rescued as can_be_rescued
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.record import record

Gather = Callable[[Any], list[Any]]


def input_limits(model: nn.Module, by_hand: bool, covered: Ranges, count: int) -> Ranges:
    return input_range.input_limits(record(model), by_hand, covered, count)


class Auditor:
    """`gather` is None for a single process."""

    def __init__(self, model: nn.Module, gather: Gather | None) -> None:
        self.model, self.gather = model, gather
        self._agreed_at = -1  # `Record.pin_changes` when the ranks last compared their pins.

    def any_rank(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. The same collective finds ranks that have new pins, and shares them."""
        if self.gather is None:
            return list(map(bool, flags))
        has_new_pins = self._agreed_at != record(self.model).pin_changes
        *found, new_pins = map(any, zip(*self.gather((*flags, has_new_pins)), strict=True))
        if new_pins:
            self.agree(Findings())
        return found

    def largest(self, value: float) -> float:
        """On any rank."""
        return value if self.gather is None else max(self.gather(value))

    def agree(self, own: Findings) -> Findings:
        """Give every rank the pins that any has, and make one finding of theirs."""
        if self.gather is None:
            return own
        root, before = record(self.model), pins_of(self.model)
        found, pins, inferred = zip(*self.gather((own, before, root.inferred)), strict=True)
        if (joined := dict(ChainMap(*pins))) != before:
            set_pins(self.model, joined)
            announce(self.model, {name: reason for name, reason in joined.items() if name not in before})
        root.inferred, self._agreed_at = max(inferred), root.pin_changes
        return merged(found)
