"""What the built-in metrics are made of: sums that add up exactly over batches and ranks, on the batch's device."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from learnkit._utils.shapes import reshape_targets
from learnkit._utils.tree import tensors

Tally = dict[str, Tensor]
"""Sums for each interpretation of the output (class axis; logits or probabilities), the preferred one first."""

PADDING = -100  # The target that torch's losses skip by default.
BAD_LABEL = "bad label"  # In a tally: the largest target that is neither a class nor ignored.
NO_BAD_LABEL = -math.inf


def main_output(pred: Any) -> Tensor:
    """The scores in a model's output: its `logits` entry, or else its first floating-point tensor that has rows."""
    if isinstance(pred, Tensor):
        return pred
    logits = pred.get("logits") if isinstance(pred, Mapping) else getattr(pred, "logits", None)
    floats = [t for t in tensors(pred if logits is None else logits) if t.is_floating_point()]
    if not floats:
        raise TypeError(f"The predictions, a {type(pred).__name__}, hold no floating-point tensor to score.")
    return next((t for t in floats if t.ndim), floats[0])


def main_target(y: Any) -> Tensor:
    """The `labels` entry of a target, or else its first tensor."""
    found = tensors(y.get("labels", y) if isinstance(y, Mapping) else y)
    if isinstance(y, tuple) and not y:
        raise TypeError("These batches have no target to score against. A metric for them is a function f(pred).")
    if not found:
        raise TypeError(f"The targets, a {type(y).__name__}, hold no tensor to score against.")
    return found[0]


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    """A metric whose value follows from sums over the items. Its fields are its options."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]] = ()  # Among several heads, it scores those with these kinds of target.

    def __call__(self, pred: Any, y: Any, **options: Any) -> Tensor:
        metric = dataclasses.replace(self, **options)
        return torch.tensor(metric.finish(metric.tally(pred, y)), dtype=torch.float64)

    @property
    def __name__(self) -> str:
        return self.name

    def tally(self, pred: Any, y: Any) -> Tally:
        """The sums for one batch."""
        scores, targets = main_output(pred).detach(), main_target(y).detach()
        if not scores.ndim and targets.numel() > 1:
            raise ValueError(
                f"{self.name} needs predictions, but the model returned only a loss. Have it return both, as "
                '{"loss": loss, "logits": scores}.'
            )
        # A model that ends in `squeeze()` returns a scalar for a batch of one.
        scores, targets = (t if t.ndim else t[None] for t in (scores, targets))
        return self._tally(scores, targets.to(scores.device))

    def add(self, a: Tally, b: Tally) -> Tally:
        """The sums for two batches together."""
        shared = [key for key in a if key in b and a[key].shape == b[key].shape]
        if shared in ([], [BAD_LABEL]):
            raise ValueError(f"{self.name} needs the same classes, on the same axis, in every batch's predictions.")
        return {key: a[key].maximum(b[key]) if key == BAD_LABEL else a[key] + b[key] for key in shared}

    @abstractmethod
    def finish(self, tally: Tally) -> float:
        """The metric's value; NaN if nothing was counted."""

    @abstractmethod
    def _tally(self, pred: Tensor, y: Tensor) -> Tally: ...

    def _paired(self, pred: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Flat predictions and targets, whose shapes may differ only in axes of length one."""
        y = reshape_targets(y, pred, f"{self.name} needs one target for each predicted value.")
        return pred.flatten(), y.flatten()

    def _columns(self, pred: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """`_paired`, as matrices. An item's row of values keeps its columns, and a picture's pixels share one."""
        sizes = [size for size in pred.shape[1:] if size > 1]
        width, (pred, y) = sizes[0] if len(sizes) == 1 else 1, self._paired(pred, y)
        return pred.reshape(-1, width), y.reshape(-1, width)


class KeepsRows(Metric):
    """A metric that no sums can give. Its tally has an entry for each batch, whose key ends in a number."""

    def add(self, a: Tally, b: Tally) -> Tally:
        for key, rows in b.items():  # In place, since a copy for each batch would take quadratic time.
            a[f"{key.split()[0]} {len(a)}"] = rows
        return a


@dataclass(frozen=True, kw_only=True)
class ClassMetric(Metric):
    """A metric of predicted classes. `thresh` and `sigmoid` apply to models with one output for two classes."""

    kinds: ClassVar[tuple[str, ...]] = ("category", "mask")

    ignore_index: int | None = None
    axis: int | None = None
    thresh: float | None = None  # The data's own, or else 0.5.
    sigmoid: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.thresh or 0) <= 1 and self.sigmoid is not False:
            raise ValueError(f"thresh is a probability, not {self.thresh}. To cut raw outputs, pass sigmoid=False too.")

    def finish(self, tally: Tally) -> float:
        counts = self.counts(tally)
        return self._value(counts.double()) if counts.any() else math.nan

    def counts(self, tally: Tally) -> Tensor:
        """The counts under the first interpretation that was valid for every item."""
        for key, sums in tally.items():
            if key != BAD_LABEL and sums[0] == 0:
                return sums[1:].cpu()
        advice = " If the model is a regression, pass CohenKappa(n_classes=...)." if hasattr(self, "n_classes") else ""
        raise ValueError(bad_label_message(self.name, tally[BAD_LABEL]) + advice)

    @abstractmethod
    def _count(self, predicted: Tensor, labels: Tensor, kept: Tensor, n_classes: int) -> Tensor:
        """A flat tensor of counts, from flat predicted classes and labels, of the items where `kept`."""

    @abstractmethod
    def _value(self, counts: Tensor) -> float: ...

    def _arranged(self, values: Tensor) -> Tensor:
        """As `_count` takes them."""
        return values.flatten()

    def _predict(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.max(1).indices  # Several times faster than argmax on a CPU.

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        if not pred.is_floating_point():
            raise TypeError(f"{self.name} takes the model's scores for each class, but got {pred.dtype} predictions.")
        tally: Tally = {}
        for layout, outputs, targets in self._layouts(pred, y):
            n_classes = max(outputs.shape[1], 2)
            labels, kept, bad = read_labels(targets, n_classes, self.ignore_index)
            tally.setdefault(BAD_LABEL, bad)
            for kind, scores, n_out_of_range in self._interpretations(outputs):
                predicted = self._predict(scores, labels)
                counts = self._count(self._arranged(predicted), self._arranged(labels), self._arranged(kept), n_classes)
                tally[f"{layout} {kind}"] = torch.cat([((bad != NO_BAD_LABEL).long() + n_out_of_range)[None], counts])
        return tally

    def _layouts(self, pred: Tensor, y: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        """For each axis that can hold the classes: the predictions with that axis second, and targets to match."""
        scores = pred[:, None] if pred.ndim == 1 else pred
        layouts = []
        for axis in (self.axis,) if self.axis is not None else (1, -1) if scores.ndim > 2 else (1,):
            moved = scores.movedim(axis, 1)
            labels = y.squeeze(axis) if y.ndim == scores.ndim else y
            if labels.shape == moved.shape[:1] + moved.shape[2:]:
                layouts.append((f"axis {axis}", moved, labels))
        if not layouts:
            raise ValueError(
                f"{self.name} needs predictions of shape (N, classes, ...) and class indices of shape (N, ...), but "
                f"got {tuple(pred.shape)} and {tuple(y.shape)}. For several labels an item, use accuracy_multi or "
                "F1ScoreMulti."
            )
        return layouts

    def _interpretations(self, outputs: Tensor) -> Iterator[tuple[str, Tensor, Tensor | int]]:
        """Scores for each class under each interpretation of the outputs, and how many outputs contradict it."""
        if outputs.shape[1] > 1:
            yield "scores", outputs, 0
            return
        cut = torch.full_like(outputs, 0.5 if self.thresh is None else self.thresh)
        if not self.sigmoid:
            outside = ((outputs < 0) | (outputs > 1)).sum() if self.sigmoid is None else 0
            yield "probabilities", torch.cat([cut, outputs], 1), outside
        if self.sigmoid is not False:
            yield "logits", torch.cat([cut.logit(), outputs], 1), 0


def read_labels(y: Tensor, n_classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Targets as indices that any kernel can take, which of them count, and the tally's `BAD_LABEL`."""
    whole = y.long()
    labels = whole.clamp(0, n_classes - 1)
    kept = whole != PADDING
    if ignore_index is not None:
        kept &= whole != ignore_index
    bad = y.float().where(kept & (labels != (y if y.is_floating_point() else whole)), NO_BAD_LABEL)
    return labels, kept, bad.amax() if bad.numel() else bad.new_full((), NO_BAD_LABEL)


def bad_label_message(name: str, label: Tensor | float) -> str:
    return (
        f"{name} met the target {float(label):.7g}, which is not the index of one of the model's classes. Number the "
        "classes from 0. If it marks unlabelled items, pass it as ignore_index."
    )


def in_float64(t: Tensor) -> Tensor:
    """On its device, unless that is MPS, which has no float64."""
    return (t.cpu() if t.is_mps else t).double()


def count_values(index: Tensor, where: Tensor, size: int) -> Tensor:
    """How often each of `range(size)` occurs in `index[where]`. Masking and `bincount` would wait for the device."""
    return index.new_zeros(size, dtype=torch.int32).scatter_add_(0, index, where.int()).long()
