"""The arguments and the output of a call that is to be replayed."""

import copy
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import is_dense

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, Enum)

Tensors = dict[int, Tensor]
"""By id, so that a tensor which occurs twice stays one tensor."""


class NotReplayable(Exception):
    """Its text says why, to follow a module's name: "draws random numbers on the host"."""


def signature(tree: Any, found: Tensors) -> Any:
    """All that a graph freezes of these arguments, as a key. Their tensors are added to `found`."""
    if isinstance(tree, Tensor):
        if id(tree) in found:
            return list(found).index(id(tree))
        found[id(tree)] = _checked(tree, "takes")
        return tree.shape, tree.stride(), tree.dtype, tree.requires_grad
    if isinstance(tree, (tuple, list)):
        return type(tree), *[signature(item, found) for item in tree]
    if isinstance(tree, Mapping):
        return type(tree), *[(key, signature(item, found)) for key, item in tree.items()]
    if isinstance(tree, CONSTANTS):
        return type(tree), tree
    advice = ". Call the model with use_cache=False" if type(tree).__name__.endswith("Cache") else ""
    raise NotReplayable(f"takes a {type(tree).__name__}, which it may change{advice}")


def tensors_in(output: Any) -> Tensors:
    found: Tensors = {}
    _rebuilt(output, lambda t: found.setdefault(id(t), _checked(t, "returns")))
    return found


def with_tensors(tree: Any, old: Tensors, new: Any) -> Any:
    """A copy of `tree` that has the `new` tensors in place of the `old`."""
    replacements = dict(zip(old, new, strict=True))
    return _rebuilt(tree, lambda t: replacements.get(id(t), t))


def _rebuilt(tree: Any, f: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(tree, Tensor):
        return f(tree)
    if isinstance(tree, (*CONSTANTS, type)):
        return tree
    if isinstance(tree, (tuple, list)):
        return getattr(tree, "_make", type(tree))([_rebuilt(item, f) for item in tree])
    if isinstance(tree, dict):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = _rebuilt(item, f)
        return mapping
    if callable(tree) or not hasattr(tree, "__dict__"):
        raise NotReplayable(f"returns a {type(tree).__name__}")
    record = copy.copy(tree)  # Such as a dataclass, or a transformer's cache.
    vars(record).update(_rebuilt(vars(tree), f))
    return record


def _checked(t: Tensor, verb: str) -> Tensor:
    if type(t) not in (Tensor, nn.Parameter) or not t.is_cuda or not is_dense(t) or t.is_inference():
        raise NotReplayable(f"{verb} a tensor that is not a plain one on the GPU")
    return t
