"""The labels in a table's columns, and the kind of target where the way they are written shows it."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from learnkit.data.tables.table import SPREADSHEET_ERRORS, Column, Table, as_flag, as_number
from learnkit.data.targets.heads import Heads, kinds_in
from learnkit.data.targets.kinds import Category, MultiCategory, Number, Target
from learnkit.data.targets.labels import (
    ADVICE,
    check_spelling,
    check_they_are_classes,
    encode_labels,
    look_like_classes,
)

NUMERIC = re.compile(r"[-+−]?[$€£]?\s?[\d.,'’\s]*\d([eE][-+]?\d+)?\s?[%$€£]?")
_WHOLE, _SCIENTIFIC = re.compile(r"[-+]?\d+"), re.compile(r"[-+]?\d[.,]\d+[eE][-+]\d+")


def labels_in(
    table: Table, columns: Sequence[Column], label_delim: str | None, target: Target | None, has_vocab: bool
) -> tuple[list[Any], Target | None]:
    """Each row's label, for `encode_labels`. Several columns hold a 1 or a 0 for each class, or numbers."""
    for column in columns:
        _check_cells(table, column)
    if len(columns) > 1:
        return _in_several(table, columns, target)
    cells = table.cells(columns[0])
    if label_delim is not None or isinstance(target, MultiCategory):
        return [_tags(cell, label_delim) for cell in cells], target or MultiCategory()
    if not all(isinstance(cell, (str, Real)) for cell in cells):  # Lists in a DataFrame.
        return cells, target
    if "" in cells:
        raise ValueError(
            f"{table.place(cells.index(''))} has no label in {table.title(columns[0])!r}. Add one, or drop the row."
        )
    cells = cells if isinstance(target, Number) else _without_exponents(cells)
    target = target or (Category() if has_vocab else _numeric_kind(cells, f"The labels in {table.source}"))
    if isinstance(target, Number):
        advice = "For classes pass target=Category(), or label_delim= if an item has several."
        return table.numbers(columns[0], advice), target
    check_spelling(cells, table.place)
    return [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells], target


def targets_in(
    table: Table, columns: Sequence[str], target: Target | None, vocab: Sequence[Any] | None = None
) -> tuple[list[Tensor], Target]:
    """For tables, whose targets may be of several kinds: a tensor for each head, and their kinds."""

    def one(own: Sequence[str], kind: Target | None, vocab: Sequence[Any] | None = None) -> tuple[Tensor, Target]:
        labels, kind = labels_in(table, own, None, kind, vocab is not None)
        return encode_labels(labels, table.place, kind, vocab)

    are_flags = len(columns) > 1 and all(
        cell != "" and as_flag(cell) is not None for c in columns for cell in table.cells(c)
    )
    if len(columns) == 1 or (are_flags if target is None else not isinstance(target, Heads)):
        y, kind = one(columns, target, vocab)
        return [y], kind
    given = [None if type(kind) is Target else kind for kind in kinds_in(target)] or [None] * len(columns)
    if len(given) != len(columns):
        raise ValueError(f"target= has {len(given)} kinds, but there are {len(columns)} target columns.")
    ys, kinds = zip(*(one([column], kind) for column, kind in zip(columns, given, strict=True)), strict=True)
    if target is None and all(isinstance(kind, Number) for kind in kinds):
        return [torch.stack(ys, 1)], Number(columns)
    return list(ys), Heads(dict(zip(columns, kinds, strict=True)))


def _check_cells(table: Table, column: Column) -> None:
    for i, cell in enumerate(table.cells(column)):
        if isinstance(cell, str) and cell in SPREADSHEET_ERRORS:
            raise ValueError(
                f"{table.place(i)} has no label, but a spreadsheet's {cell}. Fill it in, or remove the row."
            )
        if table.delimiter and "\n" in cell:  # It has swallowed the rows below it.
            raise ValueError(f"{table.place(i)} ends a label that spans several lines. Look for an unclosed quote.")


def _in_several(table: Table, columns: Sequence[Column], target: Target | None) -> tuple[list[Any], Target]:
    titles, rows = [table.title(column) for column in columns], list(zip(*map(table.cells, columns), strict=True))
    flags = [list(map(as_flag, row)) for row in rows]
    bad = next(((i, row.index(None)) for i, row in enumerate(flags) if None in row), None)
    if not isinstance(target, (Category, MultiCategory)) and (target is not None or bad):
        target = target or Number()
        numbers = [list(row) for row in zip(*map(table.numbers, columns), strict=True)]
        return numbers, target.named(titles) if type(target) is Number else target
    if bad:
        raise ValueError(f"{table.place(bad[0])}: {rows[bad[0]][bad[1]]!r} should be 1 or 0.")
    named = [[title for title, flag in zip(titles, row, strict=True) if flag] for row in flags]
    return named, (target or MultiCategory()).named(titles)


def _tags(cell: Any, delimiter: str | None) -> Any:
    if isinstance(cell, (str, Real)):
        return [name.strip() for name in str(cell).split(delimiter) if name.strip()]
    return cell


def _without_exponents(cells: list[Any]) -> list[Any]:
    """A spreadsheet may save some of the classes 0 and 1 as 0.00E+00."""
    odd = {cell for cell in cells if not _WHOLE.fullmatch(str(cell))}
    if not all(isinstance(cell, str) and _SCIENTIFIC.fullmatch(cell) for cell in odd) or odd == set(cells):
        return cells
    values = {cell: as_number(cell.replace(",", ".")) or 0.0 for cell in odd}
    if not all(math.isfinite(value) and value.is_integer() for value in values.values()):
        return cells
    return [str(int(values[cell])) if cell in odd else cell for cell in cells]


def _numeric_kind(cells: Sequence[Any], what: str) -> Target | None:
    numeric = [text for cell in cells if NUMERIC.fullmatch(text := str(cell))]
    # Not all of them: a column of amounts with an "n/a" in it must not turn into classes.
    if len(numeric) <= len(cells) / 2:
        return None
    if not all(map(_WHOLE.fullmatch, numeric)):
        whole = all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in numeric) and len(set(numeric)) <= len(numeric) / 2
        if whole and look_like_classes([int(re.split("[.,]", cell)[0]) for cell in numeric]):
            raise ValueError(f"{what} are whole numbers written with a decimal point, such as {numeric[0]}. {ADVICE}")
        return Number()
    check_they_are_classes([int(cell) for cell in numeric], what)
    return None
