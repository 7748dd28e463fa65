"""The README's recipe on few or many photos, beside logistic regression on the same frozen features.

    python benchmarks/small_data.py PATH [--photos 60 150 1000 10000] [--arch resnet18] [--size 64]

PATH holds CIFAR-10 as train/<class> and valid/<class>. Each seed has its own classes and photos, of which the loaders
hold a fifth out. Both methods are scored on 600 other photos. From 10,000 photos on, all are trained on, and all of
valid/ is scored.
It exits with 1 if logistic regression wins on average.
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

from learnkit.callbacks import ProgressCallback
from learnkit.vision import ImageDataLoaders, get_image_files, vision_learner

N_CLASSES, SCORED, ALL = (3, 5, 10), 600, 10_000


def features(learn, dl):
    with torch.no_grad():
        batches = [(learn.model.encoder.eval()(x).cpu(), y.cpu()) for x, y in dl.ordered()]
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def compare(args, photos, seed):
    draw = random.Random(f"{photos} {seed}")
    whole = photos >= ALL
    classes = sorted(folder.name for folder in (args.path / "train").iterdir())
    classes = classes if whole else draw.sample(classes, N_CLASSES[seed % len(N_CLASSES)])
    train, scored = (
        [file for name in classes for file in draw.sample(get_image_files(args.path / part / name), n // len(classes))]
        for part, n in (("train", photos), ("valid", ALL // 5 if whole else SCORED))
    )
    torch.manual_seed(seed)
    dls = ImageDataLoaders.from_path_func(
        args.path, train, lambda file: file.parent.name, size=args.size, valid_pct=0 if whole else 0.2
    )
    learn = vision_learner(dls, args.arch).remove_cb(ProgressCallback)
    test = learn.dls.test_dl([(file, file.parent.name) for file in scored], with_labels=True)
    reference = LogisticRegression(max_iter=1000).fit(*features(learn, learn.dls.train)).score(*features(learn, test))
    learn.to_fp16().fine_tune(2)
    return learn.validate(test)["accuracy"], reference


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--photos", type=int, nargs="+", default=[60, 150, 1000])
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, met = parser.parse_args(), True
    for photos in args.photos:
        pairs = [compare(args, photos, seed) for seed in args.seeds]
        ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
        each = ", ".join(f"{a:.3f} / {b:.3f}" for a, b in pairs)
        print(f"{photos} photos: fine_tune {ours:.3f}, logistic regression {theirs:.3f} ({each})", flush=True)
        met &= ours >= theirs
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
