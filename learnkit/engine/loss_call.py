"""Call a loss function so that nothing broadcasts, and know how many targets it averaged over."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.shapes import BroadcastGuard, differ_in_unit_axes, reshape_targets
from learnkit._utils.tree import count_rows
from learnkit.data.losses import ignored_by, loss_family, option_of
from learnkit.metrics import main_output


def own_loss(pred: Any, *yb: Any) -> Tensor:
    """The loss that the model worked out itself."""
    loss = pred.get("loss") if isinstance(pred, Mapping) else getattr(pred, "loss", None)
    for found in (loss, *(pred if isinstance(pred, (tuple, list)) else (pred,))):
        if isinstance(found, Tensor) and found.ndim == 0:
            return found
    raise ValueError("The model was handed the batch's targets but returned no `loss`. Pass loss_func= to the Learner.")


def takes_scores(loss_func: Any) -> bool:
    """Whether the loss is about the scores in a model's output, rather than the output as it is."""
    return loss_func is own_loss or loss_family(loss_func) is not None


def ignoring(loss_func: Callable[..., Tensor], index: int) -> Callable[..., Tensor]:
    """One of torch's class losses, made to leave out the data's ignored class unless it has one of its own."""
    if index == -100 or ignored_by(loss_func) != -100:
        return loss_func
    if isinstance(loss_func, (nn.CrossEntropyLoss, nn.NLLLoss)):
        loss_func = copy.copy(loss_func)
        loss_func.ignore_index = index
    elif getattr(loss_func, "func", loss_func) in (nn.functional.cross_entropy, nn.functional.nll_loss):
        return partial(loss_func, ignore_index=index)
    return loss_func


def loss_and_parts(
    loss_func: Callable[..., Tensor], pred: Any, yb: tuple[Any, ...]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and its named parts, each of which gets a column in the table of epochs."""
    return compute_loss(loss_func, pred, yb), {}


def compute_loss(loss_func: Callable[..., Tensor], pred: Any, yb: tuple[Any, ...]) -> Tensor:
    loss = loss_func(pred, *yb) if len(yb) == 1 and _ready(pred, yb[0]) else _call_matched(loss_func, pred, yb)
    if isinstance(loss, Tensor) and loss.ndim == 0:
        return loss
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
    raise TypeError(f"loss_func must return a tensor of one number, such as a mean, but returned {found}.")


def _ready(pred: Any, y: Any) -> bool:
    """The fast path of most steps: class indices for a row of scores, or targets of the output's dtype and shape."""
    if not (isinstance(pred, Tensor) and isinstance(y, Tensor)):
        return False
    indices = y.dtype is torch.int64 and pred.ndim > y.ndim and pred.shape[-1] != 1
    return indices or (y.dtype is pred.dtype and y.shape == pred.shape)


def _call_matched(loss_func: Callable[..., Tensor], pred: Any, yb: tuple[Any, ...]) -> Tensor:
    family = loss_family(loss_func)
    if len(yb) != 1 or not isinstance(y := yb[0], Tensor):
        if family is not None and not yb:
            raise ValueError("The loss needs targets, but these batches have none. A batch is (x, y).")
        return loss_func(pred, *yb)
    if family is None:
        with BroadcastGuard(pred, y, pair_in=_is_elementwise) if differ_in_unit_axes(pred, y) else nullcontext():
            return loss_func(pred, y)
    pred = main_output(pred)
    if family in ("softmax", "exp"):
        if y.is_floating_point() and y.shape != pred.shape:
            raise TypeError(f"The loss takes class numbers as integers, but the targets are {y.dtype}. Use y.long().")
        return loss_func(pred, y if y.is_floating_point() else (y.squeeze(1) if y.ndim == pred.ndim > 1 else y).long())
    return loss_func(pred, reshape_targets(y, pred, "Give the model one output for each target.").to(pred.dtype))


def _is_elementwise(op: Any) -> bool:
    """Other ops, such as indexing and matmul, may need the shapes as they are."""
    name = getattr(op, "__name__", "").strip("_").removeprefix("r")  # `__rsub__` and `sub_` are both `sub`.
    return name in _ELEMENTWISE or loss_family(op) not in (None, "softmax", "exp")


_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "truediv", "pow", "xlogy", "where", "maximum", "minimum", "max", "min", "dist"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
}


def counted_targets(loss_func: Any, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Tensor | int:
    """What the batch's mean loss is a mean over: its rows, or for class losses the weight of the counted targets."""
    y = yb[0] if yb else None
    ignores = (
        loss_func is own_loss or loss_family(loss_func) in ("softmax", "exp") or hasattr(loss_func, "ignore_index")
    )
    if not (ignores and isinstance(y, Tensor)) or y.is_floating_point():
        return count_rows((yb, xb))
    counted = y != ignored_by(loss_func)
    weight = option_of(loss_func, "weight")
    if isinstance(weight, Tensor):
        return (weight[y.long().where(counted, 0)] * counted).sum()
    return counted.sum()
