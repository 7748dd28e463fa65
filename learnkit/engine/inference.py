"""Predictions, by way of the same loop that trains."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.to_host import HostQueue
from learnkit._utils.tree import map_tensors
from learnkit.data import DataLoaders, Heads, Loader, Target
from learnkit.data.batches import as_one, count_items
from learnkit.display.results import check_count, results_figure
from learnkit.engine.carried_state import explaining_state, may_carry_state
from learnkit.engine.events import Callback, ReadBatches, Run
from learnkit.engine.loop import Loop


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
    _infer(loop, loop.run.world.shard(dl.ordered(), training=False), f, read)


def _infer(loop: Loop, dl: Loader, f: Callable[[Run], None], read: ReadBatches | None) -> None:
    if loop.run.loss_func is None:
        loop.objective = loop.objective.for_predictions()
    loop.run.cbs.append(EachBatch(f))
    loop.infer(dl, read)


def get_preds(loop: Loop, dl: Loader, activate: Callable[[Any], Any]) -> tuple[Any, Any]:
    own: list[tuple[int, int, Any, Any]] = []
    queue = HostQueue()
    has_own_loss = loop.objective.call.own_loss  # `keep` must not refer to the loop, which will hold it.

    def keep(run: Run) -> None:
        pred, n = activate(run.pred), count_items(run.xb, run.yb)
        if n > 1 and isinstance(pred, Tensor) and not pred.ndim and has_own_loss:
            raise ValueError('The model returns only its loss. To predict, return {"loss": loss, "logits": output}.')
        own.extend(queue.put((run.iter, n, pred, as_one(run.yb))))

    each_batch(loop, dl, keep)
    own += queue.flush()
    batches = sorted((batch for rank in loop.run.world.gather(own) for batch in rank), key=lambda batch: batch[0])
    if not batches:
        raise ValueError("A callback cancelled every batch, so there are no predictions.")
    _, sizes, preds, targets = map(list, zip(*batches, strict=True))
    return concatenate(preds, sizes), concatenate(targets, sizes)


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
    records = all(isinstance(entry, (str, Mapping)) for entry, _ in entries)
    return list(map(len, batches)) == sizes and not outputs and (isinstance(batches[0], list) or records)


def probabilities(loop: Loop, batch: Any, dl: Loader) -> tuple[Target, Any]:
    """The activated scores for the one exact batch that `dl` holds, on the CPU, and their kind. Heads give a tuple."""
    found: list[Any] = []
    activation = loop.objective.activation()
    _infer(loop, dl, lambda run: found.append(run.pred), read=lambda: iter([batch]))
    if not found:
        raise ValueError("A callback cancelled the batch, so there is no prediction.")
    target, probs = activation.by_head(found[0])
    return target, map_tensors(lambda t: _with_rows(t).detach().cpu(), probs)


def _with_rows(t: Tensor) -> Tensor:
    return t if t.ndim else t[None]


def predict(loop: Loop, item: Any, full_size: bool) -> tuple[Any, Any, Any]:
    loop.objective.target  # noqa: B018 (raises if it is not known how to decode)
    batch = loop.run.dls.item_batch(item)
    target, probs = probabilities(loop, batch, Loader([batch], labelled=False))
    probs = tuple(map(_of_the_item, probs)) if isinstance(target, Heads) else _of_the_item(probs)
    return *decoded(loop.run.dls, target, item, probs, full_size), probs


def decoded(dls: DataLoaders, target: Target, item: Any, probs: Any, full_size: bool = False) -> tuple[Any, Any]:
    """`target.decode`, with coordinates in the pixels of the photo, if the loaders resized one."""
    answer, index = target.decode(probs)
    on_photo = getattr(dls.preprocess, "on_photo", None)
    if full_size and on_photo is None:
        raise ValueError("full_size=True needs the loaders of learnkit.vision, which know how an image was resized.")
    if on_photo and item is not None and (full_size or target.kind in ("points", "boxes")):
        answer = on_photo(item, target, answer, probs)
    return answer, index


def _of_the_item(probs: Any) -> Any:
    return probs[0] if len(probs) == 1 else probs  # A model that calls squeeze() drops the batch axis itself.


def show_results(loop: Loop, dl: Loader, max_n: int, **layout: Any) -> Any:
    check_count(max_n)
    loop.objective.target  # noqa: B018 (raises if it is not known how to draw)
    # A batch's rows may refer to each other, as a graph's do, unless the learner or the dataset declares otherwise.
    can_pick = loop.run.independent_rows or dl.independent_items
    whole = not can_pick or dl.dataset is None or dl.bs is None or may_carry_state(loop.run.model)
    shown = range(min(max_n, dl.bs or max_n, dl.n_items or max_n)) if whole else dl.showcased(max_n)
    return batch_figure(loop, dl, dl.first() if whole else dl.showcase(max_n), max_n, shown, **layout)


def batch_figure(
    loop: Loop, dl: Loader, batch: Any, max_n: int, places: Any, titles: list[str] | None = None, **layout: Any
) -> Any:
    """Predict a batch of `dl`, and draw its first items, which are at these `places` in it."""
    xb, y = dl.split(map_tensors(Tensor.clone, batch))  # The model may write to its input.
    with explaining_state(loop.run.model):
        target, probs = probabilities(loop, batch, dl.holding(batch))
    return results_figure(loop.run.dls, target, xb, y, probs, titles, max_n, dl.describe(places), **layout)
