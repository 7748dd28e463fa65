"""A sharded model's checkpoint: `torch.distributed.checkpoint` writes its shards into a folder beside the file.

The file holds all else, with a placeholder for each sharded tensor. It is written last, so it names whole folders only.
"""

import pickle
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils import shards
from learnkit._utils.tree import map_tensors
from learnkit.checkpoint import file_format
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.engine.world import World

_TAG = "<shard>"
_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath")),
}


def written(state: State, path: Path, world: World) -> tuple[State, str]:
    """Every process must call this. Returns the state with placeholders, and the folder from the file's own."""
    import torch.distributed.checkpoint as dcp

    found: dict[str, Tensor] = {}

    def placeholder(t: Any) -> Any:
        if not shards.is_shard(t):
            return t
        found[key := str(len(found))] = t.detach()
        return _TAG, key, tuple(t.shape), t.dtype, [getattr(placement, "dim", None) for placement in t.placements]

    state, folder = map_tensors(placeholder, state), f"{path.name}.shards/{world.gather(uuid.uuid4().hex)[0]}"
    dcp.save(found, checkpoint_id=path.parent / folder)  # type: ignore[attr-defined]
    return state, folder


def remove_unused(path: Path) -> None:
    """The folders that neither the checkpoint nor the end of an earlier fit names."""
    if (root := path.with_name(f"{path.name}.shards")).is_dir():
        files = (file for file in path.parent.iterdir() if file.is_file() and file.name.startswith(path.stem))
        used = {file_format.peek(file).get("shards") for file in files}
        for folder in root.iterdir():
            if f"{root.name}/{folder.name}" not in used and len(folder.name) == 32:
                shutil.rmtree(folder, ignore_errors=True)


def resolved(state: State, model: nn.Module) -> State:
    """With the tensors in place of their placeholders: this process's shards, or for a plain model the whole ones."""
    if "shards" not in state:
        return state
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor as dtensor

    mesh: Any = next((p.device_mesh for p in model.parameters() if shards.is_shard(p)), None)  # type: ignore[attr-defined]
    found: dict[str, Tensor] = {}

    def filled(part: Any) -> Any:
        if type(part) is tuple and part[:1] == (_TAG,):
            _, key, shape, dtype, axes = part
            placements = [dtensor.Replicate() if axis is None else dtensor.Shard(axis) for axis in axes]
            where = {"device_mesh": mesh, "placements": placements} if mesh else {"device": "cpu"}
            return found.setdefault(key, (dtensor.empty if mesh else torch.empty)(shape, dtype=dtype, **where))
        if isinstance(part, dict):
            (copy := part.copy()).update({key: filled(value) for key, value in part.items()})
            getattr(copy, "__dict__", {}).update(getattr(part, "__dict__", {}))
            return copy
        return list(map(filled, part)) if type(part) is list else part

    folder = Path(state["folder"], state["shards"])
    state = {key: filled(part) for key, part in state.items() if key != "shards"}
    if not (folder / ".metadata").is_file():
        raise CheckpointError(f"its weights are in {folder}, which is missing. Copy that along with the file")

    class Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with (folder / ".metadata").open("rb") as file:
                return _MetadataUnpickler(file).load()

    with _errors_of(folder):
        dcp.load(found, storage_reader=Reader(folder), no_dist=True)  # type: ignore[attr-defined]
    return state


@contextmanager
def _errors_of(folder: Path) -> Iterator[None]:
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it is loading without collectives.
            yield
    except CheckpointException as error:  # Which is no `Exception`.
        raise CheckpointError(f"{folder} is damaged: {next(iter(error.failures.values()))[0]}") from None


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would run whatever code the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_METADATA.get(module, ()) and not (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)
