"""A backward pass at the loss scale, which leaves true fp32 gradients like any other."""

import math
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from learnkit._utils.shards import local
from learnkit._utils.torch_private import (
    backward,
    scale_and_check,
    scale_each,
)
from learnkit.state.gradients import GradientsAside, graph_leaves

TINY = 1e-12  # Its square is still above zero in fp32.

_kind = attrgetter("__class__", "layout", "dtype", "device")


def unscale(grads: list[Tensor], inverse_scale: Tensor, found_inf: Tensor) -> Tensor:
    """Multiply the gradients by `inverse_scale`. Sets `found_inf` to 1 if any is not finite, and returns it."""
    if set(map(_kind, grads)) == {(Tensor, torch.strided, torch.float32, found_inf.device)}:
        scale_and_check(grads, inverse_scale, found_inf)
        return found_inf
    groups: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for grad in map(local, grads):
        if grad.is_sparse:
            grad.data = grad.coalesce()
            grad = grad.values()
        grad = torch.view_as_real(grad) if grad.is_complex() else grad
        groups[_kind(grad)].append(grad.data)
    for (*_, dtype, device), group in groups.items():
        found = found_inf.to(device)
        if dtype is torch.bfloat16:  # CUDA's kernel refuses it.
            scale_each(group, inverse_scale.to(device))
            found.masked_fill_(~torch.stack([grad.isfinite().all() for grad in group]).all(), 1)
        else:
            scale_and_check(group, inverse_scale.to(device), found)
        if found is not found_inf:
            found_inf.copy_(found)
    return found_inf


def any_not_finite(grads: Iterable[Tensor], device: torch.device) -> Tensor:
    """1 or 0, on the device. Autograd sees no edit of the gradients."""
    return unscale([grad.data for grad in grads], torch.ones((), device=device), torch.zeros((), device=device))


class ScaledBackward:
    """`run`, once or for each micro-batch, then read `found_inf`, then `keep` or `drop`."""

    def __init__(self, params: Iterable[Tensor], device: torch.device) -> None:
        self.params, self.device = list(dict.fromkeys(params)), device
        self.reaches_others = False  # A pass has reached more than `params`: a callback's own head, or an input.
        self._aside = GradientsAside(())
        self._found_inf: Tensor | None = None
        self._zero: Tensor | None = None
        self._scale, self._inverse_scale = 1.0, torch.ones((), device=device)

    def run(
        self,
        loss: Tensor,
        scale: float,
        retain_graph: bool = False,
        inputs: list[Tensor] | None = None,
        search: bool = True,
    ) -> None:
        """search: for other leaves in the graph, which takes a twentieth of a small model's step."""
        leaves = self.params
        if search or self.reaches_others:
            leaves = list(dict.fromkeys((*leaves, *graph_leaves(loss))))
            self.reaches_others |= len(leaves) > len(self.params)
        if self._aside.leaves:  # This pass adds to one that has not been checked, at the same scale.
            self._aside.extend(leaves)
            return backward(loss, self._scale, retain_graph, inputs)
        self._aside, self._found_inf = GradientsAside(leaves), None
        if scale != self._scale:
            self._scale, self._inverse_scale = scale, torch.full_like(self._inverse_scale, 1 / scale)
        backward(loss, scale, retain_graph, inputs)

    @property
    def is_final(self) -> bool:
        """Whether the gradients after `found_inf` are already what `keep` will leave."""
        return self._aside.is_empty()

    def found_inf(self) -> Tensor:
        """Unscale the new gradients. 1 if any gradient is not finite, those of a callback's own passes included."""
        aside = self._aside
        if self._found_inf is None or not aside.leaves:
            earlier = aside.earlier.values()
            found = any_not_finite(earlier, self.device) if earlier else self._take_zero()
            self._found_inf = unscale(aside.new(), self._inverse_scale, found)
        return self._found_inf

    def found_none(self) -> None:
        """The host has read that `found_inf` is 0, so the next pass can start from it."""
        self._zero = self._found_inf

    def _take_zero(self) -> Tensor:
        zero, self._zero = self._zero, None
        return torch.zeros((), device=self.device) if zero is None else zero

    def peak(self) -> float:
        """The largest of the new gradients, after `found_inf`."""
        grads = [grad.values() if grad.is_sparse else grad for grad in map(local, self._aside.new())]
        return float(get_total_norm([grad for grad in grads if grad.numel()], math.inf))

    def keep(self) -> None:
        self._aside.keep()

    def keep_finite(self) -> None:
        """For code that goes on to use gradients which will be thrown away. It may divide by their norm."""
        for grad in map(local, self._aside.new()):
            values = grad.values() if grad.is_sparse else grad
            (torch.view_as_real(values) if values.is_complex() else values).nan_to_num_(TINY, TINY, -TINY)
        self.keep()

    def drop(self) -> None:
        if self._aside.leaves:
            self._aside.drop()
