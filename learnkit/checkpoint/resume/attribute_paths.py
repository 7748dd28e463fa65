"""Walk closures, globals and attributes, and name what is there by paths that are the same in every process.

Checkpoints store these paths, such as `step.count` or `train.0.data.transforms.0.rng`. `state.hooks.reachable` cannot
serve for that: it has no names, and it follows only the attributes that some code mentions.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from learnkit._utils.torch_private import plain_name
from learnkit.state.hooks import cells_of, globals_of, names_in
from learnkit.state.modules import own_attributes

DEPTH, WIDTH = 10, 100  # How far the walk goes. A longer container holds data.
SCALARS = (type(None), bool, int, float, str)

_CORE_PACKAGES = ("learnkit", "torch", "numpy", "pandas", "transformers")  # Their code names no state of a fit.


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
        if depth > 0 and id(value) in skipped:
            continue
        yield variable
        is_new = type(value) not in SCALARS and id(value) not in entered
        if is_new and (depth == 0 or (depth < DEPTH and enter(variable))):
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
            yield from ((f"default {key}", item, defaults, key) for key, item, _, _ in _entries(defaults))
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


def assign(owner: Any, key: Any, value: Any) -> None:
    """Bind a variable of a function, an item of a container or an attribute of an object."""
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
