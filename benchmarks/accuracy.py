"""Validation accuracy on real data, in fp16 and in fp32, from the library's defaults.

    python benchmarks/accuracy.py camvid PATH      # PATH holds train, trainannot, val and valannot
    python benchmarks/accuracy.py cifar PATH       # PATH holds train/<class> and valid/<class>

It needs the `vision` extra, downloads resnet18's weights, and exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

from learnkit import accuracy
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders, unet_learner, vision_learner

CODES = [
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
    "void",
]
LARGEST_GAP = 0.01


def camvid(path, precision):
    valid = (path / "val", path / "valannot")
    dls = SegmentationDataLoaders.from_folders(
        path / "train", path / "trainannot", valid=valid, codes=CODES, ignore="void", size=(96, 128), bs=8
    )
    learn = getattr(unet_learner(dls, "resnet18", metrics=accuracy), f"to_{precision}")()
    learn.unfreeze()
    learn.fit_one_cycle(4, 3e-3)
    return learn


def cifar(path, precision):
    dls = ImageDataLoaders.from_folder(path, size=64, bs=64)
    learn = getattr(vision_learner(dls, "resnet18", metrics=accuracy), f"to_{precision}")()
    learn.fine_tune(2)
    return learn


TASKS = {"camvid": (camvid, 0.86, [0, 1, 2]), "cifar": (cifar, 0.79, [0])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", help="by default three for camvid and one for cifar")
    args = parser.parse_args()
    train, least, seeds = TASKS[args.task]

    scores = {"fp16": [], "fp32": []}
    for seed in args.seeds or seeds:
        for precision, found in scores.items():
            torch.manual_seed(seed)
            start = time.perf_counter()
            learn = train(args.path, precision)
            found.append(learn.recorder.history[-1]["accuracy"])
            print(
                f"{args.task}, seed {seed}, {precision}: accuracy {found[-1]:.4f} "
                f"in {time.perf_counter() - start:.0f} s on {learn.device}, {len(learn.pins)} modules pinned to fp32",
                flush=True,
            )
    half, full = (statistics.mean(found) for found in scores.values())
    met = half >= least and abs(half - full) <= LARGEST_GAP
    print(f"Mean accuracy: fp16 {half:.4f}, fp32 {full:.4f}.")
    print(f"Target (fp16 at least {least}, within {LARGEST_GAP} of fp32): {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
