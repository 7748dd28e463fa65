"""The policy of fp16 and bf16: when a batch is audited, whether it counts, and what follows if not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from learnkit._utils.cancel import RetryBatchException, SkipBatchException
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import backward_compiled_without_autocast, own_buffers
from learnkit._utils.tree import HALVES
from learnkit.precision.audit import inference, input_range
from learnkit.precision.audit.auditor import Auditor, Gather, can_be_rescued, input_limits, is_due
from learnkit.precision.audit.search import Depth, Findings, announce, audit, merged
from learnkit.precision.audit.together import all_ranks_failed
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.pins import pins_of, set_pins, subtree
from learnkit.precision.record import DTYPES, INPUT, WeightMode, begin_training, checked_owners, record
from learnkit.precision.scaling.gradients import (
    Marks,
    ScaledBackward,
    any_not_finite,
    changed_gradients,
    gradient_marks,
)
from learnkit.precision.scaling.scaler import START, NonFiniteError
from learnkit.precision.scaling.skipped_batches import SkippedBatches
from learnkit.precision.switch import precision_of, set_precision, weight_mode
from learnkit.precision.training.bypass import Bypass
from learnkit.precision.training.forward_state import ForwardState
from learnkit.precision.training.policy import Jobs, Passes, Policy
from learnkit.precision.training.readings import Readings
from learnkit.precision.training.settings import HalfSettings
from learnkit.state.modules import device_of, is_stock
from learnkit.state.snapshot import Snapshot


@dataclass
class _Attempt:
    """One try at a training batch."""

    jobs: Jobs
    batch: Batch
    before: Snapshot
    marks: Marks
    committed: bool = False
    recover: Callable[[], NoReturn] | None = None  # What is to follow, if a backward pass did not count.


class HalfPolicy(Policy):
    """Masters in the modules, autocast, a scaled and checked backward pass, and the audit."""

    def __init__(
        self,
        settings: HalfSettings,
        model: nn.Module,
        modules: list[nn.Module],
        gather: Gather | None,
        predictable: bool,
    ) -> None:
        """modules: all that a pass may change, so the loss's too.

        predictable: neither the step nor a callback will bring a leaf of its own into a batch's graph.
        """
        self.predictable, self._searches = predictable, True
        self.settings, self.model, self.modules, self.device = settings, model, modules, device_of(model)
        self.auditor = Auditor(model, gather)
        self.backward_pass = ScaledBackward((), self.device)
        self._state, self._bypass = ForwardState([]), Bypass(model, modules)
        self._frozen_half: list[Tensor] = []
        self._audited_at = -1  # The training batch that last had a routine audit.
        self._check_prediction: Callable[[Any], None] | None = None
        self._attempt: _Attempt | None = None

    def scale(self, optimizer: str) -> float:
        return self.settings.scaler_of(optimizer).scale

    @contextmanager
    def running(self, opts: list[Optimizer], custom_step: bool) -> Iterator[None]:
        model, settings, fitting = self.model, self.settings, bool(opts)
        self._custom_step = custom_step
        with ExitStack() as stack:
            if (before := precision_of(model)) != settings.precision:
                stack.enter_context(record(model).lock.writing())
                stack.callback(set_precision, model, before)
                settings.switch(model)
            stack.enter_context(
                half_scope(model, self.device.type, DTYPES[settings.precision], backward=fitting or custom_step)
            )
            if fitting:
                stack.enter_context(self._fitting(opts))
                stack.enter_context(backward_compiled_without_autocast(self.device.type))
            elif custom_step:  # It may compute with the weights outside any `forward`, as it does in a fit.
                stack.enter_context(weight_mode(model, WeightMode.MASTER))
            # Outside training, torch's own layers change no buffer.
            self._state = ForwardState([m for m in self.modules if not is_stock(m) or (fitting and own_buffers(m))])
            if fitting and settings.audit:
                self._state.excuse(self._state.not_finite())
                self._state.note_flags()  # Before a checkpoint or a callback sets any.
            yield

    @contextmanager
    def _fitting(self, opts: list[Optimizer]) -> Iterator[None]:
        model, settings, root, pins = self.model, self.settings, record(self.model), pins_of(self.model)
        settings.skipped, settings.covered = SkippedBatches(), []
        for scaler in settings.scalers.values():
            scaler.lowered, scaler.correction = False, 1.0
        self.backward_pass = ScaledBackward(chain(model.parameters(), *map(params_of, opts)), self.device)
        if settings.audit and any(isinstance(opt, LBFGS) for opt in opts):
            reason = f"LBFGS compares losses and gradients more finely than {settings.precision} can"
            set_pins(model, dict.fromkeys([*subtree(model, ""), INPUT], reason) | pins)
            announce(model, {name: reason for name in pins_of(model) if name not in pins and name != INPUT})
        channels_last = settings.channels_last
        if channels_last is None:  # Only the audit can undo it for a model that it breaks.
            channels_last = settings.audit and self.device.type == "cuda"
        with weight_mode(model, WeightMode.MASTER):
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

    def infer(self, passes: Passes, jobs: Jobs, batch: Batch) -> None:
        job = next(jobs(routine=True))
        watch = inference.watched(job, batch, self._state.modules) if self.settings.audit else nullcontext(None)
        try:
            with watch as self._check_prediction:
                if (losses := passes()) and self._check_prediction is not None:
                    self._check_prediction(losses)
        finally:
            self._check_prediction = None

    def train(self, passes: Passes, jobs: Jobs, batch: Batch, seen: int) -> None:
        self._before_training(jobs, batch, seen)
        attempt = self._attempt = _Attempt(jobs, batch, self._state.note(), gradient_marks(self.backward_pass.params))
        try:
            self._rescuing(passes, attempt)
            if attempt.recover is not None:
                self._roll_back(attempt)
                attempt.recover()
            self.settings.skipped.bad_in_a_row = 0
        except RetryBatchException:  # Another rank may have asked for it.
            self._roll_back(attempt)
            if not attempt.committed:
                raise
            self.settings.skipped.overflows += 1
            raise SkipBatchException(overflowed=True) from None
        finally:
            self._attempt = attempt.recover = None
            self.backward_pass.drop()

    def _roll_back(self, attempt: _Attempt) -> None:
        """A callback's own backward passes are undone too, as they will run again or belong to a bad batch."""
        self.backward_pass.drop()
        attempt.before.restore()
        for p in () if attempt.committed else changed_gradients(self.backward_pass.params, attempt.marks):
            p.grad = None

    def forward(self, forward: Callable[[Any], Any], xb: Any) -> Any:
        half = partial(half_forward, self.model, self.device.type, forward, xb)
        pred = half() if self._attempt is None else self._bypass(half)
        if self._check_prediction is not None:
            self._check_prediction(pred)
        return pred

    def backward(self, loss: Tensor, optimizer: str, inputs: list[Tensor] | None, retain_graph: bool) -> None:
        scaler = self.settings.scaler_of(optimizer)
        if optimizer and not scaler.calibrated and self.settings.audit:  # The audited batches did not update it.
            scaler.calibrate(START)
        self.backward_pass.run(loss, scaler.scale, retain_graph, inputs, self._searches)
        self._searches = not self.predictable

    def step_ahead(self, loss: Tensor, launch: Callable[[Tensor], None]) -> bool:
        settings, attempt = self.settings, self._attempt
        if attempt is None or settings.scaler.on_trial is not None or not self.backward_pass.is_final:
            return False
        if self._state.has_new_flag:
            return False
        readings = self._readings(loss, attempt)
        alarm = readings.alarm(self._input_limits(readings.n_inputs))
        launch(alarm)
        if alarm.item():
            return False
        settings.accept(self.model)
        self.backward_pass.keep()
        return True

    def check(self, loss: Tensor, optimizer: str, explicit: bool) -> bool:
        attempt = self._attempt
        if attempt is None:  # A callback's pass, outside the step function.
            counts = not self.auditor.any_rank(bool(self.backward_pass.found_inf()))[0]
            if not counts and self.auditor.any_rank(bool(loss.isfinite()))[0]:
                self.settings.scaler_of(optimizer).back_off()
        else:
            recover = self._fault(loss, optimizer, attempt)
            counts, attempt.recover = recover is None, attempt.recover or recover
        if counts:
            self.backward_pass.keep()
        elif explicit:
            self.backward_pass.keep_finite()
        else:
            self.backward_pass.drop()
        return counts

    def commit(self) -> None:
        if self._attempt is not None:
            self._attempt.committed = True

    def before_step(self, optimizer: str) -> None:
        self.settings.scaler_of(optimizer).accept()

    def after_phase(self, training: bool, batches: int) -> None:
        self._searches = True
        if not training:
            self.auditor.agree(Findings())  # Each rank has audited its own batches.
        elif self.settings.skipped.bad_in_a_row >= max(batches, 2):
            self.settings.skipped.give_up()

    def _before_training(self, jobs: Jobs, batch: Batch, seen: int) -> None:
        scalers = self.settings.scalers.values()
        if any(p.requires_grad for p in self._frozen_half):
            begin_training(record(self.model).owner)
            self._frozen_half = [p for p in self._frozen_half if p.dtype in HALVES]
        is_retry = any(scaler.lowered for scaler in scalers) or self._audited_at == seen
        lacks_scale = any(scaler.doubted for scaler in scalers) or not any(scaler.calibrated for scaler in scalers)
        if self.settings.audit and not is_retry and (is_due(seen) or lacks_scale):
            found, self._audited_at = self.auditor.agree(_audit_each(jobs(routine=True), batch, "glance")), seen
            self._cover(input_range.read(batch[0], self.device), found)
            for optimizer, scale in found.scales.items() if self.settings.finds_scale else ():
                self.settings.scaler_of(optimizer).calibrate(scale)

    def _cover(self, ranges: input_range.Ranges, found: Findings) -> None:
        if not found.broken:
            self.settings.covered = input_range.extended(self.settings.covered, ranges, found.near_overflow)

    def _rescuing(self, passes: Passes, attempt: _Attempt) -> None:
        """Retry a batch that raises, if pins mend that."""
        try:
            passes()
        except Exception as error:
            if self.settings.audit and can_be_rescued(error) and not attempt.committed and all_ranks_failed(self.model):
                self._roll_back(attempt)
                if _audit_each(attempt.jobs(routine=False), attempt.batch, "whole").pinned:
                    raise RetryBatchException from None
            raise

    def _input_limits(self, count: int) -> input_range.Ranges:
        return input_limits(self.model, self._custom_step, self.settings.covered, count)

    def _readings(self, loss: Tensor, attempt: _Attempt) -> Readings:
        state, inputs = (self._state.tensors(), attempt.batch[0]) if self.settings.audit else ([], ())
        return Readings(self.backward_pass.found_inf(), loss, state, inputs)

    def _fault(self, loss: Tensor, optimizer: str, attempt: _Attempt) -> Callable[[], NoReturn] | None:
        """One read from the device tells whether the backward pass counts. If not, this gives what is to follow."""
        auditor, read, scaler = self.auditor, self._readings(loss, attempt).read(), self.settings.scaler_of(optimizer)
        is_new = not input_range.lies_within(read.input_ranges, self._input_limits(len(read.input_ranges)))
        is_new |= self.settings.audit and self._state.has_new_flag
        overflow, bad_loss, doubtful = auditor.any_rank(read.overflow, read.bad_loss, is_new or read.bad_state)
        if overflow or bad_loss:
            looks = self.settings.audit and (bad_loss or doubtful or not scaler.probing)
            depth: Depth = "whole" if bad_loss or read.bad_state else "halves"
            return partial(self._recover, attempt, optimizer, bad_loss, depth if looks else None)
        if doubtful and not self._confirmed(attempt, read.input_ranges, read.bad_state):
            return _retry
        if scaler.on_trial is not None and scaler.end_trial(auditor.largest(self.backward_pass.peak())):
            return _retry
        self.settings.accept(self.model, optimizer)
        return None

    def _recover(self, attempt: _Attempt, optimizer: str, bad_loss: bool, depth: Depth | None) -> NoReturn:
        for p in self.backward_pass.params:  # A callback's pass before this batch may be what overflowed.
            if p.grad is not None and any_not_finite([p.grad], self.device):
                p.grad = None
        found = Findings() if depth is None else _audit_each(attempt.jobs(routine=False), attempt.batch, depth)
        self.settings.recover(bad_loss, self.auditor.agree(found), optimizer)

    def _confirmed(self, attempt: _Attempt, ranges: input_range.Ranges, bad_state: bool) -> bool:
        """Audit the forward pass of a batch with new sizes of input or a new flag, or that left a buffer not finite."""
        not_finite = self._state.not_finite() if bad_state else set()
        jobs = (job if job.by_hand else replace(job, backward=False) for job in attempt.jobs(routine=not bad_state))
        with Snapshot().add_forward_state(self._state.modules):
            attempt.before.restore()
            found = self.auditor.agree(_audit_each(jobs, attempt.batch, "whole" if bad_state else "glance"))
        if not found.pinned:
            self._state.excuse(not_finite)
            self._cover(ranges, found)
        return not found.pinned


def _audit_each(jobs: Iterator[Job], batch: Batch, depth: Depth) -> Findings:
    return merged([audit(job, batch, depth) for job in jobs])


def _retry() -> NoReturn:
    raise RetryBatchException
