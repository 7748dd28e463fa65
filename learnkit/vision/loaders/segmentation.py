"""Loaders for images with a class for each pixel."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from learnkit.data import DataLoaders, Mask
from learnkit.data.splits import chooses_rows
from learnkit.data.targets.kinds import as_vocab, brief
from learnkit.vision.annotations import Packed, checked_annotations
from learnkit.vision.files import Folder, first_few, image_names, label_each, label_files, named_files, nfc
from learnkit.vision.loaders.assembly import image_loaders, split_images
from learnkit.vision.preprocess import ReadImage

Pair = tuple[Folder, Any]


class SegmentationDataLoaders(DataLoaders):
    """Images and their masks, which are files or arrays whose pixels are positions in `codes`.

        dls = SegmentationDataLoaders.from_folders("images", "masks", codes=["road", "car", "void"], ignore="void")

    `ignore` is the code, or the mask value, of unlabelled pixels. Images are stretched to `size`. The other options
    are those of `ImageDataLoaders.from_lists`.
    """

    @classmethod
    def from_folders(cls, images: Folder, masks: Folder, valid: Any = None, **options: Any) -> SegmentationDataLoaders:
        """Each image has the mask of the same stem.

        `valid` is two folders, `(images, masks)`; or a mask or positions among the sorted images.
        """
        has_folders = valid is not None and not chooses_rows(valid)
        if has_folders and not (isinstance(valid, tuple | list) and len(valid) == 2):
            raise TypeError(f"valid is two folders, (images, masks), or a mask or positions; got {valid!r}.")
        found = [_match(*pair) for pair in [(images, masks), *([valid] if has_folders else [])]]
        used = {mask for pairs, _ in found for _, mask in pairs.values()}
        if spare := sorted({mask for _, all_masks in found for mask in all_masks} - used):
            warnings.warn(f"Left out, as they have no image: {first_few(spare)}.", stacklevel=2)
        if has_folders:
            return cls.from_pairs(*(list(pairs.values()) for pairs, _ in found), **options)
        pairs = found[0][0]
        return cls._from_lists(images, list(pairs), [mask for _, mask in pairs.values()], valid=valid, **options)

    @classmethod
    def from_label_func(
        cls,
        path: Folder,
        fnames: Sequence[Folder] | Callable[[Path], Any] | None = None,
        label_func: Callable[[Path], Any] | None = None,
        **options: Any,
    ) -> SegmentationDataLoaders:
        """The files `fnames`, or else every image under `path`, each with the mask `label_func(file)`."""
        if callable(fnames):
            fnames, label_func = None, fnames
        names, masks = label_each(path, fnames, label_func and (lambda file: _packed(label_func(file))))
        return cls._from_lists(path, names, masks, **options)

    @classmethod
    def from_pairs(cls, train: Sequence[Pair], valid: Any = (), **options: Any) -> SegmentationDataLoaders:
        """Lists of `(image file, mask)`. `valid` may instead be a mask over `train`, or positions in it."""
        pairs = list(train)
        if not chooses_rows(valid):
            pairs, valid = [*pairs, *valid], range(len(pairs), len(pairs) + len(valid)) or None
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str | os.PathLike)):
                raise TypeError(f"Expected an image's path and its mask; got {str(pair)[:100]}.")
        names, masks = named_files(".", [image for image, _ in pairs]), [_packed(mask) for _, mask in pairs]
        return cls._from_lists(".", names, masks, valid=valid, **{"valid_pct": 0, **options})

    @classmethod
    def _from_lists(
        cls,
        path: Folder,
        names: list[str],
        masks: list[Any],
        *,
        codes: Sequence[Any],
        ignore: str | int | None = None,
        size: int | tuple[int, int] = 224,
        bs: int = 8,
        valid: Any = None,
        valid_pct: float = 0.2,
        seed: int = 0,
        groups: Any = None,
        channels: int | None = None,
        **options: Any,
    ) -> SegmentationDataLoaders:
        masks, target = checked_annotations(label_files(".", masks, names), names, _target(codes, ignore))
        splits = split_images(path, names, valid, valid_pct, seed, groups)
        read = ReadImage(size, "stretch", channels)
        return image_loaders(cls, path, names, masks, target, splits, read, bs=bs, **options)


def _packed(mask: Any) -> Any:
    if not (isinstance(mask, str | os.PathLike) or np.ndim(mask) in (2, 3)):
        raise TypeError(f"A mask is a file's path, or an array of height × width; got {str(mask)[:100]}.")
    return mask if isinstance(mask, str | os.PathLike) else Packed(mask)


def _target(codes: Sequence[Any], ignore: str | int | None) -> Mask:
    vocab = as_vocab(codes)
    if len(vocab) < 2:
        raise ValueError(f"codes names each value in the masks, from 0 up, the background included; got {vocab}.")
    if isinstance(ignore, str) and ignore not in vocab:
        raise ValueError(f"ignore={ignore!r} is not among the codes {brief(vocab)}. Pass one of them, or a mask value.")
    return Mask(vocab, -100 if ignore is None else vocab.index(ignore) if isinstance(ignore, str) else int(ignore))


def _stem(name: str) -> str:
    return nfc(os.path.splitext(name)[0])


def _match(images: Folder, masks: Folder) -> tuple[dict[str, Pair], list[str]]:
    """Each image's relative name with its pair of files, and all the mask files."""
    images, masks = os.path.abspath(images), os.path.abspath(masks)
    if images == masks:
        raise ValueError(f"Images and masks are both in {images}. Use from_label_func, which tells them apart.")
    by_stem = defaultdict(list)
    for name in image_names(masks):
        by_stem[_stem(name)].append(os.path.join(masks, name))
    all_masks = [file for files in by_stem.values() for file in files]
    inside = set(all_masks)  # The masks' folder may lie within the images'.
    names = [name for name in image_names(images) if os.path.join(images, name) not in inside]
    if missing := [name for name in names if _stem(name) not in by_stem]:
        raise FileNotFoundError(
            f"These images in {images} have no mask of the same stem in {masks}: {first_few(missing)}. Add the masks "
            f"or remove the images. If masks are named otherwise, like {Path(all_masks[0]).name}, use from_label_func."
        )
    pairs: dict[str, Pair] = {}
    for name in names:
        if len(found := by_stem[_stem(name)]) > 1:
            raise ValueError(f"The mask of {name} could be any of {first_few(found)}. Keep only one.")
        pairs[name] = os.path.join(images, name), found[0]
    return pairs, all_masks
