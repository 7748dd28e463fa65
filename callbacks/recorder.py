"""Keep the numbers of the latest fit."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from learnkit.callbacks.scalars import Means
from learnkit.callbacks.scores import Scores
from learnkit.data.batches import count_items
from learnkit.display import plots
from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.groups import rate_of
from learnkit.metrics import Scorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These names are keys in checkpoints.
_STATE = ("history", "lrs", "moms", "loss_scales", "skipped", "epoch_ends", "_losses", "_rows", "_batches", "_elapsed")


class Recorder(Callback):
    """`history` has a dict for each epoch. `losses`, `lrs` and `moms` have a value for each training batch with a loss.

    `loss_scales` has a value for every batch, and `skipped` lists the numbers of those that were skipped.
    """

    predictable = True

    def __init__(self, metrics: Any = ()) -> None:
        Scorer(metrics)  # Refuses what is not a metric now, rather than after the first epoch.
        self.metrics = metrics
        self._reset()

    def _reset(self) -> None:
        self.history: list[dict[str, float]] = []
        self.lrs: list[float] = []
        self.moms: list[float] = []
        self.loss_scales: list[float] = []
        self.skipped: list[int] = []
        self.epoch_ends: list[int] = []  # The length of `losses` at the end of each epoch.
        self._losses: list[float] = []
        self._rows: list[int] = []  # Of each batch in this epoch.
        self._batches, self._has_scored = 0, False
        # Reading a loss would make the host wait for the device, so losses stay there until they are needed.
        self._unread: list[Tensor] = []
        self._packed: list[Tensor] = []
        self._elapsed, self._started = 0.0, time.perf_counter()
        self._scores, self._logged = Scores(self.metrics), Means()

    @property
    def losses(self) -> list[float]:
        self._pack()
        if self._packed:
            self._losses += torch.cat(self._packed).tolist()
            self._packed = []
        return self._losses

    @property
    def skipped_steps(self) -> int:
        return len(self.skipped)

    def _pack(self) -> None:
        if self._unread:
            self._packed.append(torch.stack(self._unread))
            self._unread = []

    def around_run(self, run: Run) -> Iterator[None]:
        self._reset()
        scores = [] if run.dls.valid is None else ["valid_loss", *Scorer(self.metrics).names]
        self._names = ["epoch", *([] if run.n_steps is None else ["step"]), "train_loss", *scores, "time"]
        run.names[:0] = self._names
        yield

    def before_epoch(self, run: Run) -> None:
        self._started, self._scores.values = time.perf_counter(), {}

    def before_validate(self, run: Run) -> None:
        self._scores.before_validate(run)

    def after_validate(self, run: Run) -> None:
        self._scores.after_validate(run)

    def after_batch(self, run: Run) -> None:
        if not run.training:
            return self._scores.after_batch(run)
        self.loss_scales.append(run.loss_scale)
        if run.skipped:
            self.skipped.append(self._batches)
        self._batches += 1
        if run.has_loss:
            if run.logged:
                self._logged.add_logged(run)
            if run.pred is None and self._batches == 1 and run.dls.valid is not None and not run.trial:
                self._scores.check_prediction(run)
            group, first = run.hypers or run.opt.param_groups[-1], (run.yb or run.xb)[0]
            self.lrs.append(rate if type(rate := group.get("lr")) is float else rate_of(group))
            self.moms.append(group["betas"][0] if "betas" in group else group.get("momentum", 0.0))
            self._rows.append(first.shape[0] if type(first) is Tensor and first.ndim else count_items(run.xb, run.yb))
            self._unread.append(run.loss.detach())
            if len(self._unread) == 64:
                self._pack()

    def score_epoch(self, run: Run) -> None:
        losses, rows = self.losses[len(self.losses) - len(self._rows) :], self._rows
        sums = run.world.gather((sum(loss * n for loss, n in zip(losses, rows, strict=True)), sum(rows)))
        total, n = map(sum, zip(*sums, strict=True))
        seconds = self._elapsed + time.perf_counter() - self._started
        values = {
            "epoch": run.epoch,
            **({} if run.n_steps is None else {"step": run.step}),
            "train_loss": total / n if n else math.nan,
            **self._logged.result(run),
            **self._scores.values,
        }
        # The logged names and the metrics with several columns are known only after an epoch.
        before = self._names[:-1] if self._has_scored else []
        names = [*dict.fromkeys([*before, *values, *(() if self._scores.values else self._names[:-1])]), "time"]
        run.names[:] = [*names, *(name for name in run.names if name not in (*names, *self._names))]
        self._names, self._logged, values["time"] = names, Means(), seconds
        self._has_scored |= bool(self._scores.values) or run.dls.valid is None
        run.record.update({name: values.get(name, math.nan) for name in self._names})
        self.history.append(run.record)
        self.epoch_ends.append(len(self._losses))
        self._rows, self._elapsed, self._started = [], 0.0, time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: vars(self)[name] for name in _STATE}
        state["_losses"], state["_logged"] = self.losses, self._logged.sums()
        state["_elapsed"] += time.perf_counter() - self._started
        return {name: value.copy() if isinstance(value, list) else value for name, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reset()
        vars(self).update({name: value.copy() if isinstance(value, list) else value for name, value in state.items()})
        self._logged = Means(state.get("_logged"))

    def plot_loss(self, skip_start: int = 0, with_valid: bool = True, log: bool = False) -> Figure:
        """The loss of each batch, its running mean, and the validation loss of each epoch."""
        scored = zip(self.epoch_ends, self.history, strict=True)
        valid = [(end, record["valid_loss"]) for end, record in scored if with_valid and "valid_loss" in record]
        return plots.loss_figure(self.losses, valid, skip_start, log)

    def plot_sched(self) -> Figure:
        """The last parameter group's learning rate, and its momentum if that changed."""
        momentum = {"momentum": self.moms} if len(set(self.moms)) > 1 else {}
        return plots.schedule_figure({"learning rate": self.lrs, **momentum})

    def plot_loss_scale(self) -> Figure:
        """The loss scale of each batch, with the skipped ones marked."""
        return plots.loss_scale_figure(self.loss_scales, self.skipped)
