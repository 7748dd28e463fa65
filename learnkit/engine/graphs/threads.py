"""A capture changes CUDA's generator and its debug mode for all threads, so no other may be in a call meanwhile."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

current = threading.get_ident

_lock = threading.RLock()  # Held during a capture.
_in_calls: list[int] = []


@contextmanager
def in_a_call() -> Iterator[bool]:
    """Around a call of a Learner on a GPU. Gives whether this thread is the only one in a call."""
    with _lock:
        _in_calls.append(current())
        is_alone = set(_in_calls) == {current()}
    try:
        yield is_alone
    finally:
        _in_calls.remove(current())


@contextmanager
def alone() -> Iterator[bool]:
    """Gives whether this thread is the only one in a call. If so, that holds to the end of the block."""
    with _lock:
        yield set(_in_calls) <= {current()}
