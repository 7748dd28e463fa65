"""Every private torch API that learnkit uses. Each has a test that fails when torch changes it."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey

Kernel = Callable[..., Any]
"""Called as `kernel(dispatch_keys, *args, **kwargs)`."""


def onednn_computes_in(dtype: torch.dtype) -> bool:
    """Whether torch hands matrix products and convolutions in this half dtype to oneDNN on this CPU."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    ops = torch.ops.mkldnn
    return bool(ops._is_mkldnn_fp16_supported() if dtype == torch.float16 else ops._is_mkldnn_bf16_supported())


@cache
def stock_kernel(op: str) -> Kernel:
    """Torch's own CPU kernel for an aten op such as "mm.out". Ask before the op is first overridden."""
    kernel: Kernel = torch.library.get_kernel(f"aten::{op}", "CPU").call_boxed
    return kernel


# A thread that has entered a Python kernel and waits for the GIL holds no reference to it, and would crash if another
# thread freed the kernel meanwhile. So the latest ones outlive their registration.
_recent_kernels: deque[list[object]] = deque(maxlen=64)


def override_kernels(kernels: Iterable[tuple[str, DispatchKey, Kernel]]) -> object:
    """Replace aten kernels, given as `(op, dispatch key, kernel)`, for as long as the returned object lives."""
    library = torch._C._dispatch_library("IMPL", "aten", "")
    try:
        registered: list[object] = []
        for op, key, kernel in kernels:
            library.impl(op, key, kernel, True)  # type: ignore[call-arg]
            registered.append(torch._C._dispatch_get_computed_kernel_for_dispatch_key(f"aten::{op}", key))
        _recent_kernels.append(registered)
    except BaseException:
        library.reset()  # A notebook keeps the traceback, and with it this frame.
        raise
    return library


@cache
def spend_override_warning() -> None:
    """Torch warns of the first overridden kernel in a process; have that happen unseen."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        override_kernels([("mm", DispatchKey.CPU, stock_kernel("mm"))])


def hide_from_compiler(kernel: Kernel) -> Kernel:
    """Keep `torch.compile` out of a function and all that it calls, without the slow import of the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def after_this_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass finishes. If the pass raises, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
