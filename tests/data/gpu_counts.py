"""What a simulated GPU counts, for the tests of data that stays on the device."""

import gc
import sys
from collections import Counter
from contextlib import contextmanager

import pytest


def _stats():
    if "stand_in_gpu" not in sys.modules:
        pytest.skip("only the simulated GPU counts copies and limits its memory")
    return sys.modules["stand_in_gpu"].stats


@contextmanager
def counting():
    """Afterwards it holds the block's `ops`, `reads`, `blocking_h2d`, bytes sent (`h2d`) and bytes kept (`now`)."""
    gc.collect()
    before, found = Counter(_stats()), Counter()
    yield found
    found.update({key: value - before[key] for key, value in _stats().items()})


@contextmanager
def free_memory(nbytes):
    gc.collect()
    stats = _stats()
    stats["limit"] = stats["now"] + nbytes
    try:
        yield
    finally:
        stats["limit"] = 0
