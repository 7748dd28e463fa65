"""Precision, recall and F1 for items with several labels."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from learnkit._utils.shapes import reshape_targets
from learnkit.metrics.tally import ClassMetric

Average = Literal["macro", "micro", "weighted", "samples"]
_UNIT = 2**29  # A ratio of 1, in the whole numbers that are summed. Ten billion items fit int64.


@dataclass(frozen=True, kw_only=True)
class _PerLabel(ClassMetric):
    """A ratio for each label, or with "samples" for each item, and their average. 0 / 0 counts as 0."""

    kinds: ClassVar[tuple[str, ...]] = ("multi_category",)
    average: Average = "macro"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average not in get_args(Average):
            raise ValueError(f"{type(self).__name__} takes an average of {get_args(Average)}, not {self.average!r}.")

    @abstractmethod
    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]: ...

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
        table = counts[:-1].view(3, -1)
        table = table.sum(1, keepdim=True) if self.average == "micro" else table
        above, below = self._fraction(*table)
        ratios = above / below.clamp(min=1)
        return float(ratios @ table[2] / table[2].sum().clamp(min=1) if self.average == "weighted" else ratios.mean())


class PrecisionMulti(_PerLabel):
    """Of the labels that are predicted, the share that are right."""

    name = "precision_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, predicted


class RecallMulti(_PerLabel):
    """Of the labels that are there, the share that are found."""

    name = "recall_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, actual


class F1ScoreMulti(_PerLabel):
    """The harmonic mean of precision and recall."""

    name = "f1_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * hits, predicted + actual
