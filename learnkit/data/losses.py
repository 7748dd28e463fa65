"""The usual loss for each kind of target, and what can be told about a loss that the user brings."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit._utils.shapes import reshape_targets

_ADVICE = (
    "Check the model's last layer. Classes must be integers; for another kind of target, pass target= to the "
    "DataLoaders or loss_func= to the Learner."
)
_FAMILIES: dict[str, tuple[tuple[type, ...], tuple[Any, ...]]] = {
    "softmax": ((nn.CrossEntropyLoss,), (F.cross_entropy,)),
    "exp": ((nn.NLLLoss, nn.KLDivLoss), (F.nll_loss, F.kl_div)),
    "sigmoid": (
        (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss),
        (F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss),
    ),
    "probability": ((nn.BCELoss,), (F.binary_cross_entropy,)),
    "regression": (
        (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss),
        (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss),
    ),
}


def loss_family(loss_func: Any) -> str | None:
    """One of softmax, exp, sigmoid, probability and regression for torch's own losses, else None."""
    while isinstance(loss_func, partial):
        loss_func = loss_func.func
    for family, (classes, functions) in _FAMILIES.items():
        if isinstance(loss_func, classes) or any(loss_func is function for function in functions):
            return family
    return None


def option_of(loss_func: Any, name: str) -> Any:
    """A setting of a loss module, or of a partial of a loss function; None if it has no such."""
    settings = loss_func.keywords if isinstance(loss_func, partial) else {}
    return settings.get(name, getattr(loss_func, name, None))


def ignored_by(loss_func: Any) -> int:
    ignored = option_of(loss_func, "ignore_index")
    return ignored if isinstance(ignored, int) else -100


class ClassLoss(nn.CrossEntropyLoss):
    """Cross-entropy with the classes on `axis`, for labels of any integer type or for soft labels."""

    def __init__(self, axis: int = -1, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(ignore_index=ignore_index, reduction=reduction)
        self.axis = axis

    def forward(self, pred: Tensor, y: Tensor, reduction: str | None = None) -> Tensor:
        reduction = reduction or self.reduction
        if pred.ndim < 2 or pred.shape[self.axis] < 2:
            raise ValueError(
                f"The targets are taken as classes, but the model's output has shape {tuple(pred.shape)}, not a score "
                "for each class. Give it one output a class; or pass loss_func=nn.BCEWithLogitsLoss() for yes or no, "
                "or loss_func=nn.MSELoss() for a number."
            )
        soft = y.shape == pred.shape
        if soft:
            y = y.to(pred.dtype)
        elif pred.ndim > 2 or y.shape != pred.shape[:1] or y.dtype != torch.int64:
            y = reshape_targets(y, pred, _ADVICE, pred.select(self.axis, 0).shape).long()
        ignored = -100 if soft else self.ignore_index
        if pred.ndim == 2:
            return F.cross_entropy(pred, y, self.weight, None, ignored, None, reduction, self.label_smoothing)
        shape = pred.select(self.axis, 0).shape
        if self.axis != 1:
            pred, y = pred.flatten(0, -2), y.flatten(0, -2 if soft else -1)
        loss = F.cross_entropy(pred, y, self.weight, None, ignored, None, reduction, self.label_smoothing)
        if reduction == "mean" and not soft:
            return loss.where((y != ignored).any(), 0.0)  # A mean over no counted targets is NaN.
        return loss.view(shape) if reduction == "none" else loss


class MultiLabelLoss(nn.BCEWithLogitsLoss):
    def forward(self, pred: Tensor, y: Tensor, reduction: str | None = None) -> Tensor:
        y = reshape_targets(y, pred, _ADVICE).to(pred.dtype)
        reduction = reduction or self.reduction
        return F.binary_cross_entropy_with_logits(pred, y, self.weight, pos_weight=self.pos_weight, reduction=reduction)


class NumberLoss(nn.MSELoss):
    def forward(self, pred: Tensor, y: Tensor, reduction: str | None = None) -> Tensor:
        y = reshape_targets(y, pred, _ADVICE).to(pred.dtype)
        return F.mse_loss(pred, y, reduction=reduction or self.reduction)
