"""The few numbers that tell whether a training batch counts. They stay on the device until one read takes them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from learnkit.precision.audit.input_range import Ranges, as_ranges, measure

_FINITE = (torch.finfo().min, torch.finfo().max)


@dataclass
class Values:
    overflow: bool
    bad_loss: bool
    bad_state: bool
    input_ranges: Ranges


class Readings:
    """found_inf: 1 if a gradient is not finite. state: what the pass wrote."""

    def __init__(self, found_inf: Tensor, loss: Tensor, state: list[Tensor], inputs: Any) -> None:
        device = found_inf.device
        input_ends = measure(inputs, device)
        self.n_inputs = len(input_ends) // 2
        largest_state = get_total_norm(state, math.inf).to(device) if state else found_inf
        loss = loss.detach() if loss.device == device else loss.detach().to(device)
        self._numbers = torch.stack([found_inf, loss, largest_state, *input_ends])

    def read(self) -> Values:
        overflow, loss, state, *ends = self._numbers.tolist()
        return Values(bool(overflow), not math.isfinite(loss), not math.isfinite(state), as_ranges(ends))

    def alarm(self, input_limits: Ranges) -> Tensor:
        """On the device: 0 if all is finite and the inputs are within their limits, and else 1."""
        limits = [(0.0, 0.0), _FINITE, _FINITE]
        for least, most in input_limits:
            limits += [(least, math.inf), (-math.inf, most)]
        numbers = self._numbers.float()
        return numbers.clamp(*_on_device(tuple(limits), numbers.device)).ne_(numbers).amax()


@lru_cache(maxsize=4)
def _on_device(limits: tuple[tuple[float, float], ...], device: torch.device) -> tuple[Tensor, ...]:
    return torch.tensor(limits, dtype=torch.float32, device=device).T.contiguous().unbind()
