"""Fits that take turns, each in a process of its own.

fastai patches torch's classes, and learnkit replaces CPU kernels during a half fit, so neither may share a process
with what it is compared to. Each fit is one long epoch whose batches wait for their turn, so the libraries need no
timing code, and their set-up is in no figure.
"""

import gc
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

import torch
from models import workload
from torch import nn
from trainers import train

NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_parent = None  # In a worker, the pipe to the process that started it.


class Failed(Exception):
    """A worker raised, died or ran out of time."""


class Worker:
    """A process that runs the functions it is sent. It starts on first use, and again after a failure."""

    def __init__(self, threads=1, deadline=None):
        self.threads, self.deadline, self.process = threads, deadline, None

    def start(self, function, *args):
        if self.deadline and time.monotonic() >= self.deadline:
            return self.close()
        if self.process is None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch", "torch._dynamo"])  # Seconds that each worker would spend.
            self.pipe, theirs = context.Pipe()
            self.folder = tempfile.TemporaryDirectory()
            self.process = context.Process(target=_serve, args=(theirs, self.threads, self.folder.name))
            self.process.start()
            theirs.close()
        self.send((function, args))

    def send(self, message):
        with suppress(OSError):  # The process has died, which `receive` will tell.
            self.pipe.send(message)

    def receive(self, deadline=None):
        deadline = deadline or self.deadline
        try:
            if self.process is None or not self.pipe.poll(deadline and max(deadline - time.monotonic(), 0)):
                raise Failed("cut: out of time")
            if isinstance(answer := self.pipe.recv(), Failed):
                raise answer
            return answer
        except (Failed, EOFError, OSError) as error:
            self.close()
            raise error if isinstance(error, Failed) else Failed("failed: the process died") from None

    def call(self, function, *args):
        self.start(function, *args)
        return self.receive()

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.folder.cleanup()
            self.process = None


class Workers(dict):
    """A worker for each key, for the length of a `with` block."""

    def __init__(self, threads=1, deadline=None):
        self.threads, self.deadline = threads, deadline

    def __missing__(self, key):
        return self.setdefault(key, Worker(self.threads, self.deadline))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self.values():
            worker.close()


class Terminal(io.StringIO):
    """Has every library draw its progress bar, for nobody to see."""

    def isatty(self):
        return True

    def write(self, text):
        return len(text)


def _serve(pipe, threads, folder):
    global _parent
    _parent = pipe
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # Loaders are to start their workers as in any script.
    if threads:
        torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = Terminal()
    while True:
        function, args = pipe.recv()
        try:
            answer = function(*args)
        except Exception as error:
            traceback.print_exc(limit=-2, file=sys.__stderr__)
            answer = Failed(f"failed: {type(error).__name__}")
        gc.collect()
        torch.cuda.empty_cache()
        pipe.send(answer)


def clock(device):
    """On one CPU thread it is processor time, which other programs disturb less."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


class _Finished(BaseException):
    """Leaves a fit without the checkpoints and validation that end an epoch."""


class Turn(NamedTuple):
    seconds: float  # Of a step.
    dtype: str  # That the layers gave, if the fit was probed.
    elapsed: float  # Seconds since the fit's set-up began.
    reserved: int  # The most bytes that CUDA's allocator has held since the model was built.


class _Turns(Sequence):
    """The batches of a fit, as a list and not a stream. After each turn they send a `Turn`, and wait."""

    def __init__(self, model, batches, device, probe):
        self.batches, self.device, self.dtypes, self.began = batches, device, {}, time.monotonic()
        layers = [m for m in model.modules() if probe and isinstance(m, (nn.Linear, nn.Conv2d))]
        self.hooks = [layer.register_forward_hook(self._note) for layer in layers]

    def _note(self, layer, args, output):
        self.dtypes[layer] = NAMES[output.dtype]

    _note.is_replayable = True  # Or learnkit would use no CUDA graphs for the rest of the fit.

    def __getitem__(self, index):
        return self.batches[index % len(self.batches)]

    def __len__(self):
        return 10**7

    def __iter__(self):
        steps, batches = 1, cycle(self.batches)
        while steps:
            if self.device.type == "cuda":  # Untimed, to take back the memory that was left to the others.
                yield from islice(batches, 2)
            start = clock(self.device)
            yield from islice(batches, steps)
            seconds = (clock(self.device) - start) / steps
            for hook in self.hooks:
                hook.remove()
            torch.cuda.empty_cache()
            dtype = " and ".join(sorted(set(self.dtypes.values())))
            reserved = torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0
            _parent.send(Turn(seconds, dtype, time.monotonic() - self.began, reserved))
            steps = _parent.recv()
        raise _Finished


def fit_in_turns(setup, name, size, device, probe=False):
    """Its worker answers after a first turn, and after each further one whose steps it is sent. 0 steps end the fit."""
    model, batches = workload(name, size, device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        train(setup, model, _Turns(model, batches, device, probe and not setup.compiled), device)
    except _Finished:
        return
    raise RuntimeError(f"{setup.library} ended the fit early.")


@dataclass
class Timing:
    """The seconds of a step in each turn, and the last `Turn`'s other figures; or what went wrong."""

    turns: list[float] = field(default_factory=list)
    dtype: str = ""
    reserved: int = 0
    problem: str = ""

    def step(self):
        return self.problem or f"{median(self.turns) * 1e3:,.2f} ms"

    def over(self, other):
        """The median of the rounds' ratios, or why there is none."""
        return self.problem or other.problem or median(a / b for a, b in zip(self.turns, other.turns, strict=False))


def race(workers, setups, name, size, device, rounds, turn=0.25, patience=float("inf"), probe=True, begun=()):
    """A `Timing` for each setup, over `rounds` turns of as many steps as the first setup takes in `turn` seconds.

    A fit gets no further turn once its turns have taken `patience` seconds.
    probe: hook the layers for a first turn, to find their dtypes.
    begun: the setups whose workers have answered after their first turn already.
    """
    timings, running = {setup: Timing() for setup in setups}, list(setups)

    def ask(setup, steps=None):
        try:
            if steps is not None:
                workers[setup].send(steps)
            if (found := workers[setup].receive()) is None:
                return 0.0
            timings[setup].dtype, timings[setup].reserved = found.dtype, found.reserved
            return found.seconds
        except Failed as error:
            timings[setup].problem = str(error)
            running.remove(setup)
            return turn

    # A first step is not timed, so they may all take it at once, unless they would have to share a GPU's memory.
    new = [setup for setup in setups if setup not in begun]
    for together in [new] if device.type == "cpu" else [[setup] for setup in new]:
        for setup in together:
            workers[setup].start(fit_in_turns, setup, name, size, device, probe)
        for setup in together:
            ask(setup)
    steps = max(round(turn / max(ask(running[0], 1), 1e-4)), 1) if running else 1
    for setup in list(running) if steps >= 4 else ():  # Further warming up, where it is cheap.
        ask(setup, max(steps // 4, 2))
    for _ in range(rounds):
        for setup in [setup for setup in running if steps * sum(timings[setup].turns) < patience]:
            timings[setup].turns.append(ask(setup, steps))
    for setup in list(running):
        ask(setup, 0)
    return timings
