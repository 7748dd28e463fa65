"""Have an optimizer that holds the masters train the half model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from learnkit.precision.convert import pairs_of, params_of
from learnkit.precision.gradients import Gradients, widen_gradients
from learnkit.precision.pair import Pair, copy_grouped
from learnkit.precision.scaler import NonFiniteError


class OptimizerLink:
    """Refreshes the half weights after each step. For a step by hand, it also collects the gradients."""

    def __init__(self, opt: Optimizer, model: nn.Module) -> None:
        self.opt, self.gradients = opt, Gradients(model, opt)
        self.managed: Gradients | None = None  # Set while a training loop collects the gradients itself.
        self._stepping: list[Pair] = []
        opt.register_step_pre_hook(self._before_step)
        opt.register_step_post_hook(self._after_step)
        vars(opt).update(zero_grad=self._zero_grad, _learnkit=self)

    def _own_pairs(self) -> list[Pair]:
        own = set(params_of(self.opt))
        return [pair for pair in self.gradients.pairs if pair.master in own]

    def _zero_grad(self, set_to_none: bool = True) -> None:
        type(self.opt).zero_grad(self.opt, set_to_none)
        for pair in self._own_pairs():
            pair.half.grad, pair.shares_grad = None, False

    def _before_step(self, *call: Any) -> None:
        if not self.gradients.pairs:
            return
        if (managed := self.managed) is None:
            pairs = self._own_pairs()
            self._collect_by_hand(pairs)
        else:
            pairs = managed.pairs
            managed.adopt_marked_edits()
            if managed.edits.late and any(managed.edits.alarm(pairs)):
                managed.edits.adopt()
            for pair in pairs:
                pair.follow_cleared_grad()
        self._stepping = [pair for pair in pairs if pair.master.grad is not None]
        for pair in self._stepping:
            pair.trust_master()

    def _collect_by_hand(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            pair.adopt()
            if pair.shares_grad:
                pair.master.grad = None
        fresh = [pair for pair in pairs if pair.half.grad is not None]
        widen_gradients(fresh)
        if any((grad := pair.master.grad) is not None and not grad.sum().isfinite() for pair in fresh):
            self.opt.zero_grad()
            raise NonFiniteError(
                "The half-precision gradients are not finite, so no step was taken. Train with learn.fit, or let "
                "learnkit.precision.MixedTraining scale the loss in your own loop."
            )

    def _after_step(self, *call: Any) -> None:
        if self.gradients.pairs:
            stepped, self._stepping = self._stepping, []
            copy_grouped((pair.half, pair.master) for pair in stepped)
            for pair in stepped:
                pair.note_edits()
            if (managed := self.managed) is not None:
                managed.edits.steps += 1
                managed.edits.mark(managed.pairs)


def link(opt: Optimizer, model: nn.Module) -> OptimizerLink:
    """Tie `opt` to `model`, once. Any half weight that it holds is exchanged for its master."""
    master_of: dict[Tensor, Tensor] = {pair.half: pair.master for pair in pairs_of(model)}
    for group in opt.param_groups:
        group["params"][:] = [master_of.get(p, p) for p in group["params"]]
    found: OptimizerLink = vars(opt).get("_learnkit") or OptimizerLink(opt, model)
    if found.gradients.model is not model:
        found.gradients = Gradients(model, opt)
    return found


@contextmanager
def managing(opt: Optimizer, gradients: Gradients) -> Iterator[None]:
    """Inside, `gradients` feeds `opt`. Any other optimizer of the model's weights, as in a GAN, is linked too."""

    def link_if_ours(other: Optimizer, *call: Any) -> None:
        if "_learnkit" not in vars(other):
            ours = {p for pair in gradients.pairs for p in (pair.half, pair.master)}
            if not ours.isdisjoint(params_of(other)):
                link(other, gradients.model)

    own = link(opt, gradients.model)
    with register_optimizer_step_pre_hook(link_if_ours):
        try:
            own.managed = gradients
            gradients.begin()
            yield
        finally:
            own.managed = None
            gradients.end()
