"""Shard a model with FSDP2, and make a whole copy of a sharded one."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from learnkit._utils import shards
from learnkit._utils.torch_private import prepare_fsdp, view_base, without_fsdp
from learnkit._utils.tree import map_tensors
from learnkit.precision import exact_weights, masters
from learnkit.precision.pins import Selector, select
from learnkit.state.modules import has_forward


def shard(model: nn.Module, device: torch.device, blocks: Selector | Iterable[Selector] | None) -> None:
    """Each block is moved to `device` as it is sharded, so the whole model need never be there."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from learnkit.distributed.half_gather import gather_in_half

    for name, p in model.named_parameters():
        if not p.ndim or p.layout != torch.strided or type(p) is not nn.Parameter or not p.is_floating_point():
            raise ValueError(f"FSDP2 cannot shard {name}. It takes dense, unquantized weights with at least one axis.")
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    chosen = list(_blocks(model)) if blocks is None else _selected(model, blocks)
    with exact_weights(model):
        for p in model.parameters():
            vars(p).pop(masters.ARRIVED_AS, None)
        for module in (*_without_shared_weights(model, chosen), model):
            module.register_forward_hook(_without_views)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
            gather_in_half(module)
        prepare_fsdp(model)


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place op on a view would drop the hook by which FSDP2 gathers the block for its backward pass."""
    return map_tensors(lambda t: t.clone() if t.requires_grad and view_base(t) is not None else t, output)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost lists of layers."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    for child in module.children():
        if not is_list or not has_forward(child) or isinstance(child, nn.Sequential):
            yield from _blocks(child)
        elif any(p.ndim > 1 for p in child.parameters()):
            yield child


def _selected(model: nn.Module, blocks: Selector | Iterable[Selector]) -> list[nn.Module]:
    names = set(select(model, blocks, "blocks"))
    return [module for name, module in model.named_modules() if name in names and name.rpartition(".")[0] not in names]


def _without_shared_weights(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """A weight that is tied across blocks stays with the root, which is gathered for the whole pass."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == n for p, n in uses(block).items())]


def whole_copy(model: nn.Module, keep: bool) -> nn.Module | None:
    """Every process must call this. One that is to `keep` it gets a plain model in host memory."""
    memo: dict[int, Any] = {}
    for p in model.parameters():
        if (values := shards.whole(p, keep)) is not None:
            memo[id(p)] = nn.Parameter(values.detach(), p.requires_grad)
    if not keep:
        return None
    plain = {module: without_fsdp(module) for module in model.modules()}
    memo |= {id(module): object.__new__(kind) for module, (kind, _) in plain.items()}
    for module, (_, attributes) in plain.items():
        vars(memo[id(module)]).update(copy.deepcopy(attributes, memo))
    return memo[id(model)].cpu()  # type: ignore[no-any-return]
