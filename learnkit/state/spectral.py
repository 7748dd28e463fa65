"""Recompute spectral norm's singular vectors for weights that were replaced, as by an EMA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit._utils.torch_private import spectral_norms

ITERATIONS = 50  # From the vectors of a nearby weight. torch makes 15 from random ones.


@torch.no_grad()
def fitting_vectors(model: nn.Module, weights: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """For each vector that a spectral norm keeps, its value if the parameters had these `weights`."""
    found = {}
    for weight, dim, old_u, old_v in spectral_norms(model):
        if weight in weights:
            matrix, v = weights[weight].to(old_v).movedim(dim, 0).reshape(len(old_u), -1), old_v
            with torch.autocast(matrix.device.type, enabled=False):
                for _ in range(ITERATIONS):
                    u = F.normalize(matrix @ v, dim=0)
                    v = F.normalize(matrix.T @ u, dim=0)
            found[old_u], found[old_v] = u, v
    return found
