"""Figures of items with their targets and predictions."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit._utils.tree import HALVES, count_rows, map_tensors, tensors
from learnkit.display import overlays, panels
from learnkit.display.captions import Caption, caption, true_classes
from learnkit.display.figures import finish, new_figure
from learnkit.display.panels import TEXT, WRONG
from learnkit.display.protocols import InputDecoder, TargetLike, has_classes, has_heads
from learnkit.display.tables import table_figure
from learnkit.display.text_table import TextTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ITEMS = 100


@dataclass
class _Head:
    """A batch of targets and of predictions, either of which may be missing. Among several, it has a name."""

    name: str
    target: TargetLike
    y: Tensor | None
    probs: Tensor | None
    dense: bool = False  # It is drawn as images, not put into words.

    def captions(self, n: int) -> list[Caption]:
        rows = ([None if side is None else side[i] for side in (self.y, self.probs)] for i in range(n))
        return [replace(caption(self.target, *row), head=self.name) for row in rows]


def results_figure(
    dls: InputDecoder,
    target: TargetLike,
    xb: Any,
    y: Any,
    probs: Any,
    titles: Sequence[str] | None = None,
    max_n: int | None = None,
    columns: dict[str, list[str]] | None = None,
) -> Figure | TextTable:
    """Draw a batch's exact inputs `xb`, denormalized, with the targets `y` and the activated predictions `probs`.

    Either of those may be None, and for several heads each is a tuple. `titles` adds a line for each item.
    With `columns`, the inputs as text, the result is a table.
    """
    if not isinstance(xb, Mapping) and len(xb) == 1 and isinstance(xb[0], Mapping):
        xb = xb[0]
    if columns:
        return _text_table(columns, _heads(target, y, probs), titles, max_n).show()
    if any(isinstance(side, (list, tuple)) and side and isinstance(side[0], Mapping) for side in (y, probs)):
        return finish(_boxes_figure(dls.decode_inputs(xb)[0][:max_n], target, y, probs, titles))
    rows = count_rows((y, probs, xb))
    n = min(rows, max_n or rows)
    check_count(n)
    inputs = {name: _on_host(x[:n]) for name, x in _named(dls.decode_inputs(xb), rows).items()}
    heads = [_laid_out(head, inputs, rows, n) for head in _heads(target, y, probs)]
    images = panels.side_by_side([found for x in inputs.values() if (found := panels.as_images(x)) is not None])
    points = [head for head in heads if head.target.kind == "points" and images is not None]
    captions = [head.captions(n) for head in heads if not head.dense and not any(head is other for other in points)]
    lines = [_lines([head[i] for head in captions], titles[i] if titles else None) for i in range(n)]

    if dense := [head for head in heads if head.dense]:
        if images is None:  # With an image as the target, even a long, thin or flat input is an image.
            planes = (_unflattened(x) for x in inputs.values() if x.is_floating_point() or x.ndim == 3)
            images = next((panels.as_images(x[:, None]) for x in planes if x.ndim == 3), None)
        return finish(_side_by_side(dense, images, lines))
    signals = next((x for x in inputs.values() if x.ndim == 3 and x.is_floating_point()), None)
    if images is not None or signals is not None:
        fig = _grid(images, signals, lines, [any(head[i].wrong for head in captions) for i in range(n)])
        for head in points:
            _add_points(fig, head, next(filter(lambda x: x is not None, map(panels.as_images, inputs.values()))))
        return finish(fig)
    headings = {name: names for name, names in zip(inputs, dls.input_columns(), strict=False) if names}
    return finish(table_figure(inputs, headings, n, captions, titles, _scatter(heads)))


def _text_table(
    inputs: dict[str, list[str]], heads: list[_Head], titles: Sequence[str] | None, max_n: int | None
) -> TextTable:
    columns = {title: cells[:max_n] for title, cells in inputs.items()}
    n = len(next(iter(columns.values())))

    def add(title: str, cells: list[str]) -> None:
        columns[f"{title}_" if title in columns else title] = cells

    for head in heads:
        if head.target.kind == "category" and head.target.vocab is None:  # A language model's are the text itself.
            continue
        captions = replace(head, y=map_tensors(_on_host, head.y)).captions(n)
        if head.y is not None:
            add(captions[0].label("target"), [item.target or "" for item in captions])
        if head.probs is not None:
            add(captions[0].label("prediction"), [item.mark + (item.prediction or "") for item in captions])
    if titles:
        add("loss", [title.rpartition("loss ")[2] for title in titles])
    return TextTable(columns)


def _add_points(fig: Figure, head: _Head, images: Any) -> None:
    for i, ax in enumerate(fig.axes):
        overlays.draw_points(
            ax, images.shape[1:3], head.target, *(s if s is None else s[i] for s in (head.y, head.probs))
        )
    if head.target.vocab:
        panels.add_legend(fig, list(range(len(head.target.vocab))), head.target)
    if head.y is not None and head.probs is not None:
        fig.suptitle("○ target    × prediction", fontsize=9)


def _boxes_figure(images: Any, target: TargetLike, y: Any, probs: Any, titles: Sequence[str] | None) -> Figure:
    """Each image once with its true boxes, and once with the predicted ones. The images may differ in size."""
    sides = {title: side for title, side in (("target", y), ("prediction", probs)) if side is not None}
    if not all({"boxes", "labels"} <= side[0].keys() for side in sides.values()):
        raise ValueError("A dict for each item can be drawn only if it has boxes and labels. Use get_preds.")
    shown = [_pictures(_on_host(image)[None]) for image in images]
    n, per_row = len(shown) * len(sides), 3 if len(sides) == 1 else 4
    columns, rows = min(n, per_row), -(-n // per_row)
    fig = new_figure(figsize=(2.6 * columns, rows * (2.4 * _aspect(shown[0]) + (0.7 if titles else 0.4))))
    limits = panels.value_range(torch.cat([image.flatten() for image in shown]))
    for place, ((i, image), (title, side)) in enumerate(product(enumerate(shown), sides.items())):
        ax = fig.add_subplot(rows, columns, place + 1)
        panels.draw_image(ax, image[0], limits)
        overlays.draw_boxes(ax, target, side[i])
        above = _lines([], titles[i]) if titles and place % len(sides) == 0 else []
        ax.set_title("\n".join([*above, *([] if probs is None else [title])]), **TEXT)
    return fig


def _heads(target: TargetLike, y: Any, probs: Any) -> list[_Head]:
    def part(side: Any, i: int) -> Tensor | None:
        return next(iter(tensors(side)[i:]), None)

    named = zip(target.names, target.kinds, strict=True) if has_heads(target) else [("", target)]
    heads = [_Head(name, kind, part(y, i), part(probs, i)) for i, (name, kind) in enumerate(named)]
    return [head for head in heads if head.y is not None or head.probs is not None]


def _laid_out(head: _Head, inputs: dict[str, Tensor], rows: int, n: int) -> _Head:
    """The first `n` of its `rows` items. A flat output gets the shape of the image that it stands for."""
    y, probs = (side if side is None else _by_item(side, rows)[:n] for side in (head.y, head.probs))
    y, probs = map_tensors(_on_host, (y, probs))
    dense = head.target.kind in ("mask", "picture")
    like = y if y is not None else next(iter(inputs.values()), None)
    if probs is not None and like is not None and like.numel() == probs.numel():
        reconstructs = head.target.kind == "raw" and panels.as_images(like) is not None
        dense = dense or reconstructs
        probs = probs.reshape(like.shape) if reconstructs or (dense and probs.ndim == 2) else probs
    if head.target.kind == "picture":
        y, probs = map_tensors(_unflattened, (y, probs))
    return replace(head, y=y, probs=probs, dense=dense)


def _by_item(side: Tensor, rows: int) -> Tensor:
    """A language model may give its scores as (items × tokens, classes)."""
    side = side if side.ndim else side[None]
    if len(side) % rows:
        raise ValueError(
            f"The batch has {rows} targets, but an output of shape {tuple(side.shape)} has no row for each, so they "
            "cannot be drawn side by side. Use get_preds."
        )
    return side if len(side) == rows else side.reshape(rows, -1, *side.shape[1:])


def _unflattened(x: Tensor) -> Tensor:
    """Rows whose length is a square, as squares."""
    side = math.isqrt(x.shape[-1])
    return x.reshape(-1, side, side) if x.ndim == 2 and side > 1 and side**2 == x.shape[1] else x


def _scatter(heads: list[_Head]) -> tuple[Tensor, Tensor] | None:
    for head in heads:
        y, probs = head.y, head.probs
        if head.target.kind == "number" and y is not None and probs is not None and y.numel() == probs.numel():
            return y.flatten(), probs.flatten()
    return None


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


def _grid(images: Tensor | None, signals: Any, texts: list[list[str]], wrong: list[bool]) -> Figure:
    n = len(texts)
    columns = n if n <= 4 else min(6, math.ceil(math.sqrt(n)))
    is_wide = images is not None and _aspect(images) < 0.55  # As a pair is.
    columns = min(columns, 3) if is_wide else columns
    rows, width = -(-n // columns), 3.2 if is_wide else 2.2
    height = (width - 0.2) * (0.7 if images is None else _aspect(images)) + 0.18 * max(map(len, texts)) + 0.35
    fig = new_figure(figsize=(columns * width, rows * height))
    limits = (0.0, 1.0) if images is None else panels.value_range(images)
    for i, lines in enumerate(texts):
        ax = fig.add_subplot(rows, columns, i + 1)
        if images is None:
            panels.draw_signal(ax, signals[i])
        else:
            panels.draw_image(ax, images[i], limits)
        ax.set_title("\n".join(lines), color=WRONG if wrong[i] else "black", **TEXT)
        if wrong[i]:
            panels.mark_wrong(ax)
    return fig


def _lines(captions: list[Caption], title: str | None) -> list[str]:
    parts = [title]
    for item in captions:
        if item.prediction is None:
            parts.append(item.target and (f"{item.label('target')}: {item.target}" if item.head else item.target))
        else:
            parts.append(item.target and f"{item.label('target')}: {item.target}")
            parts.append(f"{item.mark}{item.label('predicted')}: {item.prediction}")
    return [line for part in parts if part for line in textwrap.wrap(part, 30, max_lines=3, placeholder=" …")]


_Column = tuple[str, Tensor, Callable[["Axes", int], None]]
"""A title, a batch of images or masks, and what draws one of them."""


def _side_by_side(heads: list[_Head], images: Tensor | None, texts: list[list[str]]) -> Figure:
    of_heads = [(head, _mask_columns(head) if has_classes(head.target) else _picture_columns(head)) for head in heads]
    columns = [(f"{title} {head.name}".strip(), batch, draw) for head, own in of_heads for title, batch, draw in own]
    n, sample = len(texts), columns[0][1]
    compared = any(title == "errors" for _, own in of_heads for title, _, _ in own)
    if images is not None:
        columns.insert(0, _image_column("input", images, panels.value_range(images)))
    groups = 1 if n <= 3 or len(columns) > 3 else min(6 // len(columns), math.ceil(math.sqrt(n)))
    rows, width = -(-n // groups), 2.0 if groups * len(columns) <= 4 else 1.6
    below = max(int(compared), *map(len, texts))
    height = (width - 0.1) * _aspect(sample) + (0.14 + 0.14 * below if below else 0.1)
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


def _mask_columns(head: _Head) -> list[_Column]:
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


def _picture_columns(head: _Head) -> list[_Column]:
    sides = (("target", head.y), ("prediction", head.probs))
    shown = {title: _pictures(side) for title, side in sides if side is not None}
    limits = panels.value_range(next(iter(shown.values())))  # One scale, so that a faint prediction looks faint.
    return [_image_column(title, images, limits) for title, images in shown.items()]


def _image_column(title: str, images: Tensor, limits: tuple[float, float]) -> _Column:
    return title, images, lambda ax, i: panels.draw_image(ax, images[i], limits)


def _flat_masks(masks: Tensor) -> Tensor:
    """(items, height, width), taking the middle slice of a volume."""
    while masks.ndim > 3:
        masks = masks[:, masks.shape[1] // 2]
    return masks if masks.ndim == 3 else masks[:, None]


def _pictures(batch: Tensor) -> Tensor:
    images = panels.as_images(batch[:, None] if batch.ndim == 3 else batch)
    if images is None:
        raise ValueError(
            f"A batch of shape {tuple(batch.shape)} cannot be drawn as pictures. "
            "Give the targets the shape (channels, height, width), or use target=Number()."
        )
    return images
