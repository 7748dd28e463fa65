"""The RNG state of a fit: the global generators, and those that its data, model and callbacks hold."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from learnkit._utils.torch_private import plain_name, restarting_workers
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.save_load import by_name
from learnkit.engine.events import Run
from learnkit.state import rng
from learnkit.state.hooks import named_values
from learnkit.state.modules import is_stock, own_attributes

DEPTH, WIDTH = 10, 100  # How far the search for generators goes. A longer container holds data, not transforms.

_CLOSED = (type, ModuleType, Tensor, np.ndarray, Run, random.SystemRandom)


def rng_state_of(run: Run) -> State:
    return {"global": rng.global_state(run.device), "own": {name: _state(part) for name, part in _holders(run).items()}}


def set_rng_state(run: Run, state: State) -> None:
    for name, part in _holders(run).items():
        if name in state["own"]:
            _set_state(part, state["own"][name])
    rng.set_global_state(state["global"], run.device)


def generators_of(run: Run) -> list[Any]:
    """Those that the fit's data, model and callbacks hold."""
    return [part for part in _holders(run).values() if isinstance(part, rng.GENERATORS)]


def seed_all(generators: list[Any], device: torch.device) -> None:
    """Bring these generators and the global ones to a fixed state."""
    rng.seed_globals(0, device)
    if device.type == "mps":
        torch.mps.manual_seed(0)
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(0)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(0).state
        else:
            generator.seed(0)


@contextmanager
def fresh_workers(run: Run) -> Iterator[None]:
    """A persistent worker's generators depend on every epoch it has read, and cannot be reached from here."""
    loaders = [getattr(dl.source, "loader", None) for dl in (run.dls.train, run.dls.valid) if dl is not None]
    with restarting_workers([loader for loader in loaders if isinstance(loader, DataLoader)]):
        yield


def _holders(run: Run) -> dict[str, Any]:
    """Generators, and samplers and streams, which may count their epochs; each named by its attribute path."""
    roots: dict[str, Any] = {"loss": run.loss_func, "step": run.custom_step}
    for role, dl in (("train", run.dls.train), ("valid", run.dls.valid)):
        roots[role] = dl and (dl.source, dl.tfms)
    for name, module in run.model.named_modules():
        if not is_stock(module):
            roots[f"model.{plain_name(name)}"] = own_attributes(module) | _named_generators(module)
    queue = deque((name, root, 0) for name, root in (roots | by_name(run.cbs)).items())
    found, seen = {}, {id(run.model), id(run.optimizer), id(run.dls)}
    while queue:
        name, part, depth = queue.popleft()
        if id(part) in seen or isinstance(part, _CLOSED):
            continue
        seen.add(id(part))
        if isinstance(part, (*rng.GENERATORS, Sampler, IterableDataset)):
            found[name] = part
        if isinstance(part, partial):
            queue.append((f"{name}.func", (part.func, part.args, part.keywords), depth + 1))
        queue.extend((f"{name}.{key}", generator, depth) for key, generator in _named_generators(part).items())
        inside = part if isinstance(part, (list, tuple, dict)) else getattr(part, "__dict__", ())
        if depth < DEPTH and isinstance(inside, (list, tuple, dict)) and len(inside) <= WIDTH:
            items = inside.items() if isinstance(inside, dict) else enumerate(inside)
            queue.extend((f"{name}.{key}", item, depth + 1) for key, item in items if type(key) in (str, int))
    return found


def _named_generators(part: Any) -> dict[str, Any]:
    """Those in the globals and closures of a function, or of an object's methods."""
    part = getattr(part, "__func__", part) if isinstance(part, MethodType) else part
    members = [part] if isinstance(part, FunctionType) else list(vars(type(part)).values())
    functions = [member for member in members if isinstance(member, FunctionType)]
    named = [value for function in functions for value in named_values(function)]
    named += [value for helper in named if isinstance(helper, FunctionType) for value in named_values(helper)]
    generators = [value for value in named if isinstance(value, rng.GENERATORS)]
    return {f"<generator {i}>": generator for i, generator in enumerate(generators)}


def _state(part: Any) -> Any:
    if isinstance(part, rng.GENERATORS):
        return rng.generator_state(part)
    return {key: value for key, value in getattr(part, "__dict__", {}).items() if type(value) is int}


def _set_state(part: Any, state: Any) -> None:
    if isinstance(part, rng.GENERATORS):
        rng.set_generator_state(part, state)
    elif state:
        vars(part).update(state)
