"""Bringing images to one size, in the same way for training and for prediction."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from learnkit.data import Target
from learnkit.vision import hf_datasets
from learnkit.vision.annotations import Annotation, annotation_for
from learnkit.vision.embedded import Embedded, image_in_row
from learnkit.vision.files import image_names
from learnkit.vision.geometry import Array, Window, reframe, size_of, stretch
from learnkit.vision.reader import ImageError, ImageLike, Size, as_float, name_of, read_pixels

Resize = Literal["crop", "stretch", "pad"]
MAX_SIDE, MOST_BANDS = 8192, 512
_ASPECT_STEP = 4 / 3  # Its square is 16:9.


class ReadImage:
    """Makes a raw image into pixels of `channels` × `size`: uint8, or floats in 0..1 if it has more than 8 bits.

    An image of another shape is cropped at its centre, stretched or padded with black, as `resize` says.
    """

    pixels = True
    mirrored = False
    """Training had left-right flips, so `tta` may use them where the augmentation itself is gone, as in an export."""
    columns: Sequence[str] = ()
    """If training was on a `datasets.Dataset`: the column of its images, and then those of its labels."""

    def __init__(self, size: int | Sequence[int], resize: Resize = "crop", channels: int | None = None) -> None:
        if resize not in ("crop", "stretch", "pad"):
            raise ValueError(f"resize is 'crop', 'stretch' or 'pad'; got {resize!r}.")
        if channels is not None and not (type(channels) is int and 1 <= channels <= MOST_BANDS):
            raise ValueError(f"channels is 1 for grey, 3 for colour, or the number of bands; got {channels!r}.")
        self.size, self.resize, self.channels = as_size(size), resize, channels

    def __call__(self, image: ImageLike) -> Tensor:
        return self.fitted(image)[0]

    def _read(self, image: ImageLike | Embedded | Mapping[str, Any], shrink_to: int) -> tuple[Tensor, Size]:
        if isinstance(image, Mapping):
            return self._read(image_in_row(image, next(iter(self.columns), None)), shrink_to)
        if not isinstance(image, Embedded):
            return read_pixels(image, shrink_to, self.channels)
        try:
            return read_pixels(image.load(), shrink_to, self.channels)
        except ImageError as error:
            raise ImageError(f"{image}: {error}") from error

    def fitted(self, image: ImageLike | Embedded) -> tuple[Tensor, Size]:
        """The pixels at `size`, and the photo's own size."""
        pixels, size = self._read(image, 2 * max(self.size))
        return self.fit(pixels), size

    def whole(self, image: ImageLike | Embedded, zoom: float | None) -> tuple[Tensor, Size]:
        """All of the photo, in its own proportions, and its own size.

        It keeps the detail for a crop that is enlarged `zoom` times. With no `zoom` it just covers `size`.
        """
        pixels, size = self._read(image, math.ceil(max(2, zoom or 1) * max(self.size)))
        height, width = size_of(pixels)
        scale = max(self.size[0] / height, self.size[1] / width)
        scale = scale if zoom is None else min(1, scale * zoom)
        return stretch(pixels, (max(1, round(height * scale)), max(1, round(width * scale)))), size

    def for_views(self, image: ImageLike | Embedded, zoom: float) -> tuple[Tensor, Size]:
        """All of the photo at `size_for_views`, and its own size."""
        pixels, size = self._read(image, math.ceil(max(2, zoom) * max(self.size)))
        return stretch(pixels, self.size_for_views(size, zoom)), size

    def size_for_views(self, photo: Size, zoom: float) -> Size:
        """Enough for a view that is enlarged `zoom` times. Photos get few shapes, since each takes its own kernels.

        So one with less detail than that gets the next power of two times `size`, rather than its own size.
        """
        steps = np.ceil(-np.log(self.shares(np.array(photo))) / math.log(_ASPECT_STEP) - 0.25)  # At most 7% too few.
        plain = np.round(_ASPECT_STEP**steps * self.size).clip(min=1)
        height, width = np.ceil(plain * min(zoom, 2 ** np.ceil(np.log2(photo / plain).max())))
        return int(height), int(width)

    def shares(self, photos: Array) -> Array:
        """`window`'s share of each photo's height and width, before it is rounded to pixels."""
        scales = photos / self.size
        if self.resize == "stretch":
            return np.ones_like(scales)
        kept: Array = scales.min(-1, keepdims=True) if self.resize == "crop" else scales.max(-1, keepdims=True)
        return kept / scales

    def window(self, photo: Size) -> Window:
        """The part of a photo that `fit` keeps."""
        height, width = photo
        if self.resize == "pad":
            scale = min(self.size[0] / height, self.size[1] / width)
            rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
            down, across = height / rows, width / columns
            top, left = (self.size[0] - rows) // 2, (self.size[1] - columns) // 2
            return Window(-top * down, -left * across, self.size[0] * down, self.size[1] * across)
        if self.resize == "crop":
            scale = min(height / self.size[0], width / self.size[1])
            rows, columns = max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))
            return Window((height - rows) // 2, (width - columns) // 2, rows, columns)
        return Window(0, 0, height, width)

    def fit(self, pixels: Tensor) -> Tensor:
        if (photo := size_of(pixels)) == self.size:
            return pixels
        window = self.window(photo)
        if self.resize == "pad":
            corners = window.to_size(torch.tensor([0.0, 0.0, *photo[::-1]], device="cpu"), self.size)
            left, top, right, bottom = map(round, corners.tolist())
            margins = left, self.size[1] - right, top, self.size[0] - bottom
            return torch.nn.functional.pad(stretch(pixels, (bottom - top, right - left)), margins)
        top, left, rows, columns = map(int, window)
        return stretch(pixels[..., top : top + rows, left : left + columns], self.size)

    def fit_label(self, annotation: Annotation, label: Any, photo: Size) -> Any:
        """A loaded label of an image of size `photo`, as a batch holds it."""
        return annotation.finish(reframe(label, self.window(photo), self.size), self.size)

    def with_label(self, image: ImageLike, label: Any, target: Target) -> tuple[Tensor, Any] | None:
        """For `test_dl`: an image and a label that lies on it. None for other kinds of label."""
        if (annotation := annotation_for(target, self.channels)) is None:
            return None
        pixels, photo = self.fitted(image)
        return pixels, self.fit_label(annotation, annotation.load(label, photo, name_of(image)), photo)

    def on_photo(self, image: ImageLike, target: Target, decoded: Any, probs: Any) -> Any:
        """For `predict`: a decoded prediction in the photo's own pixels."""
        if (annotation := annotation_for(target)) is None:
            return decoded
        photo = self._read(image, 1)[1]
        return annotation.on_photo(decoded, probs, self.window(photo), self.size, photo)

    @staticmethod
    def items_in(folder: str | os.PathLike[str]) -> dict[str, str]:
        """For `test_dl`: the images in a folder, by their names within it."""
        return {name: os.path.abspath(os.path.join(folder, name)) for name in image_names(folder)}

    def new_items(self, items: Any, with_labels: bool) -> Any:
        """For `test_dl`: the images in a `datasets.Dataset`. Anything else stays as it is."""
        is_one = hf_datasets.is_dataset(items) and not isinstance(items, Mapping)
        return hf_datasets.new_items(items, with_labels, self.columns) if is_one else items

    @staticmethod
    def collate(items: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        images, *others = zip(*items, strict=True)
        if others and isinstance(others[0][0], Mapping):  # A detector takes lists.
            return list(images), *map(list, others)
        return stack_images(images), *(_stack_labels(list(column)) for column in others)

    def to_json(self) -> dict[str, Any]:
        sizing = {"kind": "image", "size": list(self.size), "resize": self.resize}
        columns = {"columns": list(self.columns)} if self.columns else {}
        return {**sizing, "channels": self.channels, "mirrored": self.mirrored, **columns}

    def __repr__(self) -> str:
        channels = f", channels={self.channels}" if self.channels else ""
        return f"ReadImage(size={self.size}, resize={self.resize!r}{channels})"


def preprocess_from_json(data: Mapping[str, Any]) -> ReadImage:
    """Undo `dls.preprocess.to_json()`."""
    if data.get("kind") != "image" or set(data) - {"channels", "mirrored", "columns"} != {"kind", "size", "resize"}:
        raise ValueError(f"This version of learnkit does not know the image preprocessing {dict(data)}.")
    read = ReadImage(data["size"], data["resize"], data.get("channels", 3))
    read.mirrored, read.columns = bool(data.get("mirrored")), data.get("columns", ())
    return read


def as_size(size: Any) -> Size:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
        raise ValueError(f"size is a whole number or (height, width), from 1 to {MAX_SIDE}; got {size!r}.")
    return int(sides[0]), int(sides[1])


def stack_images(images: Sequence[Tensor]) -> Tensor:
    # Stacked as they are, uint8 pixels would become floats in 0..255 beside the others.
    mixed = len({image.dtype for image in images}) > 1
    return torch.stack([as_float(image) for image in images] if mixed else list(images)).contiguous()


def _stack_labels(labels: list[Any]) -> Any:
    return stack_images(labels) if getattr(labels[0], "ndim", 0) == 3 else default_collate(labels)
