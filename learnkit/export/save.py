"""`learn.export`: gather what predictions need, name what cannot be stored, and write the file."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from learnkit._utils.notices import say
from learnkit._utils.torch_private import plain_name
from learnkit.display.text import name_of
from learnkit.engine.events import Run, hooks
from learnkit.engine.loop import Loop
from learnkit.export import applications, consistency, container, fingerprint, stored_weights
from learnkit.export.audited import Audited, audited
from learnkit.export.stored_data import PARTS, data_to_json
from learnkit.export.stored_loss import loss_to_json
from learnkit.precision import Precision, precision_of

_SEEN_BY_PREDICTIONS = ("before_batch", "around_forward", "after_pred")


def export(
    loop: Loop, file: str | os.PathLike[str] | None, precision: Precision | None, dl: Iterable[Any] | None
) -> Path:
    run, objective = loop.run, loop.objective
    path, target = destination(run, "export.safetensors" if file is None else file), objective.output_kind
    # Without data, a loaded learner could not find out how a model's own loss counts its labels.
    loss = objective.for_scoring(run.device)[0] if objective.call.own_loss else objective.output_loss
    description = data_to_json(run.dls, target) | {"loss": loss_to_json(loss, target)}
    with audited(loop, precision or precision_of(run.model), dl) as subject:
        stored, about_model = _model(subject)
        misfit = consistency.vocabulary_misfit(subject.model, target, objective.known_loss, about_model)
    description |= about_model | {"callbacks": predicting_callbacks(run)}
    run.world.once(f"export {file}", lambda: container.write(path, stored, description, replace=file is not None))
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


def _model(subject: Audited) -> tuple[dict[str, Tensor], dict[str, Any]]:
    model, recipe = subject.model, applications.recipe_of(subject.model)
    stored, notes = stored_weights.pack(subject)
    state = stored_weights.unpack(stored, notes)
    about: dict[str, Any] = {
        "model": name_of(type(model)),
        "recipe": recipe,
        "precision": subject.precision,
        "pins": {plain_name(name): reason for name, reason in subject.pins.items()},
        "tensors": notes,
        "inputs": subject.inputs,
        "small_fingerprint": recipe is not None,
    }
    halved = {p: plain_name(name) for name, p in model.named_parameters() if p in subject.halved}
    about["fingerprint"] = fingerprint.take(model, about, {p: state.get(name, p) for p, name in halved.items()})
    if recipe is not None and (change := _change_since_built(state, about)):
        say(f"The model was changed after learnkit built it ({change}). Load it with load_learner(file, model=...).")
        about["recipe"] = None
    return stored, about


def _change_since_built(state: dict[str, Any], about: dict[str, Any]) -> str | None:
    """Better to find out now than at load, when the process that has the model may be gone."""
    try:
        model = applications.build(about["recipe"], state)
    except MemoryError as error:
        return str(error)
    return stored_weights.restore(model, state, about) or fingerprint.difference(model, about)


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
    return list(dict.fromkeys(type(cb).__name__ for cb in acting if not cb.training_only))
