"""Whole scripts, in processes that fail, are killed, and start again."""

import csv
import os
import tarfile
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.distributed.launching import ROOT, TIMEOUT, finish, free_port, stop, torchrun, two_ranks
from tests.helpers import assert_same_bits

SCRIPT = """
import os, sys, time, torch
from learnkit import Callback, DataLoaders, Learner
from learnkit.callbacks import Checkpoint

class Trouble(Callback):
    def after_pred(self, run):
        if run.world.rank == 1 and run.epoch == 1:
            {trouble}

dls = DataLoaders.from_arrays(torch.randn(64, 4, generator=torch.manual_seed(0)), torch.arange(64) % 2, bs=8)
Learner(dls, torch.nn.Linear(4, 2)).to_fp16().fit(2, cbs=[Trouble, Checkpoint("run.pth")])
"""


def test_an_error_in_one_process_ends_the_job_with_that_error_and_a_restart_resumes():
    trouble = "assert os.environ['TORCHELASTIC_RESTART_COUNT'] != '0', 'the real' + ' cause'"
    Path("train.py").write_text(SCRIPT.format(trouble=trouble))
    code, output = finish(torchrun(["--max-restarts", 1, "train.py"], "log", free_port())), Path("log").read_text()
    failed, resumed = output.split("Checkpoint: resuming")
    assert "AssertionError: the real cause" in failed and failed.count("train_loss") == 1
    assert code == 0 and "the real cause" not in resumed, output


@pytest.mark.parametrize(("trouble", "timeout"), [("os._exit(3)", 1000), ("time.sleep(1000)", 5)])
def test_a_process_on_another_machine_dies_or_falls_silent(trouble, timeout):
    """Where no launcher is there to end the first one."""
    Path("train.py").write_text(SCRIPT.format(trouble=trouble))
    first, second = two_ranks(["train.py"], "rank", LEARNKIT_TIMEOUT=timeout)
    try:
        assert finish(first) == 1
    finally:
        second.kill()
        second.join()
    assert "ProcessError: Process 0 has lost contact" in Path("rank0.log").read_text()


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
start_method = ["fork", "forkserver"][int(os.environ["RANK"])]
dls = DataLoaders(torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context=start_method))
if __name__ == "__main__":
    Learner(dls, torch.nn.Linear(4, 2)).fit(1, cbs=[Preempt, Checkpoint("run.pth", every=None)])
"""


def test_sigterm_to_the_launcher_saves_a_checkpoint_however_a_loader_starts_its_workers():
    Path("train.py").write_text(PREEMPTED)
    finish(torchrun(["train.py"], "log", free_port()))
    assert 3 <= position(Path("run.pth"))["iter"] < 250, Path("log").read_text()


def example(folder):
    options = f"--arch test_resnet --size 32 --bs 8 --accumulate 2 --epochs 3 --workers 0 --save-every 3 --out {folder}"
    return [ROOT / "examples/imagenet.py", "data", *options.split()]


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
def test_two_launchers_resume_the_example_exactly_after_it_was_killed():
    with tarfile.open(Path(os.environ["LEARNKIT_DATA"], "cifar10.tar.gz")) as archive:
        counts = Counter()
        for member in filter(tarfile.TarInfo.isfile, archive):
            *_, part, label, name = Path(member.name).parts
            counts[part, label] += 1
            if counts[part, label] <= (24 if part == "train" else 5):
                Path("data", part, label).mkdir(parents=True, exist_ok=True)
                Path("data", part, label, name).write_bytes(archive.extractfile(member).read())

    first, second = logs_of(two_ranks(example("unbroken"), "unbroken"), "unbroken")
    assert "top-5" in first and "images_per_s" in first and second == ""

    ranks, deadline = two_ranks(example("broken"), "broken"), time.monotonic() + TIMEOUT
    try:
        while not ((at := position(Path("broken/checkpoint.pth")))["epoch"] and at["iter"]):
            assert time.monotonic() < deadline and ranks[0].is_alive(), Path("broken0.log").read_text()
            time.sleep(0.05)
    finally:
        for process in ranks:  # As in a power cut.
            process.kill()
        for process in ranks:
            process.join()
    assert not Path("broken/models/final.pth").exists()

    port = free_port()
    machines = [torchrun(example("broken"), f"broken{node}.log", port, 1, nodes=2, node=node) for node in range(2)]
    first, second = logs_of(machines, "broken")
    assert "Checkpoint: resuming" in first and second == ""
    runs = [Path("broken"), Path("unbroken")]
    assert_same_bits(*(torch.load(run / "models/final.pth", weights_only=True)["model"] for run in runs))
    resumed, unbroken = (
        [row | {"time": 0, "images_per_s": 0} for row in csv.DictReader((run / "history.csv").read_text().splitlines())]
        for run in runs
    )
    assert resumed == unbroken and len(resumed) == 3
    assert float(resumed[-1]["train_loss"]) < float(resumed[0]["train_loss"])
