"""What is done with one batch. `default_step` is the part that a Learner could replace."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import (
    CancelBackwardException,
    CancelStepException,
    RetryBatchException,
    SkipBatchException,
)
from learnkit._utils.notices import add_context
from learnkit.engine.events import Run
from learnkit.engine.loss_call import compute_loss
from learnkit.engine.model_call import ModelCall
from learnkit.engine.strategy import Strategy
from learnkit.precision.audit.trace import Job
from learnkit.precision.policy import Policy

StepFunction = Callable[["Step"], None]


def default_step(step: "Step") -> None:
    step.forward()
    if step.run.loss_func is not None:
        step.compute_loss()
        if step.run.training:
            step.backward()


class Step:
    """The operations that a step function is made of. Each fires its events, in any precision and on any rank."""

    def __init__(
        self,
        run: Run,
        function: StepFunction,
        call: ModelCall,
        net: Callable[..., Any],
        policy: Policy,
        strategy: Strategy,
    ) -> None:
        self.run, self.function, self.call, self.net = run, function, call, net
        self.policy, self.strategy = policy, strategy
        self.fire, self.within = strategy.events.fire, strategy.events.within

    def forward(self) -> None:
        self.within("around_forward", self._predict)
        self.fire("after_pred")

    def compute_loss(self) -> None:
        run = self.run
        assert run.loss_func is not None
        try:
            run.loss, run.has_loss = compute_loss(run.loss_func, run.pred, run.yb), True
        except (IndexError, RuntimeError):
            self._explain_labels()
            raise
        self.fire("after_loss")

    def backward(self) -> None:
        run, wanted = self.run, True
        try:
            self.fire("before_backward")
        except CancelBackwardException:
            wanted = False
        if self.strategy.before_backward(wanted):
            weight = run.loss_weight
            self.policy.backward(run.loss if type(weight) is float and weight == 1 else run.loss * weight)

    def update(self) -> None:
        """The optimizer's step, on the gradients of all batches since the last."""
        run, fire = self.run, self.fire
        self.strategy.average_gradients()
        self.policy.before_step()
        try:
            fire("prepare_grads")
            fire("before_step")
            if isinstance(run.opt, torch.optim.LBFGS):
                run.loss = run.opt.step(self._closure)  # type: ignore[no-untyped-call]
            else:
                run.opt.step()
            run.step += 1
            fire("after_step")
        except CancelStepException:
            pass
        self.clear_gradients()

    def run_passes(self) -> None:
        """The step function, again for as long as the precision policy asks for that."""
        while True:
            try:
                return self.within("around_batch", self._attempt)
            except RetryBatchException:
                self.run.has_loss, self.run.pred = False, None

    def clear_gradients(self) -> None:
        """As `zero_grad`, whose profiler label alone would be a tenth of a small model's step."""
        for group in self.run.opt.param_groups:
            for p in group["params"]:
                p.grad = None
        self.run.pending = False

    def _attempt(self) -> None:
        run = self.run
        try:
            self.policy.attempt(self._passes, self._job, (run.xb, run.yb), run.seen)
        except SkipBatchException as skip:
            run.skipped, run.has_loss = True, skip.overflowed
            if not run.pending:  # A callback's own backward pass, in `before_batch`.
                self.clear_gradients()
            raise

    def _passes(self) -> Tensor | None:
        run = self.run
        run.loss_scale = self.policy.scale
        self.strategy.passes(lambda: self.function(self))
        return run.loss if run.has_loss else None

    def _job(self) -> Job:
        """The same passes with no callback and no compiler, for the audit."""
        model, loss_func, call = self.run.model, self.run.loss_func, self.call
        loss = None if loss_func is None else lambda pred, yb: compute_loss(loss_func, pred, yb)
        others = (loss_func,) if isinstance(loss_func, nn.Module) else ()
        return Job(model, lambda xb, yb: call(model, xb, yb), loss, self.run.training, others)

    def _closure(self) -> Tensor:
        self.clear_gradients()
        self.run_passes()
        self.strategy.average_gradients()
        return self.run.loss

    def _predict(self) -> None:
        run = self.run
        try:
            run.pred = self.policy.forward(lambda xb: self.call(self.net, xb, run.yb), run.xb)
        except RuntimeError as error:
            if re.search(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)", str(error)):
                add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")
            raise

    def _explain_labels(self) -> None:
        run = self.run
        if isinstance(run.pred, Tensor) and run.pred.ndim > 1 and run.yb and run.pred.is_cpu:
            classes = run.pred.shape[getattr(run.loss_func, "axis", 1)]
            run.dl.check_labels(run.yb[0], classes, run.ignore_index)
