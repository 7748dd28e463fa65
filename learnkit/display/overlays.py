"""Points and boxes, drawn on their image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit.display import panels
from learnkit.display.captions import caption_lines, clip
from learnkit.display.figures import new_figure
from learnkit.display.heads import Head, on_host
from learnkit.display.panels import TEXT, colour
from learnkit.display.protocols import TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BOXES = 100


def add_points(fig: Figure, head: Head, images: Any) -> None:
    for i, ax in enumerate(fig.axes):
        _draw_points(ax, images.shape[1:3], head.target, *head.item(i))
    if head.target.vocab:
        panels.add_legend(fig, list(range(len(head.target.vocab))), head.target)
    if head.y is not None and head.probs is not None:
        fig.suptitle("○ target    × prediction", fontsize=9)


def _draw_points(ax: Axes, size: tuple[int, int], target: TargetLike, y: Tensor | None, pred: Tensor | None) -> None:
    """A ring for each true point and a cross for each predicted one, in that point's colour."""
    from matplotlib.patheffects import withStroke

    halo = [withStroke(linewidth=3.2, foreground="white")]
    for points, style in ((y, {"marker": "o", "markerfacecolor": "none"}), (pred, {"marker": "x"})):
        places = [] if points is None else points.reshape(-1, 2).tolist()
        for i, (across, down) in enumerate(places):
            x, y_ = (across + 1) / 2 * size[1] - 0.5, (down + 1) / 2 * size[0] - 0.5
            look = {"color": colour(i, target), "markersize": 7 if len(places) <= 20 else 3, "markeredgewidth": 1.6}
            ax.plot([x], [y_], scalex=False, scaley=False, path_effects=halo, **look, **style)  # type: ignore[arg-type]


def boxes_figure(images: Any, target: TargetLike, y: Any, probs: Any, titles: Sequence[str] | None) -> Figure:
    """Each image once with its true boxes, and once with the predicted ones. The images may differ in size."""
    sides = {title: side for title, side in (("target", y), ("prediction", probs)) if side is not None}
    if not all({"boxes", "labels"} <= side[0].keys() for side in sides.values()):
        raise ValueError("A dict for each item can be drawn only if it has boxes and labels. Use get_preds.")
    shown = [panels.as_pictures(on_host(image)[None]) for image in images]
    n, per_row = len(shown) * len(sides), 3 if len(sides) == 1 else 4
    columns, rows = min(n, per_row), -(-n // per_row)
    fig = new_figure(figsize=(2.6 * columns, rows * (2.4 * panels.aspect(shown[0]) + (0.7 if titles else 0.4))))
    limits = panels.value_range(torch.cat([image.flatten() for image in shown]))
    for place, ((i, image), (title, side)) in enumerate(product(enumerate(shown), sides.items())):
        ax = fig.add_subplot(rows, columns, place + 1)
        panels.draw_image(ax, image[0], limits)
        _draw_boxes(ax, target, side[i])
        above = caption_lines([], titles[i]) if titles and place % len(sides) == 0 else []
        ax.set_title("\n".join([*above, *([] if probs is None else [title])]), **TEXT)
    return fig


def _draw_boxes(ax: Axes, target: TargetLike, found: Mapping[str, Any]) -> None:
    """Predicted boxes have `scores`. Those under the target's threshold are left out."""
    from matplotlib.patches import Rectangle

    scores = found["scores"].tolist() if "scores" in found else [None] * len(found["boxes"])
    boxes = zip(found["boxes"].tolist(), found["labels"].tolist(), scores, strict=True)
    kept = [box for box in boxes if box[2] is None or box[2] >= getattr(target, "threshold", 0.5)]
    for (left, top, right, bottom), index, score in kept[:_MOST_BOXES]:
        shade = colour(index, target)
        ax.add_patch(Rectangle((left - 0.5, top - 0.5), right - left, bottom - top, fill=False, color=shade, lw=1.6))
        name = clip(target.name(index), 16) + ("" if score is None else f" {score:.2f}")
        background = {"facecolor": shade, "edgecolor": "none", "pad": 1}
        ink = "black" if sum(shade) > 1.5 else "white"
        where: dict[str, Any] = {"va": "top" if top < 0.08 * ax.get_ylim()[0] else "bottom", "clip_on": True}
        ax.text(left - 0.5, top - 0.5, name, color=ink, bbox=background, **where, **{**TEXT, "fontsize": 7})
