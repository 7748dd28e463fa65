"""What only running a model can tell about its own loss. These passes leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import map_tensors
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import losses_in, own_loss
from learnkit.precision.audit.trace import Batch, Job, traceless
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from learnkit.state import rng
from learnkit.state.modules import device_of, in_mode


def returns_loss(model: nn.Module, batch: Batch) -> bool:
    """A model may also take its targets only to compute scores with, as ArcFace and teacher forcing do."""
    with suppress(Exception):  # The first step will raise it again, where the user can see it.
        return bool(losses_in(_output(model, batch, training=True)))
    return False


def shifts_labels(model: nn.Module, batch: Batch) -> bool:
    """Whether the loss depends on every label but each row's first, as a causal language model's does."""
    xb, yb = batch
    if len(yb) != 1 or not isinstance(y := yb[0], Tensor) or y.is_floating_point() or y.ndim != 2 or y.shape[1] < 2:
        return False

    def loss_with_other_labels(columns: slice) -> Tensor:
        # Only labels that any model takes. On a GPU, one that it does not is a device-side assert.
        labels = torch.zeros_like(y)
        labels[:, columns] = y.max().clamp(min=1)
        return own_loss(_output(model, (xb, (labels,)), training=False)).nan_to_num()

    with suppress(Exception):
        plain, first, rest = map(loss_with_other_labels, (slice(0), slice(1), slice(1, None)))
        return bool(plain == first and plain != rest)
    return False


def _output(model: nn.Module, batch: Batch, training: bool) -> Any:
    job = Job(model, lambda xb, yb: ModelCall(model, own_loss=True)(model, xb, yb))

    def forward() -> Any:
        with _in_fp32(model, training), traceless(job):
            return job.forward(*map_tensors(Tensor.clone, batch))

    return rng.repeatably(forward, device=device_of(model))


@contextmanager
def _in_fp32(model: nn.Module, training: bool) -> Iterator[None]:
    with weight_mode(model, WeightMode.REFERENCE), in_mode(model, training), torch.no_grad():
        yield
