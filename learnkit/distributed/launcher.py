"""Run a notebook's function in several processes."""

import linecache
import marshal
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import torch

from learnkit._utils.collectives import ProcessError, current_group
from learnkit.display.screens import RELAY, Replay

T = TypeVar("T")
GRACE = 10  # Seconds that the processes have to end by themselves, in which a Checkpoint saves.


def notebook_launcher(function: Callable[..., T], num_processes: int | None = None, args: Sequence[Any] = ()) -> T:
    """Run `function(*args)` in `num_processes` new processes, as torchrun would. Returns what the first returns.

        def train():
            learn = Learner(dls, Net()).to_fp16()
            learn.fit_one_cycle(3)
            return learn.export()

        file = notebook_launcher(train, 2)

    num_processes: by default one for each GPU. With just one, the function is called here.
    """
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    count = max(n_gpus, 1) if num_processes is None else num_processes
    if not callable(function) or type(count) is not int or count < 1:
        raise TypeError("Pass the function itself and a number of processes, as in notebook_launcher(train, 2).")
    if 0 < n_gpus < count:
        raise ValueError(f"Each of the {count} processes needs a GPU of its own, but this machine has {n_gpus}.")
    if count == 1 or current_group() is not None:
        return function(*args)
    if sys.platform == "win32":
        raise NotImplementedError("notebook_launcher needs Linux or macOS. On Windows, use WSL.")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(prefix="learnkit-") as name:
        folder = Path(name)
        _write_job(folder / "job", function, args)
        _run(folder, count)
        if errors := sorted(folder.glob("error-*")):
            raise ProcessError(errors[0].read_text("utf-8"))
        if not (folder / "result").exists():
            raise ProcessError("Process 0 ended before the function returned. The output above may have the cause.")
        return pickle.loads((folder / "result").read_bytes())  # type: ignore[no-any-return]


def _write_job(file: Path, function: Callable[..., Any], args: Sequence[Any]) -> None:
    """New processes can use the GPU even if this one has. They get copies of whatever the function names."""
    import cloudpickle

    # For tracebacks: code keeps the name of its cell, which cloudpickle would drop, and the cells' source goes along.
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            return (marshal.loads, (marshal.dumps(obj),)) if type(obj) is CodeType else super().reducer_override(obj)

    cells = {name: entry for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
    try:
        with file.open("wb") as stream:
            Pickler(stream).dump((function, tuple(args), cells))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The function uses something that cannot be copied to another process: {error}. Make that inside it."
        ) from error


def _run(folder: Path, count: int) -> None:
    """Run the processes to their end and show their output. If one fails, or at an interrupt, stop them all."""
    mark, workers = uuid.uuid4().hex, list["subprocess.Popen[bytes]"]()
    with ExitStack() as stack:
        replay, (reading, writing) = stack.enter_context(Replay(mark)), os.pipe()
        output, sink = stack.enter_context(open(reading, "rb", 0)), stack.enter_context(open(writing, "wb"))
        unfinished_line = b""

        def wait(until: Callable[[], bool]) -> None:
            """Until all have ended, or until the condition holds."""
            nonlocal unfinished_line
            while not until():
                all_ended = None not in [worker.poll() for worker in workers]
                if select.select([output], [], [], 0 if all_ended else 0.05)[0]:
                    *lines, unfinished_line = re.split(rb"\r\n?|\n", unfinished_line + output.read(2**16))
                    for line in lines:
                        replay(line.decode(errors="replace") + "\n")
                elif all_ended:
                    return

        try:
            command = [sys.executable, "-m", "learnkit.distributed.worker", str(folder)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": sink, "stderr": sink}
            for rank in range(count):  # In a session of its own, an interrupt reaches it only from here.
                worker = subprocess.Popen(command, env=_environment(rank, count, mark), start_new_session=True, **pipes)
                workers.append(stack.enter_context(worker))
            wait(until=lambda: any(worker.poll() for worker in workers))
            _report_crash(folder, [worker.poll() for worker in workers])
        finally:
            try:
                _signal(workers, signal.SIGTERM)
                deadline = time.monotonic() + GRACE
                wait(until=lambda: time.monotonic() > deadline)
            finally:
                _signal(workers, signal.SIGKILL)
                replay(unfinished_line.decode(errors="replace"))


def _environment(rank: int, count: int, mark: str) -> dict[str, str]:
    """With the variables that torchrun would set for a rank. Collectives listen on loopback only."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "PYTHONPATH": os.pathsep.join(entry or os.getcwd() for entry in sys.path),
        "PYTHONUNBUFFERED": "",
        "PYTHONIOENCODING": "utf-8",
        RELAY: mark,
    }


def _report_crash(folder: Path, statuses: list[int | None]) -> None:
    """Status 1 comes last, since that may be a process which has only lost contact with the one that crashed."""
    if failures := sorted((status == 1, rank, status) for rank, status in enumerate(statuses) if status):
        _, rank, status = failures[0]
        cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
        (folder / "error-1").write_text(f"Process {rank} ended with {cause}.{hint}", "utf-8")


def _signal(workers: list["subprocess.Popen[bytes]"], number: int) -> None:
    """Those that are still running, each with its loaders' workers."""
    for worker in workers:
        if worker.poll() is None:
            with suppress(ProcessLookupError, PermissionError):  # It has ended just now.
                os.killpg(worker.pid, number)
