"""A fit's signature: the settings and data by which a checkpoint tells its own run from another.

The English labels below are stored in checkpoints as keys. To reword one takes a migration.
"""

import copy
import inspect
import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from learnkit._utils.torch_private import plain_name, uncompiled
from learnkit._utils.tree import tensors
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.optimizer_state import hypers_of
from learnkit.checkpoint.rng_state import rng_state_of, set_rng_state
from learnkit.checkpoint.save_load import by_name
from learnkit.data import Loader, Normalize
from learnkit.engine.events import Callback, Run, hooks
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
    """For a fit to resume, its "facts" must be the same, and its "samples" nearly so. Its "settings" may change."""
    train, valid, groups = run.dls.train, run.dls.valid, hypers_of(run.opt)
    own = [cb for cb in run.cbs if cb.in_run_signature]
    schedules = {name: schedule for cb in own for name, schedule in getattr(cb, "schedules", {}).items()}
    rng_state = rng_state_of(run)
    try:
        shapes = {name: [_numbers(f(i / 16)) for i in range(17)] for name, f in schedules.items()}
        samples = {"the training data": sample_of(train), "the validation data": valid and sample_of(valid)}
    finally:
        set_rng_state(run, rng_state)
    hypers = {key: _once([_numbers(group.get(key)) for group in groups]) for key in run.opt.defaults}
    facts = {
        "the number of epochs": int(run.n_epochs),
        "the number of processes": run.world.size,
        "the number of training items": train.n_items,
        "the batch size": train.bs,
        "the number of batches in an epoch": run.n_train,
        "the number of validation items": valid and valid.n_items,
        "the normalization": _statistics(run.dls.normalize),
        "the augmentation": _augmentation(train),
        "the precision": precision_of(run.model),
        "the optimizer": type(run.opt).__name__,
        **{_HYPERS[key]: hypers.pop(key, None) for key in ("lr", "weight_decay")},
        "the optimizer's": hypers,
        **{f"the schedule of {_HYPERS.get(name, name)}": shape for name, shape in shapes.items()},
    }
    parts = mutable_signature_of(run)
    return {"facts": facts | parts["facts"], "samples": samples, "settings": parts["settings"]}


def _statistics(normalize: Normalize | None) -> list[float] | None:
    """To five digits, since another machine may add the rows up in another order."""
    if normalize is None:
        return None
    stats = Normalize.to_json(normalize)
    return [float(f"{value:.5g}") for key in ("mean", "std") for value in np.ravel(stats[key])[:64]]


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
    settings = {f"model.{name}": _settings(own_attributes(module)) for name, module in modules.items()}
    return {"facts": facts, "settings": settings | {name: _settings(vars(cb)) for name, cb in by_name(run.cbs).items()}}


def _settings(attributes: Mapping[str, Any]) -> State:
    return {key: copy.copy(value) for key, value in attributes.items() if is_setting(value)}


def is_setting(value: Any) -> bool:
    if type(value) in (list, tuple, set):
        return len(value) <= 32 and all(type(item) in SCALARS for item in value)
    return type(value) in SCALARS


def _layer(module: nn.Module) -> State:
    stock = is_stock(module)
    options = {key: value for key, value in _settings(own_attributes(module)).items() if stock and key[0] != "_"}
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


def differences(then: State, now: State) -> list[str]:
    """In words, how the signature `now` departs from the signature `then`."""
    found = []
    for label in then["facts"] | now["facts"]:
        old, new = then["facts"].get(label), now["facts"].get(label)
        if label not in then["facts"] or label not in now["facts"]:
            found.append(f"{label} is {'new' if label in now['facts'] else 'gone'}")
        elif isinstance(old, dict) and isinstance(new, dict):
            # Only options that both have, since another version of torch has others.
            changed = [key for key in old if key in new and not close(old[key], new[key], 1e-9)]
            owner = label if label.endswith("'s") else f"{label}:"
            found += [f"{owner} {key} was {old[key]} and is now {new[key]}" for key in changed]
        elif not close(old, new, 1e-9):
            found.append(f"{label} differs" if len(f"{old}{new}") > 120 else f"{label} was {old} and is now {new}")
    for label, old in then["samples"].items():
        # Another machine may decode and resize an image a little differently.
        if not found and old and now["samples"][label] and not close(old, now["samples"][label], 1e-3):
            found.append(f"{label} holds other items (if it is split or made at random, seed that)")
    return found


def close(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(close(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)
