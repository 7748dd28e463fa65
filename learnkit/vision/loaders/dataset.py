"""Image files with their labels, as datasets and as loaders."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from learnkit.data import DataLoaders, Loader, Normalize, Target
from learnkit.data.digest import names_and_sizes
from learnkit.data.sources.sampling import Weights, as_classes, evenly_spaced, training_weights
from learnkit.data.sources.workers import NumWorkers
from learnkit.data.splits import Splits
from learnkit.state.checksum import crc32
from learnkit.vision.annotations import Annotation, Packed, annotation_for
from learnkit.vision.augmentation.pipeline import Augment, PhotoAugment, augmenters, mirrors
from learnkit.vision.loaders.cache import ImageCache
from learnkit.vision.preprocess import ReadImage, stack_images
from learnkit.vision.reader import as_float

Loaders = TypeVar("Loaders", bound=DataLoaders)
_STATISTICS_FROM = 128  # Images.


@dataclass
class Images:
    """`labels` is a tensor, or with an `annotation` a list of what that loads. `transform` augments each item."""

    images: ImageCache
    item_names: list[str]
    labels: Any
    read: ReadImage
    annotation: Annotation | None
    transform: PhotoAugment | None = None
    independent_items = True

    @property
    def files(self) -> list[str]:
        return self.images.files

    def raw_item(self, index: int) -> str:
        return self.files[index]

    @property
    def preprocess(self) -> Any:
        """What makes a new image into an item like these."""
        return self.transform or self.read

    def checkpoint_contents(self) -> dict[str, Any]:
        files = {"image files": names_and_sizes(self.files)}
        if self.annotation is None or self.annotation.target.kind not in ("mask", "picture"):
            return {"labels": self.labels, **files}
        return {f"{self.annotation.target.kind}s": list(map(_contents, self.labels)), **files}

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        (pixels, photo), label = self.images[index], self.labels[index]
        if self.annotation is None:
            return self.transform.apply(pixels) if self.transform else pixels, label
        label = self.annotation.load(label, photo, self.files[index])
        if self.transform:
            return self.transform.apply_with_label(pixels, label, photo)
        return pixels, self.read.fit_label(self.annotation, label, photo)

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Any]]:
        if self.transform is None or self.annotation is not None:
            return [self[i] for i in indices]
        images = self.transform.apply_to_each([self.images[i][0] for i in indices])
        return [(image, self.labels[i]) for image, i in zip(images, indices, strict=True)]


def _contents(label: Any) -> Any:
    """A mask that was painted over often keeps its size."""
    if isinstance(label, str):
        return crc32(Path(label).read_bytes())
    return crc32(label.data) if isinstance(label, Packed) else label


def image_loaders(
    cls: type[Loaders],
    root: str | os.PathLike[str],
    names: Sequence[str],
    labels: Any,
    target: Target,
    splits: Splits,
    read: ReadImage,
    *,
    bs: int,
    augment: Augment = True,
    weights: Weights = None,
    normalize: Normalize | bool | None = None,
    num_workers: NumWorkers = "auto",
    cache_mb: float = 512,
    **unknown: Any,
) -> Loaders:
    """Loaders over the files `names` under `root`. The keywords are options of every image constructor."""
    for name in unknown:
        advice = " Pass size=224 for fastai's Resize, and augment=aug_transforms()." if name.endswith("_tfms") else ""
        raise TypeError(f"These loaders have no option {name}=.{advice}")
    annotation = annotation_for(target, read.channels)
    of_batches, of_photos = augmenters(augment, read, target, annotation)
    read.mirrored = mirrors(of_batches, of_photos)
    classes = as_classes(labels, target) if annotation is None else None
    drawn = training_weights(weights, splits[0], len(names), classes)
    channels = read.channels or 3

    def loader(rows: list[int], training: bool) -> Loader:
        # Absolute, since a notebook may change its working folder later.
        files, share = [os.path.abspath(os.path.join(root, names[i])) for i in rows], cache_mb * len(rows) / len(names)
        own = labels[rows] if annotation is None else [labels[i] for i in rows]
        # The cache goes to the form in which this loader reads its images every epoch.
        plain_mb, whole_mb = (0.0, share) if training and of_photos else (share, 0.0)
        cache = ImageCache(files, read.fitted, channels * math.prod(read.size), plain_mb)
        plain = Images(cache, [names[i] for i in rows], own, read, annotation)
        whole = of_photos and ImageCache(files, of_photos.source, channels * of_photos.slot, whole_mb)
        return Loader.from_dataset(
            plain,
            bs,
            training=training,
            augment=of_batches,
            augmented=replace(plain, images=whole, transform=of_photos) if whole else None,
            collate_fn=read.collate,
            num_workers=num_workers,
            labelled=True,
            weights=drawn if training else None,
        )

    train, valid = (rows.tolist() for rows in splits)
    held_out = loader(valid, False) if valid else None
    training = loader(train, True)
    if normalize is True:
        sample = (training.dataset.images[i][0] for i in evenly_spaced(_STATISTICS_FROM, len(train)))
        normalize = Normalize.from_data(as_float(stack_images(list(sample))).movedim(1, -1).flatten(0, -2))
        normalize.axis = -3
    dls = cls(training, held_out, normalize=normalize or None, target=target, preprocess=read)
    dls.splits = splits
    return dls
