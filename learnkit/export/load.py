"""`load_learner`: an export as a Learner again. Names in the file are only ever looked up in fixed tables."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import plain_name, uncompiled
from learnkit.data import Normalize, Target
from learnkit.data.setting import Transform
from learnkit.export import ExportError, applications, container, stored_weights
from learnkit.export.contents import undone_on_error
from learnkit.export.stored_data import loaded_data, stored_parts
from learnkit.export.stored_loss import loss_from_json
from learnkit.learner import Learner
from learnkit.precision import Precision, exact_weights, set_pins, set_precision
from learnkit.precision.convert import DTYPES, INPUT, LAYOUT

_NONE = type(None)
_FIELDS: dict[str, type | tuple[type, ...]] = {
    **{"model": str, "recipe": (dict, _NONE), "precision": str, "pins": dict, "tensors": dict, "not_stored": dict},
    **{"inputs": (list, _NONE), "fingerprint": (list, _NONE), "small_fingerprint": bool},
}


@torch.inference_mode(False)
def load_learner(
    file: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str = "cpu",
    precision: Precision | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    tfms: Transform | Iterable[Transform] | None = None,
    normalize: Normalize | None = None,
    target: Target | None = None,
    loss_func: Callable[..., Tensor] | None = None,
    check: bool = True,
    **options: Any,
) -> Learner:
    """Read a file that `learn.export` wrote. No code in it is run, and nothing is downloaded.

        learn = load_learner("model.safetensors", model=Net())
        label, index, probs = learn.predict(item)

    model: a new instance of your own class, which gets the weights. Models that learnkit built need none.
    precision: None is fp32 on a CPU, where that is quickest, and the file's precision on a GPU.
    preprocess, tfms, normalize, target, loss_func: for what `export` named as not stored, or to replace what was.
    check: refuse a model that takes the weights but computes something else than the exported one did.
    Other arguments, such as `metrics` and `cbs`, go to `Learner`.
    """
    path, device = Path(file).expanduser(), torch.device(device)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an instance of torch.nn.Module, such as model=Net(), not {model!r}.")
    if precision not in (None, *DTYPES):
        raise ValueError(f"precision must be None or one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")
    stored, text = container.read(path)
    with _reading(path):
        description = _checked(json.loads(text))
        state, parts = stored_weights.unpack(stored, description["tensors"]), stored_parts(description)
        loss = loss_from_json(description["loss"])
    given = {"preprocess": preprocess, "tfms": tfms, "normalize": normalize, "target": target}
    dls = loaded_data(description, parts | {key: part for key, part in given.items() if part is not None})
    kind = Learner
    if model is None:
        model = _rebuilt(path, description, state, check)
        from learnkit.vision.learners import TimmLearner, encoder_groups

        kind, options = TimmLearner, {"splitter": encoder_groups, **options}
    else:
        if any(not nn.parameter.is_lazy(p) and p.is_inference() for p in model.parameters()):
            model = copy.deepcopy(model)  # Weights made in inference mode could be neither switched nor trained.
        _into_own_model(path, description, state, uncompiled(model), check)
    plain = uncompiled(model)
    set_precision(plain, "fp32")
    names, pins = [INPUT, LAYOUT, *dict(plain.named_modules())], description["pins"]
    set_pins(plain, {name: pins[plain_name(name)] for name in names if plain_name(name) in pins})
    learn = kind(dls, model, loss if loss_func is None else loss_func, device=device, **options)
    precision = precision or ("fp32" if device.type == "cpu" else description["precision"])
    return learn.to_fp16() if precision == "fp16" else learn.to_bf16() if precision == "bf16" else learn


def _checked(description: dict[str, Any]) -> dict[str, Any]:
    for key, kind in _FIELDS.items():
        if not isinstance(description[key], kind):
            raise TypeError(f"Its {key} is a {type(description[key]).__name__}.")
    texts, numbers = description["pins"].values(), description["fingerprint"] or ()
    plain = all(type(text) is str for text in texts) and all(type(number) is float for number in numbers)
    if description["precision"] not in DTYPES or not plain:
        raise ValueError("Its precision, pins or fingerprint are of an unknown kind.")
    return description


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise ExportError(
            f"{path} describes a learner that this version of learnkit cannot build ({type(error).__name__}: "
            f"{str(error)[:300]}). Update learnkit, or export it again."
        ) from error


def _rebuilt(path: Path, description: dict[str, Any], state: Mapping[str, Any], check: bool) -> nn.Module:
    if description["recipe"] is None:
        raise ValueError(
            f"{path} holds the weights of a {description['model'][:100]}, but no code. Build that model as it was "
            "built for training, and pass it: load_learner(file, model=...)."
        )
    with _reading(path):
        model = applications.build(description["recipe"], state)
        found = stored_weights.restore(model, state, description | {"small_fingerprint": True}, check)
    if found:
        raise ExportError(
            f"The model that {path} describes is not the one that was exported: {found}. "
            "Use the versions of learnkit and timm that it was exported with, or pass the model as model=."
        )
    return model


def _into_own_model(
    path: Path, description: dict[str, Any], state: Mapping[str, Any], model: nn.Module, check: bool
) -> None:
    with exact_weights(model), undone_on_error(model):
        if found := stored_weights.restore(model, state, description, check):
            hint = " If that is meant, pass check=False." if found.startswith("on a test input") else ""
            raise ValueError(
                f"This {type(model).__name__} is not the {description['model'][:100]} that was exported to {path}: "
                f"{found}. Build the model as it was built for training.{hint}"
            )
