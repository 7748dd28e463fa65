"""The loss as JSON. Predictions need only its activation, which is stored even if the loss itself cannot be."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit.data import Heads, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.data.targets.losses import ClassLoss, HeadsLoss, MultiLabelLoss, NumberLoss, loss_family
from learnkit.display.text import name_of
from learnkit.engine.calls.loss_call import takes_scores
from learnkit.engine.calls.model_loss import ModelLoss, own_loss
from learnkit.export.on_cpu import OnCpu
from learnkit.export.stored_data import MissingCode
from learnkit.metrics import main_output

_CLASSES: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        *(ClassLoss, MultiLabelLoss, NumberLoss, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss, nn.BCELoss),
        *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    )
}
_FUNCTIONS: dict[str, Any] = {
    f.__name__: f
    for f in (
        *(F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy),
        *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    )
}
_OPTIONS = ("reduction", "ignore_index", "label_smoothing", "axis", "beta", "delta")
_ACTIVATIONS = {"none": "regression", "softmax": "softmax", "sigmoid": "sigmoid", "exp": "exp"}


@dataclass
class MissingLoss:
    """Stands in for a loss that could not be stored. It cannot score, and leaves the activations to the heads."""

    name: str

    def __call__(self, *args: Any) -> Tensor:
        raise ValueError(f"The loss {self.name} is not in the export. Pass it as load_learner(file, loss_func=...).")


@dataclass
class MissingActivatingLoss(MissingLoss):
    """One that still knows the activation that it implied."""

    kind: str | None
    axis: int
    scores_only: bool

    @property
    def activates_first_head(self) -> bool:
        return self.kind is not None

    def activation(self, pred: Any) -> Any:
        if self.kind is None:
            return MissingCode(f"activation of the loss {self.name}", "loss_func")(pred)
        target = Target()
        target.family, target.axis = _ACTIVATIONS[self.kind], self.axis
        return target.activate(main_output(pred) if self.scores_only else pred)


def loss_to_json(loss: Any, target: Target) -> dict[str, Any] | None:
    if loss is None:
        return None
    name = name_of(loss)
    if isinstance(loss, ModelLoss):
        return {"name": name, "options": {"shifts": True} if loss.shifts else None}
    if type(loss) is HeadsLoss and len(loss.losses) == len(kinds_in(target)):
        heads = dict(zip(loss.names, map(loss_to_json, loss.losses, kinds_in(target)), strict=True))
        return {"name": name, "heads": list(heads.values()), "names": list(heads), "weights": loss.weights}
    if _FUNCTIONS.get(name) is loss:
        return {"name": name, "options": None}
    if _CLASSES.get(name) is type(loss) and not loss.state_dict() and not hasattr(loss, "activation"):
        options = {key: value for key, value in vars(loss).items() if key in _OPTIONS}
        if all(type(value) in (str, int, float) for value in options.values()):
            return {"name": name, "options": options}
    if isinstance(target, Heads) and not callable(getattr(loss, "activation", None)) and not loss_family(loss):
        return {"name": loss.name if isinstance(loss, MissingLoss) else name}
    missing = loss
    if not isinstance(missing, MissingActivatingLoss):
        missing = MissingActivatingLoss(name, *activation_of(loss, target), takes_scores(loss))
    return {"name": missing.name, "activation": missing.kind, "axis": missing.axis, "scores_only": missing.scores_only}


def activation_of(loss: Any, target: Target) -> tuple[str | None, int]:
    """The name and the class axis of the activation. A custom one is identified by its outputs on test scores."""
    if not callable(getattr(loss, "activation", None)):
        family = target.family_under(loss)
        return family if family in _ACTIVATIONS else "none", target.class_axis(loss)
    scores = torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0), device="cpu")
    trials = [scores[:, :, 0, 0], scores[:, :, 0, 0] * 20, scores[:, :, 0, 0] * 1e6, scores]
    for kind, axis in product(_ACTIVATIONS, (-1, 1)):
        known = MissingActivatingLoss("", kind, axis, False).activation
        with suppress(Exception), OnCpu({}):  # It may want an output of another form.
            if all(torch.allclose(loss.activation(t.clone()), known(t), atol=1e-6) for t in trials):
                return kind, axis
    return None, -1


def loss_from_json(data: Mapping[str, Any] | None) -> Any:
    if data is None:
        return None
    if "heads" in data:
        return HeadsLoss(dict(zip(data["names"], map(loss_from_json, data["heads"]), strict=True)), data["weights"])
    if data["name"] == own_loss.__name__ and "options" in data:
        return ModelLoss(shifts=True) if data["options"] else own_loss
    if data.keys() == {"name"}:
        return MissingLoss(str(data["name"]))
    if "options" not in data:
        if data["activation"] not in (None, *_ACTIVATIONS):
            raise ValueError(f"Unknown activation {data['activation']!r}.")
        return MissingActivatingLoss(
            str(data["name"]), data["activation"], int(data["axis"]), bool(data["scores_only"])
        )
    if data["options"] is None:
        return _FUNCTIONS[data["name"]]
    loss = _CLASSES[data["name"]]()
    vars(loss).update({key: value for key, value in data["options"].items() if key in _OPTIONS})
    return loss
