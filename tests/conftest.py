import gc
import os
import random
import re
import signal
import sys
import tarfile
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

matplotlib.use("Agg")

# A shell starts background jobs with SIGINT ignored, and the scripts that the tests start would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# TF32 keeps only fp16's 10 bits of mantissa, which is too coarse for a reference.
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

# Many tests start a new Python. Where PYTHONDONTWRITEBYTECODE is set, each would compile all of learnkit again.
sys.dont_write_bytecode = False
# Inductor's pool of compile workers takes longer to start than these small graphs take to compile.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# The trackers' clients must reach no server, whatever account this machine is set up for.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)

HAS_CUDA, HAS_MPS = torch.cuda.is_available(), torch.backends.mps.is_available()
if HAS_CUDA:
    torch.zeros(1, device="cuda")  # CUDA reads CUDA_VISIBLE_DEVICES as it starts.
if IS_SIMULATED := "stand_in_gpu" in sys.modules:
    torch.standin.get_amp_supported_dtype = lambda: [torch.float16]  # The compiler asks every backend.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that live to the end. The garbage collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    skips = {
        "cuda": None if HAS_CUDA else "no CUDA GPU",
        "pretrained": "-m cuda needs no network" if config.option.markexpr == "cuda" else None,
        "real_gpu": "the GPU is simulated" if IS_SIMULATED else None,
        "real_data": None if os.environ.get("LEARNKIT_DATA") else "LEARNKIT_DATA is not set",
        "browser": None if "browser" in config.option.markexpr else "runs only with -m browser",
    }
    for item in items:
        for marker, reason in skips.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU may lack the packages for notebooks and the like. `-m cuda` leaves their files out."""
    report = yield
    missing = report.failed and re.search(r"No module named '(?!learnkit|tests)\w+", str(report.longrepr))
    if missing and collector.config.option.markexpr == "cuda":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"{missing[0]}'")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test that is marked `cuda` finds a GPU. The others, and the scripts that they start, run on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cuda"):
            if HAS_MPS:
                patch.setattr(torch.backends.mps, "is_available", cache(lambda: False))  # The compiler unwraps it.
            if HAS_CUDA:
                patch.setattr(torch.cuda, "is_available", lambda: False)
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test is seeded, runs on one thread, and writes to a folder of its own."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_wandb_run_is_left():
    """`WandbCallback` leaves its run open, and a later test would join it."""
    yield
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        sys.modules["wandb"].finish()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """`real_data("housing.csv")` is that file; `real_data("camvid.tar.gz")` is a folder that holds it unpacked."""

    @cache
    def find(name):
        path = Path(os.environ["LEARNKIT_DATA"]) / name
        if not name.endswith(".tar.gz"):
            return path
        folder = tmp_path_factory.mktemp("data")
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return find
