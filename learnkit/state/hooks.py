"""Find the state that the user's hooks and step function can write to, so that a dry run can restore it.

The hooks cannot simply be skipped: one may change an output, or keep it for a later layer as a U-Net's do.

The rule is to follow what the code names: its closure, defaults and globals, the contents of containers, and on any
object, class or Python module, each attribute whose name occurs in the code. `a.b.c.items` is therefore found however
long the path is, while the rest of `a`, which another thread may be using, is left alone.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

LONGEST_PATH = 16  # In attributes. It only stops a walk along a linked list.
MOST_ITEMS = 1000  # Of a list. A longer one is data, not a table of collectors.

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_PLAIN = (int, float, str, bytes, type(None))


def reachable(code: Iterable[Any]) -> list[Any]:
    """All that these callables name, and what is in that. An `nn.Module` is found, but not looked into."""
    return Variables(code).found


class Variables:
    """The variables and attributes that some callables name. `restore` binds each to the object that it has now."""

    def __init__(self, code: Iterable[Any]) -> None:
        queue, seen = list(code), set()
        self.found: list[Any] = []
        self._names, self._owners = {"__call__"}, list[Any]()
        self._own_modules = {getattr(getattr(part, "func", part), "__module__", "") for part in queue}
        for _ in range(LONGEST_PATH):  # Each function adds names, which may lead further into objects already found.
            for value in queue:
                if id(value) not in seen and not isinstance(value, _PLAIN):
                    seen.add(id(value))
                    queue += self._visit(value)
            self._attributes = [(owner, _attributes(owner, self._names)) for owner in self._owners]
            queue = [part for _, named in self._attributes for part in named.values() if id(part) not in seen]
            if all(isinstance(part, _PLAIN) for part in queue):
                break
        self._functions = [(f, cells_of(f), globals_of(f)) for f in self.found if isinstance(f, FunctionType)]

    def restore(self) -> None:
        for function, cells, named in self._functions:
            function.__globals__.update(named)
            for cell, value in cells.values():
                cell.cell_contents = value
        for owner, before in self._attributes:
            now = _attributes(owner, self._names)
            for name in now.keys() - before.keys():
                if not isinstance(now[name], ModuleType):  # Python sets a submodule on its package only once.
                    delattr(owner, name)
            for name, value in before.items():
                if name not in now or now[name] is not value:
                    setattr(owner, name, value)

    def _visit(self, value: Any) -> list[Any]:
        """Record `value`, and return what it refers to other than by its attributes."""
        if isinstance(value, FunctionType):
            is_users = value.__module__ in self._own_modules or not _is_library(value.__globals__)
            if is_users or _package(value.__globals__) != "learnkit":  # Ours would lead to loaders and their threads.
                self._names |= names_in(value.__code__)
            if not is_users:  # It may wrap the user's function, but its globals are the library's business.
                return [part for _, part in cells_of(value).values()]
        self.found.append(value)
        if (parts := _contents(value)) is not None:
            return parts
        table = getattr(value, "__dict__", {})
        is_shared = any(isinstance(part, _LOCKS) for part in list(table.values()))  # With other threads, as a queue is.
        if is_shared or (isinstance(value, ModuleType) and _is_library(table)):
            return []
        self._owners.append(value)
        return list(value.__bases__) if isinstance(value, type) else [type(value)]


def _contents(value: Any) -> list[Any] | None:
    """What a callable or a container holds. None for any other object, whose attributes are followed by name."""
    if isinstance(value, FunctionType):
        return named_values(value)
    if isinstance(value, (MethodType, BuiltinMethodType, classmethod, staticmethod, property)):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget", "fset")]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (list, tuple, deque)):  # Tensors in a list are what was collected so far, and do not change.
        items = list(islice(value, MOST_ITEMS))
        return [part for part in items if not isinstance(part, (Tensor, np.ndarray)) or len(items) == 1]
    return [] if isinstance(value, (Tensor, np.ndarray, nn.Module)) else None


def _attributes(owner: Any, names: set[str]) -> dict[str, Any]:
    named = {name: value for name, value in list(getattr(owner, "__dict__", {}).items()) if name in names}
    slots = [name for name in getattr(type(owner), "__slots__", ()) if name in names and hasattr(owner, name)]
    return named | {name: getattr(owner, name) for name in slots}


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_library(namespace: dict[str, Any]) -> bool:
    """Whether a Python module with these globals is installed code rather than the user's."""
    package = _package(namespace)
    is_installed = package != "__main__" and "-packages" in str(namespace.get("__file__"))
    return is_installed or package == "learnkit" or package in sys.stdlib_module_names


def named_values(function: FunctionType) -> list[Any]:
    """The values of a function's defaults, its closure and the globals that it names."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*values, *(value for _, value in cells_of(function).values()), *globals_of(function).values()]


def cells_of(function: FunctionType) -> dict[str, tuple[CellType, Any]]:
    """The variables of its closure that are bound, each with its value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            found[name] = cell, cell.cell_contents
    return found


def globals_of(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that this code, or a function defined in it, refers to."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
