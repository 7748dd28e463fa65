"""Spatial labels, which must move with their image: masks, pictures, points and boxes."""

from __future__ import annotations

import copy
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_convert

from learnkit.data import Boxes, Mask, Picture, Target
from learnkit.data.targets.labels import class_indices, sorted_names
from learnkit.vision.geometry import Window
from learnkit.vision.reader import ImageError, Size, read_mask, read_pixels

BACKGROUND = "background"
_SLACK = 0.25  # Of a side. Coordinates further than this outside their image were made for another size or format.


@dataclass
class Annotation(ABC):
    """How one kind of label is read, and handed to the model."""

    target: Target

    @abstractmethod
    def load(self, label: Any, size: Size, image: str) -> Any:
        """The label as torchvision's transforms take it, for an image of this size and name."""

    def finish(self, label: Any, size: Size) -> Any:
        """A loaded label that has been brought to `size`, as a batch holds it."""
        return label.as_subclass(Tensor)

    def before_transforms(self, label: Any) -> Any:
        return label

    def after_transforms(self, label: Any) -> Any:
        return label

    @abstractmethod
    def on_photo(self, decoded: Any, probs: Any, window: Window, size: Size, photo: Size) -> Any:
        """A prediction for the `window` of a photo at `size`, in the photo's own pixels."""


class MaskAnnotation(Annotation):
    def load(self, label: Any, size: Size, image: str) -> Any:
        name = os.fspath(label) if isinstance(label, str | os.PathLike) else f"The mask of {image}"
        mask = read_mask(label.unpacked() if isinstance(label, Packed) else label, name)
        if mask.shape != size:
            raise ImageError(
                f"{name} is {mask.shape[1]} wide and {mask.shape[0]} high, but its image {image} is "
                f"{size[1]} wide and {size[0]} high when upright. Save the mask at the size of its image."
            )
        return tv_tensors.Mask(self._as_classes(mask, name))

    def _as_classes(self, mask: Tensor, name: str) -> Tensor:
        n_codes, (low, high) = len(self.target.vocab or ()), map(int, torch.aminmax(mask))
        if (low >= 0 and high < n_codes) or not n_codes:
            return mask
        values = set(torch.unique(mask).tolist())
        if n_codes == 2 and values <= {0, 255} and self.target.ignore_index != 255:
            return mask // 255
        for value in sorted(values - {*range(n_codes), self.target.ignore_index}):
            raise ImageError(
                f"{name} holds the value {value}, but there are only {n_codes} codes. "
                f"If {value} marks unlabelled pixels, pass ignore={value}."
            )
        return mask

    def before_transforms(self, label: Any) -> Any:
        # A rotation fills a mask's corners with class 0. Negating the classes tells them from that fill.
        return tv_tensors.Mask(-1 - label.int())

    def after_transforms(self, label: Any) -> Any:
        return tv_tensors.Mask((-1 - label).where(label < 0, self.target.ignore_index))

    def on_photo(self, decoded: Any, probs: Any, window: Window, size: Size, photo: Size) -> Tensor:
        """Scaling the probabilities gives smooth edges. One class at a time, since a photo may be large."""
        planes = probs.reshape(-1, *probs.shape[-2:])
        planes = torch.cat([1 - planes, planes]) if len(planes) == 1 else planes
        best, mask = planes.new_full(photo, -torch.inf), planes.new_zeros(photo, dtype=torch.int64)
        for index, plane in enumerate(planes):
            scaled = F.interpolate(plane[None, None], photo, mode="bilinear")[0, 0]
            mask.masked_fill_(scaled > best, index)
            torch.maximum(best, scaled, out=best)
        return mask


