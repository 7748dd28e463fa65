"""GPU memory that is held only for speed, and is given up when something else runs out."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch

T = TypeVar("T")


class Cache(Protocol):
    """CUDA graphs, or a dataset on the device."""

    def release(self) -> bool:
        """Free the device's memory, and go on without it. Returns whether any was held."""


caches: WeakSet[Cache] = WeakSet()


def release_caches() -> bool:
    """After an out-of-memory error. Returns whether anything was freed, so that another try may succeed."""
    released = [cache.release() for cache in list(caches)]
    return any(released)


def giving_way(make: Callable[..., T], *args: Any) -> T:
    """`make(*args)`; and once more if it ran out of GPU memory of which a cache held some."""
    try:
        return make(*args)
    except torch.OutOfMemoryError:
        if not release_caches():
            raise
    return make(*args)  # Outside the handler, whose traceback holds the first try's tensors.


def make_room(n_bytes: int, device: torch.device) -> None:
    """Release the caches unless this much is free: ahead of work that cannot be tried again, as an optimizer's step."""
    if caches and torch.cuda.mem_get_info(device)[0] < n_bytes:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < n_bytes:
            release_caches()
