"""The images and labels of Hugging Face's `datasets`. That package is imported only once it is in use."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from learnkit._utils.notices import say
from learnkit.data.tables.table import LABEL_HEADINGS, Column, Table, as_table, listed, read_table
from learnkit.data.targets.kinds import brief
from learnkit.vision.embedded import Embedded, InDataset

_VALID = ("validation", "valid", "val")
_ROWS_AT_ONCE = 1000
_FOR_TEST_SETS = "For a test set, call predict_df(dataset), or test_dl(dataset) without labels."


def is_dataset(data: Any) -> bool:
    """Whether this is a dataset of any kind, or a dict of them."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(is_dataset, data.values()))
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())) or _is_stream(data)


def _is_stream(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def train_and_valid(data: Any, valid: Any, has_split: bool) -> list[Any]:
    """The dataset to train on, and then any for validation. `has_split`: an option says how to split the first."""
    if isinstance(valid, Mapping) or (isinstance(valid, str) and not isinstance(data, Mapping)):
        raise TypeError("valid is one dataset, such as splits['test']; or with a DatasetDict, the name of a split.")
    if not isinstance(data, Mapping):
        return [data, valid] if is_dataset(valid) else [data]
    for name in ("train", *([valid] if isinstance(valid, str) else [])):
        if name not in data:
            raise ValueError(f"There is no split {name!r} among {brief(list(data))}. Pass one split, or two: valid=.")
    if valid is None and not has_split:
        valid = next((name for name in _VALID if name in data), None)
        if valid is None and (others := [name for name in data if name != "train"]):
            say(f"Validating on a part of 'train'. To use the split {others[0]!r}, pass valid={others[0]!r}.")
    return train_and_valid(data["train"], data[valid] if isinstance(valid, str) else valid, has_split)


def image_column(dataset: Any, given: Column | None = None) -> str:
    """The column of images. Raises for a dataset whose rows cannot be read as they are stored."""
    if _is_stream(dataset):
        raise TypeError("A streamed dataset cannot be shuffled or cached by row. Load it without streaming=True.")
    if dataset.format["type"] == "custom":
        raise ValueError("The dataset has a transform, which would not be run. Pass dataset.with_format(None).")
    found = _image_columns(dataset)
    named = dataset.column_names[given] if isinstance(given, int) else given
    if named in found or (named is None and len(found) == 1):
        return str(named or found[0])
    if found:
        raise ValueError(f"The dataset has images in the columns {found}. Say which is the input with fn_col=.")
    raise ValueError(
        f"None of the columns {brief(dataset.column_names)} has the type Image. For a column of paths or bytes, pass "
        "dataset.cast_column(column, datasets.Image())."
    )


def has_images(data: Any) -> bool:
    """False for a dataset that is only a table, such as one of file names."""
    if isinstance(data, Mapping) or _is_stream(data):
        return is_dataset(data)
    return is_dataset(data) and bool(_image_columns(data))


def _image_columns(dataset: Any) -> list[str]:
    return [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]


def images_in(dataset: Any, column: str, prefix: str = "") -> list[str | InDataset]:
    """Each row's file, if it has one. No image is read. `prefix` starts the names of those that have none."""
    import pyarrow.compute as pc

    view, is_plain = dataset.select_columns([column]).with_format("arrow"), dataset.features[column].mode is None
    paths, sizes = [], []
    for start in range(0, len(view), _ROWS_AT_ONCE):
        cells = view[start : start + _ROWS_AT_ONCE].column(0)
        paths += pc.struct_field(cells, "path").to_pylist()
        sizes += pc.binary_length(pc.struct_field(cells, "bytes")).to_pylist()
    counts = Counter(os.path.basename(path) for path in paths if path)

    def image(row: int, path: str | None, size: int | None) -> str | InDataset:
        if path is None and size is None:
            raise ValueError(f"The dataset has no image in {prefix}row {row}. Leave it out with dataset.filter.")
        if path and size is None and is_plain and "://" not in path:
            return os.path.abspath(path)
        if path and counts[os.path.basename(path)] == 1:
            return InDataset(path, view, row, _name_and_size(path, size))
        return InDataset(f"{prefix}row {row}", view, row, None)

    return list(map(image, range(len(paths)), paths, sizes))


def split_keys(images: Sequence[str | InDataset]) -> list[str]:
    """A file has the key that it will have once `save_to_disk` has embedded it, which keeps only its base name."""
    counts = Counter(os.path.basename(image) for image in images if isinstance(image, str))

    def key(image: str | InDataset) -> str:
        if not isinstance(image, str):
            return image.key()
        if counts[os.path.basename(image)] == 1 or not os.path.isfile(image):
            return _name_and_size(image)
        return Embedded(image, Path(image).read_bytes()).key()

    return list(map(key, images))


def _name_and_size(path: str, size: int | None = None) -> str:
    return f"{os.path.getsize(path) if size is None and os.path.isfile(path) else size} {os.path.basename(path)}"


def label_table(parts: Sequence[Any], named: Collection[Column | None]) -> Table:
    """The rows of all `parts`, with the columns that could be labels or are `named`. The others are left empty."""
    frame = pd.concat([_label_frame(part, named).reindex(columns=parts[0].column_names) for part in parts])
    return replace(read_table(frame), source="the dataset", index=pd.RangeIndex(len(frame)))


def _label_frame(dataset: Any, named: Collection[Column | None]) -> Any:
    wanted = {*LABEL_HEADINGS, *(str(column).casefold() for column in named)}
    kept = [
        name
        for i, (name, feature) in enumerate(dataset.features.items())
        if name not in _image_columns(dataset)
        and (type(feature).__name__ == "Value" or class_names(dataset, name) or name.casefold() in wanted or i in named)
    ]
    if not (kept and len(dataset)):
        raise ValueError(f"The dataset has no labels: it has {len(dataset)} rows of {brief(dataset.column_names)}.")
    frame = as_table(dataset.select_columns(kept))
    for name in kept:
        if hasattr(dataset.features[name], "feature") and class_names(dataset, name):  # A list of ClassLabels.
            frame[name] = frame[name].map(dataset.features[name].feature.int2str, na_action="ignore")
        elif name.casefold() in wanted and frame[name].dtype.kind == "i" and (frame[name] == -1).all():
            raise ValueError(f"In one dataset, all of the column {name!r} is -1, which hides it. {_FOR_TEST_SETS}")
    return frame


def label_columns(dataset: Any, table: Table, given: Any, taken: Sequence[Column | None]) -> list[str]:
    """Those that are `given`; or else the only ClassLabel column, or the one that any table's labels would be in."""
    used = [table.title(column) for column in taken if column is not None]
    classes = [name for name in table.header if class_names(dataset, name) and name not in used]
    columns = listed(given) or (classes if len(classes) == 1 else [table.pick("label_col", LABEL_HEADINGS, taken)])
    titles = list(map(table.title, columns))
    for title in titles:
        if title in _image_columns(dataset) or isinstance(dataset.features[title], dict):
            raise ValueError(
                f"The column {title!r} holds images or records, not classes or numbers. For masks use "
                "SegmentationDataLoaders.from_pairs, and for boxes or pictures ImageDataLoaders.from_lists."
            )
    return titles


def class_names(dataset: Any, column: str) -> list[str] | None:
    """Of a column of ClassLabels, or of lists of them."""
    feature = dataset.features[column]
    return getattr(getattr(feature, "feature", feature), "names", None)


def named_classes(table: Table, column: str) -> list[Any]:
    """Each row's class or list of classes, from a ClassLabel column."""
    labels = table.texts(column)
    if "" in labels:
        raise ValueError(
            f"{table.place(labels.index(''))} has no class in {column!r}: it is missing, or hidden as -1. "
            f"Leave single rows out with dataset.filter. {_FOR_TEST_SETS}"
        )
    return labels


def new_items(dataset: Any, with_labels: bool, columns: Sequence[str]) -> list[Any]:
    """For `test_dl`. `columns` held the images and then the labels in training, if that was on a dataset."""
    fn_col, *label_cols = [name if name in (dataset.column_names or ()) else None for name in columns] or [None]
    images = images_in(dataset, fn_col := image_column(dataset, fn_col))
    if not with_labels:
        return images
    table = label_table([dataset], label_cols)
    first, *others = label_columns(dataset, table, label_cols if all(label_cols) else None, [fn_col])
    labels = named_classes(table, first) if class_names(dataset, first) else table.cells(first)
    if others:
        labels = [list(row) for row in zip(*(table.numbers(name).tolist() for name in (first, *others)), strict=True)]
    return list(zip(images, labels, strict=True))
