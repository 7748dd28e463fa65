"""Replace several files of a folder at once, so that a kill or a full disk leaves all the old ones or all the new.

The folder itself is not swapped, since it may be the working directory or a mount point, and holds other files. Instead
each name briefly becomes a link through `current`, itself a link, which one rename turns from `old` to `new`:

    config.json -> .learnkit-saving/current/config.json
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from learnkit._utils.signals import at_safe_points
from learnkit.checkpoint.atomic import sync_file, sync_folder
from learnkit.checkpoint.lock import try_lock

_STAGE = ".learnkit-saving"


@contextmanager
def atomic_files(path: Path, outdated: Callable[[Path, Path], set[Path]]) -> Iterator[Path]:
    """Yields an empty folder, whose files all move into `path` once they are whole and on the disk.

    outdated: from `path` and that folder, the relative names of the files to remove at the same moment. It may raise.
    """
    folder = path.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with try_lock(folder / f"{_STAGE}.lock") as locked:
        if locked is False:
            raise BlockingIOError(f"Another process is saving to {path}.")
        _settle(folder)  # A killed writer may have left its links.
        try:
            (new := folder / _STAGE / "new").mkdir(parents=True)
            yield new
            names = sorted(files_in(new) | outdated(folder, new))
            _prepare(folder, new, names)
            with at_safe_points():
                (_switch if _has_links(folder / _STAGE) else _move_one_by_one)(folder, names)
        finally:
            with at_safe_points():
                _settle(folder)


def files_in(folder: Path) -> set[Path]:
    """Their relative names."""
    return {file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir()}


def _prepare(folder: Path, new: Path, names: list[Path]) -> None:
    for name in names:
        if (parent := folder / name.parent).resolve() != parent:
            raise OSError(f"{parent} is a link, so saving would change files elsewhere. Remove it, or save elsewhere.")
    for name in files_in(new):
        sync_file(new / name)
        with suppress(OSError):
            shutil.copymode(folder / name, new / name)


def _has_links(stage: Path) -> bool:
    """Makes `current`. Some network drives have no links, and on Windows they take a privilege."""
    try:
        (stage / "current").symlink_to("old")
        os.link(stage / "new" / min(files_in(stage / "new")), stage / "probe")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return os.name == "posix"  # Windows cannot rename over a link to a folder.


def _switch(folder: Path, names: list[Path]) -> None:
    stage = folder / _STAGE
    for name in names:
        file, old = folder / name, stage / "old" / name
        for parent in (file.parent, old.parent):
            parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            old.symlink_to(file.resolve())
        elif file.exists():
            try:
                os.link(file, old)
            except PermissionError:  # Linux links no file of another user's.
                shutil.copy2(file, old)
        # Where there was no file the link dangles, which reads as no file.
        _link(file, os.path.relpath(stage / "current" / name, file.parent), stage)
    sync_folder(folder)
    _link(stage / "current", "new", stage)
    sync_folder(stage)


def _link(file: Path, target: str, stage: Path) -> None:
    (stage / "link").symlink_to(target)
    os.replace(stage / "link", file)


def _move_one_by_one(folder: Path, names: list[Path]) -> None:
    for name in names:
        if (new := folder / _STAGE / "new" / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(new, folder / name)
        else:
            (folder / name).unlink()


def _settle(folder: Path) -> None:
    """Put the file that each of our links shows in its place, which finishes a switch or undoes it."""
    if not (stage := folder / _STAGE).exists():
        return
    for name in files_in(stage / "old") | files_in(stage / "new"):
        file, shown = folder / name, stage / "current" / name
        if file.is_symlink() and _STAGE in file.readlink().parts:
            if os.path.lexists(shown):
                os.replace(shown, file)
            else:
                file.unlink()
                for parent in name.parents[:-1]:
                    with suppress(OSError):  # It holds other files.
                        (folder / parent).rmdir()
    sync_folder(folder)
    shutil.rmtree(stage)
