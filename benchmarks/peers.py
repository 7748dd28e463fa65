"""The step time of learnkit, fastai, Lightning and Accelerate over a hand-written fp32 loop's.

    python benchmarks/peers.py [--models mlp resnet50] [--precision bf16] [--device cpu]

The peers come from the `bench` extra. It takes about 10 minutes and 9 GB of memory on a CPU.
"""

import time

import torch
from models import SIZES, WORKLOADS, label
from report import PEERS, best_device, command_line, describe_machine, heading, positive, row
from trainers import Setup, installed
from workers import Workers, race

MODELS = ("mlp", "alexnet", "wide_resnet", "resnet50", "unet", "transformer", "lstm")
LIBRARIES = ("loop", "learnkit", *PEERS)
HOPELESS = 8  # Times the fp32 loop's step. No optimizer makes up for that, so it is timed only once.


def compare(workers, args, precision, same, hopeless):
    title = "the same optimizer and memory format" if same else "each library's defaults"
    own = "fp32 loop" if precision == "fp32" else "autocast loop"
    heading(f"Asked for {precision}, with {title}", "model, batch", "fp32 loop's step", own, *LIBRARIES[1:])
    for name in args.models:
        base, setups = Setup("loop", "fp32", same), [Setup(library, precision, same) for library in LIBRARIES]
        cells = {setup: "missing" for setup in setups if not installed(setup.library)}
        cells |= {setup: "slow, as above" for setup in setups if (name, setup.library, precision) in hopeless}
        entered = [setup for setup in dict.fromkeys([base, *setups]) if setup not in cells]
        timings = race(workers, entered, name, args.size, args.device, args.rounds, args.turn, patience=args.patience)
        for setup, timing in timings.items():
            found = timing.over(timings[base])
            cells[setup] = found if isinstance(found, str) else f"{found:.2f} ({timing.dtype})"
            if not isinstance(found, str) and found > HOPELESS and len(timing.turns) == 1 < args.rounds:
                hopeless.add((name, setup.library, precision))
        row(label(name, args.size), timings[base].step(), *(cells[setup] for setup in setups))


def main():
    parser = command_line(__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=MODELS)
    parser.add_argument("--precision", choices=["fp16", "bf16"], default="fp16", help="measured beside fp32")
    parser.add_argument("--device", type=torch.device, default=best_device())
    parser.add_argument("--size", choices=SIZES, help="of the batches; by default small on a CPU, and else gpu")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--turn", type=float, default=0.1, help="seconds that the loop trains for in a round")
    parser.add_argument("--patience", type=float, default=3, help="seconds after which a fit gets no more turns")
    args = parser.parse_args()
    if args.patience <= 0:
        parser.error("--patience must be above 0")
    args.size = args.size or ("small" if args.device.type == "cpu" else "gpu")
    describe_machine(args.device, args.threads)
    start, hopeless = time.monotonic(), set()
    for precision in ("fp32", args.precision):
        for same in (True, False):
            with Workers(args.threads) as workers:
                compare(workers, args, precision, same, hopeless)
    print(
        "\nStep time over the fp32 loop's, as the median of interleaved rounds. In brackets: the dtype that the linear "
        "and convolution layers really gave. Slow fits get fewer rounds. The loop, Lightning and "
        f"Accelerate have no default optimizer, and get torch's AdamW. The run took {time.monotonic() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
