"""Forward and backward on a CPU in half precision, over fp32's: time, and bytes of activations saved for backward.

    python benchmarks/cpu_half.py [MODEL ...] [--precision bf16] [--rounds 9] [--stock]

The models are plain torch, so this measures `cpu_kernels` alone. It needs the `vision` extra.
"""

import argparse
import copy
import platform
import statistics
import time
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from learnkit.precision.kernels import cpu_kernels, has_cpu_arithmetic

CLASSES = 10
BYTES_TARGET = 0.55


def conv_block(n_in, n_out):
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out), nn.ReLU(True))


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(conv_block(a, b), conv_block(b, b)) for a, b in zip((3, *widths), widths, strict=False)
        )
        self.up = nn.ModuleList(conv_block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False))
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


class Transformer(nn.Module):
    def __init__(self, dropout, width=256):
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, dropout, "gelu", batch_first=True)
        self.layers = nn.Sequential(nn.Embedding(1000, width), layer(), layer())
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens):
        return self.head(self.layers(tokens).mean(1))


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def mlp(width=1024):
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def torchvision_model(name):
    return partial(torchvision.models.get_model, name, num_classes=CLASSES)


# For each model: how to build it, how to make a batch, and the target for its time.
MODELS = {
    "resnet18": (torchvision_model("resnet18"), lambda: torch.randn(8, 3, 96, 128), 1.2),
    "unet": (UNet, lambda: torch.randn(4, 3, 96, 128), 1.2),
    "alexnet": (torchvision_model("alexnet"), lambda: torch.randn(16, 3, 224, 224), 1.2),
    "wide_resnet": (torchvision_model("wide_resnet50_2"), lambda: torch.randn(8, 3, 96, 96), 1.2),
    "transformer": (partial(Transformer, 0.0), lambda: torch.randint(1000, (16, 128)), 1.2),
    "transformer_dropout": (partial(Transformer, 0.1), lambda: torch.randint(1000, (16, 128)), 1.2),
    "mlp": (mlp, lambda: torch.randn(512, 1024), 1.2),
    "lstm": (LSTM, lambda: torch.randn(32, 64, 128), 1.6),
}


def halved(model, dtype):
    """A copy with half weights, but for its norm layers."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if not isinstance(module, (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(dtype)
    return model


def forward(model, x, dtype):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return model(x.to(dtype) if dtype and x.is_floating_point() else x.clone())


def step(model, x, dtype, kernels):
    """The processor time of one forward and backward pass."""
    model.zero_grad()
    start = time.process_time()
    with kernels():
        pred = forward(model, x, dtype).float()
        (1024 * F.cross_entropy(pred, torch.zeros_like(pred[:, 0], dtype=torch.long))).backward()
    return time.process_time() - start


def saved_bytes(model, x, dtype, kernels):
    """Weights are left out: they are exactly halved, and would flatter the ratio."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with kernels(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(model, x, dtype)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def measure(name, dtype, rounds, stock):
    build, batch, _ = MODELS[name]
    torch.manual_seed(0)
    model, x = build(), batch()
    full = (model, x, None, nullcontext)
    half = (halved(model, dtype), x, dtype, nullcontext if stock else partial(cpu_kernels, dtype))
    ratios = [step(*half) / step(*full) for _ in range(rounds + 1)][1:]
    return statistics.median(ratios), saved_bytes(*half) / saved_bytes(*full)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--precision", choices=["fp16", "bf16"], default="fp16")
    parser.add_argument("--rounds", type=int, default=9, help="interleaved pairs of steps; the median is shown")
    parser.add_argument("--stock", action="store_true", help="use torch's own half kernels, which may take minutes")
    args = parser.parse_args()
    if args.rounds < 1 or not set(args.models) <= set(MODELS):
        parser.error(f"--rounds must be at least 1, and the models among {', '.join(MODELS)}")
    dtype = torch.float16 if args.precision == "fp16" else torch.bfloat16
    arithmetic = f"{'with' if has_cpu_arithmetic(dtype) else 'no'} {args.precision} arithmetic"
    print(
        f"torch {torch.__version__}, {platform.machine()} {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} thread(s), {arithmetic}"
    )
    print(f"{args.precision + ' over fp32':<20}  time  target  bytes  target")
    for name in args.models or MODELS:
        seconds, size = measure(name, dtype, args.rounds, args.stock)
        print(f"{name:<20}{seconds:6.2f}{MODELS[name][2]:8.2f}{size:7.2f}{BYTES_TARGET:8.2f}", flush=True)


if __name__ == "__main__":
    main()
