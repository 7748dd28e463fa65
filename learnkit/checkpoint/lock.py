"""An exclusive lock on a file, which the operating system releases when its process dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def try_lock(file: Path) -> Iterator[bool | None]:
    """Yields True with the lock, False if it is held elsewhere, and None if this folder allows no locks."""
    from filelock import FileLock, Timeout  # It is slow to import.

    with ExitStack() as stack:
        locked: bool | None = None
        try:
            stack.enter_context(FileLock(file, timeout=0))
            stack.callback(_remove, file)
            locked = True
        except Timeout:
            locked = False
        except (OSError, NotImplementedError):  # It may be read-only, or on a network drive.
            pass
        yield locked


def _remove(file: Path) -> None:
    with suppress(OSError):  # Windows cannot remove an open file.
        file.unlink()
