"""What only running a model or a loss can tell. These passes leave no trace."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.tree import map_tensors
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import losses_in
from learnkit.precision.audit.trace import Batch, Job, traceless
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from learnkit.state import rng
from learnkit.state.modules import device_of, in_mode


def returns_loss(model: nn.Module, batch: Batch) -> bool:
    """A model may also take its targets only to compute scores with, as ArcFace and teacher forcing do."""
    with suppress(Exception):  # The first step will raise it again, where the user can see it.
        return bool(losses_in(output_of(ModelCall(model, own_loss=True), batch, training=True)))
    return False


def shifts_labels(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's loss scores every label but each row's first, as a causal language model's does."""
    yb = batch[1]
    if len(yb) != 1 or not isinstance(y := yb[0], Tensor) or y.is_floating_point() or y.ndim != 2 or y.shape[1] < 2:
        return False
    shifted = y[:, 1:].flatten(), F.pad(y[:, 1:], (0, 1), value=-100).flatten()
    with suppress(Exception), _ScoredLabels() as scored:
        output_of(ModelCall(model, own_loss=True), batch, training=False)
    return any(labels.flatten().equal(form) for labels in scored.labels for form in shifted)


class _ScoredLabels(TorchFunctionMode):
    """Collects the labels that torch's class losses are given."""

    def __init__(self) -> None:
        self.labels: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            self.labels.append(args[1])
        return func(*args, **(kwargs or {}))


class Probabilities(TorchFunctionMode):
    """Notes the results of each softmax and sigmoid, without keeping them alive."""

    def __init__(self) -> None:
        self._results: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("softmax", "sigmoid"):
            self._results.append(weakref.ref(result))
        return result

    def hold(self, t: Tensor) -> bool:
        """Whether `t` is one of those results, or a view of one."""
        alive = (result for ref in self._results if (result := ref()) is not None)
        return any(result.untyped_storage() is t.untyped_storage() for result in alive)


@contextmanager
def observing(job: Job, training: bool) -> Iterator[None]:
    """In fp32 and without gradients. A bad label is left for the first step to report."""
    reference = weight_mode(job.model, WeightMode.REFERENCE)
    with reference, in_mode(job.model, training), torch.no_grad(), traceless(job), AssertGuard():
        yield


def output_of(call: ModelCall, batch: Batch, training: bool) -> Any:
    model = call.model
    job = Job(model, lambda xb, yb: call(model, xb, yb))

    def forward() -> Any:
        with observing(job, training):
            return job.forward(*map_tensors(Tensor.clone, batch))

    return rng.repeatably(forward, device=device_of(model))
