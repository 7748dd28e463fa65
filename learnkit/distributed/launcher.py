"""Run a notebook's function in several processes."""

import linecache
import marshal
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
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
        raise ValueError(f"This machine has {n_gpus} GPU{'s' * (n_gpus > 1)}, and each process needs one of its own.")
    if count == 1 or current_group() is not None:
        return function(*args)
    if sys.platform == "win32":
        raise NotImplementedError("notebook_launcher needs Linux or macOS. On Windows, use WSL.")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(prefix="learnkit-") as name:
        folder = Path(name)
        _write_job(folder / "job", function, args)
        status = _run(folder, count)
        if errors := sorted(folder.glob("error-*")):
            raise ProcessError(errors[0].read_text("utf-8"))
        if status or not (folder / "result").exists():
            raise ProcessError(f"The launcher ended with status {status}. The output above may have the cause.")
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


def _run(folder: Path, count: int) -> int:
    mark, path = uuid.uuid4().hex, os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    env = os.environ | {RELAY: mark, "PYTHONPATH": path, "PYTHONUNBUFFERED": "", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-m", "learnkit.distributed.launched", str(folder), str(count)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # In a session of its own, an interrupt reaches it only from here.
    with subprocess.Popen(
        command, env=env, start_new_session=True, encoding="utf-8", errors="replace", **pipes
    ) as agent:
        assert agent.stdin is not None and agent.stdout is not None
        with Replay(mark) as replay:
            try:
                for line in agent.stdout:
                    replay(line)
            except BaseException:
                _end(agent, replay)
                raise
    return agent.returncode


def _end(agent: "subprocess.Popen[str]", replay: Replay) -> None:
    """Its input's end tells the agent to stop the processes, and to kill those that do not stop."""
    try:
        for line in agent.communicate(timeout=GRACE + 10)[0].splitlines(keepends=True):
            replay(line)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        with suppress(ProcessLookupError):
            os.killpg(agent.pid, signal.SIGKILL)
