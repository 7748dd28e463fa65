"""`aug_transforms`: a crop, a flip, a rotation and a warp in one resampling, and then a change of lighting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from learnkit.data.batches import to_device
from learnkit.vision.augmentation.photos import Photos, on_one_photo, stacked
from learnkit.vision.geometry import Array
from learnkit.vision.preprocess import ReadImage
from learnkit.vision.reader import as_float

_ALMOST_0_AND_1 = 1e-12, 1 - 2**-24  # On a CPU, the logit of 0 or 1 takes 70 times as long.
_TRIES = 10  # At a view that shows every point.
_FIXED = {  # fastai's other options: their defaults, and what to do in place of another value.
    "min_zoom": (1.0, "To zoom out, pass xtra_tfms=v2.RandomZoomOut(), from torchvision."),
    "mode": ("bilinear", "Masks take the nearest pixel by themselves."),
    "pad_mode": ("reflection", "For black margins, pass resize='pad' to the loaders."),
    "align_corners": (True, "Leave it out: labels stay in line with their images."),
    "batch": (False, "Leave it out: each image gets changes of its own."),
}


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
    *,
    size: int | Sequence[int] | None = None,
    xtra_tfms: Any = None,
    **fixed: Any,
) -> list[Any]:
    """fastai's set of augmentations, for `augment=`. They move masks, pictures, points and boxes too.

        dls = ImageDataLoaders.from_folder("photos", augment=aug_transforms(min_scale=0.5))

    mult: multiplies `max_rotate` (in degrees), `max_lighting` and `max_warp`.
    flip_vert: also flip upside down and turn by 90 degrees, as suits views from above.
    min_scale: the smallest share of the area that a crop keeps.
    size: takes the place of the loaders' `size`, for validation and prediction too.
    xtra_tfms: further transforms, such as torchvision's, to run after these.
    """
    for name, value in fixed.items():
        if name not in _FIXED:
            raise TypeError(f"aug_transforms has no option {name}=.")
        usual, advice = _FIXED[name]
        if value != usual:
            raise ValueError(f"aug_transforms takes only {name}={usual!r}. {advice}")
    view = RandomView(do_flip, flip_vert, mult * max_rotate, max_zoom, mult * max_warp, p_affine, min_scale)
    lighting = [RandomLighting(mult * max_lighting, p_lighting)] if mult * max_lighting else []
    further = [xtra_tfms] if callable(xtra_tfms) else xtra_tfms or []
    return [view if size is None else replace(view, read=ReadImage(size)), *lighting, *further]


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
    read: ReadImage | None = field(default=None, repr=False)  # The loaders put theirs here, after taking its size.

    def __post_init__(self) -> None:
        if not (0 < self.min_scale <= 1 <= self.max_zoom and 0 <= self.max_warp < 1 and 0 <= self.p <= 1):
            raise ValueError(f"Expected 0 < min_scale <= 1 <= max_zoom, a warp under 1 and a probability; got {self}.")

    @property
    def zoom(self) -> float:
        """The most by which it enlarges."""
        return self.max_zoom / math.sqrt(self.min_scale)

    def __call__(self, *parts: Any) -> Any:
        return on_one_photo(self.on_batch, parts)

    def on_batch(self, photos: Photos, generator: torch.Generator | None = None) -> Photos:
        read = self.read or ReadImage(photos.sizes[0].tolist(), "stretch")
        shares, aspect = read.shares(photos.sizes), read.size[1] / read.size[0]
        matrices = self._draw(shares, aspect, generator)
        # A model cannot learn a point that it does not see. If the tries all lose one, nothing is cut or turned.
        for view in [*[self] * (_TRIES - 1), replace(self, p=0, min_scale=1)] if photos.are_points else ():
            assert photos.owners is not None
            lost = np.unique(photos.owners[(abs(photos.xy_in(matrices)) > 1).any(1)])
            if not len(lost):
                break
            matrices[lost] = view._draw(shares[lost], aspect, generator)
        # A mirrored margin looks natural, but would show objects that have no box or point.
        return photos.viewed(matrices, read.size, mirrors=read.resize != "pad" and photos.xy is None)

    def _draw(self, shares: Array, aspect: float, generator: torch.Generator | None) -> Array:
        """For each photo, the homography from its view to it, each running from -1 to 1."""
        draws = _uniform(14, len(shares), generator)
        (area, zoom), (x, y, angle, *tilts) = draws[:2], 2 * draws[2:7] - 1
        (zooms, turns, *tilted), coins = draws[7:11] < self.p, draws[11:] < 0.5
        side = np.sqrt(self.min_scale + (1 - self.min_scale) * area) / (1 + (self.max_zoom - 1) * zoom * zooms)
        (down, across), zero, one = side * shares.T, np.zeros(len(shares)), np.ones(len(shares))
        crop = np.array([[across, zero, x * abs(1 - across)], [zero, down, y * abs(1 - down)], [zero, zero, one]])
        angle = math.radians(self.max_rotate) * angle * turns
        cos, sin, tilt = np.cos(angle), np.sin(angle), np.multiply(tilts, tilted) * self.max_warp / 2
        turn = np.array([[cos, -sin / aspect, zero], [sin * aspect, cos, zero], [*tilt, one]])
        matrices: Array = np.einsum("ijn,jkn->nik", crop, turn)
        if self.flip_vert and self.do_flip and aspect == 1:
            matrices[coins[2]] = matrices[coins[2]][..., [1, 0, 2]]
        matrices[coins[0] & self.do_flip, :, 0] *= -1
        matrices[coins[1] & self.flip_vert, :, 1] *= -1
        return matrices


@dataclass(frozen=True)
class RandomLighting:
    """Brightness and contrast. They change in logit space, so that black stays black and white stays white."""

    max_lighting: float = 0.2
    p: float = 0.75

    def __post_init__(self) -> None:
        if not (0 <= self.max_lighting < 1 and 0 <= self.p <= 1):
            raise ValueError(f"Expected a max_lighting from 0 to under 1, and a probability; got {self}.")

    def __call__(self, *parts: Any) -> Any:
        return on_one_photo(self.on_batch, parts)

    def on_batch(self, photos: Photos, generator: torch.Generator | None = None) -> Photos:
        if len(photos.images) > 1:
            return photos  # A depth map must not change with the light, and a sharper copy must not differ in it.
        images, (chances, amounts) = (
            as_float(stacked(photos.images[0])),
            np.split(_uniform(4, len(photos), generator), 2),
        )
        brightness, contrast = (2 * amounts - 1) * (chances < self.p)
        shift, gain = 2 * np.arctanh(brightness * self.max_lighting), (1 - self.max_lighting) ** contrast
        (numbers,) = to_device((torch.from_numpy(np.array([shift, gain], np.float32)),), images.device)
        shift, gain = numbers[..., None, None, None].unbind()
        return replace(photos, images=[images.clamp_(*_ALMOST_0_AND_1).logit_().add_(shift).mul_(gain).sigmoid_()])


def _uniform(n_rows: int, n_photos: int, generator: torch.Generator | None) -> Array:
    """Drawn on the host, so that they are the same for every device. NumPy is the quicker for such small arrays."""
    return torch.rand(n_rows, n_photos, generator=generator, dtype=torch.float64, device="cpu").numpy()
