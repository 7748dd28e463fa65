"""A fit's signature: the settings and the data by which a checkpoint tells its own run from another.

"facts" and "digests" must match for the fit to resume, and so must "batches" in the same "environment". "settings"
are attributes that the user may edit. "varies" lists the entries that the fit itself changed. Checkpoints store the
English labels below as keys, so rewording one takes a migration.
"""

import copy
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.torch_private import plain_name, uncompiled
from learnkit._utils.tree import tensors
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.optimizer_state import hypers_of
from learnkit.checkpoint.resume.results import Results, environment
from learnkit.checkpoint.resume.rng_state import forked
from learnkit.checkpoint.save_load import by_name
from learnkit.checkpoint.schema import data_schema
from learnkit.data import Loader
from learnkit.data.digest import digest, digests_of
from learnkit.engine.events import Callback, Run, hooks
from learnkit.engine.optim.optimizers import parts_of
from learnkit.precision import precision_of
from learnkit.state.modules import is_stock, own_attributes
from learnkit.state.walk import SCALARS

EPOCHS, STEPS, AUGMENTATION, LOSS = (
    "the number of epochs",
    "the number of steps",
    "the augmentation",
    "the loss function",
)

_TRAINING_EVENTS = ("before_batch", "after_pred", "after_loss", "prepare_grads", "before_step", "after_step")
_HYPERS = {
    "lr": "the learning rate",
    "weight_decay": "the weight decay",
    "mom": "the momentum",
    "wd": "the weight decay",
}


def signature_of(run: Run, results: Results) -> State:
    train, valid, groups = run.dls.train, run.dls.valid, hypers_of(run.opt)
    with forked(run):
        schedules = [item for cb in run.cbs if cb.in_run_signature for item in cb.sample_schedules(run).items()]
    hypers = {key: _one_if_equal([_plain(group.get(key)) for group in groups]) for key in _options_of(run.opt)}
    by_steps = {STEPS: int(run.n_steps or 0), "valid_every": int(run.valid_every)}
    facts = {
        **({EPOCHS: int(run.n_epochs)} if run.n_steps is None else by_steps),
        "the number of processes": run.world.size,
        "the number of training items": train.n_items,
        "the batch size": train.bs,
        "the number of batches in an epoch": run.n_train,
        "the number of validation items": valid and valid.n_items,
        AUGMENTATION: _augmentation(train),
        "the precision": precision_of(run.model),
        "the optimizer": " and ".join(type(part).__name__ for part in parts_of(run.opt)),
        **{_HYPERS[key]: hypers.pop(key, None) for key in ("lr", "weight_decay")},
        "the optimizer's": hypers,
        **{f"the schedule of {_HYPERS.get(name, name)}": _plain(values) for name, values in schedules},
    }
    if run.custom_step is not None:
        facts["a step function"] = True
    if run.keep_eval:
        facts["keep_eval"] = [name for name, module in run.model.named_modules() if module in run.keep_eval]
    parts = mutable_signature_of(run, results)
    fixed = {"meaning": data_schema(run.dls), "environment": environment(run.device), "varies": []}
    return parts | fixed | {"facts": facts | parts["facts"]}


def mutable_signature_of(run: Run, results: Results) -> State:
    """The part of a signature that the fit itself may change."""
    loss, modules = run.loss_func, {plain_name(name): uncompiled(m) for name, m in run.model.named_modules()}
    facts: State = {LOSS: _layer(loss) if isinstance(loss, nn.Module) else getattr(loss, "__name__", None)}
    facts |= {f"the model's layer {name!r}" if name else "the model's": _layer(m) for name, m in modules.items()}
    facts |= {f"the shape of {plain_name(name)}": tuple(p.shape) for name, p in run.model.named_parameters()}
    facts["the number of frozen weights"] = sum(p.numel() for p in run.model.parameters() if not p.requires_grad)
    training = {id(cb) for event in _TRAINING_EVENTS for cb, _ in hooks(run.cbs, event) if cb.in_run_signature}
    facts |= {f"the callback {name}": _arguments_of(cb) for name, cb in by_name(run.cbs).items() if id(cb) in training}
    settings = {name: _settings(own_attributes(module)) for name, module in modules_of(run).items()}
    settings.setdefault("loss.", _defaults_of(loss))
    settings |= {name: _settings(vars(cb)) for name, cb in by_name(run.cbs).items()}
    digests = _data_digests(run) | loss_digests(run)
    return {"facts": facts, "settings": settings, "digests": digests, "batches": results.batch_summaries}


