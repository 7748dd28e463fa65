"""Run a batch of independent rows as several micro-batches, with the gradient, loss and predictions of the whole."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learnkit._utils.notices import say
from learnkit._utils.outputs import head_targets
from learnkit._utils.tree import count_rows, is_dense, map_tensors, take_rows, tensors
from learnkit.data.batches import count_items
from learnkit.data.targets.losses import HeadsLoss, option_of
from learnkit.engine.calls.loss_call import counted_targets, loss_and_parts
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.calls.objective import LossFunc
from learnkit.engine.events import Run
from learnkit.precision.audit.trace import Batch
from learnkit.state.modules import BATCH_NORMS


class MicroBatches:
    """Remembers, for one call of the Learner, how much of a batch fits in memory.

    That is counted in input values rather than in rows, so that a batch of short texts is not split for a long one.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.count = 1  # For the present batch.
        self.limits: dict[bool, int] = {}  # The most input values in a micro-batch, by `run.training`.
        self.loss_func: LossFunc | None = None  # While a micro-batch runs, what is called in place of the run's.
        self._announced: set[bool] = set()

    def __iter__(self) -> Iterator[None]:
        """Put each micro-batch in the run, and in the end the whole batch with its results."""
        return iter([None]) if self.count == 1 else self._each()

    def plan(self) -> None:
        """Set `count` for the run's batch."""
        if (limit := self.limits.get(self.run.training)) is None:
            self.count = 1
        else:
            rows = count_rows(self.run.xb)
            self.count = min(math.ceil(rows / max(limit // self._row_size(), 1)), self._most())

    def shrink(self) -> bool:
        """Halve the micro-batches from now on. Returns False if they cannot be smaller."""
        if self.count >= self._most():
            return False
        self.limits[self.run.training] = math.ceil(count_rows(self.run.xb) / self.count / 2) * self._row_size()
        return True

    def is_smallest(self) -> bool:
        """Whether the batch is split, as far as it can be."""
        return 1 < self.count == self._most()

    def _row_size(self) -> int:
        return max(t.numel() for t in tensors(self.run.xb)) // count_rows(self.run.xb) or 1

    def _most(self) -> int:
        """The most micro-batches that the batch can be split into. BatchNorm needs two rows."""
        run, rows = self.run, count_rows(self.run.xb)
        has_rows = rows == count_items(run.xb, run.yb) and all(map(is_dense, tensors((run.xb, run.yb))))
        if not (run.independent_rows and run.custom_step is None and has_rows):
            return 1
        return max(rows // 2 if self._has_batch_norm() else rows, 1)

    def _has_batch_norm(self) -> bool:
        return any(isinstance(m, BATCH_NORMS) and m.training for m in self.run.model.modules())

    def _each(self) -> Iterator[None]:
        """An error in the caller's loop closes this generator, which puts the whole batch back."""
        run, rows, results = self.run, count_rows(self.run.xb), []
        for start, stop in pairwise(rows * i // self.count for i in range(self.count + 1)):
            with self._micro_batch(slice(start, stop), (stop - start) / rows):
                yield
                results.append(_Result.taken_from(run))
        _join(results, run)
        self._announce(rows, max(result.rows for result in results))

    @contextmanager
    def _micro_batch(self, rows: slice, share: float) -> Iterator[None]:
        run = self.run
        whole, weight, logged = (run.xb, run.yb), run.loss_weight, run.logged
        try:
            run.xb, run.yb = take_rows(whole, rows)
            run.whole_batch, run.loss_weight, run.logged = whole, weight * share, []
            self.loss_func = run.loss_func and _reweighted(run.loss_func, whole, share)
            yield
        finally:
            run.xb, run.yb = whole
            run.whole_batch, run.loss_weight, run.logged, self.loss_func = None, weight, logged, None

    def _announce(self, rows: int, size: int) -> None:
        if (training := self.run.training) not in self._announced:
            self._announced.add(training)
            text = f"A batch of {rows} does not fit in the GPU's memory, so it runs in micro-batches of {size}"
            text += ", whose gradients are accumulated." if training else " outside training."
            say(f"{text} BatchNorm takes its statistics from each micro-batch." if self._has_batch_norm() else text)


def _reweighted(loss_func: Any, whole: Batch, share: float) -> Any:
    """The loss for a micro-batch with this share of the rows. Weighted by their shares, these add up to the whole's.

    Each head, and each side of a mix, is a mean over targets of its own, and so has its own weight.
    """
    xb, yb = whole
    if hasattr(loss_func, "with_inner"):  # MixUp's.
        return loss_func.with_inner(lambda inner, targets: _reweighted(inner, (xb, targets), share), yb)
    if type(loss_func) is HeadsLoss:
        heads, pairs = copy.copy(loss_func), zip(loss_func.losses, head_targets(yb), strict=True)
        heads.losses = [_reweighted(inner, (xb, (y,)), share) for inner, y in pairs]
        return heads
    is_sum, counted = option_of(loss_func, "reduction") == "sum", counted_targets(loss_func, xb, yb)
    if not (is_sum or isinstance(counted, Tensor)):  # A mean over rows.
        return loss_func

    def reweighted(pred: Any, *targets: Any) -> dict[str, Tensor] | Tensor:
        (total, parts), own = loss_and_parts(loss_func, pred, targets), counted_targets(loss_func, (), targets)
        losses = {"loss": total, **parts}
        losses = {name: (loss if is_sum else _term(loss, own, counted)) / share for name, loss in losses.items()}
        return losses if parts else losses["loss"]

    return reweighted


def _term(mean: Tensor, count: Any, total: Any) -> Tensor:
    """What a mean over `count` values adds to the mean over `total`. A mean over none is NaN, and adds nothing."""
    if isinstance(count, Tensor):
        return mean.where(count > 0, 0.0) * count.div(total).nan_to_num(0.0)
    return mean * float(count / total)


class _Result(NamedTuple):
    """Of one micro-batch."""

    rows: int
    counted: Tensor | int
    pred: Any
    loss: Tensor | None
    logged: list[tuple[str, Tensor | float]]

    @classmethod
    def taken_from(cls, run: Run) -> "_Result":
        """Detaches the run's too, so that no activation outlasts its micro-batch."""
        run.pred = map_tensors(Tensor.detach, run.pred)
        if run.has_loss:
            run.loss = run.loss.detach()
        counted = counted_targets(run.loss_func, run.xb, run.yb)
        return cls(count_rows(run.xb), counted, run.pred, run.loss if run.has_loss else None, run.logged)


def _join(results: list[_Result], run: Run) -> None:
    """Give the run the whole batch's predictions, loss and logged values."""
    rows, logged = count_rows(run.xb), defaultdict[str, Any](float)
    may_be_squeezed = isinstance(run.pred, Tensor) and not isinstance(run.loss_func, ModelLoss)
    columns = zip(*(tensors(result.pred) for result in results), strict=True)
    run.pred = map_tensors(lambda _: _joined(next(columns), results, may_be_squeezed), run.pred)
    if run.has_loss:
        run.loss = torch.stack([r.loss * (r.rows / rows) for r in results if r.loss is not None]).sum()
    for result in results:
        for name, value in result.logged:
            logged[name] += value * (result.rows / rows)
    run.logged += logged.items()


def _joined(outputs: tuple[Tensor, ...], results: list[_Result], may_be_squeezed: bool) -> Tensor:
    """Rows are concatenated. A single number is a model's own loss, and is averaged over the counted targets."""
    pairs = list(zip(outputs, results, strict=True))
    if may_be_squeezed:
        pairs = [(t[None] if r.rows == 1 and t.shape[:1] != (1,) else t, r) for t, r in pairs]
    if all(t.ndim == 0 for t, _ in pairs):
        total = sum(result.counted for result in results)
        return torch.stack([_term(t, r.counted, total) for t, r in pairs]).sum()
    if any(t.shape[:1] != (r.rows,) for t, r in pairs):
        raise ValueError(
            "The batch does not fit in the GPU's memory, and its micro-batches' outputs cannot be joined: one has "
            f"shape {tuple(outputs[0].shape)} for {results[0].rows} rows. Use a smaller batch size."
        )
    return torch.cat([t for t, _ in pairs])
