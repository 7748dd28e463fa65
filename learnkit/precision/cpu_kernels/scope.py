"""torch has one table of kernels for all threads. learnkit's act only for a thread that is doing half work."""

import threading
from dataclasses import dataclass
from weakref import WeakSet


@dataclass(eq=False)
class Hold:
    """While this lives, the kernels are registered, and act for the thread that made it.

    Unlike a count of entries, that cannot be put out of step by Ctrl-C or by a backward pass that raises.
    """

    registrations: list[object]

    def __post_init__(self) -> None:
        _thread.holds.add(self)

    def release(self) -> None:
        _thread.holds.discard(self)
        self.registrations = []


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.holds: WeakSet[Hold] = WeakSet()


_thread = _ThisThread()


def in_half_work() -> bool:
    return bool(_thread.holds)
