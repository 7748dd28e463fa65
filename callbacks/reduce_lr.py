"""Lower the learning rate when a score stops improving."""

from collections.abc import Callable, Mapping
from typing import Any

from learnkit._utils.notices import say
from learnkit.callbacks.tracker import TrackerCallback, checked_patience
from learnkit.engine.events import Run
from learnkit.engine.optim.groups import rate_of, set_rate


class ReduceLROnPlateau(TrackerCallback):
    """Divide each group's rate by `factor`, down to `min_lr`, when `monitor` has not improved for `patience` epochs.

    The reduction lasts for the rest of the fit, on top of any schedule. See `TrackerCallback` for the other options.
    """

    def __init__(
        self,
        monitor: str = "valid_loss",
        comp: Callable[[float, float], Any] | None = None,
        min_delta: float = 0.0,
        patience: int = 1,
        factor: float = 10.0,
        min_lr: float = 0.0,
        reset_on_fit: bool = True,
    ) -> None:
        super().__init__(monitor, comp, min_delta, reset_on_fit)
        if not factor > 1:
            raise ValueError(f"The rate is divided by factor, which must be above 1, not {factor}. 10 leaves a tenth.")
        self.patience, self.factor, self.min_lr = checked_patience(patience), factor, min_lr
        self.divisor = 1.0

    def before_fit(self, run: Run) -> None:
        super().before_fit(run)
        self.divisor = 1.0
        if any(group.get("lr") is None for group in run.opt.param_groups):
            raise ValueError("The optimizer sets its own rate, so ReduceLROnPlateau has none to lower.")

    def filter_scheduled_lr(self, lr: float) -> float:
        return self._reduced(lr, self.divisor)

    def judge(self, run: Run, improved: bool) -> None:
        if self.wait < self.patience:
            return
        self.wait, self.divisor = 0, self.divisor * self.factor
        groups = run.opt.param_groups
        before = list(map(rate_of, groups))
        for group in groups:
            set_rate(group, self._reduced(rate_of(group), self.factor))
        if before != (now := list(map(rate_of, groups))) and run.epoch + 1 < run.n_epochs:
            say(f"Epoch {run.epoch}: {self.monitor} has not improved; the learning rate is now {now[-1]:.3g}.")

    def _reduced(self, lr: float, divisor: float) -> float:
        return max(lr / divisor, min(lr, self.min_lr))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"divisor": self.divisor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.divisor = state["divisor"]
