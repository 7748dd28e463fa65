"""What the Learner adds to the work that it is given. Call these in a worker."""

import os
import subprocess
import sys
import time
import tracemalloc
from contextlib import redirect_stdout
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from memory import CPU, repeated, tensor_memory
from models import CLASSES, convnet, workload
from report import interleaved, ratio
from torch.overrides import TorchFunctionMode
from trainers import LR, Setup, learner, plain_steps

from learnkit import Callback, DataLoaders, Learner, accuracy
from learnkit.precision.audit import search

HOST_READS = {"item", "tolist", "cpu", "numpy", "nonzero", "equal", "allclose"}
HOST_READS |= {"__bool__", "__float__", "__int__", "__index__", "__array__", "__format__", "__repr__"}


def loop_overhead(steps, rounds):
    """Whole calls of `fit` and `fit_one_cycle` over the hand-written loop, which has no schedule."""
    model, batches = workload("mlp", "cpu")
    batches, opt = repeated(batches, steps), torch.optim.SGD(model.parameters(), LR)
    learn = learner(Setup("learnkit"), workload("mlp", "cpu")[0], batches, CPU, opt_func=torch.optim.SGD)
    jobs = partial(plain_steps, model, batches, opt), partial(learn.fit, 1), partial(learn.fit_one_cycle, 1)
    base, *fits = interleaved(jobs, rounds)
    return [ratio(seconds, base) for seconds in fits]


def host_reads(precision, steps=50):
    """The most calls in one step that would make the host wait for a GPU, between two audits and with no bar."""
    counts = [0]

    class Count(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts[-1] += getattr(func, "__name__", "") in HOST_READS
            return func(*args, **(kwargs or {}))

    class Steps(Callback):
        def batch_done(self, run):
            counts.append(0)

    model, batches = workload("convnet", "tiny")
    learn = learner(Setup("learnkit", precision), model, repeated(batches, steps), CPU, metrics=accuracy)
    with open(os.devnull, "w") as log, redirect_stdout(log), Count():
        learn.fit_one_cycle(1, cbs=Steps())
    return max(counts[1:-1])


def predict_overhead(precision, name, size, rounds):
    """Milliseconds of `predict` outside the model's `forward`, less those of turning the item into a batch."""
    model, batches = workload(name, size)
    x, y = batches[0]
    dls = DataLoaders.from_arrays(x, y, valid_pct=0, normalize=True, vocab=[str(i) for i in range(CLASSES)])
    learn, item, inside = getattr(Learner(dls, model.eval(), device=CPU), f"to_{precision}")(), x[0].numpy(), []
    model.register_forward_pre_hook(lambda *call: inside.append(-time.process_time()))
    model.register_forward_hook(lambda *call: inside.append(inside.pop() + time.process_time()))
    learn.predict(item)
    whole, preparing = interleaved([partial(learn.predict, item), partial(learn.dls.item_batch, item)], rounds)
    return 1e3 * median(a - b - c for a, b, c in zip(whole, preparing, inside[-rounds:], strict=True))


def import_seconds(module, rounds):
    code = f"import time, torch; start = time.process_time(); import {module}; print(time.process_time() - start)"
    cached = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, [sys.executable, "-c", code], env=cached, capture_output=True, text=True, check=True)
    return median([float(run().stdout) for _ in range(rounds + 1)][1:])


def audits_share(precision, name, size, steps):
    """The percentage of a fit's time that passes inside its audits."""
    model, batches = workload(name, size)
    audit, spent = search._Audit.run, []

    def timed(*args):
        start = time.process_time()
        found = audit(*args)
        spent.append(time.process_time() - start)
        return found

    learner(Setup("learnkit", precision), workload(name, size)[0], batches[:1], CPU).fit(1)  # Torch's lazy imports.
    learn, start = learner(Setup("learnkit", precision), model, repeated(batches, steps), CPU), time.process_time()
    with patch.object(search._Audit, "run", timed):
        learn.fit(1)
    return 100 * sum(spent) / (time.process_time() - start)


def growth(steps, rounds, precision, method):
    """For ten times the batches of arrays: the ratio of the times, and the peak bytes that each further batch adds."""

    def job(n):
        x, y = torch.randn(32 * n, 32), torch.randint(CLASSES, (32 * n,))
        dls = DataLoaders.from_arrays(x, y, valid_pct=0, bs=32, normalize=True)
        learn = Learner(dls, workload("mlp", "cpu")[0], metrics=accuracy, device=CPU)
        getattr(learn, f"to_{precision}")()
        return (
            partial(learn.fit_one_cycle, 1) if method == "fit" else partial(learn.validate, learn.dls.train.ordered())
        )

    def peak(job):
        with tensor_memory() as tensors:
            job()
        tracemalloc.start()
        job()
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return tensors.peak + python

    few, many = job(steps), job(10 * steps)
    short, long = interleaved([lambda: [few() for _ in range(10)], many], rounds)
    return 10 * ratio(long, short), (peak(many) - peak(few)) / (9 * steps)


def image_epochs(library, path, size, augmented=False):
    """Wall-clock seconds of a first and a second epoch, validation included, from freshly built default loaders."""
    if library == "fastai":
        from fastai.vision import all as fastai

        options = {} if (path / "valid").is_dir() else {"valid_pct": 0.2}
        options["batch_tfms"] = fastai.aug_transforms() if augmented else None
        dls = fastai.ImageDataLoaders.from_folder(path, item_tfms=fastai.Resize(size), device=CPU, **options)
        learn = fastai.Learner(dls, convnet(len(dls.vocab)), metrics=fastai.accuracy)
    else:
        from learnkit.vision import ImageDataLoaders, aug_transforms

        dls = ImageDataLoaders.from_folder(path, size=size, augment=aug_transforms() if augmented else True)
        learn = Learner(dls, convnet(len(dls.vocab)), metrics=accuracy, device=CPU)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        learn.fit(1)
        seconds.append(time.perf_counter() - start)
    return seconds
