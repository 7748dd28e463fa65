"""Labels of images as tensors, and the kind of target that they make."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from learnkit.data import Category, MultiCategory, Number, Target
from learnkit.data.targets import as_vocab, brief
from learnkit.vision.files import nfc
from learnkit.vision.label_file import Column, LabelFile

_NUMERIC = re.compile(r"[-+−]?[$€£]?\s?[\d.,'’\s]*\d([eE][-+]?\d+)?\s?[%$€£]?")
_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_ADVICE = "Pass target=Category() if they name classes, or target=Number() if they are amounts."


def encode_labels(
    labels: Sequence[Any], places: Sequence[str], target: Target | None, vocab: Sequence[Any] | None
) -> tuple[Tensor, Target]:
    """`places` says where each label came from, for errors."""
    labels = [_plain(label, place) for label, place in zip(labels, places, strict=True)]
    if target is not None and type(target) not in (Category, MultiCategory, Number):
        raise TypeError(f"target is Category(), MultiCategory() or Number(), from learnkit; got {target!r}.")
    target = copy.copy(target) if target else _kind_of(labels, known_classes=vocab is not None)
    target.vocab = target.vocab if vocab is None else as_vocab(vocab)
    rows = [label if isinstance(label, list) else [label] for label in labels]
    if isinstance(target, Number):
        for row, place in zip(rows, places, strict=True):
            if len(row) != len(rows[0]) or not all(isinstance(value, Real) and math.isfinite(value) for value in row):
                raise ValueError(f"{place}: the label {row} should be {len(rows[0])} finite number(s).")
        return torch.tensor(labels, dtype=torch.float32), target

    target.vocab = target.vocab or sorted({name for row in rows for name in row}, key=_natural_sort_key)
    index = {nfc(str(name)): i for i, name in enumerate(target.vocab)}
    for row, place in zip(rows, places, strict=True):
        if unknown := [name for name in row if str(name) not in index]:
            raise ValueError(
                f"{place}: {unknown[0]!r} is not in the vocabulary {brief(target.vocab)}. Add it to vocab=."
            )
        if isinstance(target, Category) and len(row) != 1:
            raise ValueError(f"{place} has the labels {row}, not one. Pass target=MultiCategory().")
    if isinstance(target, Category):
        if len(index) < 2:
            raise ValueError(f"A classifier needs two classes or more, but every image is {brief(target.vocab)}.")
        return torch.tensor([index[str(row[0])] for row in rows]), target
    present = torch.zeros(len(rows), len(index))
    present[[i for i, row in enumerate(rows) for _ in row], [index[str(name)] for row in rows for name in row]] = 1
    return present, target


def _plain(label: Any, place: str) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple | set | frozenset):
        return [_plain(part, place) for part in label]
    if label is None or label == "" or label != label:
        raise ValueError(f"{place} has no label. Give it one, or remove it.")
    if not isinstance(label, str | Real):
        raise TypeError(f"{place}: a label is a name, a number or a list of them, not a {type(label).__name__}.")
    return nfc(label) if isinstance(label, str) else label


def _kind_of(labels: Sequence[Any], known_classes: bool) -> Target:
    values = [value for label in labels for value in (label if isinstance(label, list) else [label])]
    if not known_classes and any(isinstance(value, float) for value in values):
        return Number()
    if any(isinstance(label, list) for label in labels):
        return MultiCategory()
    if not known_classes and all(isinstance(value, Integral) for value in values):
        _check_they_are_classes(values, "The labels")
    return Category()


def _check_they_are_classes(values: Sequence[int], what: str) -> None:
    """Class ids repeat, and leave few gaps. Ages and prices do not."""
    distinct = set(values)
    if len(distinct) > 10 and (len(distinct) > len(values) / 2 or max(distinct) - min(distinct) > 1.1 * len(distinct)):
        raise ValueError(f"{what} are {len(distinct)} different whole numbers, up to {max(distinct)}. {_ADVICE}")


def _natural_sort_key(name: Any) -> list[Any]:
    """So that class 2 comes before class 10."""
    parts = re.split(r"(\d+)", str(name))
    return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]


def labels_in(
    table: LabelFile, label_col: Column | Sequence[Column], label_delim: str | None, target: Target | None, decimal: str
) -> tuple[list[Any], Target | None]:
    """Each row's label, and the kind of target where the file shows it."""
    if decimal not in (".", ","):
        raise ValueError(f"decimal is '.' or ','; got {decimal!r}.")
    places = [row.where for row in table.rows]
    columns = [label_col] if isinstance(label_col, int | str) else list(label_col)
    if len(columns) > 1:
        titles = [table.title(column) for column in columns]
        rows = list(zip(*map(table.column, columns), strict=True))
        flags = all(cell.lower() in _FLAGS or not cell for row in rows for cell in row)
        if isinstance(target, MultiCategory) or (target is None and flags):
            named = [
                [t for t, cell in zip(titles, row, strict=True) if _flag(cell, at)]
                for row, at in zip(rows, places, strict=True)
            ]
            return named, target or MultiCategory(titles)
        numbers = [[_number(cell, at, decimal) for cell in row] for row, at in zip(rows, places, strict=True)]
        return numbers, target or Number(titles)

    cells = table.column(columns[0])
    if label_delim is not None or isinstance(target, MultiCategory):
        return [[name.strip() for name in cell.split(label_delim) if name.strip()] for cell in cells], target
    if target is None:
        target = _numeric_kind(cells, f"The labels in {table.path}")
    if isinstance(target, Number):
        return [_number(cell, place, decimal) for cell, place in zip(cells, places, strict=True)], target
    check_spelling(cells, places)
    return list(cells), target


