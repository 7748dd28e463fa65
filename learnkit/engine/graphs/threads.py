"""A capture changes CUDA's generator and its debug mode for all threads, so no other may be in a call meanwhile."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()  # Held during a capture.
_in_calls: list[int] = []


@contextmanager
def in_a_call() -> Iterator[bool]:
    """Around a call of a Learner on a GPU. Gives whether this thread is the only one in a call."""
    with _lock:
        _in_calls.append(threading.get_ident())
        is_alone = set(_in_calls) == {threading.get_ident()}
    try:
        yield is_alone
    finally:
        _in_calls.remove(threading.get_ident())


@contextmanager
def alone() -> Iterator[bool]:
    """Gives whether this thread is the only one in a call. If so, that holds to the end of the block."""
    with _lock:
        yield set(_in_calls) <= {threading.get_ident()}
