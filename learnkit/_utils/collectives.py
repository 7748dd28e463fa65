"""Collectives on a few numbers or small Python objects. They run over gloo, so none makes a rank wait for its GPU.

Each starts with an all-gather of one fixed size. A rank that an exception has stopped can therefore pass it on at
whichever collective the others reach next, and calls that do not match are an error rather than a hang.
"""

import atexit
import multiprocessing
import os
import pickle
import struct
import sys
import time
import traceback
import uuid
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from learnkit._utils.tree import map_tensors

T = TypeVar("T")

FIRST_BYTES = 512  # A longer message takes a second round.
REPORT_TIMEOUT = timedelta(seconds=30)  # How long a rank that has failed waits to tell the others.
FAILED = 1000  # The urgency of an error.
_HEADER = struct.Struct("<QI?H")  # Total length, urgency, whether the value is numbers, and length of the place.

SAME_CALLS = (
    "Every process must make the same calls of fit, lr_find, validate, get_preds and tta. "
    "For work in one process only, use `with learn.alone():`. On a sharded model there is no such work: every process "
    "must call predict, show_results, save and export too."
)


class ProcessError(RuntimeError):
    """Another process of the job has failed, has ended, or is doing something else."""


class Message(NamedTuple):
    urgency: int  # Above 0, the value is an exception.
    place: str  # Where in the program the rank is.
    value: Any  # An array of doubles travels as it is. Anything else is pickled.

    def encode(self) -> bytes:
        is_numbers, place = (
            type(self.value) is array and self.value.typecode == "d",
            self.place.encode(errors="replace"),
        )
        body = place + (self.value.tobytes() if is_numbers else pickle.dumps(self.value))
        return _HEADER.pack(_HEADER.size + len(body), self.urgency, is_numbers, len(place)) + body

    @classmethod
    def decode(cls, data: bytes) -> "Message":
        end, urgency, is_numbers, length = _HEADER.unpack_from(data)
        place, value = data[_HEADER.size : _HEADER.size + length], data[_HEADER.size + length : end]
        return cls(urgency, place.decode(), array("d", value) if is_numbers else pickle.loads(value))


class Group:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.default = dist.group.WORLD
        self.timeout = _timeout()
        self.task = "outside a fit"
        self.lost = False
        self.is_signalled = False  # Whether any rank had deferred a signal at the last backward pass.
        self._gloo: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        self._collectives = 0
        self._once_calls: Counter[str] = Counter()  # Calls of `once` since the last collective.
        self._job = self.first(uuid.uuid4().hex)  # A job that torchrun starts again has the same store.

    @contextmanager
    def busy_with(self, task: str) -> Iterator[None]:
        outer, self.task = self.task, f"in {task}"
        try:
            yield
        finally:
            self.task = outer

    def gather(self, value: T, topic: str = "", timeout: timedelta | None = None) -> list[T]:
        """Every process's `value`, by rank, with its tensors on the CPU. Raises what another passes to `interrupt`."""
        place = f"{self.task} (at {topic})" if topic else self.task
        messages = self._exchange(Message(0, place, map_tensors(Tensor.cpu, value)), timeout)
        _raise_most_urgent(messages)
        for rank, message in enumerate(messages):
            if message.place != messages[0].place:
                places = f"process 0 is {messages[0].place}, and process {rank} is {message.place}"
                raise passed_on(ProcessError(f"The processes are out of step: {places}. {SAME_CALLS}"))
        return [message.value for message in messages]

    def numbers(self, values: Iterable[float], topic: str) -> list["array[float]"]:
        """As `gather`, for use in every step: nothing is pickled."""
        return self.gather(array("d", values), topic)

    def total(self, values: Iterable[float], topic: str) -> list[float]:
        """The elementwise sum of `numbers`. For a flag, that is how many ranks have set it."""
        return list(map(sum, zip(*self.numbers(values, topic), strict=True)))

    def start_all(self, flags: list[bool]) -> Callable[[], list[bool]]:
        """Start finding the flags that every rank has set. Only a rank that needs the answer calls the result for it.

        It can carry no exception, so every rank must get here, even one that has failed.
        """
        own = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        parts = [torch.empty_like(own) for _ in range(self.size)]
        work = self._gloo.allgather(parts, own, timeout=self.timeout)

        def result() -> list[bool]:
            work.wait()
            return torch.stack(parts).bool().all(0).tolist()

        return result

    def first(self, value: T, topic: str = "") -> T:
        """The first process's `value`."""
        theirs: T = self.gather(None if self.rank else value, topic)[0]  # type: ignore[assignment]
        return theirs if self.rank else value

    def interrupt(self, signal: Exception, urgency: int) -> None:
        """Raise `signal` in every process, unless another has something more urgent."""
        _raise_most_urgent(self._exchange(Message(urgency, "", signal)))

    def report(self, error: Exception) -> None:
        """Have the others raise too. Those that wait on a GPU cannot hear it, and learn of it when this one ends."""
        if not was_passed_on(error) and not self.lost:
            with suppress(ProcessError):
                self._exchange(Message(FAILED, "", self._failure(error)), REPORT_TIMEOUT)
            passed_on(error)

    def once(self, name: str, work: Callable[[], T]) -> T:
        """The first process does `work`. Any other that asks waits for its result; the first waits for none."""
        self._once_calls[name] += 1
        store, key = self._gloo.get_group_store(), f"{self._job}/{self._collectives}/{name}/{self._once_calls[name]}"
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

    def _exchange(self, message: Message, timeout: timedelta | None = None) -> list[Message]:
        data = message.encode()
        self._collectives += 1
        self._once_calls.clear()
        parts = self._all_gather(data[:FIRST_BYTES], FIRST_BYTES, timeout)
        if (rest := max(_HEADER.unpack_from(part)[0] for part in parts) - FIRST_BYTES) > 0:
            parts = [a + b for a, b in zip(parts, self._all_gather(data[FIRST_BYTES:], rest, None), strict=True)]
        return list(map(Message.decode, parts))

    def _all_gather(self, data: bytes, size: int, timeout: timedelta | None) -> list[bytes]:
        if self.lost:
            raise ProcessError("This process has lost contact with the others, and cannot work with them again.")
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        try:
            self._gloo.allgather(parts, own, timeout=timeout or self.timeout).wait()
        except RuntimeError as error:
            self.lost = True
            raise ProcessError(
                f"Process {self.rank} has lost contact with another, which has ended or has not answered for "
                f"{self.timeout.total_seconds():g} s (LEARNKIT_TIMEOUT). If it failed, its own output has the error. "
                f"{SAME_CALLS}"
            ) from error
        return [part.numpy().tobytes() for part in parts]


