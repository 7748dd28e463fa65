"""A fit's signature: the settings, data and behaviour by which a checkpoint tells its own run from another.

The English labels below are stored in checkpoints as keys. To reword one takes a migration.
"""

import copy
import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from learnkit._utils.torch_private import plain_name, uncompiled
from learnkit._utils.tree import tensors
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.made_up_weights import held_tensors
from learnkit.checkpoint.optimizer_state import hypers_of
from learnkit.checkpoint.probes import probes_of
from learnkit.checkpoint.rng_state import rng_state_of, set_rng_state
from learnkit.checkpoint.save_load import by_name
from learnkit.checkpoint.schema import data_schema
from learnkit.checkpoint.step_variables import StepVariables, state_holder
from learnkit.data import Loader
from learnkit.data.digest import digest, digests_of
from learnkit.engine.events import Callback, Run, hooks
from learnkit.engine.optim.optimizers import parts_of
from learnkit.precision import precision_of
from learnkit.state.modules import is_stock, own_attributes

SCALARS = (type(None), bool, int, float, str)
SAMPLES = 8

_SHAPING = ("before_batch", "after_pred", "after_loss", "prepare_grads", "before_step", "after_step")
_HYPERS = {
    "lr": "the learning rate",
    "weight_decay": "the weight decay",
    "mom": "the momentum",
    "wd": "the weight decay",
}


def signature_of(run: Run) -> State:
    """All must be the same for a fit to resume, but for "settings", and for what "varies" as the fit goes."""
    train, valid, groups = run.dls.train, run.dls.valid, hypers_of(run.opt)
    own = [cb for cb in run.cbs if cb.in_run_signature]
    rng_state = rng_state_of(run)
    try:
        shapes = {name: _numbers(values) for cb in own for name, values in cb.sample_schedules(run).items()}
    finally:
        set_rng_state(run, rng_state)
    hypers = {key: _once([_numbers(group.get(key)) for group in groups]) for key in _options_of(run.opt)}
    facts = {
        "the number of epochs": int(run.n_epochs),
        "the number of processes": run.world.size,
        "the number of training items": train.n_items,
        "the batch size": train.bs,
        "the number of batches in an epoch": run.n_train,
        "the number of validation items": valid and valid.n_items,
        "the augmentation": _augmentation(train),
        "the precision": precision_of(run.model),
        "the optimizer": " and ".join(type(part).__name__ for part in parts_of(run.opt)),
        **{_HYPERS[key]: hypers.pop(key, None) for key in ("lr", "weight_decay")},
        "the optimizer's": hypers,
        **{f"the schedule of {_HYPERS.get(name, name)}": shape for name, shape in shapes.items()},
    }
    if run.n_steps is not None:
        del facts["the number of epochs"]
        facts |= {"the number of steps": int(run.n_steps), "valid_every": int(run.valid_every)}
    if run.custom_step is not None:
        facts["a step function"] = True
    if run.keep_eval:
        facts["keep_eval"] = [name for name, module in run.model.named_modules() if module in run.keep_eval]
    parts = mutable_signature_of(run)
    fixed = {"facts": facts | parts["facts"], "meaning": data_schema(run.dls), "varies": []}
    return parts | fixed | behaviour_of(run)


def _options_of(opt: Optimizer) -> list[str]:
    """A schedule-free optimizer has its state among its defaults."""
    parts = parts_of(opt)
    own = {key for part in parts if hasattr(part, "eval") for key in part.defaults}
    own -= {key for part in parts for key in inspect.signature(type(part)).parameters}
    return list(dict.fromkeys(key for part in parts for key in part.defaults if key not in own))


def behaviour_of(run: Run, twice: bool = True) -> State:
    """The parts of a signature that take passes over the data and through the model."""
    data: State = {}
    train, valid, rng_state = run.dls.train, run.dls.valid, rng_state_of(run)
    try:
        samples = {"the training data": sample_of(train), "the validation data": valid and sample_of(valid)}
        for role, dl in (("training", train), ("validation", valid)):
            found = {} if dl is None else digests_of(dl)
            data |= {f"the {role} data: {part}": value for part, value in found.items() if part != "sampled items"}
    finally:
        set_rng_state(run, rng_state)
    return {"samples": samples, "data": data, "probes": probes_of(run, twice), "loss_tensors": loss_tensors_of(run)}


def loss_tensors_of(run: Run) -> State:
    """Those that are settings, such as class weights, unless the fit turns out to change them."""
    loss = run.loss_func
    if not isinstance(loss, nn.Module):
        return {}
    frozen = {p for p in loss.parameters(recurse=False) if not p.requires_grad}
    others = {*held_tensors(run.model).values(), *loss.parameters()} - frozen
    plain = {name: t for name, t in held_tensors(loss).items() if t not in others and t.layout == torch.strided}
    return {name: digest(t.reshape(-1)) for name, t in plain.items()}


