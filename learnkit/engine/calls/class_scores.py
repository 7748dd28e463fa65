"""Whether a custom loss takes an output as class scores, as a focal loss does and a contrastive one does not.

The labels are classes in both cases, and an embedding may have as many values as there are classes. The loss's
gradient tells them apart.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.outputs import entries, head_outputs, head_targets
from learnkit._utils.tree import map_tensors
from learnkit.data import Category, Heads, Mask, MultiCategory, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.engine.calls.loss_call import compute_loss, takes_scores
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.observed import Probabilities, observing, output_of
from learnkit.metrics import main_output
from learnkit.precision.audit.trace import Batch, Job
from learnkit.state import rng
from learnkit.state.modules import device_of

SUM_TOLERANCE = 1e-4  # Relative. fp32's rounding stays below it, and an embedding of 4,096 values gives about 1e-2.
_OF_CLASSES = (Category, Mask, MultiCategory)


def kind_under_loss(model: nn.Module, loss_func: Any, target: Target, sample: Callable[[], Batch]) -> Target:
    """`target`, with no activation for each head of classes whose output is not logits for them."""
    kinds = list(kinds_in(target))
    losses = [f or loss_func for f in target.losses_in(loss_func)] if isinstance(target, Heads) else [loss_func]
    unclear = [i for i, kind in enumerate(kinds) if type(kind) in _OF_CLASSES and not _declares_outputs(losses[i])]
    if not unclear:
        return target
    names = target.names_with(loss_func) if isinstance(target, Heads) else None
    try:
        xb, yb = sample()
        labels = {y for i, y in enumerate(head_targets(yb)) if i in unclear}
        yb = map_tensors(lambda y: _with_two_classes(y) if y in labels else y, yb)
        trials = rng.repeatably(lambda: _try_loss(model, loss_func, (xb, yb), names), device=device_of(model))
        for i, (gradient, is_activated), y in zip(range(len(kinds)), trials, head_targets(yb), strict=False):
            if i not in unclear or gradient is None:
                continue
            if type(kinds[i]) is not MultiCategory and not _are_scores(gradient.cpu(), y.cpu(), kinds[i]):
                kinds[i] = Target(kinds[i].vocab, kinds[i].ignore_index)
            elif is_activated:
                kinds[i] = kinds[i].of_probabilities()
    except Exception as error:  # The model or the loss may run only with a callback, or in a custom step.
        say(
            f"The outputs are taken as class scores, since the loss could not be tried on them ({error!r:.200}). "
            "To declare what they are, give the loss an activation(pred) method."
        )
    return target.with_kinds(kinds) if isinstance(target, Heads) else kinds[0]


def kind_by_width(call: ModelCall, target: Target, sample: Callable[[], Batch]) -> Target:
    """For a loss that is hidden in the model or in a step: a row of outputs that does not fit the classes is plain."""
    if type(target) is not Category or not target.vocab or hasattr(call.model, "config"):  # Hugging Face gives logits.
        return target
    with suppress(Exception):  # Predicting will raise it again, where the user can see it.
        pred, n = output_of(call, sample(), training=False), len(target.vocab)
        output, widths = main_output(pred), (1, n - 1, n)  # An ignored last class needs no output.
        if "logits" not in entries(pred) and output.ndim == 2 and output.shape[1] not in widths:
            return Target(target.vocab, target.ignore_index)
    return target


def _declares_outputs(loss_func: Any) -> bool:
    return takes_scores(loss_func) or callable(getattr(loss_func, "activation", None))


def _with_two_classes(y: Tensor) -> Tensor:
    """Data may be sorted by class, and on one class a loss such as soft F1 has no gradient."""
    if y.min() != y.max():
        return y
    return (torch.arange(y.numel(), device="cpu") // 2 % 2).view(y.shape).to(y)


@torch.inference_mode(False)
def _try_loss(
    model: nn.Module, loss_func: Any, batch: Batch, names: list[str] | None
) -> list[tuple[Tensor | None, bool]]:
    """For each head, the loss's gradient and whether the model ends in an activation.

    The gradient is at random outputs from 0 to 1. At a trained model's own, it might round to zero.
    """
    others = (loss_func.to(device_of(model)),) if isinstance(loss_func, nn.Module) else ()
    job = Job(model, lambda xb, yb: ModelCall(model)(model, xb, yb), others=others, code=(loss_func,))
    with observing(job, training=False):
        xb, yb = map_tensors(Tensor.clone, batch)
        with Probabilities() as probabilities:
            pred = job.forward(xb, yb)
        if names is None and "logits" in entries(pred):
            return []
        outputs = [main_output(pred)] if names is None else head_outputs(pred, names)
        generator = torch.Generator().manual_seed(0)
        leaves = {t: torch.rand(t.shape, generator=generator, device="cpu").to(t).requires_grad_() for t in outputs}
        gradients: Sequence[Tensor | None] = [torch.zeros_like(t) for t in outputs]
        with torch.enable_grad():
            loss = compute_loss(loss_func, map_tensors(lambda t: leaves[t].clone() if t in leaves else t, pred), yb)
            if loss.requires_grad:  # A triplet loss may find no triplet.
                gradients = torch.autograd.grad(loss, [leaves[t] for t in outputs], allow_unused=True)
        return list(zip(gradients, map(probabilities.hold, outputs), strict=True))


def _are_scores(gradient: Tensor, y: Tensor, kind: Target) -> bool:
    """Either the loss takes a softmax, or what lowers it is mainly a higher output for the label."""
    if gradient.numel() == y.numel() and (gradient.ndim < 2 or gradient.shape[kind.axis] == 1):
        if ((y > 1) & (y != kind.ignore_index)).any():  # Counts or ratings.
            return False
        return _favours_labels(torch.stack([-gradient, gradient], -1).reshape(-1, 2), y.flatten().round(), kind)
    # The loss may have the classes on either axis, whatever the kind says.
    by_axis = [gradient.movedim(axis, -1).flatten(0, -2) for axis in {1, gradient.ndim - 1}]
    # A softmax ignores a shift of all of a row's scores, so their gradients sum to zero.
    if any(rows.sum(1).abs().sum() < SUM_TOLERANCE * rows.abs().sum() for rows in by_axis):
        return True
    labels = y.argmax(kind.axis) if y.shape == gradient.shape else y
    return any(_favours_labels(rows, labels.flatten(), kind) for rows in by_axis if len(rows) == labels.numel())


def _favours_labels(gradients: Tensor, labels: Tensor, kind: Target) -> bool:
    """Whether most of the descent is at the labels' own outputs. True if every label is ignored."""
    n_classes, counted = gradients.shape[1], labels != kind.ignore_index
    descent, is_label = (-gradients[counted]).clamp(min=0), labels[counted, None] == torch.arange(n_classes)
    by_chance = 1 / n_classes
    return not counted.any() or bool(descent[is_label].sum() > (1 + by_chance) / 2 * descent.sum())
