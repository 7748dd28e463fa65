import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import learnkit
from learnkit.data import DataLoaders, Loader, Mask, Normalize, Picture

FILES = """
import os, torch
class Files:
    offset = 0
    def __len__(self): return 32
    def __getitem__(self, i): return torch.rand(1) + self.offset, os.getpid()
"""

UNGUARDED = """
import multiprocessing, os, torch
from files import Files
from learnkit.data import Loader
multiprocessing.set_start_method("spawn")
os.sched_getaffinity = lambda pid: {0, 1}
print("started")
dl, alone = (Loader.from_dataset(Files(), 4, training=True, num_workers=n) for n in ("auto", 0))
pids = set()
for seed in (1, 2):
    for (x, pid), (expected, _) in zip(dl.exact(seed=seed), alone.exact(seed=seed), strict=True):
        assert torch.equal(x, expected)
        pids.update(pid.tolist())
assert len(pids) == 1 and os.getpid() not in pids, pids

dl.dataset.offset = 10
assert all(x.min() >= 10 for x, _ in dl.exact(seed=3))

class Local(Files): pass
assert next(Loader.from_dataset(Local(), 4, num_workers="auto").exact())[1][0] == os.getpid()
"""


def test_spawned_workers_need_no_main_guard_and_are_kept_until_the_dataset_is_edited():
    Path("files.py").write_text(FILES)
    Path("script.py").write_text(UNGUARDED)
    env = {**os.environ, "PYTHONPATH": str(Path(learnkit.__file__).parents[1])}
    done = subprocess.run([sys.executable, "script.py"], env=env, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr


class Broken:
    def __len__(self):
        return 8

    def __getitem__(self, i):
        if i == 5:
            raise FileNotFoundError("cats/5.jpg is missing")
        return torch.zeros(1), i


def test_an_error_in_a_worker_reaches_the_user_and_ends_the_workers():
    before = set(multiprocessing.active_children())
    dl = Loader.from_dataset(Broken(), 2, num_workers=1)
    with pytest.raises(FileNotFoundError) as error:
        list(dl)
    assert str(error.value) == "cats/5.jpg is missing"
    assert set(multiprocessing.active_children()) <= before
    assert next(iter(dl))[1].tolist() == [0, 1]


class ReadPixels:
    pixels = True

    def __call__(self, level):
        return torch.full((3, 2, 2), level, dtype=torch.uint8)


@pytest.mark.parametrize(("target", "y"), [(Mask(), torch.tensor(51)), (Picture(), torch.tensor(0.2))])
def test_pixels_are_scaled_and_normalized_on_the_device(device, target, y):
    read = ReadPixels()
    data = [(read(255), read(51)[0])] * 2
    dls = DataLoaders.from_dsets(data, normalize=Normalize(0.5, 0.25), preprocess=read, target=target, device=device)
    batch = dls.one_batch()
    torch.testing.assert_close(batch[1].cpu(), y.expand(2, 2, 2))
    for x in (batch[0], dls.item_batch(255)[0], next(iter(dls.test_dl([255])))[0]):
        assert x.device.type == device.type
        torch.testing.assert_close(x, torch.full_like(x, 2.0))
