"""What the loaders cost beside torch's own, and the memory of an interpretation as the data grows.

python benchmarks/loaders.py
"""

import resource
import sys
from collections import deque
from statistics import median

import torch
from report import heading, interleaved, row
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import DataLoaders, Learner, SegmentationInterpretation

ROWS, BS, ROUNDS = 32_000, 64, 5


class Scenes:
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return torch.rand(3, 96, 128), torch.randint(12, (96, 128))


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def memory():
    heading("An interpretation's memory", "masks of 96 × 128", "peak of the process")
    for n in (200, 2000):
        learn = Learner(DataLoaders.from_dsets(Scenes(n), Scenes(n), bs=8), nn.Conv2d(3, 12, 1), device="cpu")
        SegmentationInterpretation.from_learner(learn)
        row(f"{n:,}", f"{peak_mb():.0f} MB")


def speed():
    x, y = torch.randn(ROWS, 8), torch.randint(3, (ROWS,))
    pairs, ready = list(zip(x, y, strict=True)), [(x[:BS], y[:BS])] * (ROWS // BS)
    normalized = DataLoaders.from_arrays(x, y, 0, BS, normalize=True, device="cpu")
    loaders = {
        "torch, TensorDataset": DataLoader(TensorDataset(x, y), BS, shuffle=True),
        "from_arrays": DataLoaders.from_arrays(x, y, 0, BS, device="cpu").train,
        "from_arrays, normalized": normalized.train,
        "torch, list of items": DataLoader(pairs, BS, shuffle=True),
        "from_dsets, list of items": DataLoaders.from_dsets(pairs, bs=BS, device="cpu").train,
        "ready-made batches": DataLoaders(ready, device="cpu").train,
    }
    jobs = {name: (lambda dl=dl: deque(dl, 0)) for name, dl in loaders.items()}
    jobs["item_batch"] = lambda: [normalized.item_batch(x[0].numpy()) for _ in ready]
    heading(f"Loaders, with {BS} rows of 8 columns in a batch", "loader", "time a batch")
    for name, seconds in zip(jobs, interleaved(jobs.values(), ROUNDS), strict=True):
        row(name, f"{median(seconds) / len(ready) * 1e6:.1f} µs")


if __name__ == "__main__":
    torch.set_num_threads(1)
    memory()
    speed()
