"""The file: safetensors, with a version, a JSON description and a checksum in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from learnkit.checkpoint.atomic import atomic_write
from learnkit.checkpoint.file_format import is_safetensors
from learnkit.state.checksum import crc32

VERSION = 2
_VERSION, _DESCRIPTION, _CHECKSUM = "learnkit.export", "learnkit.description", "learnkit.crc32"


class ExportError(ValueError):
    """The file is not a whole export that this version of learnkit can read."""


def write(path: Path, tensors: dict[str, Tensor], description: Mapping[str, Any], replace: bool = True) -> None:
    """replace: an earlier export may go. Any other file is kept under another name."""
    from safetensors.torch import save

    text = json.dumps(description)
    metadata = {"format": "pt", _VERSION: str(VERSION), _DESCRIPTION: text, _CHECKSUM: checksum(tensors, text)}

    def replaces(old: Path) -> bool:
        # The same export has other bytes each time, since safetensors writes its metadata in any order.
        return is_export(old) if replace else _metadata(old) == metadata

    with atomic_write(path, replaces) as temporary:
        # Unlike `save_file`, this reports a full disk as an OSError and gives the file the usual permissions.
        temporary.write_bytes(save(tensors, metadata))


def is_export(path: Path) -> bool:
    """By its content. One whose header is damaged may pass for none, but then nothing can read it."""
    return not {_VERSION, _DESCRIPTION, _CHECKSUM}.isdisjoint(_metadata(path))


def _metadata(path: Path) -> dict[str, str]:
    if not is_safetensors(path):
        return {}
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, RuntimeError):
        return {}


def read(path: Path) -> tuple[dict[str, Tensor], str, int]:
    """The tensors, the description and the version. safetensors checks that the tensors fit in the file."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as stream:
        start = stream.read(40)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _VERSION not in metadata and _CHECKSUM in metadata:
                raise ExportError(f"{path} is damaged: it has no version. Copy or export it again.")
            _check_version(path, metadata.get(_VERSION))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    except (SafetensorError, RuntimeError, TypeError) as error:
        raise ExportError(f"{path} {_what_it_is(start)}") from error
    text = metadata.get(_DESCRIPTION, "")
    if checksum(tensors, text) != metadata.get(_CHECKSUM):
        raise ExportError(f"{path} is damaged: its contents do not match its checksum. Copy or export it again.")
    return tensors, text, int(metadata[_VERSION])


def checksum(tensors: Mapping[str, Tensor], description: str) -> str:
    crc = crc32(description)
    for name, t in sorted(tensors.items()):
        crc = crc32(f"{name} {t.dtype} {list(t.shape)}", t, start=crc)
    return f"{crc:08x}"


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise ExportError(
            f"{path} is a safetensors file, but learn.export did not write it. For plain weights, build a Learner "
            "and call learn.load(file)."
        )
    if version not in map(str, range(1, VERSION + 1)):
        raise ExportError(
            f"{path} is in export format {version[:20]}, which is newer than the format {VERSION} that this version "
            "of learnkit reads. Update learnkit."
        )


def _what_it_is(start: bytes) -> str:
    if start[8:9] == b"{" or len(start) < 9:
        return "is truncated or damaged. Copy or export it again."
    if start.startswith((b"PK", b"\x80")):
        return (
            "is not a learnkit export but a zip or a pickle, such as torch.save and fastai write. "
            "Read the files of learn.save with learn.load; write one for load_learner with learn.export."
        )
    if start.startswith(b"version https://git-lfs"):
        return "is not a learnkit export but a Git LFS pointer. Fetch the file itself with `git lfs pull`."
    return "is not a learnkit export. load_learner reads the files of learn.export; ONNX files are for onnxruntime."
