"""Read an export, for `load_learner` and `learn.load`. Names in the file are only ever looked up in fixed tables."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from learnkit._utils.notices import say
from learnkit._utils.torch_private import plain_name, uncompiled
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.schema import conflicts, data_schema, vocabularies
from learnkit.data import DataLoaders, Normalize
from learnkit.data.normalize import same_statistics
from learnkit.export import ExportError, applications, consistency, container, fingerprint, stored_weights
from learnkit.export.audited import check_precision
from learnkit.export.migrations import migrated
from learnkit.export.stored_data import loaded_data, stored_parts
from learnkit.export.stored_loss import loss_from_json
from learnkit.precision import (
    DTYPES,
    INPUT,
    LAYOUT,
    Precision,
    WeightMode,
    lock_of,
    masters,
    precision_of,
    set_pins,
    set_precision,
    weight_mode,
)
from learnkit.state.snapshot import Snapshot

_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("model", "precision"), str),
    **dict.fromkeys(("pins", "tensors", "not_stored", "meaning"), dict),
    **dict.fromkeys(("inputs", "fingerprint"), list | None),
    **{"recipe": dict | None, "small_fingerprint": bool, "callbacks": list, "n_inp": int | None},
}


class Loaded(NamedTuple):
    dls: DataLoaders
    model: nn.Module
    loss_func: Any
    application: applications.Application | None  # The one that rebuilt the model.
    callbacks: list[str]  # The names of those that took part in its predictions.


@torch.inference_mode(False)
def read_export(
    path: Path,
    model: nn.Module | None,
    device: torch.device,
    precision: Precision | None,
    given: Mapping[str, Any],
    check: bool,
) -> Loaded:
    """The arguments are `load_learner`'s. `given` has those that replace a stored part."""
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an instance of torch.nn.Module, such as model=Net(), not {model!r}.")
    check_precision(precision)
    description, state = _read(path)
    given = {key: part for key, part in given.items() if part is not None}
    with _reading(path):
        parts, loss = stored_parts(description), loss_from_json(description["loss"])
        consistency.check_image_sizes(description, "preprocess" in given, model is not None)
        consistency.check_statistics(parts["normalize"], description)
    dls = loaded_data(description, parts | given)
    if check:
        _check_schema(path, description["meaning"], dls)

    def check_outputs(model: nn.Module) -> None:
        if check and (misfit := consistency.vocabulary_misfit(model, dls.target, loss, description)):
            raise ExportError(f"In {path}, {misfit}. Export it with one name an output, or pass check=False.")

    application = None
    if model is None:
        model = _rebuilt(path, description, state, check)
        check_outputs(model)
        application = applications.application(description["recipe"]["kind"])
    else:
        if any(not nn.parameter.is_lazy(p) and p.is_inference() for p in model.parameters()):
            model = copy.deepcopy(model)  # Weights made in inference mode could be neither switched nor trained.
        _fill_given_model(path, description, state, uncompiled(model), check, check_outputs)
    plain, pins = uncompiled(model), description["pins"]
    if precision is None:
        stays_half = device.type != "cpu" or precision_of(plain) == description["precision"]
        precision = description["precision"] if stays_half else "fp32"
    names = [INPUT, LAYOUT, *dict(plain.named_modules())]
    set_pins(plain, {name: pins[plain_name(name)] for name in names if plain_name(name) in pins})
    for name, p in plain.named_parameters():
        if plain_name(name) in state:
            masters.mark_arrived_half(p, state[plain_name(name)].dtype)
    set_precision(plain, precision)
    return Loaded(dls, model, loss, application, [str(name)[:100] for name in description["callbacks"]])


def export_as_state(path: Path) -> State:
    """The export as `learn.load` takes it."""
    try:
        description, tensors = _read(path)
    except ExportError as error:
        raise CheckpointError(str(error)) from error
    constants = {name: tensors.pop(name) for name in dict.fromkeys(description["tensors"]["constants"])}
    return {"model": tensors, "constants": constants, "pins": description["pins"], "meaning": description["meaning"]}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description, in the present version, and the model's state."""
    stored, text, version = container.read(path)
    with _reading(path):
        description = _checked(migrated(json.loads(text), version))
        return description, stored_weights.unpack(stored, description["tensors"])


def _check_schema(path: Path, schema: Mapping[str, Any], dls: DataLoaders) -> None:
    """Parts that were passed again may have been made from other data."""
    with _reading(path):
        faults, then = conflicts(schema, data_schema(dls), renaming=True), schema.get("normalize")
        trained_with = None if then is None else Normalize.from_json(then)
        for old, new in zip(vocabularies(schema), vocabularies(data_schema(dls)), strict=False):
            if old and new and len(new) != len(old):
                faults.append(f"the vocabulary has {len(new)} names, but it was trained on {len(old)}")
    if faults:
        raise ExportError(f"Cannot load {path}: {faults[0]}. If that is meant, pass check=False.")
    if "normalize" in schema and not same_statistics(trained_with, dls.normalize):
        say(f"{path} was trained with other statistics than those of normalize=: {trained_with}.")


def _checked(description: dict[str, Any]) -> dict[str, Any]:
    for key, kind in _FIELD_TYPES.items():
        if not isinstance(description[key], kind):
            raise TypeError(f"Its {key} is a {type(description[key]).__name__}.")
    texts, numbers = description["pins"].values(), description["fingerprint"] or ()
    plain = all(type(text) is str for text in texts) and all(type(number) is float for number in numbers)
    if description["precision"] not in DTYPES or not plain:
        raise ValueError("Its precision, pins or fingerprint are of an unknown kind.")
    if description["n_inp"] is not None and description["n_inp"] < 1:
        raise ValueError("Its n_inp is less than 1.")
    return description


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise ExportError(
            f"{path} describes a learner that this version of learnkit cannot build ({type(error).__name__}: "
            f"{str(error)[:300].rstrip('.')}). Update learnkit, or export it again."
        ) from error


def _rebuilt(path: Path, description: dict[str, Any], state: Mapping[str, Any], check: bool) -> nn.Module:
    if description["recipe"] is None:
        raise ValueError(
            f"{path} holds the weights of a {description['model'][:100]}, but no code. Build that model as it was "
            "built for training, and pass it: load_learner(file, model=...)."
        )
    with _reading(path):
        model = applications.build(description["recipe"], state)
        found = stored_weights.restore(model, state, description)
        if check and not found:
            found = fingerprint.difference(model, description | {"small_fingerprint": True})
    if found:
        raise ExportError(
            f"The model that {path} describes is not the one that was exported: {found}. "
            "Use the versions of learnkit, timm and transformers that it was exported with, or pass model=."
        )
    return model


def _fill_given_model(
    path: Path,
    description: dict[str, Any],
    state: Mapping[str, Any],
    model: nn.Module,
    check: bool,
    check_outputs: Callable[[nn.Module], None],
) -> None:
    in_fp32 = nullcontext() if precision_of(model) == "fp32" else weight_mode(model, WeightMode.REFERENCE)
    with lock_of(model).writing(), Snapshot(on_host=True).add_model(model).restored_on_error(), in_fp32:
        misfit = stored_weights.restore(model, state, description)
        if found := misfit or (check and fingerprint.difference(model, description)):
            raise ValueError(
                f"This {type(model).__name__} is not the {description['model'][:100]} that was exported to {path}: "
                f"{found}. Build the model as it was built for training."
                + ("" if misfit else " If that is meant, pass check=False.")
            )
        check_outputs(model)