@dataclass
class PictureAnnotation(Annotation):
    target: Picture
    input_channels: int | None = None

    def load(self, label: Any, size: Size, image: str) -> Any:
        pixels, own = self._read(label, image)
        if abs(own[0] * size[1] - own[1] * size[0]) > max(own) + max(size):
            raise ImageError(
                f"The target of {image} is {own[1]} wide and {own[0]} high, and the image {size[1]} and {size[0]}. "
                "They may differ in size, but must show the same view."
            )
        return tv_tensors.Image(pixels)

    def _read(self, label: Any, image: str) -> tuple[Tensor, Size]:
        if self.target.channels or self.input_channels != 1:
            return read_pixels(label, channels=self.target.channels or self.input_channels)
        pixels, size = read_pixels(label)
        if (pixels != pixels[0]).any():
            raise ImageError(
                f"{image} is read as grey, but its target is in colour. Is the model to predict the colours? Then pass "
                "target=Picture(channels=3); else Picture(channels=1)."
            )
        return pixels[:1], size

    def on_photo(self, decoded: Any, probs: Any, window: Window, size: Size, photo: Size) -> Tensor:
        return F.interpolate(decoded[None], photo, mode="bicubic", antialias=True)[0]


class PointAnnotation(Annotation):
    def load(self, label: Any, size: Size, image: str) -> Any:
        points = as_points(label, image)
        _check_inside(points, size, image, "They are x (across) and then y (down), in the image's pixels.")
        return tv_tensors.KeyPoints(points, canvas_size=size)

    def finish(self, label: Any, size: Size) -> Tensor:
        points: Tensor = label.as_subclass(Tensor)
        return 2 * points / points.new_tensor(size[::-1]) - 1

    def on_photo(self, decoded: Any, probs: Any, window: Window, size: Size, photo: Size) -> Tensor:
        return window.to_photo(decoded + 1, (2, 2))


class BoxAnnotation(Annotation):
    target: Boxes

    def load(self, label: Any, size: Size, image: str) -> Any:
        boxes, names = as_boxes(label, self.target.format, image)
        _check_inside(boxes, size, image, f"They are taken as {self.target.format}; if not, pass Boxes(format=...).")
        inside = _clipped(boxes, size)
        if (outside := (inside[:, 2:] <= inside[:, :2]).any(1)).any():
            raise ImageError(
                f"{image} is {size[1]} wide and {size[0]} high, and the box {boxes[outside][0].tolist()} lies wholly "
                "outside it. Move the box, or remove it."
            )
        indices = class_indices([names], self.target.vocab or [], lambda _: image)[0]
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
        return {"boxes": boxes, "labels": torch.tensor(indices, dtype=torch.int64)}

    def finish(self, label: Any, size: Size) -> dict[str, Tensor]:
        """Detectors refuse a box that a crop has left with no area."""
        boxes = _clipped(label["boxes"].as_subclass(Tensor), size)
        kept = (boxes[:, 2:] > boxes[:, :2] + 0.01).all(1)
        return {"boxes": boxes[kept], "labels": label["labels"][kept]}

    def on_photo(self, decoded: Any, probs: Any, window: Window, size: Size, photo: Size) -> Any:
        return decoded | {"boxes": _clipped(window.to_photo(decoded["boxes"], size), photo)}


def annotation_for(target: Target | None, channels: int | None = None) -> Annotation | None:
    """None for labels that belong to the image as a whole."""
    if target is None:
        return None
    if isinstance(target, Picture):
        return PictureAnnotation(target, channels)
    kinds: dict[str, Any] = {"mask": MaskAnnotation, "points": PointAnnotation, "boxes": BoxAnnotation}
    return kinds[target.kind](target) if target.kind in kinds else None


