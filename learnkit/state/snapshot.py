"""Undo what a forward pass leaves behind in a model: buffers, and state kept in plain attributes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import all_modules, own_buffers
from learnkit.precision.pair import copy_grouped

MODULE_FIELDS = frozenset(vars(nn.Module()))


class Snapshot:
    """`take` before a forward pass, and `restore` if it is not to count."""

    def __init__(self, modules: Iterable[nn.Module], stock_layers: bool = True) -> None:
        modules = list(modules)
        # torch's own layers keep their state in buffers, but for what the old weight-norm hooks compute anew.
        custom = [module for module in modules if not type(module).__module__.startswith("torch.")]
        tables = map(own_buffers, modules if stock_layers else custom)
        self.buffers = [table for table in tables if type(table) is dict and table]
        self.attributes = [vars(module) for module in custom]
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[Tensor] = []
        self.copies: list[Tensor] = []

    def take(self) -> None:
        self.containers = [(table, table.copy()) for table in (*self.buffers, *self.attributes)]
        found = [t for table in self.buffers for t in table.values()]
        for table in self.attributes:
            for key in table.keys() - MODULE_FIELDS:
                value = table[key]
                if type(value) in (list, dict):
                    self.containers.append((value, value.copy()))
                    found += value.values() if type(value) is dict else value
                else:
                    found += value if type(value) is tuple else (value,)
        found = [t for t in found if type(t) is Tensor and t.layout == torch.strided and 0 not in t.stride()]
        if list(map(id, found)) != list(map(id, self.tensors)) or any(map(_differ, found, self.copies)):
            self.tensors, self.copies = found, [torch.empty_like(t) for t in found]
        copy_grouped(zip(self.copies, found, strict=True))

    def restore(self) -> None:
        for container, content in self.containers:
            if type(container) is list:
                container[:] = content
            else:
                for key in container.keys() - content.keys():
                    del container[key]
                container.update(content)
        for t, copy in zip(self.tensors, self.copies, strict=True):
            # Through `.data`, so that a graph which saved the tensor does not see an edit.
            if _differ(t, copy):
                t.data = copy.clone()
            elif not t.is_inference():
                t.data.copy_(copy)


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or a.dtype != b.dtype


@contextmanager
def in_mode(model: nn.Module, training: bool, modules: list[nn.Module] | None = None) -> Iterator[None]:
    """Afterwards, each module is in the mode that it had."""
    modules = modules or all_modules(model)
    was, others = model.training, {module for module in modules if module.training != training}
    if not others:
        yield
        return
    try:
        model.train(training)
        yield
    finally:
        model.train(was)  # A model's own `train` may do more than set the flags.
        for module in modules:
            if (module.training != training) != (module in others):
                module.training = not module.training
