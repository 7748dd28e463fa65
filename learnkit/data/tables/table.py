"""The one reader of tables, for images, text and tabular data: a CSV file or a DataFrame, column by column."""

import copy
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import repeat, takewhile
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from learnkit._utils.notices import say
from learnkit.data.splits import Array, Splits, check_aligned, given_split
from learnkit.data.tables.csv_file import Clues, check_not_utf8, empty_lines, folded, read_csv
from learnkit.data.targets.kinds import brief
from learnkit.data.targets.labels import SPREADSHEET_ERRORS

Column = int | str
"""A heading, in any letter case; or a position, unless a DataFrame has numbers as headings."""

LABEL_HEADINGS = ("label", "labels", "class", "category", "tags", "target")

_FLAGS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_PARTS = {"valid": True, "val": True, "validation": True, "train": False, "training": False}
_NUMBER = re.compile(r"[-+]?((?=\.?\d)(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_TO_DOTS = {".": str.maketrans("−", "-"), ",": str.maketrans("−,.", "-.,")}


@dataclass(frozen=True)
class Table:
    """A DataFrame. That of a file holds text, and is indexed by line number."""

    source: str
    frame: Any
    header: list[str]
    index: Any  # That of the user's DataFrame, or None for a file.
    reading: dict[str, Any]  # As JSON, for `read_table(like=)`. `numbers` adds the format of each column that it reads.
    decimal: str | None
    _parsed: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def row(self, i: int) -> str:
        return f"{'line' if self.index is None else 'row'} {self.frame.index[i]}"

    def place(self, i: int) -> str:
        """Where row `i` is, for a message."""
        return f"{self.source}, {self.row(i)}"

    def title(self, column: Column) -> str:
        """The column's heading, as the table spells it."""
        is_position = isinstance(column, Integral) and -len(self.header) <= int(column) < len(self.header)
        if is_position and (self.index is None or not any(isinstance(name, Integral) for name in self.frame)):
            column = self.header[int(column)]
        found = [title for title in self.header if title == str(column)]
        found = found or [title for title in self.header if folded(title) == folded(str(column))]
        if len(found) != 1:
            how_many = "more than one" if found else "no"
            raise ValueError(f"{self.source} has {how_many} column {column!r}; it has {brief(self.header)}.")
        return found[0]

    def series(self, column: Column) -> Any:
        return self.frame.iloc[:, self.header.index(self.title(column))]

    def texts(self, column: Column) -> list[Any]:
        """The cells as they are, with "" for a missing one."""
        values = self.series(column)
        return ["" if missing else cell for cell, missing in zip(values.tolist(), values.isna().tolist(), strict=True)]

    def cells(self, column: Column) -> list[Any]:
        """As `texts`, without the spaces around a cell."""
        return list(map(_stripped, self.texts(column)))

    def distinct(self, column: Column) -> tuple[Array, Iterator[Any]]:
        """Each row's place among the column's values, and those. The last is "", for missing ones."""
        try:
            places, values = pd.factorize(self.series(column))
        except (TypeError, NotImplementedError):
            raise TypeError(f"The column {column!r} holds lists or dicts. Give each value a column.") from None
        return places % (len(values) + 1), map(_stripped, [*values.tolist(), ""])

    def pick(self, option: str, headings: Collection[str], taken: Iterable[Column | None]) -> str:
        """The column with one of these headings, or else the only one that is not `taken`."""
        used = {self.title(column) for column in taken if column is not None}
        free = [title for title in self.header if title not in used]
        # Not the row numbers that pandas writes under an empty heading.
        found = [title for title in free if title.casefold() in headings] or list(filter(None, free)) or free
        if not found:
            raise ValueError(f"{self.source} has only the columns {self.header}, and needs another for {option}.")
        if len(found) > 1:
            raise ValueError(f"In {self.source}, {option} could be any of the columns {brief(found)}. Pass {option}=.")
        return found[0]

    def numbers(self, column: Column, advice: str = "", blanks: Collection[str] = SPREADSHEET_ERRORS) -> Array:
        """float64, with NaN where a cell is empty or, in capitals, among `blanks`.

        The decimal mark is the one under which all cells are numbers. If both fit, as in 1.200, it is what that mark
        meant in this column of the training data; or else a dot, unless decimal commas are likely.
        """
        title, values = self.title(column), self.series(column)
        marks = self.reading["formats"].setdefault(title, {})
        if values.dtype.kind in "biuf":
            marks["."] = "."
            return np.array(values.to_numpy(dtype=np.float64, na_value=np.nan))
        if title in self._parsed:
            return self._parsed[title]
        places, given = self.distinct(column)
        cells = ["" if str(cell).upper() in blanks else cell for cell in given]
        by_mark = {
            mark: list(takewhile(lambda number: number is not None, map(as_number, cells, repeat(mark))))
            for mark in self.decimal or ".,"
        }
        fitting = [mark for mark in by_mark if len(by_mark[mark]) == len(cells)]
        if not fitting:
            i = max(map(len, by_mark.values()))
            raise ValueError(
                f"{self.place(places.tolist().index(i))}: {cells[i]!r} is not a plain number. Write those in the "
                f"column {title!r} with no unit, and all with the same decimal mark. {advice}".strip()
            )
        used = {*".,"}.intersection("".join(cell for cell in cells if isinstance(cell, str)))
        commas_likely = self.reading["delimiter"] in (";", "\t") or self.reading["decimal"] == ","
        known = marks if commas_likely else {".": ".", **marks}
        if len(fitting) > 1 and (mark := min(used - known.keys(), default=None)):
            i = next(i for i, cell in enumerate(cells) if mark in str(cell))
            raise ValueError(
                f"{self.place(places.tolist().index(i))}: the {'dot' if mark == '.' else 'comma'} in {cells[i]!r} "
                "could mark thousands or a fraction. Pass the decimal mark: decimal=',' or decimal='.'. For "
                "prediction, pass numbers rather than text, as pd.read_csv(decimal=, thousands=) gives."
            )
        decimal = known[min(used)] if len(fitting) > 1 and used else fitting[0]
        marks |= dict.fromkeys(used, decimal)
        return self._parsed.setdefault(title, np.array(by_mark[decimal])[places])

    def groups(self, groups: Any) -> Any:
        """The option `groups=`, which is a column or a value for each row, as the latter."""
        check_aligned(groups, self.index, "groups")
        return self.cells(groups) if isinstance(groups, Column) else groups

    def split(self, valid: Any, valid_col: Column | None, weights: Any = None) -> Splits | None:
        """The split that `valid` or `valid_col` asks for, if any. Refuses `weights` whose rows are in another order."""
        check_aligned(weights, self.index, "weights")
        if valid_col is None:
            return None if valid is None else given_split(valid, len(self), self.index)
        if valid is not None:
            raise ValueError("Pass valid= or valid_col=, not both.")
        cells = self.cells(valid_col)
        flags = [_PARTS.get(str(cell).lower(), as_flag(cell)) for cell in cells]
        if None in flags:
            raise ValueError(
                f"{self.place(flags.index(None))}: {cells[flags.index(None)]!r} should be 1 or 0, or valid or train. "
                f"If the column holds folds, pick one: valid=df[{self.title(valid_col)!r}] == 0."
            )
        return given_split(flags, len(self))


def _stripped(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def as_number(cell: Any, decimal: str = ".") -> float | None:
    """NaN for an empty cell, and None for one that is not a number. The other mark may part thousands."""
    if not isinstance(cell, str) and isinstance(cell, (Real, Decimal)):  # The first check is much the quicker.
        return float(cell)
    text = str(cell).translate(_TO_DOTS[decimal])
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) else None if text else math.nan


def as_flag(cell: Any) -> bool | None:
    """None for a cell that says neither yes nor no."""
    word = str(cell).lower()
    return _FLAGS[word] if word in _FLAGS else {0.0: False, 1.0: True}.get(as_number(word))  # type: ignore[arg-type]


def read_table(
    source: Any,
    columns: Iterable[Any] = (),
    *,
    headings: Collection[str] = (),
    is_data: Callable[[str], bool] = lambda cell: False,
    numbers: bool = False,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    like: Mapping[str, Any] | None = None,
) -> Table:
    """Read a DataFrame, a `datasets.Dataset`, or the CSV file at a path.

    columns, headings, is_data: the `Clues` to a file's header.
    numbers: let pandas parse a file's plain numbers, which is faster.
    like: the training table's `reading`, for a test table.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is '.' or ','; got {decimal!r}.")
    then: dict[str, Any] = {"delimiter": None, "decimal": decimal, "encoding": encoding, "header": True, "formats": {}}
    then |= copy.deepcopy(like or {})
    if isinstance(source, (str, os.PathLike)):
        if like:
            check_not_utf8(source, then["encoding"])
        named = {folded(name) for name in columns if isinstance(name, str) and then["header"]}
        clues = Clues(named, {*headings, *LABEL_HEADINGS}, is_data)
        marks, numbers = delimiter or f"{then['delimiter'] or ''},;\t|", numbers and then["decimal"] != ","
        frame, delimiter = read_csv(source, then["encoding"], marks, clues, numbers)
        if (empty := empty_lines(frame)) and like is not None:
            say(f"The empty lines {brief(empty)} of {source} get no prediction. To keep them, pass a DataFrame.")
        if like and delimiter != then["delimiter"]:  # Another program wrote this file.
            then |= {"decimal": None, "formats": {}}
        now: dict[str, Any] = {"delimiter": delimiter, "header": isinstance(frame.columns[0], str)}
        frame, name, index = frame.drop(empty), str(source), None
    elif isinstance(frame := as_table(source), pd.DataFrame):
        frame = frame.copy(deep=False)  # Columns that are added or dropped later do not reach it.
        name, index, now = "the DataFrame", frame.index, {"delimiter": None}
    else:
        raise TypeError(f"Expected a pandas DataFrame, but got a {type(source).__name__}.")
    if not len(frame):
        raise ValueError(f"There are no rows in {name}.")
    # Text in a DataFrame need not be written as the training file was.
    decimal = decimal or (then["decimal"] if now["delimiter"] == then["delimiter"] else None)
    return Table(name, frame, list(map(str, frame.columns)), index, then | now, decimal)


def as_table(items: Any) -> Any:
    """A `datasets.Dataset` as a DataFrame, with the names of its classes. Anything else stays as it is."""
    if not (hasattr(items, "to_pandas") and hasattr(items, "features")):
        return items
    frame = items.to_pandas()
    for column, feature in items.features.items():
        if hasattr(feature, "int2str"):
            frame[column] = frame[column].map(dict(enumerate(feature.names)))
    return frame


def listed(columns: Column | Iterable[Column] | None) -> list[Column]:
    """An option that takes a column or several."""
    return [] if columns is None else [columns] if isinstance(columns, (int, Integral, str)) else list(columns)
