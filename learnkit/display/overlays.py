"""Points and boxes, drawn on their image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from learnkit.display.captions import clip
from learnkit.display.panels import TEXT, colour
from learnkit.display.protocols import TargetLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BOXES = 100


def draw_points(ax: Axes, size: tuple[int, int], target: TargetLike, y: Tensor | None, pred: Tensor | None) -> None:
    """A ring for each true point and a cross for each predicted one, in that point's colour."""
    from matplotlib.patheffects import withStroke

    halo = [withStroke(linewidth=3.2, foreground="white")]
    for points, style in ((y, {"marker": "o", "markerfacecolor": "none"}), (pred, {"marker": "x"})):
        places = [] if points is None else points.reshape(-1, 2).tolist()
        for i, (across, down) in enumerate(places):
            x, y_ = (across + 1) / 2 * size[1] - 0.5, (down + 1) / 2 * size[0] - 0.5
            look = {"color": colour(i, target), "markersize": 7 if len(places) <= 20 else 3, "markeredgewidth": 1.6}
            ax.plot([x], [y_], scalex=False, scaley=False, path_effects=halo, **look, **style)  # type: ignore[arg-type]


def draw_boxes(ax: Axes, target: TargetLike, found: Mapping[str, Any]) -> None:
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
