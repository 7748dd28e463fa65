"""A fit's settings, for experiment trackers. They hold no data and no paths."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from learnkit.callbacks.schedule import ParamScheduler
from learnkit.checkpoint.resume.signature import is_setting
from learnkit.display.text import name_of
from learnkit.engine.events import Run
from learnkit.engine.optim.groups import rate_of
from learnkit.engine.optim.optimizers import parts_of
from learnkit.precision import precision_of


def settings_of(run: Run, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """groups: the optimizer's as the fit began, before a schedule changed them."""
    params, valid = list(run.model.parameters()), run.dls.valid
    # A torch scheduler may bring rates of its own.
    pairs = zip(groups, run.opt.param_groups, strict=False)
    rates = [float(now.get("max_lr", now.get("initial_lr", rate_of(then)))) for then, now in pairs]
    settings = {
        "model": name_of(run.model),
        "architecture": _architecture(run.model),
        "parameters": sum(p.numel() for p in params),
        "trained_parameters": sum(p.numel() for p in params if p.requires_grad),
        "precision": precision_of(run.model),
        "device": run.device.type,
        "processes": run.world.size,
        "train_items": run.dls.train.n_items,
        "valid_items": None if valid is None else valid.n_items,
        "batch_size": run.dls.train.bs,
        "epochs": run.n_epochs if run.n_steps is None else None,
        "steps": run.n_steps,
        "loss_func": None if run.loss_func is None else name_of(run.loss_func),
        "optimizer": ", ".join(map(name_of, parts_of(run.opt))),
        "lr": _distinct(rates),
        "wd": _distinct(group.get("weight_decay") for group in groups if group.get("decays", True)),
        **{key: _distinct(group.get(key) for group in groups) for key in ("momentum", "betas", "eps")},
        "scheduled": ", ".join(name for cb in run.cbs if isinstance(cb, ParamScheduler) for name in cb.schedules),
        "callbacks": ", ".join(map(name_of, run.cbs)),
    }
    for cb in run.cbs:
        if cb.in_run_signature:  # The others do not change what is trained.
            arguments = inspect.signature(type(cb)).parameters
            settings |= {f"{name_of(cb)}/{key}": getattr(cb, key, None) for key in arguments}
    return {name: value for name, value in settings.items() if _is_plain(value) and value not in (None, "", [])}


def _architecture(model: nn.Module) -> str:
    """The name of a pretrained model from an application or from transformers, without the folder that it was in."""
    recipe = getattr(model, "recipe", None)
    name = recipe.get("arch", "") if isinstance(recipe, dict) else getattr(model, "name_or_path", "")
    # A recipe holds an encoder of transformers as its configuration.
    return str(name["config"]["model_type"]) if isinstance(name, dict) else Path(str(name)).name


def _distinct(values: Iterable[Any]) -> Any:
    """One value if the groups agree, and otherwise a list."""
    plain = [value for value in values if value is not None and is_setting(value)]
    found = [value for i, value in enumerate(plain) if value not in plain[:i]]
    return found[0] if len(found) == 1 else found


def _is_plain(value: Any) -> bool:
    return is_setting(value) or (type(value) is list and all(map(is_setting, value)))
