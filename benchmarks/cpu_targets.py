"""learnkit's targets on a CPU, each measured through the Learner at its defaults, on one thread.

    python benchmarks/cpu_targets.py [--images FOLDER] [--only loop predict] [--precision bf16]

It needs the `bench` extra for the rows that name a peer, and else the `vision` extra.
"""

from functools import partial
from pathlib import Path

import memory
import overheads
import thin
import torch
from memory import CPU
from models import WORKLOADS, label
from report import Targets, command_line, describe_machine, positive, ratio
from trainers import HALVES, Setup, installed
from workers import Workers, race

from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic

MODELS = ("resnet18", "unet", "alexnet", "wide_resnet", "resnet50", "transformer", "lstm")
# What a batch has to add, at 32 bytes for a Python number in a list. A fit records five numbers, and holds the shuffled
# order of the batch's 32 items. A validation keeps the pair of a loss and a count.
GROWTH = {"fit": 5 * 32 + 32 * 8, "validate": 2 * 32 + 56}


def loop(table, workers, args):
    found = workers["own"].call(overheads.loop_overhead, args.steps // 2, 6 * args.rounds)
    for method, value, limit in zip(("fit", "fit_one_cycle"), found, (1.05, 1.2), strict=True):
        table.add(f"`{method}` over a hand-written loop: MLP 32-64-10, batch 32, SGD", value, "at most", limit)


def step(table, workers, args):
    full, half = Setup("learnkit"), Setup("learnkit", args.precision)
    for name in args.models or MODELS:
        timings = race(workers, [full, half], name, args.size, CPU, args.rounds)
        measure = f"{args.precision} step over fp32 step: {label(name, args.size)}"
        table.add(measure, timings[half].over(timings[full]), "at most", 1.6 if name == "lstm" else 1.2)


def python(table, workers, args):
    for name in args.models or ("thin_resnet50", "thin_bert", "mlp"):
        for precision in HALVES:
            over = partial(workers["own"].call, thin.over_autocast, precision, name, 8 * args.rounds)
            measure = f"{precision} step over an autocast loop's, where only Python counts: {name}"
            table.measure(measure, over, "at most", 1.2 if name == "mlp" else 1.05)
    name = (args.models or ["thin_resnet50"])[0]
    wait = partial(workers["own"].call, thin.after_the_read, "bf16", name, 8 * args.rounds)
    # A third of learnkit 0.1.0's share.
    table.measure(f"The share of a step from its read to the next forward pass: {name}", wait, "at most", 0.076)


def native(table, workers, args):
    theirs, ours, full = (Setup(*kind, same=True) for kind in (("loop", "bf16"), ("learnkit", "bf16"), ("learnkit",)))
    if not has_cpu_arithmetic(torch.bfloat16):
        return table.add("bf16 step over an autocast loop's", "missing: bf16 arithmetic", "at most", 1)
    for name in args.models or MODELS:
        timings, size = race(workers, [theirs, ours, full], name, args.size, CPU, args.rounds), label(name, args.size)
        table.add(f"bf16 step over an autocast loop's: {size}", timings[ours].over(timings[theirs]), "at most", 1)
        table.add(f"bf16 step over fp32 step: {size}", timings[ours].over(timings[full]))


def saved(table, workers, args):
    def share(name):
        half, full = (
            workers["own"].call(memory.saved_for_backward, p, name, args.size) for p in (args.precision, "fp32")
        )
        return half / full

    for name in args.models or MODELS:
        measure = f"Bytes saved for backward, {args.precision} over fp32: {label(name, args.size)}"
        table.measure(measure, partial(share, name), "at most", 0.55)


def peak(table, workers, args):
    def size_of(name):
        """Small batches, so that the weights count. The tiny transformer is too small: one op's work space shows."""
        return "small" if name == "transformer" and args.size != "tiny" else "tiny"

    def per_parameter(library, precision, name):
        size = size_of(name)
        peak, parameters = workers["own"].call(memory.fit_peak, Setup(library, precision, same=True), name, size, CPU)
        return peak / parameters

    def over_autocast(name):
        return per_parameter("learnkit", args.precision, name) / per_parameter("loop", args.precision, name)

    def frozen(precision):
        ours, plain = (
            workers["own"].call(memory.frozen_half_peak, library, precision) for library in ("learnkit", "loop")
        )
        return ours / plain

    for name in args.models or ("wide_mlp", "resnet18", "alexnet", "transformer"):
        measure = f"Peak bytes per trained parameter, AdamW: {label(name, size_of(name))}"
        table.measure(f"{measure}, fp32", partial(per_parameter, "learnkit", "fp32", name))
        limit = ("at most", 16.3) if name == "wide_mlp" else ()
        table.measure(f"{measure}, {args.precision}", partial(per_parameter, "learnkit", args.precision, name), *limit)
        table.measure(f"{measure}, over an autocast loop's", partial(over_autocast, name), "at most", 1.03)
    for precision in ("bf16", "fp16"):
        measure = f"Peak bytes with a frozen bf16 body, trained in {precision}, over plain torch's"
        table.measure(measure, partial(frozen, precision), "at most", 1.2)


def reads(table, workers, args):
    for precision, limit in (("fp32", 0), (args.precision, 1)):
        count = partial(workers["own"].call, overheads.host_reads, precision)
        table.measure(f"Host reads per step, {precision}", count, "at most", limit)


def images(table, workers, args):
    measure = "fastai's {} epoch from image files over learnkit's"
    if args.images is None or not installed("fastai"):
        return table.add(
            measure.format("first"), "missing: " + ("fastai" if args.images else "--images"), "at least", 2
        )
    for augmented, kind in ((False, ""), (True, ", with `aug_transforms`")):
        options = args.images.resolve(), args.image_size, augmented
        with Workers(threads=None) as defaults:
            epochs = [
                [defaults[name].call(overheads.image_epochs, name, *options) for name in ("fastai", "learnkit")]
                for _ in range((args.rounds + 1) // 2)
            ]
        for i, which in enumerate(("first", "second")):
            theirs, ours = ([seconds[i] for seconds in library] for library in zip(*epochs, strict=True))
            table.add(measure.format(which) + kind, ratio(theirs, ours), "at least", 2)


def predict(table, workers, args):
    for name in args.models or ("mlp", "resnet18"):
        for precision in ("fp32", args.precision):
            extra = partial(
                workers["own"].call, overheads.predict_overhead, precision, name, args.size, 10 * args.rounds
            )
            table.measure(f"`predict` beyond preprocessing and forward: {name}, {precision}", extra, "under", 1, " ms")


def imports(table, workers, args):
    seconds = partial(overheads.import_seconds, rounds=(args.rounds + 1) // 2)
    table.add("`import learnkit`, beyond torch", seconds("learnkit"), "under", 0.15, " s")
    for peer, module in (("fastai", "fastai.basics"), ("lightning", "lightning")):
        table.add(
            f"`import {module}`, beyond torch", seconds(module, rounds=1) if installed(peer) else "missing", unit=" s"
        )


def growth(table, workers, args):
    measure = partial(workers["own"].call, overheads.growth, max(args.steps // 10, 1), args.rounds)
    for method, limit in GROWTH.items():
        for precision in ("fp32", args.precision):
            seconds, size = measure(precision, method)
            table.add(f"Time for ten times the items: `{method}`, {precision}", seconds, "at most", 11)
            table.add(f"Peak bytes for each further batch of 32: `{method}`, {precision}", size, "at most", limit)


def audit(table, workers, args):
    for name in args.models or ("mlp", "convnet", "transformer"):
        size = "tiny" if name == "transformer" else args.size
        share = partial(workers["own"].call, overheads.audits_share, args.precision, name, size, args.steps)
        table.measure(f"The audits' share of {args.steps:,} steps: {label(name, size)}", share, "under", 2, "%")
    for name in args.models or ("resnet18", "unet", "transformer"):
        rise = partial(workers["own"].call, memory.audit_over_step, args.precision, name, args.size)
        table.measure(f"An audit's peak memory over a step's: {label(name, args.size)}", rise, "at most", 1)


PARTS = {
    part.__name__: part
    for part in (loop, step, python, native, saved, peak, reads, images, predict, imports, growth, audit)
}


def main():
    parser = command_line(__doc__)
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="holds train/<class> and valid/<class>")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, help="instead of each part's own")
    parser.add_argument("--precision", choices=["fp16", "bf16"], default="fp16")
    parser.add_argument("--size", choices=["tiny", "small", "cpu"], default="cpu", help="of the batches")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--steps", type=positive, default=1000, help="of the audited run; others are in proportion")
    args = parser.parse_args()
    if args.steps < 4:
        parser.error("--steps must be at least 4")
    if args.images and not args.images.is_dir():
        parser.error(f"{args.images} is not a folder; unpack the images first")
    describe_machine(CPU, 1)
    table = Targets("Targets on a CPU")
    with Workers() as workers:
        for name in args.only:
            PARTS[name](table, workers, args)
    table.finish()


if __name__ == "__main__":
    main()
