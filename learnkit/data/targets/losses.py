"""The usual loss for each kind of target, and what can be told about a loss that the user brings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit._utils.notices import add_context
from learnkit._utils.outputs import head_outputs, head_targets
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


def takes_log_rates(loss_func: Any) -> bool:
    """A Poisson loss does, unless it has `log_input=False`."""
    is_poisson = isinstance(loss_func, nn.PoissonNLLLoss) or getattr(loss_func, "func", loss_func) is F.poisson_nll_loss
    return is_poisson and option_of(loss_func, "log_input") is not False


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
        # CUDA's kernel for classes on axis 1 of a larger tensor has no deterministic form.
        if self.axis != 1 or (pred.is_cuda and torch.are_deterministic_algorithms_enabled()):
            pred = pred.movedim(self.axis, -1).flatten(0, -2)
            y = y.movedim(self.axis, -1).flatten(0, -2) if soft else y.flatten()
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


class HeadsLoss(nn.Module):
    """The weighted sum of a loss for each head. Each is a named part, and implies its head's activation.

    learn = Learner(dls, model, HeadsLoss([nn.CrossEntropyLoss(), nn.L1Loss()], weights=[1, 0.1]))
    """

    def __init__(self, losses: Sequence[Any] | Mapping[str, Any], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        named = losses if isinstance(losses, Mapping) else dict(enumerate(losses))
        self.names, self.losses = [str(name) for name in named], list(named.values())
        self.weights = [1.0] * len(named) if weights is None else [float(weight) for weight in weights]
        if not named or len(self.weights) != len(named) or not all(map(callable, self.losses)):
            raise ValueError(f"HeadsLoss needs a loss and a weight for each head, not {losses} and {weights}.")
        self.held = nn.ModuleList(loss for loss in self.losses if isinstance(loss, nn.Module))

    def forward(self, pred: Any, *yb: Any) -> Tensor:
        return self.parts(pred, yb, lambda loss_func, output, y: loss_func(output, *y))["loss"]

    def parts(self, pred: Any, yb: Sequence[Any], call: Callable[..., Tensor]) -> dict[str, Tensor]:
        """The total as `loss`, and each head's loss before its weight. `call(loss_func, output, (y,))` computes one."""
        outputs, targets, parts = head_outputs(pred, self.names), head_targets(yb), {}
        if not len(outputs) == len(targets) == len(self.losses):
            raise ValueError(
                f"The loss is for {len(self.losses)} heads, but the model returned {len(outputs)} and the batch has "
                f"{len(targets)} targets. Return a tuple with an output for each target, or pass "
                "loss_func=f(pred, *targets) to the Learner."
            )
        for name, loss_func, output, y in zip(self.names, self.losses, outputs, targets, strict=True):
            try:
                loss = call(loss_func, output, (y,))
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                add_context(error, f"This is the loss of head {name}. Outputs are paired with targets in order.")
                raise
            if loss_family(loss_func) in ("softmax", "exp") and not y.is_floating_point():
                loss = loss.where((y != ignored_by(loss_func)).any(), 0.0)  # A batch may have no label for this head.
            parts[f"loss_{name}"] = loss
        weighted = [loss if w == 1 else w * loss for w, loss in zip(self.weights, parts.values(), strict=True)]
        return {"loss": sum(weighted[1:], weighted[0]), **parts}

    def extra_repr(self) -> str:
        return f"weights={self.weights}"
