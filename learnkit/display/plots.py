"""Plots of what a fit recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from learnkit.display.captions import clip
from learnkit.display.figures import finish, new_figure
from learnkit.display.panels import TEXT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, RED = "#0072b2", "#e69f00", "#d55e00"


def loss_figure(losses: Sequence[float], valid: Sequence[tuple[int, float]], skip_start: int, log: bool) -> Figure:
    fig, (ax,) = _panels(["loss"], losses)
    draw_losses(ax, losses, valid, skip_start)
    ax.set_yscale("log" if log else "linear")
    return finish(fig)


def draw_losses(ax: Axes, losses: Sequence[float], valid: Sequence[tuple[int, float]], skip_start: int = 0) -> None:
    """`valid` pairs each validation loss with the number of batches before it."""
    batches, window = np.arange(1, len(losses) + 1)[skip_start:], np.ones(max(len(losses) // 25, 1))
    mean = np.convolve(losses, window, "same") / np.convolve(np.ones(len(losses)), window, "same")
    ax.plot(batches, losses[skip_start:], color=BLUE, alpha=0.25, linewidth=0.8)
    ax.plot(batches, mean[skip_start:], color=BLUE, label="train")
    if shown := [point for point in valid if point[0] > skip_start]:
        ax.plot(*zip(*shown, strict=True), "o-", color=ORANGE, markersize=4, label="valid")
    ax.legend(frameon=False)


def schedule_figure(hypers: Mapping[str, Sequence[float]]) -> Figure:
    fig, axes = _panels(list(hypers), next(iter(hypers.values())))
    for ax, values in zip(axes, hypers.values(), strict=True):
        ax.plot(values, color=BLUE)
    return finish(fig)


def loss_scale_figure(scales: Sequence[float], skipped: Sequence[int]) -> Figure:
    fig, (ax,) = _panels(["loss scale"], scales)
    ax.plot(scales, color=BLUE, drawstyle="steps-post", label="loss scale")
    ax.plot(skipped, [scales[i] for i in skipped], "x", color=RED, label=f"skipped ({len(skipped)})")
    ax.set_yscale("log", base=2)
    ax.set_ylim(min(scales) / 2.5, max(scales) * 2.5)
    ax.legend(frameon=False)
    return finish(fig)


def _panels(names: list[str], values: Sequence[float]) -> tuple[Figure, list[Axes]]:
    if not values:
        raise ValueError("Nothing has been recorded yet. Call fit first.")
    fig = new_figure(figsize=(6 if len(names) == 1 else 4.5 * len(names), 3.6))
    axes = list(fig.subplots(1, len(names), squeeze=False)[0])
    for ax, name in zip(axes, names, strict=True):
        ax.set_xlabel("batch")
        ax.set_ylabel(name, parse_math=False)
        ax.locator_params(axis="x", integer=True)
        ax.spines[["top", "right"]].set_visible(False)
    return fig, axes


def importance_figure(rises: Mapping[str, float]) -> Figure:
    fig = new_figure(figsize=(6, 0.8 + 0.26 * len(rises)))
    ax = fig.subplots()
    ax.barh(range(len(rises)), list(rises.values()), color="#4e79a7")
    ax.set_yticks(range(len(rises)), [clip(name, 32) for name in rises], **TEXT)
    ax.set(xlabel="rise in the loss when the column is shuffled", ylim=(len(rises) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    return finish(fig)
