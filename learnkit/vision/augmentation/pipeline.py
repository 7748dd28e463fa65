"""What `augment=` asks for. learnkit's steps and flips change a whole batch; other transforms see one photo."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import autoaugment, transforms, v2

from learnkit._utils.tree import tensors
from learnkit.data import Target
from learnkit.data.batches import to_device
from learnkit.vision.annotations import Annotation
from learnkit.vision.augmentation.alignment import aligned, expands_coordinates
from learnkit.vision.augmentation.photos import Photos, flip_rows, to_dtype
from learnkit.vision.augmentation.transforms import RandomLighting, RandomView, aug_transforms
from learnkit.vision.geometry import Window, reframe, size_of
from learnkit.vision.preprocess import ReadImage
from learnkit.vision.reader import ImageError, ImageLike, Size, read_pixels

Batch = tuple[Tensor, ...]
Augment: TypeAlias = bool | Callable[..., Any] | Sequence[Callable[..., Any]] | None

# They take one image. A user's subclass may take a mask too, so only these exact classes are refused.
_V1_TRANSFORMS = {getattr(module, name) for module in (transforms, autoaugment) for name in module.__all__}
_RESIZING = (transforms.Resize, v2.Resize, v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter, v2.RandomIoUCrop)
_FLIP_AXES = {module.RandomHorizontalFlip: -1 for module in (v2, transforms)}
_FLIP_AXES |= {module.RandomVerticalFlip: -2 for module in (v2, transforms)}
_FLIP = v2.RandomHorizontalFlip()
_CROP = RandomView(do_flip=False, min_scale=0.8)  # For points: in a mirror, the left eye would be the right one.


def augmenters(
    augment: Augment, read: ReadImage, target: Target, annotation: Annotation | None
) -> tuple[Callable[[Batch], Batch] | None, PhotoAugment | None]:
    """What changes each collated batch, and what changes the photos before they have the loaders' size.

    `aug_transforms(size=)` sets the size of `read`.
    """
    if augment is True and annotation is None:
        return None if target.kind == "number" else shift_and_flip, None  # A flip would change an angle.
    if not augment:
        return None, None
    if augment is True:
        augment = _CROP if target.kind == "points" else _FLIP
    steps = list(augment) if isinstance(augment, Sequence) else [augment]
    for step in _all_steps(steps):
        if not callable(step) or isinstance(step, type) or step is aug_transforms:
            raise TypeError(f"augment takes True, False or transforms such as aug_transforms(); got {step!r}.")
        if annotation is not None and type(step) in _V1_TRANSFORMS:
            raise TypeError(f"{type(step).__name__} cannot move a label with its image. Use torchvision.transforms.v2.")
        if isinstance(step, RandomView) and step.read is not None:
            read.size = step.read.size
        if expands_coordinates(step, target.kind) and step.center is not None:
            raise ValueError(f"With expand=True, RandomRotation moves {target.kind} rightly only without center=.")
    steps = [replace(step, read=read) if isinstance(step, RandomView) else step for step in steps]
    return None, PhotoAugment(steps, read, annotation)


def mirrors(of_batches: Any, of_photos: PhotoAugment | None) -> bool:
    """Whether these flip images from left to right."""
    flips = (v2.RandomHorizontalFlip, transforms.RandomHorizontalFlip)
    steps = _all_steps(of_photos.steps if of_photos else ())
    return of_batches is shift_and_flip or any(isinstance(s, flips) or getattr(s, "do_flip", False) for s in steps)


def _all_steps(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        yield step
        yield from _all_steps(getattr(step, "transforms", ()))


def shift_and_flip(batch: Batch, generator: torch.Generator | None = None) -> Batch:
    """Move each image by up to a sixteenth of its sides, and mirror it with probability 0.5."""
    count, _, height, width = batch[0].shape
    down, across = height // 16, width // 16
    corners = [torch.randint(2 * margin + 1, (count,), generator=generator, device="cpu") for margin in (down, across)]
    draws = torch.stack([torch.arange(count, device="cpu"), *corners])
    draws, chosen = to_device((draws, torch.rand(count, generator=generator, device="cpu") < 0.5), batch[0].device)
    rows, tops, lefts = draws.unbind()
    windows = F.pad(batch[0], (across, across, down, down), "reflect").unfold(2, height, 1).unfold(3, width, 1)
    return flip_rows(windows[rows, :, tops, lefts], chosen, -1).contiguous(), *batch[1:]


@dataclass
class PhotoAugment:
    """Runs transforms on photos and their labels, and brings the results to the loaders' size.

    Checkpoints store its `repr`, and those of the steps.
    """

    steps: list[Callable[..., Any]]
    read: ReadImage
    annotation: Annotation | None = field(repr=False)

    def __post_init__(self) -> None:
        self.zoom = max(filter(None, map(_zoom, _all_steps(self.steps))), default=None)
        """The most by which a step enlarges; None if no step sets the scale."""
        self._is_fitted = self.zoom is None and self.read.resize != "crop"  # Then that shows all of the photo.

    @property
    def takes_batches(self) -> bool:
        return self._n_batch_steps == len(self.steps)

    @property
    def _n_batch_steps(self) -> int:
        """How many of the first steps take a batch. Photos differ in size until a view, so that must come first."""
        kinds = list(map(type, self.steps))
        n_known = len(list(takewhile({RandomView, RandomLighting, *_FLIP_AXES}.__contains__, kinds)))
        return n_known if kinds[0] is RandomView or (n_known == len(kinds) and RandomView not in kinds) else 0

    def on_batch(self, photos: Photos, generator: torch.Generator | None = None) -> Photos:
        """Run the steps that take a batch."""
        steps: list[Any] = self.steps[: self._n_batch_steps]
        for step in steps:
            if axis := _FLIP_AXES.get(type(step)):
                photos = photos.flipped(torch.rand(len(photos), generator=generator, device="cpu") < step.p, axis)
            else:
                photos = step.on_batch(photos, generator)
        return photos

    @property
    def slot(self) -> int:
        """The pixels that `source` gives for a photo of 16:9."""
        return math.ceil(math.prod(self.read.size) * (1 if self._is_fitted else 1.8 * (self.zoom or 1) ** 2))

    def source(self, image: ImageLike) -> tuple[Tensor, Size]:
        """The pixels that the transforms start from, and the photo's own size."""
        return self.read.fitted(image) if self._is_fitted else self.read.whole(image, self.zoom)

    def __call__(self, image: ImageLike) -> Tensor:
        return self._apply(self.steps, self.source(image)[0])

    def apply_to_each(self, pixels: list[Tensor]) -> list[Tensor]:
        """For transforms of the user's. Any views that come before those are taken of the whole batch."""
        if n_done := self._n_batch_steps:
            views = self.on_batch(Photos([pixels], [], np.array(list(map(size_of, pixels))))).images[0]
            pixels = [to_dtype(view, photo.dtype) for view, photo in zip(views, pixels, strict=True)]
        return [self._apply(self.steps[n_done:], photo) for photo in pixels]

    def _apply(self, steps: list[Callable[..., Any]], pixels: Tensor) -> Tensor:
        image = pixels.as_subclass(tv_tensors.Image)
        for step in steps:
            image = step(image)
        return self.read.fit(self._checked(image))

    def apply_with_label(self, pixels: Tensor, label: Any, photo: Size) -> tuple[Tensor, Any]:
        assert self.annotation is not None
        size = size_of(pixels)
        if isinstance(label, tv_tensors.Image) and label.shape[-1] > size[1] and not self._is_fitted:
            # A target of higher resolution keeps its detail, and the input is enlarged to match.
            pixels = reframe(tv_tensors.Image(pixels), Window(0, 0, *size), size := size_of(self.source(label)[0]))
        if isinstance(label, tv_tensors.Mask) and isinstance(self.steps[0], RandomView):
            size = min(photo, (2 * size[0], 2 * size[1]))  # It samples a mask of any size, so edges are rounded once.
        label = reframe(label, self.read.window(photo) if self._is_fitted else Window(0, 0, *photo), size)
        image, label = tv_tensors.Image(pixels), self.annotation.before_transforms(label)
        for step in self.steps:
            image, label = aligned(step, self.annotation.target.kind)(image, label)
        pixels = self._checked(image)
        if any(v2.functional.get_size(part) != list(size_of(pixels)) for part in tensors(label)[:1]):
            raise ValueError("The transforms in augment= gave an image and a label of different sizes.")
        label = self.annotation.after_transforms(label)
        return self.read.fit(pixels), self.read.fit_label(self.annotation, label, size_of(pixels))

    def _checked(self, image: Any) -> Tensor:
        try:
            return read_pixels(image, channels=self.read.channels)[0]
        except ImageError as error:
            raise ValueError(
                "The transforms in augment= must give an image: uint8, or floats in 0..1. Leave out Normalize, which "
                "runs later, on the device."
            ) from error


def _zoom(step: Any) -> float | None:
    if isinstance(step, v2.RandomResizedCrop | transforms.RandomResizedCrop):
        return 1 / math.sqrt(min(max(step.scale[0], 0.01), 1))
    return step.zoom if isinstance(step, RandomView) else 2.0 if isinstance(step, _RESIZING) else None
