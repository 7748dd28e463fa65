"""Make all ranks agree that Ctrl-C or SIGTERM has arrived, so that they save a checkpoint together."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from learnkit._utils.signals import DeferredSignals
from learnkit.engine.world import World

POLL_SECONDS, POLL_BATCHES = 1.0, 50  # Ranks ask each other for signals after whichever of these comes first.

_deferring: list["Preemption"] = []


def _leave_process_group() -> None:
    """torchrun signals a whole process group, but a loader's workers must last until the ranks have all saved."""
    if _deferring:
        os.setpgid(0, 0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_process_group)


class Preemption:
    """Defers those signals until a checkpoint is written."""

    def __init__(self, world: World) -> None:
        self.world, self.signals = world, DeferredSignals(signal.SIGINT, signal.SIGTERM)
        self._due, self._batches, self._polled = 1, 0, time.perf_counter()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            if self.world.size > 1:
                _deferring.append(self)
            with self.signals.deferring():
                yield
        finally:
            if self in _deferring:
                _deferring.remove(self)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0."""
        return max(self.world.gather(self.signals.received))

    def poll(self) -> int:
        """Like `agreed`, but several ranks check only occasionally, since the collective synchronizes them."""
        if self.world.size == 1:
            return self.signals.received
        self._batches += 1
        if self._batches < self._due:
            return 0
        answers = self.world.gather((self.signals.received, (time.perf_counter() - self._polled) / self._batches))
        number, seconds_per_batch = map(max, zip(*answers, strict=True))
        self._due = 1 if number else min(int(POLL_SECONDS / max(seconds_per_batch, 1e-9)), POLL_BATCHES)
        self._batches, self._polled = 0, time.perf_counter()
        return int(number)
