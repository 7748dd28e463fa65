"""Keep a few values of each tensor on the device, and read them all at once."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.shards import local
from learnkit._utils.tree import map_tensors, tensors
from learnkit.precision.audit.thresholds import SAMPLE_SIZE


def can_sample(t: Tensor) -> bool:
    plain = t.layout in (torch.strided, torch.sparse_coo) and not t.is_nested
    return plain and (t.is_floating_point() or t.is_complex()) and t.numel() > 0 and not t.is_meta


def sample(t: Tensor) -> Tensor:
    """Evenly spread values as fp32, and the two extremes, which show any NaN or infinity in the whole."""
    t = local(t).detach()
    flat = (t.coalesce().values() if t.is_sparse else t).reshape(-1)
    flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    if flat.numel() <= SAMPLE_SIZE:
        return flat.to(torch.float32, copy=True)
    step = flat.numel() // SAMPLE_SIZE
    while not (step % 2 and step % 3 and step % 5):  # So that it meets every channel.
        step += 1
    low, high = flat.aminmax()
    return torch.cat([flat[::step], low.view(1), high.view(1)]).float()


def read_at_once(tree: Any) -> Any:
    """A copy of a tree of small float tensors, with one read from each device. A repeated tensor stays one object."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for t in tensors(tree):
        if not t.is_cpu:
            by_device[t.device][id(t)] = t
    copies = {}
    for group in by_device.values():
        joined = torch.cat([t.reshape(-1) for t in group.values()]).cpu()
        for (key, t), values in zip(
            group.items(), torch.split(joined, [t.numel() for t in group.values()]), strict=True
        ):
            copies[key] = values.view(t.shape).to(t.dtype, copy=True)  # A pickled view would hold all of `joined`.
    return map_tensors(lambda t: copies.get(id(t), t), tree)
