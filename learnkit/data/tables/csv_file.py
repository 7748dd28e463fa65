"""The rows of a CSV file as people save it: with any delimiter, empty rows, a title above the header, or no header."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

Line = tuple[int, list[str]]
"""A line's number and its cells."""

_SAMPLE, _MOST_TITLE_LINES = 200, 20


class CsvFile(NamedTuple):
    header: list[str]
    lines: list[Line]
    delimiter: str


def read_csv(
    path: Path, delimiter: str | None, encoding: str, headings: Collection[str], is_data: Callable[[str], bool]
) -> CsvFile:
    """`headings` may be in the header, in lower case. `is_data(cell)` is true of cells that cannot be."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding))
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {path}.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or pass its encoding, such as encoding='cp1252'."
        ) from error

    def score(mark: str) -> tuple[int, bool, int]:
        """csv.Sniffer is misled by titles, by lists of labels and by decimal commas."""
        rows = [cells for _, cells in islice(_parse(path, text, mark), _SAMPLE) if len(cells) > 1]
        headed = any(cell.casefold() in headings for cells in rows[:_MOST_TITLE_LINES] for cell in cells)
        return sum(any(map(is_data, cells)) for cells in rows), headed, _commonest_width(rows)[1]

    delimiter = delimiter or max(",;\t|", key=score)
    header, lines = _split_header(path, list(_parse(path, text, delimiter)), headings, is_data)
    for number, cells in lines:
        if len(cells) > len(header):
            raise ValueError(
                f"{path}, line {number} has {len(cells)} cells, but there are {len(header)} columns. "
                "Put quotes around a cell that holds the delimiter, and give every column a name."
            )
        cells += [""] * (len(header) - len(cells))
    return CsvFile(header, lines, delimiter)


def _parse(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    """The rows that hold anything, without spaces around cells or empty last cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}. Look for an unclosed quote.") from error


def _commonest_width(rows: list[list[str]]) -> tuple[int, int]:
    """That number of cells, and how many rows have it."""
    return Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)


def _split_header(
    path: Path, lines: list[Line], headings: Collection[str], is_data: Callable[[str], bool]
) -> tuple[list[str], list[Line]]:
    if not lines:
        raise ValueError(f"{path} is empty. It needs a header, and a row for each item.")
    sample = [cells for _, cells in lines[:_SAMPLE]]
    least = min(2, max(map(len, sample)))
    above = list(takewhile(lambda cells: not any(map(is_data, cells)), sample[:_MOST_TITLE_LINES]))
    # A title can look like a header or a row, as in "Birds, spring 2024". A known heading settles it.
    known = [sum(cell.casefold() in headings for cell in cells) * (len(cells) >= least) for cells in above]
    if any(known):
        start = known.index(max(known))
    else:
        width = _commonest_width([cells for cells in sample if len(cells) >= least])[0]
        start = next((i for i, cells in enumerate(above) if len(cells) >= width), len(above) % len(sample))
        if start == len(above) or _is_like_the_rest(sample[start], sample[start + 1 :]):
            return [str(position) for position in range(max(len(cells) for _, cells in lines))], lines[start:]
    if start + 1 == len(lines):
        raise ValueError(f"{path} has a header but no rows.")
    return sample[start], lines[start + 1 :]


def _is_like_the_rest(first: list[str], rest: list[list[str]]) -> bool:
    """Whether one of its cells comes again in its column, as it is or with other digits. A heading does not."""

    def form(cell: str) -> str:
        return re.sub(r"\d+", "0", cell)

    return any(cell and form(cell) == form(other) for cells in rest for cell, other in zip(first, cells, strict=False))
