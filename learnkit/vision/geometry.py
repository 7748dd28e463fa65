"""Resizing an image, and whatever lies on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as vision

from learnkit._utils.tree import map_tensors
from learnkit.vision.reader import Size

Array: TypeAlias = "np.ndarray[Any, Any]"
COORDINATES = (tv_tensors.KeyPoints, tv_tensors.BoundingBoxes)


class Window(NamedTuple):
    """A part of a photo, in its pixels. It reaches past the edges where the photo is padded."""

    top: float
    left: float
    height: float
    width: float

    def to_size(self, xy: Tensor, size: Size) -> Tensor:
        """From the photo's pixels to those of this part, once it has been brought to `size`."""
        pairs = (xy.reshape(-1, 2) - xy.new_tensor([self.left, self.top])) * self._scale(xy, size)
        return pairs.reshape(xy.shape)

    def to_photo(self, xy: Tensor, size: Size) -> Tensor:
        pairs = xy.reshape(-1, 2) / self._scale(xy, size) + xy.new_tensor([self.left, self.top])
        return pairs.reshape(xy.shape)

    def _scale(self, like: Tensor, size: Size) -> Tensor:
        return like.new_tensor([size[1] / self.width, size[0] / self.height])


def reframe(label: Any, window: Window, size: Size) -> Any:
    """Move a label as its image's `window` is brought to `size`. Masks and pictures are stretched whole."""

    def move(part: Tensor) -> Tensor:
        plain = part.as_subclass(Tensor)
        if isinstance(part, COORDINATES):
            return with_coordinates(part, window.to_size(plain, size), size)
        if isinstance(part, tv_tensors.Mask):
            return tv_tensors.Mask(stretch_mask(plain, size))  # type: ignore[no-any-return]
        return tv_tensors.Image(stretch(plain, size)) if isinstance(part, tv_tensors.Image) else part

    return map_tensors(move, label)


def with_coordinates(like: Tensor, xy: Tensor, size: Size) -> Tensor:
    if isinstance(like, tv_tensors.KeyPoints):
        return tv_tensors.KeyPoints(xy, canvas_size=size)  # type: ignore[no-any-return]
    return tv_tensors.BoundingBoxes(xy, format="XYXY", canvas_size=size)  # type: ignore[no-any-return]


def corners_of(part: Tensor, size: Size) -> Array:
    """Points, or the four corners of each box, as rows that run from -1 to 1 over an image of this size."""
    xy = part.as_subclass(Tensor).cpu().double().numpy()
    xy = xy[:, [0, 1, 2, 1, 0, 3, 2, 3]] if xy.shape[-1] == 4 else xy
    corners: Array = 2 * xy.reshape(-1, 2) / size[::-1] - 1
    return corners


def from_corners(corners: Array, shape: Sequence[int], size: Size) -> Tensor:
    """Undo `corners_of`. A box becomes the one around its corners."""
    xy = torch.from_numpy((corners + 1) / 2 * size[::-1]).float()
    return torch.cat(xy.view(-1, 4, 2).aminmax(dim=1), 1) if shape[-1] == 4 else xy.view(*shape)


def size_of(pixels: Tensor) -> Size:
    *_, height, width = pixels.shape
    return height, width


def stretch(pixels: Tensor, size: Size) -> Tensor:
    return pixels if pixels.shape[-2:] == size else vision.resize_image(pixels, list(size))


def stretch_mask(mask: Tensor, size: Size) -> Tensor:
    """Each new pixel takes the value under its centre, so that the mask stays on its image and no class is invented."""
    for axis, new in zip((-2, -1), size, strict=True):
        if (old := mask.shape[axis]) != new:
            mask = mask.index_select(axis, (2 * torch.arange(new, device=mask.device) + 1) * old // (2 * new))
    return mask
