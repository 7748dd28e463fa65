"""Tell the metrics what the data and the loss say about how to read a model's output."""

from typing import Any

from learnkit.data import Boxes, Heads, MultiCategory, Target
from learnkit.data.targets.losses import ignored_by, loss_family, takes_log_rates
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Run
from learnkit.metrics import Scorer
from learnkit.metrics.heads import Head


def scorer_for(metrics: Any, run: Run) -> Scorer:
    target = run.dls.target
    options = _options(target, run.loss_func) | _tokens(run)
    if callable(activation := getattr(run.loss_func, "activation", None)):
        options |= {"activation": activation, "sigmoid": None}
    scorer = Scorer(metrics, run.ignore_index, **options, heads=_heads(run))
    if isinstance(target, Boxes):
        scorer.take_boxes_as_corners()
    return scorer


def _options(target: Target | None, loss_func: Any) -> dict[str, Any]:
    family = loss_family(loss_func)
    return {
        "axis": getattr(loss_func, "axis", 1) if family in ("softmax", "exp") else None,
        "sigmoid": family == "sigmoid" if family in ("sigmoid", "probability") else None,
        "thresh": target.threshold if isinstance(target, MultiCategory) else None,
        "log_rates": takes_log_rates(loss_func),
    }


def _tokens(run: Run) -> dict[str, Any]:
    """A language model's loaders declare whether their labels are still to be shifted. For others, its loss may."""
    if (shifts := getattr(run.dls.preprocess, "shifts", None)) is not None:
        return {"by_token": True, "shifts": shifts}
    own = run.loss_func
    return {"by_token": own.shifts, "shifts": own.shifts} if isinstance(own, ModelLoss) else {}


def _heads(run: Run) -> list[Head]:
    target = run.dls.inferred_target
    if not isinstance(target, Heads) or target.implied:
        return []
    return list(map(_head, target.names_with(run.loss_func), target, target.losses_in(run.loss_func)))


def _head(name: str, kind: Target, loss_func: Any) -> Head:
    ignored = ignored_by(loss_func) if kind.ignore_index == -100 else kind.ignore_index
    return Head(name, kind.kind, kind.vocab or (), {"ignore_index": ignored, **_options(kind, loss_func)})