def checked_annotations(labels: Sequence[Any], images: Sequence[str], target: Target) -> tuple[list[Any], Target]:
    """All that can be checked without opening a file. The target gets its vocabulary, and paths become absolute."""
    target, pairs = copy.copy(target), list(zip(labels, images, strict=True))
    if target.kind == "points":
        points = [as_points(label, image) for label, image in pairs]
        count = len(target.vocab or points[0])
        for found, image in zip(points, images, strict=True):
            if len(found) != count:
                raise ValueError(f"{image} has {len(found)} points, not {count}. Every image needs all of them.")
        _check_they_are_pixels(torch.cat(points))
    elif isinstance(target, Boxes):
        boxes, names = zip(*(as_boxes(label, target.format, image) for label, image in pairs), strict=True)
        _check_they_are_pixels(torch.cat(boxes))
        classes = target.vocab or sorted_names({name for row in names for name in row})
        target.vocab = [BACKGROUND, *classes[classes[:1] == [BACKGROUND] :]]
        if any(BACKGROUND in row for row in names):
            raise ValueError(f"{BACKGROUND!r} is what lies outside all boxes. Give that class another name.")
        class_indices(names, target.vocab, images.__getitem__)
    elif isinstance(target, Mask) and target.vocab is None:
        raise ValueError("Masks need the names of their classes: pass target=Mask(codes).")
    return [os.path.abspath(label) if isinstance(label, str | os.PathLike) else label for label in labels], target


def as_points(label: Any, image: str) -> Tensor:
    points = _coordinates(label, 2, usage := f"{image}: points are (x, y) or a list of those, with none missing")
    if (points == -1).all(1).any():
        raise ValueError(f"{usage}; but it has (-1, -1), which often marks one that is.")
    return points


def as_boxes(label: Any, format: str, image: str) -> tuple[Tensor, list[Any]]:
    """The corners and the classes in `(boxes, classes)`, or in a dict of `boxes` and `labels`."""
    label = (label.get("boxes"), label.get("labels")) if isinstance(label, dict) else label
    usage = f"{image}: a label for boxes is (boxes, classes), with four numbers and a class for each box"
    if not (isinstance(label, tuple | list) and len(label) == 2 and np.ndim(label[1]) == 1):
        raise ValueError(f"{usage}; got {str(label)[:80]}.")
    given, names = _coordinates(label[0], 4, usage), [getattr(n, "item", lambda n=n: n)() for n in label[1]]
    if len(given) != len(names):
        raise ValueError(f"{usage}; got {len(given)} boxes and {len(names)} classes.")
    boxes = box_convert(given, format, "xyxy")
    if (empty := (boxes[:, 2:] <= boxes[:, :2]).any(1)).any():
        raise ValueError(
            f"{image}: the box {given[empty][0].tolist()} has no area when it is taken as {format}. Remove it, or "
            "pass target=Boxes(format=...) with 'xyxy', 'xywh' or 'cxcywh'."
        )
    return boxes, names


def _coordinates(values: Any, width: int, usage: str) -> Tensor:
    try:
        array = np.asarray(values, dtype=np.float32)
        if np.isfinite(array).all() and (array.ndim == 1 or array.shape[1:] == (width,)):
            return torch.from_numpy(array.reshape(-1, width).copy())
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{usage}; got {str(values)[:80]}.")


def _check_they_are_pixels(xy: Tensor) -> None:
    if len(xy) and xy.abs().max() <= 1.5:
        raise ValueError("All coordinates are fractions. Multiply them by each image's width and height.")


def _check_inside(xy: Tensor, size: Size, image: str, advice: str) -> None:
    shares = xy.reshape(-1, 2) / xy.new_tensor(size[::-1])
    if ((shares < -_SLACK) | (shares > 1 + _SLACK)).any():
        raise ImageError(
            f"{image} is {size[1]} wide and {size[0]} high, but has coordinates {xy.tolist()[:4]}. {advice}"
        )


def _clipped(boxes: Tensor, size: Size) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor(size[::-1] * 2))


class Packed:
    """A mask that was given as an array. Compressed, thousands of them take little memory."""

    def __init__(self, mask: Any) -> None:
        array = np.asarray(mask)
        self.shape, self.dtype, self.data = array.shape, array.dtype, zlib.compress(array.tobytes(), 1)

    def unpacked(self) -> Any:
        return np.frombuffer(zlib.decompress(self.data), self.dtype).reshape(self.shape)
