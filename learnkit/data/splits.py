"""Which rows are for training and which for validation."""

import hashlib
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.collectives import current_group
from learnkit._utils.notices import say

Splits = tuple[Tensor, Tensor]
"""The positions of the training rows and of the validation rows, each in ascending order."""


def count_valid(n: int, valid_pct: float) -> int:
    """How many of `n` items to hold out: at least one, unless `valid_pct` is 0."""
    if not 0 <= valid_pct < 1:
        raise ValueError(f"valid_pct is a fraction from 0 up to but not including 1, such as 0.2, not {valid_pct}.")
    return max(1, round(n * valid_pct)) if valid_pct else 0


def split_rows(n: int, valid_pct: float, seed: int | None) -> Splits:
    """A random split. A seed gives the same one on every machine."""
    n_valid = count_valid(n, valid_pct)
    if n_valid >= n:
        raise ValueError(f"With {n} rows and valid_pct={valid_pct} none is left to train on.")
    if seed is None and (group := current_group()) is not None:  # Every rank must make the same split.
        seed = group.once("split", lambda: secrets.randbits(32))
    # numpy promises that this RNG's stream never changes.
    return _holding_out(np.random.RandomState(seed).permutation(n)[:n_valid], n)


def split_by_name(
    names: Sequence[str], valid_pct: float, seed: int, classes: Sequence[Hashable] | None = None
) -> Splits:
    """A split that is stratified by `classes`.

    Items are ranked by a hash of their name, so the split depends on no random generator or library version, and
    adding items moves few of the old ones.
    """
    count = min(count_valid(len(names), valid_pct), len(names) - 1)
    keys = (f"{seed}:{unicodedata.normalize('NFC', name)}".encode(errors="replace") for name in names)
    hashes = [hashlib.sha256(key).digest() for key in keys]
    members = defaultdict(list)
    for index in sorted(range(len(names)), key=hashes.__getitem__):
        members[classes[index] if classes else None].append(index)
    place = {index: (rank + 0.5) / len(group) for group in members.values() for rank, index in enumerate(group)}
    return _holding_out(sorted(place, key=lambda index: (place[index], hashes[index]))[:count], len(names))


def chooses_rows(valid: Any) -> bool:
    """Whether this is a mask or a list of positions, rather than data."""
    if isinstance(valid, (list, tuple, range)):
        return len(valid) > 0 and all(isinstance(value, (int, np.integer, np.bool_)) for value in valid)
    return getattr(valid, "ndim", None) == 1


def given_split(valid: Any, n: int, index: Any = None) -> Splits:
    """`valid` is a mask over `n` rows, or the positions of the validation rows. `index` is that of their DataFrame."""
    check_aligned(valid, index, "valid")
    values = np.asarray(valid.cpu() if isinstance(valid, Tensor) else valid)
    values = np.asarray(values.tolist())  # pandas' nullable types arrive as objects.
    if values.ndim != 1 or (values.dtype.kind not in "biu" and len(values)):
        raise TypeError(
            "valid is True or False for each row, as in valid=df.fold == 0, or the positions of the validation rows. "
            "For a share of the rows, pass valid_pct=."
        )
    repeats = len(np.unique(values)) < len(values)
    if values.dtype.kind == "b" or (repeats and np.isin(values, (0, 1)).all()):
        if len(values) != n:
            raise ValueError(f"valid has {len(values)} entries, but there are {n} rows.")
        values = values.nonzero()[0]
    elif repeats:
        raise ValueError(
            f"valid holds the numbers {values.min()} to {values.max()}, some of them more than once, so it is neither "
            "a mask nor positions. If they are folds, pick one: valid=folds == 0."
        )
    elif len(values) and not 0 <= values.min() <= values.max() < n:
        raise ValueError(f"valid has positions from {values.min()} to {values.max()}, but there are {n} rows.")
    elif index is not None and index.dtype.kind in "iu" and not _is_positions(index) and np.isin(values, index).all():
        say("valid= is taken as row positions. If it holds index labels, pass valid=df.index.isin(labels) instead.")
    if len(values) in (0, n):
        advice = "Leave some to train on." if len(values) else "To go without validation, pass valid_pct=0 instead."
        raise ValueError(f"The choice of validation rows takes {'all' if len(values) else 'none'} of the {n}. {advice}")
    return _holding_out(values, n)


def check_aligned(given: Any, index: Any, option: str) -> None:
    """pandas matches rows by label, and learnkit by position. Where the two differ, the user must say."""
    if index is None:
        return
    if hasattr(given, "iloc") and given.ndim == 1 and len(given) == len(index) and not given.index.equals(index):
        raise ValueError(f"{option} has another index than the DataFrame. Make both from the same rows, in one order.")
    if hasattr(given, "get_indexer") and not _is_positions(index):
        raise ValueError(f"{option} holds index labels, which are not positions here. Pass df.index.isin(labels).")


def _is_positions(index: Any) -> bool:
    return np.array_equal(index, np.arange(len(index)))


def _holding_out(positions: Any, n: int) -> Splits:
    held_out = np.zeros(n, dtype=bool)
    held_out[positions] = True
    return torch.from_numpy((~held_out).nonzero()[0]), torch.from_numpy(held_out.nonzero()[0])
