"""All that decides the random draws of a fit: the global generators, and those that its parts hold themselves."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from learnkit._utils.torch_private import plain_name, restarting_workers
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.save_load import by_name
from learnkit.engine.events import Run
from learnkit.state.rng import global_state, set_global_state
from learnkit.state.snapshot import MODULE_FIELDS

DEPTH, WIDTH = 10, 100  # A longer container holds data, not transforms.

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_CLOSED = (type, ModuleType, Tensor, np.ndarray, Run, random.SystemRandom)


def chance_of(run: Run) -> State:
    return {"global": global_state(run.device), "own": {name: _state(part) for name, part in _holders(run).items()}}


def put_chance(run: Run, state: State) -> None:
    for name, part in _holders(run).items():
        if name in state["own"]:
            _put(part, state["own"][name])
    set_global_state(state["global"], run.device)


@contextmanager
def fresh_workers(run: Run) -> Iterator[None]:
    """A persistent worker's generators depend on every epoch it has read, and cannot be reached from here."""
    loaders = [getattr(dl.source, "loader", None) for dl in (run.dls.train, run.dls.valid) if dl is not None]
    with restarting_workers([loader for loader in loaders if isinstance(loader, DataLoader)]):
        yield


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module keeps beside its weights, children and hooks."""
    return {key: value for key, value in vars(module).items() if key not in MODULE_FIELDS and key != "_learnkit"}


def _holders(run: Run) -> dict[str, Any]:
    """Generators, and samplers and streams, which may count their epochs; each named by the way to it."""
    roots: dict[str, Any] = {"loss": run.loss_func}
    for role, dl in (("train", run.dls.train), ("valid", run.dls.valid)):
        roots[role] = dl and (dl.source, dl.tfms)
    for name, module in run.model.named_modules():
        if not type(module).__module__.startswith("torch."):
            roots[f"model.{plain_name(name)}"] = own_attributes(module)
    queue = deque((name, root, 0) for name, root in (roots | by_name(run.cbs)).items())
    found, seen = {}, {id(run.model), id(run.optimizer), id(run.dls)}
    while queue:
        name, part, depth = queue.popleft()
        if id(part) in seen or isinstance(part, _CLOSED):
            continue
        seen.add(id(part))
        if isinstance(part, (*_GENERATORS, Sampler, IterableDataset)):
            found[name] = part
        inside = part if isinstance(part, (list, tuple, dict)) else getattr(part, "__dict__", ())
        if depth < DEPTH and isinstance(inside, (list, tuple, dict)) and len(inside) <= WIDTH:
            items = inside.items() if isinstance(inside, dict) else enumerate(inside)
            queue.extend((f"{name}.{key}", item, depth + 1) for key, item in items if type(key) in (str, int))
    return found


def _state(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    if isinstance(part, random.Random):
        return part.getstate()
    if isinstance(part, np.random.Generator):
        return _listed(part.bit_generator.state)
    if isinstance(part, np.random.RandomState):
        return _listed(part.get_state(legacy=False))
    return {key: value for key, value in getattr(part, "__dict__", {}).items() if type(value) is int}


def _put(part: Any, state: Any) -> None:
    if isinstance(part, (torch.Generator, np.random.RandomState)):
        part.set_state(state)
    elif isinstance(part, random.Random):
        part.setstate(state)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif state:
        vars(part).update(state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state
