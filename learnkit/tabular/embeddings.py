"""The embedding of numbers: from their ranks, `(rows, numbers)`, to `(rows, numbers, width)`."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from learnkit.tabular.encoding import BEYOND, Feature

REACH, CELLS = 1 + BEYOND, 640  # A table of scaled values covers the ranks up to REACH, in this many equal cells.
OUTLIERS = 0.005  # The share of a column's distinct values, at each end, that does not count for its scale.
LARGEST = 30  # In standard deviations. A wilder value counts as this, which half precision can hold.


class NumberEmbedding(nn.Module):
    """A learnt function of each number: a line in its scaled value, and a line and a cosine series in its rank."""

    scaled_values: Tensor

    def __init__(self, n_numbers: int, n_waves: int, width: int) -> None:
        super().__init__()
        self.value_slope = nn.Parameter(torch.randn(n_numbers, 1, width) * 0.25)
        self.rank_slope = nn.Parameter(torch.randn(n_numbers, 1, width) * 0.5)
        self.waves = nn.Parameter(torch.zeros(n_numbers, n_waves, width))
        # It follows from the encoding, and like that it is stored only in exports.
        self.register_buffer("scaled_values", torch.zeros(n_numbers, CELLS + 1), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the scaled values."""
        ranks, n_waves = x.T.float(), self.waves.shape[1]
        place = (ranks + REACH) * (CELLS / 2 / REACH)
        cell = place.long().clamp(0, CELLS - 1)
        values = self.scaled_values.gather(1, cell).lerp(self.scaled_values.gather(1, cell + 1), place - cell)
        order, ranks = torch.arange(1, n_waves + 1, device=x.device), ranks[..., None]
        # Short waves learn more slowly, so that smooth functions are found first.
        waves = torch.cos((ranks.clamp(-1, 1) + 1) * (order * math.pi / 2)) * (12 / math.sqrt(n_waves) / order)
        embedded = waves @ self.waves + ranks * self.rank_slope + values[..., None] * self.value_slope
        return embedded.transpose(0, 1), values.T


def scaled_values(feature: Feature, ranks: Tensor) -> Tensor:
    """The value at each cell's edge, standardized by the training rows that have these ranks, outliers winsorized."""
    edges = np.linspace(-REACH, REACH, CELLS + 1)
    table, values = (np.interp(at, feature.ranks or (), feature.knots or ()) for at in (edges, ranks.numpy()))
    distinct = np.unique(values)  # Among all rows, each value of a column that is mostly zeros would be an outlier.
    outer = math.ceil(len(distinct) * OUTLIERS) if len(distinct) > 3 else 0
    usual = values.clip(distinct[outer], distinct[-1 - outer])
    spread = usual.std() if np.ptp(usual) else 1.0
    return torch.from_numpy(((table - usual.mean()) / spread).clip(-LARGEST, LARGEST))
