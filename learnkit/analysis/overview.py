"""The rows of a learner's repr. They run no pass and read no data."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from learnkit.data import DataLoaders
from learnkit.display.text import name_of
from learnkit.engine.events import Callback
from learnkit.engine.optim.groups import default_optimizer
from learnkit.engine.optim.optimizers import Optimizers
from learnkit.metrics import Scorer
from learnkit.precision.pins import describe, pins_of

MOST_PINS = 5


def overview(
    model: nn.Module, dls: DataLoaders, step: Any, loss_func: Any, opt: Any, metrics: Any, cbs: list[Callback]
) -> dict[str, Any]:
    """opt: the optimizer, or what makes it."""
    params = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    pins = [describe(model, name) for name in pins_of(model)]
    total, trained = sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)
    return {
        "model": f"{name_of(model)}, {total:,} parameters" + (f" ({trained:,} trained)" if trained < total else ""),
        "kept in fp32": ", ".join(pins if len(pins) <= MOST_PINS else [*pins[:MOST_PINS], "…"]),
        "training data": dls.has_data and dls.train.size(),
        "validation data": dls.valid and dls.valid.size(),
        "step": step and name_of(step),
        "loss": loss_func is not None and name_of(loss_func),
        "optimizer": name_of(_optimizers(opt)).replace(default_optimizer.__name__, "AdamW"),
        "metrics": ", ".join(Scorer(metrics).names),
        "callbacks": ", ".join(map(name_of, cbs)),
    }


def _optimizers(opt: Any) -> Any:
    parts = opt.parts if isinstance(opt, Optimizers) else opt
    return {key: _optimizers(part) for key, part in parts.items()} if isinstance(parts, Mapping) else parts
