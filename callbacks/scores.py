"""The loss and the metrics of one pass without training."""

import math
from typing import Any

import torch
from torch import Tensor

from learnkit.data.losses import loss_family
from learnkit.events import Callback, Run
from learnkit.losses import counted_targets
from learnkit.metrics import Scorer


class Scores(Callback):
    """After the pass, `values` holds `valid_loss` and each metric, exact however the items were batched."""

    def __init__(self, metrics: Any) -> None:
        self.metrics = metrics
        self.values: dict[str, float] = {}

    def before_validate(self, run: Run) -> None:
        family = loss_family(run.loss_func)
        axis = getattr(run.loss_func, "axis", 1) if family in ("softmax", "exp") else None
        sigmoid = family == "sigmoid" if family in ("sigmoid", "probability") else None
        self._scorer = Scorer(self.metrics, run.ignore_index, axis=axis, sigmoid=sigmoid)
        self._losses: list[Tensor] = []
        self._counts: list[Tensor | int] = []

    def after_batch(self, run: Run) -> None:
        if run.has_loss and not run.training:
            self._losses.append(run.loss.detach())
            self._counts.append(counted_targets(run.loss_func, run.xb, run.yb))
            self._scorer.update(run.pred, run.yb[0] if len(run.yb) == 1 else run.yb)

    def after_validate(self, run: Run) -> None:
        counts = [torch.as_tensor(n, dtype=torch.float32, device=run.device) for n in self._counts]
        read = torch.stack([*self._losses, *counts]).tolist() if counts else []
        # A batch with no counted target has a NaN loss, and no say in the mean.
        own = [(loss, n) for loss, n in zip(read[: len(counts)], read[len(counts) :], strict=True) if n]
        batches = [batch for rank in run.world.gather(own) for batch in rank]
        loss = sum(loss * n for loss, n in batches) / sum(n for _, n in batches) if batches else math.nan
        self.values = {"valid_loss": loss, **self._scorer.result(run.world.gather)}
