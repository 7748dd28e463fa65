"""Finding image files, and matching them by name."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor

from learnkit.vision.embedded import Embedded
from learnkit.vision.reader import ImageError, read_pixels

Folder: TypeAlias = "str | os.PathLike[str]"
Stored: TypeAlias = "str | Embedded"
"""An image's file, or the image itself."""

_FORMATS = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png ppm tga tif tiff webp"
SUFFIXES = frozenset(f".{name}" for name in _FORMATS.split())
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def get_image_files(path: Folder) -> list[Path]:
    """Every image file under `path`, in the same order on every machine, without hidden files and system clutter."""
    return [Path(path, name) for name in image_names(path)]


def verify_images(files: Sequence[Folder]) -> list[Path]:
    """Those of `files` that the loaders could not read, such as broken downloads."""
    failed = []
    for file in files:
        try:
            read_pixels(file, shrink_to=1)
        except ImageError:
            failed.append(Path(file))
    return failed


def image_names(folder: Folder) -> list[str]:
    """The images under `folder`, as sorted relative paths with forward slashes. No file is opened."""
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"There is no folder {os.path.abspath(folder)}. Pass the folder that holds the images.")
    names = sorted(_walk(os.fspath(folder), "", frozenset()), key=nfc)
    if not names:
        raise ValueError(f"There are no images under {folder}. These endings count: {' '.join(sorted(SUFFIXES))}.")
    return names


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a parent would never end.
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name not in _CLUTTER]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})
        elif has_image_suffix(entry.name):
            yield prefix + entry.name


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def nfc(text: str) -> str:
    """Unicode NFC: macOS stores an é in a file name as two characters, other systems as one."""
    return unicodedata.normalize("NFC", text)


class FileIndex:
    """Looks up the images of a folder by the names people write: with or without the extension or the subfolder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = Path(folder)
        # Strings rather than a list for each key: so many containers would keep the garbage collector busy.
        self._exact: dict[str, str] = {}
        self._loose: dict[str, str] = {}
        self._others: defaultdict[tuple[bool, str], list[str]] = defaultdict(list)

    @cached_property
    def names(self) -> list[str]:
        return image_names(self.folder)

    def _fill(self) -> None:
        for name in self.names:
            for full in (nfc(name), os.path.splitext(nfc(name))[0]):
                self._add(full, name, exact=True)
                parts = full.casefold().split("/")
                for start in range(len(parts)):
                    self._add("/".join(parts[start:]), name, exact=False)

    def _add(self, key: str, name: str, exact: bool) -> None:
        if (self._exact if exact else self._loose).setdefault(key, name) != name:
            self._others[exact, key].append(name)

    def matches(self, name: str) -> list[str]:
        """The files that `name` can mean, relative to the folder. That is searched only if `name` is not a path."""
        if os.path.isfile(file := os.path.join(self.folder, name)) and has_image_suffix(name):
            return [os.path.relpath(file, self.folder).replace(os.sep, "/")]
        if not self._exact:
            self._fill()
        key = nfc(name).replace("\\", "/").removeprefix("./")
        exact = key in self._exact
        key = key if exact else key.casefold()
        first = (self._exact if exact else self._loose).get(key)
        return [] if first is None else [first, *self._others.get((exact, key), ())]


def named_files(path: Folder, files: Sequence[Folder]) -> list[str]:
    """The names of `files` relative to `path`. They may be given so, or as paths in their own right."""
    names, missing = [], []
    for file in files:
        if not isinstance(file, str | os.PathLike):
            raise TypeError(f"Each item is one image's path; got {file!r}. For pairs, use DataLoaders.from_dsets.")
        if os.path.isfile(os.path.normpath(os.path.join(path, file))) and not os.path.isabs(file):
            names.append(os.fspath(file))
        elif os.path.isfile(file):
            names.append(os.path.relpath(file, path))
        else:
            missing.append(file)
    if missing:
        raise FileNotFoundError(f"These files are not under {path}: {first_few(missing)}. Add them, or leave them out.")
    if not names:
        raise ValueError(f"The list of files under {path} is empty.")
    return [name.replace(os.sep, "/") for name in names]


def named_images(path: Folder, images: Sequence[Any]) -> Sequence[Stored]:
    """As `named_files`, for a list that may also hold images themselves."""
    found: dict[int, Embedded] = {}
    for i, image in enumerate(images):
        if isinstance(image, Embedded | Image.Image | bytes | np.ndarray | Tensor):
            found[i] = image if isinstance(image, Embedded) else Embedded(f"item {i}", image)
    files = [image for i, image in enumerate(images) if i not in found]
    names = iter(named_files(path, files) if files or not found else ())
    return [found.get(i) or next(names) for i in range(len(images))]


def label_each(
    path: Folder, files: Sequence[Folder] | Callable[[Path], Any] | None, label_func: Callable[[Path], Any] | None
) -> tuple[list[str], list[Any]]:
    """Relative names and their labels. The function is not kept, so workers and exports never need it."""
    if callable(files):
        files, label_func = None, files
    if label_func is None:
        raise TypeError("Pass label_func, a function from an image's Path to its label.")
    names = image_names(path) if files is None else named_files(path, list(files))
    labels = []
    for name in names:
        try:
            labels.append(label_func(Path(path, name)))
        except Exception as error:
            raise ValueError(f"label_func failed on {Path(path, name)}: {error!r}") from error
    return names, labels


def first_group(pattern: str, text: str) -> str:
    if (found := re.search(pattern, text)) is None or not found.groups():
        raise ValueError(f"The pattern {pattern} captures nothing in {text}. Its first group (...) is the label.")
    return found[1]


def label_files(path: Folder, labels: Sequence[Any], images: Sequence[Folder]) -> list[Any]:
    """Labels that name files, under `path` or in their own right, as paths. Arrays stay as they are."""
    found, missing = list(labels), []
    for i, (label, image) in enumerate(zip(labels, images, strict=True)):
        if isinstance(label, str | os.PathLike):
            found[i] = next((file for file in (label, os.path.join(path, label)) if os.path.isfile(file)), None)
            if found[i] is None:
                missing.append(f"{label} (for {Path(image).name})")
    if missing:
        raise FileNotFoundError(f"These files do not exist: {first_few(missing)}. Add them, or leave those images out.")
    return found


def first_few(names: Sequence[object], shown: int = 5) -> str:
    """The first few of `names`, for a message."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + rest
