"""How the processes of a job talk: small messages over gloo, which never make one wait for its GPU.

All talk starts with an exchange of one fixed size. So a process that has been stopped by an exception can pass it on
at whichever exchange the others come to next, and calls that do not match are an error rather than a hang.
"""

import atexit
import multiprocessing
import os
import pickle
import sys
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from learnkit.tree import map_tensors

T = TypeVar("T")

WIDTH = 8  # The numbers that one exchange can carry.
PATIENCE = timedelta(seconds=30)  # How long a process that has failed waits to tell the others, before it just ends.
FAILED = 1000  # The urgency of an error.

SAME_CALLS = (
    "Every process must make the same calls of fit, lr_find, validate, get_preds and tta. "
    "For work in one process only, use `with learn.alone():`."
)


class ProcessError(RuntimeError):
    """Another process of the job has failed, has ended, or is doing something else."""


class Group:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.default = dist.group.WORLD
        self.timeout = _timeout()
        self.task = ""  # What the process is busy with.
        self.lost = False
        self._talk: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        self._exchanges = self._solos = 0
        self._job = self.gather(uuid.uuid4().hex)[0]  # A job that torchrun starts again has the same store.

    @contextmanager
    def busy_with(self, task: str) -> Iterator[None]:
        outer, self.task = self.task, task
        try:
            yield
        finally:
            self.task = outer

    def exchange(self, topic: str, numbers: Sequence[float] = ()) -> list[list[float]]:
        """Every process's `numbers`, by rank. Raises what another process has passed to `interrupt`."""
        rows = self._exchange(0, topic, numbers)
        if any(row[0] for row in rows):
            self._raise_most_urgent(rows, None)
        if len({row[1] for row in rows}) > 1:
            places = self._collect(f"in {self.task}" if self.task else "outside a fit")
            other = next(rank for rank, row in enumerate(rows) if row[1] != rows[0][1])
            raise passed_on(
                ProcessError(
                    f"The processes are out of step: process 0 is {places[0]}, and process {other} is "
                    f"{'elsewhere ' * (places[0] == places[other])}{places[other]}. {SAME_CALLS}"
                )
            )
        return [row[2 : 2 + len(numbers)] for row in rows]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank, with its tensors on the CPU."""
        data = pickle.dumps(map_tensors(Tensor.cpu, value))
        return self._unpickled(data, self.exchange("gather", [len(data)]))

    def interrupt(self, signal: Exception, urgency: int) -> NoReturn:
        """Raise `signal` in every process, unless another has something more urgent."""
        self._raise_most_urgent(self._exchange(urgency, "", ()), signal)

    def report(self, error: Exception) -> None:
        """Have the others raise too. Those that wait on a GPU cannot hear it, and learn of it when this one ends."""
        if not was_passed_on(error) and not self.lost:
            with suppress(ProcessError):
                self._raise_most_urgent(self._exchange(FAILED, "", (), PATIENCE), self._failure(error))
            passed_on(error)

    def once(self, work: Callable[[], T]) -> T:
        """The first process does `work`. Any other that asks waits for its result; the first waits for none."""
        self._solos += 1
        store, key = self._talk.get_group_store(), f"{self._job}/{self._exchanges}/{self._solos}"
        if self.rank:
            store.wait([key], self.timeout)
            result, failure = pickle.loads(store.get(key))
            if failure is not None:
                raise failure
            return result  # type: ignore[no-any-return]
        try:
            result = work()
        except Exception as error:
            store.set(key, pickle.dumps((None, self._failure(error))))
            raise
        store.set(key, pickle.dumps((result, None)))
        return result

    def _failure(self, error: Exception) -> ProcessError:
        # With the whole traceback, since torchrun may end this process before it has printed its own.
        trace = "".join(traceback.format_exception(error)).rstrip()
        return ProcessError(f"Process {self.rank} failed with {type(error).__name__}: {error}\n\n{trace}")

    def _exchange(
        self, urgency: int, topic: str, numbers: Sequence[float], timeout: timedelta | None = None
    ) -> list[list[float]]:
        self._exchanges, self._solos = self._exchanges + 1, 0
        own = [urgency, zlib.crc32(f"{self.task}/{topic}".encode()), *numbers, *[0] * (WIDTH - len(numbers))]
        return [row.tolist() for row in self._all(torch.tensor(own, dtype=torch.float64, device="cpu"), timeout)]

    def _raise_most_urgent(self, rows: list[list[float]], own: Exception | None) -> NoReturn:
        urgencies = [row[0] for row in rows]
        raise passed_on(self._collect(own)[urgencies.index(max(urgencies))]) from None

    def _collect(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        return self._unpickled(data, [size.tolist() for size in self._all(torch.tensor([len(data)], device="cpu"))])

    def _unpickled(self, data: bytes, sizes: list[list[float]]) -> list[Any]:
        padded = bytearray(data.ljust(int(max(sizes)[0])))  # Pickle stops at its own end mark.
        return [pickle.loads(part.numpy()) for part in self._all(torch.frombuffer(padded, dtype=torch.uint8))]  # type: ignore[arg-type]

    def _all(self, own: Tensor, timeout: timedelta | None = None) -> list[Tensor]:
        if self.lost:
            raise ProcessError("This process has lost contact with the others, and cannot work with them again.")
        parts = [torch.empty_like(own) for _ in range(self.size)]
        try:
            self._talk.allgather(parts, own, timeout=timeout or self.timeout).wait()
        except RuntimeError as error:
            self.lost = True
            raise ProcessError(
                f"Process {self.rank} has lost contact with another, which has ended or has not answered for "
                f"{self.timeout.total_seconds():g} s (LEARNKIT_TIMEOUT). If it failed, its own output has the error. "
                f"{SAME_CALLS}"
            ) from error
        return parts


def passed_on(error: Exception) -> Exception:
    """Mark an exception as one that every process knows of."""
    vars(error)["_passed_on"] = True
    return error


def was_passed_on(error: BaseException) -> bool:
    return "_passed_on" in vars(error)


def forget_passing_on(error: BaseException) -> None:
    vars(error).pop("_passed_on", None)


_joined: list[Group] = []


def current_group() -> Group | None:
    """The job that this process is part of, joined on first use; or None."""
    if not dist.is_available():
        return None
    if not dist.is_initialized():
        # A loader's worker has the variables of the process that started it.
        launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and not multiprocessing.parent_process()
        if not launched or int(os.environ["WORLD_SIZE"]) < 2:
            return None
        _join()
    if dist.get_world_size() < 2:
        return None
    if not _joined or _joined[0].default is not dist.group.WORLD:
        _joined[:] = [Group()]
    return _joined[0]


def own_device() -> torch.device:
    """This process's GPU, or else the CPU: there is no backend for MPS."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # A scheduler such as Slurm may show each process only its own GPU.
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= count and (count > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        raise ValueError(
            f"This machine has {count} GPU{'s' * (count > 1)}, but at least {index + 1} processes were started on it. "
            f"Pass --nproc-per-node {count}, or set CUDA_VISIBLE_DEVICES= to train on CPUs."
        )
    return torch.device("cuda", min(index, count - 1))


def _join() -> None:
    device = own_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo", timeout=_timeout())
    atexit.register(_leave, os.getpid())


def _leave(pid: int) -> None:
    # After a failure, a tidy end would wait for work that the others will never finish.
    failed = hasattr(sys, "last_value") or any(group.lost for group in _joined)
    if os.getpid() == pid and dist.is_initialized() and not (failed and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        for group in _joined:
            group.default = group._talk = None  # Gloo's threads must end before the interpreter does.
        dist.destroy_process_group()


def _timeout() -> timedelta:
    text = os.environ.get("LEARNKIT_TIMEOUT", "1800")
    if not text.isdecimal() or not int(text):
        raise ValueError(f"LEARNKIT_TIMEOUT is a whole number of seconds from 1 up, not {text!r}.")
    return timedelta(seconds=int(text))
