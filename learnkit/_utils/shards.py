"""Tensors and models that FSDP2 has sharded. Nothing here imports torch's distributed packages, which is slow."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import local_shard
from learnkit._utils.tree import map_tensors


def is_shard(t: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(t, getattr(module, "DTensor", ()))


def is_sharded(model: nn.Module) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return isinstance(model, getattr(module, "FSDPModule", ()))


def local(t: Tensor) -> Tensor:
    """This process's part of `t`, on the same memory."""
    return local_shard(t) if type(t) is not Tensor and is_shard(t) else t


def whole(tree: Any, keep: bool = True) -> Any:
    """Every process must call this. Shards become whole tensors in host memory, one at a time, or else are dropped."""

    def gathered(t: Any) -> Any:
        if not is_shard(t):
            return t
        full = t.detach().full_tensor()
        return full.cpu() if keep else None

    return map_tensors(gathered, tree)


def like(values: Any, own: Any) -> Any:
    """Whole `values` as a shard, if `own` is one of the same shape. It takes no collective."""
    if not (is_shard(own) and type(values) is Tensor and values.shape == own.shape):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.detach(), own.device_mesh, own.placements, src_data_rank=None)


def reduced(value: Tensor, t: Any, op: str) -> Tensor:
    """The "sum" or "max" over all shards of `t`, from a `value` for this one. Every process must call this."""
    for axis, placement in enumerate(t.placements):
        if not placement.is_replicate():
            how = getattr(torch.distributed.ReduceOp, op.upper())
            torch.distributed.all_reduce(value, how, t.device_mesh.get_group(axis))
    return value


def largest(found: list[Tensor]) -> Tensor:
    """The largest absolute value in these tensors, some of which are shards. A shard may be empty."""
    parts = [part.detach().abs().max().float() for part in map(local, found) if part.numel()]
    own = torch.stack([torch.zeros((), device=found[0].device), *parts]).max().nan_to_num(torch.inf, torch.inf)
    return reduced(own, next(filter(is_shard, found)), "max")


def refuse_if_sharded(model: nn.Module, what: str, advice: str = "Do that before learn.shard().") -> None:
    if is_sharded(model):
        raise ValueError(f"{what} cannot work on a sharded model. {advice}")
