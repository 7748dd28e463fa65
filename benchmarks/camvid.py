"""Pixel accuracy on CamVid: on its validation split, or on a drive that is held out of the training set.

    python benchmarks/camvid.py PATH [--hold-out 0006R0] [--recipes plain example fastai] [--precision fp16]

PATH holds train, trainannot, val and valannot. "example" is the recipe of examples/camvid.py. "plain" is four epochs
with flips and no detail stage. "fastai" is its unet_learner on resnet18, and needs the `bench` extra.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import timm
import torch

from learnkit.callbacks import ProgressCallback
from learnkit.vision import SegmentationDataLoaders, get_image_files, unet_learner

sys.path.append(str(Path(__file__).parents[1]))
from examples.camvid import CODES, EPOCHS, train

SIZE, VOID = (96, 128), CODES.index("void")


def split(args):
    images = get_image_files(args.path / "train") + ([] if args.hold_out else get_image_files(args.path / "val"))
    pairs = [(file, file.parent.with_name(f"{file.parent.name}annot") / f"{file.stem}.png") for file in images]
    return pairs, [
        file.name.startswith(args.hold_out) if args.hold_out else file.parent.name == "val" for file in images
    ]


def plain(args):
    dls = SegmentationDataLoaders.from_pairs(*split(args), codes=CODES, ignore="void", size=SIZE)
    learn = getattr(unet_learner(dls, detail=False), f"to_{args.precision}")().remove_cb(ProgressCallback)
    learn.unfreeze().fit_one_cycle(4, 3e-3)
    return learn.recorder.history[-1]["accuracy"]


def example(args):
    return train(*split(args), SIZE, EPOCHS, args.precision).recorder.history[-1]["accuracy"]


def fastai(args):
    from fastai.vision import all as fa

    pairs, held_out = split(args)
    dls = fa.DataBlock(
        (fa.ImageBlock, fa.MaskBlock(CODES)),
        getters=[fa.ItemGetter(0), fa.ItemGetter(1)],
        splitter=fa.MaskSplitter(held_out),
        item_tfms=fa.Resize(SIZE, "squish"),
        batch_tfms=[fa.Flip(), fa.Normalize.from_stats(*fa.imagenet_stats)],
    ).dataloaders(pairs, bs=8)

    def resnet18(**_):
        return timm.create_model("resnet18", pretrained=True)

    def accuracy(pred, y):
        return (pred.argmax(1) == y)[y != VOID].float().mean()

    loss = fa.CrossEntropyLossFlat(axis=1, ignore_index=VOID)
    learn = fa.unet_learner(dls, resnet18, normalize=False, cut=-2, loss_func=loss, metrics=accuracy)
    with learn.no_bar():
        learn.fine_tune(3)
    return learn.recorder.values[-1][-1]


RECIPES = {recipe.__name__: recipe for recipe in (plain, example, fastai)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--hold-out", choices=["0001TP", "0006R0", "0016E5"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["plain", "example"])
    parser.add_argument("--precision", choices=["fp16", "bf16", "fp32"], default="fp16")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for name in args.recipes:
        start, scores = time.perf_counter(), []
        for seed in args.seeds:
            torch.manual_seed(seed)
            scores.append(RECIPES[name](args))
        seconds, each = (time.perf_counter() - start) / len(scores), ", ".join(f"{score:.4f}" for score in scores)
        print(f"{name}: accuracy {statistics.mean(scores):.4f} ({each}), {seconds:.0f} s a run", flush=True)


if __name__ == "__main__":
    main()
