"""Predictions, by way of the same loop that trains."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit.data import Loader, Target, results_figure, split_batch
from learnkit.distributed.loop import loop_for
from learnkit.events import Callback, Run
from learnkit.losses import takes_scores
from learnkit.metrics import main_output
from learnkit.tree import map_tensors, tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class EachBatch(Callback):
    """Calls `f(run)` with each batch that has been predicted."""

    def __init__(self, f: Callable[[Run], None]) -> None:
        self.f = f

    def batch_done(self, run: Run) -> None:
        if run.pred is not None:
            self.f(run)


def each_batch(run: Run, dl: Loader, f: Callable[[Run], None]) -> None:
    """Predict this process's part of `dl`, in item order, and call `f(run)` with each batch."""
    run.cbs.append(EachBatch(f))
    loop_for(run).infer(run.world.shard(dl.ordered(), training=False))


def get_preds(run: Run, dl: Loader, activate: Callable[[Any], Any]) -> tuple[Any, Any]:
    own: list[tuple[int, Any, Any]] = []

    def keep(run: Run) -> None:
        # A copy, since a model or a loader may use the same tensor again for the next batch.
        found = activate(run.pred), run.yb[0] if run.yb else None
        pred, y = map_tensors(lambda t: t.detach().to("cpu", copy=True), found)
        own.append((run.iter, pred, y))

    each_batch(run, dl, keep)
    batches = sorted((batch for rank in run.world.gather(own) for batch in rank), key=lambda batch: batch[0])
    if not batches:
        raise ValueError("A callback cancelled every batch, so there are no predictions.")
    return concatenate([batch[1] for batch in batches]), concatenate([batch[2] for batch in batches])


def activation(target: Target, loss_func: Any) -> Callable[[Any], Any]:
    """A loss of the user's own gets the model's output whole, and so does the user."""
    return lambda pred: target.activate(main_output(pred) if takes_scores(loss_func) else pred, loss_func)


def concatenate(batches: list[Any]) -> Any:
    """Join batches tensor by tensor. Tensors that differ in shape from batch to batch become a list of items."""
    if isinstance(batches[0], list) and any(len(batch) != len(batches[0]) or not tensors(batch) for batch in batches):
        return [item for batch in batches for item in batch]
    columns: Iterator[tuple[Tensor, ...]] = zip(*map(tensors, batches), strict=True)

    def join(first: Tensor) -> Tensor | list[Tensor]:
        parts = [_with_rows(part) for part in next(columns)]
        ragged = len({part.shape[1:] for part in parts}) > 1
        return [item for part in parts for item in part] if ragged else torch.cat(parts)

    return map_tensors(join, batches[0])


def probabilities(run: Run, batch: Any, labelled: bool, target: Target, loss_func: Any) -> Tensor:
    """The activated scores for one exact batch, on the CPU. Every process works on its own."""
    found: list[Tensor] = []
    run.cbs.append(EachBatch(lambda run: found.append(main_output(run.pred))))
    run.read = lambda run: iter([batch])
    loop_for(run).infer(Loader([batch], labelled=labelled))
    if not found:
        raise ValueError("A callback cancelled the batch, so there is no prediction.")
    return _with_rows(target.activate(found[0], loss_func)).cpu()


def _with_rows(t: Tensor) -> Tensor:
    return t if t.ndim else t[None]


def predict(run: Run, item: Any, target: Target, loss_func: Any) -> tuple[Any, Any, Tensor]:
    probs = probabilities(run, run.dls.item_batch(item), False, target, loss_func)
    probs = probs[0] if len(probs) == 1 else probs  # A model that calls squeeze() drops the batch axis itself.
    return *target.decode(probs), probs


def show_results(run: Run, dl: Loader, max_n: int, target: Target, loss_func: Any) -> Figure:
    batch = dl.showcase(max_n)
    xb, y = split_batch(map_tensors(Tensor.clone, batch), dl.labelled)  # The model may write to its input.
    return results_figure(run.dls, target, xb, y, probabilities(run, batch, dl.labelled, target, loss_func))
