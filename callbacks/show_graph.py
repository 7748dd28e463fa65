"""Plot the losses live in a notebook."""

import math
import time
from typing import Any

from learnkit.callbacks.scalars import Scalar, to_floats
from learnkit.display import plots
from learnkit.display.figures import finish, in_notebook, new_figure
from learnkit.engine.events import Callback, Run

REDRAW = 2.0  # Seconds between redraws, each of which takes about 0.1 s.


class ShowGraphCallback(Callback):
    """One plot of the training and validation losses, redrawn in place. Outside a notebook it does nothing."""

    predictable = True

    def __init__(self) -> None:
        self._losses: list[Scalar] = []
        self._valid: list[tuple[int, float]] = []

    def before_fit(self, run: Run) -> None:
        self._figure = new_figure(figsize=(6, 3.6)) if in_notebook() and not run.trial and not run.world.rank else None
        self._losses, self._valid, self._due = [], [], time.monotonic() + REDRAW

    def after_batch(self, run: Run) -> None:
        if run.training and run.has_loss and self._figure is not None:
            self._losses.append(run.loss.detach())
            self._draw(run)

    def epoch_done(self, run: Run) -> None:
        if self._figure is not None and math.isfinite(loss := run.record.get("valid_loss", math.nan)):
            self._valid.append((len(self._losses), loss))
            self._draw(run)

    def after_fit(self, run: Run) -> None:
        self._draw(run, last=True)
        self._figure = None

    def state_dict(self) -> dict[str, Any]:
        return {"_losses": to_floats(self._losses), "_valid": list(self._valid)}

    def _draw(self, run: Run, last: bool = False) -> None:
        if self._figure is None or not self._losses or (time.monotonic() < self._due and not last):
            return
        self._losses[:] = losses = to_floats(self._losses)
        self._figure.clear()
        ax = self._figure.subplots()
        plots.draw_losses(ax, losses, self._valid)
        ax.set(xlabel="batch", ylabel="loss")
        ax.spines[["top", "right"]].set_visible(False)
        if run.n_train and not last:
            ax.set_xlim(0, run.n_train * run.n_epochs)
        finish(self._figure)
        self._due = time.monotonic() + REDRAW
