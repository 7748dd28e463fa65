"""Targets and predictions in words."""

import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learnkit.display.protocols import ClassTarget, TargetLike, has_classes, is_multi_label

WRONG_MARK = "✗ "


@dataclass
class Caption:
    target: str | None
    prediction: str | None
    wrong: bool = False
    head: str = ""  # Its name, if there are several.

    def label(self, side: str) -> str:
        return f"{side} {self.head}".strip()

    @property
    def mark(self) -> str:
        return WRONG_MARK if self.wrong else ""


def caption(target: TargetLike, y: Tensor | None, probs: Tensor | None) -> Caption:
    """For one item; either side may be missing."""
    if has_classes(target):
        return _classes(target, y, probs)
    if is_multi_label(target):
        true = None if y is None else y.flatten() > 0.5
        found = None if probs is None else probs.flatten() > target.threshold
        wrong = true is not None and found is not None and not torch.equal(true, found)
        return Caption(_present(target, true), _present(target, found), wrong)
    return Caption(*(None if values is None else numbers(values) for values in (y, probs)))  # type: ignore[arg-type]


def true_classes(target: ClassTarget, y: Tensor) -> Tensor:
    """A batch of targets as class indices, if they are one-hot or soft. Axes of length 1 are left in."""
    if not y.is_floating_point():
        return y.long()
    soft = y.ndim > (3 if target.kind == "mask" else 1) and y.shape[target.axis] > 1
    return y.argmax(target.axis) if soft else y.round().long()


def _classes(target: ClassTarget, y: Tensor | None, probs: Tensor | None) -> Caption:
    true = None if y is None else true_classes(target, y[None]).flatten()
    names = () if true is None else ("–" if i == target.ignore_index else target.name(i) for i in true[:40].tolist())
    true_text = None if true is None else " ".join(names)
    if probs is None:
        return Caption(true_text, None)
    found = target.classes(probs[None]).flatten()
    text = " ".join(map(target.name, found[:40].tolist()))
    if len(found) == 1:
        top = float(probs.max())
        text = f"{clip(text, 36)} ({max(top, 1 - top) if probs.numel() == 1 else top:.2f})"
    if true is None or true.shape != found.shape:
        return Caption(true_text, text)
    return Caption(true_text, text, bool(((true != found) & (true != target.ignore_index)).any()))


def _present(target: TargetLike, present: Tensor | None) -> str | None:
    if present is None:
        return None
    return ", ".join(map(target.name, present.nonzero().flatten().tolist())) or "(none)"


def number(value: Any) -> str:
    """Four significant digits, and whole numbers in full."""
    if isinstance(value, float) and not 1000 <= abs(value) < 1e12:
        return f"{value:.4g}"
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"


def numbers(values: Tensor, most: int = 4) -> str:
    flat = values.flatten()
    return ", ".join(map(number, flat[:most].tolist())) + (", …" if len(flat) > most else "")


def clip(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def caption_lines(captions: list[Caption], title: str | None) -> list[str]:
    parts: list[str | None] = [*(title or "").splitlines()]
    for item in captions:
        if item.prediction is None:
            parts.append(item.target and (f"{item.label('target')}: {item.target}" if item.head else item.target))
        else:
            parts.append(item.target and f"{item.label('target')}: {item.target}")
            parts.append(f"{item.mark}{item.label('predicted')}: {item.prediction}")
    return [line for part in parts if part for line in textwrap.wrap(part, 30, max_lines=3, placeholder=" …")]


def caption_columns(heads: list[list[Caption]]) -> list[tuple[str, list[str]]]:
    """For a table: the headings and the cells of each head's targets and predictions."""
    columns = []
    for captions in heads:
        if captions[0].target is not None:
            columns.append((captions[0].label("target"), [item.target or "" for item in captions]))
        if captions[0].prediction is not None:
            columns.append(
                (captions[0].label("prediction"), [item.mark + (item.prediction or "") for item in captions])
            )
    return columns
