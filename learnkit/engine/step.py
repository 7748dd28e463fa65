"""What is done with one batch: the default step function, and the calls that any step function is made of."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from learnkit._utils.cancel import (
    CancelBackwardException,
    CancelStepException,
    RetryBatchException,
    Signal,
    SkipBatchException,
)
from learnkit._utils.notices import add_context
from learnkit.engine.events import Run
from learnkit.engine.loss_call import loss_and_parts
from learnkit.engine.model_call import ModelCall
from learnkit.engine.optimizers import asks_for_closure, named_parts, needs_closure, parts_of
from learnkit.engine.rehearsal import audit_jobs
from learnkit.engine.strategy import Strategy
from learnkit.precision.audit.trace import Job
from learnkit.precision.by_hand import params_of
from learnkit.precision.gradients import changed_gradients, gradient_marks
from learnkit.precision.policy import Policy
from learnkit.state.checksum import checksum


def default_step(run: Run) -> None:
    pred = run.forward()
    if run.loss_func is not None:
        run.update(run.compute_loss(pred))


class _ClosureDone(Signal):
    """The step function has reached the update whose optimizer called the closure."""


class Step:
    """Carries out `run.forward`, `run.update` and the rest, with their events, in any precision and on any rank.

    A pass that is not finite raises nothing into the step function, which may have weights to put back. The batch's
    remaining updates do nothing instead, and the policy has it retried or skipped once the function has returned.
    """

    def __init__(self, run: Run, call: ModelCall, net: Callable[..., Any], policy: Policy, strategy: Strategy) -> None:
        self.run, self.call, self.net, self.policy, self.strategy = run, call, net, policy, strategy
        self.events, self.fire = strategy.events, strategy.events.fire
        self.own = run.own_step is not None
        self.function = run.own_step or default_step
        self.optimizers: dict[str, Optimizer] = {"": run.opt, **named_parts(run.opt)} if run.fitting else {}
        self.parts = {name: parts_of(opt) for name, opt in self.optimizers.items()}
        self.with_closure = {part for part in self.parts.get("", ()) if needs_closure(part)}
        self.pending: dict[str, None] = {}  # The optimizers that have gradients which no step has used.
        self.has_updated = self.validates_with_grad = False  # In this call of the Learner.

        self.scope: ExitStack | None = None  # Of `around_batch`, while it is open.
        self.in_function = False  # And not in one of the events that its calls fire.
        self.failed = self.stepped = False
        self.updates = 0  # Calls of `update` for this batch.
        self.losses: dict[str, list[Tensor]] = {}
        self.first_losses: dict[str, Tensor] = {}  # Of `backward` calls that no `update` has followed yet.
        self.closure_skips: int | None = None  # In a closure, the updates that come before the closure's own.

    def run_batch(self) -> None:
        """The step function, again for as long as the precision policy asks for that."""
        run, logged = self.run, len(self.run.logged)
        while True:
            try:
                self._attempt()
                break
            except RetryBatchException:
                run.has_loss, run.pred = False, None
                del run.logged[logged:]
        if self.pending and run.will_step:  # Some optimizer had gradients from earlier batches only.
            self.step_pending()

    def _attempt(self) -> None:
        run, self.failed, self.stepped, self.updates = self.run, False, False, 0
        try:
            self._in_scope(self.policy.attempt, self._call_function, self._jobs, (run.xb, run.yb), run.seen)
        except SkipBatchException as skip:
            run.skipped, run.has_loss = True, skip.overflowed
            if not self.pending:  # A callback's own backward pass, in `before_batch`.
                self.clear_gradients()
            while self.first_losses:
                self.clear_gradients(self.first_losses.popitem()[0])
            raise

    def _in_scope(self, work: Callable[..., None], *args: Any) -> None:
        """`around_batch` surrounds passes and no optimizer step, so an update leaves it on the way."""
        if not self.events.has_scopes("around_batch"):
            return work(*args)
        outer = self.scope
        try:
            with ExitStack() as self.scope:
                self.scope.enter_context(self.events.scopes("around_batch"))
                work(*args)
        finally:
            self.scope = outer

    def _jobs(self) -> Iterator[Job]:
        return audit_jobs(self.run, self.call)

    def _call_function(self) -> list[Tensor]:
        """Returns the losses of a step of the user's own."""
        run = self.run
        run.loss_scale, self.in_function = self.policy.scale(""), True
        try:
            self.strategy.before_passes()
            if self.own:
                return self._call_own_function()
            self.function(run)
            return []
        finally:
            self.in_function = False

    def _call_own_function(self) -> list[Tensor]:
        run, self.losses, self.first_losses = self.run, {}, {}
        try:
            with torch.set_grad_enabled(run.training or self.validates_with_grad):
                self.function(run)
        except RuntimeError as error:
            if run.training or self.validates_with_grad or "does not require grad" not in str(error):
                raise
            self.validates_with_grad = True  # The loss holds a gradient, as a gradient penalty does.
            raise RetryBatchException from None
        if run.training and not self.has_updated:
            raise ValueError(
                "The step did not call run.update, so nothing would be trained. Hand it the loss: run.update(loss). "
                "To leave a batch out, raise CancelBatchException."
            )
        means = {name: torch.stack(losses).mean() for name, losses in self.losses.items()}
        if means:
            run.loss, run.has_loss = torch.stack(list(means.values())).sum(), True
            run.logged += [(f"{name}_loss", loss) for name, loss in means.items() if name]
        return list(means.values())

    # The calls of a step function.

    def forward(self) -> Any:
        self.in_function, outer = False, self.in_function
        self.events.within("around_forward", self._predict)
        self.fire("after_pred")
        self.in_function = outer
        return self.run.pred

    def compute_loss(self, pred: Any) -> Tensor:
        run = self.run
        if run.loss_func is None:
            raise ValueError("run.compute_loss needs a loss function. Pass loss_func= to the Learner.")
        try:
            loss, parts = loss_and_parts(run.loss_func, pred, run.yb)
        except (IndexError, RuntimeError):
            self._explain_labels(pred)
            raise
        if parts:
            run.log(**parts)
        return loss

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool:
        if not self.in_function:
            raise RuntimeError("run.update is for the step function. In a callback, use run.backward(loss).")
        run, self.in_function, self.has_updated = self.run, False, True
        try:
            if name:
                self._choose(name)
            if self.closure_skips is not None:
                return self._update_in_closure(loss, retain_graph)
            self.updates += 1
            if loss is None:
                run.loss = self._first_loss(name)
            else:
                self._take(loss)
                if run.training and not self.failed:
                    self._backward(retain_graph, explicit=False)
            if self.own:
                self.losses.setdefault(name, []).append(run.loss.detach())
            return run.training and not self.failed and self._apply()
        finally:
            self.in_function = True
            if name:
                self._choose("")

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool:
        run, in_function, outer = self.run, self.in_function, self.run.opt_name
        try:
            self.in_function = False
            self._choose(name := outer if name is None else name)
            if self.closure_skips:
                return False
            if in_function:
                self._take(loss)
            if run.training:
                if in_function:
                    self._backward(retain_graph, explicit=True)
                else:
                    self._scaled_backward(loss, retain_graph)
                    self.failed |= not self.policy.check(loss, name, explicit=True)
                self.strategy.average_gradients(anew=True)
            self.first_losses.setdefault(name, (run.loss if in_function else loss).detach())
            return run.training
        finally:
            self.in_function = in_function
            self._choose(outer)

    # Their parts.

    def _choose(self, name: str) -> None:
        """Callbacks see the optimizer that is being updated as `run.opt`."""
        run = self.run
        if self.optimizers and name not in self.optimizers:
            known = ", ".join(map(repr, filter(None, self.optimizers)))
            advice = f"The optimizers are {known}." if known else "There is one optimizer, so leave the name out."
            raise ValueError(f"The step names the optimizer {name!r}, which the Learner does not have. {advice}")
        run.opt_name, run.optimizer = name, self.optimizers.get(name)

    def _take(self, loss: Tensor) -> None:
        if self.own:
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
                raise TypeError(f"A loss must be a tensor of one number, such as a mean, but this one {found}.")
            loss = loss.reshape(())
        self.run.loss, self.run.has_loss = loss, True
        self.fire("after_loss")

    def _first_loss(self, name: str) -> Tensor:
        if name not in self.first_losses:
            raise ValueError("run.update has no loss, and no run.backward for its optimizer came before it.")
        return self.first_losses[name]

    def _backward(self, retain_graph: bool, explicit: bool) -> None:
        """Of `run.loss`. `explicit`: the caller will look at the gradients, so there must be some."""
        run, wanted, weight = self.run, True, self.run.loss_weight
        try:
            try:
                self.fire("before_backward")
            except CancelBackwardException:
                wanted = False
            self.strategy.backward(self._weighted_backward, wanted, retain_graph)
        finally:
            run.loss_weight = weight
        self.failed |= not self.policy.check(run.loss, run.opt_name, explicit)

    def _weighted_backward(self, retain_graph: bool) -> None:
        loss, weight = self.run.loss, self.run.loss_weight
        self._scaled_backward(loss if type(weight) is float and weight == 1 else loss * weight, retain_graph)

    def _scaled_backward(self, loss: Tensor, retain_graph: bool) -> None:
        run, inputs = self.run, None
        if name := run.opt_name:
            run.loss_scale, inputs = self.policy.scale(name), run.params
            if not inputs:  # All that it holds is frozen.
                return
        self.policy.backward(loss, name, inputs, retain_graph)

    def _apply(self) -> bool:
        """The batch's gradients are in. Step, unless they are being accumulated."""
        run = self.run
        self.policy.commit()
        if self.scope is not None:
            self.scope.close()
        self.pending[run.opt_name], run.pending = None, True
        self.fire("after_backward")
        stepped = run.will_step and self._step()
        if not self.failed:
            self.first_losses.pop(run.opt_name, None)
        if self.own and self.scope is not None:
            self.scope.enter_context(self.events.scopes("around_batch"))
        return stepped

    def step_pending(self, new_step: bool = False) -> None:
        if new_step:
            self.failed = self.stepped = False
        for name in list(self.pending):
            try:
                self._choose(name)
                self._step()
            finally:
                self._choose("")

    def _step(self) -> bool:
        """The step of `run.opt`, on the gradients of all batches since its last."""
        run, fire, stepped = self.run, self.fire, False
        self.strategy.average_gradients()
        try:
            fire("prepare_grads")
            fire("before_step")
            if not self.failed:
                self.policy.before_step(run.opt_name)
                for part in self.parts[run.opt_name]:
                    run.hypers = part.param_groups[-1].copy()
                    self._step_part(part)
                run.step += not self.stepped
                self.stepped = stepped = True
                fire("after_step")
        except CancelStepException:
            pass
        self.clear_gradients(run.opt_name)
        return stepped

    def _step_part(self, opt: Optimizer) -> None:
        if opt not in self.with_closure:
            try:
                opt.step()
                return
            except Exception as error:
                if not asks_for_closure(opt, error):
                    raise
            self.with_closure.add(opt)
        loss = self.run.loss
        opt.step(self._closure(opt))
        self.run.loss = loss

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

    def _closure(self, opt: Optimizer) -> Callable[[], Any]:
        """Runs the step function again up to this update. A first call for the point at hand needs no further pass."""
        run, params, name = self.run, params_of(opt), self.run.opt_name
        marks, weights = gradient_marks(params), [checksum(p) for p in params]

        def closure() -> Tensor:
            nonlocal weights
            same_gradients = gradient_marks(params).keys() == marks.keys() and not changed_gradients(params, marks)
            if weights and same_gradients and weights == [checksum(p) for p in params]:
                weights = []
                return run.loss
            weights, logged, self.closure_skips = [], len(run.logged), self.updates - 1
            self.clear_gradients(name)
            try:
                self.in_function = True
                with torch.enable_grad():
                    self._choose("")
                    self._in_scope(self._call_up_to_the_update)
            finally:
                self.in_function, self.closure_skips, run.logged[logged:] = False, None, []
                self._choose(name)
            self.strategy.average_gradients()
            return run.loss

        return closure

    def _call_up_to_the_update(self) -> None:
        with suppress(_ClosureDone):
            self.function(self.run)

    def _update_in_closure(self, loss: Tensor | None, retain_graph: bool) -> bool:
        if self.closure_skips:
            self.closure_skips -= 1
            return False
        if loss is not None:
            self._take(loss)
            self._backward(retain_graph, explicit=True)
        raise _ClosureDone

    def _predict(self) -> None:
        run = self.run
        try:
            if self.own:  # As `run.model(*run.xb)` would, so that the audit need not tell the two apart.
                run.pred = self.call(self.net, run.xb, run.yb)
            else:
                run.pred = self.policy.forward(lambda xb: self.call(self.net, xb, run.yb), run.xb)
        except NotImplementedError as error:
            add_context(error, "A model needs a forward to predict, even if its training step calls only its parts.")
            raise
        except RuntimeError as error:
            if re.search(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)", str(error)):
                add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")
            raise

    def _explain_labels(self, pred: Any) -> None:
        run = self.run
        if isinstance(pred, Tensor) and pred.ndim > 1 and run.yb and pred.is_cpu:
            classes = pred.shape[getattr(run.loss_func, "axis", 1)]
            run.dl.check_labels(run.yb[0], classes, run.ignore_index)
