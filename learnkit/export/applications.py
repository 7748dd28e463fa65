"""Rebuild the models and the preprocessing that `learnkit.vision` made, from JSON."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from learnkit.state.rng import forked

# An encoder may be built up to three times to find the sizes it takes, each time with a head that is then dropped.
_TRIES, _DROPPED_VALUES = 4, 2**27
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def vision() -> Any:
    """That package is an extra, and builds on the Learner, so only exports that need it import it."""
    return import_module("learnkit.vision")


def is_ours(thing: object) -> bool:
    """A user's subclass is not, since its JSON would rebuild the base class."""
    return type(thing).__module__.startswith("learnkit.")


def build(recipe: Mapping[str, Any], state: Mapping[str, Any]) -> nn.Module:
    """The model, unless it is far larger than the file that claims to hold its weights."""
    build_model = vision().build_model
    held = {t for t in state.values() if isinstance(t, torch.Tensor) and t.layout == torch.strided}
    with forked(torch.device("cpu")), _Budget(_TRIES * sum(t.numel() for t in held) + _DROPPED_VALUES):
        return build_model(recipe)  # type: ignore[no-any-return]


class _Budget(TorchFunctionMode):
    def __init__(self, values: int) -> None:
        super().__init__()
        self.left = values

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.left -= func(*args, **{**kwargs, "device": "meta"}).numel()
            if self.left < 0:
                raise MemoryError("its recipe describes a far larger model than its weights do")
        return func(*args, **kwargs)
