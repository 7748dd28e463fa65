"""The one table through which an export reaches the applications that build on the Learner, such as vision."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from learnkit.state.rng import forked

MODULES = dict.fromkeys(("classifier", "unet", "points", "image"), "learnkit.vision.application")
MODULES |= dict.fromkeys(("text_classifier", "mean_pooled", "language_model", "text"), "learnkit.text.application")
MODULES |= dict.fromkeys(("tabular", "table"), "learnkit.tabular.application")
"""For each `kind` of model recipe or of preprocessing in a file, the module whose `APPLICATION` rebuilds it.

Each is an extra, and is imported only for a file that needs it.
"""

# An encoder may be built up to three times to find the sizes it takes, each time with a head that is then dropped.
_TRIES, _DROPPED_VALUES = 4, 2**27
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


@dataclass
class Application:
    classes: tuple[type, ...]  # The models, each with a `recipe`, and the preprocessing, with a `to_json`.
    build_model: Callable[[Mapping[str, Any]], nn.Module]
    preprocess_from_json: Callable[[Mapping[str, Any]], Any]
    make_learner: Callable[..., Any]
    recipe_of: Callable[[Any], dict[str, Any] | None] = lambda model: None  # For models of another library's classes.


def application(kind: Any) -> Application:
    if kind not in MODULES:
        raise ValueError(f"Unknown kind of model or preprocessing {kind!r}.")
    return import_module(MODULES[kind]).APPLICATION  # type: ignore[no-any-return]


def can_rebuild(thing: object) -> bool:
    """Not an instance of a user's subclass, since its JSON would rebuild the base class."""
    return any(type(thing) in each.classes for each in _imported())


def recipe_of(model: nn.Module) -> Any:
    if can_rebuild(model):
        return getattr(model, "recipe", None)
    return next(filter(None, (each.recipe_of(model) for each in _imported())), None)


def _imported() -> list[Application]:
    return [sys.modules[name].APPLICATION for name in dict.fromkeys(MODULES.values()) if name in sys.modules]


def build(recipe: Mapping[str, Any], state: Mapping[str, Any]) -> nn.Module:
    """The model, unless it is far larger than the file that claims to hold its weights."""
    build_model = application(recipe["kind"]).build_model
    held = {t for t in state.values() if isinstance(t, torch.Tensor) and t.layout == torch.strided}
    with forked(), _Budget(_TRIES * sum(t.numel() for t in held) + _DROPPED_VALUES):
        return build_model(recipe)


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
