"""Call a loss function so that nothing broadcasts, and know how many targets it averaged over."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.shapes import reshape_targets, rows_paired
from learnkit._utils.tree import count_rows
from learnkit.data.batches import count_items
from learnkit.data.targets.losses import HeadsLoss, ignored_by, loss_family, option_of
from learnkit.engine.calls.model_loss import ModelLoss, total_and_parts
from learnkit.metrics import main_output
from learnkit.metrics.tokens import scored_labels

_RULE = "loss_func must return a tensor of one number, such as a mean, or a dict of those"
_ABOUT_GRAPHS = "For a graph of which only some nodes count, set n_inp=1 and add their labels with a transform."


def takes_scores(loss_func: Any) -> bool:
    """Whether the loss is about the scores in a model's output, rather than the output as it is."""
    return getattr(loss_func, "scores_only", False) or loss_family(loss_func) is not None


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


def loss_and_parts(loss_func: Callable[..., Any], pred: Any, yb: tuple[Any, ...]) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and its named parts, detached. In a dict of losses, `loss` is the total; without one, their sum is."""
    loss = loss_func(pred, *yb) if len(yb) == 1 and _ready(pred, yb[0]) else _call_matched(loss_func, pred, yb)
    if isinstance(loss, Tensor) and loss.ndim == 0:
        return loss, {}
    if not (isinstance(loss, Mapping) and loss):
        return one_number(loss, f"{_RULE}, but returned"), {}
    device = next((part.device for part in loss.values() if isinstance(part, Tensor)), None)
    parts = {name: torch.full((), float(v), device=device) if isinstance(v, Real) else v for name, v in loss.items()}
    return total_and_parts(
        {str(name): one_number(part, f"{_RULE}, but its {name!r} is") for name, part in parts.items()}
    )


def compute_loss(loss_func: Callable[..., Any], pred: Any, yb: tuple[Any, ...]) -> Tensor:
    return loss_and_parts(loss_func, pred, yb)[0]


def one_number(loss: Any, complaint: str) -> Tensor:
    """complaint: for anything else, the message up to what it is."""
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) if loss.ndim else loss
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
    raise TypeError(f"{complaint} {found}.")


def _ready(pred: Any, y: Any) -> bool:
    """The fast path of most steps: class indices for a row of scores, or targets of the output's dtype and shape."""
    if not (isinstance(pred, Tensor) and isinstance(y, Tensor)):
        return False
    indices = y.dtype is torch.int64 and pred.ndim > y.ndim and pred.shape[-1] != 1
    return indices or (y.dtype is pred.dtype and y.shape == pred.shape)


def _call_matched(loss_func: Callable[..., Any], pred: Any, yb: tuple[Any, ...]) -> Any:
    if isinstance(loss_func, ModelLoss):
        return loss_func.parts(pred, yb)
    if type(loss_func) is HeadsLoss:
        return loss_func.parts(pred, yb, compute_loss)
    if (family := loss_family(loss_func)) is None:
        with rows_paired(pred, yb):
            return loss_func(pred, *yb)
    if len(yb) != 1 or not isinstance(y := yb[0], Tensor):
        if not yb:
            raise ValueError(f"The loss needs targets, but these batches have none. A batch is (x, y). {_ABOUT_GRAPHS}")
        if len(yb) > 1:
            raise ValueError(
                f"torch's losses take one target, but these batches have {len(yb)}. Pass "
                "loss_func=HeadsLoss([...]) with a loss for each, or a function f(pred, *targets)."
            )
        return loss_func(pred, *yb)
    pred = main_output(pred)
    if family in ("softmax", "exp"):
        if y.is_floating_point() and y.shape != pred.shape:
            raise TypeError(f"The loss takes class numbers as integers, but the targets are {y.dtype}. Use y.long().")
        return loss_func(pred, y if y.is_floating_point() else (y.squeeze(1) if y.ndim == pred.ndim > 1 else y).long())
    return loss_func(pred, reshape_targets(y, pred, "Give the model one output for each target.").to(pred.dtype))


def counted_targets(loss_func: Any, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Tensor | int:
    """What the batch's mean loss is a mean over: its rows, or for class losses the weight of the counted targets."""
    y, own = yb[0] if len(yb) == 1 else None, isinstance(loss_func, ModelLoss)
    ignores = own or loss_family(loss_func) in ("softmax", "exp") or hasattr(loss_func, "ignore_index")
    if not (ignores and isinstance(y, Tensor)) or y.is_floating_point():
        return count_items(xb, yb) if yb else count_rows(xb)
    y = scored_labels(y, own and loss_func.shifts)
    counted = y != ignored_by(loss_func)
    weight = option_of(loss_func, "weight")
    if isinstance(weight, Tensor):
        return (weight[y.long().clamp(0, len(weight) - 1)] * counted).sum()  # The loss reports a bad label.
    return counted.sum()
