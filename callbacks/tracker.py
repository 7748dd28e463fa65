"""Watch one score from epoch to epoch."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from learnkit._utils.notices import say
from learnkit.data.targets.losses import loss_family
from learnkit.engine.events import Callback, Run

_LOWER = re.compile(r"loss|error|perplexity|distance|(?<![a-z])(err|r?ms[pl]?e|s?map?e|[wc]er|ppl|nll)(?![a-z])")
_HIGHER = re.compile(r"acc|dice|iou|jaccard|precision|recall|score|auc|auroc|psnr|ssim|corr|kappa|f1|r2")


class TrackerCallback(Callback):
    """Subclasses define `judge(run, improved)`, which is called after each epoch.

    monitor: a column of the table of epochs.
    comp: `comp(new, best)` is true if `new` is better. None means lower for losses and errors, otherwise higher.
    min_delta: an improvement must be larger than this.
    reset_on_fit: False makes a later fit beat the best of the earlier ones.
    """

    in_run_signature = True

    def __init__(
        self,
        monitor: str = "valid_loss",
        comp: Callable[[float, float], Any] | None = None,
        min_delta: float = 0.0,
        reset_on_fit: bool = True,
    ) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor is the name of a score, such as 'valid_loss' or 'accuracy', not {monitor!r}.")
        if not min_delta >= 0:
            raise ValueError(f"min_delta cannot be negative, but is {min_delta}.")
        lower = _LOWER.search(monitor.lower())
        self._guessed = comp is None and not lower and not _HIGHER.search(monitor.lower())
        self.comp = comp or (operator.lt if lower else operator.gt)
        self.monitor, self.min_delta, self.reset_on_fit = monitor, min_delta, reset_on_fit
        self.best: float | None = None
        self.wait = 0  # Epochs since the last improvement.
        self._watching = False  # A subclass that needs no score does not call `before_train`.

    def judge(self, run: Run, improved: bool) -> None: ...

    def remembers(self, run: Run) -> bool:
        """Whether this fit must beat the best of the one before."""
        return not self.reset_on_fit

    def before_fit(self, run: Run) -> None:
        if not run.trial:
            self.best, self.wait = self.best if self.remembers(run) else None, 0

    def before_train(self, run: Run) -> None:
        if run.trial:
            return
        name, self._watching = type(self).__name__, True
        # Columns that a custom step or loss logs, and those of a metric with several, appear only after an epoch.
        known = any(self.monitor == score or self.monitor.startswith(f"{score}_") for score in run.names)
        if not known and run.custom_step is None and loss_family(run.loss_func) is not None:
            self._refuse(run)
        if self._guessed:
            self._guessed = False
            say(f"{name}: taking a higher {self.monitor} as better. If lower is, pass comp=operator.lt.")

    def after_epoch(self, run: Run) -> None:
        if run.trial:
            return
        if self._watching and self.monitor not in (*run.names, *run.record):
            self._refuse(run)
        value = float(run.record.get(self.monitor, math.nan))
        margin = self.min_delta if self.comp(0.0, 1.0) else -self.min_delta
        improved = not math.isnan(value) and (self.best is None or bool(self.comp(value + margin, self.best)))
        self.best, self.wait = (value, 0) if improved else (self.best, self.wait + 1)
        self.judge(run, improved)

    def _refuse(self, run: Run) -> NoReturn:
        hint = " There is no validation data." if run.dls.valid is None else ""
        scores = ", ".join(run.names)
        raise ValueError(f"{type(self).__name__} monitors {self.monitor!r}, but the scores are {scores}.{hint}")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best_of": self.monitor, "best": self.best, "wait": self.wait}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_own(state):
            self.best, self.wait = state["best"], state["wait"]

    def is_own(self, state: Mapping[str, Any]) -> bool:
        """Whether the state is about this score. A resume replaces "monitor", like any setting that was edited."""
        return bool(state.get("best_of", state["monitor"]) == self.monitor)


def checked_patience(patience: int) -> int:
    if not patience >= 0:
        raise ValueError(f"patience is a number of epochs, and cannot be {patience}.")
    return max(patience, 1)
