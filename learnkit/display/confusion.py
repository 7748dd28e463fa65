"""Draw a confusion matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from learnkit.display.captions import clip
from learnkit.display.figures import finish, new_figure
from learnkit.display.panels import TEXT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NUMBERED, _MOST_NAMED = 30, 100  # classes


def confusion_figure(
    counts: Any, names: list[str], shares: bool, title: str | None, cmap: str, options: dict[str, Any]
) -> Figure:
    n, names = len(names), [clip(name, 24) for name in names]
    values = counts / np.maximum(counts.sum(1, keepdims=True), 1) if shares else counts
    digits = 4 if shares else len(str(counts.max()))
    side = max(2.0, n * max(0.32, 0.07 * digits + 0.12)) if n <= _MOST_NUMBERED else min(14, 0.14 * n + 2)
    margin = 0.6 + 0.07 * max(map(len, names))
    fig = new_figure(**{"figsize": (side + margin + 0.8, side + 0.8 * margin + (0.3 if title else 0)), **options})
    ax = fig.subplots()
    image = ax.imshow(values, cmap=cmap, vmin=0, vmax=1 if shares else max(1, counts.max()), interpolation="nearest")
    fig.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.15 / side, 1))).ax.tick_params(labelsize=8)
    ax.set(xlabel="predicted", ylabel="actual")
    if title:
        ax.set_title(title, **{**TEXT, "fontsize": 11})
    if n <= _MOST_NAMED:
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(n), names, **TEXT, **(slanted if max(map(len, names)) > 3 else {}))
        ax.set_yticks(range(n), names, **TEXT)
    if n <= _MOST_NUMBERED:
        lightness = image.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11]
        for i, j in np.argwhere(values >= 0.005):
            text = f"{values[i, j]:.2f}" if shares else str(values[i, j])
            ax.text(j, i, text, ha="center", va="center", fontsize=8, color="w" if lightness[i, j] < 0.5 else "k")
    return finish(fig)
