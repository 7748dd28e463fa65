"""Carry gradients from the half weights to the masters."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.torch_private import add_each, scale_and_check
from learnkit.precision.convert import Record, masters, pairs_of, params_of
from learnkit.precision.edits import Edits
from learnkit.precision.hooks import SuspendedHooks, run_hooks
from learnkit.precision.pair import Pair, copy_grouped


class Gradients:
    """Around each backward pass: `set_aside`, then `collect`, then `keep` or `drop`.

    Between passes the masters hold true fp32 gradients, so a batch that overflows costs nothing but itself.
    """

    def __init__(self, model: nn.Module, opt: Optimizer, edits: Edits | None = None) -> None:
        self.model, self.edits = model, edits or Edits()
        # The optimizer may hold more than the model does, such as a loss's own parameters.
        self.params = list(dict.fromkeys([*masters(model), *params_of(opt)]))
        self.held: dict[Tensor, Tensor] = {}
        self._hooks = SuspendedHooks(())
        self._pairs: list[Pair] = []
        self._installs, self._training = -1, False

    @property
    def pairs(self) -> list[Pair]:
        """The largest first."""
        if self._installs != Record.installs:
            self._pairs = sorted(pairs_of(self.model), key=lambda pair: -pair.master.numel())
            self._installs = Record.installs
            for pair in self._pairs:
                if self._training and pair.half.requires_grad:
                    pair.in_training = True
                    pair.unpark()
        return self._pairs

    def adopt_marked_edits(self) -> None:
        for pair in self.pairs:
            if pair.edited:
                pair.adopt()

    def begin(self) -> None:
        """Bring the masters that are to be trained to the device."""
        self._installs, self._training = -1, True
        self.edits.mark(self.pairs)

    def end(self) -> None:
        self.held, self._training = {}, False
        self.drop()
        self.adopt_marked_edits()
        for pair in self.pairs:
            pair.in_training = False
            pair.park()

    def release(self) -> None:
        """Let go of the gradients that a step has used, which the stand-ins still refer to."""
        for pair in self.pairs:
            if pair.master.grad is None:
                pair.half.grad, pair.shares_grad = None, False

    def set_aside(self) -> None:
        """Clear the way for a backward pass, keeping the gradients of earlier ones."""
        self.adopt_marked_edits()
        for pair in self.pairs:
            pair.follow_cleared_grad()
            pair.half.grad, pair.shares_grad = None, False
        for p in self.params:
            if p.grad is not None:
                self.held[p], p.grad = p.grad, None
        self._hooks = SuspendedHooks([*(pair.half for pair in self.pairs), *self.params])

    def collect(self, scale: float, alarm: Tensor) -> None:
        """Give the masters the new gradients, unscaled, and set `alarm` to 1 if any is not finite."""
        for chunk in _shrinking_chunks([pair for pair in self.pairs if pair.half.grad is not None]):
            widen_gradients(chunk)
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
        """Run the parameters' hooks on the new gradients, and add the earlier ones."""
        if self._hooks.hooks:
            self._run_hooks()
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

    def _run_hooks(self) -> None:
        master_of: dict[Tensor, Tensor] = {pair.half: pair.master for pair in self.pairs}
        for p, hooks in self._hooks.hooks.items():
            if (grad := master_of.get(p, p).grad) is not None:
                # The hook by which a stand-in calls its master's finds none now, so each runs once.
                grad.copy_(run_hooks(hooks.values(), grad))

    def _hand_back(self) -> None:
        self._hooks.resume()
        for p, held in self.held.items():
            if p.grad is None:
                p.data = p.data.to(held.device)  # A pin that was taken back has sent the master to the host.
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


def widen_gradients(pairs: list[Pair]) -> None:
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
