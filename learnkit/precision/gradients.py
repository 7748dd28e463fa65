"""Carry gradients from the half weights to the masters, and updates back."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit.precision.convert import Record, masters, pairs_of
from learnkit.precision.pair import Pair, copy_grouped
from learnkit.precision.scaler import NonFiniteError
from learnkit.torch_private import add_each, scale_and_check


class Gradients:
    """Around each backward pass: `set_aside`, then `collect`, then `keep` or `drop`.

    Between passes the masters hold true fp32 gradients, so a batch that overflows costs nothing but itself.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.params = model, masters(model)
        self.held: dict[Tensor, Tensor] = {}
        self._pairs: list[Pair] = []
        self._installs = -1

    @property
    def pairs(self) -> list[Pair]:
        """The largest first."""
        if self._installs != Record.installs:
            self._pairs = sorted(pairs_of(self.model), key=lambda pair: -pair.master.numel())
            self._installs = Record.installs
        return self._pairs

    def adopt_edits(self, unmarked: bool = False) -> list[Tensor | bool]:
        """Take in edits to the weights. Those made through `.data` are `unmarked`, and cost a pass to find."""
        return [pair.adopt() for pair in self.pairs if pair.edited or (unmarked and pair.half.requires_grad)]

    def begin(self) -> None:
        """Bring the masters that are to be trained to the device."""
        for pair in self.pairs:
            if pair.half.requires_grad:
                pair.in_training = True
                pair.unpark()

    def end(self) -> None:
        self.held = {}
        self.drop()
        self.adopt_edits()
        for pair in self.pairs:
            pair.in_training = False
            pair.park()

    def set_aside(self) -> None:
        """Clear the way for a backward pass, keeping the gradients of earlier ones."""
        for pair in self.pairs:
            if pair.shares_grad and pair.half.grad is None:  # Cleared through the model.
                pair.master.grad = None
            pair.half.grad, pair.shares_grad = None, False
        for p in self.params:
            if p.grad is not None:
                self.held[p], p.grad = p.grad, None

    def collect(self, scale: float, alarm: Tensor) -> None:
        """Give the masters the new gradients, unscaled, and set `alarm` to 1 if any is not finite."""
        for chunk in _shrinking_chunks([pair for pair in self.pairs if pair.half.grad is not None]):
            _widen_gradients(chunk)
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for p in self.params:
            if (grad := p.grad) is not None:
                if grad.is_sparse:
                    grad = p.grad = grad.coalesce()
                    grad = grad.values()
                grad = torch.view_as_real(grad) if grad.is_complex() else grad
                groups[grad.device, grad.dtype].append(grad)
        for (device, _), grads in groups.items():
            found = alarm.to(device)
            scale_and_check(grads, torch.full_like(found, 1 / scale), found)
            if found is not alarm:
                alarm.copy_(found)

    def keep(self) -> None:
        """Add the earlier gradients to the new ones."""
        both = [(p.grad, held) for p, held in self.held.items() if p.grad is not None]
        add_each([new for new, _ in both], [held for _, held in both])
        self._hand_back()

    def drop(self) -> None:
        """Forget the new gradients."""
        for p in self.params:
            p.grad = None
        for pair in self.pairs:
            pair.half.grad, pair.shares_grad = None, False
        self._hand_back()

    def _hand_back(self) -> None:
        for p, held in self.held.items():
            if p.grad is None:
                p.grad = held
        self.held = {}


def _shrinking_chunks(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Each chunk is half of what is left, so that half and fp32 gradients never take more room than fp32 alone."""
    left = total = sum(pair.master.numel() for pair in pairs)
    chunk: list[Pair] = []
    size = 0
    for pair in pairs:
        if chunk and size + pair.master.numel() > max(left // 2, total // 20, 2**16):
            yield chunk
            chunk, left, size = [], left - size, 0
        chunk.append(pair)
        size += pair.master.numel()
    yield chunk


def _widen_gradients(pairs: list[Pair]) -> None:
    dense = []
    for pair in pairs:
        pair.unpark()
        grad, master = pair.half.grad, pair.master
        assert grad is not None
        if grad.is_sparse or master.grad is not None:  # The second: a model that kept the original parameter too.
            master.grad, pair.half.grad = grad.float() if master.grad is None else master.grad + grad, None
        else:
            # Fused optimizers ignore strides, so the gradient must match the master's.
            dense.append((pair, grad, torch.empty_like(master)))
    copy_grouped((wide, grad) for _, grad, wide in dense)
    for pair, grad, wide in dense:
        grad.data = wide
        pair.master.grad, pair.shares_grad = grad, True


class OptimizerLink:
    """Makes an optimizer that holds the masters train the half model, also when it is stepped by hand."""

    def __init__(self, opt: Optimizer, model: nn.Module) -> None:
        self.opt, self.gradients = opt, Gradients(model)
        self.managed: Gradients | None = None  # Set while a training loop collects the gradients itself.
        opt.register_step_pre_hook(self._before_step)
        opt.register_step_post_hook(self._after_step)
        vars(opt).update(zero_grad=self._zero_grad, _learnkit=self)

    def _zero_grad(self, set_to_none: bool = True) -> None:
        type(self.opt).zero_grad(self.opt, set_to_none)
        own = {p for group in self.opt.param_groups for p in group["params"]}
        for pair in self.gradients.pairs:
            if pair.master in own:
                pair.half.grad, pair.shares_grad = None, False

    def _before_step(self, *call: Any) -> None:
        if not (pairs := self.gradients.pairs):
            return
        if self.managed is None:
            self._collect_by_hand(pairs)
        else:
            self.gradients.adopt_edits()
        for pair in pairs:
            if pair.master.grad is not None:
                pair.trust_master()

    def _collect_by_hand(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            pair.adopt()
            if pair.shares_grad:
                pair.master.grad = None
        fresh = [pair for pair in pairs if pair.half.grad is not None]
        _widen_gradients(fresh)
        if any((grad := pair.master.grad) is not None and not grad.sum().isfinite() for pair in fresh):
            self.opt.zero_grad()
            raise NonFiniteError(
                "The half-precision gradients are not finite, so no step was taken. Train with learn.fit, or let "
                "learnkit.precision.MixedTraining scale the loss in your own loop."
            )

    def _after_step(self, *call: Any) -> None:
        if stepped := [pair for pair in self.gradients.pairs if pair.master.grad is not None]:
            copy_grouped((pair.half, pair.master) for pair in stepped)
            for pair in stepped:
                pair.note_edits()


def link(opt: Optimizer, model: nn.Module) -> OptimizerLink:
    """Tie `opt` to `model`, once. Any half weight that it holds is exchanged for its master."""
    master_of: dict[Tensor, Tensor] = {pair.half: pair.master for pair in pairs_of(model)}
    for group in opt.param_groups:
        group["params"][:] = [master_of.get(p, p) for p in group["params"]]
    found: OptimizerLink = vars(opt).get("_learnkit") or OptimizerLink(opt, model)
    if found.gradients.model is not model:
        found.gradients = Gradients(model)
    return found
