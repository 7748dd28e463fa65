"""The optimizers' steps, each with its events, on the gradients of all batches since that optimizer's last."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from learnkit._utils.cancel import CancelStepException
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import step_unless
from learnkit.engine.events import Run, hook_table
from learnkit.engine.optim.optimizers import asks_for_closure, named_parts, needs_closure, parts_of
from learnkit.engine.strategy import Strategy
from learnkit.precision.by_hand import has_step_hooks
from learnkit.precision.scaling.gradients import changed_gradients, gradient_marks
from learnkit.precision.training.policy import Policy
from learnkit.state.checksum import checksum

Recompute = Callable[[], None]
"""Makes `run.loss` and the gradients anew, from the weights as they are."""


class Stepping:
    """An optimizer goes by its name, and all of them together by ""."""

    def __init__(self, run: Run, policy: Policy, strategy: Strategy) -> None:
        self.run, self.policy, self.strategy, self.fire = run, policy, strategy, strategy.events.fire
        self.optimizers: dict[str, Optimizer] = {"": run.opt, **named_parts(run.opt)} if run.fitting else {}
        self.parts = {name: parts_of(opt) for name, opt in self.optimizers.items()}
        self.with_closure = set(filter(needs_closure, self.parts.get("", ())))
        self.pending: dict[str, None] = {}  # Those that have gradients which no step has used.
        self.failed = False  # A backward pass of this batch did not count, so no further step is taken.
        self.counted = False  # This batch has been counted in `run.step`.
        self.is_ahead = False  # The device has taken this batch's step already.
        self._goes_ahead = run.fitting and _can_go_ahead(run, self.parts[""])

    def step_ahead(self) -> bool:
        """Try to step right after the backward pass, before the host knows whether that counts."""
        run = self.run
        if self._goes_ahead and run.will_step and not run.pending and not any(map(has_step_hooks, self.parts[""])):
            self.is_ahead = self.policy.step_ahead(run.loss, self._launch)
        return self.is_ahead

    def _launch(self, alarm: Tensor) -> None:
        for part in self.parts[""]:
            step_unless(part, alarm)

    def choose(self, name: str) -> None:
        """Callbacks see the optimizer that is being updated as `run.opt`."""
        if self.optimizers and name not in self.optimizers:
            known = ", ".join(map(repr, filter(None, self.optimizers)))
            advice = f"The optimizers are {known}." if known else "There is one optimizer, so leave the name out."
            raise ValueError(f"The step names the optimizer {name!r}, which the Learner does not have. {advice}")
        self.run.opt_name, self.run.optimizer = name, self.optimizers.get(name)

    def step(self, recompute: Recompute) -> bool:
        """Of the chosen optimizer. Returns whether it was taken."""
        run, fire, stepped = self.run, self.fire, False
        is_done, self.is_ahead = self.is_ahead, False
        self.strategy.average_gradients()
        try:
            fire("prepare_grads")
            fire("before_step")
            if not self.failed:
                self.policy.before_step(run.opt_name)
                for part in self.parts[run.opt_name]:
                    run.hypers = part.param_groups[-1].copy()
                    if not is_done:
                        self._step_part(part, recompute)
                run.step += not self.counted
                self.counted = stepped = True
                fire("after_step")
        except CancelStepException:
            pass
        self.clear_gradients(run.opt_name)
        return stepped

    def step_pending(self, recompute: Recompute) -> None:
        for name in list(self.pending):
            try:
                self.choose(name)
                self.step(recompute)
            finally:
                self.choose("")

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

    def _step_part(self, opt: Optimizer, recompute: Recompute) -> None:
        if opt not in self.with_closure:
            try:
                opt.step()
                return
            except Exception as error:
                if not asks_for_closure(opt, error):
                    raise
            self.with_closure.add(opt)
        loss = self.run.loss
        opt.step(self._closure(params_of(opt), recompute))
        self.run.loss = loss

    def _closure(self, params: list[Tensor], recompute: Recompute) -> Callable[[], Any]:
        """A first call that finds the weights and gradients untouched needs no further pass."""
        marks, weights, is_first = gradient_marks(params), list(map(checksum, params)), True

        def untouched() -> bool:
            same_gradients = gradient_marks(params).keys() == marks.keys() and not changed_gradients(params, marks)
            return same_gradients and weights == list(map(checksum, params))

        def closure() -> Tensor:
            nonlocal is_first
            if not (is_first and untouched()):
                self.clear_gradients(self.run.opt_name)
                recompute()
                self.strategy.average_gradients()
            is_first = False
            return self.run.loss

        return closure


def _can_go_ahead(run: Run, parts: list[Optimizer]) -> bool:
    """Nothing may come between the backward pass and the step, and the device must be able to leave the step out.

    Fused SGD can too, but is left with uninitialized momentum if that is its first.
    """
    if run.custom_step is not None or run.world.size > 1 or run.device.type not in ("cpu", "cuda"):
        return False
    table = hook_table(run.cbs)
    if any(table[event] for event in ("around_batch", "after_backward", "prepare_grads", "before_step")):
        return False
    return all(type(part) in (Adam, AdamW) and all(group["fused"] for group in part.param_groups) for part in parts)
