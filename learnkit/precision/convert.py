"""Switch a model between fp32 and half precision without losing a bit of it.

Each module keeps a `Record` of its own, so a part of a model can be copied, pickled or reused as a whole one can.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.notices import say
from learnkit._utils.signals import at_safe_points
from learnkit._utils.torch_private import catch_casts, own_buffers, own_parameters, stock_cast, uncompiled
from learnkit._utils.tree import HALVES
from learnkit.precision.forward import HalfForward
from learnkit.precision.pair import Pair

Precision = Literal["fp32", "fp16", "bf16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)

# Pins that are not modules.
INPUT, LAYOUT = "<input>", "<channels_last>"

_in_a_fit: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Record:
    """What learnkit keeps on a module."""

    installs = 0  # Of any model. Whoever keeps a list of pairs makes it anew when this has changed.

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.dtype = torch.float32
        self.pairs: dict[str, Pair] = {}
        self.forward = HalfForward(module)
        self.pins: dict[str, str] = {}  # Why the module itself ("") or, in a root, INPUT or LAYOUT is kept as in fp32.
        self.channels_last = False
        self.released = False  # The masters are in the module for a moment.
        self.inferred = 0  # Batches run without training since the model last changed; audits are due by this count.

    def cast(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`.half()` and `.float()` are switches, and every other cast applies to the masters."""
        if isinstance(convert, _Uncaught):
            stock_cast(self.module, convert, recurse)
            return self.module
        device = device_of(self.module)
        asked = {convert(torch.empty(0, dtype=dtype, device=device)).dtype for dtype in (torch.float32, torch.float16)}
        if len(asked) > 1:
            with exact_weights(self.module):
                stock_cast(self.module, _Uncaught(convert, keep_dtype=False), recurse)
            return self.module
        dtype = asked.pop()
        with exact_weights(self.module):
            stock_cast(self.module, _Uncaught(convert, keep_dtype=dtype in HALVES), recurse)
        set_precision(self.module, NAMES.get(dtype, "fp32"))
        return self.module


class _Uncaught:
    def __init__(self, convert: Callable[[Tensor], Tensor], keep_dtype: bool) -> None:
        self.convert, self.keep_dtype = convert, keep_dtype

    def __call__(self, t: Tensor) -> Tensor:
        cast = self.convert(t)
        return torch.empty_like(cast, dtype=t.dtype).copy_(t) if self.keep_dtype and cast.dtype != t.dtype else cast


def record(module: nn.Module) -> Record:
    """The module's record, made on first use."""
    found: Record | None = vars(module).get("_learnkit")
    if found is None:
        found = vars(module)["_learnkit"] = Record(module)
        catch_casts(module, found.cast)
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_load_state_dict_pre_hook(_load_into_masters)  # type: ignore[no-untyped-call]
    return found


