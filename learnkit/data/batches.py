"""What a batch is: `(x1, ..., xn, y)`, or a Mapping with its target under one of the usual keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors, take_rows, tensors

TARGET_KEYS = ("labels", "label", "target", "targets", "y")


def target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in batch), None)


def split_batch(batch: Any, labelled: bool = True) -> tuple[Any, Any]:
    """A batch's inputs, as a tuple or a Mapping, and its target or None."""
    if isinstance(batch, Mapping):
        key = target_key(batch)
        return (batch, None) if key is None else ({k: v for k, v in batch.items() if k != key}, batch[key])
    return (tuple(batch[:-1]), batch[-1]) if labelled else (tuple(batch), None)


def inputs_and_targets(batch: Any, labelled: bool) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A batch as the loop's `xb` and `yb`."""
    inputs, y = split_batch(batch, labelled)
    return (inputs,) if isinstance(inputs, Mapping) else inputs, () if y is None else (y,)


def join_batch(batch: Any, inputs: Any, y: Any) -> Any:
    """Undo `split_batch(batch)`, with new inputs and a new target."""
    if y is None:
        return inputs
    return {**batch, **inputs, target_key(batch): y} if isinstance(batch, Mapping) else (*inputs, y)


def as_batch(batch: Any) -> Any:
    """A lone input becomes a batch of one input."""
    return batch if isinstance(batch, (tuple, list, Mapping)) else (batch,)


def has_rows(batch: Any) -> bool:
    """Whether items lie along axis 0, which they do not in time-first, packed or graph batches."""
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


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch without making the host wait for a GPU."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            tensor = tensor.contiguous() if 0 in tensor.stride() else tensor  # An expanded one cannot be pinned.
            return tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()
        return tensor.to(device)

    def move_own(part: Any) -> Any:
        # Graphs and the like hold tensors that only they can reach.
        return part.to(device) if not isinstance(part, Tensor) and callable(getattr(part, "to", None)) else part

    batch = map_tensors(move, batch)
    return batch if isinstance(batch, Mapping) else tuple(map(move_own, batch))
