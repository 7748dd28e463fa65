"""Master weights and loss scaling for a hand-written loop."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.params import params_of
from learnkit._utils.torch_private import all_modules
from learnkit.precision import by_hand
from learnkit.precision.audit.search import Findings, audit
from learnkit.precision.audit.trace import Job
from learnkit.precision.pins import Selector
from learnkit.precision.record import Precision, WeightMode, begin_training, checked_owners, record
from learnkit.precision.scaling.gradients import ScaledBackward
from learnkit.precision.scaling.scaler import LossScaler, new_scaler
from learnkit.precision.switch import weight_mode
from learnkit.precision.training.checks import StepChecks
from learnkit.precision.training.settings import HalfSettings, Outcome
from learnkit.state.modules import device_of
from learnkit.state.snapshot import Snapshot


class MixedTraining:
    """Has `model` compute in half precision, while `opt` trains its fp32 masters.

    half = MixedTraining(model, opt)
    for x, y in loader:
        half.backward(loss_func(model(x), y))    # in place of loss.backward()
        opt.step()
        opt.zero_grad()
    """

    def __init__(
        self,
        model: nn.Module,
        opt: Optimizer,
        precision: Precision = "fp16",
        *,
        loss_scale: float | None = None,
        dynamic: bool = True,
        growth_interval: int = 500,
        keep_fp32: Selector | Iterable[Selector] | None = None,
    ) -> None:
        self.model = model
        self._settings = HalfSettings(precision, new_scaler(precision, loss_scale, dynamic, growth_interval), keep_fp32)
        self._settings.switch(model)
        begin_training(record(model).owner)
        by_hand.prepare(opt)
        self._pass = ScaledBackward([*model.parameters(), *params_of(opt)], device_of(model))
        self._last_good = Snapshot().add_forward_state(all_modules(model))

    @property
    def scaler(self) -> LossScaler:
        return self._settings.scaler

    @property
    def skipped(self) -> int:
        return self._settings.skipped.total

    def audit(self, x: Any, y: Any = None, loss_func: Callable[..., Tensor] | None = None) -> dict[str, str]:
        """Compare half with fp32 on a batch, pin what needs it, and return the new pins. `x` may be a tuple."""
        loss = None if loss_func is None else lambda pred, yb: loss_func(pred, *yb)
        job = Job(self.model, lambda xb, yb: self.model(*xb), loss, backward=loss is not None)
        with weight_mode(self.model, WeightMode.MASTER):
            return audit(job, (x if isinstance(x, tuple) else (x,), () if y is None else (y,))).pinned

    def backward(self, loss: Tensor, retain_graph: bool = False) -> bool:
        """Add the loss's true fp32 gradients to the parameters'.

        If they are not finite, return False and leave the gradients and the model's buffers as they were.
        """
        while (outcome := self._attempt(loss, retain_graph)) is Outcome.RETRY:
            pass
        if outcome is Outcome.DONE:
            self._last_good = Snapshot().add_forward_state(all_modules(self.model))
        else:
            self._last_good.restore()
        return outcome is Outcome.DONE

    def _attempt(self, loss: Tensor, retain_graph: bool) -> Outcome:
        try:
            # The forward pass is the user's, so the search for the first scale repeats only the backward pass.
            self._pass.run(loss, self.scaler.scale, retain_graph or not self.scaler.calibrated)
            read = StepChecks(self._pass.found_inf(), loss.reshape(()), [], [], []).read()
            if read.overflow or read.bad_loss:
                return self._settings.recover(read.bad_loss, Findings())
            self._pass.keep()
        finally:
            self._pass.drop()
        checked_owners.add(record(self.model).owner)
        self._settings.skipped.bad_in_a_row = 0
        self.scaler.accept()
        return Outcome.DONE
