"""Switch a model between fp32 and half precision without losing a bit of it."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from learnkit._utils.notices import say
from learnkit._utils.shards import is_shard
from learnkit._utils.signals import at_safe_points
from learnkit._utils.torch_private import (
    add_state_dict_hooks,
    all_modules,
    catch_casts,
    own_buffers,
    own_parameters,
    recheck_when_compiled,
    stock_cast,
    uncompiled,
    without_state_dict_hooks,
)
from learnkit._utils.tree import HALVES
from learnkit.precision import by_hand, masters
from learnkit.precision.autocast import HalfForward, WeakMethod
from learnkit.precision.device_rules import STATISTICS_NORMS, keep_flat
from learnkit.precision.record import (
    DTYPES,
    NAMES,
    OWNER,
    RECORD,
    Precision,
    WeightMode,
    begin_training,
    half_modules,
    lock_of,
    record,
    refresh_half_copies,
    weights_of,
)
from learnkit.state.modules import device_of, own_attributes

NORMS = (*STATISTICS_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)

_FORWARD = "_learnkit_forward"  # Kept in fp32 too: a new one after each switch would have compiled code recompile.


def precision_of(model: nn.Module) -> Precision:
    """A model that learnkit has not switched is in the precision of most of its weights."""
    if RECORD in vars(model) and record(model).owner:
        return NAMES[record(model).dtype]
    sizes: Counter[torch.dtype] = Counter()
    for p in model.parameters():
        sizes[p.dtype] += 0 if nn.parameter.is_lazy(p) else p.numel()
    return NAMES.get(max(sizes, key=sizes.__getitem__, default=torch.float32), "fp32")


def set_precision(model: nn.Module, precision: Precision) -> None:
    """Switch `model` in place. Called with the precision it has, this converts new layers and ends training by hand."""
    if precision not in DTYPES:
        raise ValueError(f"The precision must be one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")
    with lock_of(model).writing(), at_safe_points():
        _switch(model, precision)


def _switch(model: nn.Module, precision: Precision) -> None:
    before, root = precision_of(model), record(model)
    if root.in_scope and root.mode >= WeightMode.REFERENCE:
        return
    if precision != before:
        if root.in_a_fit:
            raise RuntimeError(
                "The precision cannot change in mid-fit. Switch between two fits; the optimizer carries on."
            )
        if precision != "fp32" and {p.dtype for p in model.parameters()} == {torch.float64}:
            say(f"{precision}: the model was float64; its master weights are fp32 from here on.")
            model.float()
        root.inference_batches = 0
    root.owner, root.is_root, root.mode = id(model), True, root.mode if root.in_scope else WeightMode.HALF
    try:
        root.dtype = DTYPES[precision]
        install(model)
    except Exception:  # Such as out of memory, with some of the weights converted.
        root.dtype = DTYPES[before]
        install(model)
        raise
    if precision == "fp32":
        for p in model.parameters():
            vars(p).pop(masters.ARRIVED_AS, None)


def sync(model: nn.Module) -> None:
    """Take in whatever was done to the model by hand."""
    set_precision(model, precision_of(model))


def sync_if_changed(model: nn.Module, modules: list[nn.Module]) -> None:
    """A `sync` that reads no weight unless one of the model's `modules` is new, or was cast or trained by hand."""
    root, owner = record(model), id(model)
    dtype, mode = root.dtype, root.mode if root.in_scope else WeightMode.HALF
    for module in modules:
        own = module.__dict__.get(RECORD)
        if own is None or own.dtype is not dtype or own.mode is not mode or own.owner != owner:
            root.inference_batches = 0
            return sync(model)
    if dtype in HALVES and mode is WeightMode.HALF:
        refresh_half_copies(modules)


