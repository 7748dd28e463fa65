"""`learn.export`: gather what predictions need, name what cannot be stored, and write the file."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from learnkit._utils.notices import say
from learnkit._utils.torch_private import plain_name
from learnkit.checkpoint import stand_in
from learnkit.engine.events import Run, hooks
from learnkit.engine.loop import Loop
from learnkit.export import applications, consistency, container, fingerprint, stored_weights
from learnkit.export.audited import Audited, audited
from learnkit.export.stored_data import PARTS, LoadedData, data_to_json, name_of
from learnkit.export.stored_loss import loss_to_json
from learnkit.precision import Precision, precision_of
from learnkit.state.modules import device_of

_SEEN_BY_PREDICTIONS = ("before_batch", "around_forward", "after_pred")


def export(
    loop: Loop, file: str | os.PathLike[str] | None, precision: Precision | None, dl: Iterable[Any] | None
) -> Path:
    run, objective = loop.run, loop.objective
    path, target = destination(run, "export.safetensors" if file is None else file), objective.known_target
    # Without data, a loaded learner could not find out how a model's own loss counts its labels.
    loss = objective.for_scoring(run.device)[0] if objective.call.own_loss else objective.known_loss
    description = data_to_json(run.dls, target) | {"loss": loss_to_json(loss, target)}
    with audited(loop, precision or precision_of(run.model), dl) as subject:
        stored, about_model = _model(subject, input_shapes(run, subject))
        misfit = consistency.vocabulary_misfit(subject.model, target, objective.known_loss, about_model)
    description |= about_model | {"callbacks": predicting_callbacks(run)}

    def write() -> None:
        if stand_in.may_write(run.model, path):
            container.write(path, stored, description, replace=file is not None)

    run.world.once(f"export {file}", write)
    if misfit:
        warnings.warn(f"In {path.name}, {misfit}, so load_learner takes it only with check=False.", stacklevel=3)
    if lost := _not_stored(run, description):
        warnings.warn(f"{path.name} holds no code, so it lacks {'; '.join(lost)}.", stacklevel=3)
    return path


def destination(run: Run, file: str | os.PathLike[str]) -> Path:
    path = run.path / Path(file).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the export a file name in it.")
    return path


def input_shapes(run: Run, subject: Audited) -> fingerprint.Inputs | None:
    if subject.inputs is not None:
        return fingerprint.describe_inputs(subject.inputs)
    return run.dls.inputs if isinstance(run.dls, LoadedData) else None


def _model(subject: Audited, inputs: fingerprint.Inputs | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    model, xb = subject.model, subject.inputs
    recipe = applications.recipe_of(model)
    if xb is None and inputs is not None:
        with suppress(ValueError):
            xb = fingerprint.made_up(inputs, device_of(model), small=recipe is not None)
    stored, notes = stored_weights.pack(subject, xb)
    state = stored_weights.unpack(stored, notes)
    about = {
        "model": name_of(type(model)),
        "recipe": recipe,
        "precision": subject.precision,
        "pins": {plain_name(name): reason for name, reason in subject.pins.items()},
        "tensors": notes,
        "inputs": inputs,
        "fingerprint": fingerprint.take(model, inputs, state, small=recipe is not None),
        "small_fingerprint": recipe is not None,
    }
    if recipe is not None and (change := _change_since_built(state, about)):
        say(f"The model was changed after learnkit built it ({change}). Load it with load_learner(file, model=...).")
        about["recipe"] = None
    return stored, about


def _change_since_built(state: dict[str, Any], about: dict[str, Any]) -> str | None:
    """Better to find out now than at load, when the process that has the model may be gone."""
    try:
        return stored_weights.restore(applications.build(about["recipe"], state), state, about, check=True)
    except MemoryError as error:
        return str(error)


def _not_stored(run: Run, description: dict[str, Any]) -> list[str]:
    lost = [(f"the {PARTS[key]} {name}", key) for key, name in description["not_stored"].items()]
    losses = (whole := description["loss"] or {}).get("heads", [whole])
    lost += [
        (f"the activation of the loss {f['name']}", "loss_func") for f in losses if f.get("activation", "") is None
    ]
    dls = run.dls
    if dls.preprocess is None and dls.has_data:
        transform = getattr((dls.valid or dls.train).dataset, "transform", None)
        if callable(transform):
            lost.append((f"the dataset's transform {name_of(transform)}", "preprocess"))
    lost += [(f"the callback {name}", "cbs") for name in predicting_callbacks(run)]
    return [f"{what} (pass it to load_learner as {argument}=)" for what, argument in lost]


def predicting_callbacks(run: Run) -> list[str]:
    """The callbacks that may change a prediction."""
    acting = (cb for event in _SEEN_BY_PREDICTIONS for cb, _ in hooks(run.cbs, event))
    return list(dict.fromkeys(name_of(cb) for cb in acting if not cb.training_only))
