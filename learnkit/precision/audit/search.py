"""The audit: choose the rows and passes to compare, and pin until no fault is left."""

import gc
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from learnkit._utils.asserts import OutOfRangeError
from learnkit._utils.errors import is_out_of_memory
from learnkit._utils.memory import release_caches
from learnkit._utils.notices import say
from learnkit._utils.shards import is_shard
from learnkit._utils.tree import count_rows, take_rows, tensors
from learnkit.precision.audit import input_range, thresholds, together
from learnkit.precision.audit.faults import (
    Cause,
    Fault,
    cause_in_fp32,
    first_fault,
    is_finite,
    noise_fault,
    peak_gradient,
    suspicious_errors,
)
from learnkit.precision.audit.range_pins import input_pin, output_pins, overflow_pins, weight_pins
from learnkit.precision.audit.regression import coarse_amounts
from learnkit.precision.audit.smallest_fix import pin_smallest_fix
from learnkit.precision.audit.trace import Batch, Job, Spot, Trace, outline_of, trace
from learnkit.precision.audit.weight_access import reference_weights
from learnkit.precision.device_rules import STATISTICS_NORMS
from learnkit.precision.masters import MASTER
from learnkit.precision.pins import describe, pins_of, set_pins
from learnkit.precision.record import DTYPES, LAYOUT, OWNER, lock_of, record
from learnkit.precision.scaling.scaler import scale_for
from learnkit.precision.switch import half_weights, precision_of
from learnkit.state.modules import device_of

Depth = Literal["routine", "full", "after_failure"]
"""Where rows are independent, a routine audit takes the most extreme ones and a full audit takes all, half at a time.
Any other batch is taken whole. After a failed pass, results that are merely close to overflow count as faults too."""

_known_errors: WeakKeyDictionary[nn.Module, dict[torch.dtype, dict[Spot, float]]] = WeakKeyDictionary()
"""Each model's suspicious errors that proved to be rounding. Later audits, of any fit, need not trace them again."""


@dataclass
class Findings:
    pinned: dict[str, str] = field(default_factory=dict)  # The new pins, with their reasons.
    scales: dict[str, float] = field(default_factory=dict)  # For each optimizer, a loss scale that suits it.
    broken: Cause | None = None  # What is not finite in fp32 either.
    near_overflow: bool = False  # Somewhat larger inputs might overflow.


def merged(found: Sequence[Findings]) -> Findings:
    """Of several passes, or of several ranks."""
    scales = sorted((pair for each in found for pair in each.scales.items()), reverse=True)  # The lowest counts.
    return Findings(
        dict(ChainMap(*(each.pinned for each in found))),
        dict(scales),
        next((each.broken for each in found if each.broken), None),
        any(each.near_overflow for each in found),
    )


def audit(job: Job, batch: Batch, depth: Depth = "routine") -> Findings:
    """Compare half precision with fp32 on `batch`, pin the modules that fail, and tell the user.

    Raises `OutOfRangeError` if even the fp32 pass would trip a device-side assert.
    """
    with lock_of(model := job.model).writing():
        if job.by_hand and not _holds_its_own_weights(model):
            return Findings(broken="model")
        pins = before = pins_of(model)
        changes = record(model).pin_changes
        try:
            findings = merged(list(_each_ranks(job, batch, depth)))
            pins = pins_of(model)
        finally:
            if record(model).pin_changes != changes:
                set_pins(model, pins)
    findings.pinned = {name: reason for name, reason in pins.items() if name not in before}
    announce(model, findings.pinned)
    return findings


def _each_ranks(job: Job, batch: Batch, depth: Depth) -> Iterator[Findings]:
    """The findings for this batch or, if the model is sharded, for the batches of several ranks."""
    before = pins_of(job.model)
    for rank in together.ranks_to_audit(job.model, batch, routine=depth == "routine"):
        yield (found := _Audit(job, together.batch_of(rank, job.model, batch)).run(depth))
        if depth != "routine" and (found.broken or pins_of(job.model) != before):
            return


def _holds_its_own_weights(model: nn.Module) -> bool:
    """Under `functional_call` it holds others, which the audit must not convert."""
    owner, plain = record(model).owner, any(type(p) is Tensor for p in model.parameters())
    return not plain and all(is_shard(p) or vars(p).get(OWNER) == owner for p in half_weights(model))


