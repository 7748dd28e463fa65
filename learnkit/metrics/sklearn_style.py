"""Call a function `f(y_true, y_pred)`, such as one of scikit-learn's, on a whole pass. That library is not imported."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit._utils.shapes import differ_in_unit_axes
from learnkit.metrics.kept_batches import as_numbers
from learnkit.metrics.tally import PADDING, KeepsRows, Tally, bad_label_message


def skm_to_learnkit(
    func: Callable[..., Any],
    is_class: bool | None = None,
    thresh: float | None = None,
    axis: int | None = None,
    sigmoid: bool | None = None,
    **kwargs: Any,
) -> "SklearnStyle":
    """A metric that calls `func(y_true, y_pred, **kwargs)` once, with NumPy arrays of the whole pass.

        metrics=skm_to_learnkit(fbeta_score, thresh=0.2, beta=2, average="samples")

    is_class: whether `func` takes predicted classes, rather than probabilities or a regression's values. A function of
        scikit-learn does not need it.
    thresh, axis, sigmoid: as for the built-in metrics.
    """
    if is_class is None and _kind_of(func) is None:
        raise TypeError(
            f"Say what {_name_of(func)} takes as y_pred: is_class=True for classes, or is_class=False for "
            "probabilities or a regression's values."
        )
    kind = _kind_of(func) or OfClasses
    if is_class:
        kind = OfClasses
    elif is_class is not None and kind is OfClasses:
        kind = OfValues
    return kind(func=partial(func, **kwargs), thresh=thresh, axis=axis, sigmoid=sigmoid)


def adapted(func: Any) -> Any:
    """A function of scikit-learn as a metric. One of the user's stays as it is, unless it takes the targets first."""
    if _kind_of(func) is not None:
        return skm_to_learnkit(func)
    if _module_of(func).startswith("sklearn.") or _parameters(func)[:1] == ["y_true"]:
        raise TypeError(
            f"A metric is called as f(pred, y), which {_name_of(func)} does not take, and the form of predictions "
            "that it wants is not known. If it is f(y_true, y_pred), pass skm_to_learnkit(f, is_class=True) for "
            "classes, or is_class=False for probabilities or values. Otherwise wrap it in a function f(pred, y)."
        )
    return func


