"""Save and restore state in place: after an audit, a skipped batch, `lr_find`, an export or a load that failed."""

import dataclasses
import math
import operator
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from learnkit._utils.shards import is_shard, local
from learnkit._utils.torch_private import (
    all_modules,
    copy_each,
    has_compiled_part,
    is_fsdp_hook,
    module_hooks,
    own_buffers,
    own_parameters,
)
from learnkit.state import rng
from learnkit.state.hooks import Variables
from learnkit.state.modules import MODULE_FIELDS, device_of, is_stock

SMALL_PARAMETER = 2**16  # A dry run copies those up to this size, for layers that set them from their first batch.
SMALL_ARRAY = 2**20  # And a hook's arrays up to this size. Larger ones are filled by an index, which is restored.

_CONTAINERS = (list, dict, set, deque)
_stance_lock = threading.RLock()  # The compiler's stance is global, and two threads would each restore the other's.


class Snapshot:
    """Records the contents of containers, tensors and RNGs, and restores them in place, so that aliases see it too.

        with Snapshot().add_model(model).add_object(opt):
            ...  # However this ends, both are as they were.

    on_host: keep the copies of tensors in host memory.
    """

    def __init__(self, on_host: bool = False) -> None:
        self._on_host = on_host
        self._seen: dict[int, Any] = {}  # The objects too, so that no id is used again.
        # Flat, since a copy of each of a large model's containers would set off Python's slowest garbage collection.
        self._containers: list[Any] = []
        self._sizes: list[int] = []
        self._keys: list[Any] = []  # Beside the items of anything but a dict, those items again.
        self._items: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._storages: dict[Tensor, Tensor] = {}  # What each tensor's `.data` was.
        self._values: dict[Tensor, Tensor] = {}
        self._copies: list[tuple[list[Tensor], list[Tensor]]] = []  # Targets and sources, each pair of one dtype.

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.restore()

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.restore()
            raise

    def add_forward_state(self, modules: Iterable[nn.Module]) -> "Snapshot":
        """What a forward pass usually changes: buffers and plain attributes. Quick enough for every batch."""
        found: list[Any] = []
        for module in modules:
            if type(buffers := own_buffers(module)) is dict and buffers:
                self._add_container(buffers)
                found += buffers.values()
            if not is_stock(module):
                self._add_container(attributes := vars(module))
                for key in attributes.keys() - MODULE_FIELDS:
                    value = attributes[key]
                    if type(value) in (list, dict):
                        self._add_container(value)
                    found += (
                        value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
                    )
        return self.add_tensors(t for t in found if type(t) is Tensor and t.layout == torch.strided)

    def add_model(self, model: nn.Module, largest: float = math.inf) -> "Snapshot":
        """All of a model, its precision included. Parameters of more than `largest` values are not copied."""
        modules = list(filter(self._is_new, all_modules(model)))
        params = [p for m in modules for p in own_parameters(m).values() if p is not None]
        params = list(filterfalse(nn.parameter.is_lazy, params))
        buffers = [t for m in modules for t in own_buffers(m).values()]
        # All at once, so that a GPU copies them with a few kernels.
        self.add_tensors(p for p in params if p.numel() <= largest)
        self.add_tensors((t for t in buffers if type(t) is Tensor), largest > 0)
        for p in params:
            self.add_parameter(p, values=p.numel() <= largest)
        for module in modules:
            for table in (attributes := vars(module), own_parameters(module), own_buffers(module)):
                if isinstance(table, dict):  # TorchScript keeps its own.
                    self._add_container(table)
            self._add_each([attributes[key] for key in attributes.keys() - MODULE_FIELDS], largest > 0)
        self._add_each(buffers, largest > 0)
        return self

    def add_parameter(self, p: Tensor, values: bool = True) -> "Snapshot":
        """With its attributes, such as a half weight's master, or the object that describes a 4-bit weight's layout."""
        if self._is_new(p):
            self.add_tensors([p], values).add_object(vars(p), values)
            described = [part for part in vars(p).values() if type(p) is not nn.Parameter and not callable(part)]
            self._add_each([getattr(part, "__dict__", None) for part in described], values=False)
        return self

    def add_object(self, value: Any, values: bool = True) -> "Snapshot":
        """All that can be reached through containers, dataclasses and objects that have a `load_state_dict`.

        Without `values`, plain tensors are not copied, which is enough where they are replaced rather than edited.
        """
        if isinstance(value, nn.Module):
            return self.add_model(value)
        if isinstance(value, Tensor) and isinstance(value, nn.Parameter):  # The second test is slow.
            return self if nn.parameter.is_lazy(value) else self.add_parameter(value)
        kind: type = type(value)
        if not _may_hold_state(kind) or not self._is_new(value):
            return self
        if isinstance(value, (*_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                self._add_container(value)
            self._add_each(value.values() if isinstance(value, dict) else value, values)
        elif hasattr(type(value), "__tensor_flatten__") and not is_shard(value):  # As quantized optimizer state is.
            self._add_each([getattr(value, name) for name in value.__tensor_flatten__()[0]], values)
        elif isinstance(value, Tensor):
            self.add_tensors([value], values)
        elif isinstance(value, rng.GENERATORS):
            self._generators.append((value, rng.generator_state(value)))
        else:
            self.add_object(getattr(value, "__dict__", None), values)
        return self

    def _add_each(self, parts: Collection[Any], values: bool) -> None:
        for part in compress(parts, map(_may_hold_state, map(type, parts))):
            self.add_object(part, values)

    def add_tensors(self, tensors: Iterable[Tensor], values: bool = True) -> "Snapshot":
        """Without `values`, only an assignment to `.data` is undone."""
        groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for t in map(local, tensors):
            if nn.parameter.is_lazy(t) or t.is_inference() or t.is_nested:
                continue
            data = self._storages.setdefault(t, t.data)
            if not values or t in self._values:
                continue
            if data.layout != torch.strided:
                self._storages[t] = data.clone()
            elif 0 not in data.stride():  # An expanded tensor cannot be written to.
                self._values[t] = torch.empty_like(data, device="cpu" if self._on_host else None)
                groups[data.dtype].append(t)
        for group in groups.values():  # A GPU copies each group with one kernel.
            self._copies.append(([self._values[t] for t in group], [self._storages[t] for t in group]))
            copy_each(*self._copies[-1])
        return self

    def add_contents(self, value: Any) -> None:
        """What a module, a container or a small array holds itself, without following a container's items."""
        if isinstance(value, nn.Module):
            self.add_model(value, largest=SMALL_PARAMETER)
        elif isinstance(value, _CONTAINERS):
            self._add_container(value)
        elif type(value) is Tensor and value.numel() <= SMALL_ARRAY:
            self.add_tensors([value])
        elif isinstance(value, np.ndarray) and value.size <= SMALL_ARRAY and value.flags.writeable:
            self._arrays.append((value, value.copy()))

    def holds_same_objects(self) -> bool:
        """For a snapshot that is complete: whether no container has changed since."""
        same_sizes = list(map(len, self._views)) == self._sizes
        return same_sizes and all(map(operator.is_, chain.from_iterable(self._views), self._items))

    def retake(self, has_same_objects: bool = False) -> bool:
        """Copy the tensors' values again, if nothing else has changed. That is far quicker than a new snapshot."""
        if not (has_same_objects or self.holds_same_objects()) or _places(self._storages) != self._first_places:
            return False
        for targets, sources in self._merged_copies:
            copy_each(targets, sources)
        return True

    @cached_property
    def _merged_copies(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """As bytes, tensors of all dtypes take one kernel."""
        sides = [[t for pair in self._copies for t in pair[side]] for side in (0, 1)]
        if len(self._copies) < 2 or not all(t.is_cuda and t.is_contiguous() for t in sides[1]):
            return self._copies
        targets, sources = ([t.view(-1).view(torch.uint8) for t in side] for side in sides)
        return [(targets, sources)]

    @cached_property
    def _views(self) -> list[Any]:
        """A live view of each container's items."""
        return [held.values() if isinstance(held, dict) else held for held in self._containers]

    @cached_property
    def _first_places(self) -> list[int]:
        return _places(self._storages.values())

    def restore(self) -> None:
        for container, size, end in zip(self._containers, self._sizes, accumulate(self._sizes), strict=True):
            if size or len(container):
                _refill(container, self._keys[end - size : end], self._items[end - size : end])
        for array, values in self._arrays:
            np.copyto(array, values)
        for generator, state in self._generators:
            rng.set_generator_state(generator, state)
        # Through `.data`, so that a graph which saved the tensor does not see an edit.
        for copies, originals in self._copies:
            copy_each(originals, copies)
        for t, data in self._storages.items():
            t.data = data

    def _add_container(self, container: Any) -> None:
        content = dict(container.items()) if isinstance(container, dict) else list(container)
        self._containers.append(container)
        self._sizes.append(len(content))
        self._keys += content
        self._items += content.values() if isinstance(content, dict) else content

    def _is_new(self, value: Any) -> bool:
        known = id(value) in self._seen
        self._seen[id(value)] = value
        return not known


def _places(tensors: Collection[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]


@lru_cache(maxsize=1024)
def _may_hold_state(kind: type) -> bool:
    """Whether `add_object` has anything to record of this type's instances. Most attributes are plain values."""
    if issubclass(kind, (int, float, str, type)):
        return False
    is_known = issubclass(kind, (nn.Module, Tensor, tuple, *_CONTAINERS, *rng.GENERATORS))
    return is_known or dataclasses.is_dataclass(kind) or hasattr(kind, "load_state_dict")


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    """A container that is unchanged is left alone, since it may be immutable, or another thread may be reading it."""
    if isinstance(container, dict):
        if not (_same_items(container, keys) and _same_items(container.values(), items)):
            container.clear()
            for key, value in zip(keys, items, strict=True):  # Not `update`, which a Counter gives another meaning.
                container[key] = value
    elif not _same_items(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _same_items(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, list(now), before))


@contextmanager
def dry_run(
    model: nn.Module, *others: nn.Module, code: Iterable[Any] = (), threads: Callable[[], bool] = bool
) -> Iterator[Snapshot]:
    """Passes in this block change nothing in the modules, their hooks, `code` or the RNGs, and compile nothing.

    RNGs that other threads share are left to `rng.repeatably`. If `threads()` is true at the end, other threads may
    have written to what the hooks write to, so that is not restored.
    """
    snapshot, collected = Snapshot(), Snapshot()
    modules = {module: None for part in (model, *others) for module in all_modules(part)}
    for part in (model, *others):
        snapshot.add_contents(part)
    variables = Variables([*filterfalse(is_fsdp_hook, module_hooks(modules)), *code])
    for value in variables.found:
        if not (isinstance(value, nn.Module) and value in modules):
            collected.add_contents(value)
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules and (not rng.is_shared() or has_compiled_part(modules)):
            stack.enter_context(_stance_lock)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not rng.is_shared():
            stack.enter_context(rng.forked(device_of(model)))
        try:
            with snapshot:
                yield snapshot
        finally:
            if not threads():
                collected.restore()
                variables.restore()
