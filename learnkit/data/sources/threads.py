"""Read batches ahead in threads, for work that releases the GIL, as decoding an image does."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_threads(read: Callable[[Job], Result], jobs: Iterator[Job], count: int) -> Iterator[Result]:
    """`map(read, jobs)`, up to `count` jobs ahead. `read` must not call CUDA, which would break a graph's capture."""
    if not count:
        yield from map(read, jobs)
        return
    pool = ThreadPoolExecutor(count, "learnkit-reader")
    try:
        _one_core_each(pool, count)
        pending = deque(pool.submit(read, job) for job in islice(jobs, count))
        while pending:
            pending.extend(pool.submit(read, job) for job in islice(jobs, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _one_core_each(pool: ThreadPoolExecutor, count: int) -> None:
    """Otherwise each thread's torch ops would start a team of OpenMP threads as large as the machine."""
    if (usual := torch.get_num_threads()) == 1:
        return
    all_started = Barrier(count)

    def limit(_: int) -> None:
        torch.get_num_threads()  # A thread's first call takes over the process's setting, so it must come first.
        torch.set_num_threads(1)
        all_started.wait()

    try:
        list(pool.map(limit, range(count)))
    finally:
        all_started.abort()
        torch.set_num_threads(usual)  # `limit` also changed what threads that start later get.
