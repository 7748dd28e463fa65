"""A sharded model's checkpoint: `torch.distributed.checkpoint` writes its shards into a folder beside the file.

The file holds all else, with a placeholder for each sharded tensor. It is written last, so it names whole folders only.
"""

import errno
import io
import pickle
import shutil
import uuid
import warnings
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
    from torch.distributed.checkpoint.api import CheckpointException

    found: dict[str, Tensor] = {}

    def placeholder(t: Any) -> Any:
        if not shards.is_shard(t):
            return t
        found[key := str(len(found))] = t.detach()
        return _TAG, key, tuple(t.shape), t.dtype, [getattr(placement, "dim", None) for placement in t.placements]

    class Writer(dcp.FileSystemWriter):  # type: ignore[name-defined,misc]
        def write_data(self, *args: Any, **kwargs: Any) -> Any:
            with file_format.write_errors_unmasked():  # An error reaches the other ranks without its context.
                return super().write_data(*args, **kwargs)

    state, folder = map_tensors(placeholder, state), f"{path.name}.shards/{world.gather(uuid.uuid4().hex)[0]}"
    try:
        dcp.save(found, storage_writer=Writer(path.parent / folder))  # type: ignore[attr-defined]
    except CheckpointException as error:  # It holds a traceback for each rank, and is not an `Exception`.
        shutil.rmtree(path.parent / folder, ignore_errors=True)
        rank, (cause, _) = next(iter(error.failures.items()))
        reason = getattr(cause, "strerror", None) or f"{type(cause).__name__}: {cause}"
        message = f"Could not write the shards of {path} in process {rank}: {reason}. The last checkpoint is unchanged."
        raise OSError(getattr(cause, "errno", None) or errno.EIO, message) from None
    return state, folder


def remove_unused(path: Path) -> None:
    """Remove the folders of shards that no file beside `path` needs, such as an earlier fit's file or a backup."""
    if (root := path.with_name(f"{path.name}.shards")).is_dir():
        suffixes = (*file_format.SUFFIXES, path.suffix)
        files = (file for file in path.parent.iterdir() if file.suffix in suffixes or path.stem in file.name)
        used = {file_format.peek(file).get("shards") for file in files if file.is_file()}
        for folder in root.iterdir():
            if f"{root.name}/{folder.name}" not in used and len(folder.name) == 32:
                shutil.rmtree(folder, ignore_errors=True)


def resolved(state: State, model: nn.Module) -> State:
    """With the tensors in place of their placeholders: this process's shards, or for a plain model the whole ones."""
    if "shards" not in state:
        return state
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor as dtensor
    from torch.distributed.checkpoint.api import CheckpointException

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

        def read_data(self, plan: Any, planner: Any) -> Any:
            for index in {item.storage_index for item in plan.items}:  # Each is an archive from `torch.save`.
                place = self.storage_data[index]
                with (folder / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    file_format.verify_checksums(io.BytesIO(file.read(place.length)))
            return super().read_data(plan, planner)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it is loading without collectives.
            dcp.load(found, storage_reader=Reader(folder), no_dist=True)  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise CheckpointError(f"{folder} is damaged: {next(iter(error.failures.values()))[0]}") from None
    return state


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would run whatever code the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_METADATA.get(module, ()) and not (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)
