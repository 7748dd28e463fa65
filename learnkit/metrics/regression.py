"""The built-in metrics of predicted numbers. They sum in float64."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from learnkit.metrics.tally import Metric, Tally, in_float64


@dataclass(frozen=True, kw_only=True)
class _Regression(Metric):
    """log_rates: the outputs are the logarithms of the predictions, as under a Poisson loss."""

    kinds: ClassVar[tuple[str, ...]] = ("number", "picture", "points")

    log_rates: bool | None = None

    def _errors(self, pred: Tensor, y: Tensor) -> Tensor:
        return (in_float64(pred).exp() if self.log_rates else in_float64(pred)) - in_float64(y)


class MeanSquaredError(_Regression):
    """The mean squared difference between predictions and targets."""

    name = "mse"
    _power: ClassVar[int] = 2

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        errors = self._errors(*self._paired(pred, y))
        total = errors.abs_().pow_(self._power).sum()
        return {"values": torch.stack([total, torch.full_like(total, len(errors))])}

    def finish(self, tally: Tally) -> float:
        total, count = tally["values"]
        return float(total / count)


class RootMeanSquaredError(MeanSquaredError):
    """The square root of the whole epoch's mean squared error."""

    name = "rmse"

    def finish(self, tally: Tally) -> float:
        return math.sqrt(super().finish(tally))


class MeanAbsoluteError(MeanSquaredError):
    """The mean absolute difference between predictions and targets."""

    name = "mae"
    _power = 1


class R2Score(_Regression):
    """The share of the targets' variance that the predictions explain. For several columns, the mean of theirs."""

    name = "r2_score"

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        """Squares are taken around the mean, since those of targets with a large offset would cancel."""
        pred, y = self._columns(pred, in_float64(y))
        mean = y[:1].sum(0) + (y - y[:1]).sum(0) / max(len(y), 1)  # Exact for a constant column.
        squares, errors = (y - mean).square().sum(0), self._errors(pred, y).square().sum(0)
        return {"values": torch.stack([torch.full_like(mean, len(y)), mean, squares, errors])}

    def add(self, a: Tally, b: Tally) -> Tally:
        (n_a, mean_a, *_), (n_b, mean_b, *_) = a["values"], b["values"]
        count, _, squares, errors = super().add(a, b)["values"]
        gap, share = mean_b - mean_a, n_b / count.clamp(min=1)
        return {"values": torch.stack([count, mean_a + gap * share, squares + gap.square() * n_a * share, errors])}

    def finish(self, tally: Tally) -> float:
        """As in scikit-learn, a constant column scores 1 if it is predicted exactly, and else 0."""
        count, _, squares, errors = tally["values"]
        scores = (1 - errors / squares).where(squares != 0, (errors == 0).double())
        return float(scores.mean()) if count[0] > 1 else math.nan


mse = MeanSquaredError()
rmse = RootMeanSquaredError()
mae = MeanAbsoluteError()
