"""What precision, recall and F1 have in common, whether an item has one class or several labels."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from learnkit.metrics.tally import ClassMetric


@dataclass(frozen=True, kw_only=True)
class RatioMetric(ClassMetric):
    """A ratio for each class, and their average."""

    average: str
    averages: ClassVar[tuple[str, ...]]
    _zero_over_zero: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average not in self.averages:
            raise ValueError(f"{type(self).__name__} takes an average of {self.averages}, not {self.average!r}.")

    @abstractmethod
    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]: ...

    def _averaged(self, table: Tensor) -> float:
        """`table` has a column for each class: its hits, its predictions and its targets."""
        table = table.sum(1, keepdim=True) if self.average == "micro" else table
        above, below = self._fraction(*table)
        ratios = (above / below).nan_to_num(self._zero_over_zero)
        return float(ratios @ table[2] / table[2].sum().clamp(min=1) if self.average == "weighted" else ratios.mean())


class PrecisionRatio:
    name: ClassVar[str] = "precision_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, predicted


class RecallRatio:
    name: ClassVar[str] = "recall_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, actual


class F1Ratio:
    name: ClassVar[str] = "f1_score"

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * hits, predicted + actual
