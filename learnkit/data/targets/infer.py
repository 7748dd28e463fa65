"""Infer the kind of target from some labels and the loss, or raise if it is ambiguous."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit._utils.outputs import head_targets
from learnkit.data.batches import count_items
from learnkit.data.targets.heads import Heads
from learnkit.data.targets.kinds import Category, Mask, MultiCategory, Number, Picture, Target
from learnkit.data.targets.losses import ClassLoss, HeadsLoss, ignored_by, loss_family

_ADVICE = (
    "Pass target= to the DataLoaders (Category, MultiCategory, Mask, Number or Picture, from learnkit.data), "
    "or one of torch's losses as loss_func=."
)


def infer_target(y: Any, more: Callable[[], Tensor], loss_func: Any, vocab: list[Any] | None) -> Target:
    """`y` is a batch of targets; `more()` reads a larger one, for the cases that only the values can settle."""
    if not isinstance(y, Tensor):
        if loss_func is not None:
            return Target(vocab)
        found = "no target" if y is None else f"a {type(y).__name__} as their target"
        hint = " For labels that are strings, pass vocab=[...]." if isinstance(y, (list, tuple)) else ""
        raise ValueError(f"The batches have {found}, so there is no usual loss. Pass loss_func= to the Learner.{hint}")

    family, ignored = loss_family(loss_func), ignored_by(loss_func)
    single, spatial = y.shape[1:].numel() == 1, y.ndim > 2 and min(y.shape[-2:]) > 1
    if family == "regression":
        return Picture() if _is_picture(y) else Number(vocab)
    if family in ("softmax", "exp"):
        axis = loss_func.axis if isinstance(loss_func, ClassLoss) else 1
        pixels = y.ndim - y.is_floating_point() > 2 and axis == 1
        return Mask(vocab, ignored) if pixels else Category(vocab, ignored, axis if y.ndim > 1 and not single else -1)
    if family is not None:
        if spatial:
            return Mask(vocab) if (y.ndim == 3 or y.shape[1] == 1) and _is_binary(more()) else Picture()
        return Category(vocab) if single else MultiCategory(vocab)

    if not y.is_floating_point() and (single or spatial):
        return Mask(vocab, ignored) if spatial else Category(vocab, ignored)
    return _by_values(more(), single, vocab, ignored)


def infer_heads(heads: Heads, ys: Any, more: Callable[[], Any], loss_func: Any) -> Heads:
    """Fill in the kinds that `heads` leaves open. `ys` and `more()` have a batch of targets for each head."""
    heads.check_count(ys)
    kinds, losses = list(heads.kinds), heads.losses_in(loss_func)
    for i, kind in enumerate(heads.kinds):
        try:
            if type(kind) is Target:
                kinds[i] = infer_target(ys[i], lambda: more()[i], losses[i], kind.vocab)  # noqa: B023
        except ValueError as error:
            if loss_func is None:  # Otherwise the kind is not needed, and that head's predictions stay as they are.
                add_context(error, f"This is target {heads.names[i]}. target= takes a list, with a kind for each.")
                raise
    return heads.with_kinds(kinds)


def heads_in(xb: Any, yb: tuple[Any, ...], loss_func: Any, vocab: list[Any] | None) -> Heads | None:
    """Heads of unknown kinds, if this batch has several targets."""
    ys = head_targets(yb)
    nested = ys is not yb
    if len(ys) < 2 or (nested and not all(isinstance(y, Tensor) and y.shape[:1] == (count_items(xb),) for y in ys)):
        return None
    implied = nested and loss_func is not None and not isinstance(loss_func, HeadsLoss)
    return Heads.unknown(len(ys), vocab, implied)


def _by_values(y: Tensor, single: bool, vocab: list[Any] | None, ignored: int) -> Target:
    if not _is_binary(y):
        if not y.is_floating_point():
            return Category(vocab, ignored)
        if vocab is not None and y.ndim == 2 and not single and (y >= 0).all() and ((y.sum(1) - 1).abs() < 1e-3).all():
            return Category(vocab, ignored)
        return Picture() if _is_picture(y) else Number(vocab if not single else None)
    if vocab is not None and y.ndim == 2 and not single:
        if y.shape[1] != len(vocab):
            return Category(vocab, ignored)
        if (y.sum(1) != 1).any():
            return MultiCategory(vocab)
    raise ValueError(
        f"The targets ({y.dtype}, shape {tuple(y.shape[1:])} an item) are all 0 or 1, so they could be classes, "
        f"yes-or-no labels or numbers. {_ADVICE}"
    )


def _is_picture(y: Tensor) -> bool:
    """With no channel axis, only a squarish shape tells a picture from a sequence."""
    sides = y.shape[-2:]
    return (y.ndim == 4 and min(sides) > 1) or (y.ndim == 3 and min(sides) >= 8 and max(sides) <= 2 * min(sides))


def _is_binary(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all())
