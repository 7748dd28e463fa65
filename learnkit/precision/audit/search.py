"""Find the parts of a model that half precision breaks, and pin the smallest set that mends them."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.shards import is_shard, largest
from learnkit._utils.tree import HALVES, count_rows, take_rows, tensors
from learnkit.precision.audit import thresholds, together
from learnkit.precision.audit.faults import Fault, first_fault, noise_fault, peak_of
from learnkit.precision.audit.input_range import extreme_rows
from learnkit.precision.audit.regression import Amounts, coarse_amounts
from learnkit.precision.audit.trace import Batch, Job, Trace, trace
from learnkit.precision.masters import exact_rows, exact_values, row_blocks
from learnkit.precision.pins import describe, module_at, pins_of, set_pins, subtree
from learnkit.precision.record import DTYPES, INPUT, LAYOUT, OWNER, WeightMode, lock_of, record, weights_of
from learnkit.precision.scaling.scaler import scale_for
from learnkit.precision.switch import half_weights, precision_of, weight_mode

Cause = Literal["data", "model", "loss", "gradient"]
Depth = Literal["glance", "halves", "whole"]
"""How much of a batch is audited: its most extreme rows; every row, half at a time; or, for a pass that is known to
have failed, that and then all rows at once, with a margin for overflow that another dropout mask would bring."""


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


def audit(job: Job, batch: Batch, depth: Depth = "glance") -> Findings:
    """Compare the half model with its fp32 self on `batch`, pin what it takes, and say so in one line."""
    with lock_of(model := job.model).writing():
        if job.by_hand and not _holds_its_own_weights(model):
            return Findings(broken="model")
        pins = before = pins_of(model)
        try:
            findings = merged(list(_each_ranks(job, batch, depth)))
            pins = pins_of(model)
        finally:
            set_pins(model, pins)
    findings.pinned = {name: reason for name, reason in pins.items() if name not in before}
    announce(model, findings.pinned)
    return findings


def _each_ranks(job: Job, batch: Batch, depth: Depth) -> Iterator[Findings]:
    """Just this batch's, unless the model is sharded."""
    before = pins_of(job.model)
    for rank in together.ranks_to_audit(job.model, batch, routine=depth == "glance"):
        yield (found := _Audit(job, together.batch_of(rank, job.model, batch)).run(depth))
        if depth != "glance" and (found.broken or pins_of(job.model) != before):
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


def largest_whole_number(dtype: torch.dtype) -> float:
    """Past this, half precision skips whole numbers, and so would change an id or a year."""
    return 2 / torch.finfo(dtype).eps


def input_pin(xb: object, dtype: torch.dtype) -> dict[str, str]:
    """The pin that these inputs need, if any."""
    floats = [t for t in tensors(xb) if t.is_floating_point() and t.layout == torch.strided and t.numel()]
    peak = max((float(t.detach().nan_to_num(0, 0, 0).abs().max()) for t in floats), default=0.0)
    return {INPUT: f"it holds values as large as {peak:,.0f}"} if peak > largest_whole_number(dtype) else {}


def weight_pins(model: nn.Module) -> dict[str, str]:
    """Pins for weights outside half's range. A batch may not reach them, as with a rare row of an embedding."""
    half, info, peaks = half_weights(model), torch.finfo(record(model).dtype), {}
    for name, module in model.named_modules():
        if ends := [end for p in weights_of(module) if p in half and p.numel() for end in _ends(p)]:
            peaks[name] = max(abs(float(end)) for end in ends)
    return {
        name: f"its weights are outside the range of {precision_of(model)}"
        for name, peak in peaks.items()
        if info.max < peak < math.inf or 0 < peak < thresholds.SMALLEST_WEIGHT * info.smallest_normal
    }


def _ends(p: Tensor) -> Sequence[Tensor]:
    if is_shard(p):
        return [largest([p])]
    parts = (exact_rows(p, rows) for rows in row_blocks(p)) if p.ndim and p.dtype in HALVES else [exact_values(p)]
    return [end for part in parts for end in part.aminmax()]


