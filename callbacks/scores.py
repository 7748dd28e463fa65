"""The loss and the metrics of one pass without training."""

import math
from typing import Any

from learnkit.callbacks.scalars import Means
from learnkit.engine.calls.loss_call import counted_targets
from learnkit.engine.events import Callback, Run
from learnkit.engine.scoring import scorer_for
from learnkit.metrics import Scorer


class Scores(Callback):
    """After the pass, `values` holds `valid_loss` and each metric. They do not depend on the batch size."""

    training_only = True

    def __init__(self, metrics: Any) -> None:
        self.metrics = metrics
        self.values: dict[str, float] = {}

    def before_validate(self, run: Run) -> None:
        self._scorer, self._means = scorer_for(self.metrics, run), Means()

    def after_batch(self, run: Run) -> None:
        if run.training:
            return
        self._means.add_logged(run, "valid_")
        if run.has_loss:
            self.check_prediction(run)
            self._means.add("valid_loss", run.loss.detach(), counted_targets(run.loss_func, run.xb, run.yb))
        if run.has_loss or (run.custom_step and run.pred is not None):
            self._scorer.update(run.pred, run.yb[0] if len(run.yb) == 1 else run.yb)

    def after_validate(self, run: Run) -> None:
        means = self._means.result(run)
        metrics = self._scorer.result(run.world.gather, run.dls.vocab or ())
        self.values = {"valid_loss": math.nan, **metrics, **means}

    def check_prediction(self, run: Run) -> None:
        if run.pred is None and Scorer(self.metrics).names:
            raise ValueError("Metrics need predictions. Have the step call run.forward(), or set run.pred.")
