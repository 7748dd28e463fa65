"""The one walk over closures, globals, containers and attributes. Dry runs, schedulers and checkpoints all use it.

It names what it finds by paths that are the same in every process, such as `step.count` or
`train.0.data.transforms.0.rng`. Checkpoints store those paths.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from learnkit.state.modules import own_attributes

LONGEST_PATH = 24  # It only stops a walk along a linked list.
MOST_ITEMS = 1000  # Of one container. A longer one holds data.
SCALARS = (type(None), bool, int, float, str)


class Variable(NamedTuple):
    path: str
    value: Any
    owner: Any = None  # The function, container or object that has it, under `key`.
    key: Any = None


def walk(
    roots: Mapping[str, Any],
    enter: Callable[[Variable], bool],
    skip: Iterable[Any] = (),
    names: Collection[str] | None = None,
) -> Iterator[Variable]:
    """The roots and what they refer to, breadth first.

    enter: whether to look inside a value. Each object is entered only once.
    skip: objects to leave out, unless they are roots.
    names: the attributes to follow. None follows all.
    """
    queue = deque((Variable(path, root), 0) for path, root in roots.items())
    skipped, entered = {id(value) for value in skip if value is not None}, {}
    while queue:
        variable, depth = queue.popleft()
        value = variable.value
        if depth > 0 and id(value) in skipped:
            continue
        yield variable
        if type(value) not in SCALARS and id(value) not in entered and depth < LONGEST_PATH and enter(variable):
            entered[id(value)] = value  # The reference keeps its id from being reused.
            queue.extend((inner, depth + 1) for inner in _inside(variable, names))


def _inside(variable: Variable, names: Collection[str] | None) -> Iterator[Variable]:
    """A wrapped function shares its wrapper's path, so that wrapping it does not rename its variables."""
    path, value, owner, _ = variable
    held: Mapping[Any, Any]
    if isinstance(value, FunctionType):
        defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        held = attributes(value, None) | {f"default {key}": item for key, item in defaults.items()}
    elif isinstance(value, partial):
        yield Variable(path, value.func)
        held = dict(enumerate(value.args)) | value.keywords
    elif isinstance(value, (MethodType, BuiltinMethodType, classmethod, staticmethod, property)):
        yield from (Variable(path, getattr(value, name, None)) for name in ("__func__", "fget", "fset"))
        held = {"__self__": getattr(value, "__self__", None)}
    elif isinstance(value, (list, tuple, deque, dict)):
        held = dict(islice(value.items() if isinstance(value, dict) else enumerate(value), MOST_ITEMS))
    elif isinstance(value, ModuleType) and names is None:  # Only what the function that names it may use.
        held = attributes(value, names_in(owner.__code__) if isinstance(owner, FunctionType) else ())
    else:
        held = attributes(value, names)
        classes = value.__bases__ if isinstance(value, type) else [type(value)]
        yield from (Variable(f"{path}.class", kind) for kind in classes)
    for i, (key, item) in enumerate(held.items()):
        yield Variable(f"{path}.{key if type(key) in (str, int) else i}", item, value, key)


def attributes(owner: Any, names: Collection[str] | None) -> dict[str, Any]:
    """Those that an object, a class or a Python module has itself. With `names`, only those.

    Of a function: the bound variables of its closure, and the globals that it names, in the same order in any process.
    """
    if isinstance(owner, FunctionType):
        found, cells = {}, _cells(owner)
        for name, cell in cells.items():
            with suppress(ValueError):
                found[name] = cell.cell_contents
        named = (names_in(owner.__code__) & owner.__globals__.keys()) - cells.keys()
        return found | {name: owner.__globals__[name] for name in sorted(named)}
    if isinstance(owner, nn.Module):
        found = own_attributes(owner) | {"_modules": dict(owner.named_children())}
    else:
        slots = getattr(type(owner), "__slots__", ())
        found = {name: getattr(owner, name) for name in slots if name[:2] != "__" and hasattr(owner, name)}
        found |= instance_dict(owner)
    return found if names is None else {name: value for name, value in found.items() if name in names}


def instance_dict(value: Any) -> Mapping[str, Any]:
    """Empty if it has none. Its `__getattr__` may then raise anything, as pydantic's does inside a wandb run."""
    with suppress(Exception):
        return dict(vars(value))
    return {}


def assign(owner: Any, key: Any, value: Any) -> None:
    """Bind a variable of a function, an item of a container or an attribute, where that is possible."""
    if isinstance(owner, FunctionType):
        if key in (cells := _cells(owner)):
            cells[key].cell_contents = value
        elif key in names_in(owner.__code__):
            owner.__globals__[key] = value
    elif isinstance(owner, (dict, list, deque)):
        owner[key] = value
    elif not isinstance(owner, (tuple, partial, MethodType, BuiltinMethodType)):
        setattr(owner, key, value)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that this code, or a function defined in it, refers to."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
