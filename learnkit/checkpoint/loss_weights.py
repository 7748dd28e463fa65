"""The parameters that a loss has trained, which belong with the model's weights even in a file with no optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from learnkit._utils.notices import say
from learnkit.engine.events import Callback
from learnkit.engine.optim.loss_parameters import loss_parameters


class LossWeights(Callback):
    """Only saved and loaded, among the states of the callbacks."""

    def __init__(self, loss_func: nn.Module, model: nn.Module) -> None:
        self.params = dict(loss_func.named_parameters())
        self.trained = list(loss_parameters(loss_func, model))

    def state_dict(self) -> dict[str, Any]:
        return {name: self.params[name].detach().to("cpu", copy=True) for name in self.trained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.params.keys() & state.keys():
            if self.params[name].shape == state[name].shape:
                self.params[name].data.copy_(state[name])
            else:
                say(f"The loss's {name} was saved with another shape, so it stays as it is.")


def loss_weights(loss_func: Any, model: nn.Module) -> list[Callback]:
    """What to add to the callbacks of a save or a load. That is nothing for most losses."""
    return [LossWeights(loss_func, model)] if isinstance(loss_func, nn.Module) and list(loss_func.parameters()) else []
