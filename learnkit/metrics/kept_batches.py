"""Make plain metric functions exact, by calling them once on all of a pass's predictions and targets."""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from learnkit._utils.shapes import BroadcastGuard, WouldBroadcast, differ_in_unit_axes
from learnkit._utils.to_host import HostQueue
from learnkit._utils.tree import count_rows, map_tensors, tensors

LIMIT_MB = 256

Batch = tuple[Any, Any]
Function = Callable[..., Any]
Score = float | dict[Any, Any]

# Each validation pass has a scorer of its own, and Python forgets a shown warning whenever its filters change.
_warned: WeakSet[Function] = WeakSet()


class KeptBatches:
    """Keeps batches on the CPU. Those that cannot be joined, or do not fit, are scored in chunks and averaged.

    spread: the targets are a tuple with one for each head, and a function that can gets them as a loss does.
    """

    def __init__(self, functions: dict[str, Function], spread: bool = False) -> None:
        self.functions, self.spread = functions, spread
        self.queue = HostQueue()
        self.batches: list[Batch] = []
        self.layout: Any = None
        self.size = 0
        self.chunks: list[tuple[int, dict[str, Score], str]] = []  # Rows, scores, and why the chunk ended.

    def update(self, pred: Any, y: Any) -> None:
        for batch in self.queue.put((pred, y)):
            self._keep(batch)

    def _keep(self, batch: Batch) -> None:
        size = sum(t.numel() * t.element_size() for t in tensors(batch))
        try:
            layout = [_layout(part, count_rows(part)) for part in batch]
        except _NotRows:
            self._score([batch], "the batches hold things that cannot be concatenated")
            return
        if layout != self.layout:
            self._flush("the batches differ in shape")
        elif self.size + size > LIMIT_MB * 2**20:
            self._flush(f"the predictions and targets take more than {LIMIT_MB} MB")
        self.batches.append(batch)
        self.layout, self.size = layout, self.size + size

    def state(self) -> Any:
        for batch in self.queue.flush():
            self._keep(batch)
        return self.batches, self.chunks

    def scores(self, states: list[Any]) -> Mapping[str, Score]:
        merged = KeptBatches(self.functions, self.spread)
        for batches, chunks in states:
            merged.chunks += chunks
            for batch in batches:
                merged._keep(batch)
        merged._flush("")
        chunks = [chunk for chunk in merged.chunks if chunk[0]]
        if len(chunks) < 2:
            return chunks[0][1] if chunks else dict.fromkeys(self.functions, math.nan)
        self._warn(why=chunks[0][2])
        return {name: _mean([(rows, scores[name]) for rows, scores, _ in chunks]) for name in self.functions}

    def _flush(self, why: str) -> None:
        if self.batches:
            self._score(self.batches, why)
        self.batches, self.size = [], 0

    def _score(self, batches: list[Batch], why: str) -> None:
        rows = sum(count_rows((y, pred)) for pred, y in batches)
        scores = {name: as_numbers(name, _call(f, batches, self.spread)) for name, f in self.functions.items()}
        self.chunks.append((rows, scores, why))

    def _warn(self, why: str) -> None:
        names = [name for name, f in self.functions.items() if not any(f is other for other in _warned)]
        for f in self.functions.values():
            with suppress(TypeError):  # Not hashable.
                _warned.add(f)
        if names:
            message = f"{', '.join(names)}: averaged over chunks, so exact only for a mean over rows, because {why}."
            warnings.warn_explicit(message, UserWarning, "learnkit", 0)


def as_numbers(name: str, value: Any) -> Score:
    """A metric's result as a float; or as several, by their keys or positions."""
    try:
        if isinstance(value, Mapping):
            return {key: float(part) for key, part in value.items()}
        values = torch.as_tensor(value, dtype=torch.float64, device="cpu").squeeze()
        return dict(enumerate(values.tolist())) if values.ndim == 1 else float(values)
    except (TypeError, ValueError, RuntimeError) as error:
        found = f"values of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TypeError(
            f"The metric {name} must return one number, one for each class or a dict of them, but returned {found}."
        ) from error


class Columns(dict[str, float]):
    """Scores whose keys are whole column names already."""


def as_columns(name: str, score: Score, vocab: Sequence[Any]) -> dict[str, float]:
    if isinstance(score, Columns):
        return score
    if not isinstance(score, dict):
        return {name: score}
    keys = vocab if list(score) == list(range(len(vocab))) else list(score)
    return {f"{name}_{key}": value for key, value in zip(keys, score.values(), strict=True)}


def _mean(chunks: list[tuple[int, Score]]) -> Score:
    """Of scores, each with its number of rows."""
    if isinstance(chunks[0][1], dict):
        several = [(rows, score) for rows, score in chunks if isinstance(score, dict)]
        keys = dict.fromkeys(key for _, score in several for key in score)
        return {key: _mean([(rows, score[key]) for rows, score in several if key in score]) for key in keys}
    return sum(rows * score for rows, score in chunks if not isinstance(score, dict)) / sum(rows for rows, _ in chunks)


def _call(f: Function, batches: list[Batch], spread: bool) -> Any:
    """Call `f` on a copy of its own, since it may write to it. Predictions (N, 1) never broadcast against (N,)."""
    pred, y = _join(batches)
    if not differ_in_unit_axes(pred, y):
        one_by_one = isinstance(y, (tuple, list)) and (spread or not y) and _takes(f, pred, *y)
        return f(pred, *y) if one_by_one else f(pred, y)
    with suppress(WouldBroadcast), BroadcastGuard(pred, y):
        return f(pred, y)
    shape = min(pred.shape, y.shape, key=len)
    return f(*(t.reshape(shape) for t in _join(batches)))


def _takes(f: Function, *args: Any) -> bool:
    try:
        inspect.signature(f).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


class _NotRows(Exception):
    """A batch holds something other than tensors with one row for each item."""


def _layout(tree: Any, rows: int) -> Any:
    """What two batches must have in common to be joined."""
    if tree is None:
        return None
    if isinstance(tree, Tensor) and (tree.ndim == 0 or len(tree) == rows):
        return tree.ndim, tree.shape[1:]
    if isinstance(tree, (tuple, list)):
        return [_layout(item, rows) for item in tree]
    if isinstance(tree, Mapping):
        return [(key, _layout(item, rows)) for key, item in tree.items()]
    if dataclasses.is_dataclass(tree):
        return [_layout(getattr(tree, field.name), rows) for field in dataclasses.fields(tree)]
    raise _NotRows


def _join(batches: list[Batch]) -> Any:
    """Concatenate the batches. Scalars, such as a model's own loss, become their mean over the rows."""
    columns = zip(*map(tensors, batches), strict=True)
    rows = torch.tensor([count_rows((y, pred)) for pred, y in batches], dtype=torch.float64)

    def join(first: Tensor) -> Tensor:
        parts = next(columns)
        return torch.cat(parts) if first.ndim else (torch.stack(parts) * rows / rows.sum()).sum().to(first.dtype)

    return map_tensors(join, batches[0])
