"""One-line messages to the user."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist

_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Inside, `say` prints nothing."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def say(line: str) -> None:
    """Print a message on rank 0. In a terminal it replaces any progress bar on the current line."""
    rank = str(dist.get_rank()) if dist.is_available() and dist.is_initialized() else os.environ.get("RANK", "0")
    if rank == "0" and not _quiet.get():
        erase = "\r\x1b[K" if sys.stdout.isatty() and "ipykernel" not in sys.modules else ""
        print(erase + line, flush=True)


def add_context(error: BaseException, where: str) -> None:
    """Say where an error arose, in its message if that is plain text. Its type and traceback are kept."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{where}",)
    else:
        vars(error).setdefault("__notes__", []).append(where)


def without_math(page: str) -> str:
    """HTML in which a notebook does not typeset what stands between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'
