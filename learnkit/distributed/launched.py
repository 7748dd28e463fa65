"""The programs that `notebook_launcher` starts: an agent, which runs torch's elastic launcher, and its workers."""

import linecache
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import cloudpickle
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from learnkit._utils.collectives import ProcessError, current_group
from learnkit.distributed.launcher import GRACE

HOST = "127.0.0.1"


def agent(folder: Path, count: int) -> None:
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // count)))
    # By itself, torch's store would listen on every interface. The launcher takes over this one.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())  # type: ignore[attr-defined]
    rendezvous = {"rdzv_backend": "static", "rdzv_endpoint": f"{HOST}:{port}", "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, count, run_id=folder.name, max_restarts=0, local_addr=HOST, **rendezvous)  # type: ignore[arg-type]
    threading.Thread(target=_stop_with_the_notebook, daemon=True).start()
    try:
        with suppress(SignalException):
            elastic_launch(config, sys.executable)("-m", "learnkit.distributed.launched", str(folder))
    except ChildFailedError as error:
        # The others follow a crash within one poll: by an error of their own, or by the agent's SIGTERM.
        crashes = (item for item in error.failures.items() if item[1].exitcode not in (1, -signal.SIGTERM))
        rank, failure = next(crashes, error.get_first_failure())
        cause = f"signal {failure.signal_name()}" if failure.exitcode < 0 else f"status {failure.exitcode}"
        hint = " It may have run out of memory." * (failure.exitcode == -signal.SIGKILL)
        (folder / "error-1").write_text(f"Process {rank} ended with {cause}.{hint}", "utf-8")
    del store


def _stop_with_the_notebook() -> None:
    """Its input ends at an interrupt, and when the kernel dies."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.kill(os.getpid(), signal.SIGKILL)


def _stop_with_the_agent(pid: int) -> None:
    while os.getppid() == pid:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # With its loaders' workers.


def _pickled(result: object) -> bytes:
    try:
        return cloudpickle.dumps(result)  # type: ignore[no-any-return]
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"The return value cannot be sent back: {error}. Return learn.export(), for one.") from error


def worker(folder: Path) -> None:
    threading.Thread(target=_stop_with_the_agent, args=(os.getppid(),), daemon=True).start()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    rank, group = int(os.environ["RANK"]), None
    try:
        group = current_group()  # Which also makes this process's GPU the current one.
        with (folder / "job").open("rb") as file:
            function, args, cells = pickle.load(file)
        linecache.cache.update(cells)
        result = function(*args)
        if rank == 0:
            (folder / "result").write_bytes(_pickled(result))
    except Exception as error:
        # Sorted by name, the first cause comes before the agent's report and before the errors that it led to.
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
        text = f"Process {rank} failed with {type(error).__name__}: {error}\n\n{trace}"
        order = 2 if group is not None and group.lost and isinstance(error, ProcessError) else 0
        text = str(error) if isinstance(error, ProcessError) else text
        (folder / f"error-{order}-{time.time_ns()}").write_text(text, "utf-8")
        sys.stdout.flush()
        os._exit(1)  # A tidy end would wait for collectives that the others will never finish.


if __name__ == "__main__":
    agent(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[2:] else worker(Path(sys.argv[1]))
