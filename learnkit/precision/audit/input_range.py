"""When a batch is audited: on a schedule, and if its rows are larger or smaller than those audited so far."""

import math
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import count_rows, is_dense, read_numbers, tensors
from learnkit.precision.audit import thresholds
from learnkit.precision.record import INPUT, Record

Ranges = list[tuple[float, float]]
"""For each float input, the least and the greatest size of a row, which is its largest value. Zeros do not count."""


def is_due(batches: int) -> bool:
    """Whether a routine audit is due after this many batches."""
    return batches in thresholds.EARLY_AUDITS or batches % thresholds.AUDIT_EVERY == 0


def largest_whole_number(dtype: torch.dtype) -> float:
    """Past this, half precision skips whole numbers, which would change an id or a year."""
    return 2 / torch.finfo(dtype).eps


def dense_floats(tree: Any) -> list[Tensor]:
    return [t for t in tensors(tree) if t.is_floating_point() and is_dense(t)]


def _sizes(t: Tensor) -> Tensor:
    values = (t.detach() if t.requires_grad else t).nan_to_num(0, 0, 0).abs_()
    return values.amax(tuple(range(1, t.ndim))) if t.ndim > 1 else values


def measure(xb: Any, quick: bool = False) -> list[Tensor]:
    """The ends of the inputs' `Ranges`, still on the device, for a read that takes other values too.

    quick: in a third of the kernels, but rows of zeros count, and so do NaN and infinity.
    """
    ends: list[Tensor] = []
    for t in filter(Tensor.numel, dense_floats(xb)):
        if quick and t.ndim > 1:
            ends += torch.linalg.vector_norm(t.detach(), math.inf, tuple(range(1, t.ndim))).aminmax()
        else:
            ends += [torch.threshold(sizes := _sizes(t), 0, math.inf).amin(), sizes.amax()]
    return ends


def read(xb: Any) -> Ranges:
    return as_ranges(read_numbers(measure(xb)))


def as_ranges(ends: list[float]) -> Ranges:
    return list(zip(ends[::2], ends[1::2], strict=True))


def input_limits(root: Record, by_hand: bool, covered: Ranges, count: int) -> Ranges:
    """The audited ranges of `count` inputs, without the sizes that are too large to be rounded to half.

    Further inputs, as in a longer list of images, get the last range.
    """
    largest = math.inf if by_hand or INPUT in root.pins else largest_whole_number(root.dtype)
    ranges = [covered[min(i, len(covered) - 1)] if covered else (math.inf, 0.0) for i in range(count)]
    return [(least, min(most, largest)) for least, most in ranges]


def lies_within(found: Ranges, limits: Ranges) -> bool:
    return all(low >= least and high <= most for (low, high), (least, most) in zip(found, limits, strict=True))


def extended(covered: Ranges, audited: Ranges, near_overflow: bool) -> Ranges:
    """`covered`, and what an audit of rows in the ranges `audited` covers."""
    joined = covered + [(math.inf, 0.0)] * (len(audited) - len(covered))
    above = 1 if near_overflow else thresholds.LARGER_ROWS
    for i, (low, high) in enumerate(audited):
        joined[i] = min(joined[i][0], low / thresholds.SMALLER_ROWS), max(joined[i][1], high * above)
    return joined


def extreme_rows(batch: Any, count: int) -> list[int]:
    """The rows that are likeliest to overflow or underflow, in their order: of the inputs, and then of the targets."""
    n, ranked = count_rows(batch), []
    for part in batch:
        floats = [t for t in dense_floats(part) if t.ndim and len(t) == n and t.numel()]
        sizes = [_sizes(t) for t in floats]
        ranked += [size.argmax() for size in sizes] + [size.where(size > 0, math.inf).argmin() for size in sizes]
        ranked += [t.detach().nan_to_num(0, 0, 0).abs_().reshape(n, -1).mean(1).argmax() for t in floats]
    return sorted(list(dict.fromkeys([*read_numbers(ranked), *range(count)]))[:count])
