"""A batch of photos with whatever lies on them, and the two ways in which it is moved: resampling and flipping.

Pixels may be on any device. Coordinates stay on the host, where a box can be dropped without a read from the device.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import tv_tensors

from learnkit._utils.tree import map_tensors, tensors
from learnkit.data.batches import to_device
from learnkit.vision.geometry import COORDINATES, Array, corners_of, from_corners, size_of, with_coordinates
from learnkit.vision.preprocess import stack_images
from learnkit.vision.reader import Size, as_float

Planes: TypeAlias = Tensor | Sequence[Tensor]
"""An image or a mask for each photo. In a sequence they may differ in size. A stack is a copy, free to edit."""

_IN_CPU_CACHE = 2**18  # Values.


@dataclass(frozen=True)
class Photos:
    images: list[Planes]
    """The photos, and then any pictures that are their targets."""
    masks: list[Planes]
    sizes: Array
    """The height and width of each photo. Only their ratio counts."""
    xy: Array | None = None
    """A row for each point, or for each corner of a box. A photo runs from -1 to 1."""
    owners: Array | None = None
    """The photo that each row of `xy` lies on."""
    are_points: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    def viewed(self, matrices: Array, size: Size, mirrors: bool) -> Photos:
        """matrices: the homography from each view to its photo. mirrors: reflect at the edges, or else pad with 0."""
        padding = "reflection" if mirrors else "zeros"
        images: list[Planes] = [_resampled(planes, matrices, size, "bilinear", padding) for planes in self.images]
        masks: list[Planes] = [_resampled(planes, matrices, size, "nearest", padding).long() for planes in self.masks]
        sizes = np.broadcast_to(size, self.sizes.shape)
        return replace(self, images=images, masks=masks, sizes=sizes, xy=self.xy_in(matrices))

    def xy_in(self, matrices: Array) -> Any:
        if self.xy is None:
            return None
        inverses = np.linalg.inv(matrices)[self.owners]
        places = (inverses[:, :, :2] * self.xy[:, None]).sum(2) + inverses[:, :, 2]
        return places[:, :2] / places[:, 2:].clip(min=0.1)

    def flipped(self, chosen: Tensor, axis: int) -> Photos:
        """chosen: a boolean for each photo, on the host. axis: -1 or -2."""
        (on_device,), xy = to_device((chosen,), device_of(self.images[0])), self.xy
        if xy is not None:
            xy = np.where(chosen.numpy()[self.owners, None] & [axis == -1, axis == -2], -xy, xy)
        images: list[Planes] = [flip_rows(stacked(planes), on_device, axis) for planes in self.images]
        masks: list[Planes] = [flip_rows(stacked(planes), on_device, axis) for planes in self.masks]
        return replace(self, images=images, masks=masks, xy=xy)


def on_one_photo(step: Callable[[Photos], Photos], parts: tuple[Any, ...]) -> Any:
    """Run a batch's step as torchvision runs a transform: on an image, and on the `tv_tensors` that go with it."""
    found = tensors(parts)
    masks = [part for part in found if isinstance(part, tv_tensors.Mask)]
    coordinates = [part for part in found if isinstance(part, COORDINATES)]
    images = [part for part in found if isinstance(part, tv_tensors.Image) or part is found[0]]
    photos = Photos(_batches_of_one(images), _batches_of_one(masks), np.array([size_of(found[0])]))
    corners = [corners_of(part, size_of(found[0])) for part in coordinates]
    if corners:
        xy, are_points = np.concatenate(corners), any(isinstance(part, tv_tensors.KeyPoints) for part in coordinates)
        photos = replace(photos, xy=xy, owners=np.zeros(len(xy), int), are_points=are_points)
    photos = step(photos)
    size, new = size_of(photos.images[0][0]), {}
    for part, (image,) in zip(images, photos.images, strict=True):
        new[part] = tv_tensors.Image(to_dtype(image, part.dtype))
    for part, (mask,) in zip(masks, photos.masks, strict=True):
        new[part] = tv_tensors.Mask(mask.to(part.dtype))
    for part, own, end in zip(coordinates, corners, np.cumsum([len(own) for own in corners]), strict=True):
        assert photos.xy is not None
        new[part] = with_coordinates(part, from_corners(photos.xy[end - len(own) : end], part.shape, size), size)
    return map_tensors(lambda part: new.get(part, part), parts if len(parts) > 1 else parts[0])


