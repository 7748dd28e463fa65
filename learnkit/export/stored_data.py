"""How raw items become the model's inputs, and its outputs become answers: as JSON, and back."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from learnkit.checkpoint.schema import data_schema
from learnkit.data import (
    ArrayItem,
    DataLoaders,
    Heads,
    Loader,
    Normalize,
    Target,
    target_from_json,
    to_half,
)
from learnkit.data.new_items import unknown_preprocess
from learnkit.data.setting import Transform
from learnkit.data.targets.kinds import KINDS
from learnkit.display.text import name_of
from learnkit.export.applications import application, can_rebuild

PARTS = {"preprocess": "preprocessing", "tfms": "batch transform", "normalize": "normalization", "target": "target"}
"""The arguments of `load_learner` that may have to be passed again, with what a message calls them."""
_STORED_CLASSES = (ArrayItem, Normalize, Heads, *KINDS.values())


@dataclass
class MissingCode:
    """A placeholder for code that the file could not hold. It raises, since predictions would be wrong without it."""

    what: str
    argument: str

    def __call__(self, item: Any) -> Any:
        raise ValueError(
            f"The {self.what} is code, so it is not in the export, and predictions would be wrong without it. "
            f"Pass it again: load_learner(file, {self.argument}=...)."
        )


class LoadedData(DataLoaders):
    """No data, but all that is needed to treat new items as the exported learner did."""

    tfms: Sequence[Transform] = ()
    description: Mapping[str, Any] = {}  # Of the export that it came from.

    def adopt(self, dl: Iterable[Any]) -> Loader:
        loader = super().adopt(dl)
        if loader.setting is self._setting and loader is not dl:
            loader.tfms = loader.tfms or list(self.tfms)
        return loader

    @property
    def _knows_inputs(self) -> bool:
        return bool(self.description.get("inputs")) or self.has_data

    def _count_inputs(self) -> int:
        return len(self.description.get("inputs") or ()) or super()._count_inputs()


def batch_transforms(dls: DataLoaders) -> list[Transform]:
    """Those that new items go through."""
    tfms = dls.valid.tfms if dls.valid is not None else dls.tfms if isinstance(dls, LoadedData) else ()
    return [f for f in tfms if f is not to_half]


def data_to_json(dls: DataLoaders, target: Target) -> dict[str, Any]:
    preprocess: Any = dls.item_preprocess()
    parts = {"preprocess": preprocess, "normalize": dls.normalize, "target": target}
    found: dict[str, Any] = dict.fromkeys(parts)
    not_stored = {}
    for key, part in parts.items():
        if part is not None and (data := _as_json(part)) is not None:
            found[key] = data
        elif part is not None:
            not_stored[key] = "collate_fn" if part is unknown_preprocess else name_of(part)
    if tfms := batch_transforms(dls):
        not_stored["tfms"] = ", ".join(map(name_of, tfms))
    if isinstance(dls, LoadedData):
        missing = [part.argument for part in (preprocess, *tfms) if isinstance(part, MissingCode)]
        not_stored |= {key: dls.description["not_stored"][key] for key in missing}
    return {**found, "not_stored": not_stored, "meaning": data_schema(dls), "n_inp": dls.n_inp}


def _as_json(part: Any) -> Any:
    """None for a user's own class, and for what JSON would change, such as a vocabulary of tuples."""
    held = part.kinds if isinstance(part, Heads) else getattr(part, "others", ())
    if not all(type(each) in _STORED_CLASSES or can_rebuild(each) for each in (part, *held)):
        return None
    data = part.to_json()
    try:
        return data if json.loads(json.dumps(data)) == data else None
    except TypeError:
        return None


def stored_parts(data: Mapping[str, Any]) -> dict[str, Any]:
    """Each of `PARTS` as the file has it, or a `MissingCode`."""
    readers: dict[str, Callable[[Any], Any]] = {
        "preprocess": _read_preprocess,
        "normalize": Normalize.from_json,
        "target": target_from_json,
    }
    parts = {key: None if data[key] is None else read(data[key]) for key, read in readers.items()}
    missing = {key: MissingCode(f"{PARTS[key]} {name}", key) for key, name in data["not_stored"].items()}
    return {"tfms": (), **parts, **missing}


def _read_preprocess(data: Mapping[str, Any]) -> Any:
    if data["kind"] != "array":
        return application(data["kind"]).preprocess_from_json(data)
    specs = data["inputs"] or ()
    dtypes = {None, *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))}
    if not all(spec["dtype"] in dtypes for spec in (specs.values() if isinstance(specs, Mapping) else specs)):
        raise ValueError("An input has an unknown dtype.")
    return ArrayItem.from_json(data)


def loaded_data(description: Mapping[str, Any], parts: Mapping[str, Any]) -> LoadedData:
    for key in ("normalize", "target"):
        if isinstance(parts[key], MissingCode):
            parts[key](None)
    dls = LoadedData.for_inference(**{key: parts[key] for key in ("preprocess", "normalize", "target")})
    dls.description, dls.n_inp = description, description["n_inp"]
    dls.tfms = [parts["tfms"]] if callable(parts["tfms"]) else list(parts["tfms"])
    return dls
