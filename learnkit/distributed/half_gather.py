"""FSDP2's all-gather, with the matrices in half precision on the wire.

They arrive as fp32 tensors that hold the rounded values, so each op computes as it does in one process. Vectors and
the weights of pinned modules travel exactly. FSDP2's own `param_dtype` is one for a block, and fixed at its first pass.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from learnkit._utils.torch_private import gathered_weights
from learnkit._utils.tree import HALVES
from learnkit.precision.record import WeightMode, record
from learnkit.precision.switch import stays_fp32

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed after torch 2.11.


def gather_in_half(module: Any) -> None:
    if weights := gathered_weights(module):
        module.set_custom_all_gather(HalfGather(weights))


class HalfGather:
    def __init__(self, weights: list[tuple[list[nn.Module], int, int]]) -> None:
        self.weights = weights

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        runs = self._runs()
        if input_tensor.dtype != torch.float32 or all(dtype == torch.float32 for dtype, _ in runs):
            return all_gather(output_tensor, input_tensor, group, async_op)
        sizes = [n for _, n in runs]
        widths = [-(-n * dtype.itemsize // 4) * 4 for dtype, n in runs]  # In bytes, each aligned for fp32.
        wire = input_tensor.new_empty(group.size(), sum(widths), dtype=torch.uint8)
        own = wire[group.rank()]
        for part, place, (dtype, n) in zip(
            torch.split(input_tensor, sizes), torch.split(own, widths), runs, strict=True
        ):
            place.view(dtype)[:n].copy_(part)
        all_gather(wire.view(-1), own, group)
        places = torch.split(output_tensor.view(group.size(), -1), sizes, 1)
        for place, part, (dtype, n) in zip(places, torch.split(wire, widths, 1), runs, strict=True):
            place.copy_(part.view(dtype)[:, :n])
        return None

    def _runs(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the length of each stretch of this process's shard."""
        parts = [(_wire_dtype(owners, ndim), n) for owners, ndim, n in self.weights]
        return [(dtype, sum(n for _, n in run)) for dtype, run in groupby(parts, lambda part: part[0])]


def _wire_dtype(owners: list[nn.Module], ndim: int) -> torch.dtype:
    own = record(owners[0])
    is_half = own.dtype in HALVES and own.mode < WeightMode.REFERENCE and ndim > 1 and not any(map(stays_fp32, owners))
    return own.dtype if is_half else torch.float32
