"""Errors that several packages must recognize."""

import torch


class NonFiniteError(FloatingPointError):
    """Training cannot go on, because losses or gradients keep coming out infinite or NaN."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The allocators of the CPU and of MPS raise a plain RuntimeError, and so does CUDA outside torch's allocator.
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "allocate mem"))
