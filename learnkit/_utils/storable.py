"""The kinds of value that a saved file can hold, and give back without running code."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

TAG = "<learnkit>"  # Starts a tuple that stands for a type which `torch.load(weights_only=True)` would refuse.

_SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device})
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def is_storable(value: Any) -> bool:
    """Whether the value would be loaded with exactly the same type."""
    kind = type(value)
    if kind in (list, tuple, set, deque):
        return all(map(is_storable, value))
    if kind in (dict, OrderedDict, Counter) or _has_known_default(value):
        return all(map(is_storable, value.items()))
    return kind in _SIMPLE or kind is Tensor or _is_numeric(value)


def storable(value: Any, owner: str) -> Any:
    """A copy of the containers, with the same tensors. Raises, naming `owner`, at what cannot be saved."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.detach()
        if _is_numeric(item):
            return item.copy()
        if isinstance(item, np.str_):
            return str(item)
        raise TypeError(
            f"{owner} holds a {type(item).__name__}, which cannot be saved. Use numbers, text, tensors, arrays, and "
            "lists, tuples, sets and dicts of those."
        )

    return _rebuilt(value, leaf, lambda container: container)


def encoded(value: Any) -> Any:
    """Replace the types that `torch.load(weights_only=True)` refuses with tagged tuples."""

    def leaf(item: Any) -> Any:
        if not _is_numeric(item):
            return item
        return (
            TAG,
            "array" if isinstance(item, np.ndarray) else "number",
            item.dtype.str,
            item.shape,
            item.tobytes().hex(),
        )

    def container(item: Any) -> Any:
        if type(item) is deque:
            return (TAG, "deque", list(item), item.maxlen)
        return (TAG, "defaultdict", dict(item), item.default_factory.__name__) if _has_known_default(item) else item

    return _rebuilt(value, leaf, container)


def decoded(value: Any) -> Any:
    """The inverse of `encoded`."""

    def container(item: Any) -> Any:
        if type(item) is not tuple or not item or type(item[0]) is not str or item[0] != TAG:
            return item
        if item[1] == "deque":
            return deque(*item[2:])
        if item[1] == "defaultdict":
            return defaultdict(_FACTORIES[item[3]], item[2])
        array = np.frombuffer(bytearray.fromhex(item[4]), item[2]).reshape(item[3])
        return array if item[1] == "array" else array[()]

    return _rebuilt(value, lambda item: item, container)


def _rebuilt(value: Any, leaf: Callable[[Any], Any], container: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _SIMPLE:
        return value
    if isinstance(value, Mapping):
        items = {_rebuilt(key, leaf, container): _rebuilt(item, leaf, container) for key, item in value.items()}
        if isinstance(value, defaultdict) and _has_known_default(value):
            return container(defaultdict(value.default_factory, items))
        copy = kind(items) if kind in (OrderedDict, Counter) else items
        if kind is OrderedDict:
            vars(copy).update(vars(value))  # A state_dict has its modules' versions there.
        return container(copy)
    if kind not in (list, tuple, set, deque):
        return leaf(value)
    parts = value if _SIMPLE.issuperset(map(type, value)) else [_rebuilt(item, leaf, container) for item in value]
    return container(deque(parts, value.maxlen) if kind is deque else kind(parts))


def _has_known_default(value: Any) -> bool:
    return type(value) is defaultdict and value.default_factory in _FACTORIES.values()


def _is_numeric(value: Any) -> bool:
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc"
