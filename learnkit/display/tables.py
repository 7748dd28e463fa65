"""Results for inputs that are not pictures: a row for each item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from learnkit.display.captions import WRONG_MARK, Caption, caption_columns, clip, number, numbers
from learnkit.display.figures import new_figure
from learnkit.display.panels import TEXT, WRONG

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_COLUMNS = 6
_CHARACTER, _ROW = 0.078, 0.27  # inches


def table_figure(
    inputs: dict[str, Tensor],
    names: dict[str, list[str]],
    n: int,
    heads: list[list[Caption]],
    titles: Sequence[str] | None,
    scatter: tuple[Tensor, Tensor] | None,
) -> Figure:
    """`names` are the column names of some inputs; `heads` has the captions of each head's `n` items.

    `scatter` is a number's targets and predictions.
    """
    columns = [("", [title.replace("\n", ", ") for title in titles])] if titles else []
    columns += _input_columns(inputs, names, n)
    n_inputs = len(columns)
    columns += caption_columns(heads)
    if not columns:
        raise ValueError("These batches hold no tensor with a row for each item, so there is nothing to draw.")
    cells = [[clip(head, 24), *(clip(text, 48) for text in column)] for head, column in columns]
    widths = [_CHARACTER * max(map(len, column)) + 0.25 for column in cells]
    width = sum(widths)
    height = max(_ROW * (n + 1) + 0.2, 2.8 if scatter else 0)

    fig = new_figure(figsize=(width + (3.2 if scatter else 0.2), height))
    axes = fig.subplots(1, 2 if scatter else 1, squeeze=False, width_ratios=[width, 2.5] if scatter else None)[0]
    ax = axes[0]
    ax.set(xlim=(0, width), ylim=((height - 0.2) / _ROW - 0.45, -0.55))
    ax.set_axis_off()
    for i, column in enumerate(cells):
        for row, text in enumerate(column):
            colour = WRONG if text.startswith(WRONG_MARK) else "black" if i >= n_inputs or not row else "0.3"
            right, weight = sum(widths[: i + 1]) - 0.05, "normal" if row else "bold"
            ax.text(right, row, text, ha="right", va="center", color=colour, weight=weight, **TEXT)
    ax.hlines([-0.5, 0.5, n + 0.5], 0, width, color="black", linewidth=[1, 0.5, 1])
    if scatter:
        _draw_scatter(axes[1], *scatter)
    return fig


def _input_columns(inputs: dict[str, Tensor], names: dict[str, list[str]], n: int) -> list[tuple[str, list[str]]]:
    columns = []
    for name, x in inputs.items():
        rows = x.reshape(n, -1)
        if rows.shape[1] > 1 and name not in names and (x.ndim > 2 or not x.is_floating_point()):
            columns.append((name, [numbers(row, 6) for row in rows]))
            continue
        heads = names.get(name) or ([name] if rows.shape[1] == 1 else [f"{name}[{i}]" for i in range(rows.shape[1])])
        # Undoing the normalization leaves a trace of rounding where the value was 0.
        rows = rows.where(rows.abs() > 1e-6 * rows.abs().amax(0), 0) if rows.is_floating_point() else rows
        values = rows[:, : _MOST_COLUMNS + 1].T.tolist()
        columns += [(head, list(map(number, column))) for head, column in zip(heads, values, strict=False)]
    return columns if len(columns) <= _MOST_COLUMNS else [*columns[:_MOST_COLUMNS], ("…", ["…"] * n)]


def _draw_scatter(ax: Axes, y: Tensor, pred: Tensor) -> None:
    ax.scatter(y.numpy(), pred.numpy(), s=18, color="#4e79a7", zorder=2)
    limits = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot(limits, limits, color="0.6", linewidth=0.8, linestyle="--")
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.set_xlabel("target", fontsize=9)
    ax.set_ylabel("prediction", fontsize=9)
    ax.locator_params(nbins=4)
    ax.tick_params(labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
