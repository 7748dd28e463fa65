"""`aug_transforms`: a crop, a flip, a rotation and a warp in one resampling, and then a change of lighting."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import tv_tensors

from learnkit._utils.tree import map_tensors, tensors
from learnkit.vision.geometry import COORDINATES, size_of, with_coordinates
from learnkit.vision.preprocess import ReadImage
from learnkit.vision.reader import Size

_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_TRIES = 10  # At a view that shows every point.


def aug_transforms(
    mult: float = 1.0,
    do_flip: bool = True,
    flip_vert: bool = False,
    max_rotate: float = 10.0,
    max_zoom: float = 1.1,
    max_lighting: float = 0.2,
    max_warp: float = 0.2,
    p_affine: float = 0.75,
    p_lighting: float = 0.75,
    min_scale: float = 1.0,
) -> list[Any]:
    """fastai's set of augmentations, for `augment=`. They move masks, pictures, points and boxes too.

        dls = ImageDataLoaders.from_folder("photos", augment=aug_transforms(min_scale=0.5))

    mult: multiplies `max_rotate` (in degrees), `max_lighting` and `max_warp`.
    flip_vert: also flip upside down and turn by 90 degrees, as suits views from above.
    min_scale: the smallest share of the area that a crop keeps.
    """
    view = RandomView(do_flip, flip_vert, mult * max_rotate, max_zoom, mult * max_warp, p_affine, min_scale)
    return [view, *([RandomLighting(mult * max_lighting, p_lighting)] if mult * max_lighting else [])]


@dataclass(frozen=True)
class RandomView:
    """A view of the photo at the loaders' size, from a random place and angle."""

    do_flip: bool = True
    flip_vert: bool = False
    max_rotate: float = 0.0
    max_zoom: float = 1.0
    max_warp: float = 0.0
    p: float = 0.75
    min_scale: float = 1.0
    read: ReadImage | None = field(default=None, repr=False)  # The loaders fill it in.

    def __post_init__(self) -> None:
        if not (0 < self.min_scale <= 1 <= self.max_zoom and 0 <= self.max_warp < 1 and 0 <= self.p <= 1):
            raise ValueError(f"Expected 0 < min_scale <= 1 <= max_zoom, a warp under 1 and a probability; got {self}.")

    @property
    def zoom(self) -> float:
        """The most by which it enlarges."""
        return self.max_zoom / math.sqrt(self.min_scale)

    def __call__(self, *parts: Any) -> Any:
        found = tensors(parts)
        photo = size_of(found[0])
        read = self.read or ReadImage(photo, "stretch")
        points = [part.as_subclass(Tensor) for part in found if isinstance(part, tv_tensors.KeyPoints)]
        matrix = self._draw_showing(points, read, photo)
        grid = _grids(matrix[None], read.size)
        # A mirrored margin looks natural, but would show objects that have no box or point.
        mirrors = read.resize != "pad" and not any(isinstance(part, COORDINATES) for part in found)

        def move(part: Tensor) -> Any:
            plain = part.as_subclass(Tensor)
            if isinstance(part, COORDINATES):
                return with_coordinates(part, _moved(plain, matrix, photo, read.size), read.size)
            if isinstance(part, tv_tensors.Mask):
                return tv_tensors.Mask(_sample(plain[None, None], grid, "nearest", mirrors)[0, 0])
            is_image = isinstance(part, tv_tensors.Image) or part is found[0]
            return (
                _sample(plain[None], grid, "bilinear", mirrors)[0].as_subclass(tv_tensors.Image) if is_image else part
            )

        return map_tensors(move, parts if len(parts) > 1 else parts[0])

    def on_batch(self, images: Tensor) -> Tensor:
        """Each of these photos, which have no label to move, gets a view of its own."""
        photo = size_of(images)
        read = self.read or ReadImage(photo, "stretch")
        grids = _grids(np.stack([self._draw(read, photo) for _ in range(len(images))]), read.size)
        return _sample(images, grids, "bilinear", read.resize != "pad")

    def _draw_showing(self, points: list[Tensor], read: ReadImage, photo: Size) -> Any:
        """A model cannot learn a point that it does not see. If the tries all lose one, nothing is cut or turned."""
        for _ in range(_TRIES):
            matrix = self._draw(read, photo)
            shares = (_moved(xy, matrix, photo, (1, 1)) for xy in points)
            if all(((share >= 0) & (share <= 1)).all() for share in shares):
                return matrix
        return replace(self, p=0, min_scale=1)._draw(read, photo)

    def _draw(self, read: ReadImage, photo: Size) -> Any:
        """The homography from the view to the photo, each running from -1 to 1."""
        draws: Iterator[float] = iter(torch.rand(16, device="cpu").tolist())

        def between(low: float, high: float) -> float:
            return low + (high - low) * next(draws)

        def sometimes(low: float, high: float, otherwise: float) -> float:
            return between(low, high) if next(draws) < self.p else otherwise

        window, aspect = read.window(photo), read.size[1] / read.size[0]
        side = math.sqrt(between(self.min_scale, 1)) / sometimes(1, self.max_zoom, 1)
        across, down = side * window.width / photo[1], side * window.height / photo[0]
        x, y = between(-1, 1) * abs(1 - across), between(-1, 1) * abs(1 - down)
        crop = np.array([[across, 0, x], [0, down, y], [0, 0, 1]])
        angle = math.radians(sometimes(-self.max_rotate, self.max_rotate, 0))
        cos, sin = math.cos(angle), math.sin(angle)
        tilt = [sometimes(-self.max_warp, self.max_warp, 0) / 2 for _ in range(2)]
        turn = np.array([[cos, -sin / aspect, 0], [sin * aspect, cos, 0], [*tilt, 1]])
        flips = [-1 if wanted and next(draws) < 0.5 else 1 for wanted in (self.do_flip, self.flip_vert)]
        transposes = self.flip_vert and self.do_flip and aspect == 1 and next(draws) < 0.5
        return (crop @ turn)[:, [1, 0, 2] if transposes else slice(None)] * [*flips, 1]


