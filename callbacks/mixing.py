"""What MixUp and CutMix share: pair each row with another, and score the prediction against both targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import count_rows, map_tensors, tensors
from learnkit.data.batches import to_device
from learnkit.data.targets.losses import loss_family
from learnkit.engine.calls.loss_call import loss_and_parts, takes_scores
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Callback, Run


class Mixing(Callback):
    """All rows of a batch share one ratio, which works with any loss. The draws come from torch's global RNG."""

    predictable = training_only = in_run_signature = True

    def __init__(self, alpha: float, p: float) -> None:
        if not (0 < alpha < float("inf") and 0 <= p <= 1):
            raise ValueError(f"alpha must be above 0 and p from 0 to 1, not {alpha} and {p}.")
        self.alpha, self.p = float(alpha), p

    def mix(self, run: Run, partners: Tensor, share: float) -> None:
        """Keep about `share` of each row, and take the rest from its partner."""
        raise NotImplementedError

    def before_fit(self, run: Run) -> None:
        if run.custom_step is not None:
            raise ValueError(
                f"{type(self).__name__} mixes targets through the Learner's loss, which a custom step need not use. "
                "Mix the batch in your step instead."
            )
        if isinstance(run.loss_func, ModelLoss):
            raise ValueError(
                f"{type(self).__name__} cannot mix a loss that the model computes itself. "
                "Pass loss_func=nn.CrossEntropyLoss(), or another, to the Learner."
            )

    def around_phase(self, run: Run) -> Iterator[None]:
        if not run.training:
            yield
            return
        self._loss_func = run.loss_func
        try:
            yield
        finally:
            run.loss_func = self._loss_func

    def before_batch(self, run: Run) -> None:
        if not run.training or torch.rand((), device="cpu") >= self.p:
            return
        rows = count_rows(run.xb)
        if run.yb and {y.shape[:1] for y in tensors(run.yb)} != {(rows,)}:
            raise ValueError(f"{type(self).__name__} needs targets that are tensors with a row for each item.")
        if any(t.layout != torch.strided and t.shape[:1] == (rows,) for t in tensors((run.xb, run.yb))):
            raise ValueError(f"{type(self).__name__} cannot mix the rows of a sparse tensor.")
        alpha = torch.tensor(self.alpha, dtype=torch.float64, device="cpu")
        share = float(torch.distributions.Beta(alpha, alpha).sample())
        self.mix(run, to_device((torch.randperm(rows, device="cpu"),), run.device)[0], share)

    def after_batch(self, run: Run) -> None:
        if run.training:
            run.loss_func = self._loss_func

    def state_dict(self) -> dict[str, Any]:
        return {}  # Its attributes are options, which a checkpoint must not overwrite.


def mix_targets(run: Run, partners: Tensor, share: float, is_mixed: Callable[[Tensor], bool] | None = None) -> None:
    """Blend regression targets. For other targets, append the partners' to `yb` and blend the two losses.

    is_mixed: true for targets that have been mixed already.
    """
    assert run.loss_func is not None
    if loss_family(run.loss_func) == "regression":
        run.yb = map_tensors(lambda y: share * y + (1 - share) * y[partners], run.yb)
    elif run.yb:
        run.yb += map_tensors(lambda y: y if is_mixed and is_mixed(y) else y[partners], run.yb)
        run.loss_func = MixedLoss(run.loss_func, share)


def unmixed_targets(loss_func: Any, yb: tuple[Any, ...]) -> tuple[Any, ...]:
    """`yb` without the partners' targets that `mix_targets` has appended."""
    while isinstance(loss_func, MixedLoss):
        loss_func, yb = loss_func.loss_func, yb[: len(yb) // 2]
    return yb


@dataclass
class MixedLoss:
    loss_func: Callable[..., Any]
    share: float

    @property
    def scores_only(self) -> bool:
        return takes_scores(self.loss_func)

    def __call__(self, pred: Any, *yb: Any) -> Any:
        halves = yb[: len(yb) // 2], yb[len(yb) // 2 :]
        own, other = (
            {"loss": total, **parts} for total, parts in (loss_and_parts(self.loss_func, pred, y) for y in halves)
        )
        mixed = {name: self.share * own[name] + (1 - self.share) * other[name] for name in own if name in other}
        return mixed if len(mixed) > 1 else mixed["loss"]

    def with_inner(self, change: Callable[..., Any], yb: tuple[Any, ...]) -> "MixedLoss":
        """The same mix of `change(loss_func, targets)`. The partners' targets are the same ones in another order."""
        return MixedLoss(change(self.loss_func, yb[: len(yb) // 2]), self.share)
