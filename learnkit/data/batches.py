"""What a batch is: its inputs and then its targets, or a Mapping with its target under one of the usual keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.host_copies import note_host_copy
from learnkit._utils.outputs import head_targets
from learnkit._utils.tree import count_rows, map_tensors, take_rows, tensors
from learnkit.display.text import counted

TARGET_KEYS = ("labels", "label", "target", "targets", "y")
_NODE_SUBSETS = ("train_mask", "input_id")  # With these, `y` also holds the labels of held-out nodes.


def target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in batch), None)


def split_batch(batch: Any, labelled: bool = True, n_inp: int | None = None) -> tuple[Any, Any]:
    """A batch's inputs, as a tuple or a Mapping; and None, its target, or a tuple of its targets.

    Without `n_inp`, the last part of a `labelled` batch is its target.
    """
    if isinstance(batch, Mapping):
        key = target_key(batch)
        return (batch, None) if key is None else ({k: v for k, v in batch.items() if k != key}, batch[key])
    if n_inp is None:
        return (tuple(batch[:-1]), batch[-1]) if labelled else (tuple(batch), None)
    return tuple(batch[:n_inp]), as_one(batch[n_inp:])


def as_one(yb: Any) -> Any:
    """None, the one target, or a tuple of them."""
    return tuple(yb) if len(yb) > 1 else yb[0] if yb else None


def inputs_and_targets(batch: Any, labelled: bool, n_inp: int | None = None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A batch as the loop's `xb` and `yb`."""
    if n_inp is None:
        inputs, y = split_batch(batch, labelled)
        return (inputs,) if isinstance(inputs, Mapping) else inputs, () if y is None else (y,)
    if isinstance(batch, Mapping):
        raise ValueError(f"n_inp= is for batches that are tuples. A dict's target is under one of {TARGET_KEYS}.")
    if len(batch) < n_inp:
        raise ValueError(f"n_inp={n_inp}, but a batch has only {counted(len(batch), 'part')}.")
    return tuple(batch[:n_inp]), tuple(batch[n_inp:])


def check_n_inp(n_inp: Any, most: int | None = None) -> None:
    if n_inp is not None and not (type(n_inp) is int and 1 <= n_inp <= (most or n_inp)):
        limit = "up" if most is None else f"to the {most} that there are"
        raise ValueError(f"n_inp is how many of a batch's parts are inputs, from 1 {limit}, not {n_inp!r}.")


def join_batch(batch: Any, inputs: Any, y: Any) -> Any:
    """Undo `split_batch(batch)`, with new inputs and new targets."""
    if y is None:
        return inputs
    if isinstance(batch, Mapping):
        return {**batch, **inputs, target_key(batch): y}
    return (*inputs, *y) if len(batch) > len(inputs) + 1 else (*inputs, y)


def as_batch(batch: Any) -> Any:
    """A lone input becomes a batch of one input. A graph's `y` is its target, unless only some of its nodes count."""
    if isinstance(batch, (tuple, list, Mapping)):
        return batch
    has_target = is_graph(batch) and isinstance(getattr(batch, "y", None), Tensor)
    return (batch, batch.y) if has_target and not any(hasattr(batch, key) for key in _NODE_SUBSETS) else (batch,)


def is_graph(part: Any) -> bool:
    """One of torch_geometric's."""
    return hasattr(type(part), "node_stores")


def is_list_of_images(part: Any) -> bool:
    """As a detector takes them, since they differ in size."""
    return isinstance(part, (list, tuple)) and bool(part) and all(getattr(x, "ndim", 0) == 3 for x in part)


def count_items(xb: tuple[Any, ...], yb: tuple[Any, ...] = ()) -> int:
    return len(xb[0]) if xb and is_list_of_images(xb[0]) and not _has_one_length(xb[0], yb) else count_rows((yb, xb))


def _has_one_length(parts: Any, yb: tuple[Any, ...]) -> bool:
    """Several sequences can look like a list of images, but have the rows of their target."""
    y = next(iter(head_targets(yb)), None)
    return isinstance(y, Tensor) and {t.shape[:1] for t in parts} == {y.shape[:1]}


def _is_opaque(part: Any) -> bool:
    """Graphs and the like hold tensors that only they can reach."""
    return not isinstance(part, Tensor) and callable(getattr(part, "to", None))


def has_rows(batch: Any) -> bool:
    """Whether items lie along axis 0, which they do not in time-first, packed, graph or detection batches."""
    if isinstance(batch, (tuple, list)) and batch:
        listed = is_list_of_images(batch[0]) and not isinstance(batch[-1], Tensor)
        if listed or any(_is_opaque(part) and not tensors(part) for part in batch):
            return False
    y = split_batch(batch)[1] if isinstance(batch, (tuple, list, Mapping)) and len(batch) else None
    first, target = (next((len(t) for t in tensors(part) if t.ndim), None) for part in (batch, y))
    return target in (None, first)


def first_rows(batch: Any, n: int) -> Any:
    """The first `n` items of a batch, or all of one that cannot be cut."""
    return take_rows(batch, slice(n)) if has_rows(batch) else batch


def to_half(batch: Any, dtype: torch.dtype = torch.float16) -> Any:
    """Cast a batch's floats to half. Integers, bools and tensors with values past half's range are left alone."""

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype == dtype:
            return tensor
        half = tensor.to(dtype)
        values = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
        rounded = half if values is tensor else values.to(dtype)
        return tensor if (rounded.isinf() & values.isfinite()).any() else half

    return map_tensors(cast, batch)


def to_device(batch: Any, device: torch.device, may_refill: bool = True) -> Any:
    """Move a batch without making the host wait for a GPU.

    may_refill: its owner may write to it again. The GPU reads pinned memory later, so it then gets a private copy.
    """

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            if 0 in tensor.stride() or (may_refill and tensor.is_pinned()):  # An expanded tensor cannot be pinned.
                tensor = tensor.clone()
            pinned = tensor.pin_memory()
            return note_host_copy(pinned.to(device, non_blocking=True), pinned)
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()
        return tensor.to(device)

    batch = map_tensors(move, batch)
    if isinstance(batch, Mapping):
        return batch
    return tuple(part.to(device) if _is_opaque(part) else part for part in batch)
