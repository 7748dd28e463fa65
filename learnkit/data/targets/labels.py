"""Labels as people write them, made into tensors; and the kind of target that they make."""

import copy
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.data.targets.kinds import Category, MultiCategory, Number, Target, as_vocab, brief

Place = Callable[[int], str]
"""Says where the label at a position came from, for a message."""

ADVICE = "Pass target=Category() if they name classes, or target=Number() if they are amounts."
SPREADSHEET_ERRORS = frozenset(("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"))
MOST_FLAGS = 10**9  # Items times classes. Multi-label targets are dense float32, and are copied once.


def encode_labels(
    labels: Sequence[Any], place: Place, target: Target | None, vocab: Sequence[Any] | None
) -> tuple[Tensor, Target]:
    """Each label is a name, a number, or a list of either."""
    labels = [_plain(label, place, i) for i, label in enumerate(labels)]
    if target is not None and type(target) not in (Category, MultiCategory, Number):
        raise TypeError(f"target is a kind such as Category(), MultiCategory() or Number(); got {target!r}.")
    target = copy.copy(target) if target else _kind_of(labels, known_classes=vocab is not None)
    target.vocab = target.vocab if vocab is None else as_vocab(vocab)
    rows = [label if isinstance(label, list) else [label] for label in labels]
    if isinstance(target, Number):
        for i, row in enumerate(rows):
            if len(row) != len(rows[0]) or not all(isinstance(value, Real) and math.isfinite(value) for value in row):
                raise ValueError(f"{place(i)}: the label {row} should be {len(rows[0])} finite number(s).")
        return torch.tensor(labels, dtype=torch.float32), target
    if _are_indicators(rows):
        names = target.vocab = target.vocab or list(range(len(rows[0])))
        if len(names) != len(rows[0]):
            raise ValueError(f"The labels are rows of {len(rows[0])} zeros and ones, but vocab has {len(names)} names.")
        rows = [[name for name, flag in zip(names, row, strict=True) if flag] for row in rows]

    target.vocab = target.vocab or sorted_names({name for row in rows for name in row})
    indices = class_indices(rows, target.vocab, place)
    if isinstance(target, Category):
        if (odd := next((i for i, row in enumerate(rows) if len(row) != 1), None)) is not None:
            raise ValueError(f"{place(odd)} has the labels {rows[odd]}, not one. Pass target=MultiCategory().")
        if len(target.vocab) < 2:
            raise ValueError(f"A classifier needs two classes or more, but every item is {brief(target.vocab)}.")
        return torch.tensor([row[0] for row in indices]), target
    if len(rows) * len(target.vocab) > MOST_FLAGS:
        raise ValueError(
            f"{len(rows):,} items with {len(target.vocab):,} different labels would take "
            f"{4 * len(rows) * len(target.vocab) / 1e9:.0f} GB. Keep only the {MOST_FLAGS // len(rows):,} commonest "
            "labels, or give DataLoaders.from_dsets a dataset that makes each item's row of zeros and ones."
        )
    present = torch.zeros(len(rows), len(target.vocab))
    present[[i for i, row in enumerate(indices) for _ in row], [index for row in indices for index in row]] = 1
    return present, target


def class_indices(rows: Sequence[Sequence[Any]], vocab: list[Any], place: Place) -> list[list[int]]:
    """A name matches as text, so that 7 and "7" are one class."""
    index = {unicodedata.normalize("NFC", str(name)): i for i, name in enumerate(vocab)}
    for i, row in enumerate(rows):
        if unknown := [name for name in row if str(name) not in index]:
            raise ValueError(f"{place(i)}: {unknown[0]!r} is not in the vocabulary {brief(vocab)}. Add it to vocab=.")
    return [[index[str(name)] for name in row] for row in rows]


def _plain(label: Any, place: Place, i: int) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple | set | frozenset):
        return [_plain(part, place, i) for part in label]
    if label is None or label == "" or label != label:
        raise ValueError(f"{place(i)} has no label. Give it one, or remove it.")
    if not isinstance(label, str | Real):
        raise TypeError(f"{place(i)}: a label is a name, a number or a list of them, not a {type(label).__name__}.")
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _kind_of(labels: Sequence[Any], known_classes: bool) -> Target:
    rows = [label if isinstance(label, list) else [label] for label in labels]
    values = [value for row in rows for value in row]
    if any(isinstance(value, list) for value in values):
        raise ValueError("The labels are lists of lists. If they are coordinates, pass target=Points() or Boxes().")
    if not known_classes and any(isinstance(value, float) for value in values):
        return Number()
    whole = all(isinstance(value, Integral) for value in values)
    if _are_indicators(rows):
        raise ValueError(
            f"The labels are rows of zeros and ones, such as {rows[0]}. Pass target=Category(names) if each marks one "
            "class, target=MultiCategory(names) if it marks any number, or target=Number()."
        )
    if whole and not known_classes and _have_one_length(rows):
        raise ValueError(
            f"The labels are lists of {len(rows[0])} whole numbers, such as {rows[0]}. Pass target=Points() if they "
            "are places in the image, target=Number() if they are amounts, or target=MultiCategory() for classes."
        )
    if any(isinstance(label, list) for label in labels):
        return MultiCategory()
    if whole and not known_classes:
        check_they_are_classes(values, "The labels")
    return Category()


def _have_one_length(rows: Sequence[list[Any]]) -> bool:
    return len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)


def _are_indicators(rows: Sequence[list[Any]]) -> bool:
    """Whether each row has a 1 or a 0 for each class, rather than the classes' names."""
    return _have_one_length(rows) and all(value in (0, 1) for row in rows for value in row)


def look_like_classes(values: Sequence[int]) -> bool:
    """Class ids repeat, and leave few gaps. Ages and prices do not."""
    distinct = set(values)
    return len(distinct) <= 10 or (
        len(distinct) <= len(values) / 2 and max(distinct) - min(distinct) <= 1.1 * len(distinct)
    )


def check_they_are_classes(values: Sequence[int], what: str) -> None:
    if not look_like_classes(values):
        raise ValueError(f"{what} are {len(set(values))} different whole numbers, up to {max(values)}. {ADVICE}")


def sorted_names(names: set[Any]) -> list[Any]:
    """Class 2 comes before class 10."""

    def key(name: Any) -> list[Any]:
        return [(int(part), part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]

    return sorted(names, key=key)


def check_spelling(labels: Sequence[Any], place: Place) -> None:
    """Each label is a name or a list of names.

    People add capitals and full stops. Single letters are let through, since a and A may be two classes.
    """
    seen: dict[str, str] = {}
    passed: set[str] = set()
    for i, label in enumerate(labels):
        for name in label if isinstance(label, list | tuple | set | np.ndarray) else [label]:
            if not isinstance(name, str) or name in passed:
                continue
            passed.add(name)
            if name in SPREADSHEET_ERRORS:
                raise ValueError(f"{place(i)} has no label, but a spreadsheet's {name}. Fill it in, or remove the row.")
            name = unicodedata.normalize("NFC", name)
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
            first = seen.setdefault(plain.removesuffix(".") if plain[-2:-1].isalpha() else plain, name)
            if first != name and len(name) > 1:
                raise ValueError(f"{place(i)} has the label {name!r}, and an earlier one {first!r}. Spell them alike.")
