"""Undo what the user's hooks and step function collect during a pass that is to leave no trace.

The hooks must run all the same: one may change an output, or keep it for a later layer as a U-Net's do.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

REACH = 4  # How many references away from a hook its notes are looked for.
LARGEST = 2**20  # Larger arrays are not copied. A hook fills those by an index, and the index is put back.

_LOCKS = (type(threading.Lock()), type(threading.RLock()))

Undo = Callable[[], object]


@dataclass
class _Attributes:
    """Those of an object that its code names. Other threads may be writing to the rest."""

    table: dict[str, Any]
    values: dict[str, Any]
    unset: set[str]

    def restore(self) -> None:
        self.table.update(self.values)
        for name in self.unset:
            self.table.pop(name, None)


@contextmanager
def restore_hook_state(
    code: Iterable[Any], keep: Callable[[Any], Undo | None], unless: Callable[[], bool] = bool
) -> Iterator[None]:
    """Afterwards, the variables that these callables name, and the objects in those, are as they were.

    keep: given a container or a tensor, returns what puts its contents back.
    """
    with ExitStack() as stack:
        for value in reachable(code):
            if isinstance(value, FunctionType):
                _bind_again_later(value, stack)
            elif isinstance(value, _Attributes):
                stack.callback(value.restore)
            elif isinstance(value, np.ndarray):
                if value.size <= LARGEST and value.flags.writeable:
                    stack.callback(np.copyto, value, value.copy())
            elif not (isinstance(value, Tensor) and value.numel() > LARGEST) and (undo := keep(value)):
                stack.callback(undo)
        try:
            yield
        finally:
            if unless():
                stack.pop_all()


def reachable(code: Iterable[Any]) -> Iterator[Any]:
    """What these callables name, and what is in that. Modules are not looked into."""
    queue, seen, names = [(part, 0) for part in code], set(), {"__call__"}
    for value, steps in queue:
        if id(value) in seen or steps > REACH or isinstance(value, (ModuleType, type)):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, MethodType):  # It may name more of an object that has been looked into already.
            seen.discard(id(value.__self__))
        if isinstance(value, FunctionType):
            names |= names_in(value.__code__)
            queue += [(named, steps + 1) for named in named_values(value)]
        elif not isinstance(value, (nn.Module, np.ndarray)):
            queue += [(part, steps + step) for part, step in _parts(value, steps, names)]


def _parts(value: Any, steps: int, names: set[str]) -> list[tuple[Any, int]]:
    """What `value` refers to, each with the number of steps that this counts as."""
    if isinstance(value, MethodType):
        return [(value.__func__, 0), (value.__self__, 1)]
    if isinstance(value, partial):
        return [(value.func, 0), *((part, 1) for part in (*value.args, *value.keywords.values()))]
    if isinstance(value, (dict, _Attributes)):
        return [(part, 1) for part in list((value if isinstance(value, dict) else value.values).values())]
    if isinstance(value, (list, tuple)):  # Tensors in a list are what was collected so far.
        return [(part, 1) for part in value[:100] if not isinstance(part, (Tensor, np.ndarray)) or len(value) == 1]
    # Only an object that the hook itself names. One with a lock, such as a queue, is shared with other threads.
    table = getattr(value, "__dict__", None)
    if steps > 1 or type(table) is not dict or any(isinstance(part, _LOCKS) for part in list(table.values())):
        return []
    used = list(names)
    for name in used:  # The methods that are called name more.
        if isinstance(method := inspect.getattr_static(type(value), name, None), FunctionType):
            used += names_in(method.__code__).difference(used)
    named = _Attributes(table, {name: table[name] for name in used if name in table}, set(used) - table.keys())
    return [(named, 1), (vars(type(value)).get("__call__"), 0)]


def named_values(function: FunctionType) -> list[Any]:
    """The values of a function's defaults, its closure and the globals that it names."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*values, *(value for _, value in cells_of(function).values()), *globals_of(function).values()]


def _bind_again_later(function: FunctionType, stack: ExitStack) -> None:
    stack.callback(function.__globals__.update, globals_of(function))
    for cell, value in cells_of(function).values():
        stack.callback(setattr, cell, "cell_contents", value)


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
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
