"""Small models, data and callbacks that many tests share."""

import sys

import pytest
import torch
from torch import nn

from learnkit import Callback, DataLoaders, Learner


def blobs(n=96, features=8, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (n,), generator=generator)
    return torch.randn(n, features, generator=generator) + 2 * torch.eye(classes, features)[y], y


def batches(x, y, bs=16):
    return list(zip(x.split(bs), y.split(bs), strict=True))


def mlp(features=8, classes=3, norm=True):
    body = nn.Sequential(nn.Linear(features, 16), *[nn.BatchNorm1d(16)] * norm, nn.ReLU())
    return nn.Sequential(body, nn.Linear(16, classes))


def learner(model=None, **kwargs):
    dls = DataLoaders.from_arrays(*blobs(), bs=16, normalize=True, vocab=["a", "b", "c"])
    return Learner(dls, mlp() if model is None else model, **{"splitter": list, **kwargs})


def switch(learn, precision, **options):
    return getattr(learn, f"to_{precision}")(**options)


def at(**events):
    """A callback made of functions: `at(after_batch=lambda run: ...)`."""
    cb = Callback()
    vars(cb).update(events)
    return cb


def throw(error, when=lambda run: True):
    def hook(run):
        if when(run):
            raise error

    return hook


def exact_state(learn):
    """Copies of the masters and the buffers."""
    from learnkit.precision import exact_weights

    with exact_weights(learn.model):
        return {name: t.cpu().clone() for name, t in learn.model.state_dict().items()}


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False)


def relative(found, truth):
    found, truth = (
        torch.view_as_real(t) if t.is_complex() else t for t in (found.detach().cpu(), truth.detach().cpu())
    )
    return ((found.double() - truth.double()).norm() / truth.double().norm()).item()


def needs_real_kernels(device):
    """A simulated GPU has no sparse or nested tensors, and lacks a few ops."""
    if torch.device(device).type == "cuda" and "stand_in_gpu" in sys.modules:
        pytest.skip("the GPU is simulated")


class ReadsPadding(nn.Module):
    """In eval mode, torch's fused encoder gives zeros for padding, and its plain one does not."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1))


def padded_texts():
    ids = torch.randint(1, 10, (8, 6))
    ids[1:, 3:] = 0
    return DataLoaders(*[[(ids, torch.randint(3, (8,)))]] * 2)
