"""Predictions, by way of the same loop that trains."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit._utils.tree import count_rows, map_tensors
from learnkit.data import Loader, Target, split_batch
from learnkit.display.results import results_figure
from learnkit.engine.events import Callback, ReadBatches, Run
from learnkit.engine.loop import Loop
from learnkit.metrics import main_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class EachBatch(Callback):
    """Calls `f(run)` with each batch that has been predicted."""

    training_only = True

    def __init__(self, f: Callable[[Run], None]) -> None:
        self.f = f

    def batch_done(self, run: Run) -> None:
        if run.pred is not None:
            self.f(run)


def each_batch(loop: Loop, dl: Loader, f: Callable[[Run], None], read: ReadBatches | None = None) -> None:
    """Predict this rank's part of `dl`, in item order, and call `f(run)` with each batch."""
    loop.run.cbs.append(EachBatch(f))
    loop.infer(loop.run.world.shard(dl.ordered(), training=False), read)


def get_preds(loop: Loop, dl: Loader, activate: Callable[[Any], Any]) -> tuple[Any, Any]:
    own: list[tuple[int, int, Any, Any]] = []

    def keep(run: Run) -> None:
        # A copy, since a model or a loader may use the same tensor again for the next batch.
        found = activate(run.pred), run.yb[0] if run.yb else None
        pred, y = map_tensors(lambda t: t.detach().to("cpu", copy=True), found)
        own.append((run.iter, _items(run.xb), pred, y))

    each_batch(loop, dl, keep)
    batches = sorted((batch for rank in loop.run.world.gather(own) for batch in rank), key=lambda batch: batch[0])
    if not batches:
        raise ValueError("A callback cancelled every batch, so there are no predictions.")
    _, sizes, preds, targets = map(list, zip(*batches, strict=True))
    return concatenate(preds, sizes), concatenate(targets, sizes)


def _items(xb: tuple[Any, ...]) -> int:
    """A detector's batch is a list of images."""
    images = xb[0] if xb and isinstance(xb[0], (list, tuple)) else ()
    return len(images) if images and all(getattr(x, "ndim", 0) == 3 for x in images) else count_rows(xb)


def concatenate(batches: list[Any], sizes: list[int]) -> Any:
    """Join batches of these sizes part by part. What cannot be one tensor becomes a list of items, or of batches."""
    first = batches[0]
    if isinstance(first, Tensor):
        parts = [_with_rows(part) for part in batches]
        ragged = len({part.shape[1:] for part in parts}) > 1
        return [item for part in parts for item in part] if ragged else torch.cat(parts)
    if isinstance(first, Mapping):
        joined = {key: concatenate([batch[key] for batch in batches], sizes) for key in first}
        return type(first)(**joined) if dataclasses.is_dataclass(first) else joined
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        return dataclasses.replace(first, **{n: concatenate([getattr(b, n) for b in batches], sizes) for n in names})
    if not isinstance(first, (tuple, list)):
        return None if first is None else batches
    if _holds_items(batches, sizes):
        return [item for batch in batches for item in batch]
    columns = [concatenate(list(column), sizes) for column in zip(*batches, strict=True)]
    return getattr(first, "_make", type(first))(columns)


def _holds_items(batches: list[Any], sizes: list[int]) -> bool:
    """Whether these sequences have an entry for each item, as a detector's do, rather than one for each output."""
    if len(set(map(len, batches))) > 1:
        return True
    entries = [(entry, n) for batch, n in zip(batches, sizes, strict=True) for entry in batch]
    outputs = all(isinstance(entry, Tensor) and entry.shape[:1] in ((n,), ()) for entry, n in entries)
    strings = all(isinstance(entry, str) for entry, _ in entries)
    return list(map(len, batches)) == sizes and not outputs and (isinstance(batches[0], list) or strings)


def probabilities(loop: Loop, batch: Any, labelled: bool, target: Target) -> Tensor:
    """The activated scores for one exact batch, on the CPU."""
    found: list[Tensor] = []
    loop.run.cbs.append(EachBatch(lambda run: found.append(main_output(run.pred))))
    loop.infer(Loader([batch], labelled=labelled), read=lambda: iter([batch]))
    if not found:
        raise ValueError("A callback cancelled the batch, so there is no prediction.")
    return _with_rows(target.activate(found[0], loop.objective.known_loss)).cpu()


def _with_rows(t: Tensor) -> Tensor:
    return t if t.ndim else t[None]


def predict(loop: Loop, item: Any) -> tuple[Any, Any, Tensor]:
    target = loop.objective.target
    probs = probabilities(loop, loop.run.dls.item_batch(item), False, target)
    probs = probs[0] if len(probs) == 1 else probs  # A model that calls squeeze() drops the batch axis itself.
    return *target.decode(probs), probs


def show_results(loop: Loop, dl: Loader, max_n: int) -> Figure:
    target, batch = loop.objective.target, dl.showcase(max_n)
    xb, y = split_batch(map_tensors(Tensor.clone, batch), dl.labelled)  # The model may write to its input.
    return results_figure(loop.run.dls, target, xb, y, probabilities(loop, batch, dl.labelled, target))
