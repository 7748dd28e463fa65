"""The policy of a fit in fp16 or bf16: when a training batch is audited, and whether it is accepted."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from learnkit._utils.asserts import NonFiniteProbabilityError
from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.errors import NeedsEagerError, NonFiniteError, is_out_of_memory
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import backward_compiled_without_autocast, own_buffers
from learnkit._utils.tree import HALVES
from learnkit.precision.audit import input_range
from learnkit.precision.audit.search import Depth, Findings, announce, audit, merged
from learnkit.precision.audit.together import all_ranks_failed
from learnkit.precision.audit.trace import Batch, Job, can_be_rescued
from learnkit.precision.autocast import half_forward
from learnkit.precision.by_hand import has_step_hooks
from learnkit.precision.bypass import Bypass
from learnkit.precision.pins import pins_of, set_pins, subtree
from learnkit.precision.record import INPUT, WeightMode, begin_training, checked_owners
from learnkit.precision.scaling.gradients import ScaledBackward, any_not_finite
from learnkit.precision.scaling.scaler import START
from learnkit.precision.scaling.skipped_batches import SkippedBatches
from learnkit.precision.switch import weight_mode
from learnkit.precision.training.checks import ForwardState, StepChecks
from learnkit.precision.training.half_policy import HalfPolicy
from learnkit.precision.training.policy import CallModel, Jobs
from learnkit.precision.training.settings import Outcome
from learnkit.state.gradients import Marks, changed_gradients, gradient_marks
from learnkit.state.modules import is_stock
from learnkit.state.snapshot import Snapshot


@dataclass
class _Failure:
    """Why a backward pass was not accepted."""

    optimizer: str
    not_finite: bool  # Otherwise there are new pins or a new loss scale, with which it must run again.
    bad_loss: bool = False
    audit: Depth | None = None


@dataclass
class _Attempt:
    """One try at a training batch."""

    jobs: Jobs
    batch: Batch
    marks: Marks  # Of the gradients that were there before it.
    committed: bool = False
    flagged: bool = False  # The device has skipped its step.
    failure: _Failure | None = None  # The first.


@dataclass(eq=False)
class HalfFitPolicy(HalfPolicy):
    """Masters in the modules, a scaled and checked backward pass, and the audit of training batches."""

    opts: list[Optimizer]
    predictable: bool  # Neither the step nor a callback will bring a leaf of its own into a batch's graph.
    replayed: Collection[nn.Module]  # A live set of the modules that CUDA graphs have taken over.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.backward_pass = ScaledBackward(chain(self.model.parameters(), *map(params_of, self.opts)), self.device)
        self._state = ForwardState([m for m in self.modules if not is_stock(m) or own_buffers(m)])
        self._bypass, self._searches_graph = Bypass(self.model, self.modules, self.replayed), True
        self._frozen_half: list[Tensor] = []
        self._has_odd_rows = False  # Inputs have held rows of zeros or NaN, which the quick measure trips over.
        self._pin_changes = -1  # At the last training batch.
        self._audited_at = -1  # The training batch that last had a routine audit.
        self._attempt: _Attempt | None = None

    # The whole fit.

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._switched(has_backward=True), self._fitting(), backward_compiled_without_autocast(self.device.type):
            if self.settings.audit:
                self._state.ignore(self._state.not_finite())
                self._state.note_bools()  # Before a checkpoint or a callback sets any.
            yield

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        model, settings, root, pins = self.model, self.settings, self.root, pins_of(self.model)
        settings.skipped, settings.audited_ranges = SkippedBatches(), []
        for scaler in settings.scalers.values():
            scaler.lowered, scaler.correction = False, 1.0
        if settings.audit and any(isinstance(opt, LBFGS) for opt in self.opts):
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
                root.channels_last, root.inference_batches = False, 0
                checked_owners.discard(root.owner)

    def after_phase(self, training: bool, batches: int) -> None:
        super().after_phase(training, batches)
        self._searches_graph = True
        if training and self.settings.skipped.bad_in_a_row >= max(batches, 2):
            self.settings.skipped.give_up()

    # One try at a batch.

    @contextmanager
    def training(self, jobs: Jobs, batch: Batch, seen: int, is_quiet: bool) -> Iterator[None]:
        if any(p.requires_grad for p in self._frozen_half):  # A callback has unfrozen them.
            begin_training(self.root.owner)
            self._frozen_half = [p for p in self._frozen_half if p.dtype in HALVES]
        if self.settings.audit:
            self._audit_if_due(jobs, batch, seen)
        self._state.save(is_quiet and self._pin_changes == self.root.pin_changes)
        self._pin_changes = self.root.pin_changes
        attempt = self._attempt = _Attempt(jobs, batch, gradient_marks(self.backward_pass.params))
        try:
            yield
        except RetryBatchException:  # From another rank.
            self._roll_back(attempt)
            raise
        except Exception as error:
            if attempt.committed:
                raise
            if is_out_of_memory(error) or isinstance(error, NeedsEagerError):  # The step may try the batch again.
                self._roll_back(attempt)
            elif self.settings.audit and can_be_rescued(error) and all_ranks_failed(self.model):
                self._roll_back(attempt)
                if _audit_each(jobs(routine=False), batch, "after_failure").pinned:
                    raise RetryBatchException from None
            raise
        finally:
            self._attempt = None
            self.backward_pass.drop()

    def _audit_if_due(self, jobs: Jobs, batch: Batch, seen: int) -> None:
        scalers = self.settings.scalers.values()
        is_retry = any(scaler.lowered for scaler in scalers) or self._audited_at == seen
        lacks_scale = any(s.lowered_last_batch for s in scalers) or not any(s.calibrated for s in scalers)
        if not is_retry and (input_range.is_due(seen) or lacks_scale):
            found, self._audited_at = self.ranks.agree(_audit_each(jobs(routine=True), batch, "routine")), seen
            self._cover(input_range.read(batch[0]), found)
            for optimizer, scale in found.scales.items() if self.settings.finds_scale else ():
                self.settings.scalers[optimizer].calibrate(scale)

    def _cover(self, ranges: input_range.Ranges, found: Findings) -> None:
        if not found.broken:
            settings = self.settings
            settings.audited_ranges = input_range.extended(settings.audited_ranges, ranges, found.near_overflow)

    # The passes.

    def forward(self, call: CallModel, net: Any, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        forward = partial(half_forward, self.model, self.device.type, partial(call, net, yb=yb), xb)
        return forward() if self._attempt is None else self._bypass(forward)

    def backward(self, loss: Tensor, optimizer: str, inputs: list[Tensor] | None, retain_graph: bool) -> None:
        scaler = self.settings.scalers[optimizer]
        if optimizer and not scaler.calibrated and self.settings.audit:  # The audited batches did not update it.
            scaler.calibrate(START)
        self.backward_pass.run(loss, scaler.scale, retain_graph, inputs, self._searches_graph)
        self._searches_graph = not self.predictable

    # The check.

    def skip_step_flag(self, loss: Tensor) -> Tensor | None:
        needs_host = self.settings.scaler.candidate_scale is not None or self._state.has_new_bool
        if needs_host or not self.backward_pass.is_final or any(map(has_step_hooks, self.opts)):
            return None
        checks = self._checks(loss, quick=not self._has_odd_rows)
        return checks.skip_step_flag(self._input_limits(checks.n_inputs))

    def confirm_step(self, skip_step: Tensor) -> bool:
        if skip_step.item():
            assert self._attempt is not None
            self._attempt.flagged = True
            return False
        self.backward_pass.found_none()
        self._accept("")
        self.commit()
        return True

    def check(self, loss: Tensor, optimizer: str, needs_gradients: bool) -> bool:
        if (attempt := self._attempt) is not None:
            failure = self._failure(loss, optimizer, attempt)
            accepted, attempt.failure = failure is None, attempt.failure or failure
        else:  # A callback's pass, before or after the step.
            accepted = not self.ranks.any(bool(self.backward_pass.found_inf()))[0]
            if accepted:
                self.backward_pass.keep()
            elif self.ranks.any(bool(loss.isfinite()))[0]:
                self.settings.scalers[optimizer].back_off()
        if not accepted and needs_gradients:
            self.backward_pass.keep_finite()
        self.backward_pass.drop()
        return accepted

    def _failure(self, loss: Tensor, optimizer: str, attempt: _Attempt) -> _Failure | None:
        """One read from the device tells whether the backward pass is accepted."""
        read, scaler = self._checks(loss).read(), self.settings.scalers[optimizer]
        is_new = not input_range.lies_within(read.input_ranges, self._input_limits(len(read.input_ranges)))
        is_new |= self.settings.audit and self._state.has_new_bool
        overflow, bad_loss, unusual = self.ranks.any(read.overflow, read.bad_loss, is_new or read.bad_state)
        if overflow or bad_loss:
            is_expected = scaler.probing and not (bad_loss or unusual)  # The scale has just been doubled.
            depth: Depth = "after_failure" if bad_loss or read.bad_state else "full"
            return _Failure(optimizer, True, bad_loss, depth if self.settings.audit and not is_expected else None)
        self._has_odd_rows |= attempt.flagged and not unusual
        if unusual and self._audit_forward(attempt, read.input_ranges, read.bad_state).pinned:
            return _Failure(optimizer, not_finite=False)
        if scaler.candidate_scale is not None:
            peak = max(self.world.gather(self.backward_pass.peak()))
            if scaler.settle_candidate(peak):
                return _Failure(optimizer, not_finite=False)
        self._accept(optimizer)
        return None

    def _checks(self, loss: Tensor, quick: bool = False) -> StepChecks:
        assert self._attempt is not None
        state, inputs = (self._state.tensors(), self._attempt.batch[0]) if self.settings.audit else ([], ())
        input_ends = input_range.measure(inputs, quick)
        excesses = [] if self.asserts is None else self.asserts.excesses()
        return StepChecks(self.backward_pass.found_inf(), loss, state, input_ends, excesses)

    def _input_limits(self, count: int) -> input_range.Ranges:
        return input_range.input_limits(self.root, self.direct_calls, self.settings.audited_ranges, count)

    def _audit_forward(self, attempt: _Attempt, ranges: input_range.Ranges, bad_state: bool) -> Findings:
        """For a batch with new input sizes or a newly set bool, or that left a buffer not finite."""
        not_finite = self._state.not_finite() if bad_state else set()
        jobs = (job if job.by_hand else replace(job, backward=False) for job in attempt.jobs(routine=not bad_state))
        with Snapshot().add_forward_state(self._state.modules):
            self._state.restore()
            found = self.ranks.agree(_audit_each(jobs, attempt.batch, "after_failure" if bad_state else "routine"))
        if not found.pinned:
            self._state.ignore(not_finite)
            self._cover(ranges, found)
        return found

    def _accept(self, optimizer: str) -> None:
        self.settings.scalers[optimizer].end_batch()
        self.backward_pass.keep()
        checked_owners.add(self.root.owner)
        if self.asserts is not None:
            self.asserts.take()  # Its flags have been read.

    # What follows.

    def commit(self) -> None:
        if self._attempt is not None:
            self._attempt.committed = True

    def after_step(self, optimizer: str) -> None:
        self.settings.scalers[optimizer].accept()

    def outcome(self) -> Outcome:
        attempt = self._attempt
        assert attempt is not None
        if attempt.failure is None:
            self.settings.skipped.bad_in_a_row = 0
            return Outcome.DONE
        self._roll_back(attempt)
        can_retry = not attempt.committed
        self.commit()  # An error from here on is the audit's verdict, and must not start another audit.
        outcome = self._recover(attempt, attempt.failure) if attempt.failure.not_finite else Outcome.RETRY
        if outcome is Outcome.RETRY and not can_retry:
            self.settings.skipped.overflows += 1
            return Outcome.SKIP_OVERFLOW
        return outcome

    def _roll_back(self, attempt: _Attempt) -> None:
        """A callback's own backward passes are undone too, as they will run again or belong to a bad batch."""
        self.backward_pass.drop()
        self._state.restore()
        for p in () if attempt.committed else changed_gradients(self.backward_pass.params, attempt.marks):
            p.grad = None

    def _recover(self, attempt: _Attempt, failure: _Failure) -> Outcome:
        for p in self.backward_pass.params:  # A callback's pass before this batch may be what overflowed.
            if p.grad is not None and any_not_finite([p.grad], self.device):
                p.grad = None
        checks = None if self.asserts is None else self.asserts.take()
        jobs, depth = attempt.jobs(routine=False), failure.audit
        found = self.ranks.agree(Findings() if depth is None else _audit_each(jobs, attempt.batch, depth))
        error = None if checks is None or found.pinned else checks.error()
        # A NaN is skipped, as anywhere else.
        if error is not None and not isinstance(error, NonFiniteProbabilityError):
            raise error
        return self.settings.recover(failure.bad_loss, found, failure.optimizer)


def _audit_each(jobs: Iterator[Job], batch: Batch, depth: Depth) -> Findings:
    return merged([audit(job, batch, depth) for job in jobs])
