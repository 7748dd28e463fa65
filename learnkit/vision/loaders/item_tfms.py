"""fastai's spelling of the loaders' `size` and `resize`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from learnkit.data import Target
from learnkit.vision.preprocess import ReadImage


@dataclass(frozen=True)
class Resize:
    """`item_tfms=Resize(192, "squish")` is `size=192, resize="stretch"`. With no `method`, `resize` stays as it is."""

    size: int | tuple[int, int]
    method: Literal["crop", "squish", "pad"] | None = None
    pad_mode: Literal["zeros"] = "zeros"

    def __post_init__(self) -> None:
        if self.method not in (None, "crop", "squish", "pad") or self.pad_mode != "zeros":
            raise ValueError(f"Resize's method is 'crop', 'squish' or 'pad', and it pads only with zeros; got {self}.")


def resized(read: ReadImage, item_tfms: Any, target: Target) -> ReadImage:
    """`read`, with the size and the method that `item_tfms` gives."""
    steps = item_tfms if isinstance(item_tfms, list | tuple) else [item_tfms]
    if len(steps) != 1 or not isinstance(step := steps[0], Resize):
        raise TypeError(
            f"item_tfms takes one Resize, from learnkit.vision; got {item_tfms!r}. Pass others as augment=."
        )
    method = "stretch" if step.method == "squish" else step.method or read.resize
    if method != "stretch" and target.kind in ("mask", "picture"):
        raise ValueError("Masks and pictures are stretched to size. For no distortion, pass Resize((height, width)).")
    return ReadImage(step.size, method, read.channels)