def _batches_of_one(parts: Sequence[Tensor]) -> list[Planes]:
    return [[part.as_subclass(Tensor)] for part in parts]


def to_dtype(image: Tensor, dtype: torch.dtype) -> Tensor:
    """Back from the floats in 0..1 that a step may have made of it."""
    return (image.mul(255).round_() if image.is_floating_point() and dtype == torch.uint8 else image).to(dtype)


def device_of(planes: Planes) -> torch.device:
    return (planes if isinstance(planes, Tensor) else planes[0]).device


def stacked(planes: Planes) -> Tensor:
    if isinstance(planes, Tensor):
        return planes
    return stack_images(planes) if planes[0].ndim == 3 else torch.stack(list(planes))


def places_by_shape(planes: Planes, most: int = 2**62) -> list[list[int]]:
    """The places of planes that can be stacked. A stack of several has at most `most` values."""
    groups = defaultdict(list)
    for place, plane in enumerate(planes):
        groups[plane.numel(), plane.shape, plane.dtype].append(place)
    steps = [(places, max(1, most // n_values)) for (n_values, _, _), places in groups.items()]
    return [places[start : start + step] for places, step in steps for start in range(0, len(places), step)]


def unstacked(groups: Sequence[tuple[Sequence[int], Tensor]]) -> list[Tensor]:
    """The members of these stacks, each at its place. They are views."""
    found = {place: plane for places, stack in groups for place, plane in zip(places, stack.unbind(), strict=True)}
    return [found[place] for place in range(len(found))]


def flip_rows(batch: Tensor, chosen: Tensor, axis: int) -> Tensor:
    return torch.where(chosen.view(-1, *[1] * (batch.ndim - 1)), batch.flip(axis), batch)


def _resampled(planes: Planes, matrices: Array, size: Size, mode: str, padding: str) -> Tensor:
    """Floats: in 0..1 for images."""
    step = max(1, _IN_CPU_CACHE // max(planes[0].numel(), 3 * size[0] * size[1]))
    if step >= len(planes) or device_of(planes).type != "cpu":
        return _resampled_at_once(planes, matrices, size, mode, padding)
    views = planes[0].new_empty((len(planes), *planes[0].shape[:-2], *size), dtype=torch.float32)
    for part in (slice(start, start + step) for start in range(0, len(planes), step)):
        views[part] = _resampled_at_once(planes[part], matrices[part], size, mode, padding)
    return views


def _resampled_at_once(planes: Planes, matrices: Array, size: Size, mode: str, padding: str) -> Tensor:
    """Photos may be far larger than their views, so only as many values as a batch has are floats at a time."""

    def sampled(places: list[int], grid: Tensor) -> Tensor:
        stack = torch.stack([planes[i] for i in places])
        stack = stack[:, None].float() if mode == "nearest" else as_float(stack).float()
        views = F.grid_sample(stack, grid, mode, padding, align_corners=False)
        return views[:, 0] if mode == "nearest" else views

    groups = places_by_shape(planes, most=len(planes) * 3 * size[0] * size[1])
    grids = _grids(matrices[np.concatenate(groups)], size, device_of(planes))
    views = list(map(sampled, groups, torch.split(grids, list(map(len, groups)))))
    return views[0] if len(views) == 1 else torch.stack(unstacked(list(zip(groups, views, strict=True))))


def _grids(matrices: Array, size: Size, device: torch.device) -> Tensor:
    """Where each pixel of each view lies on its photo. A matrix product would round that to TF32 or to half."""
    (columns,) = to_device((torch.from_numpy(np.ascontiguousarray(matrices.T, np.float32)),), device)
    of_x, of_y, constant = columns[..., None, None].unbind()
    y, x = (torch.linspace(1 / n - 1, 1 - 1 / n, n, dtype=torch.float32, device=device) for n in size)
    places = torch.addcmul(torch.addcmul(constant, of_y, y[:, None]), of_x, x)
    return places[:2].div_(places[2]).permute(1, 2, 3, 0)
