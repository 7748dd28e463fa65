"""Whole scripts, started by torchrun itself."""

import csv
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.distributed.launching import ROOT, TIMEOUT, finish, free_port, start, stop, torchrun
from tests.helpers import assert_same_bits

SCRIPT = """
import os, sys, time, torch
from learnkit import Callback, DataLoaders, Learner

class Trouble(Callback):
    def after_pred(self, run):
        if run.world.rank == 1 and run.epoch == 1:
            {trouble}

dls = DataLoaders.from_arrays(torch.randn(64, 4, generator=torch.manual_seed(0)), torch.arange(64) % 2, bs=8)
Learner(dls, torch.nn.Linear(4, 2)).to_fp16().fit(2, cbs=Trouble)
"""


def test_an_error_in_one_process_ends_the_job_with_that_error():
    Path("train.py").write_text(SCRIPT.format(trouble="raise ValueError('the real' + ' cause')"))
    assert finish(torchrun(["train.py"], "log", free_port())) == 1
    output = Path("log").read_text()
    assert "ValueError: the real cause" in output and output.count("train_loss") == 1


@pytest.mark.parametrize("trouble", ["os._exit(3)", "time.sleep(1000)"])
def test_a_process_on_another_machine_dies_or_falls_silent(trouble):
    """Where no launcher is there to end the first one."""
    Path("train.py").write_text(SCRIPT.format(trouble=trouble))
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LEARNKIT_TIMEOUT": 20}
    first, second = (start(["train.py"], f"{rank}.log", RANK=rank, **where) for rank in range(2))
    try:
        assert finish(first) == 1
    finally:
        stop(second)
    assert "ProcessError: Process 0 has lost contact" in Path("0.log").read_text()


PREEMPTED = """
import os, signal, sys, time, torch
from learnkit import Callback, DataLoaders, Learner
from learnkit.callbacks import Checkpoint

class Preempt(Callback):
    def after_batch(self, run):
        if run.seen == 3:
            if run.world.rank == 0:
                os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(2)

data = torch.utils.data.TensorDataset(torch.ones(4000, 4), torch.arange(4000) % 2)
dls = DataLoaders(torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context=sys.argv[1]))
if __name__ == "__main__":
    Learner(dls, torch.nn.Linear(4, 2)).fit(1, cbs=[Preempt, Checkpoint("run.pth", every=None)])
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_sigterm_to_the_launcher_saves_a_checkpoint(start_method):
    Path("train.py").write_text(PREEMPTED)
    finish(torchrun(["train.py", start_method], "log", free_port()))
    assert 3 <= position(Path("run.pth"))["iter"] < 250, Path("log").read_text()


def test_a_job_that_the_launcher_starts_again_resumes():
    trouble = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os._exit(3)"
    script = SCRIPT.format(trouble=trouble).replace("cbs=Trouble", "cbs=[Trouble, Checkpoint('run.pth')]")
    Path("train.py").write_text(f"from learnkit.callbacks import Checkpoint{script}")
    code = finish(torchrun(["--max-restarts", 1, "train.py"], "log", free_port()))
    assert code == 0 and "resuming" in Path("log").read_text(), Path("log").read_text()


def two_machines(folder, data):
    options = f"--arch test_resnet --size 32 --bs 8 --accumulate 2 --epochs 3 --workers 0 --save-every 3 --out {folder}"
    arguments, port = [ROOT / "examples/imagenet.py", data, *options.split()], free_port()
    return [torchrun(arguments, f"{folder}{node}.log", port, per_node=1, nodes=2, node=node) for node in range(2)]


def logs_of(launchers, folder):
    try:
        codes = [finish(launcher) for launcher in launchers]
    finally:
        for launcher in launchers:
            stop(launcher)
    logs = [Path(f"{folder}{node}.log").read_text() for node in range(2)]
    assert codes == [0, 0], "\n".join(logs)
    return logs


def position(file):
    return torch.load(file, weights_only=True)["moment"]["position"] if file.exists() else {"epoch": 0, "iter": 0}


@pytest.mark.real_data
def test_two_launchers_that_are_killed_resume_the_example_exactly(real_data):
    import psutil

    whole = real_data("cifar10.tar.gz") / "cifar10"
    for folder in whole.glob("*/*"):
        part = Path("data", folder.relative_to(whole))
        part.mkdir(parents=True)
        for file in sorted(folder.iterdir())[: 40 if folder.parent.name == "train" else 5]:
            shutil.copy(file, part)

    first, second = logs_of(two_machines("unbroken", "data"), "unbroken")
    assert "top-5" in first and "images_per_s" in first and second == ""

    launchers, deadline = two_machines("broken", "data"), time.monotonic() + TIMEOUT
    try:
        while not ((at := position(Path("broken/checkpoint.pth")))["epoch"] and at["iter"]):
            assert time.monotonic() < deadline and launchers[0].poll() is None, Path("broken0.log").read_text()
            time.sleep(0.02)
        for launcher in launchers:  # As in a power cut.
            for pid in (*(worker.pid for worker in psutil.Process(launcher.pid).children()), launcher.pid):
                os.kill(pid, signal.SIGKILL)
    finally:
        for launcher in launchers:
            stop(launcher)
    assert not Path("broken/models/final.pth").exists()

    assert "Checkpoint: resuming" in logs_of(two_machines("broken", "data"), "broken")[0]
    runs = [Path("broken"), Path("unbroken")]
    assert_same_bits(*(torch.load(run / "models/final.pth", weights_only=True)["model"] for run in runs))
    resumed, unbroken = (
        [row | {"time": 0, "images_per_s": 0} for row in csv.DictReader((run / "history.csv").read_text().splitlines())]
        for run in runs
    )
    assert resumed == unbroken and len(resumed) == 3
    assert float(resumed[-1]["train_loss"]) < float(resumed[0]["train_loss"])
