"""Watch how a pass reads and writes weights, so that the audit needs no copy of the whole model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from learnkit._utils.signals import at_safe_points
from learnkit._utils.torch_private import can_hook_saved_tensors, unwatched, view_base
from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.precision.masters import (
    MASTER,
    Master,
    exact_rows,
    exact_values,
    has_whole_master_on_host,
    master_on_device,
    row_blocks,
)
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from learnkit.state.snapshot import Snapshot

_NEED_NO_VALUES = {"__set__", "size", "dim", "numel", "stride", "is_floating_point", "data_ptr", "untyped_storage"}
_NEVER_WEIGHTS = {Tensor, int, float, bool, str, type(None), torch.dtype}  # Most ops have no other arguments.
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "data"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


@contextmanager
def reference_weights(model: nn.Module) -> Iterator[None]:
    """`WeightMode.REFERENCE` for a pass that changes no weight, so that no master need be read back from a GPU."""
    lent: dict[Tensor, Master] = {}
    with at_safe_points():
        try:
            for p in filter(has_whole_master_on_host, model.parameters()):
                p.data, lent[p] = master_on_device(p), vars(p).pop(MASTER)
            with weight_mode(model, WeightMode.REFERENCE):
                try:
                    yield
                finally:
                    _give_back(lent)  # Before the end of the mode would read them.
        finally:
            _give_back(lent)


@torch.inference_mode(False)
def _give_back(lent: dict[Tensor, Master]) -> None:
    while lent:
        p, master = lent.popitem()
        p.data = p.data.to(master["rounded_to"])
        vars(p)[MASTER] = master


@contextmanager
def widened_on_use(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inside, those of `weights` that are half act as fp32 ones. Each is widened for one op, in backward too."""
    mode = _WidenOnUse([p for p in weights if p.dtype in HALVES])
    hooks = saved_tensors_hooks(_pack, _unpack) if mode.weights and can_hook_saved_tensors() else nullcontext()
    with mode if mode.weights else nullcontext(), hooks:
        yield


class _WidenOnUse(TorchFunctionMode):
    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = set(weights)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if name == "dtype" and args[0] in self.weights:
                return torch.float32
            if name not in _VIEW_PROPERTIES:
                return func(*args)
        if name == "embedding" and self._is_large(args[1]):
            return _embedding(*args[:2])
        if name == "linear" and args[1:] and self._is_large(args[1]):
            bias = args[2] if args[2:] else kwargs.get("bias")
            return _linear(args[0], args[1], bias if bias is None else self._usable(bias))
        if name not in _NEED_NO_VALUES and not _NEVER_WEIGHTS.issuperset(map(type, (*args, *kwargs.values()))):
            args, kwargs = map_tensors(self._usable, (args, kwargs))
        return func(*args, **kwargs)

    def _usable(self, t: Tensor) -> Tensor:
        return _wide(t) if t in self.weights else t

    def _is_large(self, p: Tensor) -> bool:
        """In fp32, a small language model's embedding would be a third of all its memory."""
        return p in self.weights and p.ndim == 2 and len(row_blocks(p)) > 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = torch.cat([F.linear(x, _wide(weight, rows)) for rows in row_blocks(weight)], -1)
    return out if bias is None else out + bias


def _embedding(ids: Tensor, weight: Tensor) -> Tensor:
    out = weight.new_zeros(*ids.shape, weight.shape[1], dtype=torch.float32)
    for rows in row_blocks(weight):
        inside = (ids >= rows.start) & (ids < rows.stop)
        out[inside] = exact_rows(weight, rows)[ids[inside] - rows.start]
    return out


def _wide(p: Tensor, rows: slice | None = None) -> Tensor:
    with unwatched():
        wide = exact_values(p).to(p.device, torch.float32, copy=True) if rows is None else exact_rows(p, rows)
        vars(wide.untyped_storage())["weight"] = p, rows
    return wide


def is_weight_copy(t: Tensor) -> bool:
    """Whether a dense tensor is a view of a weight that was cast for one op, by autocast or by `widened_on_use`."""
    cast = (t if (base := view_base(t)) is None else base).grad_fn
    if cast is not None and cast.name() == "ToCopyBackward0":
        return isinstance(getattr(cast.next_functions[0][0], "variable", None), nn.Parameter)
    return "weight" in vars(t.untyped_storage())


def _pack(t: Tensor) -> Any:
    """In place of a view of a widened weight, the graph saves how to make it again."""
    weight = vars(t.untyped_storage()).get("weight") if type(t) is Tensor and t.layout == torch.strided else None
    return t.detach() if weight is None else (weight, t.shape, t.stride(), t.storage_offset())


def _unpack(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    with unwatched():
        return _wide(*saved[0]).as_strided(*saved[1:])


class CopyOnWrite(TorchFunctionMode):
    """Adds to `snapshot` each weight that an op is about to edit, and each generator that one is about to draw from."""

    def __init__(self, snapshot: Snapshot, weights: Iterable[Tensor]) -> None:
        self.snapshot = snapshot
        self.weights = {_address(p): p for p in weights}

    def acts_on(self, func: Callable[..., Any]) -> bool:
        name = getattr(func, "__name__", "")
        return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with unwatched():
            if "out" in kwargs or self.acts_on(func):
                written = tensors(kwargs["out"] if "out" in kwargs else (*args, *kwargs.values())[:1])
                addresses = filter(None, map(_address, written))
                self.snapshot.add_tensors([self.weights[address] for address in addresses if address in self.weights])
            self.snapshot.add_object(kwargs.get("generator"))
        return func(*args, **kwargs)


def _address(t: Tensor) -> int:
    try:
        return id(t.untyped_storage())
    except (RuntimeError, ValueError):  # Sparse and lazy tensors have no storage, nor do those inside `torch.func`.
        return 0
