"""The program of each process that `notebook_launcher` starts. Its argument is the job's folder."""

import linecache
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import cloudpickle
import torch.distributed as dist

from learnkit._utils.collectives import ProcessError, current_group, init_process_group
from learnkit.distributed.launcher import GRACE


def main(folder: Path) -> None:
    threading.Thread(target=_stop_with_the_notebook, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    rank, size, group = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None
    try:
        init_process_group(dist.FileStore(str(folder / "store"), size), rank, size)  # type: ignore[attr-defined]
        group = current_group()
        function, args, cells = pickle.loads((folder / "job").read_bytes())
        linecache.cache.update(cells)
        result = function(*args)
        if rank == 0:
            (folder / "result").write_bytes(_pickled(result))
    except Exception as error:
        # Sorted by name, the first cause comes before the report of a crash, and before the errors that either led to.
        order = 2 if group is not None and group.lost and isinstance(error, ProcessError) else 0
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
        text = f"Process {rank} failed with {type(error).__name__}: {error}\n\n{trace}"
        text = str(error) if isinstance(error, ProcessError) else text
        (folder / f"error-{order}-{time.time_ns()}").write_text(text, "utf-8")
        sys.stdout.flush()
        os._exit(1)  # A normal exit would wait for collectives that the others will never finish.


def _stop_with_the_notebook(pipe: int) -> None:
    """Nothing is written to the pipe, so the read returns when the notebook's kernel dies."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)  # With its loaders' workers.


def _pickled(result: object) -> bytes:
    try:
        return cloudpickle.dumps(result)  # type: ignore[no-any-return]
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"The return value cannot be sent back: {error}. Return learn.export() instead.") from error


if __name__ == "__main__":
    main(Path(sys.argv[1]))
