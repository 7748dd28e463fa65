"""The loss and the metrics of one pass without training."""

import math
from typing import Any

import torch
from torch import Tensor

from learnkit.callbacks.means import Means
from learnkit.engine.calls.loss_call import counted_targets
from learnkit.engine.events import Callback, Run
from learnkit.engine.scoring import scorer_for
from learnkit.metrics import Scorer


class Scores(Callback):
    """After the pass, `values` holds `valid_loss` and each metric, exact however the items were batched."""

    training_only = True

    def __init__(self, metrics: Any) -> None:
        self.metrics = metrics
        self.values: dict[str, float] = {}

    def before_validate(self, run: Run) -> None:
        self._scorer = scorer_for(self.metrics, run)
        self._total = self._count = 0.0
        self._losses: list[Tensor] = []
        self._counts: list[Tensor | int] = []
        self._logged = Means()

    def after_batch(self, run: Run) -> None:
        if run.training:
            return
        if run.logged:
            self._logged.add(run)
        if run.has_loss:
            self.check_prediction(run)
            self._losses.append(run.loss.detach().to(run.device))
            self._counts.append(counted_targets(run.loss_func, run.xb, run.yb))
            if len(self._losses) == 64:
                self._read(run)
        if run.has_loss or (run.custom_step and run.pred is not None):
            self._scorer.update(run.pred, run.yb[0] if len(run.yb) == 1 else run.yb)

    def after_validate(self, run: Run) -> None:
        self._read(run)
        total, count = map(sum, zip(*run.world.gather((self._total, self._count)), strict=True))
        metrics = self._scorer.result(run.world.gather, run.dls.vocab or ())
        self.values = {"valid_loss": total / count if count else math.nan, **metrics}
        self.values |= self._logged.result(run, "valid_")

    def check_prediction(self, run: Run) -> None:
        if run.pred is None and Scorer(self.metrics).names:
            raise ValueError("Metrics need predictions. Have the step call run.forward(), or set run.pred.")

    def _read(self, run: Run) -> None:
        """Many batches at a time, since a read makes the host wait for the device."""
        counts = [n if isinstance(n, Tensor) else torch.full((), n, device=run.device) for n in self._counts]
        read = torch.stack([*self._losses, *counts]).tolist() if counts else []
        for loss, n in zip(read[: len(counts)], read[len(counts) :], strict=True):
            if n:  # A batch with no counted target has a NaN loss, and no say in the mean.
                self._total, self._count = self._total + loss * n, self._count + n
        self._losses, self._counts = [], []
