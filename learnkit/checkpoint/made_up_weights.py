"""Give modules the same weights in every process, so that what they compute depends on their code alone."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import own_buffers, own_parameters, plain_name
from learnkit._utils.tree import tensors
from learnkit.data.digest import pattern
from learnkit.precision import masters
from learnkit.state.modules import own_attributes
from learnkit.state.snapshot import Snapshot

_OFFSETS, _ALIGNMENT = 251, 64  # Weights of one size are views of one pool, each from its own offset.


def held_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and the tensors in plain attributes, each once."""
    found: dict[Tensor, str] = {}
    for prefix, module in root.named_modules():
        tables = [dict(table.items()) for table in (own_parameters(module), own_buffers(module))]
        for key, value in (tables[0] | tables[1] | own_attributes(module)).items():
            for i, t in enumerate(tensors(value)):
                found.setdefault(t, f"{plain_name(prefix)}.{key}".lstrip(".") + (f"[{i}]" if i else ""))
    return {name: t for t, name in found.items()}


@contextmanager
def made_up_weights(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Raises for tensors that cannot be replaced, such as sparse or quantized ones."""
    pools: dict[tuple[object, ...], Tensor] = {}
    with Snapshot() as snapshot:
        for root in roots:
            snapshot.add_model(root, largest=0)
        for root in reversed(roots):  # A loss may hold the model, whose own names then count.
            for name, t in held_tensors(root).items():
                if (
                    type(t) not in (Tensor, nn.Parameter)
                    or t.layout != torch.strided
                    or t.is_quantized
                    or t.is_inference()
                ):
                    raise TypeError(f"{name} cannot be made up.")
                snapshot.add_tensors([t], values=False).add_object(vars(t), values=False)
                masters.swap_in(t, _made_up(name, t, pools))
        yield


def _made_up(name: str, t: Tensor, pools: dict[tuple[object, ...], Tensor]) -> Tensor:
    """Values under which activations keep their size. Scales are powers of 2, so that half holds them exactly."""
    if t.dtype == torch.bool:
        return (pattern(t.numel()) > 0).view(t.shape).to(t.device)
    if not (t.is_floating_point() or t.is_complex()):
        return torch.zeros_like(t)  # The one index that is always valid.
    scale, positive = 0.25, t.ndim < 2 and "bias" not in name and "mean" not in name  # Gains and variances.
    if t.ndim > 1:
        scale = 2.0 ** -min(7, math.floor(math.log2(max(1, t.shape[1:].numel())) / 2 - 0.5))
    key = (t.numel(), t.dtype, t.device, scale, positive)
    if key not in pools:
        noise = pattern(t.numel() + _OFFSETS * _ALIGNMENT).to(t.device)
        pools[key] = (1 + noise / 2 if positive else noise * scale).to(t.dtype)
    start = zlib.crc32(name.encode()) % _OFFSETS * _ALIGNMENT
    return pools[key][start : start + t.numel()].view(t.shape)
