"""Keep a few values of each tensor on the device, to be read all at once."""

import torch
from torch import Tensor

from learnkit._utils.shards import local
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