@lru_cache(maxsize=8)
def _pixel_centres(n: int) -> Any:
    return (2 * np.arange(n, dtype=np.float32) + 1) / n - 1


def _grids(matrices: Any, size: Size) -> Tensor:
    """In NumPy, whose operations on small arrays take a fraction of torch's time."""
    of_x, of_y, constant = matrices.astype(np.float32).T[..., None, None]
    places = of_x * _pixel_centres(size[1]) + (of_y * _pixel_centres(size[0])[:, None] + constant)
    return torch.from_numpy((places[:2] / places[2]).transpose(1, 2, 3, 0))


def _sample(images: Tensor, grids: Tensor, mode: str, mirrors: bool) -> Tensor:
    views = F.grid_sample(images.float(), grids, mode, "reflection" if mirrors else "zeros", align_corners=False)
    return views if images.is_floating_point() else views.round_().to(images.dtype)


def _moved(xy: Tensor, matrix: Any, photo: Size, size: Size) -> Tensor:
    """Points in the view's pixels. A box becomes the one around its four corners."""
    is_box = xy.shape[-1] == 4
    points = (xy[:, [0, 1, 2, 1, 0, 3, 2, 3]] if is_box else xy).reshape(-1, 2)
    places = (
        F.pad(2 * points / xy.new_tensor(photo[::-1]) - 1, (0, 1), value=1.0) @ xy.new_tensor(np.linalg.inv(matrix)).T
    )
    points = (places[:, :2] / places[:, 2:].clamp(min=0.1) + 1) / 2 * xy.new_tensor(size[::-1])
    return torch.cat(points.view(-1, 4, 2).aminmax(dim=1), 1) if is_box else points.view(xy.shape)


@dataclass(frozen=True)
class RandomLighting:
    """Brightness and contrast. They change in logit space, so that black stays black and white stays white."""

    max_lighting: float = 0.2
    p: float = 0.75

    def __post_init__(self) -> None:
        if not (0 <= self.max_lighting < 1 and 0 <= self.p <= 1):
            raise ValueError(f"Expected a max_lighting from 0 to under 1, and a probability; got {self}.")

    def __call__(self, *parts: Any) -> Any:
        if sum(isinstance(part, tv_tensors.Image) for part in parts) > 1:
            return parts  # A depth map must not change with the light, and a sharper copy must not differ in it.

        def change(part: Tensor) -> Any:
            if not isinstance(part, tv_tensors.Image) and part is not parts[0]:
                return part
            return self.on_batch(part.as_subclass(Tensor)[None])[0].as_subclass(tv_tensors.Image)

        return map_tensors(change, parts if len(parts) > 1 else parts[0])

    def on_batch(self, images: Tensor) -> Tensor:
        chances, amounts = torch.rand(2, 2, len(images), 1, device="cpu").numpy()
        brightness, contrast = (2 * amounts - 1) * (chances < self.p)
        shift, gain = 2 * np.arctanh(brightness * self.max_lighting), (1 - self.max_lighting) ** contrast

        def curve(values: Any) -> Any:
            """sigmoid((logit(values) + shift) * gain), in a form that has no infinities."""
            light = (values * np.exp(shift)) ** gain
            return light / (light + (1 - values) ** gain)

        rows = images.flatten(1).numpy()
        if images.dtype != torch.uint8:
            return torch.from_numpy(curve(rows.clip(0, 1)).reshape(images.shape))
        tables = (255 * curve(_LEVELS) + 0.5).astype(np.uint8)
        return torch.from_numpy(np.stack(list(map(np.take, tables, rows))).reshape(images.shape))
