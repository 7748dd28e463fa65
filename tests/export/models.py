"""Small models with one awkward trait each. `CASES[name]` is `(make_model, make_x)`; all have 3 classes."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.export import container

VOCAB = ["cat", "NA", "été"]


def mlp(n_in=6, n_out=3, act=nn.ReLU):
    return nn.Sequential(nn.Linear(n_in, 32), nn.BatchNorm1d(32), act(), nn.Dropout(0.1), nn.Linear(32, n_out))


def cnn():
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0)
    head = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*features, *head).to(memory_format=torch.channels_last)


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(3, 16), nn.Linear(16, 16), nn.Linear(16, 3, bias=False)
        if tie:
            self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.mix(self.embed(ids)).tanh().mean(1))


class Constants(nn.Module):
    """Its predictions depend on tensors that are not in `state_dict`, and it keeps its last input."""

    def __init__(self):
        super().__init__()
        self.projection = torch.randn(16, 6).t()
        self.register_buffer("phase", torch.randn(16), persistent=False)
        self.head, self.last_training_input = nn.Linear(16, 3), None

    def forward(self, x):
        self.last_input = x
        if self.training:
            self.last_training_input = x
        return self.head(torch.sin(x @ self.projection.to(x.device) + self.phase))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Attention(nn.Module):
    def __init__(self, heads=2):
        super().__init__()
        self.position = nn.Parameter(torch.randn(5, 6))
        self.layer, self.head = nn.TransformerEncoderLayer(6, heads, 16, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.layer(x + self.position[: x.shape[1]]).mean(1))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 4), mlp(10)

    def forward(self, ids, amounts):
        return self.head(torch.cat([self.embed(ids), amounts], 1))


class Overflowing(nn.Module):
    """Its own code, not a layer's, goes past fp16's range."""

    def __init__(self):
        super().__init__()
        self.a, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = (self.a(x).tanh() + 2) * 30_000
        return self.head((h + h) / 60_000 - 2)


class Unusual(nn.Module):
    """A complex parameter, a sparse buffer, two views of one storage, and extra state."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.register_buffer("links", (torch.randn(6, 6) * (torch.rand(6, 6) < 0.5)).to_sparse())
        both = torch.randn(6, 2)
        self.register_buffer("gain", both[:, 0])
        self.register_buffer("shift", both[:, 1])
        self.head, self.temperature = nn.Linear(6, 3), 1 + torch.rand(()).item()

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def forward(self, x):
        x = torch.fft.irfft(torch.fft.rfft(x.float()) * self.filter) * self.gain + self.shift
        return self.head(torch.sparse.mm(self.links, x.t()).t()) / self.temperature


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(F.relu(x + torch.randn_like(x)))


def normed():
    hidden = nn.utils.spectral_norm(nn.Linear(6, 8))
    return nn.Sequential(hidden, nn.GELU(), nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)))


def table():
    return torch.randn(60, 6) * 5 + 20


CASES = {
    "mlp": (mlp, table),
    "channels_last": (cnn, lambda: torch.rand(60, 3, 10, 10)),
    "tied": (Tied, lambda: torch.randint(3, (60, 5))),
    "constants": (Constants, table),
    "lstm": (Recurrent, lambda: torch.randn(60, 9, 6)),
    "attention": (Attention, lambda: torch.randn(60, 5, 6)),
    "two_inputs": (TwoInputs, lambda: (torch.randint(3, (60,)), table())),
    "overflowing": (Overflowing, table),
    "normed": (normed, table),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)), table),
    "float64": (lambda: mlp().double(), table),
    "unusual": (Unusual, table),
}


def trained(make_model=mlp, make_x=table, precision="fp32", device="cpu", **options):
    """A learner after two epochs, and its raw inputs."""
    x = make_x()
    floats = any(part.is_floating_point() for part in (x if isinstance(x, tuple) else (x,)))
    dls = DataLoaders.from_arrays(x, torch.arange(60) % 3, bs=16, normalize=floats, vocab=VOCAB)
    learn = getattr(Learner(dls, make_model(), device=device, **options), f"to_{precision}")()
    learn.fit(2, 2e-2)
    return learn, x


def probs(learn, x):
    # An export holds no batch size, and CPU kernels round an element by its position in the batch.
    return learn.get_preds(learn.dls.test_dl(x, bs=16))[0]


def assert_agree(found, expected, within):
    torch.testing.assert_close(torch.as_tensor(found).double(), expected.double(), rtol=0, atol=within)


def description_of(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["learnkit.description"])


def rewritten(file, description):
    """A file with another description and a checksum to match."""
    container.write(Path("edited"), load_file(file), description)
    return "edited"
