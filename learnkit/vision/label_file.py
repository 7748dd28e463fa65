"""Reading a spreadsheet of file names and labels."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from pathlib import Path

from learnkit.vision.files import FileIndex, first_few, has_image_suffix, nfc

Column = int | str
_LABEL_HEADINGS = ("label", "labels", "class", "category", "tags", "target")
_NAME_HEADINGS = ("name", "file", "filename", "fname", "image", "image_id", "id", "path")
_Lines = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    where: str
    file: str
    cells: list[str]


@dataclass(frozen=True)
class LabelFile:
    """The rows of a CSV file below its header, each matched to an image."""

    path: Path
    header: list[str]
    rows: list[Row]
    names_at: int

    def label_column(self, valid_col: Column | None = None) -> int:
        """The column with a heading such as "label", or else the only one that could hold the labels."""
        taken = {self.names_at} | (set() if valid_col is None else {_position(self.path, self.header, valid_col)})
        free = [at for at in range(len(self.header)) if at not in taken and at - len(self.header) not in taken]
        headed = [at for at in free if self.header[at].casefold() in _LABEL_HEADINGS]
        # Not the row numbers that pandas writes under an empty heading.
        found = headed or [at for at in free if self.header[at]] or free
        if not found:
            raise ValueError(f"{self.path} has file names but no column of labels. Add one.")
        if len(found) > 1:
            raise ValueError(
                f"{self.path} could have its labels in any of the columns {[self.header[at] for at in found]}. Pass "
                "label_col= with one, or with a list of those that hold a 1 or a 0 for each class, or numbers."
            )
        return found[0]

    def column(self, column: Column) -> list[str]:
        at = _position(self.path, self.header, column)
        for row in self.rows:
            if "\n" in row.cells[at]:  # It has swallowed the rows below it.
                raise ValueError(f"{row.where} ends a label that spans several lines. Look for an unclosed quote.")
        return [row.cells[at] for row in self.rows]

    def title(self, column: Column) -> str:
        return self.header[_position(self.path, self.header, column)]


def read_label_file(
    path: Path, images: FileIndex, fn_col: Column | None, delimiter: str | None, encoding: str
) -> LabelFile:
    """Read `path`, skipping empty rows and any title above the header. The header itself may be missing."""
    try:
        text = path.read_text(encoding)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no label file {path}.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or pass its encoding, such as encoding='cp1252'."
        ) from error
    # The right delimiter is the one that sets the file names apart; csv.Sniffer is misled by titles and label lists.
    candidates = [_parse(path, text, mark) for mark in delimiter or ",;\t|"]
    lines = max(candidates, key=lambda lines: _delimiter_score(lines[:200], images))
    fn_col = _names_column(lines[:200], images) if fn_col is None else fn_col
    header, lines = _split_header(path, lines, images, fn_col)
    at = _position(path, header, fn_col)
    rows, missing, first_line = [], [], dict[str, int]()
    for number, cells in lines:
        where = f"{path}, line {number}"
        if len(cells) > len(header):
            raise ValueError(
                f"{where} has {len(cells)} cells, but there are {len(header)} columns. "
                "Put quotes around a cell that holds the delimiter, and give every column a name."
            )
        cells = cells + [""] * (len(header) - len(cells))
        found = images.matches(cells[at])
        if len(found) > 1:
            raise ValueError(f"{where}: {cells[at]!r} could be any of {first_few(found)}. Write the name in full.")
        if found:
            # Twice in the data, an image could be both trained on and validated on.
            if first_line.setdefault(found[0], number) != number:
                raise ValueError(
                    f"{where} lists {found[0]} again, after line {first_line[found[0]]}. Keep one row for each image; "
                    "for several labels, put them in one cell and pass label_delim=."
                )
            rows.append(Row(where, found[0], cells))
        else:
            missing.append(f"{cells[at]!r} (line {number})")
    if missing:
        raise FileNotFoundError(
            f"{path} lists images that are not under {images.folder}: {first_few(missing)}. The files there have "
            f"names like {images.names[0]!r}. Add the files or remove the rows; if the column of names is not "
            f"{header[at]!r}, or that is a title above the header, pass the column's heading as fn_col=."
        )
    return LabelFile(path, header, rows, at)


def _parse(path: Path, text: str, delimiter: str) -> _Lines:
    """The rows that hold anything, with their line numbers, and without spaces around cells or empty last cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = []
    try:
        for row in reader:
            cells = [nfc(cell).strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                lines.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}. Look for an unclosed quote.") from error
    return lines


