"""Which rows are for training and which for validation."""

import hashlib
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.collectives import current_group
from learnkit._utils.notices import say
from learnkit.data.arrays import is_missing

Splits = tuple[Tensor, Tensor]
"""The positions of the training rows and of the validation rows, each in ascending order."""
Array = np.ndarray[Any, Any]

# Inputs that come this often on average are shared by separate observations, as sex and class are, if they also have
# few values or differing targets. To hold out such a group would hide a whole kind of row from training.
_OFTEN, _FEW_VALUES, _TARGETS_PER_INPUT = 10, 50, 1.2


def count_valid(n: int, valid_pct: float) -> int:
    """How many of `n` items to hold out: at least one, unless `valid_pct` is 0."""
    if not 0 <= valid_pct < 1:
        raise ValueError(f"valid_pct is a fraction from 0 up to but not including 1, such as 0.2, not {valid_pct}.")
    return max(1, round(n * valid_pct)) if valid_pct else 0


def split_rows(n: int, valid_pct: float, seed: int | None, groups: Any = None, copies: Array | None = None) -> Splits:
    """A random split. A seed gives the same one on every machine.

    groups: a value for each row. Rows with equal values stay on one side. Without it, those of `find_copies` do.
    """
    n_valid = count_valid(n, valid_pct)
    if n_valid >= n:
        raise ValueError(f"With {n} rows and valid_pct={valid_pct} none is left to train on.")
    if seed is None and (group := current_group()) is not None:  # Every rank must make the same split.
        seed = group.once("split", lambda: secrets.randbits(32))
    # numpy promises that this RNG's stream never changes.
    return _first_groups(np.random.RandomState(seed).permutation(n), n_valid, _leaders(n, groups, copies))


def split_by_name(
    names: Sequence[str], valid_pct: float, seed: int, classes: Sequence[Hashable] | None = None, groups: Any = None
) -> Splits:
    """A split that is stratified by `classes`. Items of one of the `groups`, or else of one name, stay on one side.

    Items are ranked by a hash of their name, so the split depends on no random generator or library version, and
    adding items moves few of the old ones.
    """
    count = min(count_valid(len(names), valid_pct), len(names) - 1)
    keys = (f"{seed}:{unicodedata.normalize('NFC', name)}".encode(errors="replace") for name in names)
    own = [hashlib.sha256(key).digest() for key in keys]
    leaders = _leaders(len(names), groups, _numbered(own))
    hashes = [own[leader] for leader in leaders.tolist()]
    members = defaultdict(list)
    for index in sorted(range(len(names)), key=hashes.__getitem__):
        members[classes[index] if classes else None].append(index)
    place = {index: (rank + 0.5) / len(group) for group in members.values() for rank, index in enumerate(group)}
    return _first_groups(np.array(sorted(place, key=lambda index: (place[index], hashes[index]))), count, leaders)


def find_copies(inputs: Iterable[Array], targets: Sequence[Tensor]) -> Array | None:
    """A number for each row, which duplicate rows share; or None. `inputs` number each column's values from 0.

    Other rows with a duplicate's inputs join it, or the model would learn the opposite of what is held out.
    """
    n = len(targets[0])
    same_inputs = np.zeros(n, np.int64)
    for column in inputs:
        same_inputs = np.unique(same_inputs * (n + 1) + column, return_inverse=True)[1]
        if same_inputs.max() == n - 1:
            return None
    same_rows = _numbered(
        zip(same_inputs.tolist(), *(map(bytes, y.reshape(n, -1).numpy()) for y in targets), strict=True)
    )
    n_inputs, n_rows = same_inputs.max() + 1, same_rows.max() + 1
    if n_rows == n or (n > _OFTEN * n_inputs and (n_inputs < _FEW_VALUES or n_rows > _TARGETS_PER_INPUT * n_inputs)):
        return None
    say(f"{n - n_rows:,} of {n:,} rows repeat another. Each stays on the same side of the split as its copies.")
    repeated = same_inputs[np.bincount(same_rows)[same_rows] > 1]
    return np.where(np.isin(same_inputs, repeated), same_inputs, n + np.arange(n))


def _numbered(values: Iterable[Hashable]) -> Array:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def _group_values(groups: Any, n: int) -> list[str]:
    if isinstance(groups, str) or np.ndim(groups) != 1 or len(groups) != n:
        raise ValueError(f"groups is a value for each of the {n} rows, or a table's column; got {groups!r:.60}.")
    values = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if missing := [i for i, value in enumerate(values) if is_missing(value) or value == ""]:
        raise ValueError(f"groups has no value at position {missing[0]}. Give a row that is in no group its own value.")
    return [str(value).removesuffix(".0") for value in values]  # pd.read_csv may give 7, 7.0 and "7" in one column.


def _leaders(n: int, groups: Any, copies: Array | None) -> Array:
    """For each row, the first of those that must stay with it. Chance duplicates would chain `groups` into one."""
    if groups is not None:
        copies = _numbered(_group_values(groups, n))
    elif copies is None or not copies.any():  # Rows that are all alike are split one by one.
        return np.arange(n)
    _, firsts, places = np.unique(copies, return_index=True, return_inverse=True)
    return firsts[places]


def _first_groups(order: Array, count: int, leaders: Array) -> Splits:
    """Hold out whole groups in the `order` of their leaders, passing over any that leads further from `count` rows."""
    n, candidates, sizes = len(order), order[leaders[order] == order], np.bincount(leaders)
    if len(candidates) == n or not count:
        return _holding_out(order[:count], n)
    if len(candidates) == 1:
        raise ValueError("All rows are in one group, so none can be held out.")
    chosen, taken = [], 0
    for leader, size in zip(candidates.tolist(), sizes[candidates].tolist(), strict=True):
        if taken + size / 2 <= count and taken + size < n:
            chosen.append(leader)
            taken += size
    held_out = np.isin(leaders, chosen or candidates[sizes[candidates].argmin()])
    if abs(held_out.sum() - count) > count / 3:
        say(f"Holding out {held_out.sum():,} of {n:,} rows, not {count:,}, to keep groups or duplicates together.")
    return _holding_out(held_out, n)


def chooses_rows(valid: Any) -> bool:
    """Whether this is a mask or a list of positions, rather than data."""
    if isinstance(valid, (list, tuple, range)):
        return len(valid) > 0 and all(isinstance(value, (int, np.integer, np.bool_)) for value in valid)
    return getattr(valid, "ndim", None) == 1


def given_split(valid: Any, n: int, index: Any = None, groups: Any = None) -> Splits:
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
    splits = _holding_out(values, n)
    if groups is not None:
        names = _group_values(groups, n)
        held_out = {names[i] for i in splits[1].tolist()}
        if both := [names[i] for i in splits[0].tolist() if names[i] in held_out]:
            raise ValueError(f"The validation rows hold only part of the group {both[0]}. Choose whole groups.")
    return splits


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
