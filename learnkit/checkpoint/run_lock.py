"""Keep two fits from writing one checkpoint at the same time."""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from learnkit.checkpoint.file_format import CheckpointError

# The system's lock belongs to a process, so it does not keep that process's own fits apart.
_held: set[tuple[int, Path]] = set()
_guard = threading.Lock()


@contextmanager
def run_lock(path: Path) -> Iterator[None]:
    """Raises if another fit holds it. The system lets go when the process dies, whatever workers it had forked."""
    target = path.resolve()
    key, file = (os.getpid(), target), target.with_name(f".{target.name[:200]}.lock")
    with ExitStack() as stack:
        with _guard:
            if key in _held:
                raise _in_use(path)
            stack.callback(_held.discard, key)
            _held.add(key)
        # A folder that cannot be written is reported by whoever writes, and some network drives have no locks.
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            while not _acquire(stack, file, path):
                pass
        yield


def _acquire(stack: ExitStack, file: Path, path: Path) -> bool:
    """False if the last holder removed the file between our opening and our locking it."""
    with ExitStack() as attempt:
        if sys.platform == "win32":  # An open file cannot be removed there.
            attempt.callback(_remove, file)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        attempt.callback(os.close, descriptor)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(path) from None
        if not file.exists() or not os.path.samestat(os.fstat(descriptor), file.stat()):
            return False
        attempt.callback(_remove, file)
        stack.push(attempt.pop_all())
        return True


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, a forked child does not inherit it.


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def _in_use(path: Path) -> CheckpointError:
    return CheckpointError(f"Another fit is writing {path} right now. Give Checkpoint another path, or stop that fit.")
