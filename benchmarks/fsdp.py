"""`learn.shard()` under torchrun: each process's training state, and a step beside a hand-written FSDP2 loop's.

    torchrun --nproc-per-node 2 benchmarks/fsdp.py [--precision fp16] [--steps 8]

The state is the weights, their gradients and AdamW's moments. The two loops take turns, and each ratio is a median over
the rounds. One is of the median step; the other is of the whole fit, with the audits at its start. On a CPU the
hand-written loop gets learnkit's kernels, since torch's own half ones are far slower.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from learnkit import Callback, DataLoaders, Learner
from learnkit._utils.shards import local
from learnkit.callbacks import ProgressCallback
from learnkit.precision.autocast import half_scope
from learnkit.precision.record import DTYPES

WIDTH, DEPTH, BS, TOKENS = 256, 4, 8, 64


def transformer():
    blocks = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(DEPTH))
    return nn.Sequential(nn.Embedding(1000, WIDTH), *blocks, nn.Flatten(), nn.Linear(TOKENS * WIDTH, 10))


def random_batches(n):
    return [(torch.randint(1000, (BS, TOKENS)), torch.randint(10, (BS,))) for _ in range(n)]


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Probe(Callback):
    predictable = True

    def before_fit(self, run):
        self.times = []

    def after_step(self, run):
        self.times.append(now(run.device))
        if run.step == 1:
            state = [t for p in run.params for t in (p, p.grad, *run.opt.state[p].values())]
            self.bytes = sum(local(t).nbytes for t in state)


def by_hand(device, dtype, size):
    model, mesh = transformer(), init_device_mesh(device.type, (size,))
    for module in (*(m for m in model if list(m.parameters())), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    opt, scale = torch.optim.AdamW(model.parameters(), fused=True), 1024.0 if dtype == torch.float16 else 1.0

    def epoch(batches):
        times = []
        with half_scope(model, device.type, dtype, backward=True):
            for x, y in batches:
                (F.cross_entropy(model(x.to(device)).float(), y.to(device)) * scale).backward()
                if scale != 1:
                    found_inf, grads = torch.zeros((), device=device), [local(p.grad) for p in model.parameters()]
                    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, found_inf + 1 / scale)
                    torch.distributed.all_reduce(found_inf)
                if scale == 1 or not found_inf.item():
                    opt.step()
                opt.zero_grad()
                times.append(now(device))
        return times

    return epoch


def median_step(times):
    return statistics.median(b - a for a, b in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8)
    args, probe = parser.parse_args(), Probe()
    torch.manual_seed(0)
    batches = random_batches(8 * args.steps)
    learn = Learner(DataLoaders(batches), transformer(), nn.CrossEntropyLoss(), cbs=probe).remove_cb(ProgressCallback)
    getattr(learn, f"to_{args.precision}")()
    with learn.alone():
        learn.fit(steps=1)
    whole, steps, fits = probe.bytes, [], []
    learn.shard()
    epoch = by_hand(learn.device, DTYPES[args.precision], learn.world.size)
    for _ in range(args.rounds):
        batches[:] = random_batches(len(batches))  # After a batch that it knows by heart, the next one would overflow.
        start = now(learn.device)
        learn.fit(steps=args.steps)
        end = now(learn.device)
        times = epoch(batches[: args.steps])
        step = median_step(times)
        steps.append(median_step(probe.times) / step)
        fits.append((end - start) / (times[-1] - end))
    share = max(learn.world.gather(probe.bytes)) / whole
    if learn.world.rank == 0:
        print(f"State: {share:.2f} of one process's. Step: {statistics.median(steps):.2f} of the loop's {step:.3f} s.")
        print(f"A whole fit of {args.steps} steps: {statistics.median(fits):.2f} of the loop's.")


if __name__ == "__main__":
    main()
