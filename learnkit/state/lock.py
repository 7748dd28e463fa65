"""The lock with which threads share a model: many can read it, and one that changes it has exclusive access."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, get_ident
from typing import Any


class ModelLock:
    """A reentrant readers-writer lock. A reader may start to write, and goes on reading afterwards.

    Another writer may get its turn first, so a reader must look at the model again once it writes.
    """

    def __init__(self) -> None:
        self._changed = Condition()
        self._readers: set[int] = set()
        self._waiting: set[int] = set()  # To write. New readers wait behind them.
        self._writer: int | None = None
        self.has_met_threads = False  # Two threads have wanted the model at the same time.

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelLock, ()

    def is_held(self) -> bool:
        """Whether the calling thread is reading or writing."""
        return (me := get_ident()) in self._readers or self._writer == me

    @contextmanager
    def reading(self) -> Iterator[None]:
        if self.is_held():
            yield
            return
        try:
            with self._changed:
                self.has_met_threads |= bool(self._readers or self._writer)
                self._changed.wait_for(lambda: self._writer is None and not self._waiting)
                self._readers.add(get_ident())
            yield
        finally:
            with self._changed:
                self._readers.discard(get_ident())
                self._changed.notify_all()

    @contextmanager
    def writing(self, wait: bool = True) -> Iterator[bool]:
        """Yields whether the thread has the model to itself, which without `wait` it has only if no other is there."""
        me = get_ident()
        if self._writer == me:
            yield True
            return
        try:
            with self._changed:
                if wait or (self._writer is None and self._readers <= {me}):
                    self._waiting.add(me)
                    self._changed.wait_for(lambda: self._writer is None and self._readers <= self._waiting)
                    self._writer = me
            yield self._writer == me
        finally:
            with self._changed:
                self._waiting.discard(me)
                self._writer = None if self._writer == me else self._writer
                self._changed.notify_all()
