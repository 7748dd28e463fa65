"""Make half precision on a CPU fast and right, by replacing some of torch's kernels while half work runs."""

import threading
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import DispatchKey

from learnkit.precision.widened import HALVES, recurrent, widened
from learnkit.torch_private import (
    Kernel,
    after_this_backward,
    onednn_computes_in,
    override_kernels,
    spend_override_warning,
)

# Many times slower than fp32 on a CPU without arithmetic for the dtype. Compiled code calls the `.out` overloads.
SLOW = (
    *("mm", "addmm", "bmm", "baddbmm", "mm.out", "addmm.out", "bmm.out", "baddbmm.out"),
    *("convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
)
# These add up in half on every CPU, and a sum of ones stops growing at 2048 in fp16 and at 256 in bf16.
INEXACT = (
    *("native_layer_norm_backward", "native_group_norm_backward"),
    *("embedding_dense_backward", "_embedding_bag_dense_backward"),
    *("_index_put_impl_", "put_", "index_add_", "index_add"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward", "avg_pool2d_backward"),
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
    *("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward"),
    *("col2im", "unfold_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
)
RECURRENT = tuple(f"{layer}.{form}" for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data"))

# The kernels stay registered while anything refers to their registration. Unlike a count of entries, that cannot be
# put out of step by Ctrl-C or by a backward pass that raises.
_registrations: WeakValueDictionary[torch.dtype, object] = WeakValueDictionary()
_lock = threading.Lock()


class cpu_kernels:
    """Inside `with cpu_kernels(torch.float16):`, half ops on the CPU that are slow or add up in half compute in fp32.

    Their inputs, their outputs and what they save for backward stay half, and fp32 ops give the same bits as ever.
    Blocks nest and may overlap across threads; torch is as it was once the last one ends. Cover backward too, and
    enter the block outside any compiled function.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._held: list[object] = []

    def __enter__(self) -> None:
        self._held.append(_registration(self._dtype))

    def __exit__(self, *exc_info: object) -> None:
        self._held.pop()


def cpu_kernels_in_backward(dtype: torch.dtype) -> None:
    """From a hook in a backward pass, hold `cpu_kernels(dtype)` until that pass finishes or raises."""
    after_this_backward([_registration(dtype)].clear)


def has_cpu_arithmetic(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of this half dtype natively."""
    cpu = torch.cpu.get_capabilities()
    emulated = cpu.get("avx512_f") and not cpu.get("avx512_bf16")  # oneDNN accepts bf16 there, but slowly.
    return onednn_computes_in(dtype) and not emulated


def _registration(dtype: torch.dtype) -> object:
    return _registrations.get(dtype) or _register(dtype)


def _register(dtype: torch.dtype) -> object:
    with _lock:
        return _registrations.get(dtype) or _registrations.setdefault(dtype, override_kernels(_kernels(dtype)))


@cache
def _kernels(dtype: torch.dtype) -> list[tuple[str, DispatchKey, Kernel]]:
    if dtype not in HALVES:
        raise ValueError(f"cpu_kernels takes torch.float16 or torch.bfloat16, not {dtype!r}.")
    spend_override_warning()
    # With both dtypes open, the later registration hides the earlier, so each kernel serves both.
    lacking = [half for half in HALVES if not has_cpu_arithmetic(half)]
    return [
        *((op, DispatchKey.CPU, widened(op, lacking)) for op in SLOW if dtype in lacking),
        *((op, DispatchKey.CPU, widened(op, HALVES)) for op in INEXACT),
        *((op, DispatchKey.AutocastCPU, recurrent(op)) for op in RECURRENT),
    ]
