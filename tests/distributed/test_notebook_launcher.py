import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from IPython.core.compilerop import CachingCompiler

from learnkit import ProcessError, notebook_launcher
from tests.distributed import shared
from tests.distributed.launching import start
from tests.helpers import exact_state

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs Linux or macOS")


def assert_all_ended():
    pids = [int(file.name) for file in Path().glob("[0-9]*")]
    assert len(pids) == 2 and not psutil.wait_procs([psutil.Process(p) for p in pids if psutil.pid_exists(p)], 5)[1]


def test_an_interrupt_ends_every_process_and_the_next_launch_trains_as_one_would_on_loopback(capsys):
    def sleep():
        Path(str(os.getpid())).touch()
        time.sleep(1000)

    def interrupt():
        while len(list(Path().glob("[0-9]*"))) < 2:
            time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def train(bs):
        torch.manual_seed(0)
        learn = shared.learner(bs=bs)
        learn.fit(2)
        listening = [c for p in (psutil.Process(), psutil.Process(notebook)) for c in p.net_connections()]
        return exact_state(learn), learn.world.gather({c.laddr.ip for c in listening if c.status == "LISTEN"})

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        notebook_launcher(sleep, 2)
    assert_all_ended()

    notebook = os.getpid()
    state, hosts = notebook_launcher(train, 2, args=[16])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Training", "epoch", "0", "1"]
    assert hosts == [{"127.0.0.1"}] * 2
    torch.testing.assert_close(state, notebook_launcher(train, 1, args=[32])[0])


def kernel():
    def work():
        signal.signal(signal.SIGTERM, lambda *_: Path(f"saved-{os.environ['RANK']}").touch() or os._exit(0))
        Path(str(os.getpid())).touch()
        time.sleep(1000)

    os.environ["TMPDIR"], tempfile.tempdir = os.getcwd(), None  # Nothing will be left to delete the job's folder.
    notebook_launcher(work, 2)


def test_the_death_of_the_kernel_sends_every_process_sigterm():
    process = start(kernel, [], "log")
    try:
        while len(list(Path().glob("[0-9]*"))) < 2:
            assert process.is_alive(), Path("log").read_text()
            time.sleep(0.1)
    finally:
        process.kill()
        process.join()
    assert_all_ended()
    assert sorted(file.name for file in Path().glob("saved-*")) == ["saved-0", "saved-1"]


CELL = """
import os, torch
from learnkit import DataLoaders, Learner

def work():
    open(str(os.getpid()), "w").close()
    batches = [(torch.ones(2, 1), torch.ones(2, 1))] * 2
    learn = Learner(DataLoaders(batches, batches), torch.nn.Linear(1, 1), torch.nn.MSELoss())
    learn.validate()
    if learn.world.rank:
        {fault}
    while True:
        learn.validate()
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0 + 2", r"Process 1 failed with ZeroDivisionError(.|\n)*in work\n +1 / 0 \+ 2"),
        ("os.abort()", "Process 1 .*SIGABRT"),
    ],
    ids=["error", "crash"],
)
def test_a_failure_ends_every_process_and_shows_its_cause_and_the_line_of_its_cell(fault, message):
    source, names = CELL.format(fault=fault), {}
    exec(compile(source, CachingCompiler().cache(source), "exec"), names)
    with pytest.raises(ProcessError, match=message):
        notebook_launcher(names["work"], 2)
    assert_all_ended()


def test_what_cannot_be_copied_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be copied.*lock"):
        notebook_launcher(lambda: lock, 2)


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_it_works_after_this_process_has_used_a_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    torch.ones(1, device="cuda")

    def train():
        learn = shared.learner(precision="fp16")
        learn.fit(1)
        return learn.world.gather(str(learn.device))

    assert notebook_launcher(train, 2) == ["cuda:0", "cuda:1"]
