"""Figures of items with their targets and predictions."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit._utils.tree import HALVES, count_rows, map_tensors, tensors
from learnkit.display import panels
from learnkit.display.captions import Caption, caption, true_classes
from learnkit.display.figures import finish, new_figure
from learnkit.display.panels import TEXT, WRONG
from learnkit.display.protocols import InputDecoder, TargetLike, has_classes
from learnkit.display.tables import table_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ITEMS = 100


def results_figure(
    dls: InputDecoder, target: TargetLike, xb: Any, y: Any, probs: Any, titles: Sequence[str] | None = None
) -> Figure:
    """Draw a batch's exact inputs `xb`, denormalized, with the targets `y` and the activated predictions `probs`.

    Either of those may be None. `titles` adds a line for each item.
    """
    if not isinstance(xb, Mapping) and len(xb) == 1 and isinstance(xb[0], Mapping):
        xb = xb[0]
    n = count_rows((y, probs, xb))
    check_count(n)
    xb, y, probs = map_tensors(_on_host, (xb, y, probs))
    y, probs = (next(iter(tensors(side)), None) for side in (y, probs))
    y, probs = (side if side is None or side.ndim else side[None] for side in (y, probs))
    inputs = _named(dls.decode_inputs(xb), n)
    images = next((found for x in inputs.values() if (found := panels.as_images(x)) is not None), None)

    if target.kind in ("mask", "picture") and (y is not None or probs is not None):
        if images is None:  # With an image as the target, even a long, thin input is an image.
            images = next((panels.as_images(x[:, None]) for x in inputs.values() if x.ndim == 3), None)
        return finish(_side_by_side(target, images, y, probs, titles))
    captions = [caption(target, None if y is None else y[i], None if probs is None else probs[i]) for i in range(n)]
    signals = next((x for x in inputs.values() if x.ndim == 3 and x.is_floating_point()), None)
    if images is not None or signals is not None:
        return finish(_grid(images, signals, captions, titles))
    paired = target.kind == "number" and y is not None and probs is not None and y.numel() == probs.numel()
    scatter = (y.flatten(), probs.flatten()) if paired else None
    columns = {name: names for name, names in zip(inputs, dls.input_columns(), strict=False) if names}
    return finish(table_figure(inputs, columns, captions, titles, scatter))


def check_count(n: int) -> None:
    if not 1 <= n <= MOST_ITEMS:
        raise ValueError(f"A figure holds from 1 to {MOST_ITEMS} items, not {n}.")


def _on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return tensor.float() if tensor.dtype in HALVES else tensor


def _named(xb: Any, n: int) -> dict[str, Tensor]:
    found = [x for x in xb if isinstance(x, Tensor)]
    named = xb if isinstance(xb, Mapping) else {f"x{i + 1}" if len(found) > 1 else "x": x for i, x in enumerate(found)}
    return {str(name): x for name, x in named.items() if isinstance(x, Tensor) and x.shape[:1] == (n,)}


def _aspect(images: Tensor) -> float:
    return min(2.0, max(0.25, images.shape[1] / images.shape[2]))


def _grid(images: Tensor | None, signals: Any, captions: list[Caption], titles: Sequence[str] | None) -> Figure:
    n = len(captions)
    columns = n if n <= 4 else min(6, math.ceil(math.sqrt(n)))
    rows, width = -(-n // columns), 2.2
    texts = [_lines(c, titles[i] if titles else None) for i, c in enumerate(captions)]
    height = (width - 0.2) * (0.7 if images is None else _aspect(images)) + 0.18 * max(map(len, texts)) + 0.35
    fig = new_figure(figsize=(columns * width, rows * height))
    limits = (0.0, 1.0) if images is None else panels.value_range(images)
    for i, (item, lines) in enumerate(zip(captions, texts, strict=True)):
        ax = fig.add_subplot(rows, columns, i + 1)
        if images is None:
            panels.draw_signal(ax, signals[i])
        else:
            panels.draw_image(ax, images[i], limits)
        ax.set_title("\n".join(lines), color=WRONG if item.wrong else "black", **TEXT)
        if item.wrong:
            panels.mark_wrong(ax)
    return fig


def _lines(item: Caption, title: str | None) -> list[str]:
    if item.prediction is None:
        parts = [title, item.target]
    else:
        parts = [title, item.target and f"target: {item.target}", f"{item.mark}predicted: {item.prediction}"]
    return [line for part in parts if part for line in textwrap.wrap(part, 30, max_lines=3, placeholder=" …")]


def _side_by_side(
    target: TargetLike, images: Tensor | None, y: Tensor | None, probs: Tensor | None, titles: Sequence[str] | None
) -> Figure:
    if has_classes(target):
        sides = {"target": y if y is None else true_classes(target, y)}
        sides["prediction"] = probs if probs is None else target.classes(probs)
        shown = {name: _flat_masks(masks) for name, masks in sides.items() if masks is not None}
    else:
        shown = {name: _pictures(side) for name, side in (("target", y), ("prediction", probs)) if side is not None}
    sample = next(iter(shown.values()))
    compared = has_classes(target) and len(shown) == 2 and shown["target"].shape == shown["prediction"].shape
    heads = list(shown) if images is None else ["input", *shown]
    if compared:
        heads.append("errors")
    n = len(sample)
    groups = 1 if n <= 3 or len(heads) > 3 else min(6 // len(heads), math.ceil(math.sqrt(n)))
    rows, width = -(-n // groups), 2.0 if groups * len(heads) <= 4 else 1.6
    height = (width - 0.1) * _aspect(sample) + (0.28 if compared or titles else 0.1)
    fig = new_figure(figsize=(groups * len(heads) * width, rows * height + 0.25))
    input_limits = (0.0, 1.0) if images is None else panels.value_range(images)
    limits = panels.value_range(sample.float())  # One scale, so that a faint prediction looks faint.
    for i in range(n):
        for j, head in enumerate(heads):
            ax = fig.add_subplot(rows, groups * len(heads), i * len(heads) + j + 1)
            if head == "input" and images is not None:
                panels.draw_image(ax, images[i], input_limits)
            elif head == "errors":
                panels.draw_errors(ax, shown["target"][i], shown["prediction"][i], target)
            elif has_classes(target):
                panels.draw_mask(ax, shown[head][i], target)
            else:
                panels.draw_image(ax, shown[head][i], limits)
            if i < groups:
                ax.set_title(head, fontsize=10)
            if titles and j == 0:
                ax.set_xlabel(titles[i], labelpad=2, **{**TEXT, "fontsize": 8})
    if has_classes(target):
        panels.add_legend(fig, torch.unique(torch.cat([m.flatten() for m in shown.values()])).tolist(), target)
    return fig


def _flat_masks(masks: Tensor) -> Tensor:
    """(items, height, width), taking the middle slice of a volume."""
    while masks.ndim > 3:
        masks = masks[:, masks.shape[1] // 2]
    return masks if masks.ndim == 3 else masks[:, None]


def _pictures(batch: Tensor) -> Tensor:
    images = panels.as_images(batch[:, None] if batch.ndim == 3 else batch)
    if images is None:
        raise ValueError(f"A batch of shape {tuple(batch.shape)} cannot be drawn as pictures. Use target=Number().")
    return images
