"""Reach the tensors inside batches and model outputs, whatever containers hold them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

HALVES = (torch.float16, torch.bfloat16)


def map_tensors(f: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `f` to each tensor. Containers keep their type, and one in which nothing changed is not copied."""
    if isinstance(tree, Tensor):
        return f(tree)
    if isinstance(tree, (tuple, list)):
        if isinstance(tree, PackedSequence):  # Its batch sizes stay on the host.
            return _map_packed(f, tree)
        items = [map_tensors(f, item) for item in tree]
        if all(map(_same, items, tree)):
            return tree
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, Mapping):
        changed = _changed(f, tree)
        if not changed:
            return tree
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else dict(tree)
        for key, value in changed.items():
            mapping[key] = value
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        changed = _changed(f, {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)})
        record = copy.copy(tree) if changed else tree
        for name, value in changed.items():
            object.__setattr__(record, name, value)
        return record
    return tree


def _map_packed(f: Callable[[Tensor], Any], packed: PackedSequence) -> PackedSequence:
    data, order, inverse = map_tensors(f, (packed.data, packed.sorted_indices, packed.unsorted_indices))
    is_same = data is packed.data and order is packed.sorted_indices
    return packed if is_same else packed._replace(data=data, sorted_indices=order, unsorted_indices=inverse)


def _changed(f: Callable[[Tensor], Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    mapped = {key: map_tensors(f, old) for key, old in items.items()}
    return {key: new for key, new in mapped.items() if not _same(new, items[key])}


def _same(new: Any, old: Any) -> bool:
    """`new is old`, which `torch.compile` can tell only of tensors."""
    if isinstance(old, Tensor) or not torch.compiler.is_compiling():
        return new is old
    if isinstance(old, (tuple, list)):
        return all(_same(a, b) for a, b in zip(new, old, strict=True))
    if isinstance(old, Mapping):
        return all(_same(new[key], old[key]) for key in old)
    return not dataclasses.is_dataclass(old)


def tensors(tree: Any) -> list[Tensor]:
    """The tensors in `tree`, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    """Cast each floating-point tensor to `dtype`; integers, bools and complex numbers are left alone."""
    return map_tensors(lambda t: t.to(dtype) if t.dtype != dtype and t.is_floating_point() else t, tree)


def stacked(numbers: list[Tensor]) -> Tensor:
    """0-d tensors as one, so that a single read takes them all. Any that are on the host join the others' device."""
    if len({t.device for t in numbers}) > 1:
        device = next(t.device for t in numbers if not t.is_cpu)
        numbers = [t.to(device) for t in numbers]
    return torch.stack(numbers)


def read_numbers(numbers: list[Tensor]) -> list[Any]:
    """The values of 0-d tensors, with one read."""
    return stacked(numbers).tolist() if numbers else []


def count_rows(tree: Any) -> int:
    """The number of items in a batch: the length of its first tensor that has one."""
    return next((t.shape[0] for t in tensors(tree) if t.ndim), 1)


def take_rows(tree: Any, rows: slice | list[int]) -> Any:
    """Slice a batch. Tensors of another length than the batch's, such as a graph's edges, stay whole."""
    n, index = count_rows(tree), rows if isinstance(rows, slice) else torch.tensor(rows, device="cpu")

    def take(t: Tensor) -> Tensor:
        if t.layout == torch.strided:
            return t[index]
        return t.to_sparse().index_select(0, torch.arange(n, device=t.device)[index]).to_sparse(layout=t.layout)

    return map_tensors(lambda t: take(t) if t.ndim and t.shape[0] == n else t, tree)


def as_bytes(t: Tensor) -> Tensor:
    """A dense tensor's values as flat uint8, in which tensors of any dtypes can be joined."""
    # `contiguous` leaves the stride of a single value as it is.
    return t.detach().resolve_conj().resolve_neg().contiguous().as_strided((t.numel(),), (1,)).view(torch.uint8)


def is_dense(t: Tensor) -> bool:
    """Neither sparse nor nested, so that every op and every index works on it."""
    return t.layout == torch.strided and not t.is_nested