def _raise_most_urgent(messages: list[Message]) -> None:
    if (message := max(messages, key=lambda message: message.urgency)).urgency:
        raise passed_on(message.value) from None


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
        store, rank, size = next(dist.rendezvous("env://", timeout=_timeout()))  # type: ignore[attr-defined]
        store.set_timeout(_timeout())
        init_process_group(dist.PrefixStore(_name_of_this_start(store, rank, size), store), rank, size)  # type: ignore[attr-defined]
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
            f"At least {index + 1} processes were started on this machine, but its number of GPUs is {count}. "
            f"Pass --nproc-per-node {count}, or set CUDA_VISIBLE_DEVICES= to train on CPUs."
        )
    return torch.device("cuda", min(index, count - 1))


def init_process_group(store: Any, rank: int, size: int) -> None:
    """Also makes this rank's GPU the current one."""
    if (device := own_device()).type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_timeout())
    atexit.register(_leave, os.getpid())


def _name_of_this_start(store: Any, rank: int, size: int) -> str:
    """A job that torchrun starts again has the same store, with the addresses of processes that are gone.

    Each process asks the first for a new name, under a key that it has just made up.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + _timeout().total_seconds()
    if rank:
        store.set(f"learnkit/asks/{rank}", own)
        name: str = store.get(f"learnkit/answer/{own}").decode()
        store.add(f"{name}/answered", 1)
        return name
    while store.add(f"{own}/answered", 0) < size - 1:
        if time.monotonic() > deadline:
            raise ProcessError(f"Not all of the job's {size} processes have made a Learner within LEARNKIT_TIMEOUT.")
        for key in (f"learnkit/asks/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"learnkit/answer/{store.get(key).decode()}", own)
        time.sleep(0.01)
    return own


def _leave(pid: int) -> None:
    # After a failure, a normal exit would wait for work that the others will never finish.
    failed = hasattr(sys, "last_value") or any(group.lost for group in _joined)
    if os.getpid() == pid and dist.is_initialized() and not (failed and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        for group in _joined:
            group.default = group._gloo = None  # Gloo's threads must end before the interpreter does.
        dist.destroy_process_group()


def _timeout() -> timedelta:
    text = os.environ.get("LEARNKIT_TIMEOUT", "1800")
    if not text.isdecimal() or not int(text):
        raise ValueError(f"LEARNKIT_TIMEOUT is a whole number of seconds from 1 up, not {text!r}.")
    return timedelta(seconds=int(text))
