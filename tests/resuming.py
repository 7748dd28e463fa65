"""A small run with shuffling and dropout, and ways to interrupt it."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from learnkit import Callback, DataLoaders, Learner, accuracy
from learnkit.callbacks import EMA, Checkpoint, CSVLogger, GradientAccumulation
from tests.helpers import assert_same_bits, blobs, exact_state, switch


class Crash(BaseException):
    pass


class Break(Callback):
    """Call `how` in the `n`th training batch that this object sees, before its step."""

    def __init__(self, n, how=None):
        self._left, self._how = n, how

    def after_loss(self, run):
        if run.training and not run.trial and self._left is not None and self._batch != run.seen:
            self._left, self._batch = self._left - 1, run.seen
            if self._left == 0:
                if self._how is None:
                    raise Crash
                self._how()

    def before_fit(self, run):
        self._batch = None


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def net(width=16, dropout=0.3):
    body = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout))
    return nn.Sequential(body, nn.Linear(width, 3))


def arrays(n=80, bs=8, seed=0):
    x, y = blobs(n + 24, seed=seed)
    datasets = torch.utils.data.TensorDataset(x[:n], y[:n]), torch.utils.data.TensorDataset(x[n:], y[n:])
    return DataLoaders.from_dsets(*datasets, bs=bs)


def new_learner(precision="fp32", seed=0, data=arrays, model=net, device="cpu", **options):
    """10 batches an epoch. A new process has other random numbers, which another `seed` stands for."""
    seed_all(seed)
    options = {"metrics": accuracy, "splitter": lambda m: list(m.children()), "lr": 1e-2, **options}
    learn = Learner(data(), model(), nn.CrossEntropyLoss(), device=device, **options)
    return switch(learn, precision, **({"growth_interval": 4} if precision == "fp16" else {}))


def outcome(learn):
    """All that the rest of a script could see of a run."""
    recorder = learn.recorder
    return {
        "weights": exact_state(learn),
        "moments": [
            {k: v for k, v in learn.opt.state.get(p, {}).items() if v is not None} for p in learn.model.parameters()
        ],
        "trained": [p.requires_grad for p in learn.model.parameters()],
        "curves": [
            list(recorder.losses),
            np.nan_to_num(recorder.lrs, nan=-1).tolist(),
            list(recorder.loss_scales),
            list(recorder.skipped),
        ],
        "history": [{k: v for k, v in row.items() if k != "time"} for row in recorder.history],
        "draws": [torch.rand(1).item(), np.random.rand(), random.random()],
        "preds": learn.get_preds()[0],
    }


def assert_resumes(script, n=14, how=None, seed=1, every=4, **options):
    """`script(learn, cbs)` gives the same bits without a Checkpoint as when interrupted in batch `n` and resumed."""
    unbroken = new_learner(path="unbroken", **options)
    script(unbroken, [])
    expected = outcome(unbroken)
    with pytest.raises(Crash if how is None else KeyboardInterrupt):
        script(new_learner(**options), [Checkpoint("run.pth", every), Break(n, how)])
    resumed, batches = new_learner(seed=seed, **options), Break(1000)
    script(resumed, [batches, Checkpoint("run.pth", every)])
    assert_same_bits(outcome(resumed), expected)
    return resumed, 1000 - batches._left


def plain_script(folder, n=None, sent=None):
    """Three epochs of ten batches; the signal `sent` arrives in batch `n`."""
    torch.set_num_threads(1)
    os.chdir(folder)
    learn = new_learner("fp16")
    learn.fit_one_cycle(3, cbs=[Checkpoint("run.pth"), Break(n, lambda: signal.raise_signal(sent))])
    torch.save(outcome(learn), "outcome.pt")


def killed_script(folder, moment=None):
    """Two fits that die at the `moment`th call or return of any function. Unkilled, it notes how many there are."""
    torch.set_num_threads(1)
    os.chdir(folder)
    cbs = [EMA(0.9), GradientAccumulation(16), CSVLogger(), Checkpoint("run.pth", every=1)]
    learn = new_learner("fp16", data=lambda: arrays(32), cbs=cbs)
    writing, events = [], 0

    def count(frame, event, arg):
        nonlocal events
        events += 1
        if events == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        if event == "c_return" and getattr(arg, "__name__", "") == "write_record":
            writing.append(events)

    sys.setprofile(None if moment is None else count)
    learn.fine_tune(2, 1e-2)
    sys.setprofile(None)
    log = [line.rsplit(",", 1)[0] for line in Path("history.csv").read_text().splitlines()]
    torch.save({"outcome": outcome(learn), "log": log, "events": events, "writing": writing}, "outcome.pt")


def hold_with_a_worker(folder, pipe):
    """Stops in mid-fit with a forked child, as a loader's worker is, and sends the child's id."""

    def wait():
        if (worker := os.fork()) != 0:
            pipe.send(worker)
        time.sleep(60)
        os._exit(0)

    os.chdir(folder)
    new_learner().fit(2, cbs=[Checkpoint("run.pth"), Break(14, wait)])
