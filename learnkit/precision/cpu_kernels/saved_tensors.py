"""CPU kernels that keep what a half op saves for backward within half of what it saves in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from learnkit._utils.torch_private import (
    Kernel,
    can_hook_saved_tensors,
    current_saved_tensor_hooks,
    hide_from_compiler,
    stock_kernel,
)
from learnkit._utils.tree import HALVES, cast_floats, map_tensors, tensors
from learnkit.precision.cpu_kernels.scope import in_half_work


def saved_as(dtype_for: Callable[[Tensor], torch.dtype]) -> saved_tensors_hooks:
    """Inside, each tensor waits for backward in the dtype that is chosen for it."""
    pack, unpack = current_saved_tensor_hooks()
    return saved_tensors_hooks(
        lambda t: (pack(t.detach().to(dtype_for(t))), t.dtype), lambda saved: unpack(saved[0]).to(saved[1])
    )


def narrowed(op: str) -> Kernel:
    """The kernel for `op` that, given half input, saves its fp32 tensors in half and its int64 indices as int32."""
    stock = stock_kernel(op)

    @hide_from_compiler
    def kernel(keys: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype not in HALVES or not in_half_work() or not saves_eagerly(x) or x.numel() >= 2**31:
            return stock(keys, x, *args, **kwargs)
        smaller = {torch.float32: x.dtype, torch.int64: torch.int32}
        with saved_as(lambda t: smaller.get(t.dtype, t.dtype)):
            return stock(keys, x, *args, **kwargs)

    return kernel


def recomputed(op: str) -> Kernel:
    """The autocast kernel for a half recurrent layer: the whole sequence runs in fp32, and again in backward.

    Step by step in half, the weights would be widened at each step and their gradients added up in half.
    """
    stock = stock_kernel(op)
    weights_at = 3 if op.endswith(".data") else 2

    @hide_from_compiler
    def kernel(keys: Any, *args: Any) -> Any:
        dtype = next((t.dtype for t in (args[0], args[weights_at][0]) if t.dtype in HALVES), None)
        if dtype is None or not in_half_work():
            return stock(keys, *args)
        # Only tensors that it is handed directly does `checkpoint` check for changes in place.
        flat, form = tensors(args), map_tensors(lambda t: torch.empty(0), args)

        @hide_from_compiler
        def run(*flat: Tensor) -> Any:
            wide = iter(cast_floats(cast_floats(flat, dtype), torch.float32))  # Masters are rounded, as on a GPU.
            return stock(keys, *map_tensors(lambda _: next(wide), form))

        with torch.autocast("cpu", enabled=False):
            result = checkpoint(run, *flat, use_reentrant=False) if saves_eagerly(args[0]) else run(*flat)
            return cast_floats(result, dtype)

    return kernel


def saves_eagerly(x: Tensor) -> bool:
    """The compiler, which traces with tensor subclasses, chooses for itself what to save."""
    return torch.is_grad_enabled() and type(x) in (Tensor, nn.Parameter) and can_hook_saved_tensors()
