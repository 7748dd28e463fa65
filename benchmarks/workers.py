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
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import median

import torch
from models import workload
from torch import nn
from trainers import train

NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_parent = None  # In a worker, the pipe to the process that started it.


class Failed(Exception):
    """A worker raised, died or ran out of time."""


class Worker:
    """A process that runs the functions it is sent. It starts on first use, and anew after a failure."""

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
        self.pipe.send((function, args))

    def receive(self):
        try:
            if self.process is None or not self.pipe.poll(self.deadline and max(self.deadline - time.monotonic(), 0)):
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


class _Turns:
    """The batches of a fit. After each turn they send its time and the dtypes that the layers gave, and wait."""

    def __init__(self, model, batches, device, probe, first):
        self.batches, self.device, self.first, self.dtypes = batches, device, first, {}
        layers = [m for m in model.modules() if probe and isinstance(m, (nn.Linear, nn.Conv2d))]
        self.hooks = [layer.register_forward_hook(self._note) for layer in layers]

    def _note(self, layer, args, output):
        self.dtypes[layer] = NAMES[output.dtype]

    def __len__(self):
        return 10**7

    def __iter__(self):
        steps, batches = self.first, cycle(self.batches)
        while steps:
            if self.device.type == "cuda":  # Untimed, to take back the memory that was left to the others.
                yield from islice(batches, 2)
            start = clock(self.device)
            yield from islice(batches, steps)
            seconds = (clock(self.device) - start) / steps
            for hook in self.hooks:
                hook.remove()
            torch.cuda.empty_cache()
            _parent.send((seconds, " and ".join(sorted(set(self.dtypes.values())))))
            steps = _parent.recv()
        raise _Finished


def _fit_in_turns(setup, name, size, device, first):
    model, batches = workload(name, size, device)
    try:
        train(setup, model, _Turns(model, batches, device, not setup.compiled, first), device)
    except _Finished:
        return
    raise RuntimeError(f"{setup.library} ended the fit early.")


@dataclass
class Timing:
    """The seconds a step of the first turn and of each later one, and the dtypes that the layers computed in."""

    first: float = 0.0
    turns: list[float] = field(default_factory=list)
    dtype: str = ""
    problem: str = ""

    def over(self, other):
        """The median of the rounds' ratios, or why there is none. A fit with only its first turn counts with that."""
        if problem := self.problem or other.problem:
            return problem
        if not self.turns or not other.turns:
            return median(self.turns or [self.first]) / median(other.turns or [other.first])
        return median(a / b for a, b in zip(self.turns, other.turns, strict=False))


def race(workers, setups, name, size, device, rounds, turn=0.25, steps=None, patience=float("inf")):
    """A `Timing` for each setup, over `rounds` turns of `steps` steps, or of about `turn` seconds for the first setup.

    A fit gets no further turn once it has taken `patience` seconds.
    """
    timings = {setup: Timing() for setup in setups}
    running = {setup: workers[setup] for setup in setups}
    spent = dict.fromkeys(setups, 0.0)

    def ask(setup, message=None):
        try:
            if message is not None:
                running[setup].pipe.send(message)
            return running[setup].receive()
        except Failed as error:
            timings[setup].problem = str(error)
            del running[setup]

    def take_turns(count, keep=True):
        for setup in [setup for setup in running if spent[setup] < patience]:
            if answer := ask(setup, count):
                spent[setup] += answer[0] * count
                timings[setup].turns += [answer[0]] * keep

    for setup, worker in running.items():
        worker.start(_fit_in_turns, setup, name, size, device, steps or 1)
    for setup in setups:
        if answer := ask(setup):
            timings[setup].first, timings[setup].dtype = answer
            spent[setup] = answer[0] if device.type == "cpu" else 0.0
    if steps is None:  # The second step is the first with the optimizer's state, and tells how many fit in a turn.
        lead = next(iter(running), None)
        answer = lead and ask(lead, 1)
        steps = max(round(turn / max(answer[0], 1e-4)), 1) if answer else 1
        if steps > 3:
            take_turns(steps // 4, keep=False)
    for _ in range(rounds):
        take_turns(steps)
    for setup in list(running):
        ask(setup, 0)
    return timings