def modules_of(run: Run) -> dict[str, nn.Module]:
    """The model's and the loss's, by the names under which their attributes are stored."""
    found = {f"model.{plain_name(name)}": uncompiled(module) for name, module in run.model.named_modules()}
    of_loss, known = run.loss_func.named_modules() if isinstance(run.loss_func, nn.Module) else (), set(found.values())
    return found | {f"loss.{plain_name(name)}": uncompiled(m) for name, m in of_loss if uncompiled(m) not in known}


def _augmentation(dl: Loader) -> list[str]:
    """Torchvision's transforms with their settings, and others by name."""
    reader = getattr(getattr(dl.source, "workers", None), "reader", None)
    steps = [getattr(reader, "augment", None), getattr(dl.dataset, "transform", None), *dl.tfms]
    steps += [getattr(getattr(reader, "augmented", None), "transform", None)]
    return [_describe(step) for step in steps if step is not None]


def _describe(step: Any) -> str:
    if isinstance(step, partial):
        return _describe(step.func)
    known = type(step).__module__.startswith(("torchvision.", "learnkit."))
    return re.sub(r" at 0x\w+", "", repr(step)) if known else str(getattr(step, "__name__", type(step).__name__))


def mutable_signature_of(run: Run) -> State:
    """The part of a signature that the fit itself may change as it goes."""
    modules = {plain_name(name): uncompiled(module) for name, module in run.model.named_modules()}
    loss = run.loss_func
    shaping = {id(cb) for event in _SHAPING for cb, _ in hooks(run.cbs, event)}
    facts: State = {
        "the loss function": _layer(loss) if isinstance(loss, nn.Module) else getattr(loss, "__name__", None)
    }
    facts |= {f"the model's layer {name!r}" if name else "the model's": _layer(m) for name, m in modules.items()}
    facts |= {f"the shape of {plain_name(name)}": tuple(p.shape) for name, p in run.model.named_parameters()}
    facts["the number of frozen weights"] = sum(p.numel() for p in run.model.parameters() if not p.requires_grad)
    for name, cb in by_name(run.cbs).items():
        # A user's own callback may only log, or stop the run, and is free to come and go.
        if id(cb) in shaping and cb.in_run_signature:
            facts[f"the callback {name}"] = _options(cb)
    settings = {name: _settings(own_attributes(module)) for name, module in modules_of(run).items()}
    settings.setdefault("loss.", _arguments(loss))
    if isinstance(variables := state_holder(run.custom_step), StepVariables):
        settings["the step"] = _settings(variables.state_dict())
    return {"facts": facts, "settings": settings | {name: _settings(vars(cb)) for name, cb in by_name(run.cbs).items()}}


def _arguments(f: Any) -> State:
    """A function's defaults, a partial's keywords or an object's attributes, with which to name a difference."""
    defaults = {}
    with suppress(TypeError, ValueError):
        defaults = {name: parameter.default for name, parameter in inspect.signature(f).parameters.items()}
    return _settings(defaults | getattr(f, "__dict__", {}))


def _settings(attributes: Mapping[str, Any]) -> State:
    return {key: copy.copy(value) for key, value in attributes.items() if is_setting(value)}


def is_setting(value: Any) -> bool:
    if type(value) in (list, tuple, set):
        return len(value) <= 32 and all(type(item) in SCALARS for item in value)
    return type(value) in SCALARS


def _layer(module: nn.Module) -> State:
    stock = is_stock(module)
    options = {key: value for key, value in _settings(own_attributes(module)).items() if stock and key[0] != "_"}
    options.pop("inplace", None)  # It changes no result.
    return {"class": type(module).__name__, **options}


def _options(cb: Callback) -> State:
    return {key: value for key, value in _settings(vars(cb)).items() if key in inspect.signature(type(cb)).parameters}


def _numbers(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (list, tuple, slice)):
        return [_numbers(item) for item in ((value.start, value.stop) if isinstance(value, slice) else value)]
    return value if type(value) in SCALARS else type(value).__name__


def _once(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else values


def sample_of(dl: Loader) -> list[float] | None:
    """Sums over a few items, which tell one split or fold from another. None for data that reads differently twice."""
    n = dl.n_items
    if not n or isinstance(dl.dataset, IterableDataset):
        return None
    places = sorted({i * (n - 1) // (SAMPLES - 1) for i in range(SAMPLES)})
    one, two = ([total for i in places for t in tensors(dl.source.take([i])) for total in _sums(t)] for _ in range(2))
    return one if one == two else None


def _sums(t: Tensor) -> list[float]:
    if t.layout != torch.strided or t.is_nested or t.is_complex():
        return []
    values = t.detach().cpu().double().flatten().nan_to_num(0.0, 0.0, 0.0)
    weighted = values * torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")
    return [weighted.clamp(min=0).sum().item(), weighted.clamp(max=0).sum().item()]


def close(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(close(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)
