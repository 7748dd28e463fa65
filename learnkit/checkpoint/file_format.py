"""The file that `learn.save` and `Checkpoint` write, and other files of weights. Reading one runs no code."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from learnkit._utils.storable import decoded, encoded
from learnkit._utils.tree import is_dense, tensors
from learnkit.checkpoint.atomic import atomic_write
from learnkit.checkpoint.migrations import migrated

FORMAT, VERSION = "learnkit.state", 3
# Limits on the unpacked size. torch compresses nothing, and weights that were zipped afterwards shrink to about half.
MOST_EXPANSION, ALWAYS_ALLOWED = 20, 2**26

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")  # A name with one of these is a path.

State = dict[str, Any]

_FIELDS: State = {"version": int, "model": dict, "pins": dict, "optimizer": (dict, type(None)), "callbacks": dict}
_PEEKED = ("format", "writer", "token", "finished", "fits", "shards")
_FOREIGN_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict")
# fastai saves these beside the weights. They are read as empty placeholders.
_IGNORED_CLASSES = (
    *("fastcore.foundation.L", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class CheckpointError(ValueError):
    """A file cannot be loaded, or belongs to another model or run. Nothing was changed."""


def write(path: Path, state: State, replaces: Callable[[Path], bool] | None = None) -> None:
    """replaces: whether an existing file may be overwritten. If not, it is kept under a numbered name."""
    with atomic_write(path, replaces) as temporary, temporary.open("wb") as file, write_errors_unmasked():
        torch.save({"format": FORMAT, "version": VERSION, **encoded(state)}, file)


@contextmanager
def write_errors_unmasked() -> Iterator[None]:
    """After a failed write, torch's attempt to close the archive fails too, and hides the cause."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, (OSError, KeyboardInterrupt)):
            raise error.__context__ from None
        raise


def peek(path: Path) -> State:
    """Which fit wrote the file, without reading its tensors. Empty if it is missing or of another format."""
    try:
        _check_zip_size(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {key: content[key] for key in _PEEKED if key in content} if content["format"] == FORMAT else {}
    except Exception:
        return {}


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read(path: Path) -> State:
    """The file's content, on the CPU. Another program's file gives only "model"."""
    content = _content(path)
    if isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == FORMAT:
        version = content.get("version")
        if isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{path} is in a newer format (version {version}) than this learnkit reads ({VERSION}). "
                "Upgrade learnkit."
            )
        wrong = [key for key, kind in _FIELDS.items() if not isinstance(content.get(key, 0.0), kind)]
        if version != 1 and not isinstance(content.get("meaning"), dict):
            wrong.append("meaning")
        if wrong:
            raise CheckpointError(f"{path} is damaged: it has no valid {wrong[0]!r}. Load another copy.")
        return migrated(decoded(content)) | ({"folder": str(path.parent)} if "shards" in content else {})
    nested = [content.get(key) for key in _FOREIGN_WEIGHT_KEYS] if isinstance(content, dict) else []
    for weights in (*nested, content):
        if _are_weights(weights):
            return {"model": weights}
    keys = f" with the keys {list(content)[:6]}" if isinstance(content, dict) else ""
    raise CheckpointError(
        f"{path} is not a checkpoint or a state_dict: it holds a {type(content).__name__}{keys}. "
        "Load a file from learn.save, Checkpoint or torch.save(model.state_dict(), file)."
    )


def _are_weights(found: Any) -> bool:
    if not isinstance(found, dict) or not all(isinstance(key, str) for key in found):
        return False
    return any(isinstance(value, Tensor) for value in found.values())


class _Blank:
    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _content(path: Path) -> Any:
    path.open("rb").close()  # Report a missing or forbidden file as such, not as damaged.
    try:
        if is_safetensors(path):
            from safetensors.torch import load_file

            return load_file(path)
        if zipfile.is_zipfile(path):
            _check_zip_size(path)
            verify_checksums(path)
        blanks: list[Any] = [(type("Blank", (_Blank,), {}), name) for name in _IGNORED_CLASSES]
        with torch.serialization.safe_globals(blanks), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        # A tensor with a stride of 0 takes no room until it is copied. Tied weights count once.
        dense = {(t.data_ptr(), t.shape): t.nbytes for t in tensors(content) if is_dense(t) and not is_lazy(t)}
        _check_size(path, sum(dense.values()))
        return content
    except (MemoryError, CheckpointError):
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (objects := _objects_in(path)):
            raise CheckpointError(
                f"{path} is not a checkpoint or a state_dict: it holds Python objects ({', '.join(objects[:3])}), "
                "and loading those could run code. Save model.state_dict() where the file was made."
            ) from None
        raise CheckpointError(
            f"{path} ({path.stat().st_size:,} bytes) cannot be read: it is truncated, damaged or not a checkpoint. "
            "Load another copy."
        ) from (None if isinstance(error, pickle.UnpicklingError) else error)


def _check_zip_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))


def _check_size(path: Path, unpacked: int) -> None:
    if unpacked > ALWAYS_ALLOWED + MOST_EXPANSION * (size := path.stat().st_size):
        raise CheckpointError(
            f"{path} has {size:,} bytes but would unpack to {unpacked:,}, past the limit of {MOST_EXPANSION} times "
            "its size. If you trust it, read it with torch.load, and save clones of its tensors."
        )


def verify_checksums(file: Path | IO[bytes]) -> None:
    """`torch.save` writes a CRC for each tensor, unless it is told not to, but `torch.load` never checks one."""
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"{name} does not match its checksum")


def _objects_in(path: Path) -> list[str]:
    try:
        return sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - set(_IGNORED_CLASSES))
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        return []
