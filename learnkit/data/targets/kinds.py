"""Kinds of target. Each knows its usual loss, its activation, and how to put a prediction into words."""

import copy
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.data.targets.losses import ClassLoss, MultiLabelLoss, NumberLoss, loss_family, takes_log_rates


class Target:
    """A target of no known kind: predictions stay as the model gives them."""

    kind = "raw"
    axis = -1
    """Where a batch of predictions has its classes."""
    family = "regression"
    """The family of the usual loss, which stands in for a loss that we do not know."""
    is_known = True
    """False if a part of it is left to be inferred."""

    def __init__(self, vocab: Iterable[Any] | None = None, ignore_index: int = -100) -> None:
        self.vocab = None if vocab is None else as_vocab(vocab)
        self.ignore_index = ignore_index

    def loss(self, reduction: str = "mean") -> nn.Module:
        raise ValueError("There is no usual loss for this kind of target. Pass loss_func= to the Learner.")

    def activate(self, pred: Any, loss_func: Any = None) -> Any:
        """Apply the activation that the loss implies. A loss can name its own with an `activation` method."""
        if callable(own := getattr(loss_func, "activation", None)):
            return own(pred)
        family = self.family_under(loss_func)
        if not isinstance(pred, Tensor) or family in ("regression", "probability"):
            return pred
        if family == "exp":
            return pred.exp()
        axis = self.class_axis(loss_func)
        return pred.sigmoid() if family == "sigmoid" or pred.ndim < 2 or pred.shape[axis] == 1 else pred.softmax(axis)

    def family_under(self, loss_func: Any) -> str:
        """The family whose activation makes predictions of the outputs that `loss_func` takes."""
        return "exp" if takes_log_rates(loss_func) else loss_family(loss_func) or self.family

    def class_axis(self, loss_func: Any = None) -> int:
        """Torch's class losses have the classes on axis 1 whatever the output's shape."""
        if isinstance(loss_func, ClassLoss):
            return loss_func.axis
        return 1 if loss_family(loss_func) in ("softmax", "exp") else self.axis

    def decode(self, probs: Any) -> tuple[Any, Any]:
        """One item's activated prediction as `(decoded, index)`."""
        return probs, probs

    def encode(self, label: Any) -> Any:
        """One item's label as the loss takes it."""
        return self._index_of(label) if isinstance(label, str) and self.vocab else label

    def name(self, index: int) -> str:
        return str(self.vocab[index]) if self.vocab is not None and 0 <= index < len(self.vocab) else str(index)

    def named(self, names: Iterable[Any]) -> "Target":
        """A copy with this vocabulary, unless it has one."""
        target = copy.copy(self)
        target.vocab = self.vocab or as_vocab(names)
        return target

    def of_probabilities(self) -> "Target":
        """A copy for a model that ends in its own softmax or sigmoid."""
        target = copy.copy(self)
        target.family = "probability"
        return target

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _index_of(self, label: Any) -> int:
        if self.vocab is None or label not in self.vocab:
            raise ValueError(f"The label {label!r} is not in the vocabulary {brief(self.vocab)}. Add it to vocab=.")
        return self.vocab.index(label)

    def _label_at(self, index: int) -> Any:
        if self.vocab is not None and index >= len(self.vocab):
            raise ValueError(
                f"The model predicts class {index}, but the vocabulary has {len(self.vocab)} names. "
                "Give the model one output for each name."
            )
        return index if self.vocab is None else self.vocab[index]


class Category(Target):
    """One class for each item, or for each token. `axis=1` is for outputs of shape (batch, classes, time)."""

    kind, family = "category", "softmax"

    def __init__(self, vocab: Iterable[Any] | None = None, ignore_index: int = -100, axis: int = -1) -> None:
        super().__init__(vocab, ignore_index)
        self.axis = axis

    def loss(self, reduction: str = "mean") -> nn.Module:
        return ClassLoss(self.axis, self.ignore_index, reduction)

    def classes(self, probs: Tensor) -> Tensor:
        """The predicted classes of a batch. A single output is the probability of class 1."""
        if probs.ndim < (4 if isinstance(self, Mask) else 2):
            return (probs > 0.5).long()
        return (probs.squeeze(self.axis) > 0.5).long() if probs.shape[self.axis] == 1 else probs.argmax(self.axis)

    def decode(self, probs: Tensor) -> tuple[Any, Tensor]:
        index = self.classes(probs[None])[0]
        if index.ndim > 1:
            return index, index
        return [self._label_at(i) for i in index.tolist()] if index.ndim else self._label_at(int(index)), index

    def encode(self, label: Any) -> Any:
        by_value = isinstance(label, Integral) and self.vocab and all(type(name) is int for name in self.vocab)
        return self._index_of(label) if isinstance(label, str) or (by_value and label != self.ignore_index) else label


