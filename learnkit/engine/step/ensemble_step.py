"""The step for an ensemble in one model, whose members each train on their own loss."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.torch_private import version
from learnkit._utils.tree import count_rows, map_tensors, tensors
from learnkit.data.targets.losses import loss_family, option_of
from learnkit.engine.step.step import Step


class EnsembleStep(Step):
    """For a model that declares `takes_per_member`. With `per_member=True`, its outputs are `(members, rows, ...)`.

    Callbacks get the members' mean as `run.pred`, as does any other caller of the model. If one edits that, the loss
    is of the edited mean.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.net = partial(self.net, per_member=True)
        self.members: Any = None  # The latest outputs, until their loss is computed.
        self.mean: Any = None

    def _call_model(self) -> Any:
        self.members = super()._call_model()
        self.mean = map_tensors(_mean_of_members, self.members)
        return self.mean

    def compute_loss(self, pred: Any) -> Tensor:
        run, yb, members, loss_of = self.run, self.run.yb, self.members, super().compute_loss
        is_unedited, self.members, self.mean = pred is self.mean, None, None
        if not (run.training and run.model.training and is_unedited) or any(map(version, tensors(pred))):
            return loss_of(pred)
        count = count_rows(members)
        if not self._is_mean_over_rows():
            return torch.stack([loss_of(map_tensors(itemgetter(i), members)) for i in range(count)]).mean()
        try:
            run.yb = map_tensors(lambda y: torch.cat([y] * count), yb)
            return loss_of(map_tensors(lambda t: t.flatten(0, 1), members))
        finally:
            run.yb = yb

    def _is_mean_over_rows(self) -> bool:
        """If so, one call on the rows of all members gives the mean of their losses."""
        run = self.run
        losses = getattr(run.loss_func, "losses", [run.loss_func])
        is_plain = run.independent_rows and run.whole_batch is None
        return is_plain and all(loss_family(loss) and option_of(loss, "reduction") != "sum" for loss in losses)


def _mean_of_members(outputs: Tensor) -> Tensor:
    """A plain sum would lose digits of a target with a large offset, such as a timestamp."""
    first = outputs[0].detach()
    return first + (outputs - first).mean(0)
