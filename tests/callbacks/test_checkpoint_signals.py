"""Ctrl-C, SIGTERM and SIGKILL, with real signals and real processes."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from learnkit import DataLoaders
from learnkit.callbacks import Checkpoint
from tests.helpers import assert_same_bits, at, exact_state
from tests.resuming import Break, arrays, assert_resumes, ctrl_c, killed_script, new_learner, plain_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def process(monkeypatch):
    """Runs a script in a new process, forked from one that has done the slow imports and a first fit."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.callbacks.warmed_up"])

    def run(script, folder, *args):
        Path(folder).mkdir(exist_ok=True)
        child = context.Process(target=script, args=(os.path.abspath(folder), *args))
        child.start()
        child.join()
        return child.exitcode

    return run


def saved_step(path="run.pth"):
    return torch.load(path)["moment"]["position"]["seen"]


@pytest.mark.parametrize("sent, code", [(signal.SIGINT, 1), (signal.SIGTERM, 143)])
def test_stopped_in_batch_14_and_resumed_in_a_new_process(process, sent, code):
    assert process(plain_script, "unbroken") == 0
    assert process(plain_script, "broken", 14, sent) == code
    assert (os.listdir("broken"), saved_step("broken/run.pth")) == (["run.pth"], 14)
    assert process(plain_script, "broken", 17, sent) == 0  # Only 16 batches are left.
    assert_same_bits(torch.load("broken/outcome.pt"), torch.load("unbroken/outcome.pt"))


def test_sigkill_at_20_seeded_moments(process, monkeypatch):
    assert process(killed_script, "unbroken", 0) == 0
    expected, rng = torch.load("unbroken/outcome.pt"), random.Random(0)
    writing = expected["writing"]
    moments = rng.sample(range(writing[0], writing[-1]), 14) + rng.sample(writing[:-50], 6)
    half_written = loaded = 0
    for moment in moments:
        folder = Path(str(moment))
        assert process(killed_script, folder, moment) == -signal.SIGKILL
        half_written += any(folder.glob(".run.pth.partial-*/run.pth"))
        for file in folder.glob("run*.pth"):
            new_learner().load(file)
            loaded += 1
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            killed_script(".")
        found = torch.load(folder / "outcome.pt")
        assert_same_bits(found["outcome"], expected["outcome"])
        assert found["log"] == expected["log"]
        assert not any(folder.glob(".run.pth.partial-*/*"))
    assert half_written >= 6 and loaded >= 15


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_last_file():
    with pytest.raises(KeyboardInterrupt):
        new_learner().fit(3, cbs=[Checkpoint("run.pth"), Break(14, lambda: (ctrl_c(), ctrl_c()))])
    assert saved_step() == 10
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_validation_waits_for_the_end_of_the_epoch(capsys):
    press = at(after_pred=lambda run: not run.training and run.iter == 0 and ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        new_learner().fit(3, cbs=[Checkpoint("run.pth"), press])
    assert torch.load("run.pth")["moment"]["position"]["epoch"] == 1
    assert capsys.readouterr().out.count("saving as soon as this validation is done") == 1


def test_ctrl_c_in_after_fit_is_not_lost():
    with pytest.raises(KeyboardInterrupt):
        new_learner().fit(1, cbs=[Checkpoint("run.pth"), at(after_fit=lambda run: ctrl_c())])
    assert torch.load("run.pth")["finished"]


def test_the_users_own_handler_runs_after_the_write_and_is_put_back():
    steps = []

    def handler(number, frame):
        steps.append(saved_step())

    before = signal.signal(signal.SIGTERM, handler)
    try:
        learn = new_learner()
        learn.fit(2, cbs=[Checkpoint("run.pth"), Break(14, lambda: signal.raise_signal(signal.SIGTERM))])
        assert (steps, len(learn.recorder.history), signal.getsignal(signal.SIGTERM)) == ([14], 2, handler)
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_that_reaches_the_workers_too(sent):
    def data():
        dls = arrays()
        return DataLoaders(DataLoader(dls.train.dataset, 8, shuffle=True, num_workers=1), dls.valid)

    others = set(multiprocessing.active_children())

    def to_all():
        ctrl_c()
        for worker in set(multiprocessing.active_children()) - others:
            os.kill(worker.pid, sent)
        time.sleep(0.3)

    assert assert_resumes(lambda learn, cbs: learn.fit(2, cbs=cbs), 14, to_all, data=data)[1] == 6


def test_outside_the_main_thread():
    learn = new_learner()
    thread = threading.Thread(target=lambda: learn.fit(1, cbs=Checkpoint("run.pth")))
    thread.start()
    thread.join()
    assert saved_step() == 10
    assert_same_bits(exact_state(new_learner(seed=1).load("run.pth")), exact_state(learn))
