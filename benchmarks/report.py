"""Command lines, interleaved timing, and Markdown tables that are printed a row at a time."""

import argparse
import operator
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch
from trainers import HALVES, installed
from workers import Failed

from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic

PEERS = ("fastai", "lightning", "accelerate")
RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


def command_line(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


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


def describe_machine(device, threads):
    if device.type == "cpu":
        info = Path("/proc/cpuinfo")
        found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
        native = " and ".join(name for name, dtype in HALVES.items() if has_cpu_arithmetic(dtype)) or "no half"
        hardware = f"{found[1] if found else platform.machine()} ({native} arithmetic), {threads} thread(s)"
    else:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    peers = ", ".join(f"{name} {version(name) if installed(name) else 'missing'}" for name in PEERS)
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
            shown, result = value, "not measured" if relation else ""
        else:
            shown = f"{value:{'.3f' if abs(value) < 10 else '.1f'}}{unit}"
            result = "" if not relation else "met" if RELATIONS[relation](value, limit) else "MISSED"
        if result == "not measured":
            self.unmeasured.append(measure)
        elif result == "MISSED":
            self.missed.append(measure)
        row(measure, shown, target, result)

    def measure(self, measure, compute, *target):
        """Add what `compute()` returns, or how its worker failed."""
        try:
            value = compute()
        except Failed as error:
            value = str(error)
        self.add(measure, value, *target)

    def finish(self):
        print(f"\n{len(self.missed)} missed, {len(self.unmeasured)} not measured.")
