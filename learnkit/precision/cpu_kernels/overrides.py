"""Make half precision on a CPU fast and right, by replacing some of torch's kernels while half work runs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import DispatchKey

from learnkit._utils.torch_private import Kernel, after_this_backward, onednn_computes_in, override_kernels
from learnkit._utils.tree import HALVES
from learnkit.precision.cpu_kernels.saved_tensors import narrowed, recomputed
from learnkit.precision.cpu_kernels.scope import Hold
from learnkit.precision.cpu_kernels.widened import widened

# Many times slower than fp32 on a CPU without arithmetic for the dtype. Compiled code calls the `.out` overloads.
SLOW = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mm.out", "addmm.out", "bmm.out", "baddbmm.out"),
    *("addmm_", "baddbmm_", "_addmm_activation", "pow.Tensor_Scalar", "convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
)
# These add up in half on every CPU, and a sum of ones stops growing at 2048 in fp16 and at 256 in bf16.
# Ops that autocast already runs in fp32, such as `grid_sample`, are left out.
INEXACT = (
    *("_index_put_impl_", "put_", "index_add_", "index_add", "col2im", "unfold_backward"),
    *("native_layer_norm_backward", "embedding_dense_backward", "_embedding_bag_dense_backward"),
    *("avg_pool2d_backward", "_adaptive_avg_pool2d_backward"),
    *("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward"),
)
RECURRENT = tuple(f"{layer}.{form}" for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data"))
# Even in half, these save int64 indices or fp32 attention weights for backward.
BULKY = {
    "max_pool2d": DispatchKey.AutocastCPU,
    "_scaled_dot_product_attention_math": DispatchKey.CompositeImplicitAutograd,
}

# Kernels stay registered while anything refers to their registration. The key is a dtype, and whether they serve only
# backward.
_registrations: WeakValueDictionary[tuple[torch.dtype, bool], object] = WeakValueDictionary()
_lock = threading.Lock()
# torch's table of kernels is not made to change while other threads compute. So a model that is called from a thread
# other than the main one keeps its kernels registered for as long as it lives.
_served: WeakKeyDictionary[object, list[object]] = WeakKeyDictionary()


class cpu_kernels:
    """Inside `with cpu_kernels(torch.float16):`, half ops on the CPU that are slow or add up in half compute in fp32.

    Their inputs, their outputs and what they save for backward stay half, and fp32 ops give the same bits as ever.
    Use it together with `torch.autocast`, cover backward too, and enter it outside any compiled function. Blocks nest,
    and other threads' ops are not affected. `backward=False` is quicker to enter, for blocks that compute no gradients.
    `model` is whose work this is.
    """

    def __init__(self, dtype: torch.dtype, *, backward: bool = True, model: object = None) -> None:
        self._dtype, self._backward, self._model = dtype, backward, model
        self._held: list[Hold] = []

    def __enter__(self) -> None:
        self._held.append(hold := Hold(_register(self._dtype, self._backward)))
        if self._model is not None and threading.current_thread() is not threading.main_thread():
            _served[self._model] = hold.registrations

    def __exit__(self, *exc_info: object) -> None:
        self._held.pop().release()


def cpu_kernels_in_backward(dtype: torch.dtype) -> None:
    """From a hook in a backward pass, hold `cpu_kernels(dtype)` until that pass finishes or raises."""
    after_this_backward(Hold(_register(dtype, backward=True)).release)


def has_cpu_arithmetic(dtype: torch.dtype) -> bool:
    """Whether this CPU can train in this half dtype natively."""
    cpu = torch.cpu.get_capabilities()
    # oneDNN also accepts older AVX-512, where it emulates bf16, and AVX2 with conversions, where it has no backward.
    return onednn_computes_in(dtype) and bool(cpu.get("avx512_bf16") or not cpu.get("avx2"))


def _register(dtype: torch.dtype, backward: bool) -> list[object]:
    if dtype not in HALVES:
        raise ValueError(f"cpu_kernels takes torch.float16 or torch.bfloat16, not {dtype!r}.")
    with _lock:
        return [
            _registrations.get(key) or _registrations.setdefault(key, override_kernels(kernels))
            for key in [(dtype, False), (dtype, True)][: 1 + backward]
            if (kernels := _kernels(*key))
        ]


@cache
def _kernels(dtype: torch.dtype, for_backward: bool) -> list[tuple[str, DispatchKey, Kernel]]:
    """The overrides that this version of torch accepts. Losing one must not cost the user the others."""
    kernels, refused = [], []
    for op, key, build in _overrides(dtype):
        if (op.endswith("_backward") or op in BULKY) == for_backward:
            try:
                override = op, key, build(op)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Torch warns of the first overridden kernel in a process.
                    override_kernels([override])
                kernels.append(override)
            except (AttributeError, RuntimeError, TypeError):
                refused.append(op)
    if refused:
        warnings.warn(
            f"learnkit cannot replace the half kernels of {', '.join(refused)} in torch {torch.__version__}, so on a "
            "CPU they may be slow or less exact. Update learnkit, or use an older torch.",
            stacklevel=1,
        )
    return kernels


def _overrides(dtype: torch.dtype) -> Iterator[tuple[str, DispatchKey, Callable[[str], Kernel]]]:
    # With both dtypes open, the later registration hides the earlier, so each kernel serves both.
    lacking = [half for half in HALVES if not has_cpu_arithmetic(half)]
    yield from ((op, DispatchKey.CPU, partial(widened, dtypes=lacking)) for op in SLOW if dtype in lacking)
    yield from ((op, DispatchKey.CPU, partial(widened, dtypes=HALVES)) for op in INEXACT)
    yield from ((op, DispatchKey.AutocastCPU, recomputed) for op in RECURRENT)
    yield from ((op, key, narrowed) for op, key in BULKY.items())
