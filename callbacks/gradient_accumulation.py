"""Accumulate the gradients of several batches for one optimizer step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.shards import local
from learnkit._utils.torch_private import scale_each
from learnkit._utils.tree import tensors
from learnkit.callbacks.mixing import unmixed_targets
from learnkit.data.batches import count_items
from learnkit.data.targets.losses import option_of
from learnkit.engine.calls.loss_call import counted_targets
from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.optimizers import refuse_closure


@dataclass
class _Window:
    """The batches since an optimizer's last step."""

    unit: Tensor | float  # The number of targets that gives a batch weight 1. Weights far from 1 could overflow fp16.
    total: Tensor | float = 0.0  # Of the batches' weights.


class GradientAccumulation(Callback):
    """Step once the batches since the last step hold `n_acc` samples, with the gradient of one batch of them all.

    Each batch is weighted by the number of targets that its loss counted. An epoch's last step may have fewer samples.
    """

    predictable = training_only = in_run_signature = weighs_batches = True

    def __init__(self, n_acc: int = 32) -> None:
        if not n_acc >= 1:
            raise ValueError(f"n_acc is the number of samples for each step, and must be at least 1, not {n_acc}.")
        self.n_acc = n_acc
        self._samples = 0
        self._weights: dict[str, Tensor | float] = {}  # Of this batch.
        self._windows: dict[str, _Window] = {}  # By the optimizer's name.

    def batches_per_step(self, bs: int) -> int:
        return math.ceil(self.n_acc / bs)

    def before_fit(self, run: Run) -> None:
        refuse_closure(run.opt, "accumulated")
        self._loss_func = run.loss_func  # Other callbacks may wrap it for a batch.
        self._loss_is_a_sum = option_of(run.loss_func, "reduction") == "sum"
        weight = option_of(run.loss_func, "weight")
        self._class_weight = float(weight.mean()) if isinstance(weight, Tensor) else 1.0

    def before_batch(self, run: Run) -> None:
        if not run.training:
            return
        rows, size = count_items(run.xb, run.yb), sum(y.numel() for y in tensors(run.yb[:1]))
        if run.world.size > 1:  # All ranks must step at the same batch, even if their batch sizes differ.
            rows, size = run.world.largest(torch.tensor([rows, size], device=run.device)).tolist()
        if not run.pending:
            self._samples, self._windows, self._full = 0, {}, (rows, size)
        self._rows, self._weights, run.will_step = rows, {}, self._samples + rows >= self.n_acc

    def before_backward(self, run: Run) -> None:
        if self._loss_is_a_sum:
            return
        xb, yb = run.whole_batch or (run.xb, run.yb)
        counted, name = counted_targets(self._loss_func, xb, unmixed_targets(run.loss_func, yb)), run.opt_name
        if name not in self._windows:
            rows, size = self._full
            self._windows[name] = _Window(size * self._class_weight if isinstance(counted, Tensor) else rows)
        self._weights[name] = counted / self._windows[name].unit
        run.loss_weight = run.loss_weight * self._weights[name]

    def after_backward(self, run: Run) -> None:
        self._samples, self._rows = self._samples + self._rows, 0
        window = self._windows.setdefault(run.opt_name, _Window(self._full[0]))
        window.total = window.total + self._weights.pop(run.opt_name, 0.0)

    def prepare_grads(self, run: Run) -> None:
        if self._loss_is_a_sum:
            return
        window = self._windows[run.opt_name]
        total = torch.as_tensor(window.total, device=run.device)
        if run.world.size > 1:
            total = torch.tensor(sum(run.world.gather(float(total))) / run.world.size, device=run.device)
        total = total.where(total > 0, 1.0)
        scale_each([local(p.grad) for p in run.params if p.grad is not None], 1 / total)
        window.unit, window.total = window.unit * total, 1.0  # A callback may still postpone the step.

    def after_step(self, run: Run) -> None:
        self._windows.pop(run.opt_name, None)
        if run.step == 1:  # Some optimizers show only now that they need a closure.
            refuse_closure(run.opt, "accumulated")

    def state_dict(self) -> dict[str, Any]:
        return {}  # Checkpoints are written between steps.
