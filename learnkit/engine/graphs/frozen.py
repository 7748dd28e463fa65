"""What a graph freezes of a module: its code, its attributes, its hooks and the addresses of its tensors."""

import inspect
from collections import deque
from collections.abc import Collection
from itertools import chain
from operator import attrgetter, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from learnkit._utils.origin import is_from, is_known
from learnkit._utils.torch_private import all_modules, module_hooks, module_tables, routed_call, version
from learnkit.engine.graphs.trees import CONSTANTS, NotReplayable
from learnkit.precision.record import record
from learnkit.precision.switch import users_attributes
from learnkit.state.modules import state_tensors
from learnkit.state.rng import GENERATORS
from learnkit.state.walk import MOST_ITEMS, names_in

_requires_grad = attrgetter("requires_grad")


class UnknownCode(NotReplayable):
    """Nothing can tell what Python state the user's code reads."""


class Hooked(NotReplayable):
    """Unlike other refusals, this one ends with the first phase that finds the hook removed."""


def _check_code(modules: list[nn.Module], vouched: Collection[nn.Module]) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise NotReplayable("holds TorchScript, whose attributes cannot be watched")
    for kind in dict.fromkeys(type(module) for module in modules if module not in vouched):
        if not all(map(is_known, (*kind.__mro__, kind.forward))):
            raise UnknownCode("is your own code" if kind is type(modules[0]) else f"holds your own {kind.__name__}")
    for module in modules:
        if isinstance(module, nn.SyncBatchNorm):
            raise NotReplayable("exchanges BatchNorm's statistics with other ranks")
        if isinstance(module, nn.RNNBase) and module.training and module.dropout:
            raise NotReplayable("has a recurrent layer with dropout, whose state cuDNN may move")
        # Unlike a read, this would not be stopped before it fails the capture.
        if module in vouched and "synchronize" in names_in(inspect.unwrap(type(module).forward).__code__):
            raise NotReplayable("waits for the device")


def has_hook(module: nn.Module) -> bool:
    """Other than the assert guard's, and those with which a transformer collects its own outputs."""
    modules = all_modules(module)
    models = [m for m in modules if hasattr(m, "from_pretrained") and is_from("transformers", m)]
    hooks = [hook for model in models for hook in module_hooks(all_modules(model))]
    internal = {id(hook) for hook in hooks if is_from("transformers", hook)}
    return any(id(hook) not in internal and not hasattr(hook, "is_replayable") for hook in module_hooks(modules))


class FrozenState:
    """The state of a module and of all that it contains, to tell whether its graphs still compute what it would."""

    def __init__(self, module: nn.Module, model: nn.Module, vouched: Collection[nn.Module]) -> None:
        self.modules, self.root = all_modules(module), record(model)
        _check_code(self.modules, vouched)
        self.params = [p for p in module.parameters() if p.requires_grad]
        self._tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
        self._arrays: list[Any] = []
        containers: list[Any] = module_tables(self.modules)
        seen = {id(found) for found in (*self.modules, *self._tensors, *map(routed_call, self.modules))}
        for part in self.modules:
            containers += self._explore(users_attributes(part), seen, part in vouched)
        if any(type(t) not in (Tensor, nn.Parameter) or t.layout != torch.strided for t in self._tensors):
            raise NotReplayable("holds a sparse or a quantized tensor")
        self._on_host = [t for t in self._tensors if t.is_cpu and not t.is_inference()]
        self._versions = {
            t: version(t) for m in self.modules for t in state_tensors(m).values() if t.is_cuda and not t.is_inference()
        }
        # A library's code writes to no parameter, but a momentum teacher's does.
        self.writable = list(module.parameters()) if any(m in vouched for m in self.modules) else []
        self._views = [held.values() if isinstance(held, dict) else held for held in containers]
        self._objects = list(chain.from_iterable(self._views))
        self._weights_were, self._sizes_were = self._weights(), self._sizes()

    def _explore(self, values: list[Any], seen: set[int], is_vouched: bool) -> list[Any]:
        """The containers that these attributes lead to, such as a config's. Their tensors and arrays are noted."""
        containers = []
        for value in values:
            if isinstance(value, (*CONSTANTS, ModuleType)) or id(value) in seen:
                continue
            seen.add(id(value))
            if callable(value) and not (is_vouched or is_known(value)):
                name = getattr(value, "__name__", type(value).__name__)
                raise UnknownCode(f"holds your own {name}")
            if isinstance(value, GENERATORS):
                raise NotReplayable("has a random number generator of its own")
            if isinstance(value, Tensor):
                self._tensors.append(value)
            elif isinstance(value, np.ndarray) and value.size <= MOST_ITEMS:
                self._arrays.append(value)
            elif isinstance(value, (dict, list, tuple, set, deque)) and len(value) <= MOST_ITEMS:
                containers.append(value)
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, nn.Module):  # One that is not a child, such as a parent.
                containers += module_tables([value])
                values += [*users_attributes(value), *value.children()]
                seen.add(id(routed_call(value)))
            elif not callable(value) and hasattr(value, "__dict__"):
                values.append(vars(value))
        return containers

    def written_buffers(self) -> list[Tensor]:
        """Those that calls have updated in place so far, such as spectral norm's. BatchNorm's change no gradient."""
        return [t for t, before in self._versions.items() if version(t) != before]

    def weights_changed(self) -> bool:
        """Whether a tensor has moved, or was frozen or pinned. This is quick enough for every call."""
        return self._weights() != self._weights_were

    def changed(self) -> bool:
        if self.weights_changed() or self._sizes() != self._sizes_were:
            return True
        if all(map(is_, chain.from_iterable(self._views), self._objects)):
            return False
        return not all(map(_same, chain.from_iterable(self._views), self._objects))

    def _weights(self) -> tuple[Any, ...]:
        addresses, trained = list(map(Tensor.data_ptr, self._tensors)), list(map(_requires_grad, self._tensors))
        return addresses, trained, self.root.pin_changes, self.root.mode

    def _sizes(self) -> tuple[Any, ...]:
        """With the values on the host, which a kernel gets as plain numbers."""
        return list(map(len, self._views)), list(map(version, self._on_host)), [a.tobytes() for a in self._arrays]


def _same(new: Any, old: Any) -> bool:
    """A schedule may set a number again to what it was."""
    if type(new) is tuple and type(old) is tuple:
        return len(new) == len(old) and all(map(_same, new, old))
    return new is old or (type(new) is type(old) and isinstance(new, CONSTANTS) and new == old)
