"""Other programs' files, broken files and full disks."""

import copy
import errno
import os
import random
import shutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from learnkit import CheckpointError, DataLoaders, Learner
from learnkit.callbacks import Checkpoint
from learnkit.checkpoint.save_load import load_state, save_state
from tests.helpers import assert_same_bits, at, exact_state, learner, mlp, throw

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def learn():
    learn = learner().to_fp16(keep_fp32=["1"])
    learn.fit(1)
    return learn


def everything(learn):
    moments = copy.deepcopy([learn.opt.state[p] for p in learn.model.parameters()])
    return exact_state(learn), moments, learn.get_preds(), dict.fromkeys(learn.pins, 1)


def assert_refused(learn, path, message):
    before = everything(learn)
    with pytest.raises(CheckpointError, match=message) as caught:
        learn.load(path)
    assert str(path) in str(caught.value)
    assert_same_bits(everything(learn), before)


@pytest.mark.parametrize(
    "packed",
    [
        lambda model: model.state_dict(),
        lambda model: model.half().state_dict(),
        lambda model: model.bfloat16().state_dict(),
        lambda model: model.double().state_dict(),
        lambda model: nn.ModuleDict({"module": model}).state_dict(),
        lambda model: torch.compile(model).state_dict(),
        lambda model: {"state_dict": model.state_dict(), "epoch": 3, "best": np.float64(0.5)},
        lambda model: {"model_state_dict": model.state_dict(), "loss": torch.ones(())},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_plain_state_dicts(learn, packed, zipped):
    model = mlp()
    torch.save(packed(model), "plain.pt", _use_new_zipfile_serialization=zipped)
    assert_same_bits(exact_state(learn.load("plain.pt")), dict(model.float().state_dict()))
    assert (learn.precision, list(learn.pins)) == ("fp16", ["1"])


def test_a_file_of_fastai_loads_without_fastai(learn, monkeypatch):
    model, module = mlp(), ModuleType("fastcore.foundation")
    module.L = type("L", (), {"__module__": module.__name__})
    hypers = module.L()
    hypers.items = [{"lr": np.float64(1e-3), "mom": 0.9}]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fastcore", module)
        patch.setitem(sys.modules, module.__name__, module)
        torch.save({"model": model.state_dict(), "opt": {"state": [{}], "hypers": hypers}}, "fastai.pth")
    assert_same_bits(exact_state(learn.load("fastai.pth")), dict(model.state_dict()))


def test_a_file_cut_anywhere_is_refused(learn):
    content = learner().save("a.pth").read_bytes()
    for size in (0, 1, len(content) - 1, *random.sample(range(len(content)), 12)):
        Path("cut.pth").write_bytes(content[:size])
        assert_refused(learn, "cut.pth", "truncated, damaged")


def test_a_changed_bit_is_found(learn):
    other = learner()
    content = bytearray(other.save("a.pth").read_bytes())
    content[content.index(other.model[1].weight.detach().numpy().tobytes())] ^= 1
    Path("a.pth").write_bytes(content)
    assert_refused(learn, "a.pth", "truncated, damaged")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"epoch,loss\n0,1.5\n", "not a checkpoint"),
        ([1, 2], "it holds a list"),
        (torch.ones(2), "it holds a Tensor"),
        ({"epoch": 1}, r"keys \['epoch'\]"),
        (nn.Linear(2, 2), r"Python objects \(torch.nn.modules.linear.Linear\).*state_dict"),
        ({"model": MakesAFolder()}, "not a checkpoint"),
        ({"format": "learnkit.state", "version": 4}, "newer format.*Upgrade"),
        ({"format": "learnkit.state", "version": 1}, "damaged"),
        (mlp(classes=4).state_dict(), r"another model: 1\.weight is \(4, 16\) in the file and \(3, 16\)"),
        (mlp(norm=False).state_dict(), r"another model: the file lacks 0\.1\.weight"),
        (mlp().state_dict() | {"2.weight": torch.ones(1)}, r"another model: the model lacks 2\.weight"),
        (mlp().state_dict() | {"0.1.running_mean": torch.ones(2)}, r"0\.1\.running_mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_refused(learn, content, message):
    Path("a.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "a.pt")
    assert_refused(learn, "a.pt", message)
    assert not Path("made").exists()
    learn.fit(1)


@pytest.mark.parametrize("error", [KeyError("lost"), KeyboardInterrupt()])
def test_a_load_that_fails_at_its_very_end_is_undone(learn, error):
    other, counter = learner().to_fp16(keep_fp32=["0"]), at(count=1)
    other.fit(1)
    save_state("a.pth", other.model, other.opt, [at(count=2), at()])
    before = everything(learn)
    with pytest.raises(CheckpointError if isinstance(error, Exception) else KeyboardInterrupt):
        load_state("a.pth", learn.model, learn.opt, [counter, at(load_state_dict=throw(error))])
    assert_same_bits((everything(learn), counter.count), (before, 1))


@pytest.mark.parametrize("room", [0, 100, 5000])
@pytest.mark.parametrize("verb", ["save", "fit"])
def test_a_full_disk_leaves_the_previous_file_whole(learn, room, verb):
    resource = pytest.importorskip("resource")
    content, limits = learn.save("a.pth").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not write .*a\.pth") as caught:
            learn.save("a.pth") if verb == "save" else learn.fit(1, cbs=Checkpoint("a.pth", 2, resume=False))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, Path("a.pth").read_bytes(), os.listdir()) == (errno.EFBIG, content, ["a.pth"])
    learn.fit(1)


def line_learner():
    """What the two fixtures were made with: `fit(1)` then `save`, and `fit(2)` stopped by Ctrl-C in its sixth batch."""
    x, model = torch.linspace(-1, 1, 16).view(4, 4, 1), nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[0.5]]), "bias": torch.tensor([0.0])})
    return Learner(DataLoaders([(rows, 2 * rows + 1) for rows in x]), model, nn.MSELoss(), lr=0.1, device="cpu")


def test_files_of_version_1_still_load():
    expected, loaded = line_learner(), line_learner().load(FIXTURES / "saved-v1.pth")
    expected.fit(2)
    loaded.fit(1)
    torch.testing.assert_close(exact_state(loaded), exact_state(expected))
    resumed, batches = line_learner(), []
    resumed.fit(2, cbs=[Checkpoint(shutil.copy(FIXTURES / "checkpoint-v1.pth", ".")), at(after_step=batches.append)])
    assert len(batches) == 2
    torch.testing.assert_close(exact_state(resumed), exact_state(expected))
    torch.testing.assert_close(resumed.recorder.losses, expected.recorder.losses, rtol=1e-5, atol=0)
