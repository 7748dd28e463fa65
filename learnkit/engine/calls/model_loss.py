"""The loss that a model works out itself: one number, or several by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from learnkit._utils.outputs import WithLoss, entries


@dataclass(frozen=True)
class ModelLoss:
    """shifts: the model scores each token against the next label, so that a row's first label does not count."""

    shifts: bool = False
    __name__ = "own_loss"  # Saved files know it by this.
    scores_only = True

    def __call__(self, pred: Any, *yb: Any) -> Tensor:
        return total_and_parts(self.parts(pred, yb))[0]

    def parts(self, pred: Any, yb: tuple[Any, ...]) -> dict[str, Tensor]:
        if found := losses_in(pred):
            return found
        if yb:
            raise ValueError(
                "The model was handed the batch's targets but returned no `loss`. Pass loss_func= to the Learner."
            )
        raise ValueError(
            "The batches have no target, and the model returned no loss. Have it return one number or a dict of "
            "losses, or pass loss_func=f(pred) to the Learner. To reconstruct the input, make that the target too."
        )


own_loss = ModelLoss()


def losses_in(pred: Any) -> dict[str, Tensor]:
    """The scalars in a model's output, by name. One that has no name is the `loss`."""
    if isinstance(pred, WithLoss):
        return losses_in(pred.loss)
    found = entries(pred)
    if isinstance(found.get("loss"), Mapping):
        return losses_in(found["loss"])
    if hasattr(pred, "loss"):
        found["loss"] = pred.loss
    if "loss" in found and not _is_scalar(found["loss"]):
        return {}
    scalars = {key: t for key, t in found.items() if _is_scalar(t) and key != "logits"}
    unnamed = [t for key, t in scalars.items() if isinstance(key, int)]
    return {"loss": unnamed[0]} if unnamed else {str(key): t for key, t in scalars.items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


def total_and_parts(losses: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The entry that is named as the total, or else the sum of them all; and the others, detached."""
    first, *others = losses.values()
    key = next((key for key in ("loss", "total", "total_loss", "loss_total") if key in losses), None)
    total = sum(others, first) if key is None else losses[key]
    return total, {name: part.detach() for name, part in losses.items() if name != key}
