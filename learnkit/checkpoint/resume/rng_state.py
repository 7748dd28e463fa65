"""The RNG state of a fit: the global generators, and those that its data, model, loss, step and callbacks hold."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from learnkit._utils.origin import is_core, is_users
from learnkit._utils.torch_private import restarting_workers
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.resume.variables import is_data, model_roots
from learnkit.checkpoint.save_load import by_name
from learnkit.engine.events import Run
from learnkit.state import rng
from learnkit.state.modules import is_stock
from learnkit.state.walk import Variable, walk

_HOLDERS = (*rng.GENERATORS, Sampler, IterableDataset)


def rng_state_of(run: Run) -> State:
    return {"global": rng.global_state(run.device), "own": {path: _state(part) for path, part in _holders(run).items()}}


def set_rng_state(run: Run, state: State) -> None:
    holders = _holders(run)
    # A generator's path changes when a variable is renamed. Those are matched by their order and their kind.
    unmatched = [saved for path, saved in state["own"].items() if path not in holders]
    for path, part in holders.items():
        if path in state["own"]:
            _set_state(part, state["own"][path])
        elif isinstance(part, rng.GENERATORS) and (kind := _kind(_state(part))) in map(_kind, unmatched):
            _set_state(part, unmatched.pop(list(map(_kind, unmatched)).index(kind)))
    rng.set_global_state(state["global"], run.device)


@contextmanager
def forked(run: Run) -> Iterator[None]:
    """The fit's RNG state is restored after this block."""
    state = rng_state_of(run)
    try:
        yield
    finally:
        set_rng_state(run, state)


@contextmanager
def seeded(run: Run, seed: int = 0) -> Iterator[None]:
    """All of the fit's generators are seeded for this block, and restored afterwards."""
    generators = [part for part in _holders(run).values() if isinstance(part, rng.GENERATORS)]
    with rng.forked(run.device, generators):
        rng.seed_globals(seed, run.device)
        if run.device.type == "mps":
            torch.mps.manual_seed(seed)
        for generator in generators:
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)
        yield


@contextmanager
def fresh_workers(run: Run) -> Iterator[None]:
    """A persistent worker's generators depend on every epoch it has read, and cannot be reached from here."""
    loaders = [getattr(dl.source, "loader", None) for dl in (run.dls.train, run.dls.valid) if dl is not None]
    with restarting_workers([loader for loader in loaders if isinstance(loader, DataLoader)]):
        yield


def _holders(run: Run) -> dict[str, Any]:
    """Generators, and samplers and streams, which may count their epochs; each by its path."""
    loaders = {"train": run.dls.train, "valid": run.dls.valid}
    roots: dict[str, Any] = {"loss": run.loss_func, "step": run.custom_step}
    roots |= {path: module for path, module in model_roots(run.model).items() if not is_stock(module)}
    # learnkit's own callbacks draw from the global generators.
    roots |= {name: cb for name, cb in by_name(run.cbs).items() if not type(cb).__module__.startswith("learnkit.")}
    roots |= {role: (dl.source, dl.tfms) for role, dl in loaders.items() if dl is not None}
    found: dict[int, tuple[str, Any]] = {}
    for path, value, *_ in walk(roots, _may_hold_generators, skip=[run.optimizer, run.dls, *run.model.modules()]):
        if isinstance(value, _HOLDERS) and not isinstance(value, random.SystemRandom):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def _may_hold_generators(variable: Variable) -> bool:
    value, owner = variable.value, variable.owner
    if isinstance(owner, FunctionType) and (not is_users(owner) or type(value).__module__.startswith("learnkit")):
        return False  # The internals of a library, or a Learner that a function names.
    if isinstance(value, (type, ModuleType)):  # The class of an object may be from the user's installed package.
        return is_users(value) or (owner is None and not is_core(value))
    return not (isinstance(value, (Tensor, np.ndarray, Run, logging.Logger)) or is_data(value))


def _state(part: Any) -> Any:
    if isinstance(part, rng.GENERATORS):
        return rng.generator_state(part)
    return {key: value for key, value in getattr(part, "__dict__", {}).items() if type(value) is int}


def _kind(state: Any) -> Any:
    return (list(state), state.get("bit_generator")) if isinstance(state, dict) else (type(state), len(state))


def _set_state(part: Any, state: Any) -> None:
    if isinstance(part, rng.GENERATORS):
        rng.set_generator_state(part, state)
    elif state:
        vars(part).update(state)
