"""The GPU memory that data may take, which it gives up when anything else runs out."""

from collections import Counter
from typing import Any
from weakref import WeakSet

import torch

from learnkit._utils.memory import caches


class GpuCache:
    """What one loader keeps on each GPU. All loaders together keep to a share of the memory that is otherwise free."""

    def __init__(self) -> None:
        self.kept: dict[torch.device, Any] = {}
        self.nbytes: Counter[torch.device] = Counter()
        self.is_open = True
        """False once it is full or has been released, until the next pass over the data."""
        self.releases = 0
        """Each halves the share, so that a model which needs the memory does not run out again every epoch."""
        self._share = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuCache, ()

    def start_pass(self, share: float) -> None:
        if share < self._share:
            self.empty()
        self._share, self.is_open = share, True

    def has_room(self, nbytes: int, device: torch.device) -> bool:
        if self.is_open:
            held = sum(cache.nbytes[device] for cache in list(caches) if isinstance(cache, GpuCache))
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
            self.is_open = held + nbytes <= self._share / 2**self.releases * (free + held)
        return self.is_open

    def count(self, nbytes: int, device: torch.device) -> None:
        """Note that this much more is kept, or less."""
        self.nbytes[device] += nbytes
        if self.nbytes[device]:
            caches.add(self)

    def release(self) -> bool:
        held = any(self.nbytes.values())
        self.empty()
        self.releases += held
        return held

    def empty(self) -> None:
        self.kept, self.nbytes, self.is_open = {}, Counter(), False
        caches.discard(self)


class GpuCaches(WeakSet[GpuCache]):
    """Those that the loaders of a DataLoaders, and of its views, have used."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuCaches, ()

    def empty(self) -> None:
        for cache in self:
            cache.empty()

    def restore_shares(self) -> None:
        for cache in self:
            cache.releases = 0
