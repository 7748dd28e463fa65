"""The area under the ROC curve. It depends on the order of all scores, so an epoch's are kept."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from learnkit.metrics.tally import PADDING, KeepsRows, Tally, bad_label_message


@dataclass(frozen=True, kw_only=True)
class RocAuc(KeepsRows):
    """The chance that an item of a class scores higher for it than an item of another.

    With two classes, that is for class 1. With more, or with several labels an item, it is the `average` over each
    class against the rest. A class that all items have, or none, is left out.
    """

    name = "roc_auc_score"
    kinds: ClassVar[tuple[str, ...]] = ("category", "multi_category")

    average: Literal["macro", "weighted", "micro"] = "macro"
    ignore_index: int | None = None
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.average not in ("macro", "weighted", "micro"):
            raise ValueError(f"RocAuc takes an average of 'macro', 'weighted' or 'micro', not {self.average!r}.")

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        """A row for each item: its scores, and then its class or its labels."""
        if pred.numel() == y.numel():
            width = pred.shape[1] if pred.ndim == 2 else 1
            scores, y = (t.reshape(-1, width) for t in self._paired(pred, y))
        else:
            scores = pred.movedim(1 if self.axis is None else self.axis, -1)
            y = self._paired(scores[..., 0], y)[1][:, None]
            scores = scores.flatten(0, -2)
        kind = "labels" if y.shape == scores.shape else "classes"
        return {f"{kind} 0": torch.cat([scores.float(), y.float()], 1)}

    def finish(self, tally: Tally) -> float:
        scores, truth, counted = self._one_against_the_rest(torch.cat(list(tally.values())).cpu().double(), tally)
        if self.average == "micro":
            scores, truth, counted = (t.reshape(-1, 1) for t in (scores, truth, counted))
        columns = [(s[kept], t[kept]) for s, t, kept in zip(scores.T, truth.T, counted.T, strict=True)]
        scored = [(_area(s, t), int(t.sum())) for s, t in columns if 0 < t.sum() < len(t)]
        weights = [count if self.average == "weighted" else 1 for _, count in scored]
        return (
            sum(area * w for (area, _), w in zip(scored, weights, strict=True)) / sum(weights) if scored else math.nan
        )

    def _one_against_the_rest(self, rows: Tensor, tally: Tally) -> tuple[Tensor, Tensor, Tensor]:
        """Each with a column for each class: the scores, whether the item has the class, and whether it counts."""
        has_classes = "classes 0" in tally
        scores, y = rows.tensor_split([-1 if has_classes else rows.shape[1] // 2], 1)
        counted = (y != PADDING) & (y != (PADDING if self.ignore_index is None else self.ignore_index))
        classes = torch.arange(scores.shape[1] if has_classes else 2, device="cpu")
        if len(bad := y[counted & ~torch.isin(y, classes.double())]):
            raise ValueError(bad_label_message(self.name, bad.max()))
        if not has_classes:
            return scores, y == 1, counted
        if not ((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all()):
            # Unlike probabilities, these do not round to a tie when the model is sure.
            scores = scores - scores.flip(1) if len(classes) == 2 else scores.log_softmax(1)
        first = 1 if len(classes) == 2 else 0
        return scores[:, first:], (y == classes)[:, first:], counted.expand_as(scores)[:, first:]


def _area(scores: Tensor, truth: Tensor) -> float:
    """The Mann-Whitney statistic, in which a tie counts as half."""
    if scores.isnan().any():
        return math.nan
    positives, negatives = scores[truth], scores[~truth].sort().values
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return int(below.sum()) / (2 * len(positives) * len(negatives))
