"""Train a classifier from scratch with the standard ImageNet recipe, on one device or many.

    python examples/imagenet.py PATH
    torchrun --nproc-per-node gpu examples/imagenet.py PATH --arch resnet50 --bs 256

PATH holds train/ and val/ with a folder for each class, or just the class folders. Training takes random resized crops
and flips, SGD with momentum, label smoothing, and a linear warm-up followed by a cosine. After an interruption, the
same command resumes.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn
from torchvision.transforms import v2

from learnkit import Callback, DataLoaders, Learner, Normalize, accuracy, top_k_accuracy
from learnkit.callbacks import (
    Checkpoint,
    CSVLogger,
    GradientAccumulation,
    ParamScheduler,
    SchedCos,
    SchedLin,
    combine_scheds,
)
from learnkit.data import Loader
from learnkit.vision import ImageDataLoaders
from learnkit.vision.encoders import check_architecture
from learnkit.vision.reader import read_pixels


class Crops:
    """Crops are taken from the whole image, whereas learnkit's image loaders would resize it first."""

    def __init__(self, images, crop):
        self.files, self.labels, self.crop = images.files, images.labels, crop

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        return self.crop(read_pixels(self.files[i])[0]), self.labels[i]


class Throughput(Callback):
    """Adds the training images per second, summed over all processes, to the table of epochs."""

    def before_fit(self, run):
        run.names.append("images_per_s")

    def before_train(self, run):
        self._images, self._start = 0, time.perf_counter()

    def after_batch(self, run):
        self._images += len(run.yb[0]) * run.training

    def after_train(self, run):
        if run.device.type != "cpu":
            torch.accelerator.synchronize()
        self._rate = sum(run.world.gather(self._images)) / (time.perf_counter() - self._start)

    def score_epoch(self, run):
        run.record["images_per_s"] = round(self._rate)


def loaders(args, normalize):
    found = ImageDataLoaders.from_folder(args.path, size=args.size, bs=args.bs, cache_mb=0)
    random_crop = v2.Compose([v2.RandomResizedCrop(args.size), v2.RandomHorizontalFlip()])
    centre_crop = v2.Compose([v2.Resize(round(args.size * 256 / 224)), v2.CenterCrop(args.size)])
    options = {"bs": args.bs, "num_workers": args.workers, "collate_fn": found.preprocess.collate}
    train, valid = found.train.dataset, found.valid.dataset
    return DataLoaders(
        Loader.from_dataset(Crops(train, centre_crop), training=True, augmented=Crops(train, random_crop), **options),
        Loader.from_dataset(Crops(valid, centre_crop), **options),
        normalize=normalize,
        target=found.target,
        preprocess=found.preprocess,
    )


def sgd(groups, lr, weight_decay):
    """SGD with no weight decay on norms and biases."""
    params = [p for group in groups for p in group["params"]]
    weights, others = [p for p in params if p.ndim > 1], [p for p in params if p.ndim <= 1]
    return torch.optim.SGD([{"params": weights, "weight_decay": weight_decay}, {"params": others}], lr, momentum=0.9)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--arch", default="resnet50", help="a timm architecture")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--warmup", type=float, default=5, help="epochs; at most a quarter of the fit")
    parser.add_argument("--bs", type=int, default=128, help="images in a batch, in each process")
    parser.add_argument("--accumulate", type=int, default=1, help="batches for each step")
    parser.add_argument("--lr", type=float, default=0.1, help="for 256 images per step; scaled to the actual number")
    parser.add_argument("--wd", type=float, default=1e-4)
    parser.add_argument("--smoothing", type=float, default=0.1)
    parser.add_argument("--precision", choices=["fp16", "bf16", "fp32"], default="fp16")
    parser.add_argument("--sync-bn", action="store_true", help="BatchNorm over the images of all GPUs")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--workers", type=int, help="image-loading workers per process; by default, chosen from the cores"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="imagenet-run", help="a folder that all machines share")
    parser.add_argument("--save-every", type=int, default=1000, help="steps between checkpoints")
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if min(args.epochs, args.accumulate) < 1 or args.warmup < 0:
        parser.error("--epochs and --accumulate must be at least 1, and --warmup at least 0")
    args.workers = "auto" if args.workers is None else args.workers
    return args


def main():
    args = arguments()
    torch.manual_seed(args.seed)
    config = timm.get_pretrained_cfg(check_architecture(args.arch)) or timm.models.PretrainedCfg()
    dls = loaders(args, Normalize(config.mean, config.std, axis=-3))
    size = {"img_size": args.size} if config.fixed_input_size else {}
    model = timm.create_model(args.arch, num_classes=len(dls.vocab), **size)
    loss_func, opt_func = nn.CrossEntropyLoss(label_smoothing=args.smoothing), partial(sgd, weight_decay=args.wd)
    learn = Learner(dls, model, loss_func, opt_func, metrics={"top1": accuracy, "top5": top_k_accuracy}, path=args.out)
    if args.sync_bn:
        learn.sync_batchnorm()
    getattr(learn, f"to_{args.precision}")()
    if args.compile:
        learn.compile()

    lr = args.lr * args.bs * args.accumulate * learn.world.size / 256
    warmup = min(args.warmup / args.epochs, 0.25)
    schedule = combine_scheds([warmup, 1 - warmup], [SchedLin(lr / 100, lr), SchedCos(lr, 0)])
    cbs = [ParamScheduler({"lr": schedule}), Throughput(), CSVLogger()]
    cbs += [Checkpoint("checkpoint.pth", args.save_every, args.resume)]
    cbs += [GradientAccumulation(args.bs * args.accumulate)] if args.accumulate > 1 else []
    learn.fit(args.epochs, lr, cbs=cbs)

    file = learn.save("final", with_opt=False)
    if learn.world.rank == 0:
        last = learn.recorder.history[-1]
        print(f"top-1 {last['top1']:.2%}, top-5 {last['top5']:.2%}. The weights are in {file}")


if __name__ == "__main__":
    main()
