"""Random changes to a batch of training images, and the same changes to their masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import autoaugment, transforms, v2

from learnkit.vision.preprocess import ReadImage, stack_images, stretch_mask
from learnkit.vision.reader import ImageError, read_pixels

Batch = tuple[Tensor, ...]
Augment: TypeAlias = bool | Callable[..., Any] | Sequence[Callable[..., Any]] | None

# They take one image. A user's subclass may take a mask too, so only these exact classes are refused.
_V1_TRANSFORMS = {getattr(module, name) for module in (transforms, autoaugment) for name in module.__all__}


def batch_augmenter(augment: Augment, read: ReadImage, ignore: int | None = None) -> Callable[[Batch], Batch] | None:
    """What `augment=` asks for. `ignore` is given where the targets are masks: it is the value of padded pixels."""
    if not augment:
        return None
    if augment is True:
        return shift_and_flip if ignore is None else flip_with_masks
    steps = list(augment) if isinstance(augment, Sequence) else [augment]
    for step in steps:
        _check_transform(step, masks=ignore is not None)
    return EachItem(v2.Compose(steps), read, ignore)


def _check_transform(step: Any, masks: bool) -> None:
    if not callable(step) or isinstance(step, type):
        raise TypeError(f"augment takes True, False or transforms such as [v2.RandomRotation(10)]; got {step!r}.")
    if masks and type(step) in _V1_TRANSFORMS:
        raise TypeError(f"{type(step).__name__} cannot move a mask with its image. Use torchvision.transforms.v2.")
    for inner in getattr(step, "transforms", ()):
        _check_transform(inner, masks)


def _flip(batch: Batch, parts: int) -> Batch:
    rows = (torch.rand(len(batch[0]), device="cpu") < 0.5).nonzero()[:, 0]
    for part in batch[:parts]:
        part.index_copy_(0, rows, v2.functional.horizontal_flip_image(part.index_select(0, rows)))
    return batch


def flip_with_masks(batch: Batch) -> Batch:
    """Mirror each item with probability 0.5."""
    return _flip(batch, parts=2)


def shift_and_flip(batch: Batch) -> Batch:
    """Move each image by up to a sixteenth of its sides, and mirror it with probability 0.5."""
    count, _, height, width = batch[0].shape
    down, across = height // 16, width // 16
    padded = v2.functional.pad_image(batch[0], [across, down], padding_mode="reflect")
    tops, lefts = (torch.randint(2 * margin + 1, (count,), device="cpu") for margin in (down, across))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return _flip((windows[torch.arange(count, device="cpu"), :, tops, lefts].contiguous(), *batch[1:]), parts=1)


@dataclass(frozen=True)
class EachItem:
    """Runs the user's transforms item by item, since a v2 transform draws one change for all that it is given."""

    transform: Callable[..., Any]
    read: ReadImage
    ignore: int | None

    def __call__(self, batch: Batch) -> Batch:
        if self.ignore is None or len(batch) == 1:
            return stack_images([self._image(image) for image in batch[0]]), *batch[1:]
        images, masks = zip(
            *(self._pair(image, mask, self.ignore) for image, mask in zip(*batch, strict=True)), strict=True
        )
        return stack_images(images), torch.stack(masks)

    def _image(self, image: Tensor) -> Tensor:
        if self.ignore is not None:  # Segmentation transforms take a mask, which test images lack.
            return self._pair(image, torch.zeros(image.shape[1:]), self.ignore)[0]
        return self._fitted(self.transform(tv_tensors.Image(image)))

    def _pair(self, image: Tensor, mask: Tensor, ignore: int) -> tuple[Tensor, Tensor]:
        # A rotation fills a mask's corners with class 0. Negating the classes tells them from that fill.
        image, moved = self.transform(tv_tensors.Image(image), tv_tensors.Mask(-1 - mask.int()))
        if image.shape[-2:] != moved.shape[-2:]:
            raise ValueError("The transforms in augment= gave an image and a mask of different sizes.")
        moved = stretch_mask(moved.as_subclass(Tensor), self.read.size).long()
        return self._fitted(image), (-1 - moved).where(moved < 0, ignore)

    def _fitted(self, image: Any) -> Tensor:
        try:
            return self.read.fit(read_pixels(image)[0])
        except ImageError as error:
            raise ValueError(
                "The transforms in augment= must give an image: uint8, or floats in 0..1. Leave out Normalize, which "
                "runs later, on the device."
            ) from error
