"""Models so thin that only Python counts, as on a fast GPU. Call these in a worker.

learnkit's CPU kernels, which a GPU does not need, are left out, so both sides run torch's own. The rows are declared
independent, since an audit of BatchNorm over two values would pin the model, and the timing would be of the pins.
"""

import time
from functools import partial
from itertools import pairwise
from statistics import median
from unittest.mock import patch

import torch
from memory import CPU, repeated
from models import workload
from report import ratio
from trainers import Setup, autocast_steps, learner

from learnkit.precision.cpu_kernels import overrides

stock_kernels = partial(patch.object, overrides, "_register", lambda dtype, backward: [])


class _TakingTurns:
    """A fit's batches. After each turn, `rival` takes the same ones."""

    def __init__(self, batches, rival, rounds):
        self.batches, self.rival, self.rounds, self.ours, self.theirs = batches, rival, rounds, [], []

    def __len__(self):
        return self.rounds * len(self.batches)

    def __iter__(self):
        for _ in range(self.rounds):
            start = time.process_time()
            yield from self.batches
            self.ours.append((middle := time.process_time()) - start)
            self.rival(self.batches)
            self.theirs.append(time.process_time() - middle)


def over_autocast(precision, name, rounds):
    """The half step over a hand-written autocast loop's, both with fused AdamW."""
    (model, batches), setup = workload(name, "tiny"), Setup("learnkit", precision, same=True)
    rival = autocast_steps(setup, workload(name, "tiny")[0], CPU)
    turns = _TakingTurns(repeated(batches, 40 if name == "mlp" else 4), rival, rounds + 1)
    with stock_kernels():
        learner(setup, model, turns, CPU).fit(1)
    return ratio(turns.ours[1:], turns.theirs[1:])


def after_the_read(precision, name, steps):
    """The share of a step from its last read from the device to the next forward pass. A GPU is idle for that."""
    (model, batches), reads, starts = workload(name, "tiny"), [0.0], []

    def noted(read):
        def call(tensor):
            values = read(tensor)
            reads.append(time.process_time())
            return values

        return call

    model.register_forward_pre_hook(lambda *call: starts.append((time.process_time(), reads[-1])))
    noting = {read: noted(getattr(torch.Tensor, read)) for read in ("item", "tolist")}
    with stock_kernels(), patch.multiple(torch.Tensor, **noting):
        learner(Setup("learnkit", precision), model, repeated(batches, steps), CPU).fit(1)
    return median((start - read) / (start - before) for (before, _), (start, read) in pairwise(starts))
