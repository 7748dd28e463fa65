"""Replace several files of a folder together, so that no reader takes a mix of old and new ones for a model.

The folder itself is not swapped, since it may be the working directory or a mount point, and holds other files. The new
files are written into a hidden subfolder. Then the old ones move out, and only then the new ones move in.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from learnkit._utils.signals import at_safe_points
from learnkit.checkpoint.atomic import sync_file, sync_folder
from learnkit.checkpoint.lock import try_lock

_STAGE = ".learnkit-saving"


@contextmanager
def atomic_files(path: Path, outdated: Callable[[Path, Path], set[Path]], markers: Sequence[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files all move into `path` once they are whole and on the disk.

    outdated: from `path` and that folder, the relative names of the files to remove. It may raise.
    markers: the files without which a reader refuses the folder. They arrive last, in this order, and leave first, so
        a kill between two renames leaves a folder that is refused. The next writer makes it whole.
    """
    folder = path.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with try_lock(folder / f"{_STAGE}.lock") as locked:
        if locked is False:
            raise BlockingIOError(f"Another process is saving to {path}.")
        _settle(folder, markers)
        try:
            (new := folder / _STAGE / "new").mkdir(parents=True)
            yield new
            names = _in_order(files_in(new) | outdated(folder, new), markers)
            _prepare(folder, new, names)
            for name in reversed(names):
                if os.path.lexists(folder / name):
                    _move(folder / name, folder / _STAGE / "old" / name)
                    for parent in name.parents[:-1]:
                        with suppress(OSError):  # It holds other files.
                            (folder / parent).rmdir()
            os.replace(new, folder / _STAGE / "ready")
            _settle(folder, markers)
        finally:  # Undo or finish what an error has interrupted.
            with at_safe_points():
                _settle(folder, markers)


def files_in(folder: Path) -> set[Path]:
    """Their relative names."""
    return {file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir()}


def _in_order(names: Iterable[Path], markers: Sequence[str]) -> list[Path]:
    return sorted(names, key=lambda name: markers.index(str(name)) if str(name) in markers else -1)


def _prepare(folder: Path, new: Path, names: list[Path]) -> None:
    for name in names:
        if (parent := folder / name.parent).resolve() != parent:
            raise OSError(f"{parent} is a link, so saving would change files elsewhere. Remove it, or save elsewhere.")
    for name in files_in(new):
        sync_file(new / name)
        with suppress(OSError):
            shutil.copymode(folder / name, new / name)


def _settle(folder: Path, markers: Sequence[str]) -> None:
    """Move the new files in if all of the old ones are out, and otherwise move those back."""
    if not (stage := folder / _STAGE).exists():
        return
    source = stage / "ready" if (stage / "ready").exists() else stage / "old"
    for name in _in_order(files_in(source), markers):
        _move(source / name, folder / name)
    sync_folder(folder)
    with suppress(FileNotFoundError):  # First, since without "ready" these files would be moved back.
        shutil.rmtree(stage / "old")
    shutil.rmtree(stage)


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(file, target)
