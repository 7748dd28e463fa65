"""What the tests of several processes have in common."""

import copy
import io
from contextlib import contextmanager, redirect_stdout
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.callbacks import GradientAccumulation
from tests.helpers import assert_same_bits, blobs, exact_state, mlp, switch

SGD = partial(torch.optim.SGD, momentum=0.9)


def everyone(value):
    """By torch alone, so that it does not rest on the code under test."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_alike(value):
    first, *others = everyone(value)
    assert all(other == first for other in others), (first, others)


def assert_in_step(learn):
    first, *others = everyone(exact_state(learn))
    for other in others:
        assert_same_bits(other, first)
    assert_alike((learn.pins, learn.recorder.loss_scales, learn.recorder.skipped))


def learner(model=None, precision="fp32", bs=16, data=None, **options):
    """160 training items, so five batches of 16 for each of two processes."""
    dls = DataLoaders.from_arrays(*data or blobs(200), bs=bs, vocab=["a", "b", "c"])
    options = {"loss_func": nn.CrossEntropyLoss(), "opt_func": SGD, "lr": 0.05, "splitter": None, **options}
    return switch(Learner(dls, mlp(norm=False) if model is None else model, **options), precision)


def accumulating(n_acc):
    """The callbacks for `n_acc` rows a step, in batches of 16."""
    return [GradientAccumulation(n_acc)] if n_acc > 16 else []


def plain_torch(model, steps, loss_func=None, lr=0.05):
    """The weights after one fp32 step on each of these batches."""
    model = copy.deepcopy(model)
    opt = SGD(model.parameters(), lr=lr)
    for x, y in steps:
        opt.zero_grad()
        (loss_func or nn.CrossEntropyLoss())(model(x), y).backward()
        opt.step()
    return dict(model.state_dict())


def in_order(x, y, bs):
    return DataLoaders.from_dsets(torch.utils.data.TensorDataset(x, y), bs=bs, shuffle=False)


@contextmanager
def printed():
    with redirect_stdout(io.StringIO()) as output:
        yield output


@contextmanager
def late_all_reduces():
    """The sizes of the all-reduces of gradients that did not happen during a backward pass."""
    sizes, all_reduce = [], dist.all_reduce

    def counted(t, *args, **options):
        if t.is_floating_point():
            sizes.append(t.numel())
        return all_reduce(t, *args, **options)

    with patch.object(dist, "all_reduce", counted):
        yield sizes
