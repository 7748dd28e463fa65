"""What is done with one batch. `Step.train` is the training step, and the rest of the class is its parts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from learnkit._utils.cancel import CancelBackwardException, CancelStepException, RetryBatchException, Signal
from learnkit._utils.torch_private import add_each
from learnkit.engine.calls.loss_call import loss_and_parts
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.events import Run, hook_table
from learnkit.engine.optim.closures import step_optimizer
from learnkit.engine.optim.fused_adam import can_skip_on_device, launch_unless
from learnkit.engine.optim.optimizers import named_parts, parts_of
from learnkit.engine.step import mistakes
from learnkit.engine.step.dry_run import audit_jobs
from learnkit.engine.step.guard import StepGuard
from learnkit.engine.step.micro_batches import MicroBatches
from learnkit.engine.step.out_of_memory import Recovery
from learnkit.engine.strategy import Strategy
from learnkit.precision.audit.trace import Job
from learnkit.precision.training.policy import Policy
from learnkit.precision.training.settings import Outcome

_NEED_CHECKED_GRADIENTS = ("around_batch", "after_backward", "prepare_grads", "before_step")
_NO_SCOPE = nullcontext()


class Step:
    """Runs a batch with its events, in any precision and on any rank. An optimizer's name is "" for all as one."""

    def __init__(
        self,
        run: Run,
        call: ModelCall,
        net: Callable[..., Any],
        guard: StepGuard,
        policy: Policy,
        strategy: Strategy,
        graphs: AbstractContextManager[Any],
    ) -> None:
        self.run, self.call, self.net = run, call, net
        self.guard, self.policy, self.strategy = guard, policy, strategy
        self.micro_batches = MicroBatches(run)
        self.recovery = Recovery(run, net, self.micro_batches)
        self.events, self.fire = strategy.events, strategy.events.fire
        self.optimizers: dict[str, Optimizer] = {"": run.opt, **named_parts(run.opt)} if run.fitting else {}
        self.parts = {name: parts_of(opt) for name, opt in self.optimizers.items()}
        self.graphs = graphs  # Inside, calls of the model's modules may be replayed.
        self.pending: dict[str, None] = {}  # The optimizers with gradients that no step has used.
        self.failed = False  # A backward pass of this batch was not finite, so no further step is taken.
        self.step_counted = False  # This batch has been counted in `run.step`.
        self._batch_scope = ExitStack()  # The callbacks' `around_batch`, which covers the passes but no optimizer step.
        self._has_batch_scope = self.events.has_scopes("around_batch")
        self._steps_before_read = run.fitting and _can_step_before_read(run, self.parts[""])

    def train(self) -> Outcome:
        """The training step."""
        for _ in self.micro_batches:  # Just one, unless the whole batch has run out of memory.
            pred = self.forward()
            self.set_loss(self.compute_loss(pred))
            self.backward_batch()  # At the loss scale.
        if (skip_step := self._check_on_device()) is not None:
            self.apply_gradients(skip_step)  # A fused optimizer is launched before the host waits for the check.
        elif self.check():
            self.apply_gradients()
        return self.policy.outcome()

    def optimizer_step(self, skip_step: Tensor | None = None) -> bool:
        """Step `run.opt` and clear its gradients. Returns whether the step was taken.

        skip_step: the check as a flag on the device, where 1 makes a fused optimizer skip its step.
        """
        run, fire, stepped = self.run, self.fire, False
        self.strategy.average_gradients()
        if not run.step:
            self.recovery.before_first_step()
        try:
            fire("prepare_grads")
            fire("before_step")
            if not self.failed:
                counts: list[Tensor] = []
                for opt in self.parts[run.opt_name]:
                    run.hypers = opt.param_groups[-1].copy()
                    if skip_step is None:
                        step_optimizer(opt, run, self._recompute)
                    else:
                        counts += launch_unless(opt, skip_step)
                if skip_step is not None and not self.policy.confirm_step(skip_step):
                    add_each(counts, -1)
                    # Inputs outside the audited range set the flag too. If the full check passes, step without it.
                    run.hypers = None
                    stepped = self.check() and self.optimizer_step()
                else:
                    self.policy.after_step(run.opt_name)
                    run.step += not self.step_counted
                    self.step_counted = stepped = True
                    fire("after_step")
        except CancelStepException:
            pass
        except Signal:  # The other cancels keep the gradients for a later step, unless this one has used them.
            if stepped:
                self.clear_gradients(run.opt_name)
            raise
        self.clear_gradients(run.opt_name)
        return stepped

    def validate(self) -> Outcome:
        """A batch that does not train."""
        for _ in self.micro_batches:
            pred = self.forward()
            if self.run.loss_func is not None:
                self.set_loss(self.compute_loss(pred))
        return Outcome.DONE

    def run_batch(self) -> None:
        """Train or validate, again for as long as the precision policy or a lack of memory asks for a retry."""
        run, logged = self.run, len(self.run.logged)
        while (outcome := self._attempt()) is Outcome.RETRY:
            run.has_loss, run.pred = False, None
            del run.logged[logged:]
            self.guard.forget_batch()
        if self.guard.asserts is not None:
            self.guard.after_batch()
        if outcome is not Outcome.DONE:
            self._skip(outcome)
        elif run.pending and run.will_step:  # Some optimizer has gradients from earlier batches only.
            self._step_pending()

    def _attempt(self) -> Outcome:
        run, policy = self.run, self.policy
        self.failed = self.step_counted = False
        if run.training:
            attempt = policy.training(self._audit_jobs, (run.xb, run.yb), run.seen, run.is_quiet)
        else:
            attempt = policy.inferring(self._audit_jobs, (run.xb, run.yb))
        try:
            with self.enter_batch_scope(), self.recovery, attempt:
                run.loss_scale = policy.scale("")
                self.strategy.before_passes()
                return self.train() if run.training else self.validate()
        except RetryBatchException:  # New pins or freed memory prevent a pass's error, on this rank or on another.
            return Outcome.RETRY
        return Outcome.DONE  # A callback's `around_batch` has caught an error.

    def _skip(self, outcome: Outcome) -> None:
        run = self.run
        run.skipped, run.has_loss = True, outcome is Outcome.SKIP_OVERFLOW
        if not run.pending:  # A callback may have made a backward pass in `before_batch`.
            self.clear_gradients()

    def finish_epoch(self) -> None:
        """Step on the gradients that the epoch's last batches have left."""
        self.failed = self.step_counted = False
        self._step_pending()

    def after_phase(self, batches: int) -> None:
        self.guard.raise_if_tripped()
        self.policy.after_phase(self.run.training, batches)

    # The parts of a step.

    def forward(self) -> Any:
        run = self.run
        with self.events.scopes("around_forward"):
            try:
                run.pred = self._call_model()
            except Exception as error:
                mistakes.explain_forward_error(error, run)
                raise
        self.fire("after_pred")
        return run.pred

    def _call_model(self) -> Any:
        with self.guard.forward(), self.graphs:
            pred = self.policy.forward(self.call, self.net, self.run.xb, self.run.yb)
        self.policy.check_output(pred)
        return pred

    def compute_loss(self, pred: Any) -> Tensor:
        run = self.run
        if run.loss_func is None:
            raise ValueError("run.compute_loss needs a loss function. Pass loss_func= to the Learner.")
        try:
            with self.guard.loss:
                loss, parts = loss_and_parts(self.micro_batches.loss_func or run.loss_func, pred, run.yb)
        except (IndexError, RuntimeError):
            mistakes.name_bad_label(pred, run)
            raise
        if self.guard.reads_first_loss:
            self.guard.raise_if_tripped()
        if parts:
            run.log(**parts)
        return loss

    def set_loss(self, loss: Tensor) -> None:
        self.run.loss, self.run.has_loss = loss, True
        self.fire("after_loss")

    def backward_batch(self, retain_graph: bool = False) -> None:
        """The scaled backward pass of `run.loss`, unless a callback cancels it."""
        run, wanted, weight = self.run, True, self.run.loss_weight
        try:
            try:
                self.fire("before_backward")
            except CancelBackwardException:
                wanted = False
            self.strategy.backward(self._weighted_backward, wanted, retain_graph)
        finally:
            run.loss_weight = weight  # Callbacks multiply it, and will again in a retry.

    def _weighted_backward(self, retain_graph: bool) -> None:
        loss, weight = self.run.loss, self.run.loss_weight
        self._scaled_backward(loss if type(weight) is float and weight == 1 else loss * weight, retain_graph)

    def _scaled_backward(self, loss: Tensor, retain_graph: bool) -> None:
        run, inputs = self.run, None
        if name := run.opt_name:
            run.loss_scale, inputs = self.policy.scale(name), run.params
            if not inputs:  # All that this optimizer holds is frozen.
                return
        self.policy.backward(loss, name, inputs, retain_graph)

    def check(self, loss: Tensor | None = None, needs_gradients: bool = False) -> bool:
        """Whether the latest backward pass is accepted, and all earlier ones of this batch were.

        needs_gradients: the user's code goes on to read the gradients, so it gets finite ones in either case.
        """
        run = self.run
        self.failed |= not self.policy.check(run.loss if loss is None else loss, run.opt_name, needs_gradients)
        return not self.failed

    def apply_gradients(self, skip_step: Tensor | None = None) -> bool:
        """Step on the batch's gradients, unless they are being accumulated. Returns whether there was a step."""
        run = self.run
        if self.recovery.can_undo:
            self.recovery.commit()
        if skip_step is None:
            self.policy.commit()
        if self._has_batch_scope:
            self._batch_scope.close()
        self.pending[run.opt_name], run.pending = None, True
        self.fire("after_backward")
        return run.will_step and self.optimizer_step(skip_step)

    def enter_batch_scope(self) -> AbstractContextManager[Any]:
        """It lasts until the gradients are applied, or to the end of a `with` block on the result."""
        if not self._has_batch_scope:
            return _NO_SCOPE
        self._batch_scope.enter_context(self.events.scopes("around_batch"))
        return self._batch_scope

    def _check_on_device(self) -> Tensor | None:
        """The check as a flag that has not been read. None if something needs the checked gradients before the step."""
        run = self.run
        if self._steps_before_read and run.will_step and not run.pending:
            return self.policy.skip_step_flag(run.loss)
        return None

    def _recompute(self) -> None:
        """For an optimizer's closure: make `run.loss` and the gradients anew, from the weights as they are now."""
        run, logged = self.run, len(self.run.logged)
        self.clear_gradients(run.opt_name)
        with torch.enable_grad(), self.events.scopes("around_batch"):
            self._repeat_passes()
        del run.logged[logged:]
        self.strategy.average_gradients()

    def _repeat_passes(self) -> None:
        for _ in self.micro_batches:
            self.set_loss(self.compute_loss(self.forward()))
            self.backward_batch()
        self.check(needs_gradients=True)

    def _audit_jobs(self, routine: bool) -> Iterator[Job]:
        return audit_jobs(self.run, self.call, routine)

    # Several optimizers.

    @contextmanager
    def using_optimizer(self, name: str) -> Iterator[None]:
        """Callbacks see the optimizer that is being updated as `run.opt`."""
        if self.optimizers and name not in self.optimizers:
            raise mistakes.unknown_optimizer(name, self.optimizers)
        run, outer = self.run, (self.run.opt_name, self.run.optimizer)
        try:
            run.opt_name, run.optimizer = name, self.optimizers.get(name)
            yield
        finally:
            run.opt_name, run.optimizer = outer

    def _step_pending(self) -> None:
        for name in list(self.pending):
            with self.using_optimizer(name):
                self.optimizer_step()

    def clear_gradients(self, name: str = "") -> None:
        """As `zero_grad`, whose profiler label alone would be a tenth of a small model's step."""
        for group in self.optimizers[name].param_groups:
            for p in group["params"]:
                p.grad = None
        if name:
            self.pending.pop(name, None)
        else:
            self.pending.clear()
        self.run.pending = bool(self.pending)

    # What callbacks can call through the run, beside `forward` and `compute_loss`.

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool:
        raise RuntimeError("run.update is for the step function. In a callback, use run.backward(loss).")

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool:
        run = self.run
        with self.using_optimizer(run.opt_name if name is None else name):
            if run.training:
                self._scaled_backward(loss, retain_graph)
                self.check(loss, needs_gradients=True)
                self.strategy.average_gradients(anew=True)
            return run.training

    def raise_if_out_of_range(self) -> None:
        """Read the guard now: before weights are saved, or where the host waits for the device anyway."""
        self.guard.raise_if_tripped()


def _can_step_before_read(run: Run, optimizers: list[Optimizer]) -> bool:
    """Nothing may need the gradients between the backward pass and the step: no callback and no other rank."""
    table = hook_table(run.cbs)
    if run.world.size > 1 or any(table[event] for event in _NEED_CHECKED_GRADIENTS):
        return False
    return run.device.type in ("cpu", "cuda") and all(map(can_skip_on_device, optimizers))
