"""A batch's passes as the audit runs them: with no callback, no compiler and no optimizer step."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import Signal
from learnkit.engine.calls.loss_call import compute_loss, takes_scores
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.events import Run
from learnkit.engine.world import World
from learnkit.precision.audit.trace import Job
from learnkit.state.hooks import reachable

MOST_BACKWARD_PASSES = 8  # Of one step. Each is audited by running the step up to it, and later ones tend to repeat.


def audit_jobs(run: Run, call: ModelCall, routine: bool) -> Iterator[Job]:
    """One for each backward pass of the step. Each must have been run before the next is asked for.

    routine: nothing has gone wrong. A custom step is then told that it is not training, so that it leaves
    out what cannot be undone, such as drawing from another loader; unless it gives no loss that way.
    """
    model, loss_func = run.model, run.loss_func
    if run.custom_step is None:
        loss = None if loss_func is None else lambda pred, yb: compute_loss(loss_func, pred, yb)
        others = (loss_func,) if isinstance(loss_func, nn.Module) else ()
        rows = run.independent_rows and (loss_func is None or takes_scores(loss_func))
        yield Job(model, lambda xb, yb: call(model, xb, yb), loss, run.training, others, independent_rows=rows)
        return
    if not run.training:
        yield DryRunStep(run, call, training=False).job()
        return
    for training in (False, True) if routine else (True,):
        for stop in range(MOST_BACKWARD_PASSES):
            yield (dry_step := DryRunStep(run, call, training, stop)).job()
            if not dry_step.reached:
                break
        if not dry_step.gave_no_loss:
            return


class _Reached(Signal):
    pass


@dataclass(eq=False)
class DryRunStep:
    """Stands in for `Step`. As in validation, the step function's calls only hand over its losses.

    training: what the function finds in `run.training`. The modules keep their modes.
    stop: the number of the loss at which to leave the function, and which is the job's. None takes their sum.
    """

    run: Run
    call: ModelCall
    training: bool
    stop: int | None = None
    reached: bool = False
    gave_no_loss: bool = False
    losses: list[tuple[str, Tensor]] = field(default_factory=list)
    optimizer: str = ""  # The name of the one that the job's loss is for.

    def job(self) -> Job:
        run = self.run
        code = (run.custom_step, run.loss_func)
        others = tuple(part for part in reachable(code) if isinstance(part, nn.Module) and part is not run.model)
        groups = run.opt.param_groups if run.fitting else []  # A scheduler writes its rates there.
        backward = self.stop is not None
        return Job(run.model, self, self._loss, backward, others, True, (*code, *groups), lambda: self.optimizer)

    def __call__(self, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        self.copy = run = copy.copy(self.run)
        run.xb, run.yb, run.pred, run.logged, run.world, run.stepper, self.losses = xb, yb, None, [], World(), self, []
        run.training = self.training
        assert run.custom_step is not None
        try:
            with suppress(_Reached), torch.enable_grad():  # A loss may hold a gradient.
                run.custom_step(run)
            self.gave_no_loss = not self.losses
            return run.pred
        finally:
            del self.copy

    def _loss(self, pred: Any, yb: tuple[Any, ...]) -> Tensor:
        losses, self.losses = self.losses[self.stop :], []
        self.optimizer = losses[0][0] if losses else ""
        return sum((loss.reshape(()) for _, loss in losses), torch.zeros((), device=self.run.device))

    def forward(self) -> Any:
        self.copy.pred = self.call(self.run.model, self.copy.xb, self.copy.yb)
        return self.copy.pred

    def compute_loss(self, pred: Any) -> Tensor:
        assert self.run.loss_func is not None
        return compute_loss(self.run.loss_func, pred, self.copy.yb)

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool:
        if loss is not None:
            self.losses.append((name, loss))
            if len(self.losses) - 1 == self.stop:
                self.reached = True
                raise _Reached
        return False

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool:
        return self.update(loss, name or "", retain_graph)

    def raise_if_out_of_range(self) -> None:
        """The audit has a guard of its own."""
