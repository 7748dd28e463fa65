"""Image files with their labels, as datasets."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors, tensors
from learnkit.data.digest import names_and_sizes
from learnkit.state.checksum import crc32
from learnkit.vision.annotations import Annotation, Packed
from learnkit.vision.augmentation.photos import Photos, stacked
from learnkit.vision.augmentation.pipeline import PhotoAugment
from learnkit.vision.embedded import Embedded
from learnkit.vision.files import Stored
from learnkit.vision.geometry import Window, corners_of, from_corners, reframe, size_of
from learnkit.vision.loaders.cache import Item, ItemCache, Parcel, file_version
from learnkit.vision.loaders.shared_cache import SharedCache
from learnkit.vision.preprocess import ReadImage


@dataclass(repr=False)
class Images:
    """`labels` is a tensor; or with an `annotation`, a list of what that loads; or None.

    transform: one that works on whole batches.
    """

    files: list[Stored]
    item_names: list[str]
    labels: Any
    read: ReadImage
    annotation: Annotation | None
    cache: ItemCache
    transform: PhotoAugment | None = None
    independent_items = True

    def raw_item(self, index: int) -> Stored:
        return self.files[index]

    @property
    def items(self) -> list[Path | Embedded]:
        return [Path(file) if isinstance(file, str) else file for file in self.files]

    @property
    def preprocess(self) -> Any:
        """What makes a new image into an item like these."""
        return self.transform or self.read

    @property
    def _kind(self) -> str | None:
        return self.annotation.target.kind if self.annotation else None

    def checkpoint_contents(self) -> dict[str, Any]:
        paths = [file for file in self.files if isinstance(file, str)]
        on_disk = iter(names_and_sizes(paths) if paths else ())
        files = {"image files": [next(on_disk) if isinstance(file, str) else file.key() for file in self.files]}
        if self._kind not in ("mask", "picture"):
            return {"labels": self.labels, **files}
        return {f"{self._kind}s": list(map(_contents, self.labels)), **files}

    def of_files(self, files: Sequence[Any]) -> Images:
        """Other files, with no labels."""
        stored = [file if isinstance(file, Embedded) else os.fspath(file) for file in files]
        names = list(map(str, stored))
        return replace(self, files=stored, item_names=names, labels=None, annotation=None, cache=ItemCache(0))

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"Images({len(self):,} items)"

    def __getitem__(self, index: int | slice) -> Any:
        rows = range(len(self))[index]
        return [self[row] for row in rows] if isinstance(rows, range) else self.__getitems__([rows])[0]

    def __getitems__(self, rows: list[int]) -> list[tuple[Any, ...]]:
        return list(zip(*self.batch(rows, self.on_host(rows)), strict=True))

    def on_host(self, rows: Sequence[int]) -> list[Item]:
        items = []
        for row in rows:
            version, item = self._version(row), self.cache.host.get(row)
            if item is None or item.version != version:
                self.cache.keep_on_host(row, item := self._decode(row, version))
            items.append(item)
        return items

    def missing_from(self, device: torch.device, rows: Sequence[int]) -> Parcel:
        """Those that the GPU lacks, or whose files or labels have changed."""
        items = {}
        for row in dict.fromkeys(rows):
            version = self._version(row)
            if getattr(self.cache.kept_on(device).get(row), "version", None) != version:
                item = self.cache.host.get(row)
                items[row] = item if item and item.version == version else self._decode(row, version)
        return Parcel(items)

    def _version(self, row: int) -> int:
        version = file_version(self.files[row])
        return version if self.annotation is None else hash((version, _label_version(self.labels[row])))

    def _decode(self, row: int, version: int) -> Item:
        """At the loaders' size; or whole, if the transform takes views of it."""
        file, read, zoom = self.files[row], self.read, self.transform and self.transform.zoom
        pixels, photo = read.for_views(file, zoom) if zoom else read.fitted(file)
        item = Item((pixels.contiguous(),), version, photo)
        if self.annotation is None:
            return item
        label = self.annotation.load(self.labels[row], photo, str(file))
        window, size = Window(0, 0, *photo) if zoom else read.window(photo), read.size
        if self._kind in ("points", "boxes"):
            coordinates, *classes = tensors(reframe(label, window, size))
            return Item(item.planes, version, photo, corners_of(coordinates, size), *classes)
        if zoom:  # A finer mask has its edges rounded only once.
            size = read.size_for_views(size_of(label), 2 * zoom if self._kind == "mask" else zoom)
        return item._replace(planes=(*item.planes, reframe(label, window, size).as_subclass(Tensor).contiguous()))

    def batch(self, rows: list[int], items: list[Item], generator: torch.Generator | None = None) -> tuple[Any, ...]:
        """Transformed and collated. The pixels are on the items' device, and are never views of the items."""
        photos, kind = self._photos(items), self._kind
        photos = self.transform.on_batch(photos, generator) if self.transform else photos
        x, *targets = map(stacked, (*photos.images, *photos.masks))
        if kind is None:
            return (x,) if self.labels is None else (x, self.labels[rows])
        if photos.xy is None:
            return x, *targets
        if kind == "points":
            return x, torch.from_numpy(photos.xy).float().view(len(rows), -1, 2)
        assert self.annotation is not None
        size, labels = self.read.size, []
        for i, item in enumerate(items):
            boxes = from_corners(photos.xy[photos.owners == i], (-1, 4), size)
            labels.append(self.annotation.finish({"boxes": boxes, "labels": item.classes}, size))
        return list(x), labels

    def _photos(self, items: list[Item]) -> Photos:
        planes, _, sizes, xy, _ = zip(*items, strict=True)
        columns, kind = list(zip(*planes, strict=True)), self._kind
        n_images = 1 if kind == "mask" else len(columns)
        photos = Photos([*columns[:n_images]], [*columns[n_images:]], np.array(sizes))
        if kind not in ("points", "boxes"):
            return photos
        owners = np.repeat(range(len(items)), list(map(len, xy)))
        return replace(photos, xy=np.concatenate(xy), owners=owners, are_points=kind == "points")


@dataclass
class EachTransformed:
    """The same items under transforms of the user's, which take one photo at a time, in worker processes."""

    plain: Images
    transform: PhotoAugment
    photos: SharedCache

    @property
    def preprocess(self) -> PhotoAugment:
        return self.transform

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, Any]]:
        plain, photos, items = self.plain, [self.photos[row] for row in rows], []
        if plain.annotation is None:
            images = self.transform.apply_to_each([pixels for pixels, _ in photos])
            return list(zip(images, plain.labels[rows], strict=True))
        for row, (pixels, size) in zip(rows, photos, strict=True):
            label = plain.annotation.load(plain.labels[row], size, str(plain.files[row]))
            items.append(self.transform.apply_with_label(pixels, label, size))
        return items


def _label_version(label: Any) -> int:
    if isinstance(label, str | os.PathLike):
        return file_version(os.fspath(label))
    return hash(pickle.dumps(map_tensors(crc32, label)))  # A view would be pickled with all of its storage.


def _contents(label: Any) -> Any:
    """A mask that was painted over often keeps its size."""
    if isinstance(label, str):
        return crc32(Path(label).read_bytes())
    return crc32(label.data) if isinstance(label, Packed) else label
