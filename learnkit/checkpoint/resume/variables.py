"""Find state in closures, globals and attributes, under paths that are the same in every process.

Checkpoints store these paths, such as `step.count` or `train.0.data.transforms.0.rng`.
"""

import argparse
import copy
import io
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from learnkit._utils.storable import is_storable, storable
from learnkit._utils.torch_private import plain_name
from learnkit.engine.events import Run
from learnkit.engine.optim.optimizers import parts_of
from learnkit.state.checksum import checksum, crc32
from learnkit.state.hooks import cells_of, globals_of, names_in
from learnkit.state.modules import own_attributes

DEPTH, WIDTH = 10, 100  # How far the search goes. A longer container holds data.
LARGE_TENSOR = 2**20  # From this size on, a tensor is checked for changes on its device.

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)
_CORE_PACKAGES = ("learnkit", "torch", "numpy", "pandas", "transformers")  # Their code names no state of a fit.
_REBOUND = "<rebound>"  # In a saved state, the paths of the variables that were assigned rather than edited in place.


class Variable(NamedTuple):
    path: str
    value: Any
    owner: Any = None  # The function, object or container that has it, under `key`.
    key: Any = None


def walk(roots: Mapping[str, Any], enter: Callable[[Variable], bool], skip: Iterable[Any] = ()) -> Iterator[Variable]:
    """The roots and what they refer to, breadth first. It looks inside each object once, if `enter` agrees."""
    queue = deque((Variable(path, root), 0) for path, root in roots.items())
    skipped, entered = {id(value) for value in skip if value is not None}, {}
    while queue:
        variable, depth = queue.popleft()
        path, value = variable.path, variable.value
        if depth and id(value) in skipped:
            continue
        yield variable
        if (
            type(value) not in _SCALARS
            and id(value) not in entered
            and (not depth or (depth < DEPTH and enter(variable)))
        ):
            entered[id(value)] = value  # The reference keeps its id from being reused.
            queue.extend((Variable(f"{path}.{name}", *rest), depth + 1) for name, *rest in _entries(value))


