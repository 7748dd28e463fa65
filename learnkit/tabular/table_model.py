"""The default model for tables: an MLP over piecewise-linear embeddings of the numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.data.targets.losses import NumberLoss


class TabularModel(nn.Module):
    """Takes the numbers and the codes of an `Encoding`. `outputs` has the width of each head.

    The embeddings are those of Gorishniy and others, "On Embeddings for Numerical Features in Tabular Deep Learning".
    """

    y_mean: Tensor
    y_std: Tensor

    def __init__(
        self,
        n_numbers: int,
        n_categories: int,
        n_codes: int,
        outputs: Sequence[int],
        bins: int,
        layers: Sequence[int],
        dropout: float,
        width: int = 8,
    ) -> None:
        super().__init__()
        self.recipe = {"kind": "tabular", "n_numbers": n_numbers, "n_categories": n_categories, "n_codes": n_codes}
        self.recipe |= {
            "outputs": list(outputs),
            "bins": bins,
            "layers": list(layers),
            "dropout": dropout,
            "width": width,
        }
        self.outputs = list(outputs)
        self.numbers = PiecewiseLinear(n_numbers, bins, width)
        self.categories = nn.Embedding(n_codes, width, padding_idx=0)
        with torch.no_grad():
            self.categories.weight *= 0.1  # So that a rare category, which hardly trains, is much like an unknown one.
        sizes = [(n_numbers + n_categories) * width, *layers]
        blocks = ((nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout)) for a, b in zip(sizes, layers, strict=False))
        self.body = nn.Sequential(*(layer for block in blocks for layer in block))
        self.head = nn.Linear(sizes[-1], sum(outputs))
        # The head learns values near 1, whether the targets are shares or prices.
        self.register_buffer("y_mean", torch.zeros(sum(outputs)))
        self.register_buffer("y_std", torch.ones(sum(outputs)))

    def forward(self, numbers: Tensor, codes: Tensor) -> Any:
        features = torch.cat([self.numbers(numbers), self.categories(codes)], 1).flatten(1)
        out = self.head(self.body(features)) * self.y_std + self.y_mean
        return out if len(self.outputs) == 1 else torch.split(out, self.outputs, 1)


class PiecewiseLinear(nn.Module):
    """For each number from -1 to 1, a vector that changes along a line, and that learns a bend at each bin's edge."""

    def __init__(self, n_numbers: int, bins: int, width: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.randn(n_numbers, width) * 0.5)
        self.bends = nn.Parameter(torch.zeros(n_numbers, bins, width))

    def forward(self, x: Tensor) -> Tensor:
        bins, x = self.bends.shape[1], x.T[..., None]
        ramps = ((x.float() + 1) * (bins / 2) - torch.arange(bins, device=x.device)).clamp_(0, 1).sub_(0.5)
        return (torch.bmm(ramps, self.bends) * (2 / math.sqrt(bins)) + x * self.slope[:, None]).transpose(0, 1)


class StandardizedLoss(NumberLoss):
    """The mean squared error in units of each target's standard deviation, so that all count alike."""

    std: Tensor

    def __init__(self, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("std", std.detach().clone())

    def forward(self, pred: Tensor, y: Tensor, reduction: str | None = None) -> Tensor:
        return super().forward(pred / self.std, y.reshape(pred.shape) / self.std, reduction)
