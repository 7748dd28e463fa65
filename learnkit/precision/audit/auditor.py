"""When a run's batches are audited, and how several ranks agree on what they found."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import all_modules, has_forward_pre_hooks
from learnkit._utils.tree import tensors
from learnkit.precision.audit import thresholds
from learnkit.precision.audit.search import Findings, announce, audit, largest_whole_number
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.record import INPUT, Form, record, weights_of
from learnkit.precision.switch import in_form
from learnkit.state.modules import is_stock

Gather = Callable[[Any], list[Any]]
"""From this rank's value to every rank's."""


def is_due(batches: int) -> bool:
    return batches in thresholds.EARLY_AUDITS or batches % thresholds.AUDIT_EVERY == 0


class Auditor:
    """`gather` is None for a single process."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, enabled: bool, gather: Gather | None) -> None:
        self.model, self.dtype, self.enabled, self.gather = model, dtype, enabled, gather
        self._agreed_at = -1  # `Record.pin_changes` when the ranks last compared their pins.

    def before_training(self, job: Job, batch: Batch) -> Findings:
        """A glance, which also covers the half weights that the fit will leave in the model.

        torch's own layers give the same bits with either. Other code may mix a weight with fp32 tensors.
        """
        pinned = {}
        if any(weights_of(m) and (not is_stock(m) or has_forward_pre_hooks(m)) for m in all_modules(self.model)):
            with in_form(self.model, Form.RESTING):
                pinned = audit(replace(job, loss=None, backward=False), batch).pinned
        found = audit(job, batch)
        return self.agree(replace(found, pinned=pinned | found.pinned))

    def before_inference(self, job: Job, batch: Batch) -> None:
        root = record(self.model)
        # A batch that is broken in fp32 too shows nothing, so then the next is audited as well.
        if self.enabled and not (is_due(root.inferred) and audit(job, batch).broken):
            root.inferred += 1

    def input_range(self, xb: Any, device: torch.device) -> list[Tensor]:
        """`value_range` of inputs that are about to be rounded."""
        return self.value_range(xb, device) if self.enabled and INPUT not in record(self.model).pins else []

    def value_range(self, tree: Any, device: torch.device) -> list[Tensor]:
        """The least and the greatest value of each dense float tensor, NaN if it holds one."""
        floats = [t for t in tensors(tree) if t.is_floating_point() and t.layout == torch.strided and not t.is_nested]
        return [end.to(device) for t in floats if t.numel() for end in torch.aminmax(t.detach())]

    def skips_whole_numbers(self, values: list[float]) -> bool:
        return any(abs(value) > largest_whole_number(self.dtype) for value in values)

    def any_rank(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. The same collective finds ranks that have new pins, and shares them."""
        if self.gather is None:
            return list(map(bool, flags))
        has_new_pins = self._agreed_at != record(self.model).pin_changes
        *found, new_pins = map(any, zip(*self.gather((*flags, has_new_pins)), strict=True))
        if new_pins:
            self.agree(Findings())
        return found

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
        return Findings(
            dict(ChainMap(*(theirs.pinned for theirs in found))),
            min((theirs.scale for theirs in found if theirs.scale is not None), default=None),
            next((theirs.broken for theirs in found if theirs.broken), None),
        )
