"""A step function of the user's, which calls the parts of `Step` through `run.update` and `run.backward`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.cancel import Signal
from learnkit._utils.params import params_of
from learnkit.engine.calls.loss_call import one_number
from learnkit.engine.step.mistakes import Mistakes
from learnkit.engine.step.step import Step
from learnkit.precision.training.settings import Outcome
from learnkit.state import rng
from learnkit.state.gradients import GradientsAside


class _ClosureDone(Signal):
    """The step function has reached the update whose optimizer called the closure."""


class CustomStep(Step):
    """The function may make any number of updates, look at its gradients, and leave validation out.

    A pass that is not finite raises nothing into it, since it may have weights to put back. The batch's remaining
    updates do nothing instead, and the retry or the skip follows once the function has returned.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        assert self.run.custom_step is not None
        self.function, self.mistakes = self.run.custom_step, Mistakes(self.run)
        self.validates_with_grad = False
        self.in_function = False  # And not in a callback that one of its calls has fired.
        self.closure_skips: int | None = None  # Updates to pass over before the closure's own. None outside one.

        # Of the present batch:
        self.first_step = 0  # The function sees this `run.step` throughout, while callbacks see it move.
        self.updates = 0
        self.had_pending = False  # It began with gradients from earlier batches.
        self.losses: dict[str, list[Tensor]] = {}  # Of its updates, by optimizer.
        self.first_losses: dict[str, Tensor] = {}  # Of `backward` calls that no `update` has followed yet.
        self.computed_loss: Tensor | None = None  # In validation, the latest from `compute_loss`.
        self.accumulated = GradientsAside(())  # Of earlier batches. The function may read or zero only its own.

    def train(self) -> Outcome:
        run = self.run
        self._start_batch()
        earlier = [p for p in params_of(run.opt) if p.grad is not None] if run.pending else []
        self.accumulated, self.had_pending = GradientsAside(earlier, with_hooks=False), run.pending
        try:
            self._call_function()
            if not self.failed:
                self.accumulated.keep()
        finally:
            run.step = self.first_step + self.step_counted
            self.accumulated.drop()
        self.mistakes.check_batch()
        self._record_losses()
        return self.policy.outcome()

    def validate(self) -> Outcome:
        """Without gradients, unless the function turns out to call autograd, as a gradient penalty does."""
        run = self.run
        self._start_batch()
        rng_state = None if self.validates_with_grad or run.iter else rng.global_state(run.device)
        try:
            with torch.set_grad_enabled(self.validates_with_grad):
                self._call_function()
        except RuntimeError as error:
            if self.validates_with_grad or not _is_from_autograd(error):
                raise
            self.validates_with_grad = True
            if rng_state is not None:  # A resumed fit gets here in another epoch, and must draw the same numbers.
                rng.set_global_state(rng_state, run.device)
            return Outcome.RETRY
        if not self.losses:  # The update may stand behind `if run.training`.
            if (loss := next(iter(self.first_losses.values()), self.computed_loss)) is None:
                self.mistakes.no_validation_loss()
            else:
                self.losses[""] = [loss.detach()]
        self.policy.check_output(self._record_losses())
        return Outcome.DONE

    def _start_batch(self) -> None:
        self.first_step, self.updates, self.losses, self.first_losses = self.run.step, 0, {}, {}
        self.computed_loss = None

    def _call_function(self) -> None:
        with self._in_user_code(True), self.guard.custom_step(), self.graphs:
            self.function(self.run)

    @contextmanager
    def _in_user_code(self, in_function: bool) -> Iterator[None]:
        outer, self.in_function = self.in_function, in_function
        try:
            yield
        finally:
            self.in_function = outer

    def _record_losses(self) -> list[Tensor]:
        """The batch's loss is the sum of each optimizer's mean."""
        run, means = self.run, {name: torch.stack(losses).mean() for name, losses in self.losses.items()}
        if means:
            run.loss, run.has_loss = torch.stack(list(means.values())).sum(), True
            run.logged += [(f"{name}_loss", loss) for name, loss in means.items() if name]
        return list(means.values())

    def _skip(self, outcome: Outcome) -> None:
        super()._skip(outcome)
        for name in self.first_losses:
            self.clear_gradients(name)

    def finish_epoch(self) -> None:
        if self.run.epoch == 0:
            self.mistakes.check_first_epoch()
        super().finish_epoch()

    # The function's calls on the run.

    def forward(self) -> Any:
        with self._in_user_code(False):
            return super().forward()

    def _call_model(self) -> Any:
        """As `run.model(*run.xb)` would, so that the audit need not tell the two apart."""
        return self.call(self.net, self.run.xb, self.run.yb)

    def compute_loss(self, pred: Any) -> Tensor:
        loss = super().compute_loss(pred)
        self.computed_loss = None if self.run.training else loss
        return loss

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool:
        run = self.run
        if not self.in_function:
            return super().update(loss, name, retain_graph)
        with self.using_optimizer(name), self._in_user_code(False):
            if self.closure_skips is not None:
                return self._update_in_closure(loss, retain_graph)
            self.updates += 1
            self.mistakes.updated.add(name)
            try:
                run.step = self.first_step + self.step_counted
                stepped = self._update(loss, retain_graph)
            finally:
                run.step = self.first_step
        self.losses.setdefault(name, []).append(run.loss.detach())
        return stepped

    def _update(self, loss: Tensor | None, retain_graph: bool) -> bool:
        run = self.run
        if loss is not None:
            self.set_loss(loss)
            if run.training and not self.failed:
                self.backward_batch(retain_graph)
                self.check()
        elif run.opt_name in self.first_losses:
            run.loss = self.first_losses[run.opt_name]
        else:
            raise ValueError("run.update has no loss, and no run.backward for its optimizer came before it.")
        if self.failed or not run.training:
            return False
        if self.had_pending:
            self.accumulated.add_back(params_of(run.opt))
            if run.will_step:
                self.strategy.average_gradients(anew=True)
        stepped = self.apply_gradients()
        if not self.failed:
            self.first_losses.pop(run.opt_name, None)
        self.enter_batch_scope()  # More passes may follow.
        return stepped

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool:
        run, name = self.run, self.run.opt_name if name is None else name
        if self.closure_skips:
            return False
        if self.in_function:
            with self.using_optimizer(name), self._in_user_code(False):
                self.set_loss(loss)
                if run.training:
                    self.backward_batch(retain_graph)
                    self.check(needs_gradients=True)
                    self.strategy.average_gradients(anew=True)
            loss = run.loss
        else:
            super().backward(loss, name, retain_graph)
        self.first_losses.setdefault(name, loss.detach())
        return run.training

    def check(self, loss: Tensor | None = None, needs_gradients: bool = False) -> bool:
        self.recovery.commit()  # The function may now move the weights along the gradients, as SAM does.
        return super().check(loss, needs_gradients)

    def set_loss(self, loss: Tensor) -> None:
        loss = one_number(loss, "A loss must be a tensor of one number, such as a mean, but this one is")
        if self.run.training:
            self.mistakes.check_reach(loss)
        super().set_loss(loss)

    def _repeat_passes(self) -> None:
        """For a closure: the function again, up to the update that is in progress."""
        try:
            self.closure_skips = self.updates - 1
            with self.using_optimizer(""), suppress(_ClosureDone):
                self._call_function()
        finally:
            self.closure_skips = None

    def _update_in_closure(self, loss: Tensor | None, retain_graph: bool) -> bool:
        if self.closure_skips:
            self.closure_skips -= 1
            return False
        if loss is not None:
            self.set_loss(loss)
            self.backward_batch(retain_graph)
            self.check(needs_gradients=True)
        raise _ClosureDone


def _is_from_autograd(error: Exception) -> bool:
    *_, (frame, _) = walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("torch.autograd")
