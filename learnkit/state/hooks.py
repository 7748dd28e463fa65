"""Find the state that the user's hooks and step function can write to, so that a dry run can restore it.

The hooks cannot simply be skipped: one may change an output, or keep it for a later layer as a U-Net's do.

The rule is to follow what the code names: its closure, defaults and globals, the contents of containers, and on any
object, class or Python module, each attribute whose name occurs in the code. `a.b.c.items` is therefore found however
long the path is, while the rest of `a`, which another thread may be using, is left alone.
"""

import threading
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from learnkit._utils.origin import is_users, module_of
from learnkit.state.walk import SCALARS, Variable, assign, attributes, instance_dict, names_in, walk

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_WITHOUT_ATTRIBUTES = (FunctionType, MethodType, BuiltinMethodType, partial, list, tuple, deque, dict)


def reachable(code: Iterable[Any]) -> list[Any]:
    """All that these callables name, and what is in that. An `nn.Module` is found, but not looked into."""
    return Variables(code).found


class Variables:
    """The variables and attributes that some callables name. `restore` binds each to the object that it has now."""

    def __init__(self, code: Iterable[Any]) -> None:
        roots = {str(i): part for i, part in enumerate(code)}
        self._own_modules = {getattr(getattr(part, "func", part), "__module__", "") for part in roots.values()}
        self._names, n_names = {"__call__"}, 0
        while n_names < len(self._names):  # New names may lead further into objects that were already visited.
            n_names = len(self._names)
            self._entered: list[Any] = []
            found = [each.value for each in walk(roots, self._enter, names=self._names) if self._counts(each)]
        unique = {id(value): value for value in found}.values()
        self.found = [value for value in unique if not isinstance(value, FunctionType) or self._is_users(value)]
        owners = [value for value in self.found if isinstance(value, FunctionType)]
        owners += [owner for owner in self._entered if not isinstance(owner, _WITHOUT_ATTRIBUTES)]
        self._attributes = [(owner, attributes(owner, self._names)) for owner in owners]

    def restore(self) -> None:
        for owner, before in self._attributes:
            now = attributes(owner, self._names)
            for name in now.keys() - before.keys():
                # Python sets a submodule on its package only once, and a new global may be a lazy import.
                if not isinstance(now[name], ModuleType) and not isinstance(owner, FunctionType):
                    delattr(owner, name)
            for name, value in before.items():
                if name not in now or now[name] is not value:
                    assign(owner, name, value)

    def _counts(self, variable: Variable) -> bool:
        _, value, owner, key = variable
        if type(value) in SCALARS:
            return False
        if isinstance(owner, FunctionType):  # A library's function may wrap the user's, but its globals are its own.
            return key in owner.__code__.co_freevars or self._is_users(owner)
        # Tensors in a list are what was collected so far, and do not change.
        return not (
            isinstance(owner, (list, tuple, deque)) and len(owner) > 1 and isinstance(value, (Tensor, np.ndarray))
        )

    def _enter(self, variable: Variable) -> bool:
        value = variable.value
        if not self._counts(variable) or isinstance(value, (Tensor, np.ndarray, nn.Module)):
            return False
        if isinstance(value, ModuleType) and not is_users(value):
            return False
        if any(isinstance(part, _LOCKS) for part in list(instance_dict(value).values())):
            return False  # It is shared with other threads, as a queue is.
        # The names in learnkit's own code would lead to loaders and their threads.
        if isinstance(value, FunctionType) and (self._is_users(value) or module_of(value).split(".")[0] != "learnkit"):
            self._names |= names_in(value.__code__)
        self._entered.append(value)
        return True

    def _is_users(self, function: FunctionType) -> bool:
        return function.__module__ in self._own_modules or is_users(function)


def named_values(function: FunctionType) -> list[Any]:
    """The values of a function's defaults, its closure and the globals that it names."""
    return [each.value for each in walk({"": function}, lambda each: each.value is function)][1:]
