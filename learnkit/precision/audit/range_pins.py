"""Pins for values that half precision cannot hold. They follow from the values alone, with no search."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from learnkit._utils.shards import is_shard, largest
from learnkit._utils.to_host import to_host
from learnkit._utils.tree import HALVES
from learnkit.precision.audit import input_range, thresholds
from learnkit.precision.audit.faults import peak_of
from learnkit.precision.audit.regression import RegressionTargets
from learnkit.precision.audit.trace import Trace
from learnkit.precision.masters import MASTER, arrived_half, exact_rows, exact_values, is_stale, row_blocks
from learnkit.precision.record import INPUT, record, weights_of
from learnkit.precision.switch import half_weights, precision_of


def input_pin(xb: object, model: nn.Module) -> dict[str, str]:
    """The pin that these inputs need, if any."""
    peak = max((high for _, high in input_range.read(xb)), default=0.0)
    is_large = peak > input_range.largest_whole_number(record(model).dtype)
    return {INPUT: f"it holds values as large as {peak:,.0f}"} if is_large else {}


def weight_pins(model: nn.Module) -> dict[str, str]:
    """Pins for weights outside half's range. A batch may not reach them, as with a rare row of an embedding."""
    half, info = half_weights(model), torch.finfo(record(model).dtype)
    least = thresholds.SMALLEST_WEIGHT * info.smallest_normal
    held = ((name, [p for p in weights_of(m) if p in half and p.numel()]) for name, m in model.named_modules())
    weights = {name: own for name, own in held if own}
    # What the modules hold clears most of them. Exact values may be on the host, or have to be put together.
    peaks = _peaks(weights, lambda p: _ends(p) if is_shard(p) or is_stale(p) else p.detach().aminmax())
    doubtful = [name for name, peak in peaks.items() if not 2 * least < peak < info.max]
    peaks |= _peaks({name: weights[name] for name in doubtful if any(MASTER in vars(p) for p in weights[name])}, _ends)
    outside = [name for name, peak in peaks.items() if info.max < peak < math.inf or 0 < peak < least]
    return dict.fromkeys(outside, f"its weights are outside the range of {precision_of(model)}")


def _peaks(weights: dict[str, list[Tensor]], ends_of: Callable[[Tensor], Sequence[Tensor]]) -> dict[str, float]:
    """The largest size in each module's weights."""
    ends = to_host({name: [end for p in own for end in ends_of(p)] for name, own in weights.items()})
    return {name: max(abs(float(end)) for end in own) for name, own in ends.items()}


def _ends(p: Tensor) -> Sequence[Tensor]:
    if is_shard(p):
        return [largest([p])]
    if p.ndim and p.dtype in HALVES and arrived_half(p):  # Its exact values may have to be put together.
        return [end for rows in row_blocks(p) for end in exact_rows(p, rows).aminmax()]
    return exact_values(p).aminmax()


def output_pins(model: nn.Module, exact: Trace, amounts: list[RegressionTargets]) -> dict[str, str]:
    """A regression's last layers, if half cannot tell its targets apart. They need not fail first."""
    pins: dict[str, str] = {}
    for each in amounts:
        near = f"{each.near:,.0f}" if each.near >= 100 else f"{each.near:.3g}"
        reason = f"{precision_of(model)} cannot hold results near {near} well enough"
        pins |= dict.fromkeys(sorted(exact.outputs[each.position].layers), reason)
    return pins


def overflow_pins(model: nn.Module, exact: Trace) -> dict[str, str]:
    """The half layers whose true output half cannot hold."""
    half = half_weights(model)
    leaves = {name: m for name, m in model.named_modules() if not list(m.children())}
    layers = {name for name, module in leaves.items() if not half.isdisjoint(weights_of(module))}
    outputs = [(spot.module, t) for spot, t in exact.samples.items() if spot.kind == "output"]
    peaks = [(name, peak_of(t.nan_to_num(0, 0, 0))) for name, t in outputs if name in layers]
    precision, limit = precision_of(model), torch.finfo(record(model).dtype).max
    return {name: f"{precision} cannot hold its result {peak:,.0f}" for name, peak in peaks if peak > limit}