def _delimiter_score(lines: _Lines, images: FileIndex) -> tuple[int, int]:
    tabular = [cells for _, cells in lines if len(cells) > 1]
    return sum(any(map(images.matches, cells)) for cells in tabular), len(tabular)


def _names_column(lines: _Lines, images: FileIndex) -> int:
    """The column that names the most files. In a tie, row numbers under an empty heading lose to a full column."""
    columns = list(zip_longest(*(cells for _, cells in lines if len(cells) > 1), fillvalue=""))
    scores = [(sum(bool(images.matches(cell)) for cell in set(column)), all(column)) for column in columns]
    return scores.index(max(scores)) if scores and max(scores)[0] else 0


def _split_header(path: Path, lines: _Lines, images: FileIndex, fn_col: Column) -> tuple[list[str], _Lines]:
    above = list(takewhile(lambda line: not any(map(images.matches, line[1])), lines[:20]))
    # A title can look like a header or a row, as in "Birds, spring 2024". The usual headings settle it.
    headed = [i for i, (_, cells) in enumerate(above) if len(cells) > 1 and any(map(_is_heading, cells))]
    lines = lines[headed[-1] :] if headed else lines
    for index, (_, cells) in enumerate(lines):
        if isinstance(fn_col, str):
            if fn_col.casefold() not in [cell.casefold() for cell in cells]:
                continue
        elif fn_col < len(cells) and (_names_an_image(cells[fn_col], images) or _has_a_label(lines[index:], fn_col)):
            width = max(len(cells) for _, cells in lines)
            return [str(position) for position in range(width)], lines[index:]
        elif sum(map(bool, cells)) < 2:
            continue
        if index + 1 == len(lines):
            raise ValueError(f"{path} has a header but no rows. List an image and its label on each line.")
        return cells, lines[index + 1 :]
    wanted = f"a column named {fn_col!r}" if isinstance(fn_col, str) else "a column of file names and one of labels"
    raise ValueError(f"{path} needs {wanted}, but starts with {[cells for _, cells in lines[:2]]}.")


def _is_heading(cell: str) -> bool:
    return cell.casefold() in _LABEL_HEADINGS + _NAME_HEADINGS


def _has_a_label(lines: _Lines, fn_col: int) -> bool:
    """Whether the first of these rows shares a label with a later one, and so is no header."""
    (_, first), *rest = lines
    if any(map(_is_heading, first)) or len(first) != 2:
        return False
    at = 1 - fn_col % 2
    return any(cells[at : at + 1] == [first[at]] for _, cells in rest)


def _names_an_image(cell: str, images: FileIndex) -> bool:
    """Also true of a file that is missing, so that a first row is reported rather than taken for the header."""
    return bool(images.matches(cell)) or has_image_suffix(cell) or (" " not in cell and cell[-1:].isdigit())


def _position(path: Path, header: Sequence[str], column: Column) -> int:
    if isinstance(column, int):
        found = [column] if -len(header) <= column < len(header) else []
    else:
        found = [at for at, title in enumerate(header) if title.casefold() == nfc(column).casefold()]
    if len(found) != 1:
        raise ValueError(f"{path} has {'more than one' if found else 'no'} column {column!r}; it has {list(header)}.")
    return found[0]
