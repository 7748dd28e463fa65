"""Whether a custom loss takes an output as class scores, as a focal loss does and a contrastive one does not.

The labels are classes in both cases, and an embedding may have as many values as there are classes. The loss's
gradient tells them apart.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.outputs import entries, head_outputs, head_targets
from learnkit._utils.tree import map_tensors
from learnkit.data import Category, Heads, Mask, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.engine.calls.loss_call import compute_loss, takes_scores
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.observed import observing, output_of
from learnkit.metrics import main_output
from learnkit.precision.audit.trace import Batch, Job
from learnkit.state import rng
from learnkit.state.modules import device_of

SUM_TOLERANCE = 1e-4  # Relative. fp32's rounding stays below it, and an embedding of 4,096 values gives about 1e-2.


def kind_under_loss(model: nn.Module, loss_func: Any, target: Target, sample: Callable[[], Batch]) -> Target:
    """`target`, with a plain `Target` for each head of classes whose output is not scores for them."""
    kinds = list(kinds_in(target))
    losses = [f or loss_func for f in target.losses_in(loss_func)] if isinstance(target, Heads) else [loss_func]
    unclear = [i for i, kind in enumerate(kinds) if type(kind) in (Category, Mask) and not _declares_outputs(losses[i])]
    if not unclear:
        return target
    names = target.names_with(loss_func) if isinstance(target, Heads) else None
    try:
        batch = sample()
        gradients = rng.repeatably(lambda: _gradients(model, loss_func, batch, names), device=device_of(model))
        for i, gradient, y in zip(range(len(kinds)), gradients, head_targets(batch[1]), strict=False):
            if i in unclear and gradient is not None and not _are_scores(gradient.cpu(), y.cpu(), kinds[i]):
                kinds[i] = Target(kinds[i].vocab, kinds[i].ignore_index)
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


@torch.inference_mode(False)
def _gradients(model: nn.Module, loss_func: Any, batch: Batch, names: list[str] | None) -> tuple[Tensor | None, ...]:
    """For each head, at random outputs from 0 to 1. At a trained model's own, they might round to zero."""
    others = (loss_func.to(device_of(model)),) if isinstance(loss_func, nn.Module) else ()
    job = Job(model, lambda xb, yb: ModelCall(model)(model, xb, yb), others=others, code=(loss_func,))
    with observing(job, training=False):
        xb, yb = map_tensors(Tensor.clone, batch)
        pred, generator = job.forward(xb, yb), torch.Generator().manual_seed(0)
        if names is None and "logits" in entries(pred):
            return ()
        outputs = [main_output(pred)] if names is None else head_outputs(pred, names)
        leaves = {t: torch.rand(t.shape, generator=generator, device="cpu").to(t).requires_grad_() for t in outputs}
        with torch.enable_grad():
            loss = compute_loss(loss_func, map_tensors(lambda t: leaves[t].clone() if t in leaves else t, pred), yb)
            if not loss.requires_grad:  # A triplet loss may find no triplet.
                return tuple(map(torch.zeros_like, outputs))
            return torch.autograd.grad(loss, [leaves[t] for t in outputs], allow_unused=True)


def _are_scores(gradient: Tensor, y: Tensor, kind: Target) -> bool:
    """Either the loss takes a softmax, or what lowers it is mainly a higher output for the label."""
    if gradient.numel() == y.numel() and (gradient.ndim < 2 or gradient.shape[kind.axis] == 1):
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
