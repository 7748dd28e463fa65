"""Find the parameters behind a loss, notice changes to their gradients, and set those aside."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.torch_private import HookTable, add_each, gradient_hook_tables, version, with_gradient_hooks

Marks = dict[Tensor, tuple[Tensor, int]]


def graph_nodes(*outputs: Tensor) -> Iterator[Any]:
    """Every node of the autograd graph behind the outputs. One that feeds a leaf has it as `.variable`."""
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)


def graph_leaves(*outputs: Tensor) -> list[Tensor]:
    return [node.variable for node in graph_nodes(*outputs) if hasattr(node, "variable")]


def gradient_marks(params: Iterable[Tensor]) -> Marks:
    return {p: (p.grad, version(p.grad)) for p in params if p.grad is not None}


def changed_gradients(params: Iterable[Tensor], marks: Marks) -> list[Tensor]:
    """The parameters whose gradient is new, or was added to, since `gradient_marks`."""
    now = gradient_marks(params).items()
    return [p for p, (grad, count) in now if p not in marks or marks[p][0] is not grad or marks[p][1] != count]


class GradientsAside:
    """Takes the gradients off `leaves` for a while, and `with_hooks` their gradient hooks too.

    `drop` then forgets the new gradients, and `keep` treats them as autograd would have: hooks first, then the sum.
    An overflow therefore costs one batch rather than an accumulated step, and a hook that clamps sees unscaled values.
    """

    def __init__(self, leaves: Iterable[Tensor], with_hooks: bool = True) -> None:
        self.leaves = list(leaves)
        self.earlier = {p: p.grad for p in self.leaves if p.grad is not None}
        self._hooks: dict[Tensor, list[HookTable]] = {}
        for p in self.earlier:
            p.grad = None
        for p in with_gradient_hooks(self.leaves) if with_hooks else ():
            self._hooks[p] = [dict(table or {}) for table in gradient_hook_tables(p)]
            for table in filter(None, gradient_hook_tables(p)):
                table.clear()

    def extend(self, leaves: Iterable[Tensor]) -> None:
        known = set(self.leaves)
        more = GradientsAside(p for p in leaves if p not in known)
        self.leaves += more.leaves
        self.earlier |= more.earlier
        self._hooks |= more._hooks

    def is_empty(self) -> bool:
        """If so, `keep` changes no gradient."""
        return not (self.earlier or self._hooks)

    def new(self) -> list[Tensor]:
        return [grad for p in self.leaves if (grad := p.grad) is not None]

    def add_back(self, params: Iterable[Tensor]) -> None:
        """Add the earlier gradients of these leaves to their new ones. `drop` then leaves them alone."""
        earlier = {p: self.earlier.pop(p) for p in params if p in self.earlier}
        both = [(p.grad, grad) for p, grad in earlier.items() if p.grad is not None]
        with torch.no_grad():
            add_each([new for new, _ in both], [grad for _, grad in both])
        for p, grad in earlier.items():
            if p.grad is None:
                p.grad = grad
        self.leaves = [p for p in self.leaves if p not in earlier]

    def keep(self) -> None:
        if self.is_empty():
            self.leaves = []
            return
        hooked = [(p, p.grad, hooks[0], hooks[1]) for p, hooks in self._hooks.items() if p.grad is not None]
        for _, grad, before_sum, _ in hooked:
            for hook in before_sum.values():
                if (changed := hook(grad)) is not None:
                    grad.copy_(changed)
        self._put_back()
        with torch.no_grad():
            for p, _, _, after_sum in hooked:
                for hook in after_sum.values():
                    hook(p)

    def drop(self) -> None:
        """Does nothing after `keep`."""
        for p in self.leaves:
            p.grad = None
        self._put_back()

    def _put_back(self) -> None:
        self.add_back(list(self.earlier))
        for p, hooks in self._hooks.items():
            for table, saved in zip(gradient_hook_tables(p), hooks, strict=True):
                if table is not None:
                    table.update(saved)
        self.leaves, self._hooks = [], {}
