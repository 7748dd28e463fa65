"""The labels in a table's columns, and the kind of target where the way they are written shows it."""

import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.data.tables.table import Column, Table, as_flag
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
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_SCALARS = (str, Real, Decimal)
_MOST_SCATTERED_CLASSES = 100  # In tabular data, more whole numbers with gaps between them are amounts.


def labels_in(
    table: Table,
    columns: Sequence[Column],
    label_delim: str | None,
    target: Target | None,
    has_vocab: bool,
    tabular: bool = False,
) -> tuple[list[Any], Target | None]:
    """Each row's label, for `encode_labels`. Several columns hold a 1 or a 0 for each class, or numbers."""
    _check_no_totals(table, tabular)
    if len(columns) > 1:
        return _in_several(table, columns, target)
    cells = table.cells(columns[0])
    if table.reading["delimiter"] and table.series(columns[0]).dtype.kind != "f":  # A file's classes are text.
        cells = [_without_exponent(str(cell)) for cell in cells]
    if label_delim is not None or isinstance(target, MultiCategory):
        cells, target = [_tags(cell, label_delim) for cell in cells], target or MultiCategory()
    if all(isinstance(cell, _SCALARS) for cell in cells):
        if "" in cells:
            where, title = table.place(cells.index("")), table.title(columns[0])
            raise ValueError(f"{where} has no label in {title!r}. Add one, or drop the row.")
        target = target or (Category() if has_vocab else _numeric_kind(table, list(map(str, cells)), tabular))
        if isinstance(target, Number):
            advice = "For classes pass target=Category(), or label_delim= if an item has several."
            return table.numbers(columns[0], advice, blanks=()).tolist(), target
    check_spelling(cells, table.place)
    return list(map(as_class, cells)), target


def _check_no_totals(table: Table, tabular: bool) -> None:
    """The word leads such a row, or stands alone among its numbers. Otherwise it is an ordinary value."""
    n_words = sum(bool(re.match(r"\s*[^\W\d]", cell)) for cell in table.frame.iloc[-1] if isinstance(cell, str))
    for at, (_, values) in enumerate(table.frame.items()):
        last = str(values.iloc[-1])
        if _TOTAL.fullmatch(last) and (n_words == 1 or (tabular and at == 0)) and (values == last).sum() == 1:
            where = table.place(len(table) - 1)
            raise ValueError(f"{where} says {last!r}. Remove it if it holds totals, or move it up.")


def as_class(cell: Any) -> Any:
    """One missing value makes floats of a DataFrame's class numbers."""
    return int(cell) if isinstance(cell, (float, Decimal)) and float(cell).is_integer() else cell


def targets_in(
    table: Table, columns: Sequence[str], target: Target | None, vocab: Sequence[Any] | None = None
) -> tuple[list[Tensor], Target]:
    """For tables, whose targets may be of several kinds: a tensor for each head, and their kinds."""

    def one(own: Sequence[str], kind: Target | None, vocab: Sequence[Any] | None = None) -> tuple[Tensor, Target]:
        labels, kind = labels_in(table, own, None, kind, vocab is not None, tabular=True)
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


def _in_several(table: Table, columns: Sequence[Column], target: Target | None) -> tuple[list[Any], Target]:
    titles, rows = [table.title(column) for column in columns], list(zip(*map(table.cells, columns), strict=True))
    flags = [list(map(as_flag, row)) for row in rows]
    bad = next(((i, row.index(None)) for i, row in enumerate(flags) if None in row), None)
    if not isinstance(target, (Category, MultiCategory)) and (target is not None or bad):
        target, numbers = target or Number(), np.stack(list(map(table.numbers, columns)), 1).tolist()
        return numbers, target.named(titles) if type(target) is Number else target
    if bad:
        raise ValueError(f"{table.place(bad[0])}: {rows[bad[0]][bad[1]]!r} should be 1 or 0.")
    named = [[title for title, flag in zip(titles, row, strict=True) if flag] for row in flags]
    return named, (target or MultiCategory()).named(titles)


def _tags(cell: Any, delimiter: str | None) -> Any:
    return [tag.strip() for tag in str(cell).split(delimiter) if tag.strip()] if isinstance(cell, _SCALARS) else cell


def _without_exponent(cell: str) -> str:
    """A spreadsheet may save some of the classes 0 and 1 as 0.00E+00."""
    is_whole = _SCIENTIFIC.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer()
    return str(int(value)) if is_whole else cell


def _numeric_kind(table: Table, cells: list[str], tabular: bool) -> Target | None:
    numeric, what = list(filter(NUMERIC.fullmatch, cells)), f"The labels in {table.source}"
    # Not all of them: a column of amounts with an "n/a" in it must not turn into classes.
    if len(numeric) <= len(cells) / 2:
        return None
    if all(map(_WHOLE.fullmatch, numeric)):
        values = list(map(int, numeric))
        if not (tabular and len(set(values)) > _MOST_SCATTERED_CLASSES):
            check_they_are_classes(values, what)
        return None if look_like_classes(values) else Number()
    whole = all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in numeric) and len(set(numeric)) <= len(numeric) / 2
    if whole and look_like_classes([int(re.split("[.,]", cell)[0]) for cell in numeric]):
        raise ValueError(f"{what} are whole numbers written with a decimal point, such as {numeric[0]}. {ADVICE}")
    if not (tabular or table.decimal) and (cell := next((cell for cell in numeric if "," in cell), None)):
        raise ValueError(
            f"{table.place(cells.index(cell))}: {cell!r} may be a number or several labels. Pass its decimal mark, as "
            "decimal=',' or decimal='.'; or label_delim=','."
        )
    return Number()
