"""Command lines, interleaved timing, and Markdown tables that are printed a row at a time."""

import argparse
import operator
import os
import platform
import re
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch
from trainers import HALVES, installed
from workers import Failed

from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic
from learnkit.precision.hardware import card_name

PEERS = ("fastai", "lightning", "accelerate")
RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


def command_line(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def gpu_command_line(doc):
    parser = command_line(doc)
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is cut, and says so")
    on_gpu = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=on_gpu, help="cpu is only a dry run")
    parser.add_argument("--tiny", action="store_true", help="a dry run at tiny sizes, as on a CPU")
    return parser


@contextmanager
def gpu_run(parser):
    """Yields the arguments, with the `size`, a worker's `threads`, the `deadline` and a `title` for the targets."""
    args, start = parser.parse_args(), time.monotonic()
    args.device, is_dry = torch.device(args.device), args.tiny or args.device == "cpu"
    args.size, args.threads = ("tiny", 1) if is_dry else ("gpu", None)
    args.deadline = start + 60 * args.minutes
    args.title = "A dry run at tiny sizes: these are not GPU figures" if is_dry else "Targets on a GPU"
    describe_machine(args.device, 1)
    yield args
    print(f"The run took {time.monotonic() - start:.0f} s of its {60 * args.minutes:.0f}.")


def summed_up(combine, values):
    """`combine` of each job's number, or which jobs have none. `values` has numbers and reasons, by the jobs' names."""
    if lacking := [name for name, value in values.items() if isinstance(value, str)]:
        return f"no figure for {', '.join(lacking)}"
    return combine(values.values()) if values else "no such job"


def shown(value, form="{:.2f}"):
    """A number, or the reason why there is none."""
    return value if isinstance(value, str) else form.format(value)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def interleaved(jobs, rounds, clock=time.process_time):
    """The seconds of each job in each round, after a round that warms up."""
    seconds = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, found in zip(jobs, seconds, strict=True):
            start = clock()
            job()
            found.append(clock() - start)
    return [found[1:] for found in seconds]


def ratio(seconds, base):
    return median(a / b for a, b in zip(seconds, base, strict=True))


def best_device():
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(device, threads):
    if device.type == "cpu":
        info = Path("/proc/cpuinfo")
        found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
        native = " and ".join(name for name, dtype in HALVES.items() if has_cpu_arithmetic(dtype)) or "no half"
        hardware = f"{found[1] if found else platform.machine()} ({native} arithmetic), {threads} thread(s)"
    else:
        hardware = f"{card_name(device) or device.type}, {cores()} cores"
    peers = ", ".join(f"{name} {version(name) if installed(name) else 'missing'}" for name in (*PEERS, "transformers"))
    print(f"{hardware}; Python {platform.python_version()}, torch {torch.__version__}, {peers}.")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


class Targets:
    """A table of figures beside their targets, which keeps the ones that were missed or not measured."""

    def __init__(self, title):
        self.missed, self.unmeasured = [], []
        heading(title, "measure", "measured", "target", "result")

    def add(self, measure, value, relation=None, limit=None, unit=""):
        """`value` is a number, or the reason why there is none."""
        target = f"{relation} {limit:g}{unit}" if relation else ""
        if isinstance(value, str):
            text, result = value, "not measured" if relation else ""
        else:
            text = f"{value:{'.3f' if abs(value) < 10 else '.1f'}}{unit}"
            result = "" if not relation else "met" if RELATIONS[relation](value, limit) else "MISSED"
        if result == "not measured":
            self.unmeasured.append(measure)
        elif result == "MISSED":
            self.missed.append(measure)
        row(measure, text, target, result)

    def measure(self, measure, compute, *target):
        """Add what `compute()` returns, or how its worker failed."""
        try:
            value = compute()
        except Failed as error:
            value = str(error)
        self.add(measure, value, *target)

    def finish(self):
        print(f"\n{len(self.missed)} missed, {len(self.unmeasured)} not measured.")
