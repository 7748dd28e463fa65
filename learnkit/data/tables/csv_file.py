"""A CSV file as a DataFrame. The first lines show the delimiter and the header, and pandas reads the rows."""

import codecs
import csv
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from learnkit._utils.notices import say
from learnkit.data.targets.kinds import brief

Row = list[str]

_SAMPLE, _MOST_TITLE_LINES, _MOST_WIDE_TITLES = 1000, 20, 3
_PLAIN = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|NA)?")
_SURE_FRACTION = re.compile(r"\.\d\d?$|\.\d{4}|^-?0\.")
_LEADING_ZERO = r"0(?<![\w.:/+-]0)\d+(?![\w:/-])"  # A literal comes first, which makes the search quick.
_MOST_CLASSES = 100  # In the sample. Fewer different fractions may be names, as the versions 1.1 and 1.10 are.


class Clues(NamedTuple):
    """What tells a header from a title or a row. Headings are `folded`."""

    named: Collection[str]  # By the user.
    usual: Collection[str]
    is_data: Callable[[str], bool]  # True of cells that cannot be headings.

    def headings_in(self, row: Row) -> int:
        return sum(name in self.named or name in self.usual for name in map(folded, row))


def folded(heading: str) -> str:
    return unicodedata.normalize("NFC", heading).casefold()


def read_csv(path: Any, encoding: str, delimiters: str, clues: Clues, numbers: bool) -> tuple[Any, str]:
    """The rows, indexed by line number, and which of the `delimiters` they have."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with open(path, encoding=encoding, newline="") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Such a column is read again, as text.
            return _read(file, delimiters, clues, numbers)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or pass encoding= to from_csv. It then holds for "
            "test files too. Read a compressed file or a workbook with pandas, and pass the DataFrame."
        ) from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is not CSV. Below its header: {error}") from error
    finally:
        csv.field_size_limit(limit)


def check_not_utf8(path: Any, encoding: str) -> None:
    """An encoding such as cp1252 reads any bytes, and would turn a UTF-8 test file's accents into other letters."""
    if codecs.lookup(encoding).name.startswith("utf-8") or (data := Path(path).read_bytes()).isascii():
        return
    if data.decode(errors="ignore").encode() == data:
        raise ValueError(
            f"{path} looks like UTF-8, but the training file was read as {encoding}. Read it with "
            "pd.read_csv(file, encoding=), and pass the DataFrame."
        )


def empty_lines(frame: Any) -> list[int]:
    """Those of the rows that hold nothing."""
    alone = frame.iloc[:, 0][frame.iloc[:, 1:].isna().all(axis=1)]
    return [line for line, cell in alone.items() if pd.isna(cell) or not str(cell).strip()]


def _read(file: TextIO, delimiters: str, clues: Clues, numbers: bool) -> tuple[Any, str]:
    head = list(islice(file, _SAMPLE))
    delimiter = max(delimiters, key=lambda mark: _score(list(_rows(head, mark).values()), mark, clues))
    if not (sample := _rows(head, delimiter)):
        raise ValueError(f"{file.name} is empty. It needs a header, and a row for each item.")
    ends, rows = [0, *sample], list(sample.values())
    start, has_header, is_certain = _table_start(rows, clues)
    header: Sequence[Any] = rows[start][: _width(rows[start])] if has_header else range(max(map(_width, rows[start:])))
    if not is_certain:
        say(f"Reading {file.name} from line {ends[start + 1]}, with the headings {brief(list(header))}.")
    first, skipped = head[ends[start + 1] - 1], ends[start + has_header]
    # Spaces after a delimiter are part of a text, unless the first line has them too, or a quoted cell follows one.
    spaced, mark = first.count(f"{delimiter} ") == first.count(delimiter) > 0, re.escape(delimiter)
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced or _holds(file, rf'{mark} +"[^"{mark}\r\n]')}
    lines, quoting = _line_numbers(file, skipped, dialect)
    body, columns = rows[start + has_header :], range(len(header) if numbers else 0)
    plain = {at: kind for at in columns if (kind := _plain_kind([row[at] for row in body if row[at:]], delimiter))}
    if int in plain.values() and _holds(file, _LEADING_ZERO):
        plain = {at: kind for at, kind in plain.items() if kind is float}
    # There is a spare column, since pandas does not always notice a cell too many.
    frame = _parse(file, skipped, max(map(len, rows[start:])) + 1, plain, {**dialect, "quoting": quoting})
    frame.index = lines or range(skipped + 1, skipped + 1 + len(frame))
    beyond = frame.iloc[:, len(header) :].dropna(how="all").replace(r"^\s+$", None, regex=True)
    if len(long := beyond.dropna(how="all")):
        raise ValueError(
            f"{file.name}, line {long.index[0]} has {long.iloc[0].last_valid_index() + 1} cells, but there are "
            f"{len(header)} columns. Put quotes around a cell that holds the delimiter, and give every column a name."
        )
    return frame.iloc[:, : len(header)].set_axis(header, axis=1), delimiter


