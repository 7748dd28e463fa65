"""Figures of items with their targets and predictions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from learnkit._utils.tree import count_rows, map_tensors
from learnkit.display import overlays, panels
from learnkit.display.captions import caption_columns, caption_lines
from learnkit.display.comparison import comparison_figure
from learnkit.display.figures import finish, new_figure
from learnkit.display.heads import Head, laid_out, on_host, split_heads, unflattened
from learnkit.display.panels import TEXT, WRONG
from learnkit.display.protocols import InputDecoder, TargetLike
from learnkit.display.tables import table_figure
from learnkit.display.text_table import TextTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ITEMS = 100


def results_figure(
    dls: InputDecoder,
    target: TargetLike,
    xb: Any,
    y: Any,
    probs: Any,
    titles: Sequence[str] | None = None,
    max_n: int | None = None,
    columns: dict[str, list[str]] | None = None,
    *,
    nrows: int | None = None,
    ncols: int | None = None,
    figsize: tuple[float, float] | None = None,
) -> Figure | TextTable:
    """Draw a batch's exact inputs `xb`, denormalized, with the targets `y` and the activated predictions `probs`.

    Either of those may be None, and for several heads each is a tuple. `titles` adds a line for each item.
    With `columns`, the inputs as text, the result is a table. `nrows` and `ncols` arrange a grid of captioned items.
    """
    if any(count is not None and count < 1 for count in (nrows, ncols)):
        raise ValueError(f"nrows and ncols are at least 1; got {nrows} and {ncols}.")
    if not isinstance(xb, Mapping) and len(xb) == 1 and isinstance(xb[0], Mapping):
        xb = xb[0]
    if columns:
        return _text_table(columns, split_heads(target, y, probs), titles, max_n).show()
    if any(isinstance(side, (list, tuple)) and side and isinstance(side[0], Mapping) for side in (y, probs)):
        return finish(overlays.boxes_figure(dls.decode_inputs(xb)[0][:max_n], target, y, probs, titles), figsize)
    rows = count_rows((y, probs, xb))
    n = min(rows, max_n or rows, nrows * ncols if nrows and ncols else rows)
    check_count(n)
    inputs = {name: on_host(x[:n]) for name, x in _named(dls.decode_inputs(xb), rows).items()}
    heads = [laid_out(head, inputs, rows, n) for head in split_heads(target, y, probs)]
    views = [found for x in inputs.values() if (found := panels.as_images(x)) is not None]
    images = panels.side_by_side(views)
    points = [head for head in heads if head.target.kind == "points" and images is not None]
    captions = [head.captions(n) for head in heads if not head.dense and not any(head is other for other in points)]
    lines = [caption_lines([head[i] for head in captions], titles[i] if titles else None) for i in range(n)]

    if dense := [head for head in heads if head.dense]:
        if images is None:  # With an image as the target, even a long, thin or flat input is an image.
            planes = (unflattened(x) for x in inputs.values() if x.is_floating_point() or x.ndim == 3)
            images = next((panels.as_images(x[:, None]) for x in planes if x.ndim == 3), None)
        return finish(comparison_figure(dense, images, lines), figsize)
    signals = next((x for x in inputs.values() if x.ndim == 3 and x.is_floating_point()), None)
    if images is not None or signals is not None:
        wrong = [any(head[i].wrong for head in captions) for i in range(n)]
        fig = _grid(images, signals, lines, wrong, ncols or (nrows and math.ceil(n / nrows)))
        for head in points:
            overlays.add_points(fig, head, views[0])
        return finish(fig, figsize)
    headings = {name: names for name, names in zip(inputs, dls.input_columns(), strict=False) if names}
    return finish(table_figure(inputs, headings, n, captions, titles, _scatter(heads)), figsize)


def _text_table(
    inputs: dict[str, list[str]], heads: list[Head], titles: Sequence[str] | None, max_n: int | None
) -> TextTable:
    columns = {title: cells[:max_n] for title, cells in inputs.items()}
    n = len(next(iter(columns.values())))
    # A language model's targets are the text itself.
    shown = [head for head in heads if head.target.kind != "category" or head.target.vocab is not None]
    added = caption_columns([replace(head, y=map_tensors(on_host, head.y)).captions(n) for head in shown])
    if titles:
        added.append(("loss", [title.rpartition("loss ")[2] for title in titles]))
    columns |= {f"{title}_" if title in columns else title: cells for title, cells in added}
    return TextTable(columns)


def _scatter(heads: list[Head]) -> tuple[Tensor, Tensor] | None:
    for head in heads:
        y, probs = head.y, head.probs
        if head.target.kind == "number" and y is not None and probs is not None and y.numel() == probs.numel():
            return y.flatten(), probs.flatten()
    return None


def check_count(n: int) -> None:
    if not 1 <= n <= MOST_ITEMS:
        raise ValueError(f"A figure holds from 1 to {MOST_ITEMS} items, not {n}.")


def _named(xb: Any, n: int) -> dict[str, Tensor]:
    found = [x for x in xb if isinstance(x, Tensor)]
    named = xb if isinstance(xb, Mapping) else {f"x{i + 1}" if len(found) > 1 else "x": x for i, x in enumerate(found)}
    return {str(name): x for name, x in named.items() if isinstance(x, Tensor) and x.shape[:1] == (n,)}


def _grid(images: Tensor | None, signals: Any, texts: list[list[str]], wrong: list[bool], ncols: int | None) -> Figure:
    n = len(texts)
    columns = n if n <= 4 else min(6, math.ceil(math.sqrt(n)))
    is_wide = images is not None and panels.aspect(images) < 0.55  # Such as a pair of images.
    columns = ncols or (min(columns, 3) if is_wide else columns)
    rows, width = -(-n // columns), 3.2 if is_wide else 2.2
    height = (width - 0.2) * (0.7 if images is None else panels.aspect(images)) + 0.18 * max(map(len, texts)) + 0.35
    fig = new_figure(figsize=(columns * width, rows * height))
    limits = (0.0, 1.0) if images is None else panels.value_range(images)
    for i, lines in enumerate(texts):
        # At the top of its cell, or the layout would leave too little room for a long caption.
        ax = fig.add_subplot(rows, columns, i + 1, anchor="N")
        if images is None:
            panels.draw_signal(ax, signals[i])
        else:
            panels.draw_image(ax, images[i], limits)
        ax.set_title("\n".join(lines), color=WRONG if wrong[i] else "black", **TEXT)
        if wrong[i]:
            panels.mark_wrong(ax)
    return fig
