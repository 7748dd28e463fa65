"""Launch fused Adam's kernels directly. Its own `step` spends most of its time on listing the tensors."""

from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from learnkit._utils.torch_private import add_each, fused_adam, step_unless
from learnkit.precision.by_hand import has_step_hooks

_grad, _kind = attrgetter("grad"), attrgetter("__class__", "layout", "dtype", "device")
_MOMENTS_AND_STEP: Any = itemgetter("exp_avg", "exp_avg_sq", "step")


def can_skip_on_device(opt: Optimizer) -> bool:
    """Whether a flag on the device can cancel its step. Fused SGD's momentum breaks if that is its first."""
    return type(opt) in (Adam, AdamW) and all(group["fused"] for group in opt.param_groups)


def launch(opt: Optimizer, skip_step: Tensor | None = None) -> list[Tensor] | None:
    """Do what `opt.step()` does, and return the step counts that went up. An unusual case is left, with None."""
    if not can_skip_on_device(opt) or "step" in vars(opt) or has_step_hooks(opt):  # A scheduler wraps `step`.
        return None
    state_of, groups, counts = dict(zip(map(id, opt.state), opt.state.values(), strict=True)).get, [], []
    for group in opt.param_groups:
        if params := [p for p in group["params"] if p.grad is not None]:
            grads, states = list(map(_grad, params)), list(map(state_of, map(id, params)))
            is_plain = not (group["amsgrad"] or group["differentiable"] or isinstance(group["lr"], Tensor))
            if not (is_plain and all(states) and set(map(_kind, grads)) == {_plain_kind(params[0].device)}):
                return None
            means, squares, steps = map(list, zip(*map(_MOMENTS_AND_STEP, states), strict=True))
            groups.append((group, params, grads, means, squares, steps))
            counts += steps
    with torch.no_grad():
        add_each(counts, 1)
        for tensors in groups:
            fused_adam(*tensors, skip_step)
    return counts


def launch_unless(opt: Optimizer, skip_step: Tensor) -> list[Tensor]:
    """A step that the device leaves out if `skip_step` is 1. The caller must then take 1 off the returned counts."""
    if (counts := launch(opt, skip_step)) is None:
        step_unless(opt, skip_step)
    return counts or []


def _plain_kind(device: torch.device) -> tuple[object, ...]:
    return Tensor, torch.strided, torch.float32, device
