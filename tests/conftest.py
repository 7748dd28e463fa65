import os
import random
import tarfile
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

matplotlib.use("Agg")


def pytest_collection_modifyitems(config, items):
    skips = {
        "cuda": None if torch.cuda.is_available() else "no CUDA GPU",
        "real_data": None if os.environ.get("LEARNKIT_DATA") else "LEARNKIT_DATA is not set",
        "browser": None if "browser" in config.option.markexpr else "runs only with -m browser",
    }
    for item in items:
        for marker, reason in skips.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test is seeded, runs on one thread, and writes to a folder of its own."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """`real_data("housing.csv")` is that file; `real_data("camvid.tar.gz")` is a folder that holds it unpacked."""

    def find(name):
        path = Path(os.environ["LEARNKIT_DATA"]) / name
        if not name.endswith(".tar.gz"):
            return path
        folder = tmp_path_factory.mktemp("data")
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return find
