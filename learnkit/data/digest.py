"""Digests of a loader's data, which tell whether a checkpoint or another rank has the same data.

Integers and text are hashed exactly. Floats are summed with signed weights and compared with a tolerance, since
another machine may compute the same features with different rounding. Checkpoints store these digests.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from learnkit._utils.tree import is_dense, tensors
from learnkit.data.loader import Loader
from learnkit.state.checksum import crc32

Digest = dict[str, Any]

BLOCKS = 8  # Each has its own sums, so that a small edit is not lost in the tolerance of the whole.
MOST_COLUMNS = 64  # Up to this many are summed apart, so that one of small values is not lost beside large ones.
TOLERANCE = 2e-5  # Of a block's norm. Standardizing in fp32, in another order, moves values by about 1e-6.
SAMPLES, SAMPLED = 8, "sampled items"  # How many items of a dataset are read, and the name of their digest.
SAMPLE_TOLERANCE = 1e-3  # Another machine may decode and resize an image slightly differently.

_PIECE, _ITEMS = 2**20, 256  # Values of an array, and items of a list, that are copied at a time.
_PERIOD = 65521
# A dataset's other attributes may be caches, which change as it is read.
_LABELS = ("targets", "labels", "y", "Y", "samples")
_ARRAYS = ("data", "x", "X", "features", "inputs")


def pattern(n: int, start: int = 0) -> Tensor:
    """The same noise on every machine: between -1 and 1, never 0, and exact in either half dtype."""
    start %= _PERIOD
    return _noise().repeat((start + n) // _PERIOD + 1)[start : start + n]


@cache
def _noise() -> Tensor:
    # numpy promises that this generator's stream never changes.
    return torch.from_numpy(((2 * np.random.RandomState(0).randint(-32, 32, _PERIOD) + 1) / 64).astype(np.float32))


def digests_of(dl: Loader) -> dict[str, Digest]:
    """A digest of each part of the data that can be inspected, such as "labels". Empty for a stream."""
    if dl.dataset is None:
        batches = getattr(dl.source, "iterable", None)
        return _digests(batches, None) if isinstance(batches, (list, tuple)) else {}
    if isinstance(dl.dataset, IterableDataset):
        return {}
    found: dict[str, Digest] = {}
    with suppress(Exception):  # A dataset's attribute may not be what its name suggests.
        items = getattr(dl.source, "items", None)
        found |= _digests(dl.dataset, None if items is None or isinstance(items, range) else np.asarray(items))
    if isinstance(weights := getattr(getattr(dl.source, "sampler", dl.source), "weights", None), Tensor):
        found["sampling weights"] = digest(weights)
    with suppress(Exception):  # A `collate_fn` may refuse a single item.
        if (sums := _sampled_sums(dl)) and sums == _sampled_sums(dl):  # Otherwise the items are random.
            found[SAMPLED] = sample_digest(sums)
    return found


def sample_digest(sums: list[float]) -> Digest:
    return {"exact": 0, "sums": sums, "margins": [SAMPLE_TOLERANCE * abs(total) for total in sums]}


def differing(a: Mapping[str, Digest], b: Mapping[str, Digest]) -> list[str]:
    """The names that both have, and whose digests differ."""
    return [name for name in a if name in b and not same_digest(a[name], b[name])]


def _sampled_sums(dl: Loader) -> list[float]:
    """For each tensor of a few evenly spaced items, the weighted sums of its positive and its negative values."""
    n, sums = dl.n_items, []
    for index in sorted({i * (n - 1) // (SAMPLES - 1) for i in range(SAMPLES)}) if n else ():
        for t in tensors(dl.source.take([index])):
            if _has_slices(t) and not t.is_complex():
                values = t.detach().cpu().double().flatten().nan_to_num(0.0, 0.0, 0.0)
                values *= torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")
                sums += [values.clamp(min=0).sum().item(), values.clamp(max=0).sum().item()]
    return sums


def _digests(dataset: Any, rows: Any) -> dict[str, Digest]:
    if rows is not None and (rows.dtype.kind not in "iu" or rows.ndim != 1):  # Keys that only the dataset knows.
        rows = None
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices)
        return _digests(dataset.dataset, indices if rows is None else indices[rows])
    if isinstance(dataset, ConcatDataset):
        parts = (_digests(part, None) for part in dataset.datasets)
        found = {f"{name} in part {i + 1}": value for i, part in enumerate(parts) for name, value in part.items()}
    else:
        found = {name: digest(column, rows) for name, column in _columns(dataset).items()}
    # Where the rows cannot be looked into, which of them were chosen still tells one fold from another.
    return found | (
        {"rows": digest(rows)} if rows is not None and (isinstance(dataset, ConcatDataset) or not found) else {}
    )


def _columns(dataset: Any) -> Mapping[str, Any]:
    if hasattr(type(dataset), "checkpoint_contents"):
        return dataset.checkpoint_contents()  # type: ignore[no-any-return]
    if isinstance(dataset, TensorDataset):
        *xs, y = dataset.tensors
        return {"labels" if xs else "inputs": y} | {f"inputs {i + 1}" if i else "inputs": x for i, x in enumerate(xs)}
    if isinstance(dataset, (list, tuple)):
        if all(isinstance(item, (tuple, list)) and len(item) > 1 for item in dataset):
            return {"labels": [item[-1] for item in dataset], "inputs": [item[:-1] for item in dataset]}
        return {"items": dataset}
    held: dict[str, Any] = getattr(dataset, "__dict__", {})
    names = [name for name in (*_LABELS, *_ARRAYS) if _is_array(held.get(name))]
    names += [name for name in _LABELS if _is_filled_list(held.get(name))]
    return {name: held[name] for name in names if len(held[name]) == len(dataset)}


def _is_array(value: Any) -> bool:
    """One in memory: a mapped file may be far too large to read."""
    return (type(value) in (Tensor, np.ndarray) or hasattr(type(value), "iloc")) and value.ndim > 0


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not any(item is None for item in value)


def digest(column: Any, rows: Any = None) -> Digest:
    """Of an array or a list, or of just these rows of it."""
    if hasattr(column, "iloc"):
        column = column.to_numpy()
    chosen = range(len(column)) if rows is None else rows
    n, crc, tolerance = len(chosen), 0, TOLERANCE
    dense = isinstance(column, (Tensor, np.ndarray)) and _is_numeric(column[:1] if _has_slices(column) else None)
    step = max(1, _PIECE // max(1, int(np.prod(column.shape[1:])))) if dense else _ITEMS
    sums, norms = [], []
    for block in range(BLOCKS if _has_slices(column) else 0):
        stop, total, squares = n * (block + 1) // BLOCKS, torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")
        for start in range(n * block // BLOCKS, stop, step):
            part = slice(start, min(start + step, stop))
            piece = column[part if rows is None else rows[part]] if dense else [column[i] for i in chosen[part]]
            floats = []
            for leaf in _leaves(piece):
                if isinstance(leaf, Tensor) and leaf.is_floating_point():
                    floats.append(leaf)
                    tolerance = max(tolerance, torch.finfo(leaf.dtype).eps)
                elif isinstance(leaf, Tensor):
                    crc = crc32(leaf.long() if leaf.itemsize > 1 else leaf, start=crc)
                else:
                    crc = crc32(leaf, b"\0", start=crc)
            if floats:
                table = dense and floats[0].ndim == 2 and floats[0].shape[1] <= MOST_COLUMNS
                values = floats[0] if table else torch.cat([t.reshape(-1) for t in floats])[:, None]
                values = values.double().nan_to_num(0.618, 1.618, -1.618)
                signs = pattern(len(values), start).double()
                total = total + (signs + signs.sign()) @ values
                squares = squares + values.square().sum(0)
        sums += total.tolist()
        norms += squares.sqrt().tolist()
    return {"exact": crc, "sums": sums, "margins": [tolerance * norm for norm in norms]}


def _has_slices(column: Any) -> bool:
    return not isinstance(column, Tensor) or is_dense(column)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc")


def _leaves(value: Any) -> Iterator[Tensor | str]:
    """Objects of unknown kinds are passed over."""
    if isinstance(value, Tensor):
        if _has_slices(value):
            value = value.detach().cpu()
            yield torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    elif isinstance(value, (int, np.integer, np.bool_)):
        yield str(int(value))
    elif isinstance(value, float) or _is_numeric(value):
        array = np.asarray(value)
        yield from _leaves(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))))
    elif isinstance(value, (str, os.PathLike)):
        text = str(os.fspath(value))
        yield os.path.basename(text) if os.path.isabs(text) or os.path.isfile(text) else text  # The folder may move.
    elif isinstance(value, (Mapping, list, tuple, np.ndarray)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)


def names_and_sizes(files: Sequence[str]) -> list[str]:
    """Files as a column that is the same wherever their folder is."""
    root = len(os.path.commonpath({os.path.dirname(file) for file in files}))
    sizes = (os.path.getsize(file) if os.path.exists(file) else None for file in files)
    return [f"{size} {file[root:].replace(os.sep, '/')}" for file, size in zip(files, sizes, strict=True)]


def same_digest(a: Digest, b: Digest) -> bool:
    if a["exact"] != b["exact"] or len(a["sums"]) != len(b["sums"]):
        return False
    return not (np.abs(np.subtract(a["sums"], b["sums"])) > np.maximum(a["margins"], b["margins"])).any()
