"""Read an export for `learn.load`, with the checks of `load_learner`."""

from pathlib import Path

from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.export import ExportError
from learnkit.export.load import read_contents


def export_as_state(path: Path) -> State:
    try:
        description, tensors = read_contents(path)
    except ExportError as error:
        raise CheckpointError(str(error)) from error
    constants = {name: tensors.pop(name) for name in dict.fromkeys(description["tensors"]["constants"])}
    return {"model": tensors, "constants": constants, "pins": description["pins"], "meaning": description["meaning"]}