@contextmanager
def weight_mode(model: nn.Module, mode: WeightMode) -> Iterator[None]:
    """Inside, the model is in this mode. One that computes in fp32 already goes on doing so."""
    root = record(model)
    with root.lock.writing(), at_safe_points():
        if not root.owner:
            sync(model)
        outer = root.mode, root.in_scope
        try:
            root.mode, root.in_scope = mode if root.mode <= WeightMode.MASTER else max(mode, root.mode), True
            install(model)
            yield
        finally:
            root.mode, root.in_scope = outer
            install(model)


def exact_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Inside, the model is a plain fp32 model that holds its masters. Edits made there carry over to half."""
    return weight_mode(model, WeightMode.EXACT)


@contextmanager
def precision_held(model: nn.Module, held: bool = True) -> Iterator[None]:
    """Inside, a switch is refused. Code that switches back before the fit goes on lifts that with `held=False`."""
    root = record(model)
    outer = root.in_a_fit
    try:
        root.in_a_fit = held
        yield
    finally:
        root.in_a_fit = outer


def stays_fp32(module: nn.Module) -> bool:
    return isinstance(module, NORMS) or "" in record(module).pins


def half_weights(model: nn.Module) -> set[Tensor]:
    """The parameters that the model computes with in half. One that an fp32 module shares is not among them."""
    if record(model).dtype not in HALVES:
        return set()
    modules = all_modules(model)
    exact = {p for module in modules if stays_fp32(module) for p in weights_of(module)}
    return {p for module in modules for p in weights_of(module) if masters.can_be_half(p) or is_shard(p)} - exact


@torch.inference_mode(False)
def install(model: nn.Module, widen_pinned: bool = True) -> None:
    """Bring every module to the precision and the mode in the model's record.

    widen_pinned: False leaves pinned weights that arrived in half as they are, for the audit to widen op by op.
    """
    root, half, device_type = record(model), half_weights(model), device_of(model).type
    modules = all_modules(model)
    has_pins = any(record(module).pins for module in modules)
    for module in modules:
        own = record(module)
        own.model_has_pins = has_pins
        own.dtype, own.mode, own.in_scope, own.owner = root.dtype, root.mode, root.in_scope, root.owner
        own.lock, own.is_root = root.lock, root.is_root and module is model
        if device_type != "meta":  # A copy on "meta" is called with other weights, through `functional_call`.
            own.device_type = device_type
        forward = vars(module).get(_FORWARD) or _adopt(module)
        for p in filterfalse(is_shard, weights_of(module)):  # A shard is its master, and is gathered in half.
            if p in half and not _holds_master(p, root.mode):
                masters.narrow(p, root.dtype)
            elif p in half or widen_pinned or isinstance(module, NORMS) or _holds_master(p, WeightMode.REFERENCE):
                masters.widen(p)
            if p in half or OWNER in vars(p):
                vars(p)[OWNER] = root.owner if p in half else 0
        recheck_when_compiled(module)
        keep_flat(module)
        for buffer in own_buffers(module).values():
            if buffer is not None and buffer.dtype in HALVES:
                buffer.data = buffer.data.float()
        # The root's wrapper also makes another thread's call wait for the end of an audit.
        last_wrapped = WeightMode.REFERENCE if own.is_root else WeightMode.MASTER
        if root.dtype in HALVES and root.mode <= last_wrapped and uncompiled(module) is module:
            forward.install()
            half_modules.add(module)
        else:
            forward.remove()
    if half:
        vars(model).setdefault("parameters", _Parameters(model))
        by_hand.watch_optimizers()


def _holds_master(p: Tensor, mode: WeightMode) -> bool:
    if mode in (WeightMode.HALF, WeightMode.EXACT):
        return mode is WeightMode.EXACT
    is_trained = p.requires_grad and (mode is WeightMode.MASTER or p.dtype == torch.float32)
    return is_trained or not masters.arrived_half(p)


def _adopt(module: nn.Module) -> HalfForward:
    """Have casts, saving and loading on this instance reach the masters."""
    forward = vars(module)[_FORWARD] = HalfForward(module)
    catch_casts(module, _Cast(module))
    add_state_dict_hooks(module, after_save=_save_masters, before_load=_load_masters)
    vars(module)["__getstate__"] = _PickledState(module)
    if hasattr(type(module), "save_pretrained"):
        vars(module)["save_pretrained"] = _SavePretrained(module)
    return forward


def users_attributes(module: nn.Module) -> list[Any]:
    """The values of a module's plain attributes, without what learnkit keeps there."""
    values = [value for key, value in own_attributes(module).items() if key != RECORD]
    found = [value for value in values if not isinstance(value, WeakMethod)]
    return [*found, getattr(vars(module).get(_FORWARD), "replaced", None)]


