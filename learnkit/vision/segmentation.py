"""Loaders for images with a class for each pixel."""

from __future__ import annotations

import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from learnkit.data import DataLoaders, Loader, Mask, Normalize
from learnkit.data.digest import names_and_sizes
from learnkit.data.targets import as_vocab, brief
from learnkit.data.workers import NumWorkers
from learnkit.vision.augment import Augment, batch_augmenter
from learnkit.vision.files import Folder, SortedFiles, first_few, image_names, label_each, nfc, split
from learnkit.vision.preprocess import ReadImage, stretch_mask
from learnkit.vision.reader import ImageError, read_mask

Pair = tuple[Folder, Folder]


@dataclass
class MaskedImages(SortedFiles):
    pairs: list[tuple[str, str]]
    read: ReadImage
    target: Mask

    def __post_init__(self) -> None:
        # Absolute, since a notebook may change its working folder later.
        self.pairs = [(os.path.abspath(image), os.path.abspath(mask)) for image, mask in self.pairs]

    @property
    def files(self) -> list[str]:
        return [image for image, _ in self.pairs]

    def checkpoint_contents(self) -> dict[str, Any]:
        # Masks are small, and one that was painted over often keeps its size.
        masks = [zlib.crc32(Path(mask).read_bytes()) for _, mask in self.pairs]
        return {"masks": masks, "image files": names_and_sizes(self.files)}

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image_file, mask_file = self.pairs[index]
        (pixels, size), mask = self.read.read(image_file), read_mask(mask_file)
        if mask.shape != size:
            raise ImageError(
                f"{mask_file} is {mask.shape[1]} wide and {mask.shape[0]} high, but its image {image_file} is "
                f"{size[1]} wide and {size[0]} high when upright. Save the mask at the size of its image."
            )
        self._check_values(mask, mask_file)
        return self.read.fit(pixels), stretch_mask(mask, self.read.size)

    def _check_values(self, mask: Tensor, file: str) -> None:
        n_codes, (low, high) = len(self.target.vocab or ()), map(int, torch.aminmax(mask))
        if low >= 0 and high < n_codes:
            return
        for value in torch.unique(mask).tolist():
            if not 0 <= value < n_codes and value != self.target.ignore_index:
                binary = value == 255 and n_codes == 2
                hint = " If it marks the object, save the masks with 0 and 1." if binary else ""
                raise ImageError(
                    f"{file} holds the value {value}, but there are only {n_codes} codes. "
                    f"If {value} marks unlabelled pixels, pass ignore={value}.{hint}"
                )


class SegmentationDataLoaders(DataLoaders):
    """Images and their masks, whose pixels are positions in `codes`. Constructors also take `from_pairs`' options.

    dls = SegmentationDataLoaders.from_folders("images", "masks", codes=["road", "car", "void"], ignore="void")
    """

    @classmethod
    def from_folders(
        cls,
        images: Folder,
        masks: Folder,
        valid: Pair | None = None,
        *,
        valid_pct: float = 0.2,
        seed: int = 0,
        **options: Any,
    ) -> SegmentationDataLoaders:
        """Each image has the mask of the same stem. `valid` is `(images, masks)`; without it, `seed` makes a split."""
        if valid is not None and not (isinstance(valid, tuple | list) and len(valid) == 2):
            raise TypeError(f"valid is two folders, (images, masks); got {valid!r}.")
        folders = [(images, masks)] if valid is None else [(images, masks), valid]
        found = [_match(*pair) for pair in folders]
        used = {mask for pairs, _ in found for _, mask in pairs.values()}
        if spare := sorted({mask for _, all_masks in found for mask in all_masks} - used):
            warnings.warn(f"Left out, as they have no image: {first_few(spare)}.", stacklevel=2)
        if valid is None:
            return cls.from_pairs(*_split_pairs(found[0][0], valid_pct, seed), **options)
        return cls.from_pairs(*(list(pairs.values()) for pairs, _ in found), **options)

    @classmethod
    def from_label_func(
        cls,
        path: Folder,
        fnames: Sequence[Folder] | Callable[[Path], Folder] | None = None,
        label_func: Callable[[Path], Folder] | None = None,
        *,
        valid_pct: float = 0.2,
        seed: int = 0,
        **options: Any,
    ) -> SegmentationDataLoaders:
        """The files `fnames`, or else every image under `path`, each with the mask file `label_func(file)`."""
        names, masks = label_each(path, fnames, label_func)
        pairs = {name: (Path(path, name), mask) for name, mask in zip(names, masks, strict=True)}
        return cls.from_pairs(*_split_pairs(pairs, valid_pct, seed), **options)

    @classmethod
    def from_pairs(
        cls,
        train: Sequence[Pair],
        valid: Sequence[Pair] = (),
        *,
        codes: Sequence[Any],
        ignore: str | int | None = None,
        size: int | tuple[int, int] = 224,
        bs: int = 8,
        augment: Augment = True,
        normalize: Normalize | None = None,
        num_workers: NumWorkers = "auto",
    ) -> SegmentationDataLoaders:
        """Lists of `(image file, mask file)`. `ignore` is the code, or the mask value, of unlabelled pixels.

        Images are stretched to `size`, a side or (height, width). `augment` is True for flips, False, or v2 transforms.
        """
        read, target = ReadImage(size, "stretch"), _target(codes, ignore)

        def loader(pairs: Sequence[Pair], training: bool) -> Loader:
            return Loader.from_dataset(
                MaskedImages(_existing(pairs), read, target),
                bs,
                training=training,
                augment=batch_augmenter(augment, read, target.ignore_index),
                collate_fn=read.collate,
                num_workers=num_workers,
                labelled=True,
            )

        held_out = loader(valid, False) if valid else None
        return cls(loader(train, True), held_out, normalize=normalize, target=target, preprocess=read)

    def test_dl(self, items: Any, with_labels: bool = False, bs: int | None = None) -> Loader:
        """A loader over new images, or `with_labels`, over `(image file, mask file)` pairs."""
        if not with_labels or not isinstance(items, list):
            return super().test_dl(items, with_labels, bs)
        assert isinstance(self.target, Mask)
        data = MaskedImages(_existing(items), self.preprocess, self.target)
        options = {"collate_fn": self.preprocess.collate, "num_workers": "auto", "labelled": True}
        return self.adopt(Loader.from_dataset(data, bs or self.train.bs or 8, **options))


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


def _split_pairs(pairs: dict[str, Any], valid_pct: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    names = list(pairs)
    train, valid = split(names, valid_pct, seed)
    return [pairs[names[i]] for i in train], [pairs[names[i]] for i in valid]


def _existing(pairs: Sequence[Pair]) -> list[tuple[str, str]]:
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(file, str | os.PathLike) for file in pair):
            raise TypeError(f"Expected an image's path and its mask's path; got {pair!r}.")
    if missing := [f"{file} (for {Path(pair[0]).name})" for pair in pairs for file in pair if not os.path.isfile(file)]:
        raise FileNotFoundError(f"These files do not exist: {first_few(missing)}. Add them, or leave those images out.")
    return [(os.fspath(image), os.fspath(mask)) for image, mask in pairs]
