"""learnkit's targets on a GPU, within a time budget and with no network.

    python benchmarks/gpu_targets.py [--minutes 7.5]

It is sized for a CUDA GPU with 16 GB, and has rows for fastai if that is installed. Without such a GPU
it makes a dry run on the CPU at tiny sizes, which shows only that the command works.
"""

import time
from functools import partial

import memory
import torch
from models import SIZES, WORKLOADS, label
from report import Targets, command_line, describe_machine, positive
from trainers import Setup, installed
from workers import Workers, race

LOOP, OURS = Setup("loop", "fp16", same=True), Setup("learnkit", "fp16", same=True)
DEFAULTS, FASTAI = Setup("learnkit", "fp16"), Setup("fastai", "fp16")
COMPILED, FULL = Setup("learnkit", "fp16", same=True, compiled=True), Setup("learnkit")


def speed(table, workers, args, name):
    setups = [LOOP, OURS, DEFAULTS, FULL, *([FASTAI] if installed("fastai") else [])]
    timings = race(workers, setups, name, args.size, args.device, args.rounds, args.turn)
    speedup = partial(_speedup, timings)
    table.add(
        f"{label(name, args.size)}: `to_fp16()`'s speed over the autocast loop's", speedup(OURS, LOOP), "at least", 1
    )
    if FASTAI in setups:
        measure = f"{name}: `to_fp16()`'s speed over fastai's, both at their defaults"
        table.add(measure, speedup(DEFAULTS, FASTAI), "at least", 1.2)
    table.add(f"{name}: `to_fp16()`'s speed over fp32's", speedup(DEFAULTS, FULL))
    table.add(
        f"{name}: computed in",
        ", ".join(f"{s.library} {timings[s].dtype or '?'}" for s in setups if s not in (DEFAULTS, FULL)),
    )


def _speedup(timings, ours, theirs):
    return timings[theirs].over(timings[ours])


def peak(table, workers, args, name):
    peaks = {}

    def over(theirs):
        for setup in {OURS, theirs} - set(peaks):
            peaks[setup] = workers[setup].call(memory.fit_peak, setup, name, args.size, args.device)[0]
        return peaks[OURS] / peaks[theirs]

    table.measure(f"{name}: peak memory over the autocast loop's", partial(over, LOOP), "at most", 1)
    table.measure(f"{name}: peak memory over fp32's", partial(over, FULL), "at most", 0.6)
    if name == "lora_llama":  # It arrives in half.
        return
    weights = partial(workers[OURS].call, memory.weights_after_switch, name, args.size, args.device)
    # Norm layers and buffers stay fp32.
    table.measure(f"{name}: weights on the device after the switch, over before", weights, "at most", 0.52)


def compiled(table, workers, args, name):
    timings = race(workers, [LOOP, COMPILED], name, args.size, args.device, args.rounds, args.turn)
    table.add(
        f"{name}: `compile()`'s speed over the eager autocast loop's",
        _speedup(timings, COMPILED, LOOP),
        "at least",
        1.3,
    )


PARTS = {part.__name__: part for part in (speed, peak, compiled)}  # Compiling is slow, so it is the first to be cut.


def main():
    parser = command_line(__doc__)
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is cut, and says so")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--models", nargs="+", choices=WORKLOADS, default=["transformer", "lora_llama", "unet", "resnet50"]
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu is only a dry run",
    )
    parser.add_argument("--size", choices=SIZES, help="of the batches; by default gpu, and tiny on a CPU")
    parser.add_argument("--rounds", type=positive, default=5, help="of turns; each figure is their median")
    parser.add_argument("--turn", type=float, default=0.4, help="seconds that the loop trains for in a round")
    args = parser.parse_args()
    start, on_gpu = time.monotonic(), args.device == "cuda"
    args.device, args.size = torch.device(args.device), args.size or ("gpu" if on_gpu else "tiny")
    describe_machine(args.device, 1)
    table = Targets("Targets on a GPU" if on_gpu else "A dry run on the CPU: these are not GPU figures")
    with Workers(threads=None if on_gpu else 1, deadline=start + 60 * args.minutes) as workers:
        for part in args.only:
            for name in args.models:
                PARTS[part](table, workers, args, name)
    table.finish()
    print(f"The run took {time.monotonic() - start:.0f} s of its {60 * args.minutes:.0f}.")


if __name__ == "__main__":
    main()
