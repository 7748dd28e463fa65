"""A training step under torchrun, beside that of a hand-written DistributedDataParallel loop.

torchrun --nproc-per-node 2 benchmarks/ddp.py

The two take turns, and the ratio is the median over the rounds. A round is a whole `fit`, with its set-up.
"""

import argparse
import copy
import io
import os
import statistics
import time
from contextlib import nullcontext, redirect_stdout

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

from learnkit import DataLoaders, Learner
from learnkit.callbacks import GradientAccumulation


def mlp(width):
    return nn.Sequential(nn.Linear(256, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(32 * 128, 10))


# The model, the shape of a batch, the batches in a round, and the batches in a step.
CASES = {
    "resnet18": (lambda: resnet18(num_classes=10), (16, 3, 32, 32), 20, 1),
    "resnet18, 4 batches a step": (lambda: resnet18(num_classes=10), (16, 3, 32, 32), 20, 4),
    "transformer": (transformer, (16, 32, 128), 30, 1),
    "MLP of 1.3 million weights": (lambda: mlp(1024), (128, 256), 100, 1),
    "MLP of 21,000 weights": (lambda: mlp(64), (32, 256), 300, 1),
}


def by_hand(net, opt, batches, accumulate):
    device = next(net.parameters()).device
    net.train()
    for i, (x, y) in enumerate(batches[dist.get_rank() :: dist.get_world_size()], 1):
        with net.no_sync() if i % accumulate else nullcontext():
            (F.cross_entropy(net(x.to(device)), y.to(device)) / accumulate).backward()
        if not i % accumulate:
            opt.step()
            opt.zero_grad()


def seconds(work):
    dist.barrier()
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(name, make, shape, steps, accumulate, rounds):
    torch.manual_seed(0)
    batch, model = (torch.randn(shape), torch.randint(10, shape[:1])), make()
    learn = Learner(DataLoaders([batch]), copy.deepcopy(model), F.cross_entropy)
    if learn.world.size == 1:
        raise SystemExit(__doc__)
    batches = [batch] * steps * learn.world.size
    learn.dls, cbs = DataLoaders(batches), [GradientAccumulation(shape[0] * accumulate)] * (accumulate > 1)
    net = DistributedDataParallel(model.to(learn.device))
    opt = torch.optim.AdamW(net.parameters(), fused=True)
    works = [lambda: by_hand(net, opt, batches, accumulate), lambda: learn.fit(1, cbs=cbs)]
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    if learn.world.rank == 0:
        hand, ours = (1000 * statistics.median(column) / steps for column in zip(*times, strict=True))
        ratios = sorted(ours / hand for hand, ours in times)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name:<28}{hand:>12.2f}{ours:>13.2f}{statistics.median(ratios):>8.2f}  {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    args = parser.parse_args()
    if os.environ.get("RANK", "0") == "0":
        print(f"{'a batch, in fp32':<28}{'by hand, ms':>12}{'learnkit, ms':>13}{'ratio':>8}  range")
    for name, case in CASES.items():
        if args.only in name:
            compare(name, *case, args.rounds)
