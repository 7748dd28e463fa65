"""Check that the parts of an export agree with each other, so that a fault shows at load and not in service."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.outputs import head_outputs
from learnkit.data import Category, Heads, MultiCategory, Normalize, Target
from learnkit.engine.calls.loss_call import takes_scores
from learnkit.export import fingerprint
from learnkit.export.on_cpu import cpu_dry_run
from learnkit.export.stored_loss import MissingActivatingLoss
from learnkit.metrics import main_output

LONGEST_SIDE = 4096  # One such image is 200 MB in fp32, and its first feature maps are gigabytes.
MOST_GROWTH = 4  # In pixels. Images are served somewhat larger than they were trained on, but not by more.


def check_image_sizes(description: Mapping[str, Any], preprocess_given: bool, model_given: bool) -> None:
    """A size is only a number in the file, and decides how much memory every prediction takes."""
    size = None if preprocess_given else (description["preprocess"] or {}).get("size")
    if not model_given and max((description["recipe"] or {}).get("size", [0])) > LONGEST_SIDE:
        raise ValueError(f"Its model is for images past the limit of {LONGEST_SIDE} a side. Pass model=")
    if size is None:
        return
    if max(size) > LONGEST_SIDE:
        raise ValueError(f"Its image size {size} is past the limit of {LONGEST_SIDE} a side. Pass preprocess=")
    if description["inputs"] and "tfms" not in description["not_stored"]:
        seen = description["inputs"][0]["shape"][-2:]
        if math.prod(size) > MOST_GROWTH * math.prod(seen):
            raise ValueError(f"Its image size is {size}, but its model took images of {seen}. Pass preprocess=")


def check_statistics(normalize: Any, description: Mapping[str, Any]) -> None:
    if isinstance(normalize, Normalize) and description["inputs"]:
        rows = {
            spec["key"] or i: torch.empty(2, *spec["shape"], device="meta", dtype=fingerprint.DTYPES[spec["dtype"]])
            for i, spec in enumerate(description["inputs"])
        }
        normalize.encode_inputs(tuple(rows.values()) if 0 in rows else rows)


def vocabulary_misfit(model: nn.Module, target: Target | None, loss: Any, about: Mapping[str, Any]) -> str | None:
    """How the outputs of a model in eval mode differ in number from the class names, if they do."""
    heads = zip(target, target.losses_in(loss), strict=True) if isinstance(target, Heads) else [(target, loss)]
    # Under a custom loss, the output may be an embedding.
    scored = {
        i: (kind, f)
        for i, (kind, f) in enumerate(heads)
        if isinstance(kind, (Category, MultiCategory)) and kind.vocab and (loss is None or takes_scores(f or loss))
    }
    if not (scored and about["inputs"]):
        return None
    try:
        with cpu_dry_run(model):
            pred = fingerprint.predict(model, about)
        outputs = head_outputs(pred, target.names_with(loss)) if isinstance(target, Heads) else [main_output(pred)]
        return next(filter(None, (_misfit(outputs[i], kind, f) for i, (kind, f) in scored.items())), None)
    except Exception:  # The model may refuse an input that is made up.
        return None


def _misfit(pred: Tensor, target: Target, loss: Any) -> str | None:
    axis = loss.axis if isinstance(loss, MissingActivatingLoss) else target.class_axis(loss)
    outputs, names = pred.shape[axis] if pred.ndim > 1 else 1, len(target.vocab or ())
    one_logit = isinstance(target, Category) and names == 2 and (outputs == 1 or pred.ndim == 3)
    if outputs == names or one_logit or outputs == target.ignore_index == names - 1:
        return None
    return f"the vocabulary has {names} names, but the model has {outputs} outputs"
