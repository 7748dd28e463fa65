"""Show a bar and the table of epochs: live in notebooks and terminals, and as plain lines in logs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from learnkit._utils.notices import say
from learnkit.display.screens import Log, Silence, new_screen
from learnkit.engine.events import Callback, Run
from learnkit.precision import precision_of
from learnkit.precision.hardware import plan

REDRAW = 0.2  # Seconds.


@dataclass
class _Display:
    screen: Log
    due: float = 0.0
    started: float = 0.0


class ProgressCallback(Callback):
    """A pass that ends before the first redraw shows no bar."""

    predictable = training_only = True

    def __init__(self, losses: Callable[[], list[float]]) -> None:
        self._losses, self._plan = losses, ""
        self._displays: dict[Run, _Display] = {}  # Calls overlap: in threads, or when a callback predicts in mid-fit.

    def before_fit(self, run: Run) -> None:
        line = plan(run.device, precision_of(run.model), run.world.size)
        if line != self._plan and not run.trial:
            self._plan = line
            say(line)

    def around_run(self, run: Run) -> Iterator[None]:
        display = _Display(Silence() if run.world.rank else new_screen())
        try:
            self._displays[run] = display
            yield
        finally:
            self._displays.pop(run, None)
            display.screen.hide_bar()

    def around_phase(self, run: Run) -> Iterator[None]:
        display = self._displays[run]
        display.started = time.time()
        display.due = display.started + REDRAW if display.screen.has_bars else float("inf")
        try:
            yield
        finally:
            display.screen.hide_bar()

    def batch_done(self, run: Run) -> None:
        display = self._displays[run]
        if time.time() < display.due:
            return
        label = f"Epoch {run.epoch + 1}/{run.n_epochs}" if run.fitting and not run.trial else ""
        done, total = run.iter + 1, run.n_iter
        if run.n_steps is not None:
            label = f"Step {run.step}/{run.n_steps}"
            done, total = (max(run.step, 1), run.n_steps) if run.training else (done, total)
        if done != total:
            recent = self._losses()[-20:] if run.training and not run.trial else []
            comment = f"loss {sum(recent) / len(recent):.4g}" if recent else ""
            display.screen.bar(label, done, total, comment, display.started)
            display.due = time.time() + REDRAW

    def epoch_done(self, run: Run) -> None:
        if not run.trial:
            texts = [_text(name, value) for name, value in run.record.items()]
            self._displays[run].screen.row(list(run.record), texts)


def _text(name: str, value: Any) -> str:
    if name == "time":
        minutes, seconds = divmod(round(value), 60)
        return f"{minutes:02}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.6f}" if 1e-3 <= abs(value) < 1e3 or value == 0 else f"{value:.6g}"
