"""CPU kernels that take half tensors, compute in fp32 and return half tensors, as a GPU's tensor cores do."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.torch_private import Kernel, hide_from_compiler, stock_kernel
from learnkit._utils.tree import HALVES
from learnkit.precision.cpu_kernels.scope import in_half_work

# Elements that are widened at a time. A block this size stays in the cache and reuses freed memory, whereas an fp32
# copy of a whole large matrix spends longer on page faults than on the product.
BLOCK = 1 << 19

# For ops that mix half and fp32 tensors: the argument that gives each output its dtype, or None for fp32.
OUTPUTS_LIKE: dict[str, tuple[int | None, ...]] = {
    "native_layer_norm_backward": (1, 5, 6),
    "_scaled_dot_product_flash_attention_for_cpu": (0, None),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 2, 3),
}


def _one_row(*args: Tensor) -> bool:
    """A linear layer on a single item, for which torch has a quick half kernel that adds up in fp32."""
    a, b = args[-2:]
    return a.shape[:-1] == (1,) and a.is_contiguous() and b.ndim == 2 and b.stride(0) == 1


def _overwrites(target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *rest: Any) -> bool:
    return not accumulate


# Given an op's arguments: whether widening would gain nothing.
NEEDLESS: dict[str, Callable[..., bool]] = {
    "mm": _one_row,
    "addmm": _one_row,
    "_index_put_impl_": _overwrites,
    "put_": _overwrites,
}


def widened(op: str, dtypes: Collection[torch.dtype]) -> Kernel:
    """The kernel for `op` that computes in fp32 when its first argument has one of `dtypes`."""
    stock = stock_kernel(op)
    functional = op.removesuffix(".out")
    compute = {"mm": _product, "addmm": _product, "convolution_backward": _by_filters}.get(functional, _whole)(
        functional
    )
    in_place, mixes_dtypes = op.endswith("_"), op in OUTPUTS_LIKE
    needless = NEEDLESS.get(functional)

    @hide_from_compiler
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in dtypes or not in_half_work() or (needless and needless(*args)):
            return stock(keys, *args, **kwargs)
        if not mixes_dtypes and _has_other_floats(dtype, *args, *kwargs.values()):
            return stock(keys, *args, **kwargs)
        out = kwargs.pop("out", None)
        result = compute(keys, *args, **kwargs)
        if in_place:
            return args[0].copy_(result)
        if out is not None:
            return out.resize_(result.shape).copy_(result)
        if isinstance(result, Tensor):
            return result.to(dtype)
        like = OUTPUTS_LIKE.get(op, (0,) * len(result))
        return tuple(
            t if t is None or i is None or args[i] is None else t.to(args[i].dtype)
            for t, i in zip(result, like, strict=True)
        )

    return kernel


def _has_other_floats(dtype: torch.dtype, *args: Any) -> bool:
    """A mix of dtypes is the stock kernel's to refuse, so that a model fails alike on every machine."""
    return any(isinstance(arg, Tensor) and arg.dtype != dtype and arg.is_floating_point() for arg in args)


def _wide(arg: Any) -> Any:
    return arg.float() if isinstance(arg, Tensor) and arg.dtype in HALVES else arg


def _whole(op: str) -> Kernel:
    stock = stock_kernel(op)
    return lambda keys, *args, **kwargs: stock(keys, *map(_wide, args), **{k: _wide(v) for k, v in kwargs.items()})


def _product(op: str) -> Kernel:
    """`mm` or `addmm`, a block of rows or columns at a time."""
    whole = _whole(op)

    def compute(keys: Any, *args: Tensor, **kwargs: Any) -> Any:
        *bias, a, b = args
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
            return whole(keys, *args, **kwargs)
        (m, k), n = a.shape, b.shape[1]
        step = max(BLOCK // max(k, min(m, n), 1), 256)
        if max(m, n) <= 2 * step:
            return whole(keys, *args, **kwargs)
        out = a.new_empty(m, n)
        bias = [t.expand(m, n) for t in bias]
        a, b = (a, b.float()) if m >= n else (a.float(), b)
        for start in range(0, max(m, n), step):
            part = slice(start, start + step)
            rows, columns = (part, slice(None)) if m >= n else (slice(None), part)
            out[rows, columns] = whole(keys, *(t[rows, columns] for t in bias), a[rows], b[:, columns], **kwargs)
        return out

    return compute


def _by_filters(op: str) -> Kernel:
    """`convolution_backward`, a block of filters at a time, if fp32 copies of the weight would outweigh the batch."""
    whole = _whole(op)

    def compute(keys: Any, grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, *options: Any) -> Any:
        transposed, _, groups, _ = options[-4:]
        if transposed or groups > 1 or weight.numel() <= max(2 * BLOCK, x.numel()):
            return whole(keys, grad, x, weight, bias_size, *options)
        step, wide_x = max(BLOCK // weight[0].numel(), 16) // 16 * 16, x.float()
        of_x, of_weight, of_bias = None, list[Tensor](), list[Tensor]()
        for part, filters in zip(torch.split(grad, step, 1), torch.split(weight, step), strict=True):
            found = whole(keys, part, wide_x, filters, bias_size and [len(filters)], *options)
            of_x = found[0] if of_x is None else of_x.add_(found[0])
            for parts, t in zip((of_weight, of_bias), found[1:], strict=True):
                parts += [] if t is None else [t.to(weight.dtype)]
        return of_x, torch.cat(of_weight) if of_weight else None, torch.cat(of_bias) if of_bias else None

    return compute