def _numeric_kind(cells: Sequence[str], what: str) -> Target | None:
    numeric = [cell for cell in cells if _NUMERIC.fullmatch(cell)]
    # Not all of them: a column of amounts with an "n/a" in it must not turn into classes.
    if len(numeric) <= len(cells) / 2:
        return None
    if not all(re.fullmatch(r"[-+]?\d+", cell) for cell in numeric):
        if all(re.fullmatch(r"\d+(\.0+)?", cell) for cell in numeric) and len(set(numeric)) <= len(numeric) / 2:
            raise ValueError(f"{what} are whole numbers written with a decimal point, such as {numeric[0]}. {_ADVICE}")
        return Number()
    _check_they_are_classes([int(cell) for cell in numeric], what)
    return None


def check_spelling(cells: Sequence[str], places: Sequence[str]) -> None:
    """Spreadsheets capitalize as people type. Single letters are let through, since a and A may be two classes."""
    seen: dict[str, str] = {}
    for cell, place in zip(cells, places, strict=True):
        first = seen.setdefault(" ".join(cell.casefold().split()), cell)
        if first != cell and len(cell) > 1:
            raise ValueError(f"{place} has the label {cell!r}, and an earlier one {first!r}. Spell them alike.")


def _flag(cell: str, place: str) -> bool:
    if cell and cell.lower() not in _FLAGS:
        raise ValueError(f"{place}: {cell!r} should be 1 or 0.")
    return _FLAGS.get(cell.lower(), False)


def _number(cell: str, place: str, decimal: str) -> float:
    text = cell.replace("−", "-")
    if re.fullmatch(rf"[-+]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][-+]?\d+)?", text):
        return float(text.replace(",", "."))
    other = "," if decimal == "." else "."
    mark = f"If {other!r} is its decimal mark, pass decimal={other!r}. " if other in cell else ""
    raise ValueError(
        f"{place}: {cell!r} is not a plain number. {mark}Write amounts with no unit or thousands separator; for "
        "classes pass target=Category(), or label_delim= if an image has several."
    )


def validation_flags(table: LabelFile, column: Column) -> list[bool]:
    """Which rows are for validation: 1 or 0, true or false, valid or train."""
    words = {"valid": "1", "val": "1", "validation": "1", "train": "0", "training": "0"}
    cells = table.column(column)
    return [_flag(words.get(cell.lower(), cell), row.where) for cell, row in zip(cells, table.rows, strict=True)]
