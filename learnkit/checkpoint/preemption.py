"""Hold Ctrl-C and SIGTERM back until the state of a fit can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from learnkit.engine.world import World

POLL, MOST_BATCHES = 1.0, 50  # How often several processes ask each other for signals: in seconds, and at least.

_shielding: list["Interrupts"] = []


def _leave_process_group() -> None:
    """torchrun signals a whole process group, but a loader's workers must last until the processes have all saved."""
    if _shielding:
        os.setpgid(0, 0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_process_group)


class Interrupts:
    def __init__(self, world: World) -> None:
        self.world = world
        self.received = 0  # The number of the signal that waits.
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._due, self._batches, self._polled = 1, 0, time.perf_counter()

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                        self._handlers[number] = handler
                        signal.signal(number, self._receive)
            if self.world.size > 1:
                _shielding.append(self)
            yield
        finally:
            if self in _shielding:
                _shielding.remove(self)
            while self._handlers:
                signal.signal(*self._handlers.popitem())

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker, which must outlive Ctrl-C but not `terminate()`.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self.received and number == signal.SIGINT:
            self.deliver(number)
        else:
            self.received = number
            # The signal may end a loader's workers too, at which torch would raise wherever the step then is.
            if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
                self._handlers.setdefault(signal.SIGCHLD, handler)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def agreed(self) -> int:
        """The signal that any of the processes has received, or 0."""
        return max(self.world.gather(self.received))

    def after_batch(self) -> int:
        """As `agreed`, but several processes ask only now and then, since asking makes each wait for its device."""
        if self.world.size == 1:
            return self.received
        self._batches += 1
        if self._batches < self._due:
            return 0
        answers = self.world.gather((self.received, (time.perf_counter() - self._polled) / self._batches))
        number, pace = map(max, zip(*answers, strict=True))
        self._due = 1 if number else min(int(POLL / max(pace, 1e-9)), MOST_BATCHES)
        self._batches, self._polled = 0, time.perf_counter()
        return int(number)

    def deliver(self, number: int) -> None:
        """Do what the signal would have done. This returns only if the user's own handler does."""
        self.received = 0
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
