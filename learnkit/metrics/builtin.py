"""The built-in metrics of predicted classes."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from learnkit.metrics.ratios import F1Ratio, PrecisionRatio, RatioMetric, RecallRatio
from learnkit.metrics.tally import (
    NO_BAD_LABEL,
    ClassMetric,
    Tally,
    bad_label_message,
    count_values,
    main_target,
    read_labels,
)

Average = Literal["auto", "binary", "macro", "micro", "weighted"]


class Accuracy(ClassMetric):
    """The share of items, pixels or tokens whose highest score is the target's."""

    name = "accuracy"

    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        return torch.stack([(kept & (predicted == labels)).sum(), kept.sum()])

    def _value(self, counts: Tensor) -> float:
        return float(counts[0] / counts[1])


class ErrorRate(Accuracy):
    """One minus the accuracy."""

    name = "error_rate"

    def _value(self, counts: Tensor) -> float:
        return float((counts[1] - counts[0]) / counts[1])


@dataclass(frozen=True, kw_only=True)
class TopKAccuracy(Accuracy):
    """The share of items whose target is among the `k` highest scores."""

    name = "top_k_accuracy"
    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k < 1:
            raise ValueError(f"top_k_accuracy needs a k of at least 1, not {self.k}.")

    def _predict(self, scores: Tensor, labels: Tensor) -> Tensor:
        best = scores.topk(min(self.k, scores.shape[1]), dim=1).indices
        return labels.where((best == labels.unsqueeze(1)).any(1), -1)


class AccuracyMulti(Accuracy):
    """For items with several labels: the share of yes-or-no answers that are right."""

    name = "accuracy_multi"
    kinds = ("multi_category",)

    def _layouts(self, pred: Tensor, y: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        return super()._layouts(*self._paired(pred, y))


@dataclass(frozen=True, kw_only=True)
class _PerClass(RatioMetric):
    """An average of "auto" is "binary" for the classes 0 and 1, and else "macro"."""

    averages: ClassVar[tuple[str, ...]] = get_args(Average)
    average: Average = "auto"
    pos_label: int = 1

    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        # Three numbers a class, where a confusion matrix would take gigabytes for a language model's vocabulary.
        hits = count_values(labels, kept & (predicted == labels), n_classes)
        actual = count_values(labels, kept, n_classes)
        ignored = -1 if self.ignore_index is None else self.ignore_index
        scored = torch.arange(n_classes, device=predicted.device) != ignored
        return torch.cat([hits, count_values(predicted, kept, n_classes) * scored, actual, scored])

    def _value(self, counts: Tensor) -> float:
        table, classes = counts.view(4, -1)[:3], counts.view(4, -1)[3].nonzero().flatten().tolist()
        if not table.any():
            return math.nan
        if self.average == "binary" or (self.average == "auto" and classes == [0, 1]):
            if len(classes) > 2 or self.pos_label not in classes:
                raise ValueError(
                    f"A binary {self.name} needs two classes, pos_label={self.pos_label} among them, but the model "
                    f"has {len(classes)}, from {classes[0]} to {classes[-1]}. Pass average='macro', or a pos_label."
                )
            return self._averaged(table[:, [self.pos_label]])
        return self._averaged(table[:, table.any(0)])


class Precision(PrecisionRatio, _PerClass):
    """Of the items predicted to be of a class, the share that are."""


class Recall(RecallRatio, _PerClass):
    """Of the items of a class, the share that are found."""


class F1Score(F1Ratio, _PerClass):
    """The harmonic mean of precision and recall."""


class Dice(F1Score):
    """The overlap of the predicted and the true foreground; with more than two classes, `DiceMulti`."""

    name = "dice"
    kinds = ("mask",)
    _zero_over_zero = 1.0  # No foreground, and none predicted.


@dataclass(frozen=True, kw_only=True)
class DiceMulti(Dice):
    """The mean Dice score of the classes that occur or are predicted."""

    name = "dice_multi"
    average: Average = "macro"


@dataclass(frozen=True, kw_only=True)
class MeanIoU(_PerClass):
    """The mean intersection over union of the classes that occur or are predicted."""

    name = "mean_iou"
    kinds = ("mask",)
    average: Average = "macro"
    _zero_over_zero = 1.0

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, predicted + actual - hits


class JaccardCoeffMulti(MeanIoU):
    """`MeanIoU` under fastai's name."""

    name = "jaccard_coeff_multi"


@dataclass(frozen=True, kw_only=True)
class CohenKappa(ClassMetric):
    """Agreement beyond chance. With `weights`, a mistake counts by how far apart its classes are in `vocab`.

    n_classes: for a regression, whose predictions are then rounded to the nearest of 0 to `n_classes - 1`.
    """

    name = "cohen_kappa_score"
    weights: Literal["linear", "quadratic"] | None = None
    n_classes: int | None = None

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        if self.n_classes is not None:
            pred, y = self._paired(pred, y)
            pred = -(pred.float()[:, None] - torch.arange(self.n_classes, device=pred.device)).abs()
        return super()._tally(pred, y)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights not in (None, "linear", "quadratic"):
            raise ValueError(f"CohenKappa takes weights of None, 'linear' or 'quadratic', not {self.weights!r}.")

    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        return count_values(labels * n_classes + predicted, kept, n_classes**2)

    def _value(self, counts: Tensor) -> float:
        seen = counts.view(math.isqrt(len(counts)), -1)
        by_chance = seen.sum(1).outer(seen.sum(0)) / seen.sum()
        places = torch.arange(len(seen), device="cpu")
        distance = (places[:, None] - places).abs()
        cost = {None: distance > 0, "linear": distance, "quadratic": distance**2}[self.weights]
        return float(1 - (cost * seen).sum() / (cost * by_chance).sum())


accuracy = Accuracy()
error_rate = ErrorRate()
top_k_accuracy = TopKAccuracy()
accuracy_multi = AccuracyMulti()


def confusion(pred: Any, y: Any, n_classes: int, ignore_index: int | None = None) -> Tensor:
    """An int64 matrix on the CPU: `[i, j]` counts the items of class `i` that were predicted to be of class `j`.

    `pred` is a model's output, read as the metrics read it, or a tensor of predicted class indices.
    """
    matrix = _Confusion(ignore_index=ignore_index)
    if isinstance(pred, Tensor) and not pred.is_floating_point():
        predicted, targets = matrix._paired(pred.long(), main_target(y).to(pred.device))
        if ((predicted < 0) | (predicted >= n_classes)).any():
            raise ValueError(f"confusion was given predicted classes outside 0 to {n_classes - 1}.")
        labels, kept, bad = read_labels(targets, n_classes, ignore_index)
        if bad != NO_BAD_LABEL:
            raise ValueError(bad_label_message(matrix.name, bad))
        counts = matrix._count(predicted, labels, kept, n_classes).cpu()
    else:
        counts = matrix.counts(matrix.tally(pred, y))
    found = math.isqrt(len(counts))
    if found > n_classes:
        raise ValueError(f"confusion was given n_classes={n_classes}, but the predictions have {found} classes.")
    # A model may have no output for an ignored last class.
    return torch.nn.functional.pad(counts.view(found, found), (0, n_classes - found) * 2)


class _Confusion(Accuracy):
    name = "confusion"

    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        return count_values(labels * n_classes + predicted, kept, n_classes**2)
