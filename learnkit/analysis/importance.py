"""Permutation importance: how much the loss rises when one column's values are shuffled among the rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils.data import TensorDataset

from learnkit.data import DataLoaders, Loader
from learnkit.data.sources.indexed import Indexed

Positions = list[tuple[int, int]]
"""Where one column of the table is: for each part, the index of the input and the column in it."""


def permutation_importance(
    dls: DataLoaders, dl: Loader, loss_on: Callable[[Loader], float], repeats: int
) -> dict[str, float]:
    source = dl.source
    if not (isinstance(source, Indexed) and source.workers is None and (columns := _columns(dls, dl))):
        raise ValueError("Permutation importance needs a table: TabularDataLoaders, or from_arrays with 2-D inputs.")
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}.")
    tensors, generator = source.data.tensors, torch.Generator().manual_seed(0)
    orders = [torch.randperm(source.n_items, generator=generator, device="cpu") for _ in range(repeats)]
    shuffled = [part.clone() for part in tensors]
    changed, plain = dl.with_source(replace(source, data=TensorDataset(*shuffled))), loss_on(dl)

    def reordered(positions: Positions, order: torch.Tensor | slice) -> Loader:
        for which, at in positions:
            shuffled[which][:, at] = tensors[which][order, at]
        return changed

    rises = {}
    for name, positions in columns.items():
        rises[name] = sum(loss_on(reordered(positions, order)) for order in orders) / repeats - plain
        reordered(positions, slice(None))
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))


def _columns(dls: DataLoaders, dl: Loader) -> dict[str, Positions]:
    if hasattr(dls.preprocess, "input_groups"):
        return dls.preprocess.input_groups()  # type: ignore[no-any-return]
    inputs, names = dl.inputs_and_targets(dl.dataset.tensors)[0], dict(enumerate(dls.input_columns()))
    columns: dict[str, Positions] = {}
    for which, x in enumerate(inputs):
        prefix = f"x{which + 1}" if inputs[1:] else "x"
        titles = names.get(which) or [f"{prefix}[{at}]" for at in range(x.shape[1] if x.ndim == 2 else 0)]
        columns |= {title: [(which, at)] for at, title in enumerate(titles)}
    return columns
