"""Save and restore the variables that a fit changes in its custom step, its loss and its model's code."""

import argparse
import copy
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from learnkit._utils.origin import is_users
from learnkit._utils.storable import is_storable, storable
from learnkit._utils.torch_private import plain_name
from learnkit._utils.tree import is_dense
from learnkit.engine.events import Run
from learnkit.engine.optim.optimizers import parts_of
from learnkit.state.checksum import checksum, crc32
from learnkit.state.modules import has_state_dict
from learnkit.state.walk import SCALARS, Variable, assign, walk

SMALL = 100  # A container with more items holds data, and is not searched.
LARGE_TENSOR = 2**20  # From this size on, a tensor is checked for changes on its device.

_CONTAINERS = (list, tuple, dict, set, deque)
_REBOUND = "<rebound>"  # In a saved state, the paths of the variables that were assigned rather than edited in place.


def model_roots(model: nn.Module) -> dict[str, nn.Module]:
    return {f"model.{plain_name(name)}": module for name, module in model.named_modules()}


def is_data(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and len(value) > SMALL


class ChangedVariables:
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
                    assign(found[parent].value, key, saved)
            elif path in state.get(_REBOUND, ()) or not _load_in_place(found[path].value, saved):
                assign(found[path].owner, found[path].key, saved)

    def _tracked(self) -> Iterator[Variable]:
        """Values that are saved whole are not entered."""
        if not self._declares_state:
            yield from (each for each in self._walk(self._step, is_storable) if _is_variable(each))
        yield from (
            each for each in self._walk(self._others, _is_small) if _is_variable(each) and _is_small(each.value)
        )

    def _by_path(self) -> dict[str, Variable]:
        return {each.path: each for roots in (self._step, self._others) for each in self._walk(roots, lambda _: False)}

    def _walk(self, roots: Mapping[str, Any], is_leaf: Callable[[Any], bool]) -> Iterator[Variable]:
        def enter(variable: Variable) -> bool:
            return variable.path in roots or (_is_users_object(variable.value) and not is_leaf(variable.value))

        return walk(roots, enter, skip=self._saved_elsewhere)


def _is_variable(variable: Variable) -> bool:
    return variable.owner is not None and not (isinstance(variable.owner, type) and variable.key.startswith("__"))


def _cannot_save(kind: str, path: str) -> TypeError:
    return TypeError(
        f"A checkpoint cannot save the {kind} `{path.removeprefix('step.')}` of the custom step, so a resumed fit "
        "would lose its state. Make the step an object with state_dict() and load_state_dict(state) methods."
    )


def _is_users_object(value: Any) -> bool:
    if isinstance(value, Dataset) or is_data(value) or _has_own_state(value):
        return False
    if isinstance(value, (*_CONTAINERS, partial, MethodType, BuiltinMethodType, SimpleNamespace, argparse.Namespace)):
        return True
    return is_users(value if isinstance(value, (FunctionType, type, ModuleType)) else type(value))


def _is_small(value: Any) -> bool:
    if type(value) in (Tensor, np.ndarray):
        return (value.numel() if isinstance(value, Tensor) else value.size) <= SMALL and is_storable(value)
    items = value if type(value) in (list, tuple, set) else [value]
    return len(items) <= SMALL and all(type(item) in SCALARS or isinstance(item, np.number) for item in items)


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
        if not is_dense(value) or value.is_meta or value.is_quantized:
            return id(value)
        return value.shape, checksum(value) if value.numel() > LARGE_TENSOR else crc32(value)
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
