"""Read batches in other processes, in notebooks and in scripts with no `__main__` guard too."""

import hashlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset

from learnkit._utils.signals import a_signal_waits

NumWorkers = int | Literal["auto"]


class Workers:
    """Runs `reader[job]` for a list of jobs, in order."""

    def __init__(self, reader: Any, count: NumWorkers) -> None:
        if count != "auto" and not (isinstance(count, int) and count >= 0):
            raise ValueError(f'num_workers must be "auto" or a number from 0 up, not {count!r}.')
        self.reader, self.count = reader, count
        self._idle: DataLoader[Any] | None = None
        self._sent: bytes | None = None  # A digest of the reader that the idle workers have.

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.reader, self.count)

    def read(self, jobs: list[Any], pin: bool) -> Iterator[Any]:
        count = self.count_for(len(jobs))
        if not count:
            return self._read_here(jobs)
        return outliving_workers(self._read_in_workers(jobs, count, pin), lambda done: self._read_here(jobs[done:]))

    def _read_here(self, jobs: list[Any]) -> Iterator[Any]:
        return (self.reader[job] for job in jobs)

    def count_for(self, n_jobs: int) -> int:
        if self.count != "auto":
            return min(self.count, n_jobs)
        count = min(_spare_cores(), n_jobs // 4)
        if count <= 0 or multiprocessing.current_process().daemon:
            return 0
        return count if _start_method() == "fork" or self._stands_alone else 0

    def threads_for(self, n_jobs: int) -> int:
        """The count, for a source that reads in threads. Those start at once, so they pay from the second job."""
        return min(_spare_cores() if self.count == "auto" else self.count, n_jobs if n_jobs > 1 else 0)

    @cached_property
    def _stands_alone(self) -> bool:
        """Whether a fresh process can rebuild the reader without running the user's script or notebook."""
        try:
            return b"__main__" not in pickle.dumps(self.reader)
        except (pickle.PicklingError, AttributeError, TypeError):
            return False

    def _read_in_workers(self, jobs: list[Any], count: int, pin: bool) -> Iterator[Any]:
        # Forking is quick, and sees edits to the dataset. Other workers take seconds to start, so they are kept, but
        # only after a whole pass, never shared by two passes, and only while the dataset is as they got it.
        method = _start_method()
        loader, self._idle = self._idle, None
        is_new = loader is None or loader.num_workers < count or not self._sent or self._sent != _digest(self.reader)
        if loader is None or is_new:
            loader = DataLoader(
                _CatchErrors(self.reader),
                batch_size=None,
                sampler=[],
                num_workers=count,
                collate_fn=_as_is,
                pin_memory=pin,
                worker_init_fn=_ignore_interrupts,
                multiprocessing_context=method,
                generator=torch.Generator(),
                persistent_workers=method != "fork",
            )
        loader.sampler[:] = jobs  # type: ignore[index]
        with _main_hidden() if method != "fork" and self._stands_alone else nullcontext():
            batches = iter(loader)
        if is_new and loader.persistent_workers:
            self._sent = _digest(self.reader)
        try:
            for batch in batches:
                if isinstance(batch, _Failure):
                    raise batch.error from RuntimeError(f"in a worker process:\n{batch.trace}")
                yield batch
            self._idle = loader if loader.persistent_workers else None
        finally:
            del batches, loader  # A notebook keeps the traceback, which would keep the workers.


def outliving_workers(batches: Iterator[Any], rest: Callable[[int], Iterable[Any]]) -> Iterator[Any]:
    """A signal to the whole job ends the workers too, but the fit needs a few more batches to reach its checkpoint.

    rest: given the number of batches so far, reads the others in this process.
    """
    done = 0
    try:
        for batch in batches:
            yield batch
            done += 1
    except (RuntimeError, OSError, EOFError):
        if not a_signal_waits():
            raise
        yield from rest(done)
    finally:
        del batches  # A notebook keeps the traceback, which would keep the workers.


def _digest(reader: Any) -> bytes | None:
    """Of what a new worker would be sent, or None if that cannot be told. Workers see edits in shared memory."""
    digest = hashlib.blake2b()

    class Digester(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            is_shared = (
                isinstance(part, torch.Tensor) and part.layout == torch.strided and part.untyped_storage().is_shared()
            )
            return (part.data_ptr(), *part.shape, *part.stride()) if is_shared else None

    try:
        Digester(SimpleNamespace(write=digest.update)).dump(reader)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError):
        return None
    return digest.digest()


class _Failure:
    def __init__(self, error: Exception, trace: str) -> None:
        self.error, self.trace = error, trace


@dataclass
class _CatchErrors(Dataset[Any]):
    """Returns an error as a value. Torch would bury its message in a traceback, and keep the workers alive with it."""

    reader: Any

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.reader[job]
        except Exception as error:
            try:
                sendable = pickle.loads(pickle.dumps(error))
            except Exception:
                sendable = RuntimeError(f"{type(error).__name__}: {error}")
            return _Failure(sendable, traceback.format_exc())


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def _start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned process first runs the main script, which without a guard would start to train."""
    main = sys.modules["__main__"]
    try:
        sys.modules["__main__"] = ModuleType("__main__")
        yield
    finally:
        sys.modules["__main__"] = main


def _ignore_interrupts(worker: int) -> None:
    # Ctrl-C goes to the whole process group; the main process decides what ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _as_is(batch: Any) -> Any:
    return batch
