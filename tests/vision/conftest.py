import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

COLOURS = {"blue": (20, 40, 220), "green": (20, 200, 40), "red": (220, 30, 20)}


def _save(path, content=(200, 30, 30), size=(16, 16), **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, tuple):
        content = Image.new("RGB", size, content)
    (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


@pytest.fixture(autouse=True)
def _one_core(request, monkeypatch):
    """`num_workers="auto"` then forks no workers, which for so few images would take most of a test's time."""
    cores = {0, 1} if "auto_workers" in request.fixturenames else {0}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cores, raising=False)


@pytest.fixture
def auto_workers():
    """For a test in which `num_workers="auto"` starts a worker."""


@pytest.fixture
def save():
    """Writes a colour, an array or a PIL image to a file."""
    return _save


@pytest.fixture
def photos():
    """Ten noisy images in each of the folders blue, green and red."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for i in range(10):
            pixels = np.clip(colour + rng.normal(0, 12, (40, 48, 3)), 0, 255).astype(np.uint8)
            _save(f"photos/{name}/{name}{i}.png", pixels)
    return Path("photos")


@pytest.fixture
def scenes():
    """Twelve images and masks in which class 0 is blue, 1 green and 2 red."""
    rng = np.random.default_rng(0)
    for i in range(12):
        mask = np.zeros((48, 64), np.uint8)
        top, left = rng.integers(4, 20, 2)
        mask[top:, : left + 8], mask[top : top + 20, left + 16 : left + 40] = 1, 2
        _save(f"images/{i}.png", np.array(list(COLOURS.values()), np.uint8)[mask])
        _save(f"masks/{i}.png", mask)
    return Path("images"), Path("masks")
