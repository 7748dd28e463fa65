"""Gradient hooks on parameters wait until the gradient is unscaled, so that one which clamps does so as in fp32."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from learnkit._utils.torch_private import gradient_hook_table


class SuspendedHooks:
    def __init__(self, params: Iterable[Tensor]) -> None:
        self.hooks: dict[Tensor, dict[int, Callable[..., Any]]] = {}
        for p in params:
            if table := gradient_hook_table(p):
                self.hooks[p] = dict(table)
                table.clear()

    def resume(self) -> None:
        while self.hooks:
            p, hooks = self.hooks.popitem()
            if (table := gradient_hook_table(p)) is not None:
                table.update(hooks)


def run_hooks(hooks: Iterable[Callable[..., Any]], grad: Tensor) -> Tensor:
    for hook in hooks:
        grad = grad if (changed := hook(grad)) is None else changed
    return grad
