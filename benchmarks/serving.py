"""Two questions of deployment: in which precision to serve on a CPU, and whether to train mixed or halve afterwards.

    python benchmarks/serving.py speed [--rounds 9]
    python benchmarks/serving.py images FOLDER [--seeds 3]      # FOLDER/{train,valid}/<class>/*.jpg
    python benchmarks/serving.py prices housing.csv [--seeds 3]  # California housing

Times are process time on one thread, each way in turn within a round. It needs the `vision` and `onnx` extras.
"""

import argparse
import copy
import platform
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

from learnkit import DataLoaders, Learner, load_learner
from learnkit._utils.notices import quietly
from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic
from learnkit.vision import ImageDataLoaders, vision_learner

SUFFIXES = {"export": "safetensors", "export_onnx": "onnx"}


def session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(runner.run(None, {"input": x.numpy()})[0])


def served(learn):
    return lambda x: learn.get_preds([(part,) for part in x.split(256)])[0]


def bare(learn, dtype):
    """Plain torch with no learnkit in the way, as `model.half()` gives it."""
    model = copy.deepcopy(learn.model).eval()
    for module in model.modules():
        vars(module).pop("_apply", None)  # learnkit makes a cast into a switch.
    model.to(dtype)
    return torch.no_grad()(lambda x: model(learn.dls.normalize(x).to(dtype)).float())


def seconds(f, x):
    start = time.process_time()
    f(x)
    return time.process_time() - start


def speed(args, folder):
    x = torch.rand(16, 3, 224, 224)
    dls = DataLoaders.from_arrays(x, torch.arange(16) % 10, vocab=range(10))
    learn, files = vision_learner(dls, "resnet18", pretrained=False, device="cpu", path=folder), {}
    for verb, suffix in SUFFIXES.items():
        for precision in ("fp32", "fp16"):
            files[suffix, precision] = getattr(learn, verb)(f"{precision}.{suffix}", precision)
        full, half = (files[suffix, precision].stat().st_size for precision in ("fp32", "fp16"))
        print(f"{suffix}: {full / 1e6:.1f} MB in fp32, {half / 1e6:.1f} MB in fp16, ratio {half / full:.3f}")
    half_file = files["safetensors", "fp16"]
    ways = {
        "plain torch, fp32": bare(learn, torch.float32),
        "load_learner(half file)": served(load_learner(half_file)),
        "  with precision='fp16'": served(load_learner(half_file, precision="fp16")),
        "  with precision='bf16'": served(load_learner(half_file, precision="bf16")),
        "plain torch, model.half()": bare(learn, torch.float16),
        "onnxruntime, fp32 file": session(files["onnx", "fp32"]),
        "onnxruntime, fp16 file": session(files["onnx", "fp16"]),
    }
    for bs in (1, 8):
        rounds = [[seconds(f, x[:bs]) for f in ways.values()] for _ in range(args.rounds + 1)][1:]
        print(f"resnet18, 224x224, batch {bs}: time over plain fp32's {statistics.median(r[0] for r in rounds):.3f} s")
        for i, name in enumerate(ways):
            ratios = [times[i] / times[0] for times in rounds]
            print(f"  {name:28}{statistics.median(ratios):6.2f}  ({min(ratios):.2f} to {max(ratios):.2f})")


def compare(args, train, new_model, score):
    """`train(precision)` gives a learner, with the raw validation inputs and their targets."""
    scores, gaps, times = defaultdict(list), defaultdict(list), defaultdict(list)
    for seed in range(args.seeds):
        for precision in ("fp32", "fp16"):
            torch.manual_seed(seed)
            start = time.process_time()
            with quietly():
                learn, x, y = train(precision)
                times[precision].append(time.process_time() - start)
                ways = {
                    "live": served(learn),
                    "half file": served(load_learner(learn.export(precision="fp16"), model=new_model())),
                    "half ONNX": session(learn.export_onnx(precision="fp16")),
                }
                if precision == "fp32" and new_model() is not None:
                    ways["model.half()"] = bare(learn, torch.float16)
                preds = {name: f(x) for name, f in ways.items()}
            for name, found in preds.items():
                scores[precision, name].append(score(found, y))
                gaps[precision, name].append(float((found - preds["live"]).abs().max()))
    for (precision, name), values in scores.items():
        each = ", ".join(f"{value:.5g}" for value in values)
        print(f"trained in {precision}, {name:13} mean {np.mean(values):.5g} ({each});", end=" ")
        print(f"largest gap to the live learner {np.max(gaps[precision, name]):.2g}")
    print(f"training time, fp16 over fp32: {np.median(np.divide(times['fp16'], times['fp32'])):.2f}")


def images(args, folder):
    dls = ImageDataLoaders.from_folder(args.data, size=32, bs=64, num_workers=0)
    x, y = (torch.stack(column) for column in zip(*dls.valid.dataset, strict=True))

    def train(precision):
        learn = getattr(vision_learner(dls, "resnet18", device="cpu", path=folder), f"to_{precision}")()
        learn.unfreeze().fit_one_cycle(1, 2e-3)
        return learn, x / 255, y

    print("accuracy of a pretrained resnet18 after one epoch at 32x32")
    compare(args, train, lambda: None, lambda probs, y: float((probs.argmax(1) == y).float().mean()))


def prices(args, folder):
    table = np.genfromtxt(args.data, delimiter=",", skip_header=1, usecols=range(9), dtype=np.float32)
    table = torch.from_numpy(table[~np.isnan(table).any(1)])
    dls = DataLoaders.from_arrays(table[:, :8], table[:, 8], bs=256, normalize=True)

    def new_model():
        return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def train(precision):
        learn = getattr(Learner(dls, new_model(), wd=0, device="cpu", path=folder), f"to_{precision}")()
        learn.fit_one_cycle(10, 0.2)
        return learn, *dls.valid.dataset.tensors

    print("RMSE of an MLP on raw house prices after ten epochs")
    compare(args, train, new_model, lambda found, y: float((found.flatten() - y.flatten()).square().mean().sqrt()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    questions = {question.__name__: question for question in (speed, images, prices)}
    parser.add_argument("question", choices=questions)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if args.question != "speed" and args.data is None:
        parser.error(f"{args.question} needs the path of its data")
    torch.set_num_threads(1)
    print(f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__},", end=" ")
    print(f"onnxruntime {onnxruntime.__version__}, native fp16: {has_cpu_arithmetic(torch.float16)}")
    with tempfile.TemporaryDirectory() as folder:
        questions[args.question](args, folder)


if __name__ == "__main__":
    main()
