"""The loss and the kind of target: as the user gave them, or else worked out from the model and the data."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.outputs import head_targets
from learnkit._utils.tree import cast_floats
from learnkit.data import DataLoaders, Heads, HeadsLoss, Target
from learnkit.data.batches import is_graph
from learnkit.engine.calls.activation import Activation
from learnkit.engine.calls.class_scores import kind_by_width, kind_under_loss
from learnkit.engine.calls.loss_call import ignoring
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import ModelLoss, own_loss
from learnkit.engine.calls.observed import returns_loss, shifts_labels
from learnkit.state.modules import exact_dtype, has_forward

LossFunc = Callable[..., Tensor]


class Objective:
    """Each answer reads the data once. A Learner makes a new one when its model, data or loss is replaced."""

    def __init__(self, model: nn.Module, dls: DataLoaders, given_loss: LossFunc | None) -> None:
        self.model, self.dls, self.given_loss = model, dls, given_loss
        self.has_custom_step = False
        self._mentioned: set[str] = set()
        self._observed_kind: tuple[Target, Target] | None = None

    @cached_property
    def loss_func(self) -> LossFunc:
        """The one that was given; or else the model's own, or the usual one for the data's kind of target."""
        if self.given_loss is not None:
            return self.given_loss
        return own_loss if self._has_own_loss else self.target.loss()

    @property
    def target(self) -> Target:
        """Raises, and says what to pass, if neither the data nor the loss tells."""
        return self.dls.settled_target or self._inferred_target

    @property
    def known_target(self) -> Target:
        """`target`, or one that leaves predictions as they are."""
        return self.dls.settled_target or self._inferred_or_plain_target

    @property
    def output_kind(self) -> Target:
        """`known_target`, but plain where the labels are classes and the outputs are not scores for them."""
        target = self.known_target
        if not self.dls.has_data or not (self.given_loss is not None or self.has_custom_step or self.call.own_loss):
            return target
        if self._observed_kind is None or self._observed_kind[0] is not target:  # `dls.target` can be assigned.
            if self.given_loss is None:
                self._observed_kind = target, kind_by_width(self.for_predictions().call, target, self.sample)
            else:
                self._observed_kind = target, kind_under_loss(self.model, self.given_loss, target, self.sample)
        return self._observed_kind[1]

    @property
    def output_loss(self) -> LossFunc | None:
        """`known_loss`, unless it is only the usual one for the labels, and a custom step makes other outputs."""
        is_usual = self.given_loss is None and not self.call.own_loss
        return None if is_usual and self.output_kind is not self.known_target else self.known_loss

    @property
    def known_loss(self) -> LossFunc | None:
        """`loss_func`, or None if it cannot be told. Predicting needs it only for its activation."""
        with suppress(ValueError):
            return self.loss_func
        return None

    @property
    def settled_loss(self) -> LossFunc | None:
        """`loss_func`, if that takes no look at the data."""
        return vars(self).get("loss_func", self.given_loss)

    @cached_property
    def call(self) -> ModelCall:
        return ModelCall(self.model, isinstance(self.known_loss, ModelLoss))

    @cached_property
    def has_loss(self) -> bool:
        """A step function needs none, and the model of data with no target is only presumed to return one."""
        presumed = self.given_loss is None and self.call.own_loss
        return returns_loss(self.model, self.sample()) if presumed else self.known_loss is not None

    def for_predictions(self) -> "Objective":
        """The same, but a model is not asked for its own loss, which it may give in place of its predictions."""
        if not self.call.own_loss:
            return self
        objective = copy.copy(self)
        objective.call = ModelCall(self.model, own_loss=True, predicting=True)
        return objective

    def for_scoring(self, device: torch.device) -> tuple[LossFunc, int | None]:
        """The loss, on `device` and leaving out the data's ignored class; and the class that metrics leave out."""
        loss_func, ignored, given = self.loss_func, self.known_target.ignore_index, self.dls.target
        if isinstance(loss_func, nn.Module):
            loss_func.to(device)
        if loss_func is own_loss and self._shifts_labels:
            loss_func = ModelLoss(shifts=True)
        elif (
            isinstance(given, Heads) and isinstance(loss_func, HeadsLoss) and len(given.kinds) == len(loss_func.losses)
        ):
            loss_func = copy.copy(loss_func)
            loss_func.losses = [ignoring(f, kind.ignore_index) for f, kind in zip(loss_func.losses, given, strict=True)]
        elif given is not None:
            loss_func = ignoring(loss_func, given.ignore_index)
        return loss_func, getattr(loss_func, "ignore_index", None) if ignored == -100 else ignored

    def activation(self) -> Activation:
        """From the model's output to predictions."""
        return Activation(self.output_kind, self.output_loss, self._say_once)

    def sample(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The inputs and targets of the first training batch."""
        train = self.dls.train
        return train.inputs_and_targets(cast_floats(train.first(), exact_dtype(self.model)))

    def _say_once(self, message: str) -> None:
        if message not in self._mentioned:
            self._mentioned.add(message)
            say(message)

    @cached_property
    def _inferred_target(self) -> Target:
        return self.dls.target_for(own_loss if self.given_loss is None and self._has_own_loss else self.given_loss)

    @cached_property
    def _inferred_or_plain_target(self) -> Target:
        with suppress(ValueError):
            return self._inferred_target
        return self.dls.target or Target()

    @cached_property
    def _has_own_loss(self) -> bool:
        if not (self.dls.has_data and has_forward(self.model)):
            return False
        (xb, yb), call = self.sample(), ModelCall(self.model, own_loss=True)
        if not yb:
            return True
        if len(xb) == 1 and isinstance(xb[0], Mapping):
            return call.target_argument is not None
        if is_graph(xb[0]):  # It holds its target.
            return returns_loss(self.model, (xb, yb))
        has_usual_loss = any(isinstance(y, Tensor) for y in head_targets(yb))
        return call.takes_targets(len(xb)) and (not has_usual_loss or returns_loss(self.model, (xb, yb)))

    @cached_property
    def _shifts_labels(self) -> bool:
        return self.dls.has_data and shifts_labels(self.model, self.sample())
