"""The order of a training epoch: some items drawn more often than others, or batches of similar length."""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from learnkit.data.arrays import as_labels, as_tensor
from learnkit.data.targets.kinds import Target

Weights: TypeAlias = "Literal['balanced'] | Any"
"""What `weights=` takes: None, "balanced", or a number for each row."""


POOL = 50  # Batches that are sorted together. More save little padding, and give the same batches every epoch.


def training_weights(weights: Weights, rows: Tensor, n: int, labels: Any) -> Tensor | None:
    """The weights of the training `rows`, out of all `n`. `labels` has the classes of all rows, or is None."""
    if weights is None:
        return None
    if isinstance(weights, str):
        if weights != "balanced":
            raise ValueError(f'weights is "balanced" or a number for each row, such as df.weight; got {weights!r}.')
        if not isinstance(labels, Tensor):
            raise ValueError('weights="balanced" needs labels that are classes. Pass a weight for each row instead.')
        return _balanced(labels.cpu()[rows].reshape(len(rows), -1))
    values = as_tensor(weights, "weights").cpu().double()
    if values.shape != (n,):
        raise ValueError(f"weights needs one number for each of the {n} rows, but has shape {tuple(values.shape)}.")
    if not (values.isfinite().all() and (values >= 0).all() and values[rows].any()):
        raise ValueError("weights must be finite and not negative, and above 0 for some training row.")
    return values[rows]


def classes_of(dataset: Any) -> Tensor | None:
    """The labels that a dataset holds as torchvision's do, if they are classes."""
    held = [getattr(dataset, name) for name in ("targets", "labels") if hasattr(dataset, name)]
    held = [dataset.tensors[-1]] if isinstance(dataset, TensorDataset) else held
    return as_classes(as_labels(held[0], None, None)[0], None) if held and len(held[0]) == len(dataset) else None


def as_classes(y: Tensor | None, target: Target | None) -> Tensor | None:
    """`y`, if it has a class or a row of zeros and ones for each item."""
    if y is None or (target is not None and target.kind not in ("raw", "category", "multi_category")):
        return None
    one_each = y.shape[1:].numel() == 1 and not y.is_floating_point()
    return y if one_each or (y.ndim <= 2 and ((y == 0) | (y == 1)).all()) else None


def _balanced(labels: Tensor) -> Tensor:
    if labels.shape[1] == 1:
        _, places, counts = torch.unique(labels[:, 0], return_inverse=True, return_counts=True)
        return torch.reciprocal(counts[places].double())
    # With several labels an item, its rarest one decides. Having none is a class of its own.
    present = torch.cat([labels > 0, (labels == 0).all(1, keepdim=True)], 1).double()
    return (present / present.sum(0).clamp(min=1)).amax(1)


def weighted_order(weights: Tensor, generator: torch.Generator) -> Tensor:
    """As many draws as items, shuffled. Systematic sampling gives each item its share, give or take one draw."""
    n = len(weights)
    shuffled = torch.randperm(n, generator=generator, device="cpu")
    ends = weights[shuffled].cumsum(0)
    offset = torch.rand((), generator=generator, dtype=torch.float64, device="cpu")
    marks = (torch.arange(n, device="cpu") + offset) / n * ends[-1]
    drawn = shuffled[torch.searchsorted(ends, marks, right=True).clamp(max=n - 1)]
    return drawn[torch.randperm(n, generator=generator, device="cpu")]


def grouped(order: Tensor, lengths: Tensor, bs: int, generator: torch.Generator) -> Tensor:
    """`order`, rearranged so that each batch has items of similar length. The batches come in random order."""
    whole, rest = order.tensor_split([len(order) // bs * bs])
    pools = [pool[lengths[pool].argsort(stable=True)] for pool in torch.split(whole, POOL * bs)]
    batches = torch.cat(pools).view(-1, bs)
    return torch.cat([batches[torch.randperm(len(batches), generator=generator, device="cpu")].flatten(), rest])


def evenly_spaced(n: int, total: int) -> list[int]:
    """Up to `n` places among `total`, for a sample of data that may be sorted by class."""
    n = min(n, total)
    return [i * total // n for i in range(n)]