def _load_into_masters(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    record(module).inferred = 0
    for name, pair in record(module).pairs.items():
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == pair.master.shape and value.dtype not in HALVES:
            pair.master.data.copy_(value.detach())


def device_of(model: nn.Module) -> torch.device:
    first = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def exact_dtype(model: nn.Module) -> torch.dtype:
    """What unrounded inputs and targets are brought to: float64 for a float64 model, and else fp32."""
    first = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    return torch.float64 if first == torch.float64 else torch.float32


def precision_of(model: nn.Module) -> Precision:
    """A model that learnkit has not met is in the precision of most of its weights."""
    if "_learnkit" in vars(model):
        return NAMES[record(model).dtype]
    sizes: Counter[torch.dtype] = Counter()
    for p in model.parameters():
        sizes[p.dtype] += 0 if nn.parameter.is_lazy(p) else p.numel()
    return NAMES.get(max(sizes, key=sizes.__getitem__, default=torch.float32), "fp32")


@at_safe_points()
def set_precision(model: nn.Module, precision: Precision) -> None:
    """Switch `model` in place. Called with the precision it has, this takes in edits and new layers."""
    if precision not in DTYPES:
        raise ValueError(f"The precision must be one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")
    if record(model).released:
        return
    if _in_a_fit.get(model) and precision != precision_of(model):
        raise RuntimeError("The precision cannot change in mid-fit. Switch between two fits; the optimizer carries on.")
    pairs = _release(model)
    if record(model).dtype != DTYPES[precision]:
        record(model).inferred = 0
        if precision != "fp32" and {p.dtype for p in model.parameters()} == {torch.float64}:
            say(f"{precision}: the model was float64; its master weights are fp32 from here on.")
            model.float()
    _install(model, DTYPES[precision], pairs)


def sync(model: nn.Module) -> None:
    """Take in whatever was done to the model by hand."""
    set_precision(model, precision_of(model))


def sync_if_mixed(model: nn.Module, modules: list[nn.Module]) -> None:
    """A `sync` that reads no weight unless a module is new or was cast by itself."""
    dtype = record(model).dtype
    if [m for m in modules if (own := m.__dict__.get("_learnkit")) is None or own.dtype is not dtype]:
        record(model).inferred = 0
        sync(model)


@contextmanager
def exact_weights(model: nn.Module) -> Iterator[None]:
    """Inside, the model is a plain fp32 model that holds its masters. Edits made there carry over to half."""
    dtype, root = DTYPES[precision_of(model)], record(model)
    if root.released:
        yield
        return
    with at_safe_points():
        pairs = _release(model)
        try:
            root.released = True
            yield
        finally:
            root.released = False
            _install(model, dtype, pairs)


@contextmanager
def in_layout(model: nn.Module, channels_last: bool) -> Iterator[None]:
    """Only for the length of a block, because `view` fails on such weights and on what they compute."""
    if not channels_last:
        yield
        return
    try:
        record(model).channels_last = True
        sync(model)
        yield
    finally:
        record(model).channels_last = False
        sync(model)


@contextmanager
def precision_held(model: nn.Module, held: bool = True) -> Iterator[None]:
    """Inside, a switch is refused. Code that switches back before the fit goes on lifts that with `held=False`."""
    outer = _in_a_fit.get(model, False)
    try:
        _in_a_fit[model] = held
        yield
    finally:
        _in_a_fit[model] = outer


def pairs_of(model: nn.Module) -> list[Pair]:
    return list(dict.fromkeys(pair for module in model.modules() for pair in record(module).pairs.values()))


def params_of(opt: Optimizer) -> list[Tensor]:
    return [p for group in opt.param_groups for p in group["params"]]


def masters(model: nn.Module) -> list[nn.Parameter]:
    """The model's exact parameters, in the order of `model.parameters()`. These are what an optimizer must hold."""
    master_of = {pair.half: pair.master for pair in pairs_of(model)}
    return list(dict.fromkeys(master_of.get(p, p) for p in model.parameters()))


@torch.inference_mode(False)
def _release(model: nn.Module) -> list[Pair]:
    """Put the masters and the plain `forward` back into the modules."""
    pairs = {pair.half: pair for pair in pairs_of(model)}
    adopted = set()
    for module in model.modules():
        table, forward = own_parameters(module), record(module).forward
        for name, p in list(table.items()):
            if (pair := pairs.get(p)) is not None:
                if pair not in adopted:
                    adopted.add(pair)
                    pair.unpark()
                    pair.adopt()
                table[name] = pair.master
        for t in chain(table.values(), own_buffers(module).values()):
            if t is not None and t.dtype in HALVES:
                t.data, t.grad = t.data.float(), None
        if vars(module).get("forward") is forward:
            del vars(module)["forward"]
            if forward.replaced is not None:
                vars(module)["forward"] = forward.replaced
    return list(pairs.values())


@torch.inference_mode(False)
def _install(model: nn.Module, dtype: torch.dtype, old: list[Pair]) -> None:
    """Give the modules half stand-ins. Earlier ones are kept, since compiled code and users may refer to them."""
    Record.installs += 1
    modules, root = list(model.modules()), record(model)
    channels_last = root.channels_last and LAYOUT not in root.pins
    reusable = {pair.master: pair for pair in old if pair.dtype == dtype}
    # A weight that is shared with an fp32 module stays one fp32 parameter.
    exact = {p for m in modules if dtype not in HALVES or _stays_fp32(m) for p in own_parameters(m).values()}
    pairs: dict[nn.Parameter, Pair] = {}
    device_type = device_of(model).type
    for module in modules:
        own, table = record(module), own_parameters(module)
        halved = {name: p for name, p in table.items() if p not in exact and _can_be_half(p)}
        for p in halved.values():
            if p not in pairs:
                layout = channels_last and p.ndim == 4 and isinstance(module, (nn.Conv2d, nn.ConvTranspose2d))
                if (pair := reusable.get(p)) is not None:
                    pair.follow(layout)
                    pairs[p] = pair
                else:
                    pairs[p] = Pair(p, dtype, layout)
        own.dtype, own.pairs = dtype, {name: pairs[p] for name, p in halved.items()}
        for name, pair in own.pairs.items():
            table[name] = pair.half
        if dtype in HALVES and uncompiled(module) is module:
            forward = own.forward
            forward.dtype, forward.device_type, forward.pinned = dtype, device_type, "" in own.pins
            forward.replaced, vars(module)["forward"] = vars(module).get("forward"), forward
    for pair in pairs.values():
        pair.park()


def _stays_fp32(module: nn.Module) -> bool:
    return isinstance(module, NORMS) or "" in record(module).pins


def _can_be_half(p: Tensor | None) -> bool:
    return type(p) is nn.Parameter and p.dtype == torch.float32 and p.layout == torch.strided
