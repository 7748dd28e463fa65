"""How the ranks of a job agree on a batch's flags and on their pins. With one process this does nothing."""

from collections import ChainMap
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from learnkit.precision.audit.search import Findings, announce, merged
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.record import record

T = TypeVar("T")


class Collectives(Protocol):
    size: int

    def gather(self, value: T, topic: str = "") -> list[T]: ...

    def largest(self, values: Tensor) -> Tensor: ...


class Ranks:
    def __init__(self, model: nn.Module, world: Collectives) -> None:
        self.model, self.world = model, world
        self._agreed_at = -1  # `Record.pin_changes` when the ranks last compared their pins.

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. The same collective finds ranks that have new pins, and shares them."""
        if self.world.size == 1:
            return list(flags)
        has_new_pins = self._agreed_at != record(self.model).pin_changes
        own = torch.tensor([*flags, has_new_pins], dtype=torch.float32, device="cpu")
        *found, new_pins = self.world.largest(own).bool().tolist()
        if new_pins:
            self.agree(Findings())
        return found

    def agree(self, own: Findings) -> Findings:
        """Give every rank the pins that any has, and merge their findings."""
        if self.world.size == 1:
            return own
        root, before = record(self.model), pins_of(self.model)
        found, pins, inferred = zip(*self.world.gather((own, before, root.inference_batches)), strict=True)
        if (joined := dict(ChainMap(*pins))) != before:
            set_pins(self.model, joined)
            announce(self.model, {name: reason for name, reason in joined.items() if name not in before})
        root.inference_batches, self._agreed_at = max(inferred), root.pin_changes
        return merged(found)
