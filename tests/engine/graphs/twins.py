"""Run the same work with CUDA graphs and without, and count the replays."""

import copy
import gc
import random
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from tests.helpers import batches, blobs, exact_state, switch

# A real card's kernels need not repeat their last bits.
TOLERANCE = {"rtol": 0, "atol": 0} if "stand_in_gpu" in sys.modules else {"rtol": 2e-2, "atol": 2e-2}


@contextmanager
def counting():
    counts, graph = SimpleNamespace(replays=0, captures=0), torch.cuda.CUDAGraph
    replay, begin = graph.replay, graph.capture_begin

    def count_replay(self):
        counts.replays += gc.isenabled()  # It is off for a capture, which has a replay of its own.
        replay(self)

    def count_capture(self, *args, **kwargs):
        counts.captures += 1
        begin(self, *args, **kwargs)

    with mock.patch.object(graph, "replay", count_replay), mock.patch.object(graph, "capture_begin", count_capture):
        yield counts


def net(features=8, out=3, p=0.2):
    layers = [nn.Linear(features, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(p), nn.Linear(16, out)]
    return nn.Sequential(*layers)


def data(n_train=12, n_valid=0):
    return DataLoaders(batches(*blobs(16 * n_train)), batches(*blobs(16 * n_valid, seed=1)) if n_valid else None)


def fit(learn):
    learn.fit(1)


def same_as_eager(model, work=fit, dls=None, precision="fp16", cuda_graphs=None, **options):
    """Asserts that `work(learn)` returns the same, and leaves the same weights and RNGs. Returns the counts."""
    results = []
    for setting in (False, cuda_graphs):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        learn = Learner(dls or data(), copy.deepcopy(model), device="cuda", cuda_graphs=setting, **options)
        switch(learn, precision)
        with counting() as counts:
            returned = work(learn)
        assert setting is not False or counts.captures == 0
        draws = torch.rand(1, device="cuda").item(), torch.rand(1).item(), random.random(), np.random.rand()
        results.append((returned, learn.recorder.losses, exact_state(learn), draws))
    torch.testing.assert_close(results[1], results[0], equal_nan=True, **TOLERANCE)
    counts.learn = learn
    return counts


class Code(nn.Module):
    """A module of the user's own."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.code(self, x)