class _Audit:
    def __init__(self, job: Job, batch: Batch) -> None:
        self.job, self.model, self.batch = job, job.model, batch
        self.precision = precision_of(self.model)
        self.dtype = DTYPES[self.precision]
        self.findings = Findings()
        self.rows = count_rows(batch) if all(t.layout == torch.strided for t in tensors(batch)) else 1

    def run(self, depth: Depth) -> Findings:
        self._pin(({} if self.job.by_hand else input_pin(self.batch[0], self.dtype)) | weight_pins(self.model))
        n, before = self.rows, pins_of(self.model)
        if depth == "glance":
            count = max(min(n // 2, thresholds.GLANCE_ROWS), 1 if self.job.backward else min(n, 2))
            fault = self._look(extreme_rows(self.batch, count), mend=False)
            if fault is None:
                return self.findings
            if not fault.certain and n < thresholds.FEW_ROWS:
                self._look(slice(n), mend=True)
                return self.findings
        size = math.ceil(n / 2)
        for start in range(0, n, size):
            self._look(slice(max(min(start, n - size), 0), start + size), mend=True)
            if self.rows == 1:  # The batch turned out not to be sliceable.
                break
        if depth == "whole" and pins_of(self.model) == before and not self.findings.broken:
            self._look(slice(n), mend=True, headroom=thresholds.OVERFLOW_HEADROOM if self.job.backward else 1)
        return self.findings

    def _look(self, rows: slice | list[int], mend: bool, headroom: int = 1) -> Fault | None:
        """Audit these rows, and return the fault that is left."""
        batch = self.batch if self.rows == 1 else take_rows(self.batch, rows)
        exact = self._exact(batch)
        if exact.error is not None and self.rows > 1:
            self.rows, batch = 1, self.batch
            exact = self._exact(batch)
        if exact.error is not None:
            return None  # The real pass will raise it.
        cause = _cause(exact, batch)
        self.findings.broken = self.findings.broken or cause
        if not _peak_gradient(exact, {}) < math.inf:
            return None
        amounts = coarse_amounts(exact.outputs, self.batch[1], self.dtype)
        self._pin(self._output_pins(exact, amounts))

        def fault_now(strict_at: int = -1) -> Fault | None:
            scale = scale_for(_peak_gradient(exact, pins_of(self.model))) if self.dtype == torch.float16 else 1.0
            half = together.agreed(trace(self.job, batch, scale, exact.choices), self.model)
            self.findings.near_overflow = half.largest_result * thresholds.RANGE_HEADROOM > torch.finfo(self.dtype).max
            return first_fault(exact, half, self.dtype, strict_at, headroom) or noise_fault(exact, half, amounts)

        fault = fault_now()
        if mend and fault is not None and fault.certain and (beyond := self._beyond_range(exact)):
            self._pin(beyond)  # All at once, since there may be dozens and the search takes a pass for each.
            fault = fault_now()
        while mend and fault is not None and self._mend(fault, fault_now):
            fault = fault_now()
        if (mend or fault is None) and (peak := _peak_gradient(exact, pins_of(self.model))):
            scales, name = self.findings.scales, self.job.optimizer()
            scales[name] = min(scale_for(peak), scales.get(name, math.inf))
        return fault

    def _exact(self, batch: Batch) -> Trace:
        with weight_mode(self.model, WeightMode.REFERENCE):
            return together.agreed(trace(self.job, batch), self.model)

    def _pin(self, pins: dict[str, str]) -> None:
        if pins:
            set_pins(self.model, pins | pins_of(self.model), on_trial=True)

    def _output_pins(self, exact: Trace, amounts: list[Amounts]) -> dict[str, str]:
        """A regression's last layers, if half cannot tell its targets apart. They need not fail first."""
        pins: dict[str, str] = {}
        for each in amounts:
            near = f"{each.near:,.0f}" if each.near >= 100 else f"{each.near:.3g}"
            reason = f"{self.precision} cannot hold results near {near} well enough"
            pins |= dict.fromkeys(sorted(exact.outputs[each.position].layers), reason)
        return pins

    def _beyond_range(self, exact: Trace) -> dict[str, str]:
        """The half layers whose true output half cannot hold."""
        half = half_weights(self.model)
        leaves = {name: m for name, m in self.model.named_modules() if not list(m.children())}
        layers = {name for name, module in leaves.items() if not half.isdisjoint(weights_of(module))}
        outputs = [(spot.module, t) for spot, t in exact.samples.items() if spot.kind == "output"]
        peaks = [(name, peak_of(t.nan_to_num(0, 0, 0))) for name, t in outputs if name in layers]
        limit = torch.finfo(self.dtype).max
        return {name: f"{self.precision} cannot hold its result {peak:,.0f}" for name, peak in peaks if peak > limit}

    def _mend(self, fault: Fault, fault_now: Callable[[int], Fault | None]) -> bool:
        """Keep the first candidate that gets the pass beyond `fault`, cut down to the pins that it needs."""
        before = pins_of(self.model)

        def with_pins(names: list[str]) -> None:
            set_pins(self.model, before | dict.fromkeys(names, f"in {self.precision} {fault.reason}"), on_trial=True)

        def helps(names: list[str]) -> bool:
            with_pins(names)
            left = fault_now(fault.index)
            return left is None or left.index > fault.index

        tried: list[set[str]] = [set()]
        for candidate in self._candidates(fault):
            names = [name for name in candidate if name not in before]
            if set(names) not in tried:
                tried.append(set(names))
                if helps(names):
                    with_pins(_needed(sorted(names, key=self._cost), [], helps))
                    return True
        with_pins([])
        return False

    def _candidates(self, fault: Fault) -> Iterator[list[str]]:
        if record(self.model).channels_last and fault.certain:
            yield [LAYOUT]
        yield from ([name] for name in fault.suspects)
        name = "" if fault.suspects[-1] == INPUT else fault.suspects[-1]
        while name:
            yield subtree(self.model, name)
            name = name.rpartition(".")[0]
            yield [name]
        yield [INPUT, *subtree(self.model, "")]

    def _cost(self, name: str) -> int:
        own = () if name in (INPUT, LAYOUT) else module_at(self.model, name).parameters(recurse=False)
        return sum(p.numel() for p in own)


def _needed(optional: list[str], kept: list[str], helps: Callable[[list[str]], bool]) -> list[str]:
    """By bisection, a least part of `optional` that still helps along with `kept`. Its front is preferred."""
    if len(optional) < 2:
        return optional
    front, back = optional[: len(optional) // 2], optional[len(optional) // 2 :]
    if helps(kept + front):
        return _needed(front, kept, helps)
    back = _needed(back, kept + front, helps)
    return back if helps(kept + back) else _needed(front, kept + back, helps) + back


def _peak_gradient(exact: Trace, pins: dict[str, str]) -> float:
    """The largest of the gradients that half precision would have to hold."""
    own = [t for spot, t in exact.samples.items() if spot.kind == "gradient" and spot.module not in pins]
    return float(torch.cat([*own, *exact.flows.values()]).abs().max()) if own or exact.flows else 0.0


def _cause(exact: Trace, batch: Batch) -> Cause | None:
    """Why the fp32 pass is not finite, if it is not."""
    results = [(spot.kind, t) for spot, t in exact.samples.items() if spot.kind not in ("input", "output", "state")]
    if any(len(t) > 1 for kind, t in results if kind == "prediction"):  # A lone number beside those is its own loss.
        results = [(kind, t) for kind, t in results if kind != "prediction" or len(t) > 1]
    bad = {kind for kind, t in results if not _finite(t, allow_mask=kind == "prediction")}
    if not bad:
        return None
    if not all(_finite(t) for t in tensors(batch) if t.is_floating_point() and t.layout == torch.strided):
        return "data"
    huge = any(t.abs().max() > thresholds.DIVERGED for kind, t in results if kind == "prediction")
    return "model" if "prediction" in bad or huge else "loss" if "loss" in bad else "gradient"


def _finite(t: Tensor, allow_mask: bool = False) -> bool:
    return bool((t < math.inf).all() if allow_mask else t.isfinite().all())
