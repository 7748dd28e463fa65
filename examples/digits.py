"""Train a small network in fp16 on scikit-learn's bundled digits, and save a picture of its results."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from learnkit import DataLoaders, Learner, accuracy


def block(n_in: int, n_out: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, stride, 1), nn.BatchNorm2d(n_out), nn.ReLU())


torch.manual_seed(0)
digits = load_digits()
images = digits.images[:, None] / 16
dls = DataLoaders.from_arrays(images, digits.target, bs=64, normalize=True, vocab=digits.target_names)
model = nn.Sequential(block(1, 16, 1), block(16, 32, 2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

learn = Learner(dls, model, metrics=accuracy).to_fp16()
learn.fit_one_cycle(5, 1e-2)

picture = Path("out/digits.png")
picture.parent.mkdir(exist_ok=True)
learn.show_results(max_n=12).savefig(picture, dpi=150)
print(f"Trained in {learn.precision}. The results are in {picture}.")
