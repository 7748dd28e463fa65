"""Draw one image, mask or signal. matplotlib is imported only when something is drawn."""

from __future__ import annotations

import colorsys
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from learnkit.display.captions import clip
from learnkit.display.protocols import TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WRONG = "#c1121f"
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 9}
"""For any text that holds a user's words, which must not be read as TeX."""

_PALETTE = (
    "4e79a7 f28e2b 59a14f b07aa1 edc948 76b7b2 e15759 9c755f 17307a ff9da7 "
    "b6e880 5b2a86 a0cbe8 00665e ffbe7d 8a1c4a 7f7f19 19d3f3 d4a6c8 4d3319"
)
_COLOURS = [(r / 255, g / 255, b / 255) for r, g, b in map(bytes.fromhex, _PALETTE.split())]
_IGNORED = (0.0, 0.0, 0.0)
_MOST_VIEWS = 4


def colour(index: int, target: TargetLike) -> tuple[float, float, float]:
    """A class's colour depends on its index alone, so it is the same in every figure."""
    if index == target.ignore_index or index < 0:
        return _IGNORED
    if index < len(_COLOURS):
        return _COLOURS[index]
    return colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.45 + 0.2 * (index % 3), 0.95 - 0.25 * (index % 2))


def as_images(x: Tensor) -> Tensor | None:
    """A batch as (items, height, width, 1 or 3 channels), or None if it does not look like images."""
    if x.ndim == 5:  # The middle of a volume or a clip.
        x = x[:, :, x.shape[2] // 2]
    if x.ndim == 3 and min(x.shape[1:]) >= 8 and max(x.shape[1:]) <= 2 * min(x.shape[1:]):
        x = x[:, None]
    if x.ndim != 4:
        return None
    if not x.shape[3] <= 4 < x.shape[1]:
        x = x.permute(0, 2, 3, 1)
    return x[..., : 3 if x.shape[3] >= 3 else 1].float()


def side_by_side(batches: list[Tensor]) -> Tensor | None:
    """Batches from `as_images` as one, with a white gap between an item's images. They get the first one's height."""
    if len(batches) < 2:
        return batches[0] if batches else None
    n, height, width, _ = batches[0].shape
    gap = torch.full((n, height, max(1, width // 32), 3), value_range(batches[0])[1], device="cpu")
    parts = []
    for images in batches[:_MOST_VIEWS]:
        size = height, max(1, round(images.shape[2] * height / images.shape[1]))
        parts += [gap, F.interpolate(images.movedim(-1, 1), size).movedim(1, -1).expand(-1, -1, -1, 3)]
    return torch.cat(parts[1:], 2)


def value_range(images: Tensor) -> tuple[float, float]:
    """What to draw as black and white: 0..1 or 0..255 where the values suggest it, else their own range."""
    finite = images[images.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 1.0)
    for top in (1.0, 255.0):
        if low >= -0.02 * top and 0.25 * top <= high <= 1.02 * top:
            return 0.0, top
    return (low, high) if high > low else (min(low, 0.0), max(high, 1.0))


def draw_image(ax: Axes, image: Tensor, limits: tuple[float, float]) -> None:
    scaled = ((image - limits[0]) / (limits[1] - limits[0])).nan_to_num().clamp(0, 1).expand(-1, -1, 3)
    ax.imshow(scaled.numpy(), interpolation="nearest" if max(image.shape) <= 256 else "antialiased")
    bare(ax)


def draw_mask(ax: Axes, mask: Tensor, target: TargetLike) -> None:
    present, places = torch.unique(mask, return_inverse=True)
    ax.imshow(torch.tensor([colour(i, target) for i in present.tolist()])[places].numpy(), interpolation="nearest")
    bare(ax)


def draw_errors(ax: Axes, true: Tensor, found: Tensor, target: TargetLike) -> None:
    from matplotlib.colors import to_rgb

    counted = true != target.ignore_index
    wrong = counted & (true != found)
    shades = torch.tensor([_IGNORED, (0.93, 0.93, 0.93), to_rgb(WRONG)])
    ax.imshow(shades[counted.long() + wrong].numpy(), interpolation="nearest")
    ax.set_xlabel(f"{int(wrong.sum()) / max(1, int(counted.sum())):.1%} wrong", fontsize=8, labelpad=2)
    bare(ax)


def draw_signal(ax: Axes, signal: Tensor) -> None:
    """One line for each channel; time is the longer axis."""
    ax.plot((signal.T if signal.shape[0] < signal.shape[1] else signal)[:, :8].float().numpy(), linewidth=0.9)
    ax.tick_params(labelsize=7)


def add_legend(fig: Figure, classes: list[int], target: TargetLike) -> None:
    from matplotlib.patches import Patch

    shown = classes[:60]
    ignored = target.ignore_index
    named = 0 <= ignored < len(target.vocab or ())
    labels = [
        clip(target.name(i), 24) if i != ignored else f"{target.name(i)} (ignored)" if named else "ignored"
        for i in shown
    ]
    columns = max(1, min(len(shown), int(fig.get_figwidth() / (0.55 + 0.07 * max(map(len, labels))))))
    rows = -(-len(shown) // columns)
    fig.set_figheight(fig.get_figheight() + 0.2 * rows + 0.1)
    handles = [Patch(facecolor=colour(i, target)) for i in shown]
    legend = fig.legend(
        handles, ["class"] * len(shown), loc="outside lower center", ncols=-(-len(shown) // rows), frameon=False
    )
    # Set afterwards, since matplotlib drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **TEXT)


def bare(ax: Axes) -> None:
    ax.set(xticks=[], yticks=[])
    for spine in ax.spines.values():
        spine.set(color="0.8", linewidth=0.5)


def mark_wrong(ax: Axes) -> None:
    for spine in ax.spines.values():
        spine.set(color=WRONG, linewidth=2.5)


def as_pictures(batch: Tensor) -> Tensor:
    """`as_images`, for a batch that is known to hold images."""
    images = as_images(batch[:, None] if batch.ndim == 3 else batch)
    if images is None:
        raise ValueError(
            f"A batch of shape {tuple(batch.shape)} cannot be drawn as pictures. "
            "Give the targets the shape (channels, height, width), or use target=Number()."
        )
    return images


def aspect(images: Tensor) -> float:
    return min(2.0, max(0.25, images.shape[1] / images.shape[2]))
