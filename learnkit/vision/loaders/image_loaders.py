"""Loaders for images that have a class, several classes, numbers, points, boxes or a picture as their label."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from learnkit.data import Boxes, Category, DataLoaders, MultiCategory, Target
from learnkit.data.tables.table import LABEL_HEADINGS, Column, Table, listed, read_table
from learnkit.data.targets.labels import encode_labels
from learnkit.vision import hf_datasets
from learnkit.vision.annotations import annotation_for, checked_annotations
from learnkit.vision.files import (
    FileIndex,
    Folder,
    first_group,
    has_image_suffix,
    label_each,
    label_files,
    named_images,
)
from learnkit.vision.loaders import image_table
from learnkit.vision.loaders.assembly import image_loaders, split_images
from learnkit.vision.loaders.class_folders import class_folders
from learnkit.vision.preprocess import ReadImage, Resize


class ImageDataLoaders(DataLoaders):
    """Images with their labels. Every constructor also takes the options of `from_lists`.

    dls = ImageDataLoaders.from_folder("photos", size=224, bs=32)
    """

    @classmethod
    def from_folder(
        cls, path: Folder, train: str | None = None, valid: Any = None, valid_pct: float | None = None, **options: Any
    ) -> ImageDataLoaders:
        """Images in one folder for each class: `path/train/<class>` with `path/valid/<class>`, or `path/<class>`.

        `valid` is a folder's name, or a mask or positions among the sorted files. With no validation folder, or with
        `valid_pct`, the images are split by `seed`.
        """
        is_folder = valid is None or isinstance(valid, str)
        names, labels, folder = class_folders(path, train, valid if is_folder else None)
        if not is_folder:
            options["valid"] = valid
        elif valid_pct is not None:
            options["valid_pct"] = valid_pct
        elif folder is not None:
            options["valid"] = [name.startswith(f"{folder}/") for name in names]
        return cls.from_lists(path, names, labels, **options)

    @classmethod
    def from_df(cls, df: Any, path: Folder = ".", *, folder: Folder = "", **options: Any) -> ImageDataLoaders:
        """The images under `path/folder` that a DataFrame lists. Columns are given by heading or by position.

            dls = ImageDataLoaders.from_df(df, "train", fn_col="id", label_col="label", valid=df.fold == 0)

        fn_col: the column of file names, to which `suff` is added. By default the one that names the files.
        label_col: a class, several with `label_delim` between them, or a number. A list of columns holds a 1 or a 0
            for each class, several numbers, or coordinates.
        valid_col: a column that says which rows are for validation.
        groups: a column, such as the patient's, whose equal values stay on one side of the split.

        `df` may be a `datasets.Dataset` with an Image column, and `valid` another; or a DatasetDict, and `valid` the
        name of a split.
        """
        if hf_datasets.has_images(df) or hf_datasets.is_dataset(options.get("valid")):
            return cls._from_dataset(df, **options)
        table = read_table(df, decimal=options.pop("decimal", None))
        return cls._from_table(table, FileIndex(Path(path, folder)), **options)

    @classmethod
    def from_csv(
        cls,
        path: Folder,
        csv_fname: Folder = "labels.csv",
        *,
        folder: Folder = "",
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
        **options: Any,
    ) -> ImageDataLoaders:
        """As `from_df`, for the file `path/csv_fname`."""
        images = FileIndex(Path(path, folder))
        named = (column for key in ("fn_col", "label_col", "valid_col") for column in listed(options.get(key)))
        table = read_table(
            Path(path, csv_fname),
            named,
            headings=image_table.NAME_HEADINGS,
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            is_data=lambda cell: has_image_suffix(cell) or bool(images.matches(cell)),
        )
        return cls._from_table(table, images, **options)

    @classmethod
    def _from_table(
        cls,
        table: Table,
        images: FileIndex,
        *,
        fn_col: Column | None = None,
        label_col: Column | Sequence[Column] | None = None,
        label_delim: str | None = None,
        valid_col: Column | None = None,
        suff: str = "",
        valid: Any = None,
        groups: Any = None,
        target: Target | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        image_table.check_no_images(table, fn_col)
        fn_col = image_table.names_column(table, images) if fn_col is None else fn_col
        files = image_table.files_in(table, fn_col, images, suff)
        splits = table.split(valid, valid_col, options.get("weights"))
        group_col = groups if isinstance(groups, (int, str)) else None
        columns = listed(label_col) or [table.pick("label_col", LABEL_HEADINGS, (fn_col, valid_col, group_col))]
        index, groups = table.index, table.groups(groups)
        if isinstance(target, Boxes):
            if np.ndim(weights := options.get("weights")) == 1 and len(weights) == len(table):  # type: ignore[arg-type]
                options["weights"] = image_table.largest_by_image(files, weights)
            firsts = np.sort(np.unique(files, return_index=True)[1])  # An image goes by its first row.
            index = None if index is None else index[firsts]
            groups = np.asarray(groups, object)[firsts] if np.shape(groups) == (len(table),) else groups
            files, labels, splits = image_table.boxes_by_image(table, files, columns, target, splits)
        else:
            image_table.check_unique(table, files)
            has_vocab = options.get("vocab") is not None
            labels, target = image_table.image_labels(table, columns, label_delim, target, has_vocab)
        held_out = None if splits is None else splits[1]
        dls = cls.from_lists(images.folder, files, labels, valid=held_out, groups=groups, target=target, **options)
        assert dls.splits is not None
        dls.set_splits(dls.splits, index)
        return dls

    @classmethod
    def _from_dataset(
        cls,
        data: Any,
        *,
        fn_col: Column | None = None,
        label_col: Column | Sequence[Column] | None = None,
        label_delim: str | None = None,
        valid_col: Column | None = None,
        valid: Any = None,
        groups: Any = None,
        target: Target | None = None,
        vocab: Sequence[Any] | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        train, *held_out = hf_datasets.train_and_valid(data, valid, valid_col is not None or "valid_pct" in options)
        fn_col = hf_datasets.image_column(train, fn_col)
        images = hf_datasets.images_in(train, fn_col)
        for part in held_out:
            images += hf_datasets.images_in(part, hf_datasets.image_column(part, fn_col), "validation ")
            valid = range(len(train), len(images))
            if np.shape(weights := options.get("weights")) == (len(train),):  # type: ignore[arg-type]
                options["weights"] = np.pad(np.asarray(weights), (0, len(part)))
        taken = fn_col, valid_col, groups if isinstance(groups, (int, str)) else None
        table = hf_datasets.label_table([train, *held_out], [*listed(label_col), *taken])
        columns = hf_datasets.label_columns(train, table, label_col, taken)
        if len(columns) == 1 and (names := hf_datasets.class_names(train, columns[0])):
            labels = hf_datasets.named_classes(table, columns[0])
            target = (target or (Category() if isinstance(labels[0], str) else MultiCategory())).named(names)
        else:
            labels, target = image_table.image_labels(table, columns, label_delim, target, vocab is not None)
        splits, files = table.split(valid, valid_col), [image for image in images if isinstance(image, str)]
        root = os.path.commonpath(set(map(os.path.dirname, files))) if files else "."
        options |= {"valid": splits and splits[1], "groups": table.groups(groups), "target": target, "vocab": vocab}
        keys = None if splits else hf_datasets.split_keys(images)
        dls = cls.from_lists(root, images, labels, split_keys=keys, **options)
        dls.preprocess.columns = [fn_col, *columns]
        if held_out and dls.valid:
            dls.valid.index -= len(train)
        return dls

    @classmethod
    def from_path_func(
        cls,
        path: Folder,
        fnames: Sequence[Folder] | Callable[[Path], Any] | None = None,
        label_func: Callable[[Path], Any] | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        """The files `fnames`, or else every image under `path`, each labelled by `label_func(file)`."""
        files, labels = label_each(path, fnames, label_func)
        return cls.from_lists(path, files, labels, **options)

    @classmethod
    def from_name_func(
        cls, path: Folder, fnames: Sequence[Folder] | None, label_func: Callable[[str], Any], **options: Any
    ) -> ImageDataLoaders:
        """As `from_path_func`, for a function of the file's name, such as "Bengal_12.jpg"."""
        return cls.from_path_func(path, fnames, lambda file: label_func(file.name), **options)

    @classmethod
    def from_name_re(cls, path: Folder, fnames: Sequence[Folder] | None, pat: str, **options: Any) -> ImageDataLoaders:
        """Each file's label is the first group of the regular expression `pat`, searched for in its name."""
        return cls.from_name_func(path, fnames, partial(first_group, pat), **options)

    @classmethod
    def from_path_re(cls, path: Folder, fnames: Sequence[Folder] | None, pat: str, **options: Any) -> ImageDataLoaders:
        """As `from_name_re`, in the file's path with forward slashes."""
        return cls.from_path_func(path, fnames, lambda file: first_group(pat, file.as_posix()), **options)

    @classmethod
    def from_lists(
        cls,
        path: Folder | Sequence[Any],
        fnames: Sequence[Any] | None = None,
        labels: Sequence[Any] | None = None,
        *,
        size: int | tuple[int, int] = 224,
        bs: int = 64,
        valid: Any = None,
        valid_pct: float = 0.2,
        seed: int = 0,
        groups: Any = None,
        resize: Resize | None = None,
        channels: int | None = None,
        vocab: Sequence[Any] | None = None,
        target: Target | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        """Files under `path` and their labels: names, lists of names, floats, or what `target` says.

        PIL images, arrays or bytes may take the files' place, and need no path: `from_lists(images, labels)`.

        size: a side, or (height, width).
        valid: a mask over the files, or the positions of those for validation. Without it `seed` picks `valid_pct`.
        groups: a value for each file, or a function of its path. Equal ones stay on one side of the split.
        Further options are `augment`, `weights`, `normalize`, `num_workers` and `cache_mb`; and fastai's
        `item_tfms=Resize(size)` and `batch_tfms`, which is `augment`.
        """
        if not isinstance(path, str | os.PathLike):
            path, fnames, labels = ".", path, fnames if labels is None else labels
        if fnames is None or labels is None:
            raise TypeError("Pass the images and their labels: from_lists(path, fnames, labels).")
        names, labels = named_images(path, list(fnames)), list(labels)
        if len(labels) != len(names):
            raise ValueError(f"There are {len(names)} files, but {len(labels)} labels.")
        places = [os.path.join(path, name) if isinstance(name, str) else str(name) for name in names]
        y: Any
        if isinstance(target, Target) and annotation_for(target) is not None:
            if target.kind in ("mask", "picture"):
                labels, resize = label_files(path, labels, places), _only_stretch(resize)
            y, target = checked_annotations(labels, places, target if vocab is None else target.named(vocab))
            resize = resize or "stretch"
        else:
            y, target = encode_labels(labels, places.__getitem__, target, vocab)
        classes = y.tolist() if type(target) is Category else None
        splits = split_images(path, names, valid, valid_pct, seed, groups, classes, options.pop("split_keys", None))
        read = ReadImage(size, resize or "crop", channels)
        return image_loaders(cls, path, names, y, target, splits, read, bs=bs, **options)


def _only_stretch(resize: Resize | None) -> Resize:
    if resize not in (None, "stretch"):
        raise ValueError("Masks and pictures are stretched to size. For no distortion, pass size=(height, width).")
    return "stretch"
