"""The training step of 11 common jobs on a GPU, beside a hand-written loop: in under 8 minutes and with no network.

    python benchmarks/gpu_targets.py [--only speed compiled] [--models resnet50 bert] [--minutes 7.5]

The loop has autocast, channels_last, `GradScaler` and fused AdamW. The weights are random, and the batches are on the
device already. It is sized for an H100 with 16 cores, and needs the `text` and `vision` extras. Without a GPU it makes
a dry run on the CPU at tiny sizes, which shows only that the command works.
"""

import os
import time
from statistics import geometric_mean

import memory
import torch
from models import GPU_WORKLOADS, label
from report import Targets, cores, gpu_command_line, gpu_run, heading, positive, row, shown, summed_up
from trainers import Setup
from workers import Failed, Workers, fit_in_turns, race

LOOP, OURS = Setup("loop", "fp16", same=True), Setup("learnkit", "fp16", same=True)
COMPILED, FULL = Setup("learnkit", "fp16", same=True, compiled=True), Setup("learnkit")

LARGE = 2e9  # Bytes that the loop reserves. Below this, a fixed cost of some megabytes would decide the ratio.
ROOM_FOR_ONE = 7e9  # Bytes of the GPU for each of the fits that compile at once.
RACE_SECONDS = 12  # About what one model's race takes, which compiling must leave time for.


def speed(args, workers):
    heading("A step in fp16", "model, batch", "loop", "learnkit", "speed", "the loop reserves", "learnkit over that")
    speeds, reserved = {}, {}
    for name in args.models:
        loop, ours = _race(args, workers, name, OURS)
        speeds[name] = loop.over(ours)
        ratio = loop.problem or ours.problem or (ours.reserved / loop.reserved if loop.reserved else "")
        if loop.problem or loop.reserved > LARGE:
            reserved[name] = ratio
        size = f"{loop.reserved / 1e9:.2f} GB" if loop.reserved else ""
        row(label(name, args.size), loop.step(), ours.step(), shown(speeds[name]), size, shown(ratio))
    return [
        ("Speed over the loop's, geometric mean", summed_up(geometric_mean, speeds), "at least", 2.3),
        ("The same, for the slowest job", summed_up(min, speeds), "at least", 1),
        (
            "Reserved memory over the loop's, at worst, where that is over 2 GB",
            summed_up(max, reserved),
            "at most",
            1.15,
        ),
    ]


def compiled(args, workers):
    """Compiling takes up to a minute a model, so several do it at once. Nothing is timed until all of them wait."""
    heading("With `compile()`", "model, batch", "loop", "learnkit", "speed", "until the first steps are done")
    fitting = int(torch.cuda.mem_get_info()[0] // ROOM_FOR_ONE) if args.device.type == "cuda" else 1
    at_once, speeds = max(min(fitting, cores() - 1), 1), {}
    for names in (args.models[i : i + at_once] for i in range(0, len(args.models), at_once)):
        with Workers(args.threads, args.deadline) as compiling:
            for name, seconds in _start_compiled(args, compiling, names).items():
                if isinstance(seconds, str):
                    speeds[name] = seconds
                    row(label(name, args.size), "", seconds, "", "")
                    continue
                pair = {LOOP: workers[LOOP], COMPILED: compiling[name]}
                loop, ours = _race(args, pair, name, COMPILED, begun=[COMPILED])
                compiling[name].close()
                speeds[name] = loop.over(ours)
                row(label(name, args.size), loop.step(), ours.step(), shown(speeds[name]), f"{seconds:.0f} s")
    return [("Speed with `compile()`, geometric mean", summed_up(geometric_mean, speeds), "at least", 3)]


def _start_compiled(args, workers, names):
    """The seconds until each fit had taken its first turn, or why it did not."""
    for name in names:
        workers[name].start(fit_in_turns, COMPILED, name, args.size, args.device)
    found, left = {}, args.deadline - time.monotonic()
    until = args.deadline - min(RACE_SECONDS * len(names), left / 2)
    for name in names:
        try:
            found[name] = workers[name].receive(until).elapsed
        except Failed as error:
            found[name] = str(error)
    return found


def _race(args, workers, name, setup, begun=()):
    """With no probe, whose hooks would cost a second capture and its memory."""
    timings = race(
        workers, [LOOP, setup], name, args.size, args.device, args.rounds, args.turn, probe=False, begun=begun
    )
    return timings[LOOP], timings[setup]


def half(args, workers):
    """What fp16 saves over fp32, for the jobs that are mostly activations."""
    found, worker = [], workers[OURS]
    for name in (name for name in args.models if name in ("resnet50", "unet", "vit_small")):
        try:
            ours, full = (
                worker.call(memory.fit_peak, setup, name, args.size, args.device)[0] for setup in (OURS, FULL)
            )
            peak, weights = ours / full, worker.call(memory.weights_after_switch, name, args.size, args.device)
        except Failed as error:
            peak = weights = str(error)
        found.append((f"{name}: peak memory over fp32's", peak, "at most", 0.6))
        # Norm layers and buffers stay fp32.
        found.append((f"{name}: weights on the device after `to_fp16()`, over before", weights, "at most", 0.52))
    return found


PARTS = {part.__name__: part for part in (speed, compiled, half)}  # The last is the first to be cut.


def main():
    parser = gpu_command_line(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--models", nargs="+", choices=GPU_WORKLOADS, default=list(GPU_WORKLOADS))
    parser.add_argument("--rounds", type=positive, default=5, help="of turns; each figure is their median")
    parser.add_argument("--turn", type=float, default=0.4, help="seconds that the loop trains for in a round")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # By default, each fit would start one for each core.
    with gpu_run(parser) as args:
        with Workers(args.threads, args.deadline) as workers:
            found = [target for part in args.only for target in PARTS[part](args, workers)]
        table = Targets(args.title)
        for target in found:
            table.add(*target)
        table.finish()


if __name__ == "__main__":
    main()