@dataclass(frozen=True, kw_only=True)
class SklearnStyle(KeepsRows):
    """The rows are items, pixels or tokens. The options that are None are taken from the data and the loss."""

    func: partial[Any]
    ignore_index: int | None = None
    axis: int | None = None
    thresh: float | None = None
    sigmoid: bool | None = None
    log_rates: bool | None = None

    def __post_init__(self) -> None:
        options = self.func.keywords
        classes = [options.get("pos_label"), *(() if options.get("labels") is None else options["labels"])]
        if names := [name for name in classes if isinstance(name, str)]:
            raise ValueError(f"{self.name} gets class indices, not names. Pass dls.vocab.index({names[0]!r}).")

    @property
    def name(self) -> str:  # type: ignore[override]
        return _name_of(self.func)

    def finish(self, tally: Tally) -> Any:
        scores, y = (torch.cat([t for key, t in tally.items() if key.startswith(side)]) for side in ("pred", "y"))
        if not len(y) or scores.isnan().any():  # scikit-learn would raise, and so end the fit.
            return math.nan
        pred = self._predictions(_widened(scores), has_class_axis=scores.ndim > y.ndim)
        if type(self) is OfProbabilities and pred.ndim == 1 and self.func.keywords.get("pos_label") == 0:
            pred = 1 - pred
        defaults = {key: value for key, value in self._defaults(scores, y).items() if key not in self.func.keywords}
        try:
            value = self.func(_widened(y).numpy(), pred.numpy(), **defaults)
        except ValueError as error:
            add_context(error, f"This is the metric {self.name}. Give it options with functools.partial.")
            raise
        return as_numbers(self.name, value)

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        if self.axis is not None and pred.ndim > 1 and pred.shape == y.shape:  # Soft labels.
            y = y.argmax(self.axis)
        if pred.shape == y.shape or differ_in_unit_axes(pred, y):
            pred, y = self._columns(pred, y)
            pred, y = pred.squeeze(1), y.squeeze(1)
        else:
            usual = 1 if pred.ndim < 2 or pred.select(1, 0).squeeze().shape == y.squeeze().shape else -1
            pred = pred.movedim(usual if self.axis is None else self.axis, -1)
            y, pred = self._paired(pred[..., 0], y)[1], pred.flatten(0, -2) if pred.ndim > 1 else pred
        return {side: t.to("cpu", copy=True) for side, t in self._to_keep(pred, y).items()}

    def _to_keep(self, pred: Tensor, y: Tensor) -> Tally:
        return {"pred": pred, "y": y}

    def _defaults(self, scores: Tensor, y: Tensor) -> dict[str, Any]:
        return {}

    def _predictions(self, scores: Tensor, has_class_axis: bool) -> Tensor:
        """With two classes, scikit-learn takes only the probability of class 1."""
        if not has_class_axis:
            return scores.sigmoid() if self._are_logits(scores) else scores.exp() if self.log_rates else scores
        are_probabilities = (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all()
        probs = scores / scores.sum(1, keepdim=True) if are_probabilities else scores.softmax(1)
        return probs[:, 1] if probs.shape[1] == 2 else probs

    def _are_logits(self, scores: Tensor) -> bool:
        return bool(self.sigmoid)


class OfValues(SklearnStyle):
    kinds: ClassVar[tuple[str, ...]] = ("number", "picture", "points")


class OfProbabilities(SklearnStyle):
    kinds: ClassVar[tuple[str, ...]] = ("category", "multi_category", "mask")

    def _to_keep(self, pred: Tensor, y: Tensor) -> Tally:
        if y.ndim > 1:
            return {"pred": pred, "y": y}
        counted = (y.long() != PADDING) & (y.long() != (PADDING if self.ignore_index is None else self.ignore_index))
        pred, y = pred[counted], y[counted]
        if len(bad := y[(y < 0) | (y.long() >= (pred.shape[1] if pred.ndim > 1 else 2))]):
            raise ValueError(bad_label_message(self.name, bad.max()))
        return {"pred": pred, "y": y}

    def _defaults(self, scores: Tensor, y: Tensor) -> dict[str, Any]:
        """Without `labels`, scikit-learn refuses a pass that lacks one of the classes."""
        takes_labels = y.ndim == 1 and "labels" in _parameters(self.func)
        return {"labels": list(range(scores.shape[1] if scores.ndim > 1 else 2))} if takes_labels else {}

    def _are_logits(self, scores: Tensor) -> bool:
        return bool(((scores < 0) | (scores > 1)).any()) if self.sigmoid is None else self.sigmoid


class OfClasses(OfProbabilities):
    def _to_keep(self, pred: Tensor, y: Tensor) -> Tally:
        """Only the best class of each row, since all the scores of pixels or tokens would fill the memory."""
        rows = super()._to_keep(pred, y)
        if pred.ndim > y.ndim and pred.shape[1] == 2 and self.thresh is not None:
            rows["pred"] = (super()._predictions(rows["pred"], True) > self.thresh).long()
        elif pred.ndim > y.ndim:
            rows["pred"] = rows["pred"].argmax(1)
        return rows

    def _defaults(self, scores: Tensor, y: Tensor) -> dict[str, Any]:
        return {}

    def _predictions(self, scores: Tensor, has_class_axis: bool) -> Tensor:
        if not scores.is_floating_point():
            return scores
        return (super()._predictions(scores, False) > (0.5 if self.thresh is None else self.thresh)).long()


def _kind_of(func: Any) -> type[SklearnStyle] | None:
    """What a function of scikit-learn takes, by the name of its second argument. None for any other."""
    module, second = _module_of(func), "".join(_parameters(func)[1:2])
    if not module.startswith("sklearn.metrics."):
        return None
    if second in ("y_score", "y_proba", "y_prob") or "log_loss" in _name_of(func):
        return OfProbabilities
    if second in ("y_pred", "y2", "labels_pred"):
        return OfValues if module.endswith("regression") else OfClasses
    return None


def _widened(t: Tensor) -> Tensor:
    return t.double() if t.is_floating_point() else t


def _unwrapped(func: Any) -> Any:
    return _unwrapped(func.func) if isinstance(func, partial) else func


def _module_of(func: Any) -> str:
    return str(getattr(_unwrapped(func), "__module__", ""))


def _name_of(func: Any) -> str:
    name = getattr(_unwrapped(func), "__name__", type(_unwrapped(func)).__name__)
    return "metric" if name == "<lambda>" else name


def _parameters(func: Any) -> list[str]:
    try:
        return list(inspect.signature(func).parameters)
    except (TypeError, ValueError):
        return []
