"""Layers that a device's autocast does not compute as a half model needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit._utils.tree import HALVES, cast_floats
from learnkit.precision.cpu_kernels.saved_tensors import saved_as, saves_eagerly

Forward = Callable[[Any, Any], Any]
"""A module's own code, given the arguments and the keywords."""

STATISTICS_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
NORMS_NEED_FP32 = {"mps"}  # Devices whose kernels for those cannot take half inputs with fp32 parameters.

_RECURRENT_OPS: tuple[Callable[..., Any], ...] = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def norm_in_fp32(forward: Forward, args: Any, kwargs: Any, device_type: str) -> Any:
    """The layer computes in fp32, but gives half, and keeps only its half input for backward."""
    if not (args and isinstance(x := args[0], Tensor) and x.dtype in HALVES):
        return forward(args, kwargs)
    half, size, saves = x.dtype, x.numel(), not torch.compiler.is_compiling() and saves_eagerly(x)
    narrowing = saved_as(lambda t: half if t.numel() == size else t.dtype) if saves else nullcontext()
    wide = x.float()
    with torch.autocast(device_type, enabled=False), narrowing:
        return cast_floats(forward((wide, *args[1:]), kwargs), half)


class RecurrentInBf16(TorchFunctionMode):
    """CUDA's autocast hands a recurrent layer to cuDNN in fp16, whichever dtype it was asked for."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RECURRENT_OPS:
            return func(*args, **(kwargs or {}))
        at = 3 if isinstance(args[3], (list, tuple)) else 2  # A packed sequence comes with its batch sizes.
        before = cast_floats(args[:at], torch.bfloat16)
        with torch.autocast("cuda", enabled=False):
            return func(*before, _in_one_buffer(args[at], torch.bfloat16), *args[at + 1 :], **(kwargs or {}))


def _in_one_buffer(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies that lie in memory as the originals do, which is as cuDNN needs them."""
    if all(w.dtype == dtype for w in weights):
        return weights
    order = sorted(range(len(weights)), key=lambda i: weights[i].storage_offset())
    parts = [weights[i].flatten().to(dtype) for i in order]
    unused = weights[0].untyped_storage().nbytes() // weights[0].itemsize - sum(map(len, parts))
    parts.append(parts[0].new_zeros(max(unused, 0)))  # cuDNN wants room for biases in a layer that has none.
    copies = torch.cat(parts).split_with_sizes(list(map(len, parts)))
    return [copies[order.index(i)].view_as(w) for i, w in enumerate(weights)]


def keep_flat(module: nn.Module) -> None:
    """After a layer's weights were exchanged. cuDNN copies recurrent ones at each call unless they are one buffer."""
    if not isinstance(module, nn.RNNBase):
        return
    weights = [p for p in module.parameters(recurse=False) if p.is_cuda]
    if len({p.untyped_storage().data_ptr() for p in weights}) > 1:
        in_bf16 = [p for p in weights if p.dtype is torch.bfloat16]
        try:
            for p in in_bf16:  # torch does not flatten bf16, but the layout depends only on the size of a value.
                p.data = p.data.view(torch.float16)
            module.flatten_parameters()
        finally:
            for p in in_bf16:
                p.data = p.data.view(torch.bfloat16)


@contextmanager
def differentiable_rnns(in_eval_mode: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode. Train mode without dropout computes the same."""
    rnns = {m: m.dropout for m in in_eval_mode if isinstance(m, nn.RNNBase) and next(m.parameters()).is_cuda}
    try:
        for rnn in rnns:
            rnn.training, rnn.dropout = True, 0.0
        yield
    finally:
        for rnn, dropout in rnns.items():
            rnn.training, rnn.dropout = False, dropout
