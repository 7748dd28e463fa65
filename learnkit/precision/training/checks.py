"""What is checked after a half training batch: its gradients, its loss, its inputs' sizes, and what it wrote."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from learnkit._utils.tree import stacked
from learnkit.precision.audit.input_range import Ranges, as_ranges
from learnkit.state.modules import own_attributes, state_tensors
from learnkit.state.snapshot import Snapshot

Place = tuple[nn.Module, str]

_ZERO = (0.0, 0.0)
_FINITE = (torch.finfo().min, torch.finfo().max)


class CheckResults(NamedTuple):
    overflow: bool
    bad_loss: bool
    bad_state: bool
    input_ranges: Ranges


class StepChecks:
    """The few numbers that tell whether a batch is accepted. They stay on the device until one read takes them.

    found_inf: 1 if a gradient is not finite. state: what the pass wrote. input_ends: from `input_range.measure`.
    excesses: the assert guard's. Any but 0 counts as a bad loss.
    """

    def __init__(
        self, found_inf: Tensor, loss: Tensor, state: list[Tensor], input_ends: list[Tensor], excesses: list[Tensor]
    ) -> None:
        self.n_inputs, self._n_excesses = len(input_ends) // 2, len(excesses)
        largest_state = get_total_norm(state, math.inf) if state else found_inf
        self._numbers = stacked([found_inf, loss.detach(), largest_state, *excesses, *input_ends])

    def read(self) -> CheckResults:
        overflow, loss, state, *rest = self._numbers.tolist()
        bad_loss, ends = not math.isfinite(loss) or any(rest[: self._n_excesses]), rest[self._n_excesses :]
        return CheckResults(bool(overflow), bad_loss, not math.isfinite(state), as_ranges(ends))

    def skip_step_flag(self, input_limits: Ranges) -> Tensor:
        """On the device: 0 if all is finite and the inputs are within their limits, and else 1."""
        limits = [_ZERO, _FINITE, _FINITE, *[_ZERO] * self._n_excesses]
        for least, most in input_limits:
            limits += [(least, math.inf), (-math.inf, most)]
        numbers = self._numbers.float()
        return numbers.clamp(*_on_device(tuple(limits), numbers.device)).ne_(numbers).amax()


@lru_cache(maxsize=4)
def _on_device(limits: tuple[tuple[float, float], ...], device: torch.device) -> tuple[Tensor, ...]:
    return torch.tensor(limits, dtype=torch.float32, device=device).T.contiguous().unbind()


class ForwardState:
    """The buffers and attributes that a forward pass may write: saved before each batch, and checked after it.

    Most passes change values and replace no object. The modules are walked only after one that does.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.has_new_bool = False  # At the latest `save`. It may switch on a branch that no audit has seen.
        self._never_finite: set[Place] = set()  # Such as masks.
        self._snapshot: Snapshot | None = None
        self._tensors: list[Tensor] | None = None  # None if the modules must be walked again.
        self._was_same = False  # The latest pass replaced no object.
        self._bools: set[tuple[nn.Module, str, bool]] = set()  # Each value that a bool attribute has had.

    def save(self, is_untouched: bool) -> None:
        """is_untouched: no object was replaced since `tensors` was last called."""
        self.has_new_bool, is_known, self._was_same = False, is_untouched and self._was_same, False
        if self.modules and (self._snapshot is None or self._tensors is None or not self._snapshot.retake(is_known)):
            self.note_bools()
            self._snapshot, self._tensors = Snapshot().add_forward_state(self.modules), list(self._places().values())

    def restore(self) -> None:
        if self._snapshot is not None:
            self._snapshot.restore()

    def tensors(self) -> list[Tensor]:
        """The buffers and attributes that should be finite."""
        self._was_same = self._snapshot is not None and self._snapshot.holds_same_objects()
        if self._tensors is not None and self._was_same:
            return self._tensors
        return list(self._places().values())

    def not_finite(self) -> set[Place]:
        return {place for place, t in self._places().items() if not t.isfinite().all()}

    def ignore(self, places: set[Place]) -> None:
        """These are not finite in fp32 either."""
        if places:
            self._never_finite |= places
            self._tensors = None

    def note_bools(self) -> None:
        bools = {(m, key, v) for m in self.modules for key, v in own_attributes(m).items() if type(v) is bool}
        self.has_new_bool = not bools <= self._bools
        self._bools |= bools

    def _places(self) -> dict[Place, Tensor]:
        found = {(module, key): t for module in self.modules for key, t in state_tensors(module).items()}
        return {place: t for place, t in found.items() if place not in self._never_finite}