def rebind_forward(copy: nn.Module) -> None:
    """Have a shallow copy of a module run its own `forward`, and not the original's."""
    if (original := vars(copy).get(_FORWARD)) is not None:
        own = vars(copy)[_FORWARD] = HalfForward(copy)
        own.replaced = original.replaced
        if vars(copy).get("forward") is original:
            vars(copy)["forward"] = own


class _PickledState(WeakMethod):
    """A model in fp32 with no pins is pickled and copied as plain torch, so loading needs no learnkit."""

    def __call__(self) -> Any:
        module, own = self.module, record(self.module)
        state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
        if own.dtype in HALVES or own.model_has_pins or not isinstance(state, dict):
            return state
        plain = {key: value for key, value in state.items() if key != RECORD and not isinstance(value, WeakMethod)}
        return without_state_dict_hooks(plain, _save_masters, _load_masters)


class _Parameters(WeakMethod):
    """torch's `AveragedModel` does its arithmetic on `parameters()`, and gives no other sign that it is about to."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is AveragedModel.update_parameters.__code__:
            begin_training(record(module).owner)
        return type(module).parameters(module, *args, **kwargs)


class _SavePretrained(WeakMethod):
    """Hugging Face notes the weights' dtype beside the masters, and `from_pretrained` rounds them to it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        with weight_mode(module, WeightMode.REFERENCE):
            return type(module).save_pretrained(module, *args, **kwargs)


def _save_masters(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, p in own_parameters(module).items():
        saved = state.get(prefix + name)
        if saved is not p and isinstance(saved, Tensor) and masters.MASTER in vars(p):  # `keep_vars` gives `p`.
            with torch.inference_mode(False):
                state[prefix + name] = masters.lend(p)


@torch.inference_mode(False)
def _load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    record(module).inference_batches = 0
    for name, p in own_parameters(module).items():
        values = state.get(prefix + name)
        if masters.can_be_half(p) and p.dtype in HALVES and isinstance(values, Tensor) and values.shape == p.shape:
            masters.assign(p, values)


class _Cast(WeakMethod):
    """`.half()`, `.bfloat16()` and `.float()` are switches, which round nothing away."""

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = self.module
        if isinstance(convert, _Uncaught):  # A parent is handling this cast.
            stock_cast(module, convert, recurse)
            return module
        probes = (torch.empty(0, dtype=dtype, device=device_of(module)) for dtype in (torch.float32, torch.float16))
        dtype, *other = {convert(probe).dtype for probe in probes}
        if other:  # A move or a change of memory format.
            stock_cast(module, _Uncaught(convert), recurse)
        elif dtype in HALVES:
            set_precision(module, NAMES[dtype])
            stock_cast(module, _Uncaught(convert, keep_dtype=True), recurse)
        else:
            set_precision(module, "fp32")
            stock_cast(module, _Uncaught(convert), recurse)
        install(module)
        return module


class _Uncaught:
    def __init__(self, convert: Callable[[Tensor], Tensor], keep_dtype: bool = False) -> None:
        self.convert, self.keep_dtype = convert, keep_dtype

    def __call__(self, t: Tensor) -> Tensor:
        cast = self.convert(t)
        return torch.empty_like(cast, dtype=t.dtype).copy_(t) if self.keep_dtype and cast.dtype != t.dtype else cast
