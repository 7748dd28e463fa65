"""End a fit whose score has stopped improving."""

from collections.abc import Callable
from typing import Any

from learnkit._utils.cancel import CancelFitException
from learnkit._utils.notices import say
from learnkit.callbacks.tracker import TrackerCallback, checked_patience
from learnkit.engine.events import Run


class EarlyStoppingCallback(TrackerCallback):
    """Stop after `patience` epochs in a row in which `monitor` does not improve. See `TrackerCallback`."""

    def __init__(
        self,
        monitor: str = "valid_loss",
        comp: Callable[[float, float], Any] | None = None,
        min_delta: float = 0.0,
        patience: int = 1,
        reset_on_fit: bool = True,
    ) -> None:
        super().__init__(monitor, comp, min_delta, reset_on_fit)
        self.patience = checked_patience(patience)

    def before_epoch(self, run: Run) -> None:
        if self.wait >= self.patience and not run.trial:  # The fit was resumed, perhaps with a lower patience.
            raise CancelFitException

    def judge(self, run: Run, improved: bool) -> None:
        run.stop |= self.wait >= self.patience

    def after_fit(self, run: Run) -> None:
        if self.wait >= self.patience and run.epoch < run.n_epochs and not run.trial:
            epochs = "1 epoch" if self.wait == 1 else f"{self.wait} epochs"
            say(f"Stopped early: {self.monitor} has not improved for {epochs}.")
