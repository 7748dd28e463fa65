"""The loss and the kind of target: as the user gave them, or else worked out from the model and the data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import cast_floats
from learnkit.data import DataLoaders, Target
from learnkit.data.batches import inputs_and_targets
from learnkit.engine.loss_call import ignoring, own_loss, takes_scores
from learnkit.engine.model_call import ModelCall
from learnkit.metrics import main_output
from learnkit.precision.switch import exact_dtype

LossFunc = Callable[..., Tensor]


class Objective:
    """Each answer reads the data once. A Learner makes a new one when its model, data or loss is replaced."""

    def __init__(self, model: nn.Module, dls: DataLoaders, given_loss: LossFunc | None) -> None:
        self.model, self.dls, self.given_loss = model, dls, given_loss

    @cached_property
    def loss_func(self) -> LossFunc:
        """The one that was given; or else the model's own, or the usual one for the data's kind of target."""
        if self.given_loss is not None:
            return self.given_loss
        return own_loss if self._has_own_loss else self.target.loss()

    @property
    def target(self) -> Target:
        """Raises, and says what to pass, if neither the data nor the loss tells."""
        return self.dls.target or self._inferred_target

    @property
    def known_target(self) -> Target:
        """`target`, or one that leaves predictions as they are."""
        return self.dls.target or self._inferred_or_plain_target

    @property
    def known_loss(self) -> LossFunc | None:
        """`loss_func`, or None if it cannot be told. Predicting needs it only for its activation."""
        with suppress(ValueError):
            return self.loss_func
        return None

    @cached_property
    def call(self) -> ModelCall:
        return ModelCall(self.model, self.known_loss is own_loss)

    def for_scoring(self, device: torch.device) -> tuple[LossFunc, int | None]:
        """The loss, on `device` and leaving out the data's ignored class; and the class that metrics leave out."""
        loss_func, ignored = self.loss_func, self.known_target.ignore_index
        if isinstance(loss_func, nn.Module):
            loss_func.to(device)
        if self.dls.target is not None:
            loss_func = ignoring(loss_func, self.dls.target.ignore_index)
        return loss_func, getattr(loss_func, "ignore_index", None) if ignored == -100 else ignored

    def activation(self) -> Callable[[Any], Any]:
        """From the model's output to predictions. A loss of the user's own gets it whole, and so does the user."""
        target, loss_func = self.known_target, self.known_loss
        return lambda pred: target.activate(main_output(pred) if takes_scores(loss_func) else pred, loss_func)

    def sample(self, rows: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The inputs and targets of the first training items."""
        train = self.dls.train
        return inputs_and_targets(cast_floats(train.first(rows), exact_dtype(self.model)), train.labelled)

    @cached_property
    def _inferred_target(self) -> Target:
        return self.dls.target_for(own_loss if self.given_loss is None and self._has_own_loss else self.given_loss)

    @cached_property
    def _inferred_or_plain_target(self) -> Target:
        with suppress(ValueError):
            return self._inferred_target
        return Target()

    @cached_property
    def _has_own_loss(self) -> bool:
        if not self.dls.has_data:
            return False
        xb, yb = self.sample(1)
        by_name = len(xb) == 1 and isinstance(xb[0], Mapping)
        return by_name and (not yb or ModelCall(self.model).target_argument is not None)
