"""What the loop does about precision. In fp32 that is nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import RetryBatchException, Signal
from learnkit._utils.collectives import ProcessError
from learnkit._utils.torch_private import backward, own_buffers
from learnkit._utils.tree import HALVES
from learnkit.precision.audit.auditor import Auditor, Gather, is_due
from learnkit.precision.audit.search import Findings, audit
from learnkit.precision.audit.trace import Batch, Job, is_out_of_memory
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.gradients import ScaledBackward, changed_gradients, gradient_marks, unscale
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.record import DTYPES, Form, begin_training, checked_owners, record
from learnkit.precision.scaler import NonFiniteError
from learnkit.precision.settings import HalfSettings
from learnkit.precision.skipped_batches import SkippedBatches
from learnkit.precision.switch import in_form, precision_of, set_precision
from learnkit.state.modules import device_of, is_stock
from learnkit.state.snapshot import Snapshot


class Policy:
    """One for each call of the Learner. This is fp32's."""

    scale = 1.0

    @contextmanager
    def running(self, trained: list[Tensor] | None) -> Iterator[None]:
        """Around the whole call. A fit gives the optimizer's parameters."""
        yield

    def attempt(
        self, passes: Callable[[], Tensor | None], make_job: Callable[[], Job], batch: Batch, seen: int
    ) -> None:
        """Run one batch's `passes`, which return its loss. May raise to have the batch retried or skipped."""
        passes()

    def forward(self, forward: Callable[[Any], Any], xb: Any) -> Any:
        return forward(xb)

    def backward(self, loss: Tensor) -> None:
        backward(loss)

    def before_step(self) -> None: ...

    def after_phase(self, training: bool, batches: int) -> None: ...


