"""Masks and pictures: each item's input, target and prediction side by side."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from learnkit.display import panels
from learnkit.display.captions import true_classes
from learnkit.display.figures import new_figure
from learnkit.display.heads import Head
from learnkit.display.panels import TEXT
from learnkit.display.protocols import has_classes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Column = tuple[str, Tensor, Callable[["Axes", int], None]]
"""A title, a batch of images or masks, and what draws one of them."""


def comparison_figure(heads: list[Head], images: Tensor | None, texts: list[list[str]]) -> Figure:
    of_heads = [(head, _mask_columns(head) if has_classes(head.target) else _picture_columns(head)) for head in heads]
    columns = [(f"{title} {head.name}".strip(), batch, draw) for head, own in of_heads for title, batch, draw in own]
    n, sample = len(texts), columns[0][1]
    compared = any(title == "errors" for _, own in of_heads for title, _, _ in own)
    if images is not None:
        columns.insert(0, _image_column("input", images, panels.value_range(images)))
    groups = 1 if n <= 3 or len(columns) > 3 else min(6 // len(columns), math.ceil(math.sqrt(n)))
    rows, width = -(-n // groups), 2.0 if groups * len(columns) <= 4 else 1.6
    below = max(int(compared), *map(len, texts))
    height = (width - 0.1) * panels.aspect(sample) + (0.14 + 0.14 * below if below else 0.1)
    fig = new_figure(figsize=(groups * len(columns) * width, rows * height + 0.25))
    for i in range(n):
        for j, (title, _, draw) in enumerate(columns):
            ax = fig.add_subplot(rows, groups * len(columns), i * len(columns) + j + 1)
            draw(ax, i)
            if i < groups:
                ax.set_title(title, **{**TEXT, "fontsize": 10})
            if texts[i] and j == 0:
                ax.set_xlabel("\n".join(texts[i]), labelpad=2, **{**TEXT, "fontsize": 8})
    if masked := [(head, own) for head, own in of_heads if has_classes(head.target)]:
        head, own = masked[0]  # Colours go by index, so one legend can name the classes of only one head.
        panels.add_legend(fig, torch.unique(torch.cat([masks.flatten() for _, masks, _ in own])).tolist(), head.target)
    return fig


def _mask_columns(head: Head) -> list[_Column]:
    target = head.target
    assert has_classes(target)

    def column(title: str, masks: Tensor) -> _Column:
        return title, masks, lambda ax, i: panels.draw_mask(ax, masks[i], target)

    columns = [] if head.y is None else [column("target", _flat_masks(true_classes(target, head.y)))]
    if head.probs is not None:
        columns.append(column("prediction", _flat_masks(target.classes(head.probs))))
    true, found = columns[0][1], columns[-1][1]
    if len(columns) == 2 and true.shape == found.shape:
        columns.append(("errors", true, lambda ax, i: panels.draw_errors(ax, true[i], found[i], target)))
    return columns


def _picture_columns(head: Head) -> list[_Column]:
    sides = (("target", head.y), ("prediction", head.probs))
    shown = {title: panels.as_pictures(side) for title, side in sides if side is not None}
    limits = panels.value_range(next(iter(shown.values())))  # One scale, so that a faint prediction looks faint.
    return [_image_column(title, images, limits) for title, images in shown.items()]


def _image_column(title: str, images: Tensor, limits: tuple[float, float]) -> _Column:
    return title, images, lambda ax, i: panels.draw_image(ax, images[i], limits)


def _flat_masks(masks: Tensor) -> Tensor:
    """(items, height, width), taking the middle slice of a volume."""
    while masks.ndim > 3:
        masks = masks[:, masks.shape[1] // 2]
    return masks if masks.ndim == 3 else masks[:, None]
