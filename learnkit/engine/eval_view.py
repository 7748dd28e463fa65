"""Predict with a model that is in train mode, and leave its modes as other threads see them."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import has_compiled_part, module_hooks, replace_children
from learnkit.precision.switch import rebind_forward, users_attributes
from learnkit.state.hooks import named_values
from learnkit.state.modules import is_stock

MOST_OBJECTS = 20_000  # A model whose attributes lead to more is not searched to the end, and gets no view.


@contextmanager
def eval_view(modules: list[nn.Module]) -> Iterator[list[nn.Module]]:
    """Shallow copies of the modules, in eval mode. They share every tensor, and attributes that they set carry over."""
    views = {module: object.__new__(type(module)) for module in modules}
    for module, view in views.items():
        vars(view).update(vars(module), training=False)
        replace_children(view, views)
        rebind_forward(view)
    before = {module: dict(vars(view)) for module, view in views.items() if not is_stock(module)}
    try:
        yield list(views.values())
    finally:
        for module, old in before.items():
            vars(module).update({key: new for key, new in vars(views[module]).items() if old.get(key, old) is not new})


def has_eval_view(modules: list[nn.Module]) -> bool:
    """Whether copies would do just what the modules do: only its parent leads to each, and none has a hook."""
    kinds = {type(module) for module in modules}
    if any(kind.train is not nn.Module.train or issubclass(kind, torch.jit.ScriptModule) for kind in kinds):
        return False
    if module_hooks(modules) or has_compiled_part(modules):
        return False
    code = [vars(base).values() for kind in kinds for base in kind.__mro__ if base not in _TORCHS_OWN]
    methods = [member for members in code for member in members]
    return not _leads_to(modules, [*(value for module in modules for value in users_attributes(module)), *methods])


_TORCHS_OWN = {base for kind in vars(nn).values() if isinstance(kind, type) for base in kind.__mro__}


def _leads_to(modules: list[nn.Module], starts: list[Any]) -> bool:
    targets, seen = set(map(id, modules)), set()
    queue = [(value, True) for value in starts]
    for value, is_own in queue:
        if id(value) in targets or len(queue) > MOST_OBJECTS:
            return True
        if id(value) in seen or isinstance(value, (str, int, float, Tensor, type, ModuleType)):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):  # The functions that those call are the libraries'.
            queue += [(named, False) for named in named_values(value) if is_own or isinstance(named, nn.Module)]
        elif isinstance(value, weakref.ref):
            queue.append((value(), is_own))
        elif is_own or isinstance(value, (nn.Module, list, tuple, dict)):
            queue += [(part, is_own) for part in gc.get_referents(value)]
    return False
