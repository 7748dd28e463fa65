"""The one reader of tables, for images, text and tabular data: a CSV file or a DataFrame, column by column."""

import copy
import csv
import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from learnkit.data.splits import Array, Splits, check_aligned, given_split
from learnkit.data.tables.csv_file import Clues, read_csv
from learnkit.data.targets.kinds import brief
from learnkit.data.targets.labels import SPREADSHEET_ERRORS

Column = int | str
"""A heading, in any letter case; or a position, unless a DataFrame has numbers as headings."""

LABEL_HEADINGS = ("label", "labels", "class", "category", "tags", "target")

_FLAGS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_PARTS = {"valid": True, "val": True, "validation": True, "train": False, "training": False}
_NUMBER = re.compile(r"[-+]?((?=\.?\d)(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_TO_DOTS = {".": str.maketrans("−", "-"), ",": str.maketrans("−,.", "-.,")}


class _Position(int):
    """A column's place, even in a DataFrame whose headings are numbers."""


@dataclass(frozen=True)
class Table:
    """A DataFrame, which for a file is indexed by line number.

    reading: how it was read, as JSON, for `read_table(like=)`. `numbers` adds the format of each column that it reads.
    """

    source: str
    frame: Any
    index: Any  # That of the user's DataFrame, or None for a file.
    reading: dict[str, Any]
    decimal: str | None = None

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def header(self) -> list[str]:
        return [str(name) for name in self.frame.columns]

    def row(self, i: int) -> str:
        return f"{'line' if self.index is None else 'row'} {self.frame.index[i]}"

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
            found = [at for at, title in enumerate(self.header) if title == column]
            found = found or [at for at, title in enumerate(self.header) if _folded(title) == _folded(column)]
        if len(found) != 1:
            how_many = "more than one" if found else "no"
            raise ValueError(f"{self.source} has {how_many} column {column!r}; it has {brief(self.header)}.")
        return _Position(found[0])

    @property
    def _has_numbers_as_headings(self) -> bool:
        return self.index is not None and any(isinstance(name, Integral) for name in self.frame.columns)

    def title(self, column: Column) -> str:
        return self.header[self.position(column)]

    def series(self, column: Column) -> Any:
        return self.frame.iloc[:, int(self.position(column))]

    def texts(self, column: Column) -> list[Any]:
        """The cells as they are, with "" for a missing one."""
        values = self.series(column)
        return ["" if missing else cell for cell, missing in zip(values.tolist(), values.isna().tolist(), strict=True)]

    def cells(self, column: Column) -> list[Any]:
        """As `texts`, without the spaces around a cell."""
        return [cell.strip() if isinstance(cell, str) else cell for cell in self.texts(column)]

    def distinct(self, column: Column) -> tuple[Array, Iterator[str]]:
        """Each row's place among the column's values, and those as text. The last is "", for missing ones."""
        try:
            places, values = pd.factorize(self.series(column))
        except (TypeError, NotImplementedError):
            raise TypeError(
                f"The column {self.title(column)!r} holds lists or dicts. Give each value a column."
            ) from None
        return places % (len(values) + 1), (str(value).strip() for part in (values, [""]) for value in part)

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

    def numbers(self, column: Column, advice: str = "", blanks: Collection[str] = SPREADSHEET_ERRORS) -> Array:
        """float64, with NaN where a cell is empty or, in capitals, among `blanks`.

        The decimal mark is the one under which all of the column's cells are numbers. If both fit, and give other
        values, it is what that mark meant in the training data; or else a dot, unless the delimiter suggests a comma.
        """
        title, values = self.title(column), self.series(column)
        formats = self.reading["formats"].setdefault(title, {})
        if values.dtype.kind in "biuf":
            formats["."] = "."
            return np.array(values.to_numpy(dtype=np.float64, na_value=np.nan))
        places, given = self.distinct(column)
        texts = ["" if text.upper() in blanks else text for text in given]
        by_mark = {mark: [as_number(text, mark) for text in texts] for mark in self.decimal or ".,"}
        decimal, used = min(by_mark, key=lambda mark: by_mark[mark].count(None)), {*"".join(texts)} & {*".,"}
        if None in by_mark[decimal]:
            i = by_mark[decimal].index(None)
            raise ValueError(
                f"{self.place(int(np.argmax(places == i)))}: {texts[i]!r} is not a plain number. Write those in the "
                f"column {title!r} with no unit, and with {decimal!r} as their decimal mark. {advice}".strip()
            )
        if used and not self.decimal and not any(None in found for found in by_mark.values()):
            known = formats if self.reading["delimiter"] in (";", "\t") else {".": ".", **formats}
            if doubts := sorted(used - known.keys()):
                i = next(i for i, text in enumerate(texts) if doubts[0] in text)
                raise ValueError(
                    f"{self.place(int(np.argmax(places == i)))}: the {'dot' if doubts[0] == '.' else 'comma'} in "
                    f"{texts[i]!r} could mark thousands or a fraction. Pass the decimal mark: decimal=',' or "
                    "decimal='.'. Read a test file with pd.read_csv(decimal=, thousands=), and pass the DataFrame."
                )
            decimal = known[min(used)]
        formats |= dict.fromkeys(used, decimal)
        return np.array(by_mark[decimal])[places]

    def groups(self, groups: Any) -> Any:
        """The option `groups=`, which is a column or a value for each row, as the latter."""
        check_aligned(groups, self.index, "groups")
        return self.cells(groups) if isinstance(groups, (Integral, str)) else groups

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


def as_number(text: str, decimal: str = ".") -> float | None:
    """NaN for an empty text, and None for one that is not a number. The other mark may part thousands."""
    text = text.translate(_TO_DOTS[decimal])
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
    as_text: Iterable[Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    like: Mapping[str, Any] | None = None,
) -> Table:
    """Read a DataFrame, a `datasets.Dataset`, or the CSV file at a path.

    columns, headings, is_data: the columns that the user named, the headings that are usual, and a test for cells that
        cannot be headings. They tell a file's header from a title or a row.
    as_text: the columns of a file that must stay text, by default all. pandas parses the numbers in the others.
    like: the training table's `reading`, for a test table.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is '.' or ','; got {decimal!r}.")
    reading = {"delimiter": None, "encoding": encoding, "header": True, "formats": {}} | copy.deepcopy(dict(like or {}))
    if not isinstance(source, (str, os.PathLike)):
        if not isinstance(frame := as_table(source), pd.DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, but got a {type(source).__name__}.")
        # Columns that are added or dropped later do not reach the copy.
        table = Table("the DataFrame", frame.copy(deep=False), frame.index, reading | {"delimiter": None}, decimal)
    else:
        named = {_folded(name) for name in columns if isinstance(name, str) and reading["header"]}
        clues = Clues(named, {*headings, *LABEL_HEADINGS}, is_data)
        has_commas = decimal == "," or any("," in marks.values() for marks in reading["formats"].values())
        as_text = None if as_text is None or has_commas else [_folded(c) if isinstance(c, str) else c for c in as_text]
        marks = delimiter or f"{reading['delimiter'] or ''},;\t|"
        frame, delimiter = _read_file(source, reading["encoding"], marks, clues, as_text)
        reading["formats"] = reading["formats"] if delimiter == reading["delimiter"] else {}
        reading |= {"delimiter": delimiter, "header": isinstance(frame.columns[0], str)}
        table = Table(str(source), frame, None, reading, decimal)
    if not len(table):
        raise ValueError(f"There are no rows in {table.source}.")
    return table


def _read_file(path: Any, encoding: str, *options: Any) -> tuple[Any, str]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with open(path, encoding=encoding, newline="") as file:
            return read_csv(file, *options)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or give from_csv its encoding, such as "
            "encoding='cp1252'. A test file needs the encoding of the training file."
        ) from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is not CSV. Below its header: {error}") from error
    finally:
        csv.field_size_limit(limit)


def _folded(heading: str) -> str:
    return unicodedata.normalize("NFC", heading).casefold()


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
