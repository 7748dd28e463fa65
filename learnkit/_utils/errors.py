"""Errors that several packages must recognize."""

import torch

_OUT_OF_MEMORY = ("out of memory", "allocate mem", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


class NonFiniteError(FloatingPointError):
    """Training cannot go on, because losses or gradients keep coming out infinite or NaN."""


class NeedsEagerError(RuntimeError):
    """A batch needs what a replayed CUDA graph cannot give. Another try at it would run eagerly."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The allocators of the CPU and of MPS raise a plain RuntimeError, and so do CUDA, cuBLAS and cuDNN for their own.
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
