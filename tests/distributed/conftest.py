"""A test that takes `rank` runs in two processes at once, in one folder, and must pass in both."""

import inspect
import os

import pytest
import torch

from tests.distributed.launching import Job


@pytest.fixture(scope="session")
def _jobs():
    jobs = {}
    yield jobs
    for job in jobs.values():
        job.close()


@pytest.fixture
def rank(request, _jobs, tmp_path_factory):
    """A module may ask for other `PROCESSES` than two. A test that is marked `cuda` gets a GPU for each."""
    size, on_gpus = getattr(request.module, "PROCESSES", 2), bool(request.node.get_closest_marker("cuda"))
    if on_gpus and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    if (size, on_gpus) not in _jobs:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size)))) if on_gpus else ""
        _jobs[size, on_gpus] = Job(size, tmp_path_factory.mktemp("job"), CUDA_VISIBLE_DEVICES=gpus)

    def run(*test):
        failure = "The test was interrupted."
        try:
            failure = _jobs[size, on_gpus].run(*test, os.getcwd())
        finally:
            if failure:
                _jobs.pop((size, on_gpus)).close()
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "rank" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names if name != "rank"}
    pyfuncitem.funcargs["rank"](f"tests.distributed.{pyfuncitem.path.stem}", pyfuncitem.originalname, arguments)
    return True
