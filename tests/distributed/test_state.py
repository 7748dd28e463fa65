"""Processes that were set up differently train one model on one split, or say why they cannot."""

import random
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, random_split

from learnkit import DataLoaders, Learner
from learnkit._utils.collectives import own_device
from tests.distributed.shared import SGD, assert_alike, assert_in_step, everyone, learner
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp


def numbered(n):
    return torch.arange(n).float()[:, None].repeat(1, 8), torch.arange(n) % 3


def split_by_torch():
    train, valid = random_split(TensorDataset(*numbered(80)), [64, 16])
    return DataLoaders(DataLoader(train, 8, shuffle=True), DataLoader(valid, 8))


def with_generator():
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return DataLoaders(DataLoader(TensorDataset(*numbered(64)), 8, shuffle=True, generator=generator))


def with_distributed_sampler():
    data = TensorDataset(*numbered(64))
    return DataLoaders(DataLoader(data, 8, sampler=DistributedSampler(data)))


def with_workers():
    return DataLoaders(DataLoader(TensorDataset(*numbered(64)), 8, shuffle=True, num_workers=1))


def unseeded_arrays():
    return DataLoaders.from_arrays(*numbered(80), bs=8, seed=None)


@pytest.mark.parametrize(
    "make", [split_by_torch, with_generator, with_distributed_sampler, with_workers, unseeded_arrays]
)
def test_with_different_seeds_each_item_is_read_once_an_epoch(rank, make):
    def note(run):
        read.setdefault((run.epoch, run.training), []).extend(run.xb[0][:, 0].int().tolist())

    learner()  # A DistributedSampler needs the group.
    torch.manual_seed(rank)
    learn, read = Learner(make(), mlp(), nn.CrossEntropyLoss()), {}
    learn.fit(2, cbs=at(before_batch=note))
    both = everyone(read)
    for epoch in range(2):
        items = [i for own in both for training in (True, False) for i in own.get((epoch, training), ())]
        assert sorted(items) == list(range(80 if learn.dls.valid else 64))
    assert len(read[0, True]) == 32 and read[0, True] != read[1, True]
    assert_in_step(learn)


def test_the_first_process_s_weights_hold(rank):
    torch.manual_seed(rank)
    learn = learner(mlp(), "fp16")
    first = everyone(exact_state(learn))[0]
    with torch.inference_mode():
        assert_alike(learn.validate())
    assert_same_bits(exact_state(learn), first)


def draws():
    return [float(torch.rand(())), random.random(), np.random.rand()]


def test_with_one_seed_the_random_numbers_differ_in_a_fit_and_not_after_it(rank):
    learn, drawn = learner(), []
    for _ in range(2):
        learn.fit(1, cbs=at(after_pred=lambda run: drawn.extend(draws())))
    assert len({value for own in everyone(drawn) for value in own}) == sum(everyone(len(drawn)))
    assert_alike(draws())
    torch.manual_seed(rank)
    learn.fit(1)
    assert len(set(everyone(draws()[0]))) == 2


class Centring(nn.Module):
    """Keeps a running mean that training uses, a growing buffer, and a carry that is each process's own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("peaks", torch.zeros(0))
        self.register_buffer("carry", torch.zeros(()), persistent=False)
        self.used = []

    def forward(self, x):
        if self.training:
            self.used.append(self.centre.tolist())
            self.centre.data.lerp_(x.mean(0), 0.5)
            self.peaks, self.carry = torch.cat([self.peaks, x[x > 3]]), x.sum()
        return x - self.centre


def test_buffers_that_training_reads_are_the_first_process_s(rank):
    learn = learner(nn.Sequential(Centring(), mlp()))
    learn.fit(2)
    assert_alike(learn.model[0].used)
    assert len(set(everyone(float(learn.model[0].carry)))) == 2
    assert_in_step(learn)


def test_drift_is_corrected_with_a_warning(rank):
    learn = learner()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.fit(1, lr=0.01 * (rank + 1))
    assert sum("drifted apart" in str(warning.message) for warning in caught) == (rank == 0)
    assert_in_step(learn)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*blobs(20), strict=True))


def test_a_stream_can_be_scored_but_not_trained_on(rank):
    learn = Learner(DataLoaders(DataLoader(Stream(), 3), DataLoader(Stream(), 3)), mlp(), nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="cannot be sharded across 2 processes"):
        learn.fit(1)
    assert learn.get_preds()[1].equal(blobs(20)[1])


def test_what_must_be_alike_is_named(rank):
    def fit(data=None, model=None, epochs=1, precision="fp32"):
        dls = DataLoaders(batches(*data or blobs(64)))
        getattr(Learner(dls, model or mlp(), nn.CrossEntropyLoss(), SGD), f"to_{precision}")().fit(epochs)

    x, y = blobs(64)
    for options, message in [
        ({"data": blobs(64, seed=rank)}, "training data holds other items in process 1"),
        ({"data": (x, y.index_fill(0, torch.tensor(3), rank))}, "training data holds other items in process 1"),
        ({"data": blobs(64 + 32 * rank)}, "64 items in 4 batches of 16 in process 0, and 96"),
        ({"model": mlp(classes=3 + rank)}, r"the shape of 1.weight is \(3, 16\), but in process 1 it is \(4, 16\)"),
        ({"epochs": 1 + rank}, "the number of epochs is 1"),
        ({"precision": ["fp32", "fp16"][rank]}, "the precision is fp32"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**options)


def test_a_learner_inside_a_callback_is_shared_too(rank):
    torch.manual_seed(rank)
    inner, outer = learner(mlp()), learner()
    outer.fit(1, cbs=at(after_epoch=lambda run: inner.fit(1)))
    assert_in_step(inner)
    assert_in_step(outer)


@pytest.mark.parametrize(
    ("gpus", "by_torchrun", "expected"), [(0, True, "cpu"), (4, True, "cuda:2"), (1, False, "cuda:0"), (2, True, None)]
)
def test_the_third_process_picks_its_device(monkeypatch, gpus, by_torchrun, expected):
    monkeypatch.setenv("LOCAL_RANK", "2")
    if by_torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    with patch.multiple(torch.cuda, is_available=lambda: gpus > 0, device_count=lambda: gpus, current_device=lambda: 0):
        if expected:
            assert own_device() == torch.device(expected)
        else:
            with pytest.raises(ValueError, match=r"At least 3 processes .* number of GPUs is 2"):
                own_device()
