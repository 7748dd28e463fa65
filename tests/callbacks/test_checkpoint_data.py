"""A resumed fit reads the batches of an unbroken one, whatever the loader."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from learnkit import DataLoaders
from learnkit.callbacks import Checkpoint
from tests.helpers import assert_same_bits, blobs
from tests.resuming import Break, Crash, assert_resumes, ctrl_c, new_learner, outcome


def one_cycle(learn, cbs):
    learn.fit_one_cycle(3, cbs=cbs)


class Noisy(Dataset):
    """Augments from each global generator and, if asked to, from its own."""

    def __init__(self, n=32, own=False):
        self.x, self.y = blobs(n)
        self.transforms = [
            {"numpy": np.random.default_rng(0), "old": np.random.RandomState(0), "python": random.Random(0)}
        ] * own

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        own = sum(rng.random() for transform in self.transforms for rng in transform.values())
        return self.x[i] + torch.rand(8) + np.random.rand() + random.random() + own, self.y[i]


class Stream(IterableDataset):
    def __iter__(self):
        x, y = blobs(32)
        return ((x[i] + random.random(), y[i]) for i in random.sample(range(32), 32))


class CountsEpochs(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 32

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(32), 32))


def valid():
    return DataLoader(Noisy(8), 8)


LOADERS = {
    "dataset": lambda: DataLoaders.from_dsets(Noisy(), Noisy(8), bs=8),
    "dataset in workers": lambda: DataLoaders.from_dsets(Noisy(), Noisy(8), bs=8, num_workers=2),
    "torch": lambda: DataLoaders(DataLoader(Noisy(), 8, shuffle=True), valid()),
    "torch in workers": lambda: DataLoaders(DataLoader(Noisy(), 8, shuffle=True, num_workers=2), valid()),
    "generator": lambda: DataLoaders(DataLoader(Noisy(), 8, True, generator=torch.Generator().manual_seed(0)), valid()),
    "generators in the dataset": lambda: DataLoaders(DataLoader(Noisy(own=True), 8, shuffle=True), valid()),
    "sampler": lambda: DataLoaders(DataLoader(Noisy(), 8, sampler=CountsEpochs()), valid()),
    "stream": lambda: DataLoaders(DataLoader(Stream(), 8), valid()),
    "list": lambda: DataLoaders(list(DataLoader(Noisy(), 8)), valid()),
}


@pytest.mark.parametrize("kind, n", [*itertools.product(LOADERS, [6]), ("generator", 8), ("stream", 8)])
def test_data_order_and_augmentation(kind, n):
    script = (lambda learn, cbs: learn.fit(3, cbs=cbs)) if kind == "stream" else one_cycle  # That needs a length.
    assert assert_resumes(script, n, ctrl_c, data=LOADERS[kind], seed=kind != "list")[1] == 12 - n


def test_persistent_workers_start_anew_for_each_epoch():
    def data():
        return DataLoaders(DataLoader(Noisy(), 8, shuffle=True, num_workers=1, persistent_workers=True), valid())

    unbroken = new_learner(data=data)
    one_cycle(unbroken, Checkpoint("unbroken.pth"))
    expected = outcome(unbroken)
    with pytest.raises(Crash):
        one_cycle(new_learner(data=data), [Checkpoint("run.pth", 2), Break(7)])
    resumed = new_learner(data=data, seed=1)
    one_cycle(resumed, Checkpoint("run.pth"))
    assert_same_bits(outcome(resumed), expected)
    assert resumed.dls.train.source.loader.persistent_workers