def announce(model: nn.Module, pinned: dict[str, str]) -> None:
    pinned = dict(pinned)
    if reason := pinned.pop(LAYOUT, None):
        say(f"{precision_of(model)}: not using channels_last, because with it {reason}.")
    if pinned:
        names = [describe(model, name) for name in pinned]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        say(f"{precision_of(model)}: keeping {listed} in fp32, because {next(iter(pinned.values()))}.")


class _Audit:
    def __init__(self, job: Job, batch: Batch) -> None:
        self.job, self.model, self.batch = job, job.model, batch
        self.precision = precision_of(self.model)
        self.dtype = DTYPES[self.precision]
        self.findings, self.outline = Findings(), outline_of(self.model)
        self.known_errors = _known_errors.setdefault(self.model, {}).setdefault(self.dtype, {})
        self.can_slice = job.independent_rows and all(t.layout == torch.strided for t in tensors(batch))
        self.rows_tried = 0  # In the latest pass.

    def run(self, depth: Depth) -> Findings:
        """Audit the batch. If memory runs out, audit its forward pass alone, and failing that, nothing."""
        job = self.job
        self._pin({} if job.by_hand else input_pin(self.batch[0], self.model))
        self._fits_in_memory(lambda: self._pin(weight_pins(self.model)))
        if self._fits_in_slices(depth):
            return self.findings
        self.job = replace(job, backward=False)
        with torch.no_grad():
            forward_fits = (job.backward or job.by_hand) and self._fits_in_slices(depth)
        if not forward_fits:
            self._say_once("skipping the audit")
        elif job.backward:
            self._say_once("auditing only the forward pass")
        return self.findings

    def _fits_in_slices(self, depth: Depth) -> bool:
        """Compare half of the rows at a time, or fewer if memory runs out."""
        size = math.ceil(count_rows(self.batch) / 2)
        while not self._fits_in_memory(partial(self._compare_batch, depth, size)):
            is_noisy = any(isinstance(module, STATISTICS_NORMS) for module in self.model.modules())
            if not (2 * thresholds.ROUTINE_ROWS if is_noisy else 2) <= self.rows_tried <= size:
                return False
            size = self.rows_tried // 2
        return True

    def _fits_in_memory(self, work: Callable[[], None]) -> bool:
        """Do `work`. If it runs out of memory, its pins and findings are dropped, and caches make room for a retry."""
        before = pins_of(self.model)
        for _ in range(2):
            try:
                work()
                return True
            except Exception as error:
                if not (is_out_of_memory(error) and together.all_ranks_failed(self.model)):
                    raise
            gc.collect()  # The traceback's frames hold the activations, and may be part of a cycle.
            has_room = together.on_any_rank(self.model, release_caches())
            set_pins(self.model, before, widen=False)
            self.findings = Findings()
            if not has_room:
                break
        return False

    def _say_once(self, what: str) -> None:
        if what not in (root := record(self.model)).memory_notices:
            root.memory_notices += (what,)
            hint = "" if self.job.independent_rows else " For independent rows, pass independent_rows=True."
            say(f"{self.precision}: {what}, because fp32 does not fit in memory.{hint}")

    def _compare_batch(self, depth: Depth, size: int) -> None:
        """size: the most rows in a slice."""
        n, before, backward = count_rows(self.batch), pins_of(self.model), self.job.backward
        if self.can_slice and depth == "routine":
            count = max(min(n // 2, size, thresholds.ROUTINE_ROWS), 1 if backward else min(n, 2))
            fault = self._compare(input_range.extreme_rows(self.batch, count), pin=False)
            if fault is None:
                return
            self.can_slice &= fault.certain or n >= thresholds.FEW_ROWS
        was_sliced = self.can_slice and n > 1
        slices = [slice(start, start + size) for start in (*range(0, n - size, size), n - size)] if was_sliced else []
        for rows in sorted(slices, key=lambda rows: backward and is_finite(take_rows(self.batch, rows))) or [slice(n)]:
            self._compare(rows)
            if not self.can_slice or (backward and self.findings.broken == "data"):  # No pin can save such a batch.
                break
        is_unexplained = depth == "after_failure" and pins_of(self.model) == before and not self.findings.broken
        if is_unexplained and (was_sliced or backward):
            self.rows_tried = n
            self._search(self.batch, headroom=thresholds.OVERFLOW_HEADROOM if backward else 1)

    def _compare(self, rows: slice | list[int], pin: bool = True) -> Fault | None:
        """Audit these rows, or the whole batch if it cannot be sliced. Returns the fault that is left."""
        batch, before = take_rows(self.batch, rows) if self.can_slice else self.batch, pins_of(self.model)
        self.rows_tried, earlier_scales = count_rows(batch), dict(self.findings.scales)
        if self.outline is None or (suspicious := self._compare_outline(batch)) is None:
            self.outline = None
            return self._search(batch, pin)
        if not suspicious:
            return None
        outlines_scales, self.findings.scales = self.findings.scales, earlier_scales
        fault = self._search(batch, pin)
        if fault is None and pins_of(self.model) == before:
            self.known_errors |= suspicious
            self.findings.scales = outlines_scales  # As once the errors are known, which after a resume they are not.
        return fault

    def _compare_outline(self, batch: Batch) -> dict[Spot, float] | None:
        """The quick comparison. Returns its suspicious errors, or None if there is a fault or a module to be named."""
        exact = self._exact(batch, self.outline)
        if exact.error is not None or coarse_amounts(exact.outputs, self.batch[1], self.dtype):
            return None
        if not self._can_compare_with(exact, batch):
            return {}
        half = self._half(batch, exact, self.outline)
        if first_fault(exact, half, self.dtype) is not None:
            return None
        self._note_scale(exact)
        return suspicious_errors(exact, half, self.dtype, self.known_errors)

    def _search(self, batch: Batch, pin: bool = True, headroom: int = 1) -> Fault | None:
        """Trace every module, and pin those that fail. Returns the fault that is left."""
        exact = self._exact(batch)
        if exact.error is not None and self.can_slice:  # BatchNorm refuses a single row, for example.
            self.can_slice, batch, self.rows_tried = False, self.batch, count_rows(self.batch)
            exact = self._exact(batch)
        if isinstance(exact.error, OutOfRangeError):  # In the real pass, this would be a device-side assert.
            place = f"\nRaised in {describe(self.model, exact.stack[-1])}." if exact.stack else ""
            raise type(exact.error)(f"{exact.error}{place}")
        if exact.error is not None:
            return None  # The real pass will raise it.
        if not self._can_compare_with(exact, batch):
            return None
        amounts = coarse_amounts(exact.outputs, self.batch[1], self.dtype)
        self._pin(output_pins(self.model, exact, amounts))

        def fault_now(strict_at: int = -1) -> Fault | None:
            half = self._half(batch, exact)
            return first_fault(exact, half, self.dtype, strict_at, headroom) or noise_fault(exact, half, amounts)

        fault = fault_now()
        if pin and fault is not None and fault.certain and (beyond := overflow_pins(self.model, exact)):
            self._pin(beyond)  # All at once, since there may be dozens and the search takes a pass for each.
            fault = fault_now()
        while pin and fault is not None and pin_smallest_fix(self.model, fault, fault_now):
            fault = fault_now()
        if pin or fault is None:
            self._note_scale(exact)
        return fault

    def _can_compare_with(self, exact: Trace, batch: Batch) -> bool:
        """Notes what is not finite in fp32. Only gradients that are not leave nothing to compare."""
        self.findings.broken = self.findings.broken or cause_in_fp32(exact, batch)
        return peak_gradient(exact, {}) < math.inf

    def _note_scale(self, exact: Trace) -> None:
        if peak := peak_gradient(exact, pins_of(self.model)):
            scales, name = self.findings.scales, self.job.optimizer()
            scales[name] = min(scale_for(peak), scales.get(name, math.inf))

    def _half(self, batch: Batch, exact: Trace, outline: set[nn.Module] | None = None) -> Trace:
        scale = scale_for(peak_gradient(exact, pins_of(self.model))) if self.dtype == torch.float16 else 1.0
        half = together.agreed(trace(self.job, batch, scale, exact.choices, outline), self.model)
        self.findings.near_overflow = half.largest_result * thresholds.RANGE_HEADROOM > torch.finfo(self.dtype).max
        return half

    def _exact(self, batch: Batch, outline: set[nn.Module] | None = None) -> Trace:
        # If the masters fill the GPU as they come back, this is the room in which they can be turned to half again.
        sizes = [p.nbytes for p in self.model.parameters() if MASTER in vars(p)]
        _reserve = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=device_of(self.model))
        with reference_weights(self.model):
            return together.agreed(trace(self.job, batch, outline=outline), self.model)

    def _pin(self, pins: dict[str, str]) -> None:
        if pins:
            set_pins(self.model, pins | pins_of(self.model), widen=False)
