"""Where a module keeps state: its device, its plain attributes and its mode."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from learnkit._utils.torch_private import all_modules, first_parameter
from learnkit._utils.tree import is_dense

MODULE_FIELDS = frozenset(vars(nn.Module()))
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_STOCK_LAYERS = frozenset(kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module))


def is_stock(module: nn.Module) -> bool:
    """One of `torch.nn`'s own layers, which keep their state in parameters and buffers alone. A subclass is not."""
    return type(module) in _STOCK_LAYERS


def has_forward(module: nn.Module) -> bool:
    """A `ModuleList` has none, and nor has a container of networks that a custom step calls one by one."""
    forward = getattr(module, "forward", None)  # TorchScript's containers lack even torch's placeholder.
    return forward is not None and getattr(inspect.unwrap(forward), "__func__", None) is not nn.Module.forward


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module keeps beside its weights, children and hooks."""
    return {key: value for key, value in vars(module).items() if key not in MODULE_FIELDS}


def state_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The float buffers and attributes that a module's own code may write to. torch's layers keep theirs in fp32."""
    if is_stock(module) or isinstance(module, BATCH_NORMS):
        return {}
    found = dict(module.named_buffers(recurse=False)) | vars(module)
    plain = {key: t for key, t in found.items() if type(t) is torch.Tensor and t.is_floating_point()}
    return {key: t for key, t in plain.items() if is_dense(t) and t.numel()}


def device_of(model: nn.Module) -> torch.device:
    first = first_parameter(model)
    first = next(model.buffers(), None) if first is None else first
    return torch.device("cpu") if first is None else first.device


def exact_dtype(model: nn.Module) -> torch.dtype:
    """What unrounded inputs and targets are brought to: float64 for a float64 model, and else fp32."""
    first = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    return torch.float64 if first == torch.float64 else torch.float32


@contextmanager
def in_mode(model: nn.Module, training: bool, modules: list[nn.Module] | None = None) -> Iterator[None]:
    """Afterwards, each module is in the mode that it had. `modules` saves a walk of the model."""
    modules, was = modules or all_modules(model), model.training
    switched = {module for module in modules if module.training != training}
    if not switched:
        yield
        return
    try:
        model.train(training)
        yield
    finally:
        model.train(was)  # A model's own `train` may do more than set the flags.
        for module in modules:
            if module.training != (mode := training != (module in switched)):
                module.training = mode
