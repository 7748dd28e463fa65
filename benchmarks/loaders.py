"""What the loaders cost beside torch's own, a batch of images, and the memory of an interpretation as the data grows.

python benchmarks/loaders.py
"""

import resource
import sys
from collections import deque
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from report import heading, interleaved, row
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import DataLoaders, Learner, SegmentationInterpretation
from learnkit.vision import ImageDataLoaders, aug_transforms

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


def images(folder):
    rng, shapes = np.random.default_rng(0), [(500, 375), (375, 500), (500, 333)]
    heading(f"Image loaders on the CPU, with {BS} cached images in a batch", "files", "augment", "time a batch")
    for files, size, n in (("32 × 32", 32, 1024), ("photos, at 224", 224, 128)):
        for i in range(n):
            (path := Path(folder, str(size), "ab"[i % 2])).mkdir(parents=True, exist_ok=True)
            noise = Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
            noise.resize((32, 32) if size == 32 else shapes[i % 3]).save(path / f"{i}.jpg")
        for name, augment in (("the default", True), ("aug_transforms()", aug_transforms())):
            options = {"size": size, "bs": BS, "augment": augment, "valid_pct": 0, "num_workers": 0}
            dl = ImageDataLoaders.from_folder(path.parent, **options).train
            (seconds,) = interleaved([lambda dl=dl: deque(dl, 0)], ROUNDS)
            row(files, name, f"{median(seconds) / len(dl) * 1e3:.1f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    memory()
    speed()
    with TemporaryDirectory() as folder:
        images(folder)
