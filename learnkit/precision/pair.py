"""An fp32 master weight and the half copy that stands in for it inside the model."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import copy_each, edits, gradient_hook_table
from learnkit.precision.hooks import run_hooks


class Pair:
    """`master` is the model's original parameter, which optimizers hold. `half` is what the model computes with."""

    def __init__(self, master: nn.Parameter, dtype: torch.dtype, channels_last: bool) -> None:
        self.master = master
        self.channels_last = channels_last
        self.half = nn.Parameter(self._rounded(dtype, master.device), master.requires_grad)
        self.dtype = dtype
        self.in_training = False
        self.wide = False  # The stand-in has the master's own values.
        self.shares_grad = False  # Both hold the same fp32 gradient, so that clipping either is clipping both.
        vars(self.half).update(vars(master))
        if gradient_hook_table(master):
            self.half.register_hook(partial(_run_masters_hooks, master))  # type: ignore[no-untyped-call]
        self.note_edits()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, shares_grad=False, in_training=False)
        self.note_edits()

    def note_edits(self) -> None:
        self.seen = edits(self.master), edits(self.half)

    def trust_master(self) -> None:
        """Count the master as edited. A fused step leaves no mark, and may be cut off before the half is refreshed."""
        self.seen = -1, self.seen[1]

    @property
    def edited(self) -> bool:
        return self.seen != (edits(self.master), edits(self.half))

    @torch.no_grad()
    def adopt(self) -> None:
        """Take into the master whatever was done to the half weight."""
        master, half = self.master, self.half
        master.requires_grad_(half.requires_grad)
        if self.wide:
            master.data = half.data.float()
        elif edits(master) != self.seen[0] and edits(half) == self.seen[1]:
            half.copy_(master)
        elif half.shape != master.shape or half.dtype != self.dtype:
            master.data = half.data.float()
            half.data = self._rounded(self.dtype, half.device)
        else:
            shown = half.to(master.device)
            torch.where(shown == master.to(self.dtype), master.data, shown, out=master.data)
        self.note_edits()

    def follow(self, channels_last: bool) -> None:
        """Make the half weight the rounded master again, on its device and whatever has become of it."""
        master, half = self.master, self.half
        self.wide = self.wide and not master.requires_grad
        reordered = channels_last != self.channels_last or (not channels_last and half.stride() != master.stride())
        self.channels_last = channels_last
        if self.wide:
            half.data = master.data
        elif reordered or (half.shape, half.device, half.dtype) != (master.shape, master.device, self.dtype):
            half.data, half.grad, self.shares_grad = self._rounded(self.dtype, master.device), None, False
        else:
            half.data.copy_(master.data)
        half.requires_grad_(master.requires_grad)
        self.note_edits()

    def stay_wide(self) -> None:
        """For a frozen weight that code edits. Autocast still has it compute in half."""
        self.unpark()
        self.wide, self.half.data = True, self.master.data

    def follow_cleared_grad(self) -> None:
        """A gradient that was cleared through the model is cleared for the optimizer too."""
        if self.shares_grad and self.half.grad is None:
            self.master.grad, self.shares_grad = None, False

    def park(self) -> None:
        """Let a master that is not being trained wait in host memory. On MPS that is the same memory."""
        if self.master.is_cuda and self.master.grad is None and not (self.in_training or self.wide):
            self.master.data = self.master.data.cpu()

    def unpark(self) -> None:
        if self.master.device != self.half.device:
            self.master.data = self.master.data.to(self.half.device)

    def _rounded(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        return self.master.data.to(device, dtype, memory_format=layout)


def _run_masters_hooks(master: Tensor, grad: Tensor) -> Tensor:
    return run_hooks((gradient_hook_table(master) or {}).values(), grad.float()).to(grad.dtype)


def copy_grouped(copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each `(target, source)`, in groups that a GPU can copy with one kernel each."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in copies:
        targets, sources = groups[target.dtype, target.stride() == source.stride()]
        targets.append(target)
        sources.append(source)
    with torch.no_grad():
        for targets, sources in groups.values():
            copy_each(targets, sources)
