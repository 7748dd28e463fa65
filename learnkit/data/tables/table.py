"""The one reader of tables, for images, text and tabular data: a CSV file or a DataFrame, column by column."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from learnkit.data.splits import Splits, check_aligned, given_split
from learnkit.data.tables.csv_file import Line, read_csv
from learnkit.data.targets.kinds import brief

Column = int | str
"""A heading, in any letter case; or a position, unless a DataFrame has numbers as headings."""

LABEL_HEADINGS = ("label", "labels", "class", "category", "tags", "target")
SPREADSHEET_ERRORS = frozenset(("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"))

_YES, _NO = ("true", "yes"), ("false", "no", "")
_PARTS = {"valid": True, "val": True, "validation": True, "train": False, "training": False}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")


class _Position(int):
    """A column's place, even in a DataFrame whose headings are numbers."""


@dataclass(frozen=True)
class Table:
    """A file's cells are text. A DataFrame's keep their types. An empty cell is "" in both."""

    source: str
    header: list[str]
    read: Callable[[int], list[Any]]  # The cells of the column at a position.
    row_names: Sequence[Any]  # Line numbers, or a DataFrame's index.
    delimiter: str | None = None  # None for a DataFrame.
    decimal: str | None = None
    frame: Any = None  # The DataFrame, whose columns of numbers need no reading.

    def __len__(self) -> int:
        return len(self.row_names)

    def row(self, i: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.row_names[i]}"

    def place(self, i: int) -> str:
        """Where row `i` is, for a message."""
        return f"{self.source}, {self.row(i)}"

    @property
    def positions(self) -> list[int]:
        return list(map(_Position, range(len(self.header))))

    def position(self, column: Column) -> int:
        if isinstance(column, Integral) and type(column) is not _Position and self._has_numbers_as_headings:
            column = str(column)
        if isinstance(column, Integral):
            column = int(column)
            found = [column % len(self.header)] if -len(self.header) <= column < len(self.header) else []
        elif not isinstance(column, str):
            raise TypeError(f"Expected one column's heading or position, but got {column!r}.")
        else:
            name = unicodedata.normalize("NFC", column)
            found = [at for at, title in enumerate(self.header) if title == name]
            found = found or [at for at, title in enumerate(self.header) if title.casefold() == name.casefold()]
        if len(found) != 1:
            how_many = "more than one" if found else "no"
            raise ValueError(f"{self.source} has {how_many} column {column!r}; it has {brief(self.header)}.")
        return _Position(found[0])

    @property
    def _has_numbers_as_headings(self) -> bool:
        return self.frame is not None and any(isinstance(name, Integral) for name in self.frame.columns)

    def title(self, column: Column) -> str:
        return self.header[self.position(column)]

    def cells(self, column: Column) -> list[Any]:
        return self.read(self.position(column))

    def pick(self, option: str, headings: Collection[str], taken: Iterable[Column | None]) -> int:
        """The column with one of these headings, or else the only one that is not `taken`."""
        used = {self.position(column) for column in taken if column is not None}
        free = [at for at in self.positions if at not in used]
        headed = [at for at in free if self.header[at].casefold() in headings]
        # Not the row numbers that pandas writes under an empty heading.
        found = headed or [at for at in free if self.header[at]] or free
        if not found:
            raise ValueError(f"{self.source} has only the columns {self.header}, and needs another for {option}.")
        if len(found) > 1:
            names = brief([self.header[at] for at in found])
            raise ValueError(f"In {self.source}, {option} could be any of the columns {names}. Pass {option}=.")
        return found[0]

    def numbers(self, column: Column, advice: str = "") -> list[float]:
        """A column as numbers, with NaN where a cell is empty or holds a spreadsheet's error."""
        cells = self.cells(column)
        self._check_thousands(cells)
        values = [as_number(cell, self.decimal) for cell in cells]
        if None in values:
            i = values.index(None)
            other = "." if self.decimal == "," else ","
            mark = f"If {other!r} is its decimal mark, pass decimal={other!r}. " if other in str(cells[i]) else ""
            raise ValueError(
                f"{self.place(i)}: {cells[i]!r} is not a plain number. {mark}Write the amounts in the column "
                f"{self.title(column)!r} with no unit or thousands separator. {advice}".strip()
            )
        return values  # type: ignore[return-value]

    def _check_thousands(self, cells: list[Any]) -> None:
        """Where cells are not parted by commas, that is often because 1,5 is a fraction and 1.200 is not."""
        dotted = (
            [cell for cell in cells if "." in cell] if self.decimal is None and self.delimiter in (";", "\t") else []
        )
        if dotted and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
            raise ValueError(
                f"{self.place(cells.index(dotted[0]))}: the dot in {dotted[0]!r} could mark thousands or a fraction. "
                "Pass decimal=',' for thousands, or decimal='.' for a fraction."
            )

    def split(self, valid: Any, valid_col: Column | None, weights: Any = None) -> Splits | None:
        """The split that `valid` or `valid_col` asks for, if any. Refuses `weights` whose rows are in another order."""
        check_aligned(weights, None if self.delimiter else self.row_names, "weights")
        if valid_col is None:
            return None if valid is None else given_split(valid, len(self), None if self.delimiter else self.row_names)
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


def as_number(cell: Any, decimal: str | None = None) -> float | None:
    """NaN for a missing value, and None for a cell that is not a number."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Real) else None
    if not cell or cell in SPREADSHEET_ERRORS:
        return math.nan
    text = cell.replace("−", "-")
    if decimal == ",":
        if "." in text and not _DOTTED_THOUSANDS.fullmatch(text):
            return None
        text = text.replace(".", "").replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def as_flag(cell: Any) -> bool | None:
    """None for a cell that says neither yes nor no."""
    word = str(cell).lower()
    return word in _YES if word in _YES + _NO else {0.0: False, 1.0: True}.get(as_number(cell))  # type: ignore[arg-type]


def read_table(
    source: Any,
    columns: Iterable[Any] = (),
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    is_data: Callable[[str], bool] = lambda cell: False,
) -> Table:
    """Read a DataFrame, or the CSV file at a path.

    columns: headings that may be there. With `is_data`, which is true of cells that cannot be headings, they tell a
        file's header from a title above it.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is '.' or ','; got {decimal!r}.")
    if isinstance(source, (str, os.PathLike)):
        headings = {name.casefold() for name in (*columns, *LABEL_HEADINGS) if isinstance(name, str)}
        header, lines, delimiter = read_csv(Path(source), delimiter, encoding, headings, is_data)
        numbers = [number for number, _ in lines]
        return Table(str(source), header, partial(_file_column, lines), numbers, delimiter, decimal)
    if not (hasattr(source, "iloc") and source.ndim == 2):
        raise TypeError(f"Expected a pandas DataFrame, but got a {type(source).__name__}.")
    if not len(source):
        raise ValueError("The DataFrame has no rows.")
    frame = source.copy(deep=False)  # Columns that are added or dropped later do not reach it.
    header = [str(name) for name in frame.columns]
    return Table("the DataFrame", header, partial(_frame_column, frame), frame.index, None, decimal, frame)


def _file_column(lines: list[Line], at: int) -> list[Any]:
    return [cells[at] for _, cells in lines]


def _frame_column(frame: Any, at: int) -> list[Any]:
    column = frame.iloc[:, at]
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return ["" if missing else cell.strip() if isinstance(cell, str) else cell for cell, missing in cells]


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
