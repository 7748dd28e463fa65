import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from IPython.core.compilerop import CachingCompiler

from learnkit import ProcessError, notebook_launcher
from tests.distributed import shared
from tests.helpers import exact_state

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs Linux or macOS")


def assert_all_ended():
    pids = [int(file.name) for file in Path().glob("[0-9]*")]
    assert len(pids) == 2 and not psutil.wait_procs([psutil.Process(p) for p in pids if psutil.pid_exists(p)], 5)[1]


def test_a_local_function_trains_as_one_process_would_and_only_on_loopback(capsys):
    def train(bs):
        torch.manual_seed(0)
        learn = shared.learner(bs=bs)
        learn.fit(2)
        launched = [agent := psutil.Process().parent(), *agent.children()] if learn.world.size > 1 else []
        sockets = [c for p in launched for c in p.net_connections() if c.status == "LISTEN"]
        return exact_state(learn), learn.world.size, {c.laddr.ip for c in sockets}

    state, size, hosts = notebook_launcher(train, 2, args=[16])
    printed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in printed] == ["Training", "epoch", "0", "1"]
    assert (size, hosts) == (2, {"127.0.0.1"})
    torch.testing.assert_close(state, notebook_launcher(train, 1, args=[32])[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, r"Process 1 failed with ZeroDivisionError(.|\n)*in train"), (os.abort, "Process 1 .*SIGABRT")],
)
def test_a_failure_ends_every_process_and_shows_its_cause(fault, message):
    def train():
        Path(str(os.getpid())).touch()
        learn = shared.learner()
        learn.fit(1)
        if learn.world.rank:
            fault()
        learn.fit(10**6)

    with pytest.raises(ProcessError, match=message):
        notebook_launcher(train, 2)
    assert_all_ended()


def test_a_traceback_shows_the_line_of_a_cell():
    source, names = "def train():\n    return {}['no such key'] + 1", {}
    exec(compile(source, CachingCompiler().cache(source), "exec"), names)
    with pytest.raises(ProcessError, match=r"return \{\}\['no such key'\] \+ 1"):
        notebook_launcher(names["train"], 2)


def test_an_interrupt_ends_every_process_and_the_next_launch_works():
    def train():
        Path(str(os.getpid())).touch()
        time.sleep(1000)

    def interrupt():
        while len(list(Path().glob("[0-9]*"))) < 2:
            time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        notebook_launcher(train, 2)
    assert_all_ended()
    assert notebook_launcher(lambda: os.environ["WORLD_SIZE"], 2) == "2"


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