class Mask(Category):
    """One class for each pixel. Pixels that hold `ignore_index` count in neither the loss nor the metrics."""

    kind = "mask"

    def __init__(self, vocab: Iterable[Any] | None = None, ignore_index: int = -100, axis: int = 1) -> None:
        super().__init__(vocab, ignore_index, axis)

    def decode(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        mask = self.classes(probs[None])[0]
        return mask, mask


class MultiCategory(Target):
    """Any number of classes for each item, as a row of zeros and ones."""

    kind, family = "multi_category", "sigmoid"

    def __init__(self, vocab: Iterable[Any] | None = None, ignore_index: int = -100, threshold: float = 0.5) -> None:
        super().__init__(vocab, ignore_index)
        self.threshold = threshold

    def loss(self, reduction: str = "mean") -> nn.Module:
        return MultiLabelLoss(reduction=reduction)

    def decode(self, probs: Tensor) -> tuple[list[Any], Tensor]:
        present = probs > self.threshold
        return [self._label_at(i) for i in present.flatten().nonzero().flatten().tolist()], present

    def encode(self, label: Any) -> Any:
        names = [label] if isinstance(label, str) else label
        are_names = isinstance(names, (list, tuple, set)) and all(isinstance(name, str) for name in names)
        if self.vocab is None or not are_names:
            return label
        row = torch.zeros(len(self.vocab))
        row[[self._index_of(name) for name in names]] = 1.0
        return row


class _Continuous(Target):
    def loss(self, reduction: str = "mean") -> nn.Module:
        return NumberLoss(reduction=reduction)


class Number(_Continuous):
    """One number or several for each item. `vocab` names them."""

    kind = "number"

    def decode(self, probs: Tensor) -> tuple[Any, Tensor]:
        return probs.item() if probs.numel() == 1 else probs, probs


class Picture(_Continuous):
    """An image for each item, with values in 0..1 if it is to be drawn in colour.

    channels: how many to read from a file, if not as many as the input has: 1 for a depth map, 3 to colour grey photos.
    """

    kind = "picture"
    channels: int | None = None

    def __init__(
        self, vocab: Iterable[Any] | None = None, ignore_index: int = -100, channels: int | None = None
    ) -> None:
        super().__init__(vocab, ignore_index)
        if channels is not None:
            if type(channels) is not int or channels < 1:
                raise ValueError(f"channels is 1 for grey, 3 for colour, or the number of bands; got {channels!r}.")
            self.channels = channels


class Points(_Continuous):
    """Places in an image, as rows of (x, y). In a batch, -1 is the left or top edge and 1 the other.

    `vocab` names the points.
    """

    kind = "points"

    def decode(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        return probs.reshape(-1, 2), probs


class Boxes(Target):
    """Objects in an image, as torchvision's detectors take them: a dict of `boxes` and `labels` for each image.

    In a batch, a box is (left, top, right, bottom) in pixels, and class 0 is the background. `format` is how the
    labels give a box: "xyxy", "xywh" or "cxcywh". A predicted box counts if its score is at least `threshold`.
    """

    kind = "boxes"

    def __init__(
        self, vocab: Iterable[Any] | None = None, ignore_index: int = -100, format: str = "xyxy", threshold: float = 0.5
    ) -> None:
        if format not in ("xyxy", "xywh", "cxcywh"):
            raise ValueError(f"The format of boxes is 'xyxy', 'xywh' or 'cxcywh'; got {format!r}.")
        super().__init__(vocab, ignore_index)
        self.format, self.threshold = format, threshold

    def decode(self, probs: Mapping[str, Tensor]) -> tuple[dict[str, Any], Tensor]:
        kept = probs["scores"] >= self.threshold
        boxes, indices, scores = (probs[key][kept] for key in ("boxes", "labels", "scores"))
        return {"boxes": boxes, "labels": [self._label_at(i) for i in indices.tolist()], "scores": scores}, indices


KINDS = {cls.kind: cls for cls in (Target, Category, Mask, MultiCategory, Number, Picture, Points, Boxes)}


def kind_from_json(data: Mapping[str, Any]) -> Target:
    settings = dict(data)
    kind, family = settings.pop("kind", None), settings.pop("family", None)
    if kind not in KINDS:
        raise ValueError(f"Unknown kind of target {kind!r}; this version of learnkit has {', '.join(KINDS)}.")
    target = KINDS[kind](**settings)
    return target.of_probabilities() if family == "probability" else target


def as_vocab(names: Iterable[Any]) -> list[Any]:
    """A list of plain Python values, none of them twice."""
    if isinstance(names, (str, set, Mapping)):
        raise TypeError(
            f"vocab must be a list of class names in the order of their indices, not a {type(names).__name__}."
        )
    vocab = [name.item() if hasattr(name, "item") else name for name in names]
    if len(set(vocab)) < len(vocab):
        raise ValueError(f"The vocabulary has {next(n for n in vocab if vocab.count(n) > 1)!r} twice.")
    return vocab


def brief(names: list[Any] | None) -> str:
    return f"{str(names[:10])[:-1]}, ...]" if names and len(names) > 10 else str(names)


def other_numbers(known: list[Any], new: list[Any]) -> str:
    return (
        f"The model knows the classes as {brief(known)}, but this data numbers them as {brief(new)}. "
        "Build it with vocab=learn.dls.vocab (for masks, the same codes)."
    )


def check_labels(y: Any, n_classes: int, ignore_index: int | None = -100, where: str = "row {} of the batch") -> None:
    """Raise if `y` holds an integer label with no class."""
    if not isinstance(y, Tensor) or y.is_floating_point() or y.is_complex() or not y.numel():
        return
    y = y.reshape(y.shape or (1,)).long()
    bad = ((y < 0) | (y >= n_classes)) & (y != (-100 if ignore_index is None else ignore_index))
    if not bad.any():
        return
    place = bad.nonzero()[0]
    value = int(y[tuple(place)])
    fix = (
        "Give the model one output a class; or pass loss_func=nn.BCEWithLogitsLoss() for yes or no, or "
        "loss_func=nn.MSELoss() for a number."
        if n_classes == 1
        else f"Number the classes from 0, with one model output and one name in vocab for each. If {value} marks "
        f"unlabelled targets, ignore it: target={'Mask' if y.ndim > 2 else 'Category'}(vocab, ignore_index={value})."
    )
    classes = "is only 1 class" if n_classes == 1 else f"are only {n_classes} classes (0 to {n_classes - 1})"
    raise ValueError(f"The label {value} in {where.format(int(place[0]))} has no class: there {classes}. {fix}")
