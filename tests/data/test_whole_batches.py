"""Transforms get only whole batches, and each batch reaches the GPU as its loader yielded it."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import DataLoaders, Learner, Normalize
from learnkit.data import Loader

X, Y = torch.arange(48.0).view(24, 2), torch.arange(24) % 3
ROLLED = X.view(3, 8, 2).roll(-1, 1).flatten(0, 1)
MAKERS = {
    "arrays": lambda **options: DataLoaders.from_arrays(X, Y, 0, 8, shuffle=False, **options),
    "dataset": lambda **options: DataLoaders.from_dsets(list(zip(X, Y, strict=True)), None, 8, **options),
    "torch": lambda **options: DataLoaders(DataLoader(TensorDataset(X, Y), 8), **options),
    "list": lambda **options: DataLoaders(list(DataLoader(TensorDataset(X, Y), 8)), **options),
    "items that are batches": lambda **options: DataLoaders(
        DataLoader(list(zip(X.split(8), Y.split(8), strict=True)), None), **options
    ),
}


def next_row(batch):
    """Fails on fewer than eight rows, and on a GPU fatally."""
    x, y = batch
    return x[torch.arange(1, 9, device=x.device) % 8], y


@pytest.mark.parametrize("maker", MAKERS)
def test_a_transform_that_mixes_rows_gets_only_whole_batches(maker, device):
    dls = MAKERS[maker](n_inp=1, device=device)
    dls.train.add_tfm(next_row)
    assert dls.train.labelled
    for batch, rows in [
        (dls.train.first(), range(8)),
        (dls.train.first(2), range(2)),
        (dls.train.take([23, 1, 7]), [23, 1, 7]),
    ]:
        assert torch.equal(batch[0].cpu(), ROLLED[list(rows)]) and torch.equal(batch[1].cpu(), Y[list(rows)])
    dls.check_normalization(Normalize([0, 0], [1, 1]))
    assert dls.target_for(None).kind == "category"


class Pairs:
    def __init__(self, fixed):
        self.fixed, self.rng = fixed, random.Random(0)

    def __iter__(self):
        others = range(12, 24) if self.fixed else self.rng.sample(range(12, 24), 12)
        return iter(self.rng.sample(list(map(list, enumerate(others))), 12))


@pytest.mark.parametrize(("fixed", "rows"), [(True, [0, 12]), (False, [0, 1])])
def test_the_first_batch_of_a_batch_sampler_is_the_same_in_every_run_and_keeps_fixed_groups(fixed, rows):
    assert torch.equal(Loader(DataLoader(TensorDataset(X, Y), batch_sampler=Pairs(fixed))).first()[0], X[rows])


def test_a_graph_is_never_sliced_for_its_transform(device):
    edges = torch.stack([torch.arange(24), torch.arange(24).roll(1)])
    dls = DataLoaders([(X, edges, Y)], n_inp=2, device=device)
    dls.train.add_tfm(lambda batch: (batch[0][batch[1][1]], *batch[1:]))
    assert dls.target_for(None).kind == "category"
    assert torch.equal(dls.train.first()[0].cpu(), X.roll(1, 0))
    assert dls.show_batch(2).axes


def test_items_are_not_picked_from_batches_whose_rows_a_transform_has_changed():
    dl = MAKERS["arrays"]().train.add_tfm(lambda batch: [part.repeat_interleave(2, 0) for part in batch])
    with pytest.raises(ValueError, match="do not have a row for each"):
        dl.take([9])


class Refilling:
    def __init__(self):
        self.x, self.y = torch.zeros(4, 1).pin_memory(), torch.zeros(4).pin_memory()

    def fill(self, value):
        return self.x.fill_(value), self.y.fill_(value)

    def __iter__(self):
        return map(self.fill, range(6))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "make",
    [
        lambda data: data,
        lambda data: DataLoader(range(6), 1, collate_fn=lambda items: data.fill(*items)),
        lambda data: Loader.from_dataset(range(6), 1, collate_fn=lambda items: data.fill(*items)),
    ],
)
def test_a_loader_may_refill_one_pinned_buffer(make, monkeypatch):
    """A GPU that lags behind reads the host's memory late. Here that is after the last batch."""
    data, sent, to = Refilling(), [], torch.Tensor.to

    def note(tensor, *args, **kwargs):
        if kwargs.get("non_blocking") and tensor.shape == (4, 1):
            sent.append(tensor)
        return to(tensor, *args, **kwargs)

    if not data.x.is_pinned():  # A simulated GPU has no pinned memory.
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t is data.x or t is data.y)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t if t.is_pinned() else t.clone())
    monkeypatch.setattr(torch.Tensor, "to", note)
    Learner(DataLoaders(make(data)), nn.Linear(1, 1), nn.MSELoss(), device="cuda").fit(1)
    assert [int(x[0]) for x in sent[-6:]] == list(range(6))
