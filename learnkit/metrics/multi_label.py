"""Precision, recall and F1 for items with several labels."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from learnkit._utils.shapes import reshape_targets
from learnkit.metrics.ratios import F1Ratio, PrecisionRatio, RatioMetric, RecallRatio

Average = Literal["macro", "micro", "weighted", "samples"]
_UNIT = 2**29  # A ratio of 1, in the whole numbers that are summed. Ten billion items fit int64.


@dataclass(frozen=True, kw_only=True)
class _PerLabel(RatioMetric):
    """An average of "samples" is over a ratio for each item."""

    kinds: ClassVar[tuple[str, ...]] = ("multi_category",)
    averages: ClassVar[tuple[str, ...]] = get_args(Average)
    average: Average = "macro"

    def _layouts(self, pred: Tensor, y: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        y = reshape_targets(y, pred, f"{self.name} needs a 1 or a 0 for each of an item's predicted labels.")
        return [("labels", pred.reshape(len(pred), 1, -1), y.reshape(len(y), -1))]

    def _arranged(self, values: Tensor) -> Tensor:
        return values

    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        table = torch.stack([predicted * labels, predicted, labels]) * kept
        if self.average != "samples":
            return torch.cat([table.sum(1).flatten(), kept.sum()[None]])
        above, below = self._fraction(*table.sum(2))
        return torch.stack([(above * _UNIT // below.clamp(min=1)).sum(), kept.any(1).sum()])

    def _value(self, counts: Tensor) -> float:
        if self.average == "samples":
            return float(counts[0] / _UNIT / counts[1])
        return self._averaged(counts[:-1].view(3, -1))


class PrecisionMulti(PrecisionRatio, _PerLabel):
    """Of the labels that are predicted, the share that are right."""


class RecallMulti(RecallRatio, _PerLabel):
    """Of the labels that are there, the share that are found."""


class F1ScoreMulti(F1Ratio, _PerLabel):
    """The harmonic mean of precision and recall."""
