"""What the loop does about precision. In fp32 that is nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim import LBFGS, Optimizer

from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.torch_private import backward, own_buffers
from learnkit._utils.tree import HALVES
from learnkit.precision.audit import inference, input_range
from learnkit.precision.audit.auditor import Auditor, Gather, can_be_rescued, is_due, needs_audit
from learnkit.precision.audit.search import Findings, announce, audit
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.by_hand import params_of
from learnkit.precision.gradients import ScaledBackward, changed_gradients, gradient_marks, unscale
from learnkit.precision.pins import pins_of, set_pins, subtree
from learnkit.precision.record import DTYPES, INPUT, Form, begin_training, checked_owners, record
from learnkit.precision.scaler import NonFiniteError
from learnkit.precision.settings import HalfSettings
from learnkit.precision.skipped_batches import SkippedBatches
from learnkit.precision.switch import in_form, precision_of, set_precision
from learnkit.state.modules import device_of, is_stock, state_tensors
from learnkit.state.snapshot import Snapshot


class Policy:
    """One for each call of the Learner. This is fp32's."""

    scale = 1.0

    @contextmanager
    def running(self, opt: Optimizer | None) -> Iterator[None]:
        """Around the whole call. A fit gives its optimizer."""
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
        self.auditor = Auditor(model, gather)
        self.backward_pass = ScaledBackward((), self.device)
        self._stateful: list[nn.Module] = []
        self._frozen_half: list[Tensor] = []
        self._audited_at = -1  # The training batch that last had a routine audit.
        self._input_range: list[Tensor] = []
        self._never_finite: set[tuple[nn.Module, str]] = set()  # Buffers and attributes such as masks.
        self._check_prediction: Callable[[Any], None] | None = None

    @property
    def scale(self) -> float:  # type: ignore[override]
        return self.settings.scaler.scale

    @contextmanager
    def running(self, opt: Optimizer | None) -> Iterator[None]:
        model, settings, fitting = self.model, self.settings, opt is not None
        with ExitStack() as stack:
            if (before := precision_of(model)) != settings.precision:
                stack.enter_context(record(model).lock.writing())
                stack.callback(set_precision, model, before)
                settings.switch(model)
            stack.enter_context(half_scope(model, self.device.type, DTYPES[settings.precision], backward=fitting))
            if opt is not None:
                stack.enter_context(self._fitting(opt))
            # Outside training, torch's own layers change no buffer.
            self._stateful = [m for m in self.modules if not is_stock(m) or (fitting and own_buffers(m))]
            yield

    @contextmanager
    def _fitting(self, opt: Optimizer) -> Iterator[None]:
        model, settings, root, pins = self.model, self.settings, record(self.model), pins_of(self.model)
        settings.skipped, settings.covered = SkippedBatches(), []
        settings.scaler.lowered, settings.scaler.correction = False, 1.0
        self.backward_pass = ScaledBackward([*model.parameters(), *params_of(opt)], self.device)
        self._never_finite = self._not_finite(self.modules)
        if settings.audit and isinstance(opt, LBFGS):
            reason = f"LBFGS compares losses and gradients more finely than {settings.precision} can"
            set_pins(model, dict.fromkeys([*subtree(model, ""), INPUT], reason) | pins)
            announce(model, {name: reason for name in pins_of(model) if name not in pins and name != INPUT})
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
        (self._train if job.backward else self._infer)(passes, job, batch, seen)

    def _infer(self, passes: Callable[[], Tensor | None], job: Job, batch: Batch, seen: int) -> None:
        watch = inference.watched(job, batch, self._stateful) if self.settings.audit else nullcontext(None)
        try:
            with watch as self._check_prediction:
                passes()
        finally:
            self._check_prediction = None

    def _train(self, passes: Callable[[], Tensor | None], job: Job, batch: Batch, seen: int) -> None:
        self._before_training(job, batch, seen)
        params = self.backward_pass.params
        before, marks = Snapshot().add_forward_state(self._stateful), gradient_marks(params)

        def roll_back() -> None:
            """A callback's own backward passes are undone too, as they will run again or belong to a bad batch."""
            self.backward_pass.drop()
            before.restore()
            for p in changed_gradients(params, marks):
                p.grad = None

        try:
            loss = self._rescuing(passes, job, batch, roll_back)
            if loss is not None:
                self._check_training(loss, job, batch, before, roll_back)
        except RetryBatchException:  # Another rank may have asked for it.
            roll_back()
            raise
        finally:
            self.backward_pass.drop()

    def forward(self, forward: Callable[[Any], Any], xb: Any) -> Any:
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
        self._input_range = input_range.measure(batch[0], self.device) if self.settings.audit else []
        is_retry = scaler.lowered or self._audited_at == seen
        if self.settings.audit and not is_retry and (is_due(seen) or scaler.doubted or not scaler.calibrated):
            found, self._audited_at = self.auditor.agree(audit(job, batch)), seen
            self._cover([float(end) for end in self._input_range], found)
            if found.scale is not None and self.settings.finds_scale:
                scaler.calibrate(found.scale)

    def _cover(self, ends: list[float], found: Findings) -> None:
        if not found.broken:
            ranges = input_range.as_ranges(ends)
            self.settings.covered = input_range.extended(self.settings.covered, ranges, found.near_overflow)

    def _rescuing(self, passes: Callable[[], Any], job: Job, batch: Batch, roll_back: Callable[[], None]) -> Any:
        """Retry a batch that raises, if pins mend that."""
        try:
            return passes()
        except Exception as error:
            if self.settings.audit and can_be_rescued(error):
                roll_back()
                if audit(job, batch, "whole").pinned:
                    raise RetryBatchException from None
            raise

    def _state(self, modules: list[nn.Module]) -> dict[tuple[nn.Module, str], Tensor]:
        found = {(m, key): t for m in modules if self.settings.audit for key, t in state_tensors(m).items()}
        return {place: t.detach() for place, t in found.items() if place not in self._never_finite}

    def _not_finite(self, modules: list[nn.Module]) -> set[tuple[nn.Module, str]]:
        return {place for place, t in self._state(modules).items() if not t.isfinite().all()}

    def _check_training(
        self, loss: Tensor, job: Job, batch: Batch, before: Snapshot, roll_back: Callable[[], None]
    ) -> None:
        """One read from the device tells whether the batch counts."""
        auditor, found_inf, scaler = self.auditor, self.backward_pass.found_inf(), self.settings.scaler
        state = list(self._state(self._stateful).values())
        largest_state = get_total_norm(state, math.inf).to(self.device) if state else found_inf
        read = torch.stack([found_inf, loss.detach().to(self.device), largest_state, *self._input_range]).tolist()
        ends, bad_state = read[3:], not math.isfinite(read[2])
        is_new = self.settings.audit and needs_audit(job, input_range.as_ranges(ends), self.settings.covered)
        overflow, bad_loss, doubtful = auditor.any_rank(read[0], not math.isfinite(read[1]), is_new or bad_state)
        if not (overflow or bad_loss):
            if doubtful:
                self._confirm(job, batch, before, ends, bad_state)
            if scaler.on_trial is not None and scaler.end_trial(auditor.largest(self.backward_pass.peak())):
                raise RetryBatchException
            self.settings.accept(self.model)
            return self.backward_pass.keep()
        roll_back()
        for p in self.backward_pass.params:  # A callback's pass before this batch may be what overflowed.
            if p.grad is not None and unscale([p.grad], 1.0, torch.zeros_like(found_inf)):
                p.grad = None
        looks = self.settings.audit and (bad_loss or doubtful or not scaler.probing)
        found = audit(job, batch, "whole" if bad_loss or bad_state else "halves") if looks else Findings()
        self.settings.recover(bad_loss, auditor.agree(found))

    def _confirm(self, job: Job, batch: Batch, before: Snapshot, ends: list[float], bad_state: bool) -> None:
        """Audit the forward pass of a batch with new sizes of input, or one that left a buffer infinite or NaN."""
        not_finite = self._not_finite(self._stateful) if bad_state else set()
        with Snapshot().add_forward_state(self._stateful):
            before.restore()
            found = self.auditor.agree(audit(replace(job, backward=False), batch, "whole" if bad_state else "glance"))
        if found.pinned:
            raise RetryBatchException
        self._never_finite |= not_finite
        self._cover(ends, found)
