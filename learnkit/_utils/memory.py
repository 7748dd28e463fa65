"""GPU memory that is held only for speed, and is given up when something else runs out."""

from typing import Protocol
from weakref import WeakSet


class Cache(Protocol):
    """CUDA graphs, or a dataset on the device."""

    def release(self) -> bool:
        """Free the device's memory, and go on without it. Returns whether any was held."""


caches: WeakSet[Cache] = WeakSet()


def release_caches() -> bool:
    """After an out-of-memory error. Returns whether anything was freed, so that another try may succeed."""
    released = [cache.release() for cache in list(caches)]
    return any(released)
