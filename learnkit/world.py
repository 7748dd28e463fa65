"""The processes that train together. One process alone is a world that does nothing, so callers need no branches."""

from typing import TypeVar

from torch import Tensor

from learnkit.data import Loader

T = TypeVar("T")


class World:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        return [value]

    def largest(self, values: Tensor) -> Tensor:
        """The elementwise maximum over the processes."""
        return values

    def shard(self, dl: Loader, training: bool) -> Loader:
        """This process's part of a loader."""
        return dl
