"""Undo what the user's hooks collect during a pass that is to leave no trace.

The hooks must run all the same: one may change an output, or keep it for a later layer as a U-Net's do.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from learnkit._utils.torch_private import module_hooks

REACH = 4  # How many references away from a hook its notes are looked for.
LARGEST = 2**20  # Larger arrays are not copied. A hook fills those by an index, and the index is put back.

_LOCKS = (type(threading.Lock()), type(threading.RLock()))

Undo = Callable[[], object]


@contextmanager
def hooks_undone(modules: Iterable[nn.Module], keep: Callable[[Any], Undo | None]) -> Iterator[None]:
    """Afterwards, the variables that the modules' hooks name, and the objects in those, are as they were.

    keep: given a container or a tensor, returns what puts its contents back.
    """
    queue, seen = [(hook, 0) for hook in module_hooks(modules)], set()
    with ExitStack() as stack:
        for value, steps in queue:
            if id(value) in seen or steps > REACH or isinstance(value, (nn.Module, ModuleType, type)):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType):
                queue += [(named, steps + 1) for named in _variables(value, stack)]
            elif isinstance(value, np.ndarray):
                if value.size <= LARGEST and value.flags.writeable:
                    stack.callback(np.copyto, value, value.copy())
            elif not (isinstance(value, Tensor) and value.numel() > LARGEST):
                if undo := keep(value):
                    stack.callback(undo)
                queue += [(part, steps + step) for part, step in _parts(value, steps)]
        yield


def _parts(value: Any, steps: int) -> list[tuple[Any, int]]:
    """What `value` refers to, each with the number of steps that this counts as."""
    if isinstance(value, MethodType):
        return [(value.__func__, 0), (value.__self__, 1)]
    if isinstance(value, partial):
        return [(value.func, 0), *((part, 1) for part in (*value.args, *value.keywords.values()))]
    if isinstance(value, dict):
        return [(part, 1) for part in list(value.values())]
    if isinstance(value, (list, tuple)):  # Tensors in a list are what was collected so far.
        return [(part, 1) for part in value[:100] if not isinstance(part, (Tensor, np.ndarray)) or len(value) == 1]
    # Only an object that the hook itself names. One with a lock, such as a queue, is shared with other threads.
    attributes = getattr(value, "__dict__", None)
    if steps > 1 or type(attributes) is not dict or any(isinstance(part, _LOCKS) for part in attributes.values()):
        return []
    return [(attributes, 1), (vars(type(value)).get("__call__"), 0)]


def _variables(function: FunctionType, stack: ExitStack) -> list[Any]:
    """The values of a function's defaults, closure and globals. `stack` will bind the variables to them again."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not bound yet.
            values.append(cell.cell_contents)
            stack.callback(setattr, cell, "cell_contents", values[-1])
    for name in _names(function.__code__) & function.__globals__.keys():
        values.append(function.__globals__[name])
        stack.callback(function.__globals__.__setitem__, name, values[-1])
    return values


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