class HalfPolicy(Policy):
    """Masters in the modules, autocast, a scaled and checked backward pass, and the audit."""

    def __init__(
        self, settings: HalfSettings, model: nn.Module, modules: list[nn.Module], gather: Gather | None
    ) -> None:
        """modules: all that a pass may change, so the loss's too."""
        self.settings, self.model, self.modules, self.device = settings, model, modules, device_of(model)
        self.auditor = Auditor(model, DTYPES[settings.precision], settings.audit, gather)
        self.backward_pass = ScaledBackward((), self.device)
        self._stateful: list[nn.Module] = []
        self._frozen_half: list[Tensor] = []
        self._input_range: list[Tensor] = []
        self._check_prediction: Callable[[Any], None] | None = None

    @property
    def scale(self) -> float:  # type: ignore[override]
        return self.settings.scaler.scale

    @contextmanager
    def running(self, trained: list[Tensor] | None) -> Iterator[None]:
        model, settings, fitting = self.model, self.settings, trained is not None
        with ExitStack() as stack:
            if (before := precision_of(model)) != settings.precision:
                stack.callback(set_precision, model, before)
                settings.switch(model)
            stack.enter_context(half_scope(self.device.type, DTYPES[settings.precision], backward=fitting))
            if trained is not None:
                stack.enter_context(self._fitting(trained))
            # Outside training, torch's own layers change no buffer.
            self._stateful = [m for m in self.modules if not is_stock(m) or (fitting and own_buffers(m))]
            yield

    @contextmanager
    def _fitting(self, trained: list[Tensor]) -> Iterator[None]:
        model, settings, root, pins = self.model, self.settings, record(self.model), pins_of(self.model)
        settings.skipped, settings.scaler.lowered = SkippedBatches(), False
        self.backward_pass = ScaledBackward([*model.parameters(), *trained], self.device)
        channels_last = settings.channels_last
        if channels_last is None:  # Only the audit can undo it for a model that it breaks.
            channels_last = settings.audit and self.device.type == "cuda"
        with in_form(model, Form.TRAINING):
            try:
                root.channels_last = channels_last and any(isinstance(m, nn.Conv2d) for m in self.modules)
                begin_training(root.owner)
                self._frozen_half = [p for p in model.parameters() if p.dtype in HALVES]
                yield
            except NonFiniteError:
                set_pins(model, pins)  # A model that diverges overflows everywhere, which says nothing of a sound one.
                raise
            finally:
                root.channels_last, root.inferred = False, 0
                checked_owners.discard(root.owner)

    def attempt(
        self, passes: Callable[[], Tensor | None], make_job: Callable[[], Job], batch: Batch, seen: int
    ) -> None:
        job = make_job()
        if job.backward:
            self._before_training(job, batch, seen)
        else:
            self.auditor.before_inference(job, batch)
        params = self.backward_pass.params
        before, marks = Snapshot().add_forward_state(self._stateful), gradient_marks(params)

        def roll_back() -> None:
            """A callback's own backward passes are undone too, as they will run again or belong to a bad batch."""
            self.backward_pass.drop()
            before.restore()
            for p in changed_gradients(params, marks):
                p.grad = None

        try:
            if not job.backward:
                self._check_prediction = lambda pred: self._check_inference(pred, job, batch, before)
            loss = self._rescuing(passes, job, batch, roll_back)
            if job.backward and loss is not None:
                self._check_training(loss, job, batch, roll_back)
        except RetryBatchException:  # Another rank may have asked for it.
            roll_back()
            raise
        finally:
            self._check_prediction = None
            self.backward_pass.drop()

    def forward(self, forward: Callable[[Any], Any], xb: Any) -> Any:
        self._input_range = self.auditor.input_range(xb, self.device)
        pred = half_forward(self.model, self.device.type, forward, xb)
        if self._check_prediction is not None:
            self._check_prediction(pred)
        return pred

    def backward(self, loss: Tensor) -> None:
        self.backward_pass.run(loss, self.scale)

    def before_step(self) -> None:
        self.settings.scaler.accept()

    def after_phase(self, training: bool, batches: int) -> None:
        if not training:
            self.auditor.agree(Findings())  # Each rank has audited its own batches.
        elif self.settings.skipped.bad_in_a_row >= max(batches, 2):
            self.settings.skipped.give_up()

    def _before_training(self, job: Job, batch: Batch, seen: int) -> None:
        scaler = self.settings.scaler
        if any(p.requires_grad for p in self._frozen_half):
            begin_training(record(self.model).owner)
            self._frozen_half = [p for p in self._frozen_half if p.dtype in HALVES]
        if self.settings.audit and not scaler.lowered and (is_due(seen) or scaler.doubted or not scaler.calibrated):
            scale = self.auditor.before_training(job, batch).scale
            if scale is not None and self.settings.finds_scale:
                scaler.calibrate(scale)

    def _rescuing(self, passes: Callable[[], Any], job: Job, batch: Batch, roll_back: Callable[[], None]) -> Any:
        """Retry a batch that raises, if pins mend that."""
        try:
            return passes()
        except Exception as error:
            if self.settings.audit and not isinstance(error, (Signal, ProcessError)) and not is_out_of_memory(error):
                roll_back()
                if audit(job, batch, "whole").pinned:
                    raise RetryBatchException from None
            raise

    def _check_inference(self, pred: Any, job: Job, batch: Batch, before: Snapshot) -> None:
        if not self.settings.audit:
            return
        ends = self.auditor.value_range(pred, self.device)
        values = torch.stack([*ends, *self._input_range]).tolist() if ends or self._input_range else []
        odd = [v for v in values[: len(ends)] if not math.isfinite(v) and not (v < 0 and self.settings.masks)]
        if odd or self.auditor.skips_whole_numbers(values[len(ends) :]):
            with Snapshot().add_forward_state(self._stateful):
                before.restore()
                if audit(job, batch, "whole").pinned:
                    raise RetryBatchException
            self.settings.masks |= bool(odd) and all(v < 0 for v in odd)

    def _check_training(self, loss: Tensor, job: Job, batch: Batch, roll_back: Callable[[], None]) -> None:
        """One read from the device tells whether the batch counts."""
        auditor, found_inf = self.auditor, self.backward_pass.found_inf()
        overflow, value, *inputs = torch.stack([found_inf, loss.detach().to(self.device), *self._input_range]).tolist()
        large_input = all(map(math.isfinite, inputs)) and auditor.skips_whole_numbers(inputs)
        overflow, bad_loss, large_input = auditor.any_rank(overflow, not math.isfinite(value), large_input)
        if not (overflow or bad_loss or large_input):
            self.settings.accept(self.model)
            return self.backward_pass.keep()
        roll_back()
        for p in self.backward_pass.params:  # A callback's pass before this batch may be what overflowed.
            if p.grad is not None and unscale([p.grad], 1.0, torch.zeros_like(found_inf)):
                p.grad = None
        looks = self.settings.audit and (bad_loss or large_input or not self.settings.scaler.probing)
        found = audit(job, batch, "whole" if bad_loss else "halves") if looks else Findings()
        self.settings.recover(bad_loss, auditor.agree(found))
