"""Regression targets that half precision cannot resolve.

An error that is small next to their size can still be most of their spread, so it is measured against the spread.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import is_dense, tensors
from learnkit.precision.audit import thresholds


@dataclass
class Output:
    """One tensor of a pass's predictions."""

    width: int  # Values in a row.
    columns: Tensor  # See `as_columns`.
    layers: set[str]  # The last layers with weights that it was computed from.


@dataclass
class RegressionTargets:
    """The size and spread of the targets of the output at `position`."""

    position: int
    near: float
    spread: Tensor  # Of each column. Infinite for one that half's rounding leaves well apart.

    def noise(self, exact: list[Output], half: list[Output]) -> float:
        """The half pass's error over the spread, in the worst column."""
        truth, found = exact[self.position].columns.double(), half[self.position].columns.double()
        if truth.shape != found.shape:
            return 0.0
        return float(((found - truth).square().mean(0).sqrt() / self.spread).nan_to_num(0, 0, 0).max())


def as_columns(t: Tensor) -> Tensor:
    """A table as it is, and anything wider as one column; thinned out."""
    width = t.shape[1:].numel()
    table = t.detach().reshape(-1, width if width <= thresholds.REGRESSION_COLUMNS else 1)
    return table[:: math.ceil(len(table) / thresholds.SAMPLE_SIZE)].clone()


def coarse_amounts(outputs: list[Output], yb: Any, dtype: torch.dtype) -> list[RegressionTargets]:
    """The outputs whose last layer needs fp32. With no targets, the outputs stand in for them."""
    least = thresholds.REGRESSION_TARGET if yb else thresholds.REGRESSION_PREDICTION
    pairs = _with_targets(outputs, yb) if yb else [(i, out.columns.reshape(-1, 1)) for i, out in enumerate(outputs)]
    info, found = torch.finfo(dtype), []
    for position, columns in pairs:
        values = columns.double().nan_to_num(0, 0, 0)
        size, spread = values.square().mean(0).sqrt(), values.std(0, correction=0)
        rounding, varied = size * info.eps / 2, bool(yb) and len(values) >= thresholds.FEW_ROWS
        coarse = (rounding > thresholds.ROUNDING_OVER_SPREAD * spread) | (size * thresholds.RESULT_HEADROOM > info.max)
        narrow = (rounding > thresholds.NARROW_SPREAD * spread) & (values.amin(0) < values.amax(0)) & varied
        if (chosen := (coarse & (size > least)) | narrow).any():
            found.append(RegressionTargets(position, float(size[chosen].max()), spread.where(narrow, math.inf)))
    return found


def _with_targets(outputs: list[Output], yb: Any) -> list[tuple[int, Tensor]]:
    """Outputs and targets go together by their width, and in order if there are as many of each."""
    targets = [t for t in tensors(yb) if t.ndim and t.numel() and is_dense(t)]
    # Integers beside other targets or outputs are classes. Alone, they may be counts.
    targets = [t for t in targets if t.is_floating_point() or len(targets) == len(outputs) == 1]
    pairs: list[tuple[int, Tensor]] = []
    for width in {t.shape[1:].numel() for t in targets} & {output.width for output in outputs}:
        positions = [i for i, output in enumerate(outputs) if output.width == width]
        alike = [as_columns(t).cpu().double() for t in targets if t.shape[1:].numel() == width and not t.is_complex()]
        if len(positions) == len(alike):
            pairs += zip(positions, alike, strict=True)
        elif alike:
            pairs += [(position, torch.cat(alike)) for position in positions]
    return pairs
