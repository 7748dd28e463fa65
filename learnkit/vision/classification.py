"""Loaders for images that have a class, several classes or a number."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from learnkit.data import Category, DataLoaders, Loader, MultiCategory, Normalize, Number, Target
from learnkit.data.digest import names_and_sizes
from learnkit.data.workers import NumWorkers
from learnkit.vision.augment import Augment, batch_augmenter
from learnkit.vision.cache import ImageCache
from learnkit.vision.files import FileIndex, Folder, SortedFiles, first_few, image_names, label_each, named_files, split
from learnkit.vision.label_file import Column, read_label_file
from learnkit.vision.labels import check_spelling, encode_labels, labels_in, validation_flags
from learnkit.vision.preprocess import ReadImage, Resize

_VALID = ("valid", "val", "validation")
_TEST = ("test", "testing")


@dataclass
class LabelledImages(SortedFiles):
    images: ImageCache
    labels: Tensor

    @property
    def files(self) -> list[str]:
        return self.images.files

    def checkpoint_contents(self) -> dict[str, Any]:
        return {"labels": self.labels, "image files": names_and_sizes(self.files)}

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index], self.labels[index]


class ImageDataLoaders(DataLoaders):
    """Images from files, with their labels. Every constructor also takes the options of `from_lists`.

    dls = ImageDataLoaders.from_folder("photos", size=224, bs=32)
    """

    @classmethod
    def from_folder(
        cls,
        path: Folder,
        train: str | None = None,
        valid: str | None = None,
        valid_pct: float | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        """Images in one folder for each class: `path/train/<class>` with `path/valid/<class>`, or `path/<class>`.

        With no validation folder, or with `valid_pct`, the images are split by `seed`.
        """
        names = image_names(path)
        train, valid = _split_folders(path, names, train, valid)
        depth = 0 if train is None else 1
        used, left_out = [], []
        for name in names:
            parts = name.split("/")
            if len(parts) > depth + 1 and (train is None or parts[0] in (train, valid)):
                used.append(name)
            elif train is None or parts[0].lower() not in _TEST:
                left_out.append(name)
        if not used:
            raise ValueError(
                f"The images under {path} are not in class folders: {first_few(names, 3)}. Put them in a folder for "
                "each class, or label them with ImageDataLoaders.from_csv or from_path_func."
            )
        if left_out:
            warnings.warn(f"Left out of {path}, as they are in no class folder: {first_few(left_out)}.", stacklevel=2)
        if valid is not None and valid_pct is None:
            options["is_valid"] = [name.startswith(f"{valid}/") for name in used]
        elif valid_pct is not None:
            options["valid_pct"] = valid_pct
        labels = [name.split("/")[depth] for name in used]
        check_spelling(labels, used)
        return cls.from_lists(path, used, labels, **options)

    @classmethod
    def from_csv(
        cls,
        path: Folder,
        csv_fname: Folder = "labels.csv",
        *,
        folder: Folder = "",
        fn_col: Column | None = None,
        label_col: Column | Sequence[Column] | None = None,
        label_delim: str | None = None,
        valid_col: Column | None = None,
        delimiter: str | None = None,
        decimal: str = ".",
        encoding: str = "utf-8-sig",
        target: Target | None = None,
        **options: Any,
    ) -> ImageDataLoaders:
        """The images under `path/folder` that `path/csv_fname` lists. Columns are given by heading or by position.

        A label is a class, several classes with `label_delim` between them, or a number. Several label columns hold a
        1 or a 0 for each class, or several numbers.
        """
        images = FileIndex(Path(path, folder))
        table = read_label_file(Path(path, csv_fname), images, fn_col, delimiter, encoding)
        label_col = table.label_column(valid_col) if label_col is None else label_col
        if target is None and options.get("vocab") is not None and isinstance(label_col, int | str):
            target = Category() if label_delim is None else MultiCategory()
        labels, target = labels_in(table, label_col, label_delim, target, decimal)
        if valid_col is not None:
            options["is_valid"] = validation_flags(table, valid_col)
        return cls.from_lists(images.folder, [row.file for row in table.rows], labels, target=target, **options)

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
    def from_lists(
        cls,
        path: Folder,
        fnames: Sequence[Folder],
        labels: Sequence[Any],
        *,
        size: int | tuple[int, int] = 224,
        bs: int = 64,
        valid_pct: float = 0.2,
        seed: int = 0,
        is_valid: Sequence[bool] | None = None,
        resize: Resize = "crop",
        augment: Augment = True,
        vocab: Sequence[Any] | None = None,
        target: Target | None = None,
        normalize: Normalize | None = None,
        num_workers: NumWorkers = "auto",
        cache_mb: float = 512,
    ) -> ImageDataLoaders:
        """Files under `path` and their labels: names, lists of names, or floats.

        `size` is a side or (height, width). `augment` is True for random shifts and flips, False, or v2 transforms.
        Up to `cache_mb` megabytes of resized images are kept between epochs.
        """
        read = ReadImage(size, resize)
        names = named_files(path, fnames)
        if len(labels) != len(names) or (is_valid is not None and len(is_valid) != len(names)):
            raise ValueError(f"There are {len(names)} files, so labels and is_valid need {len(names)} entries.")
        root = os.path.abspath(path)
        files = [os.path.join(root, name) for name in names]
        y, target = encode_labels(list(labels), files, target, vocab)
        if is_valid is None:
            parts = split(names, valid_pct, seed, y.tolist() if isinstance(target, Category) else None)
        else:
            parts = [i for i, v in enumerate(is_valid) if not v], [i for i, v in enumerate(is_valid) if v]
        if augment is True and isinstance(target, Number):  # A flip or a shift would change an angle or a count.
            augment = False

        def loader(rows: list[int], training: bool) -> Loader:
            return Loader.from_dataset(
                LabelledImages(ImageCache([files[i] for i in rows], read, cache_mb * len(rows) / len(files)), y[rows]),
                bs,
                training=training,
                augment=batch_augmenter(augment, read),
                collate_fn=read.collate,
                num_workers=num_workers,
                labelled=True,
            )

        valid = loader(parts[1], False) if parts[1] else None
        return cls(loader(parts[0], True), valid, normalize=normalize, target=target, preprocess=read)


def _split_folders(
    path: Folder, names: list[str], train: str | None, valid: str | None
) -> tuple[str | None, str | None]:
    """The folders of training and of validation images, where there are such."""
    tops = sorted({name.split("/")[0] for name in names if "/" in name})
    for given in (train, valid):
        if given is not None and given not in tops:
            raise FileNotFoundError(f"{path} has no folder of images called {given!r}; it has {first_few(tops)}.")
    trains = [train] if train else [top for top in tops if top.lower() in ("train", "training")]
    valids = [valid] if valid else [top for top in tops if top.lower() in _VALID]
    others = [top for top in tops if top not in trains + valids and top.lower() not in _TEST]
    nested = {name.split("/")[0] for name in names if name.count("/") > 1}
    # Beside car/ and bus/, train/ is a class like them.
    if not (train or valid) and (not trains or (others and not valids and trains[0] not in nested)):
        flat = {name.split("/")[0] for name in names if name.count("/") == 1}
        if flat or not any(re.search(r"(?<![a-z])(train|test|val)", top.lower()) for top in tops):
            return None, None
        trains = []  # Such as training_set/<class> beside test_set/<class>.
    if len(trains) != 1 or len(valids) > 1:
        raise ValueError(f"{path} has the folders {first_few(tops)}. Say which to use with train= and valid=.")
    for top in trains + valids:
        if top not in nested:
            raise ValueError(
                f"The images in {Path(path, top)} are not in class folders. Put them in a folder for each class, or "
                "label them with ImageDataLoaders.from_csv or from_path_func."
            )
    return trains[0], valids[0] if valids else None
