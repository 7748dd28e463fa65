"""How a batch's inputs are handed to a model."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import cast_floats
from learnkit.data import Loader
from learnkit.data.batches import TARGET_KEYS, inputs_and_targets


class ModelCall:
    """Inputs go by position. A dict goes by keyword if `forward` names any of its keys, and else whole."""

    def __init__(self, model: nn.Module, own_loss: bool = False) -> None:
        self.model, self.own_loss = model, own_loss

    def __call__(self, net: Callable[..., Any], xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        if len(xb) != 1 or isinstance(xb[0], Tensor) or not isinstance(xb[0], Mapping):
            return net(*xb)
        inputs, named = xb[0], self._parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in named.values())
        first = next((p for p in named.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)), None)
        if inputs.keys() & named.keys() or (takes_any and first is None):
            keywords = {key: value for key, value in inputs.items() if takes_any or key in named}
            if yb and (key := self.target_argument) and self._needs_target(key):
                keywords[key] = yb[0]
            return net(**keywords)
        found = [value for value in inputs.values() if isinstance(value, Tensor)]
        return net(found[0] if len(found) == 1 and first is not None and first.name in _ONE_TENSOR else inputs)

    @cached_property
    def target_argument(self) -> str | None:
        """The argument of `forward` that takes the target, if there is one."""
        named = self._parameters
        passes_all_on = bool(named) and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in named.values())
        return next((key for key in TARGET_KEYS if key in named), "labels" if passes_all_on else None)

    def _needs_target(self, key: str) -> bool:
        # Encoder-decoders from Hugging Face make their decoder's input from `labels`, whoever computes the loss.
        return self.own_loss or key == "labels" or self._parameters[key].default is inspect.Parameter.empty

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return dict(inspect.signature(self.model.forward).parameters)


_ONE_TENSOR = ("input", "x", "xb", "img", "image", "images")


def splitter(dl: Loader, dtype: torch.dtype) -> Callable[[Any], tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """From a batch of `dl` to its inputs and its targets, with floats in `dtype`."""
    labelled = None

    def split(batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        nonlocal labelled
        labelled = dl.labelled if labelled is None else labelled
        if labelled and type(batch) in (tuple, list):  # The usual batch, of tensors that need no cast, is quick.
            for t in batch:
                if type(t) is not Tensor or (t.dtype is not dtype and t.is_floating_point()):
                    break
            else:
                return tuple(batch[:-1]), (batch[-1],)
        return inputs_and_targets(cast_floats(batch, dtype), labelled)

    return split


def compiled(model: nn.Module, options: Mapping[str, Any]) -> Callable[..., Any]:
    """torch keeps at most 8 graphs for each code object, and all half models would share their wrapper's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_compilations)}")
    return torch.compile(call, **options)


_compilations = count()
