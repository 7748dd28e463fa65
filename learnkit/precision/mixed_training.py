"""Master weights and loss scaling for a hand-written loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit.precision.audit.search import audit
from learnkit.precision.audit.trace import Job
from learnkit.precision.convert import Precision, device_of, set_precision
from learnkit.precision.edits import Edits
from learnkit.precision.gradients import Gradients
from learnkit.precision.link import link
from learnkit.precision.pins import Selector, keep_in_fp32
from learnkit.precision.scaler import new_scaler
from learnkit.precision.skipped_batches import LostBatches
from learnkit.state.snapshot import Snapshot


class MixedTraining:
    """Switches `model` to half precision, and has `opt` train its fp32 masters.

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
        self.model, self.skipped = model, 0
        self.scaler = new_scaler(precision, loss_scale, dynamic, growth_interval)
        keep_in_fp32(model, keep_fp32)
        set_precision(model, precision)
        tied = link(opt, model)
        self._gradients = tied.managed = Gradients(model, opt, Edits(always=True, late=True))
        self._gradients.begin()
        self._lost, self._snapshot = LostBatches(), Snapshot(model.modules())
        self._snapshot.take()

    def audit(self, x: Any, y: Any = None, loss_func: Callable[..., Tensor] | None = None) -> dict[str, str]:
        """Compare half with fp32 on a batch, pin what needs it, and return the new pins. `x` may be a tuple."""
        loss = None if loss_func is None else lambda pred, yb: loss_func(pred, *yb)
        job = Job(self.model, lambda xb, yb: self.model(*xb), loss, backward=loss is not None)
        return audit(job, (x if isinstance(x, tuple) else (x,), () if y is None else (y,))).pinned

    def backward(self, loss: Tensor) -> bool:
        """Add the loss's true fp32 gradients to the parameters'.

        If they are not finite, return False and leave the gradients and the model's buffers as they were.
        """
        scaler = self.scaler
        while not self._try(loss, again=not scaler.calibrated):
            finite = bool(loss.isfinite())
            if finite and scaler.dynamic:
                scaler.back_off()
                if not scaler.calibrated:
                    continue
            self._snapshot.restore()
            self.skipped += 1
            if not (finite and scaler.dynamic):
                self._lost.add("scale" if finite and scaler.scale > 1 else "unknown")
            return False
        scaler.accept()
        self._lost.in_a_row = 0
        self._snapshot.take()
        return True

    def _try(self, loss: Tensor, again: bool) -> bool:
        gradients, alarm = self._gradients, (~loss.detach().isfinite()).to(device_of(self.model), torch.float32)
        gradients.set_aside()
        finite = False
        try:
            (loss * self.scaler.scale).backward(retain_graph=again)  # type: ignore[no-untyped-call]
            gradients.collect(self.scaler.scale, alarm)
            finite = not alarm.item()
        finally:
            gradients.keep() if finite else gradients.drop()
        return finite
