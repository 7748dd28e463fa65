"""Let any optimizer train a half model, whenever it was made and whoever steps it."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from learnkit._utils.errors import NonFiniteError
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import hide_from_compiler, step_hooks
from learnkit._utils.tree import HALVES
from learnkit.precision.record import OWNER, begin_training, checked_owners
from learnkit.precision.scaling.gradients import any_not_finite

_prepared: WeakSet[Optimizer] = WeakSet()


@cache
def watch_optimizers() -> None:
    """From the first switch on. The hook leaves optimizers of other models alone."""
    register_optimizer_step_pre_hook(_before_step)


def has_step_hooks(opt: Optimizer) -> bool:
    """Other than the one of this module."""
    return any(hook is not _before_step for hook in step_hooks(opt))


def prepare(opt: Optimizer) -> None:
    """Keep the optimizer's state in fp32: torch gives it the dtype that the weights have when it is made or loaded."""
    if opt in _prepared:
        return
    for p, state in opt.state.items():
        rounded = [key for key, t in state.items() if _is_half(t)] if OWNER in getattr(p, "__dict__", ()) else []
        if any(state[key].dtype == torch.float16 for key in rounded) and state.get("step", 0) > 0:
            raise ValueError(
                f"This {type(opt).__name__}'s state was rounded to fp16, which loses its small values. Load it again, "
                "inside `with learnkit.precision.exact_weights(model):`."
            )
        for key in rounded:
            state[key] = state[key].float()
    opt.register_load_state_dict_pre_hook(_hold_masters)
    _prepared.add(opt)


def _is_half(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in HALVES


def _hold_masters(opt: Optimizer, *call: Any) -> None:
    for owner in {vars(p)[OWNER] for p in params_of(opt) if _is_half_but_trained(p)}:
        begin_training(owner)


def _is_half_but_trained(p: Tensor) -> bool:
    grad = p.grad
    return (
        bool(vars(p).get(OWNER))
        and p.requires_grad
        and (p.dtype in HALVES or (grad is not None and grad.dtype in HALVES))
    )


def has_checked_gradients(opt: Optimizer) -> bool:
    """Whether the gradients of its half models, if it has any, all come from learnkit's own backward passes."""
    return _owners(opt) - {0} <= checked_owners


def _owners(opt: Optimizer) -> set[int]:
    return {p.__dict__[OWNER] for group in opt.param_groups for p in group["params"] if OWNER in p.__dict__}


@hide_from_compiler
def _before_step(opt: Optimizer, *call: Any) -> None:
    if not _owners(opt):
        return
    prepare(opt)
    if has_checked_gradients(opt):
        return
    _hold_masters(opt)
    grads = [p.grad for p in params_of(opt) if p.grad is not None]
    # torch's GradScaler sets `found_inf` on a fused optimizer, which then skips the step itself.
    if grads and not hasattr(opt, "found_inf") and any_not_finite(grads, grads[0].device):
        opt.zero_grad()
        raise NonFiniteError(
            "The half-precision gradients are not finite, so no step was taken. Train with learn.fit, or let "
            "learnkit.precision.MixedTraining scale the loss in your own loop."
        )
