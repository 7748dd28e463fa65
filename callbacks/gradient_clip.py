"""Clip gradients by their norm."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from learnkit._utils import shards
from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.optimizers import refuse_closure


@dataclass(eq=False)
class GradientClip(Callback):
    """Shrink the gradients so that their joint norm is at most `max_norm`."""

    predictable = in_run_signature = True

    max_norm: float = 1.0
    norm_type: float = 2.0

    def __post_init__(self) -> None:
        if not (self.max_norm > 0 and self.norm_type > 0):
            raise ValueError(f"max_norm and norm_type must be above 0, not {self.max_norm} and {self.norm_type}.")

    def before_fit(self, run: Run) -> None:
        refuse_closure(run.opt, "clipped")

    def before_step(self, run: Run) -> None:
        if run.step == 1:  # Some optimizers show only at their first step that they need a closure.
            refuse_closure(run.opt, "clipped")
        params = run.params
        clip_grads_with_norm_(params, self.max_norm, gradient_norm(params, self.norm_type))

    def state_dict(self) -> dict[str, float]:
        return {}  # Its attributes are options, which a checkpoint must not overwrite.


def gradient_norm(params: list[Tensor], norm_type: float) -> Tensor:
    grads = [p.grad for p in params if p.grad is not None]
    if norm_type == math.inf and any(map(shards.is_shard, grads)):
        return shards.largest(grads)
    return get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads], norm_type)
