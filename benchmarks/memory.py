"""Bytes of tensors, as the allocator counts them. Call these in a worker: the profiler is process-wide."""

import os
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, cycle, islice
from types import SimpleNamespace
from unittest.mock import patch

import torch
from models import CLASSES, workload
from torch import nn
from torch.autograd.profiler import profile, record_function
from trainers import Setup, learner, train

from learnkit import Callback
from learnkit.precision.audit import search
from learnkit.precision.audit.weight_access import is_weight_copy

CPU = torch.device("cpu")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.


@contextmanager
def tensor_memory(device=CPU):
    """Yields `found`, which gets the `peak` of the block's allocations, and what is `left` of them at its end.

    On a CPU, `found.rise(label)` is the largest rise within the last `record_function(label)` block inside.
    """
    found = SimpleNamespace()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield found
        found.peak, found.left = torch.cuda.max_memory_allocated() - start, torch.cuda.memory_allocated() - start
        return
    with profile(profile_memory=True) as profiler:
        yield found
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]

    def rise(label):
        span = [event for event in events if event.name() == label][-1]
        levels = list(accumulate((size for at, size in changes if span.start_ns() <= at <= span.end_ns()), initial=0))
        return max(level - lowest for level, lowest in zip(levels, accumulate(levels, min), strict=True))

    levels = list(accumulate((size for _, size in changes), initial=0))
    found.peak, found.left, found.rise = max(levels), levels[-1], rise


def repeated(batches, steps):
    return list(islice(cycle(batches), steps))


def fit_peak(setup, name, size, device, steps=4):
    """From before the model is built to the end of a short fit: the peak bytes, and the model's parameters."""
    with tensor_memory(device) as found:
        model, batches = workload(name, size, device, n_batches=1)
        train(setup, model, repeated(batches, steps), device)
    return found.peak, sum(p.numel() for p in model.parameters())


def frozen_half_peak(library, precision, width=1024, depth=48):
    """From before the model is built to the end of a short fit, audits included. Its first and last layers train."""
    with tensor_memory() as found:
        linear = partial(nn.Linear, dtype=torch.bfloat16)
        body = nn.Sequential(*(linear(width, width) for _ in range(depth))).requires_grad_(False)
        model = nn.Sequential(linear(32, width), body, linear(width, CLASSES))
        batches = [(torch.randn(8, 32), torch.randint(CLASSES, (8,)))] * 4
        train(Setup(library, precision if library == "learnkit" else "bf16", same=True), model, batches, CPU)
    return found.peak


def saved_for_backward(precision, name, size):
    """By a fit's second step, the loss included. Weights and their half copies would flatter it, and are left out."""
    saved = {}

    class Count(Callback):
        def around_batch(self, run):
            weights = {p.untyped_storage().data_ptr() for p in run.model.parameters()}

            def note(t):
                if (storage := t.untyped_storage()).data_ptr() not in weights and not is_weight_copy(t):
                    saved[storage.data_ptr()] = storage  # Kept, so that no address is used twice.
                return t.detach()

            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
                yield

    model, batches = workload(name, size, n_batches=2)
    learner(Setup("learnkit", precision), model, batches, CPU).fit(1, cbs=Count())
    return sum(storage.nbytes() for storage in saved.values())


def audit_over_step(precision, name, size):
    """What the first audit adds to the memory in use, over what a later step does."""

    class Label(Callback):
        def before_batch(self, run):
            self.step = record_function("step").__enter__()

        def batch_done(self, run):
            self.step.__exit__(None, None, None)

    labelled = patch.object(search._Audit, "run", record_function("audit")(search._Audit.run))
    with tensor_memory() as found, labelled:
        model, batches = workload(name, size, n_batches=2)
        learner(Setup("learnkit", precision), model, batches, CPU).fit(1, cbs=Label())
    return found.rise("audit") / found.rise("step")


def weights_after_switch(name, size, device):
    """The bytes on the device after `to_fp16()`, over the fp32 model's. A CPU is the host, and keeps the masters."""
    model, batches = workload(name, size, n_batches=1)
    weights = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    learn = learner(Setup("learnkit"), model, batches, device)
    with tensor_memory(device) as found:
        learn.to_fp16()
    return 1 + found.left / weights
