import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner, accuracy
from tests.helpers import batches, blobs, learner, mlp


def test_the_mean_of_many_losses_is_exact():
    """An fp16 sum of ones stops growing at 2,048."""
    data = [(torch.ones(1, 1), torch.ones(1))] * 2100
    learn = Learner(DataLoaders(data, data), nn.Linear(1, 1), lambda pred, y: pred.sum() * 0 + 1).to_fp16()
    learn.fit(1)
    assert [learn.recorder.history[0][name] for name in ("train_loss", "valid_loss")] == [1.0, 1.0]
    assert learn.recorder.losses == [1.0] * 2100


def test_history_has_a_record_an_epoch_of_the_latest_fit():
    data = batches(*blobs(40))
    learn = Learner(DataLoaders(data, data), mlp(), metrics=accuracy)
    learn.fit(1)
    learn.fit(2)
    losses, last = learn.recorder.losses, learn.recorder.history[-1]
    assert (len(losses), list(last), last["epoch"]) == (6, ["epoch", "train_loss", "valid_loss", "accuracy", "time"], 1)
    assert last["train_loss"] == pytest.approx((16 * losses[3] + 16 * losses[4] + 8 * losses[5]) / 40)
    assert learn.validate() == {name: last[name] for name in ("valid_loss", "accuracy")}
    assert len(learn.recorder.history) == 2


def test_the_plots_show_what_was_recorded():
    learn = learner().to_fp16(loss_scale=2.0**20)
    with pytest.raises(ValueError, match="Call fit first"):
        learn.recorder.plot_loss()
    learn.fit_one_cycle(3)
    recorder = learn.recorder
    raw, _, valid = recorder.plot_loss().axes[0].lines
    assert list(raw.get_ydata()) == recorder.losses
    assert list(zip(*valid.get_data(), strict=True)) == [
        (5 * (r["epoch"] + 1), r["valid_loss"]) for r in recorder.history
    ]
    scale, skipped = recorder.plot_loss_scale().axes[0].lines
    assert list(scale.get_ydata()) == recorder.loss_scales
    assert list(skipped.get_xdata()) == recorder.skipped != []


SCRIPT = """
import time
from tests.helpers import *
learn = Learner(DataLoaders(batches(*blobs(16)) * 20, batches(*blobs(16))), mlp()).to_fp16()
learn.fit(3, cbs=at(after_batch=lambda run: time.sleep(0.25 * (run.iter == 7))))
import os; os._exit(0)  # Whatever was not flushed is lost.
"""
ENV = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}


def test_a_log_gets_one_flushed_line_an_epoch():
    lines = subprocess.run([sys.executable, "-c", SCRIPT], env=ENV, capture_output=True, check=True).stdout.split(b"\n")
    assert [line.split()[0] for line in lines if line and b"skipped" not in line] == [
        b"Training",
        b"epoch",
        b"0",
        b"1",
        b"2",
    ]
    assert all(line.decode().isprintable() for line in lines)


def test_a_terminal_gets_a_bar_that_goes_away():
    ours, theirs = pytest.importorskip("pty", reason="Windows has none").openpty()
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=ENV, stdout=theirs):
        os.close(theirs)
        text = b""
        try:
            while chunk := os.read(ours, 4096):
                text += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    os.close(ours)
    assert "Epoch 2/3 |" in text.decode()
    left = [line.rstrip("\r").rpartition("\x1b[K")[2] for line in text.decode().split("\n")]
    assert [line.split()[0] for line in left if line and "skipped" not in line] == ["Training", "epoch", "0", "1", "2"]
