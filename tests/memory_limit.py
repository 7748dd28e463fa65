"""Measure and limit the GPU's memory."""

import gc
import sys
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def peak_of(call):
    """The most bytes that `call()` allocates."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


class _Limit(TorchDispatchMode):
    """A real allocator's own limit counts whole cached blocks, which are larger than a small model's tensors."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.mem_get_info = limit, torch.cuda.mem_get_info

    def __enter__(self):
        torch.cuda.mem_get_info = lambda *device: (self.limit - torch.cuda.memory_allocated(), self.limit)
        return super().__enter__()

    def __exit__(self, *error):
        torch.cuda.mem_get_info = self.mem_get_info
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before, result = torch.cuda.memory_allocated(), func(*args, **(kwargs or {}))
        if torch.cuda.memory_allocated() > max(before, self.limit):
            del result
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


@contextmanager
def limited_to(extra):
    """Only this many more bytes can be allocated."""
    gc.collect()
    limit = torch.cuda.memory_allocated() + int(extra)
    if "stand_in_gpu" not in sys.modules:
        with _Limit(limit):
            yield
        return
    stats = sys.modules["stand_in_gpu"].stats
    stats["limit"] = limit
    try:
        yield
    finally:
        stats["limit"] = 0
