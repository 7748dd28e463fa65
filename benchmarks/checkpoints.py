"""What saving costs: `learn.save` beside a synced `torch.save`, and a fit with a Checkpoint beside one without."""

import contextlib
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import timm
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.callbacks import Checkpoint


def ratio(ours, theirs, clock, repeats=7):
    """The median over interleaved runs."""

    def seconds(job):
        start = clock()
        with contextlib.redirect_stdout(io.StringIO()):
            job()
        return clock() - start

    seconds(ours), seconds(theirs)
    return statistics.median(seconds(ours) / seconds(theirs) for _ in range(repeats))


def main(folder):
    images = DataLoaders([(torch.randn(4, 3, 32, 32), torch.randint(10, (4,)))])
    learn = Learner(images, timm.create_model("resnet18", num_classes=10), nn.CrossEntropyLoss(), path=folder)
    with contextlib.redirect_stdout(io.StringIO()):
        learn.fit(1)

    def torch_save():
        with (folder / "plain.pt").open("wb") as file:
            torch.save({"model": learn.model.state_dict(), "opt": learn.opt.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    print(
        f"resnet18 with AdamW, save / torch.save: {ratio(lambda: learn.save('a'), torch_save, time.perf_counter):.2f}"
    )

    rows = DataLoaders.from_arrays(torch.randn(80_000, 8), torch.randint(3, (80_000,)), bs=32)
    small = Learner(rows, nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3)), path=folder)
    slower = ratio(lambda: small.fit(1, cbs=Checkpoint("b.pth", resume=False)), lambda: small.fit(1), time.process_time)
    print(f"2,000 steps of a small MLP, with / without Checkpoint: {slower:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
