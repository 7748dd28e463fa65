"""From an export to a Learner that predicts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from learnkit._utils.notices import say
from learnkit.data import Normalize
from learnkit.data.setting import Transform
from learnkit.data.targets.heads import Kinds
from learnkit.engine.calls.objective import LossFunc
from learnkit.export.load import read_export
from learnkit.learner import Learner
from learnkit.precision import Precision


def load_learner(
    file: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str = "cpu",
    precision: Precision | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    tfms: Transform | Iterable[Transform] | None = None,
    normalize: Normalize | None = None,
    target: Kinds | None = None,
    loss_func: LossFunc | None = None,
    check: bool = True,
    **options: Any,
) -> Learner:
    """Read a file that `learn.export` wrote. No code in it is run, and nothing is downloaded.

        learn = load_learner("model.safetensors", model=Net())
        label, index, probs = learn.predict(item)

    model: a new instance of your own class, which gets the weights. Models that learnkit built need none.
    precision: None is the file's on a GPU or for a `model` that is in it already, and else fp32.
    preprocess, tfms, normalize, target, loss_func: for what `export` named as not stored, or to replace what was.
    check: refuse a model that computes something else than the exported one did, or whose classes do not fit.
    Other arguments, such as `metrics` and `cbs`, go to `Learner`.
    """
    given = {"preprocess": preprocess, "tfms": tfms, "normalize": normalize, "target": target}
    found = read_export(Path(file).expanduser(), model, torch.device(device), precision, given, check)
    make = Learner if found.application is None else found.application.make_learner
    with torch.inference_mode(False):
        learn: Learner = make(
            found.dls, found.model, found.loss_func if loss_func is None else loss_func, device=device, **options
        )
    learn.dls.bind_normalization(learn.dls.normalize)
    if missing := [name for name in found.callbacks if name not in {type(cb).__name__ for cb in learn.cbs}]:
        say(f"{file} predicted with the callback {', '.join(missing)}. If that changes predictions, pass it as cbs=.")
    return learn
