"""What a step function of the user's own needs beyond the default one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.params import params_of
from learnkit.engine.calls.loss_call import one_number
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.events import Run
from learnkit.engine.step.mistakes import Mistakes
from learnkit.engine.step.step import Step
from learnkit.engine.strategy import Strategy
from learnkit.precision.training.policy import Policy
from learnkit.state import rng


class CustomStep(Step):
    """The function may make any number of updates, look at its gradients, and leave validation out."""

    def __init__(self, run: Run, call: ModelCall, net: Callable[..., Any], policy: Policy, strategy: Strategy) -> None:
        super().__init__(run, call, net, policy, strategy)
        self.mistakes, self.validates_with_grad = Mistakes(run), False
        # Of the present batch:
        self.losses: dict[str, list[Tensor]] = {}
        self.computed_loss: Tensor | None = None  # In validation, the latest from `compute_loss`.
        self.first_step = 0  # The function sees this `run.step` throughout, while callbacks see it move.

    def finish_epoch(self) -> None:
        if self.run.epoch == 0:
            self.mistakes.check_first_epoch()
        super().finish_epoch()

    def compute_loss(self, pred: Any) -> Tensor:
        loss = super().compute_loss(pred)
        self.computed_loss = None if self.run.training else loss
        return loss

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool:
        if self.closure_skips is not None or not self.in_function:
            return super().update(loss, name, retain_graph)
        self.mistakes.updated.add(name)
        try:
            self.run.step = self.first_step + self.stepping.counted
            stepped = super().update(loss, name, retain_graph)
        finally:
            self.run.step = self.first_step
        self.losses.setdefault(name, []).append(self.run.loss.detach())
        return stepped

    def _run_function(self) -> list[Tensor]:
        run, self.losses, self.first_losses, self.computed_loss = self.run, {}, {}, None
        self.accumulated, self.first_step, returned = _Accumulated(run), run.step, False
        try:
            self.function(run) if run.training else self._validate()
            returned = True
        finally:
            run.step = self.first_step + self.stepping.counted
            self.accumulated.put_back(keep_new=returned and not self.stepping.failed)
        if run.training:
            self.mistakes.check_batch()
        means = {name: torch.stack(losses).mean() for name, losses in self.losses.items()}
        if means:
            run.loss, run.has_loss = torch.stack(list(means.values())).sum(), True
            run.logged += [(f"{name}_loss", loss) for name, loss in means.items() if name]
        return list(means.values())

    def _validate(self) -> None:
        """Without gradients, unless the loss proves to hold one, as a gradient penalty does."""
        run = self.run
        rng_state = None if self.validates_with_grad or run.iter else rng.global_state(run.device)
        try:
            with torch.set_grad_enabled(self.validates_with_grad):
                self.function(run)
        except RuntimeError as error:
            if self.validates_with_grad or "does not require grad" not in str(error):
                raise
            self.validates_with_grad = True
            if rng_state is not None:  # A resumed fit gets here in another epoch.
                rng.set_global_state(rng_state, run.device)
            raise RetryBatchException from None
        if not self.losses:  # The update may stand behind `if run.training`.
            if (loss := next(iter(self.first_losses.values()), self.computed_loss)) is None:
                self.mistakes.no_validation_loss()
            else:
                self.losses[""] = [loss.detach()]

    def _take(self, loss: Tensor) -> None:
        loss = one_number(loss, "A loss must be a tensor of one number, such as a mean, but this one is")
        if self.run.training:
            self.mistakes.check_reach(loss)
        super()._take(loss)

    def _apply(self) -> bool:
        if self.accumulated.held:
            self.accumulated.add_to(params_of(self.run.opt))
            if self.run.will_step:
                self.strategy.average_gradients(anew=True)
        stepped = super()._apply()
        if self.scope is not None:  # More passes may follow.
            self.scope.enter_context(self.events.scopes("around_batch"))
        return stepped

    def _call_model(self) -> Any:
        """As `run.model(*run.xb)` would, so that the audit need not tell the two apart."""
        return self.call(self.net, self.run.xb, self.run.yb)


class _Accumulated:
    """The gradients of earlier batches, kept out of the function's sight. It may read or zero those of its own."""

    def __init__(self, run: Run) -> None:
        self.held = run.training and run.pending
        self._grads = {p: p.grad for p in params_of(run.opt) if p.grad is not None} if self.held else {}
        for p in self._grads:
            p.grad = None

    def add_to(self, params: list[Tensor]) -> None:
        for p in params:
            if (earlier := self._grads.pop(p, None)) is not None:
                with torch.no_grad():
                    p.grad = earlier if p.grad is None else p.grad.add_(earlier)

    def put_back(self, keep_new: bool) -> None:
        for p in () if keep_new else self._grads:
            p.grad = None
        self.add_to(list(self._grads))