def _data_digests(run: Run) -> State:
    loaders = {"training": run.dls.train, "validation": run.dls.valid}
    with forked(run):
        found = {role: digests_of(dl) for role, dl in loaders.items() if dl is not None}
    return {f"the {role} data: {part}": value for role, parts in found.items() for part, value in parts.items()}


def loss_digests(run: Run) -> State:
    """Of the loss's constant tensors, such as class weights. Loading a checkpoint would overwrite an edit to those."""
    held: dict[str, Any] = {}
    for name, module in modules_of(run).items():
        if name.startswith("loss."):
            own = dict(module.named_buffers(recurse=False)) | own_attributes(module)
            if name == "loss.":
                own |= {key: p for key, p in module.named_parameters(recurse=False) if not p.requires_grad}
                if getattr(module, "weight", ...) is None:  # So that adding class weights is a difference.
                    own["weight"] = torch.zeros(0)
            held |= {f"{name.removeprefix('loss.')}.{key}".lstrip("."): value for key, value in own.items()}
    of_model = {*run.model.parameters(), *run.model.buffers()} if held else set()
    return {
        f"{LOSS}: {name}" + (f"[{i}]" if i else ""): digest(t.reshape(-1))
        for name, value in held.items()
        for i, t in enumerate(tensors(value))
        if t.layout == torch.strided and t not in of_model
    }


def modules_of(run: Run) -> dict[str, nn.Module]:
    """The model's and the loss's, by the names under which their attributes are stored."""
    found = {f"model.{plain_name(name)}": uncompiled(module) for name, module in run.model.named_modules()}
    of_loss, known = run.loss_func.named_modules() if isinstance(run.loss_func, nn.Module) else (), set(found.values())
    return found | {f"loss.{plain_name(name)}": uncompiled(m) for name, m in of_loss if uncompiled(m) not in known}


def _options_of(opt: Optimizer) -> list[str]:
    """A schedule-free optimizer has its state among its defaults."""
    parts = parts_of(opt)
    state = {key for part in parts if hasattr(part, "eval") for key in part.defaults}
    state -= {key for part in parts for key in inspect.signature(type(part)).parameters}
    return list(dict.fromkeys(key for part in parts for key in part.defaults if key not in state))


def _augmentation(dl: Loader) -> list[str]:
    """The transforms of torchvision and learnkit with their settings, and others by name."""
    reader = getattr(getattr(dl.source, "workers", None), "reader", None)
    steps = [getattr(reader, "augment", None), getattr(dl.dataset, "transform", None), *dl.tfms]
    steps += [getattr(getattr(reader, "augmented", None), "transform", None)]
    return [_describe(step) for step in steps if step is not None]


def _describe(step: Any) -> str:
    if isinstance(step, partial):
        return _describe(step.func)
    known = type(step).__module__.startswith(("torchvision.", "learnkit."))
    return re.sub(r" at 0x\w+", "", repr(step)) if known else str(getattr(step, "__name__", type(step).__name__))


def _layer(module: nn.Module) -> State:
    """Its class, and the options of one of torch's own. `inplace` changes no result."""
    options = _settings(own_attributes(module)) if is_stock(module) else {}
    return {"class": type(module).__name__} | {k: v for k, v in options.items() if k[0] != "_" and k != "inplace"}


def _arguments_of(cb: Callback) -> State:
    return {key: value for key, value in _settings(vars(cb)).items() if key in inspect.signature(type(cb)).parameters}


def _defaults_of(f: Any) -> State:
    """A function's defaults, a partial's keywords or an object's attributes."""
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


def _plain(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (list, tuple, slice)):
        return [_plain(item) for item in ((value.start, value.stop) if isinstance(value, slice) else value)]
    return value if type(value) in SCALARS else type(value).__name__


def _one_if_equal(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else values
