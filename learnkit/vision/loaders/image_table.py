"""The images that a table lists, and their labels."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from learnkit.data import Boxes, Target
from learnkit.data.splits import Splits, given_split
from learnkit.data.tables.label_columns import as_class, labels_in
from learnkit.data.tables.table import Column, Table
from learnkit.data.targets.labels import check_spelling
from learnkit.vision.files import FileIndex, first_few

NAME_HEADINGS = ("name", "file", "filename", "fname", "image", "image_id", "id", "path")
_SAMPLE = 200


def check_no_images(table: Table, fn_col: Column | None) -> None:
    """Otherwise another column, such as that of the class numbers, could be taken for the files' names."""
    for title, cell in table.frame.iloc[0].items():
        is_image = isinstance(cell, Image.Image | bytes) or (isinstance(cell, dict) and "bytes" in cell)
        if is_image and (fn_col is None or table.title(fn_col) == str(title)):
            raise TypeError(
                f"The column {title!r} holds images, not file names. Use from_lists(images, labels), or pass a "
                f"datasets.Dataset after .cast_column({title!r}, datasets.Image()). If another column names the "
                "files, pass it as fn_col=."
            )


def names_column(table: Table, images: FileIndex) -> str:
    """The column that names the most files. In a tie, one with a heading beats the row numbers that pandas writes."""

    def score(title: str) -> tuple[int, bool, bool]:
        found = sum(bool(images.matches(name)) for name in set(map(str, table.cells(title)[:_SAMPLE])))
        return found, title.casefold() in NAME_HEADINGS, bool(title)

    return max([title for title in table.header if table.header.count(title) == 1] or table.header, key=score)


def files_in(table: Table, column: Column, images: FileIndex, suffix: str) -> list[str]:
    """Each row's file, relative to the folder."""
    files, missing = [], []
    for i, cell in enumerate(table.cells(column)):
        found = images.matches(f"{cell}{suffix}")
        if len(found) > 1:
            raise ValueError(
                f"{table.place(i)}: {cell!r} could be any of {first_few(found)}. Write the name in full, or say "
                "which are meant with folder= or suff=."
            )
        files += found
        if not found:
            missing.append(f"{cell!r} ({table.row(i)})")
    if missing:
        raise FileNotFoundError(
            f"There are images in {table.source} that are not under {images.folder}: {first_few(missing)}. The files "
            f"there have names like {images.names[0]!r}. Add the files or remove the rows; if the column of names is "
            f"not {table.title(column)!r}, or that is a title above the header, pass the column's heading as fn_col=."
        )
    return files


def check_unique(table: Table, files: list[str]) -> None:
    """Twice in the data, an image could be both trained on and validated on."""
    first: dict[str, int] = {}
    for i, file in enumerate(files):
        if first.setdefault(file, i) != i:
            raise ValueError(
                f"{table.place(i)} lists {file} again, after {table.row(first[file])}. Keep one row for each image. "
                "For several labels, put them in one cell and pass label_delim=; to draw an image more often, pass "
                "weights=; for a row for each box, pass target=Boxes()."
            )


def image_labels(
    table: Table, columns: Sequence[Column], label_delim: str | None, target: Target | None, has_vocab: bool
) -> tuple[list[Any], Target | None]:
    """Each row's label, and the kind of target where the table shows it."""
    if target is not None and target.kind == "points":
        return _coordinates(table, columns), target
    if target is not None and target.kind in ("mask", "picture"):
        return table.cells(columns[0]), target
    return labels_in(table, columns, label_delim, target, has_vocab)


def boxes_by_image(
    table: Table, files: list[str], columns: list[Column], target: Boxes, splits: Splits | None
) -> tuple[list[str], list[Any], Splits | None]:
    """From a row for each box to each image's file and label. A row with no coordinates is an image with no box."""
    if len(columns) not in (1, 2, 4, 5):
        raise ValueError("For boxes, label_col lists the four columns of coordinates, and then that of the class.")
    where = columns[: 4 if len(columns) > 2 else 1]
    if target.format == "xyxy" and re.fullmatch(r"(.*_)?(h|height)", table.title(where[-1]).lower()):
        raise ValueError("The columns hold a width and a height. Pass target=Boxes(format='xywh'), or 'cxcywh'.")
    names = table.cells(columns[-1]) if len(columns) > len(where) else ["object"] * len(table)
    check_spelling(names, table.place)
    rows, coordinates = defaultdict(list), _coordinates(table, where)
    for i, file in enumerate(files):
        rows[file].append(i)
    labels = []
    for own in rows.values():
        boxed = [i for i in own if not all(map(math.isnan, coordinates[i]))]
        if unnamed := [i for i in boxed if names[i] == ""]:
            raise ValueError(f"{table.place(unnamed[0])} has a box but no class.")
        labels.append(([coordinates[i] for i in boxed], [as_class(names[i]) for i in boxed]))
    return list(rows), labels, splits and _by_image(splits, rows, len(table))


def largest_by_image(files: list[str], weights: Any) -> list[float]:
    """From a weight for each box."""
    largest: dict[str, float] = {}
    for file, weight in zip(files, weights, strict=True):
        largest[file] = max(weight, largest.get(file, weight))
    return list(largest.values())


def _by_image(splits: Splits, rows: dict[str, list[int]], n: int) -> Splits:
    held_out = torch.zeros(n, dtype=torch.bool, device="cpu").index_fill_(0, splits[1], True).tolist()
    for file, own in rows.items():
        if len({held_out[i] for i in own}) > 1:
            raise ValueError(f"Some boxes of {file} are for training and some for validation. Split by image.")
    return given_split([held_out[own[0]] for own in rows.values()], len(rows))


def _coordinates(table: Table, columns: Sequence[Column]) -> list[Any]:
    """From a column for each number, or from one column of lists, which a file holds as text."""
    if len(columns) > 1:
        return [list(row) for row in zip(*(table.numbers(column).tolist() for column in columns), strict=True)]
    found = []
    for i, cell in enumerate(table.cells(columns[0])):
        try:
            found.append(json.loads(cell or "[]") if isinstance(cell, str) else list(cell))
        except (TypeError, ValueError):
            raise ValueError(f"{table.place(i)}: expected coordinates such as [10, 20], but got {cell!r}.") from None
    return found
