"""What is done with one batch: the default step function, and the calls that any step function is made of."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.cancel import (
    CancelBackwardException,
    RetryBatchException,
    Signal,
    SkipBatchException,
)
from learnkit._utils.notices import add_context
from learnkit.data import Boxes
from learnkit.engine.calls.loss_call import loss_and_parts
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.events import Run
from learnkit.engine.step.dry_run import audit_jobs
from learnkit.engine.step.stepping import Stepping
from learnkit.engine.strategy import Strategy
from learnkit.precision.audit.trace import Job
from learnkit.precision.training.policy import Policy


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
        self.function = run.custom_step or default_step
        self.stepping = Stepping(run, policy, strategy)

        self.scope: ExitStack | None = None  # Of `around_batch`, while it is open.
        self.in_function = False  # And not in one of the events that its calls fire.
        self.updates = 0  # Calls of `update` for this batch.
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
        if run.pending and run.will_step:  # Some optimizer has gradients from earlier batches only.
            self.stepping.step_pending(self._recompute)

    def finish_epoch(self) -> None:
        """With a step for the gradients that its last batches have left."""
        self.stepping.failed = self.stepping.counted = False
        self.stepping.step_pending(self._recompute)

    def _attempt(self) -> None:
        run, stepping, self.updates = self.run, self.stepping, 0
        stepping.failed = stepping.counted = False
        try:
            if run.training:
                self._in_scope(self.policy.train, self._call_function, self._jobs, (run.xb, run.yb), run.seen)
            else:
                self._in_scope(self.policy.infer, self._call_function, self._jobs, (run.xb, run.yb))
        except SkipBatchException as skip:
            run.skipped, run.has_loss = True, skip.overflowed
            if not run.pending:  # A callback's own backward pass, in `before_batch`.
                stepping.clear_gradients()
            while self.first_losses:
                stepping.clear_gradients(self.first_losses.popitem()[0])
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

    def _jobs(self, routine: bool) -> Iterator[Job]:
        return audit_jobs(self.run, self.call, routine)

    def _call_function(self) -> list[Tensor]:
        self.run.loss_scale, self.in_function = self.policy.scale(""), True
        try:
            self.strategy.before_passes()
            return self._run_function()
        finally:
            self.in_function = False

    def _run_function(self) -> list[Tensor]:
        """Returns the losses that the policy is to check beside the predictions."""
        self.function(self.run)
        return []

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
        run, self.in_function = self.run, False
        try:
            if name:
                self.stepping.choose(name)
            if self.closure_skips is not None:
                return self._update_in_closure(loss, retain_graph)
            self.updates += 1
            if loss is None:
                run.loss = self._first_loss(name)
            else:
                self._take(loss)
                if run.training and not self.stepping.failed:
                    self._backward(retain_graph, explicit=False)
            return run.training and not self.stepping.failed and self._apply()
        finally:
            self.in_function = True
            if name:
                self.stepping.choose("")

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool:
        run, in_function, outer = self.run, self.in_function, self.run.opt_name
        try:
            self.in_function = False
            self.stepping.choose(name := outer if name is None else name)
            if self.closure_skips:
                return False
            if in_function:
                self._take(loss)
            if run.training:
                if in_function:
                    self._backward(retain_graph, explicit=True)
                else:
                    self._scaled_backward(loss, retain_graph)
                    self.stepping.failed |= not self.policy.check(loss, name, explicit=True)
                self.strategy.average_gradients(anew=True)
            self.first_losses.setdefault(name, (run.loss if in_function else loss).detach())
            return run.training
        finally:
            self.in_function = in_function
            self.stepping.choose(outer)

    # Their parts.

    def _take(self, loss: Tensor) -> None:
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
        if explicit or not self.stepping.step_ahead():
            self.stepping.failed |= not self.policy.check(run.loss, run.opt_name, explicit)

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
        self.stepping.pending[run.opt_name], run.pending = None, True
        self.fire("after_backward")
        stepped = run.will_step and self.stepping.step(self._recompute)
        if not self.stepping.failed:
            self.first_losses.pop(run.opt_name, None)
        return stepped

    def _recompute(self) -> None:
        """For a closure: the step function again, up to this update."""
        run, name, logged = self.run, self.run.opt_name, len(self.run.logged)
        try:
            self.in_function, self.closure_skips = True, self.updates - 1
            self.stepping.choose("")
            with torch.enable_grad():
                self._in_scope(self._call_up_to_the_update)
        finally:
            self.in_function, self.closure_skips, run.logged[logged:] = False, None, []
            self.stepping.choose(name)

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
            run.pred = self._call_model()
        except NotImplementedError as error:
            add_context(error, "A model needs a forward to predict, even if its training step calls only its parts.")
            raise
        except TypeError as error:
            if len(run.xb) > 1 and "positional argument" in str(error):
                add_context(error, f"The batch has {len(run.xb)} inputs. If some are targets, give the data n_inp=.")
            raise
        except (RuntimeError, IndexError) as error:
            if isinstance(run.dls.target, Boxes) and re.search("out of bounds|device-side assert", str(error)):
                n = len(run.dls.vocab or ())
                add_context(error, f"With the background there are {n} classes. Has the detector num_classes={n}?")
            if re.search(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)", str(error)):
                add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")
            raise

    def _call_model(self) -> Any:
        run = self.run
        return self.policy.forward(lambda xb: self.call(self.net, xb, run.yb), run.xb)

    def _explain_labels(self, pred: Any) -> None:
        run = self.run
        if isinstance(pred, Tensor) and pred.ndim > 1 and run.yb and pred.is_cpu:
            classes = pred.shape[getattr(run.loss_func, "axis", 1)]
            run.dl.check_labels(run.yb[0], classes, run.ignore_index)
