"""End a fit at the first batch that is not finite."""

import math

import torch

from learnkit._utils.notices import say
from learnkit.callbacks.gradient_clip import gradient_norm
from learnkit.engine.events import Callback, CancelFitException, Run
from learnkit.state.snapshot import Snapshot


class TerminateOnNaNCallback(Callback):
    """Stop at the first training batch whose loss or gradient is NaN or infinite, with the model as it was before it.

    An overflow that a lower loss scale or a pin mends is no reason to stop.
    """

    def before_train(self, run: Run) -> None:
        self._snapshot = Snapshot(run.model.modules())

    def before_batch(self, run: Run) -> None:
        if run.training:
            self._snapshot.take()

    def after_backward(self, run: Run) -> None:
        finite = run.loss.detach().isfinite() & gradient_norm(run.params, math.inf).isfinite()
        if run.world.largest((~finite).to(run.device, torch.float32).reshape(1)):
            self._snapshot.restore()
            self._stop(run)

    def after_batch(self, run: Run) -> None:
        if run.training and run.skipped and not run.has_loss:
            self._stop(run)

    def _stop(self, run: Run) -> None:
        say(f"Stopped at batch {run.iter} of epoch {run.epoch}: its loss or gradient is not finite.")
        raise CancelFitException
