"""A training step under torchrun, beside that of a hand-written DistributedDataParallel loop.

torchrun --nproc-per-node 2 benchmarks/ddp.py

The two take turns, and the ratio is the median over the rounds. A round is one short epoch, and includes making the
wrapper. Where the cores are shared with other work, CPU time is the steadier measure.
"""

import argparse
import copy
import io
import os
import time
from contextlib import nullcontext, redirect_stdout

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

from learnkit import Callback, DataLoaders, Learner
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


class Stopwatch(Callback):
    def __init__(self):
        self.laps = []

    def before_train(self, run=None):
        self.start = self._now()

    def after_train(self, run=None):
        self.laps.append([end - start for start, end in zip(self.start, self._now(), strict=True)])

    def _now(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter(), time.process_time()


def compare(name, make, shape, steps, accumulate, rounds):
    torch.manual_seed(0)
    batch, model = (torch.randn(shape), torch.randint(10, shape[:1])), make()
    learn = Learner(DataLoaders([batch]), copy.deepcopy(model), F.cross_entropy)
    if learn.world.size == 1:
        raise SystemExit(__doc__)
    batches = [batch] * steps * learn.world.size
    learn.dls, cbs = DataLoaders(batches), [GradientAccumulation(shape[0] * accumulate)] if accumulate > 1 else []
    net = DistributedDataParallel(model.to(learn.device))
    opt = torch.optim.AdamW(net.parameters(), fused=True)
    watch = Stopwatch()
    for _ in range(rounds + 1):
        watch.before_train()
        by_hand(net, opt, batches, accumulate)
        watch.after_train()
        with redirect_stdout(io.StringIO()):
            learn.fit(1, cbs=[watch, *cbs])
    hand, ours = torch.tensor(watch.laps[2:]).view(rounds, 2, 2).unbind(1)
    if learn.world.rank == 0:
        times = "".join(f"{1000 * laps[:, 0].quantile(0.5) / steps:>14.2f}" for laps in (hand, ours))
        ratios = "".join(f"{r.quantile(0.5):>8.2f} ({r.min():.2f} to {r.max():.2f})" for r in (ours / hand).T)
        print(f"{name:<28}{times}{ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    args = parser.parse_args()
    if os.environ.get("RANK", "0") == "0":
        print(f"{'a batch, in fp32':<28}{'by hand, ms':>14}{'learnkit, ms':>14}{'ratio':>23}{'ratio of CPU time':>23}")
    for name, case in CASES.items():
        if args.only in name:
            compare(name, *case, args.rounds)
