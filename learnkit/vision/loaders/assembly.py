"""From files and their labels to DataLoaders: what every image constructor ends with."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from learnkit._utils.fastai_hints import refuse_options
from learnkit.data import DataLoaders, Loader, Normalize, Target
from learnkit.data.sources.sampling import Weights, as_classes, evenly_spaced, training_weights
from learnkit.data.sources.workers import NumWorkers
from learnkit.data.splits import Splits, given_split, split_by_name
from learnkit.vision.annotations import annotation_for
from learnkit.vision.augmentation.pipeline import Augment, PhotoAugment, augmenters, mirrors
from learnkit.vision.files import Stored
from learnkit.vision.loaders.cache import ItemCache
from learnkit.vision.loaders.images import EachTransformed, Images
from learnkit.vision.loaders.item_tfms import resized
from learnkit.vision.loaders.shared_cache import SharedCache
from learnkit.vision.loaders.source import ImageSource
from learnkit.vision.preprocess import ReadImage, stack_images
from learnkit.vision.reader import as_float

Loaders = TypeVar("Loaders", bound=DataLoaders)
_STATISTICS_FROM = 128  # Images.


def split_images(
    root: str | os.PathLike[str],
    names: Sequence[Stored],
    valid: Any,
    valid_pct: float,
    seed: int,
    groups: Any,
    classes: Sequence[int] | None = None,
    keys: Sequence[str] | None = None,
) -> Splits:
    """`groups` is a value for each file, or a function of its path. `keys` are hashed in place of the names."""
    groups = [groups(Path(root, str(name))) for name in names] if callable(groups) else groups
    if valid is None:
        keys = keys or [name if isinstance(name, str) else name.key() for name in names]
        return split_by_name(keys, valid_pct, seed, classes, groups)
    return given_split(valid, len(names), groups=groups)


def image_loaders(
    cls: type[Loaders],
    root: str | os.PathLike[str],
    names: Sequence[Stored],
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
    item_tfms: Any = None,
    batch_tfms: Augment | None = None,
    **unknown: Any,
) -> Loaders:
    """Loaders over the files `names` under `root`. The keywords are options of every image constructor."""
    refuse_options(unknown)
    if batch_tfms is not None and augment is not True:
        raise TypeError("batch_tfms is fastai's name for augment. Pass only one of them.")
    augment = augment if batch_tfms is None else batch_tfms
    if any(isinstance(step, Normalize) for step in (augment if isinstance(augment, Sequence) else [augment])):
        raise TypeError("Pass a Normalize as normalize=; or leave it out, and the learner takes that of its weights.")
    read = resized(read, item_tfms, target) if item_tfms else read
    annotation = annotation_for(target, read.channels)
    of_batches, of_photos = augmenters(augment, read, target, annotation)
    read.mirrored = mirrors(of_batches, of_photos)
    classes = as_classes(labels, target) if annotation is None else None
    drawn = training_weights(weights, splits[0], len(names), classes)
    # Absolute, since a notebook may change its working folder later.
    stored = [os.path.abspath(os.path.join(root, name)) if isinstance(name, str) else name for name in names]

    def loader(rows: list[int], training: bool) -> Loader:
        files, share = [stored[i] for i in rows], cache_mb * len(rows) / len(names)
        own = labels[rows] if annotation is None else [labels[i] for i in rows]
        plain = Images(files, [str(names[i]) for i in rows], own, read, annotation, ItemCache(share))
        plain, augmented = _both_forms(plain, of_photos, training) if of_photos else (plain, None)
        return Loader.from_dataset(
            plain,
            bs,
            training=training,
            augment=of_batches,
            augmented=augmented,
            collate_fn=read.collate,
            num_workers=num_workers,
            labelled=True,
            weights=drawn if training else None,
        ).read_by(ImageSource)

    train, valid = (rows.tolist() for rows in splits)
    held_out = loader(valid, False) if valid else None
    training = loader(train, True)
    if normalize is True:
        sample = (training.dataset[i][0] for i in evenly_spaced(_STATISTICS_FROM, len(train)))
        normalize = Normalize.from_data(as_float(stack_images(list(sample))).movedim(1, -1).flatten(0, -2))
        normalize.axis = -3
    dls = cls(training, held_out, normalize=normalize or None, target=target, preprocess=read)
    dls.set_splits(splits)
    return dls


def _both_forms(plain: Images, transform: PhotoAugment, training: bool) -> tuple[Images, Images | EachTransformed]:
    """If the transform starts from other pixels than the plain ones, the cache goes to those that every epoch reads."""
    if transform.takes_batches and not transform.zoom:
        return plain, replace(plain, transform=transform)
    megabytes = plain.cache.megabytes if training else 0
    plain = replace(plain, cache=ItemCache(0, uses_gpu=False)) if training else plain
    if transform.takes_batches:
        return plain, replace(plain, transform=transform, cache=ItemCache(megabytes))
    slot = (plain.read.channels or 3) * transform.slot
    return plain, EachTransformed(plain, transform, SharedCache(plain.files, transform.source, slot, megabytes))
