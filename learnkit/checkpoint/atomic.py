"""Write a file so that a kill or a full disk leaves the previous one whole."""

import filecmp
import glob
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from learnkit._utils.notices import say
from learnkit.checkpoint.lock import try_lock

ABANDONED = 24 * 3600  # Seconds after which a temporary folder is removed, where no lock can tell whether it is in use.

_LOCK = ".writer.lock"


@contextmanager
def atomic_write(path: str | os.PathLike[str], replaces: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yields a temporary path of the same name, which replaces `path` once it is whole and on the disk.

    Missing folders are made, a link is followed, and an existing file's permissions are kept.

    replaces: whether an existing file may be overwritten. If not, it is kept under a numbered name. None always may.
    """
    target = Path(path).expanduser().resolve()
    with _temporary_folder(path, target) as folder:
        temporary = folder / target.name
        yield temporary
        sync_file(temporary)
        with suppress(OSError):
            shutil.copymode(target, temporary)
        kept = replaces is not None and target.exists() and target.stat().st_size and not replaces(target)
        if kept and not filecmp.cmp(target, temporary, shallow=False):
            say(f"Kept the earlier {path} as {_set_aside(target).name}.")
        os.replace(temporary, target)
    sync_folder(target.parent)


def _set_aside(file: Path) -> Path:
    """Give the file a second name, `model.1.pth` or the next that is free."""
    numbers = count(1)
    while True:
        aside = file.with_name(f"{file.stem}.{next(numbers)}{file.suffix}")
        with suppress(FileExistsError):
            try:
                os.link(file, aside)
            except OSError:  # Some drives have no hard links. Claiming the name first keeps two writers apart.
                aside.touch(exist_ok=False)
                os.replace(file, aside)
            return aside


def restore_name(file: Path, is_wanted: Callable[[Path], bool]) -> bool:
    """Swap `file` with a numbered copy for which `is_wanted` holds. Returns whether `file` is now a wanted one."""
    if file.exists() and is_wanted(file):
        return True
    numbered = re.compile(rf"{re.escape(file.stem)}\.\d+{re.escape(file.suffix)}")
    kept = (other for other in file.parent.glob(f"{glob.escape(file.stem)}.*") if numbered.fullmatch(other.name))
    if (wanted := next(filter(is_wanted, kept), None)) is None:
        return False
    aside = _set_aside(file) if file.exists() else None  # Both files always have a name, even after a kill.
    os.replace(wanted, file)
    if aside is not None:
        os.replace(aside, wanted)
    return True


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `atomic_write` would raise as it starts."""
    with _temporary_folder(path, Path(path).expanduser().resolve()):
        pass


@contextmanager
def _temporary_folder(path: str | os.PathLike[str], target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`."""
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    prefix = f".{target.name[:50]}.partial-"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, prefix)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder, try_lock(Path(folder, _LOCK)):
            yield Path(folder)
    except OSError as error:
        named = str(error.filename or prefix)
        if error.errno is None or not (prefix in named or Path(named) in target.parents):  # About another file.
            raise
        where = "" if prefix in named else f" ({named})"
        reason = f"Could not write {path}: {error.strerror}{where}. Any earlier file of that name is unchanged."
        raise OSError(error.errno, reason) from error


def sync_file(file: Path) -> None:
    _sync(file, os.O_RDWR)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network drives cannot sync a folder.
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove what killed writers of this file left behind."""
    for folder in parent.glob(glob.escape(prefix) + "*"):
        with suppress(OSError):
            old = time.time() - folder.stat().st_mtime > ABANDONED
            # One with no data yet may belong to a live writer that is about to lock it.
            if old or any(file.name != _LOCK for file in folder.iterdir()):
                with try_lock(folder / _LOCK) as locked:
                    abandoned = old or locked
                if abandoned:
                    shutil.rmtree(folder)
