"""The processes that train together. One process alone is a world that does nothing, so callers need no branches."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from learnkit._utils.signals import a_signal_waits
from learnkit.data import Loader

T = TypeVar("T")


class World:
    """`gather`, `largest` and `shard` must be called by every process."""

    rank, size = 0, 1

    def gather(self, value: T, topic: str = "") -> list[T]:
        """Every process's `value`, by rank. It is an error if their `topic`s differ."""
        return [value]

    def largest(self, values: Tensor) -> Tensor:
        """The elementwise maximum over the processes, for the host to read."""
        return values

    def once(self, name: str, work: Callable[[], T]) -> T:
        """The first process does `work`, such as writing a file. Any other that asks for `name` waits for it."""
        return work()

    def is_signalled(self) -> bool:
        """Whether any process has deferred Ctrl-C or SIGTERM. Several learn that before each backward pass."""
        return a_signal_waits()

    def shard(self, dl: Loader, training: bool) -> Loader:
        """This process's part of a loader."""
        return dl
