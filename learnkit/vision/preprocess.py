"""Bringing images and masks to one size, in the same way for training and for prediction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms.v2 import functional as vision

from learnkit.vision.reader import ImageLike, Size, as_float, read_pixels

Resize = Literal["crop", "stretch", "pad"]
MAX_SIDE = 8192


class ReadImage:
    """Makes a raw image into pixels of 3 × `size`: uint8, or floats in 0..1 if the image has more than 8 bits.

    An image of another shape is cropped at its centre, stretched or padded with black, as `resize` says.
    """

    pixels = True

    def __init__(self, size: int | Sequence[int], resize: Resize = "crop") -> None:
        if resize not in ("crop", "stretch", "pad"):
            raise ValueError(f"resize is 'crop', 'stretch' or 'pad'; got {resize!r}.")
        self.size, self.resize = as_size(size), resize

    def __call__(self, image: ImageLike) -> Tensor:
        return self.fit(self.read(image)[0])

    def read(self, image: ImageLike) -> tuple[Tensor, Size]:
        return read_pixels(image, 2 * max(self.size))

    def fit(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[-2:]
        if (height, width) == self.size:
            return pixels
        if self.resize == "pad":
            scale = min(self.size[0] / height, self.size[1] / width)
            rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
            top, left = (self.size[0] - rows) // 2, (self.size[1] - columns) // 2
            margins = (left, self.size[1] - columns - left, top, self.size[0] - rows - top)
            return torch.nn.functional.pad(stretch(pixels, (rows, columns)), margins)
        if self.resize == "crop":
            scale = min(height / self.size[0], width / self.size[1])
            rows, columns = max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))
            top, left = (height - rows) // 2, (width - columns) // 2
            pixels = pixels[..., top : top + rows, left : left + columns]
        return stretch(pixels, self.size)

    @staticmethod
    def collate(items: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
        images, *others = zip(*items, strict=True)
        return stack_images(images), *(default_collate(list(column)) for column in others)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "image", "size": list(self.size), "resize": self.resize}

    def __repr__(self) -> str:
        return f"ReadImage(size={self.size}, resize={self.resize!r})"


def preprocess_from_json(data: Mapping[str, Any]) -> ReadImage:
    """Undo `dls.preprocess.to_json()`."""
    if data.get("kind") != "image" or set(data) != {"kind", "size", "resize"}:
        raise ValueError(f"This version of learnkit does not know the image preprocessing {dict(data)}.")
    return ReadImage(data["size"], data["resize"])


def as_size(size: Any) -> Size:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
        raise ValueError(f"size is a whole number or (height, width), from 1 to {MAX_SIDE}; got {size!r}.")
    return int(sides[0]), int(sides[1])


def stack_images(images: Sequence[Tensor]) -> Tensor:
    # Stacked as they are, uint8 pixels would become floats in 0..255 beside the others.
    mixed = len({image.dtype for image in images}) > 1
    return torch.stack([as_float(image) for image in images] if mixed else list(images)).contiguous()


def stretch(pixels: Tensor, size: Size) -> Tensor:
    return pixels if pixels.shape[-2:] == size else vision.resize_image(pixels, list(size))


def stretch_mask(mask: Tensor, size: Size) -> Tensor:
    """Each new pixel takes the value under its centre, so that the mask stays on its image and no class is invented."""
    for axis, new in zip((-2, -1), size, strict=True):
        if (old := mask.shape[axis]) != new:
            mask = mask.index_select(axis, (2 * torch.arange(new, device=mask.device) + 1) * old // (2 * new))
    return mask