def _parse(file: TextIO, skipped: int, width: int, plain: dict[int, type], dialect: dict[str, Any]) -> Any:
    """Every column is text, but for the `plain` ones that hold only numbers to the end of the file."""
    try:
        frame = pd.read_csv(
            _after(file, skipped),
            names=range(width),
            index_col=False,
            dtype={at: str for at in range(width) if at not in plain},
            dtype_backend="numpy_nullable",
            na_values={at: ["", "NA"] if plain.get(at) is float else [""] for at in range(width)},
            keep_default_na=False,
            skip_blank_lines=False,
            **dialect,
        )
    except pd.errors.ParserError:
        if (widest := max(map(len, csv.reader(_after(file, skipped), **dialect)))) <= width:
            raise
        return _parse(file, skipped, widest, plain, dialect)
    numeric = {at: kind for at, kind in plain.items() if frame[at].dtype.kind in "iuf"}
    return frame if numeric == plain else _parse(file, skipped, width, numeric, dialect)


def _rows(lines: list[str], delimiter: str) -> dict[int, Row]:
    """Those that hold anything, by the number of their last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


def _width(row: Row) -> int:
    return max(at + 1 for at, cell in enumerate(row) if cell)


def _score(rows: list[Row], delimiter: str, clues: Clues) -> tuple[float, ...]:
    """csv.Sniffer is misled by titles, by lists of labels and by decimal commas."""
    top, (width, n_rows) = rows[:_MOST_TITLE_LINES], Counter(map(len, rows or [[]])).most_common(1)[0]
    data = sum(len(row) > 1 and any(map(clues.is_data, row)) for row in top)
    headings = [clues.headings_in(row) for row, below in pairwise([*top, *top[-1:]]) if len(row) == len(below)]
    return data, max(headings, default=0), width > 1, n_rows / max(len(rows), 1), (delimiter == ",") == (width == 1)


def _table_start(rows: list[Row], clues: Clues) -> tuple[int, bool, bool]:
    """The first row below any title; whether it is a header; and whether no row of data can have been passed over."""
    widths = list(map(_width, rows))
    least = min(2, max(widths))
    usual = Counter(width for width in widths if width >= least).most_common(1)[0][0]
    first = next(i for i, row in enumerate(rows) if widths[i] >= usual or any(map(clues.is_data, row)))
    # A title can be as wide as the table, as "Birds, spring 2024" is. A known heading settles it.
    known = {i: clues.headings_in(row) for i, row in enumerate(rows[: first + _MOST_WIDE_TITLES + 1])}
    headers = [i for i in known if (known[i] or i == first) and widths[i] >= least and _is_header(rows[i:], clues)]
    if not headers:
        # Rows of data may end in empty cells.
        first = next((i for i in range(first) if widths[i] >= least and len(rows[i]) >= usual), first)
        return first, False, first == 0
    start = max(headers, key=lambda i: (known[i], i >= first))
    return start, True, known[start] > 0 and start <= first


def _is_header(rows: list[Row], clues: Clues) -> bool:
    """Whether the first row is one. A heading does not come again in its column, as it is or with other digits."""
    if any(map(clues.is_data, rows[0])):
        return False
    if any(folded(cell) in clues.named for cell in rows[0]):
        return True
    n_alike = 0
    for at, cell in enumerate(rows[0]):
        form = re.compile(re.sub(r"\d+", r"\\d+", re.escape(cell)))
        n_again = sum(bool(cell and form.fullmatch(row[at])) for row in rows[1:] if at < len(row))
        n_alike += n_again > (cell.casefold() in clues.usual)  # One text may well be just "review".
    return n_alike < max(1, clues.headings_in(rows[0]))


def _line_numbers(file: TextIO, skipped: int, dialect: dict[str, Any]) -> tuple[list[int], Any]:
    """Where each row starts, if cells may span lines; and the quoting. In pandas a stray quote would swallow rows."""
    is_tsv = dialect["delimiter"] == "\t"
    if not any(line.count('"') % 2 or (is_tsv and '"' in line) for line in _after(file, skipped)):
        return [], csv.QUOTE_MINIMAL
    reader, starts = csv.reader(_after(file, skipped), strict=True, **dialect), [skipped + 1]
    try:
        for row in reader:
            start, end = starts[-1], skipped + reader.line_num
            if is_tsv and 0 < (end - start) * (len(row) - 1) == sum(cell.count("\t") for cell in row):
                raise ValueError(
                    f"{file.name}, lines {start} to {end} may be rows with stray quotes, or one quoted cell. Read it "
                    "with pd.read_csv(file, sep='\\t'), adding quoting=3 if they are rows, and pass the DataFrame."
                )
            starts.append(end + 1)
    except csv.Error as error:
        if is_tsv:  # Many programs write tabs between cells, and quote nothing.
            return [], csv.QUOTE_NONE
        raise ValueError(f"{file.name}, line {starts[-1]} is not CSV: {error}. Look for an unclosed quote.") from None
    return starts[:-1], csv.QUOTE_MINIMAL


def _plain_kind(cells: Row, delimiter: str) -> type | None:
    """int or float, for numbers that pandas can parse with no doubt about their dots."""
    if not all(map(_PLAIN.fullmatch, cells)):
        return None
    if any("." in cell for cell in cells):
        return float if len(set(cells)) > _MOST_CLASSES and any(map(_SURE_FRACTION.search, cells)) else None
    return int if delimiter == "," and any(cells) and "NA" not in cells else None


def _holds(file: TextIO, pattern: str) -> bool:
    file.seek(0)
    return any(re.search(pattern, text) for text in iter(lambda: file.read(2**20) + file.readline(), ""))


def _after(file: TextIO, n_lines: int) -> TextIO:
    file.seek(0)
    for _ in range(n_lines):
        file.readline()
    return file
