"""The default model for tables: an ensemble of MLPs that share their weights, over embeddings of the columns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.data.targets.losses import NumberLoss
from learnkit.pretrained import bounded
from learnkit.tabular.embeddings import NumberEmbedding
from learnkit.tabular.migrations import PiecewiseLinear  # Pickles of 0.2.0 look for it here.


class TabularModel(nn.Module):
    """Takes the numbers and the codes of an `Encoding`. `outputs` has the width of each head.

    The ensemble follows TabM-mini, of Gorishniy, Kotelnikov and Babenko. With no `members`, it is 0.2.0's single MLP.
    """

    y_mean: Tensor
    y_std: Tensor
    takes_per_member = False  # Also for a pickle of 0.2.0, which lacks the attribute.
    y_range: Sequence[float] | None = None

    def __init__(
        self,
        n_numbers: int,
        n_categories: int,
        n_codes: int,
        outputs: Sequence[int],
        bins: int,
        layers: Sequence[int] = (128, 128),
        dropout: float = 0.0,
        width: int = 8,
        members: int = 0,
        y_range: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.recipe = {"kind": "tabular", "n_numbers": n_numbers, "n_categories": n_categories, "n_codes": n_codes}
        self.recipe |= {"outputs": list(outputs), "bins": bins, "layers": list(layers), "dropout": dropout}
        self.recipe |= {"width": width, "members": members}
        if y_range is not None:
            self.recipe["y_range"] = self.y_range = y_range
        self.outputs, self.takes_per_member = list(outputs), members > 0
        self.numbers = (NumberEmbedding if members else PiecewiseLinear)(n_numbers, bins, width)
        self.categories = nn.Embedding(n_codes, width, padding_idx=0)
        with torch.no_grad():
            self.categories.weight *= 0.1  # So that a rare category, which hardly trains, is much like an unknown one.
        sizes = [(n_numbers + n_categories) * width, *layers]
        self.body = nn.Sequential()
        if members:
            self.body.append(MemberScales(members, n_numbers + n_categories, width))
        for a, b in zip(sizes, layers, strict=False):
            norm = [nn.LayerNorm(b, elementwise_affine=False)] if members else []
            self.body.extend([nn.Linear(a, b), *norm, nn.ReLU(), nn.Dropout(dropout)])
        self.head = MemberHeads(members, sizes[-1], sum(outputs)) if members else nn.Linear(sizes[-1], sum(outputs))
        if members:  # LayerNorm bounds what the body can give, so a long tail needs a way around it.
            self.skip = nn.Parameter(torch.zeros(n_numbers * sum(outputs)))  # Flat, so it has no weight decay.
        # The head learns values near 1, whether the targets are shares or prices.
        self.register_buffer("y_mean", torch.zeros(sum(outputs)))
        self.register_buffer("y_std", torch.ones(sum(outputs)))

    def forward(self, numbers: Tensor, codes: Tensor, *, per_member: bool = False) -> Any:
        embedded, values = self.numbers(numbers)
        out = self.head(self.body(torch.cat([embedded, self.categories(codes)], 1).flatten(1)))
        if self.takes_per_member:
            out = (out if per_member else out.mean(0)) + values @ self.skip.view(values.shape[1], -1)
        out = bounded(out * self.y_std + self.y_mean, self.y_range)
        return out if len(self.outputs) == 1 else torch.split(out, self.outputs, -1)


class MemberScales(nn.Module):
    """From `(rows, features)` to `(members, rows, features)`: each member scales each column by a weight of its own."""

    GAIN = 3  # The weights learn this many times faster than others, so that a useless column fades early.

    def __init__(self, members: int, n_columns: int, width: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.randn(members * n_columns) / self.GAIN)  # Flat, so it has no weight decay.
        self.members, self.width = members, width

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.GAIN * self.scales[:, None].expand(-1, self.width)).reshape(self.members, 1, -1)


class MemberHeads(nn.Module):
    """A linear layer for each member."""

    def __init__(self, members: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, n_in, n_out).uniform_(-1, 1) / n_in**0.5)
        self.bias = nn.Parameter(torch.zeros(n_out))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class StandardizedLoss(NumberLoss):
    """The mean squared error in units of each target's standard deviation, so that all count alike."""

    std: Tensor

    def __init__(self, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("std", std.detach().clone())

    def forward(self, pred: Tensor, y: Tensor, reduction: str | None = None) -> Tensor:
        return super().forward(pred / self.std, y.reshape(pred.shape) / self.std, reduction)
