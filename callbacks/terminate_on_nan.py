"""End a fit at the first batch that is not finite."""

import math

import torch

from learnkit._utils.cancel import CancelFitException
from learnkit._utils.notices import say
from learnkit._utils.torch_private import all_modules
from learnkit.callbacks.gradient_clip import gradient_norm
from learnkit.engine.events import Callback, Run
from learnkit.state.snapshot import Snapshot


class TerminateOnNaNCallback(Callback):
    """Stop at the first training batch whose loss or gradient is NaN or infinite, with the model as it was before it.

    An fp16 overflow does not stop the fit if a lower loss scale or an fp32 pin fixes it.
    """

    predictable = training_only = in_run_signature = True

    def before_train(self, run: Run) -> None:
        self._modules = all_modules(run.model)

    def before_batch(self, run: Run) -> None:
        if run.training:
            self._snapshot = Snapshot().add_forward_state(self._modules)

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
