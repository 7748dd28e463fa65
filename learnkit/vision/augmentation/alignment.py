"""Two of torchvision's transforms leave coordinates up to a pixel away from what they mark. This puts them back.

Its flips mirror a point about the last pixel's index, although all else measures from the image's edge. With
`expand=True`, a rotation rounds the new canvas in one way for the image and in another for points and boxes.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from learnkit.vision.geometry import Window, reframe, size_of


def aligned(step: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """`step`, for an image and a target of this `kind`. The user's own transform is not changed."""
    flips_points = kind == "points" and isinstance(step, v2.RandomHorizontalFlip | v2.RandomVerticalFlip)
    if flips_points or expands_coordinates(step, kind):
        return partial(_recentred, step)
    if isinstance(step, v2.Compose | v2.RandomApply | v2.RandomChoice | v2.RandomOrder):
        container: Callable[..., Any] = copy.copy(step)
        vars(container)["transforms"] = [aligned(inner, kind) for inner in step.transforms]  # Even over a ModuleList.
        return container
    return step


def expands_coordinates(step: Any, kind: str) -> bool:
    return kind in ("points", "boxes") and isinstance(step, v2.RandomRotation) and step.expand


def _recentred(step: Callable[..., Any], image: Tensor, label: Any) -> tuple[Tensor, Any]:
    """Both keep the image's centre at the centre, so a point that starts there shows the error."""
    height, width = size_of(image)
    centre = tv_tensors.KeyPoints([[width / 2, height / 2]], canvas_size=(height, width))
    image, label, centre = step(image, label, centre)
    (height, width), (x, y) = size_of(image), centre[0].tolist()
    return image, reframe(label, Window(y - height / 2, x - width / 2, height, width), (height, width))