def _entries(value: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """The name, value, owner and key of each thing that `value` refers to."""
    if isinstance(value, partial):
        yield from (entry for part in (value.args, value.keywords, value.func) for entry in _entries(part))
    elif isinstance(value, MethodType):
        yield "__self__", value.__self__, None, None
        yield from _entries(value.__func__)
    elif isinstance(value, FunctionType):
        named = {name: item for name, (_, item) in cells_of(value).items()} | dict(sorted(globals_of(value).items()))
        for name, item in named.items():
            yield name, item, value, name
            if isinstance(item, (type, ModuleType)) and is_users(item):  # As in `config.BETA`.
                used = sorted(names_in(value.__code__) & vars(item).keys())
                yield from ((f"{name}.{key}", vars(item)[key], item, key) for key in used)
        for defaults in (value.__defaults__ or (), value.__kwdefaults__ or {}):
            yield from ((f"default {name}", *rest) for name, *rest in _entries(defaults))
    elif isinstance(value, (list, tuple, dict)) and len(value) <= WIDTH:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        yield from ((key, item, value, key) for key, item in items if type(key) in (str, int))
    elif isinstance(table := getattr(value, "__dict__", None), dict):
        if isinstance(value, nn.Module):
            table = own_attributes(value) | {"_modules": dict(value.named_children())}
        yield from ((key, item, value, key) for key, item in list(table.items()))
        for kind in _classes_to_search(type(value)):
            for key, item in vars(kind).items():
                if key not in table and (isinstance(item, FunctionType) or not key.startswith("__")):
                    yield key, item, kind, key


def _classes_to_search(kind: type) -> list[type]:
    """The user's classes among its bases, and its own unless it is a core one: the user's package may be installed."""
    return [base for base in kind.__mro__ if is_users(base) or (base is kind and not _is_core(base.__module__))]


def is_users(code: FunctionType | type | ModuleType) -> bool:
    """Whether it is from a script, a notebook or a checkout, rather than from an installed library."""
    return _is_users_module(code.__name__ if isinstance(code, ModuleType) else code.__module__ or "")


@cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (_is_core(name) or "site-packages" in file or "dist-packages" in file)


def _is_core(module: str) -> bool:
    return (package := module.partition(".")[0]) in _CORE_PACKAGES or package in sys.stdlib_module_names


def model_roots(model: nn.Module) -> dict[str, nn.Module]:
    return {f"model.{plain_name(name)}": module for name, module in model.named_modules()}


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class Variables:
    """The variables that have changed since the fit began. Those that have not are settings, which a user may edit.

    Of a custom step, that is any value that a file can hold. Of the loss and the model, it is small values, such
    as a temperature that a callback anneals.
    """

    def __init__(self, run: Run) -> None:
        step = run.custom_step
        self._declares_state = step is None or has_state_dict(step)
        self._step = {"step": step.__self__ if isinstance(step, MethodType) else step}
        self._others = {"loss": run.loss_func} | model_roots(run.model)
        self._saved_elsewhere = [run.loss_func, run.opt, *parts_of(run.opt), *run.cbs, *run.model.modules()]
        self._start: dict[str, tuple[Any, Any]] = {}  # Each one's object and fingerprint.
        self._restored: set[str] = set()  # These stay in later checkpoints.
        for path, value, *_ in self._tracked():
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                raise _cannot_save("iterator", path)
            self._start[path] = value, _fingerprint(_state(value))

    def state_dict(self) -> dict[str, Any]:
        state, rebound = {}, []
        for path, value, *_ in self._tracked():
            first, fingerprint = self._start.get(path, (None, None))
            if fingerprint == _fingerprint(content := _state(value)) and path not in self._restored:
                continue
            if is_storable(content):
                state[path] = storable(content, path)
                rebound += [] if value is first or _has_own_state(value) else [path]
            elif path in self._start or isinstance(value, (Iterator, *_CONTAINERS)):
                raise _cannot_save(type(value).__name__, path)
        return state | {_REBOUND: rebound}

    def copy_of(self, paths: Iterable[str]) -> dict[str, Any]:
        """The current values at these paths, as a state to load later."""
        found = self._by_path()
        values = {path: _state(found[path].value) for path in paths if path in found}
        return {path: copy.deepcopy(storable(value, path)) for path, value in values.items() if is_storable(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        found = self._by_path()
        self._restored.update(state)
        for path, saved in state.items():
            parent, _, key = path.rpartition(".")
            if path not in found:
                if parent in found:  # It is first assigned during the fit.
                    _assign(found[parent].value, key, saved)
            elif path in state.get(_REBOUND, ()) or not _load_in_place(found[path].value, saved):
                _assign(found[path].owner, found[path].key, saved)

    def _tracked(self) -> Iterator[Variable]:
        def enter(variable: Variable) -> bool:
            return _is_users_object(variable) and not is_storable(variable.value)

        if not self._declares_state:
            yield from (each for each in walk(self._step, enter, self._saved_elsewhere) if each.owner is not None)
        others = walk(
            self._others, lambda each: _is_users_object(each) and not _is_small(each.value), self._saved_elsewhere
        )
        yield from (each for each in others if each.owner is not None and _is_small(each.value))

    def _by_path(self) -> dict[str, Variable]:
        walks = (walk(roots, _is_users_object, self._saved_elsewhere) for roots in (self._step, self._others))
        return {variable.path: variable for variables in walks for variable in variables}


def _cannot_save(kind: str, path: str) -> TypeError:
    return TypeError(
        f"A checkpoint cannot save the {kind} `{path.removeprefix('step.')}` of the custom step, so a resumed fit "
        "would lose its state. Make the step an object with state_dict() and load_state_dict(state) methods."
    )


def _is_users_object(variable: Variable) -> bool:
    value = variable.value
    if isinstance(value, (type, ModuleType, Dataset)) or _has_own_state(value):
        return False
    if isinstance(value, (*_CONTAINERS, partial, MethodType, SimpleNamespace, argparse.Namespace)):
        return True
    return is_users(value if isinstance(value, FunctionType) else type(value))


def _is_small(value: Any) -> bool:
    if type(value) in (Tensor, np.ndarray):
        return math.prod(value.shape) <= WIDTH and is_storable(value)
    items = value if type(value) in (list, tuple, set) else [value]
    return len(items) <= WIDTH and all(type(item) in _SCALARS or isinstance(item, np.number) for item in items)


def _has_own_state(value: Any) -> bool:
    """Such as a scheduler or a teacher model. Asking a torchdata loader for its state would start it."""
    return has_state_dict(type(value)) and not isinstance(value, DataLoader)


def _state(value: Any) -> Any:
    return value.state_dict() if _has_own_state(value) else value


def _fingerprint(value: Any) -> Any:
    """A small value that changes when `value` does. For what no file can hold, that is only its type and length."""
    if not is_storable(value):
        return type(value), len(value) if isinstance(value, _CONTAINERS) else None
    if isinstance(value, Tensor):
        dense = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
        return value.shape, checksum(dense) if dense.numel() > LARGE_TENSOR else crc32(dense)
    if isinstance(value, np.ndarray):
        return value.shape, crc32(value.tobytes())
    if isinstance(value, _CONTAINERS):
        return type(value), hash(tuple(map(_fingerprint, value.items() if isinstance(value, dict) else value)))
    return repr(value)


def _load_in_place(value: Any, saved: Any) -> bool:
    """Other code may refer to the same object. Returns whether that was possible."""
    if _has_own_state(value):
        value.load_state_dict(saved)
    elif type(value) is not type(saved):
        return False
    elif isinstance(value, (Tensor, np.ndarray)) and value.shape == saved.shape:
        (value.data if isinstance(value, Tensor) else value)[...] = saved
    elif isinstance(value, (list, deque, dict, set)):
        value.clear()
        (value.update if isinstance(value, (dict, set)) else value.extend)(saved)
    else:
        return False
    return True


def _assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        if key in cells:
            cells[key].cell_contents = value
        elif key in names_in(owner.__code__):
            owner.__globals__[key] = value
    elif isinstance(owner, (dict, list)):
        owner[key] = value
    elif hasattr(owner, "__dict__"):
        setattr(owner, key, value)
