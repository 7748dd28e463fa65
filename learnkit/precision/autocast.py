"""How a module of a half model runs, whatever dtype it is called with and whoever calls it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from learnkit._utils import torch_private
from learnkit._utils.attention import FUSED_LAYERS, unfused
from learnkit._utils.tree import HALVES, cast_floats, is_dense, map_tensors, tensors
from learnkit.precision import device_rules, masters
from learnkit.precision.cpu_kernels.overrides import cpu_kernels, cpu_kernels_in_backward
from learnkit.precision.record import (
    INPUT,
    LAYOUT,
    OWNER,
    RECORD,
    Record,
    WeightMode,
    begin_training,
    checked_owners,
    half_modules,
    record,
    refresh_half_copies,
    weights_of,
)


def half_scope(model: nn.Module, device_type: str, dtype: torch.dtype, backward: bool) -> AbstractContextManager[None]:
    """What half work needs around both its forward and its backward pass."""
    on_cpu = device_type == "cpu" and dtype in HALVES
    return cpu_kernels(dtype, backward=backward, model=model) if on_cpu else nullcontext()


@contextmanager
def autocast(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    """One forward pass. A weight that it uses many times, as a recurrent cell does, is cast once."""
    try:
        with torch.autocast(device_type, dtype, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()  # Inside a user's own autocast, the copies would outlive the optimizer's step.


def half_forward(model: nn.Module, device_type: str, forward: Callable[[Any], Any], xb: Any) -> Any:
    """`forward(xb)` as a half model computes a batch: half inputs, autocast, and fp32 outputs."""
    root: Record = vars(model)[RECORD]
    if root.dtype not in HALVES or root.mode >= WeightMode.REFERENCE:
        return widen(forward(xb), contiguous=True)
    channels_last = root.channels_last and LAYOUT not in root.pins  # Convolutions follow their input's memory format.
    xb = map_tensors(partial(_as_input, None if INPUT in root.pins else root.dtype, channels_last), xb)
    with autocast(device_type, root.dtype):
        return widen(forward(xb), contiguous=True)


def _as_input(dtype: torch.dtype | None, channels_last: bool, t: Tensor) -> Tensor:
    """With one copy at most."""
    if not t.is_floating_point():
        return t
    if channels_last and t.ndim == 4 and is_dense(t):
        return t.to(dtype or t.dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)
    return t.to(dtype or t.dtype)


def widen(tree: Any, contiguous: bool = False) -> Any:
    """Half tensors as fp32. contiguous: and no result in channels_last, which the user did not ask for."""
    return map_tensors(partial(widened, contiguous=contiguous), tree)


def widened(t: Tensor, contiguous: bool) -> Tensor:
    is_half = t.dtype in HALVES
    if contiguous and is_dense(t) and (is_half or t.ndim == 4):
        t = t.contiguous()
    return t.float() if is_half else t


class WeakMethod:
    """A callable that a module holds in place of a method. A strong reference back would keep a dropped model alive."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("This method's module is gone. Keep a reference to the module, and call that.")
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))


class HalfForward(WeakMethod):
    """Replaces `forward` on one module instance. Hooks could not do this: Ctrl-C would leave autocast on.

    Called from half code, it just runs. Called from outside, or from a pinned parent, it turns autocast on and
    returns fp32. Pinned, it runs its own code in fp32.
    """

    call_by_hand: ClassVar[Callable[[nn.Module, Any, Any], Any]]
    """Audits a call of a whole model from the user's code. The audit builds on this module, so the package sets it."""

    needs_special_handling = True
    """Whether a call from half code needs more than to be passed on. Few do."""

    was_idle: bool | None = None
    """Whether it only passed on every call of the pass that `Bypass` watched. None if it got no call."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.replaced: Callable[..., Any] | None = None  # A `forward` that was set on the instance before.
        self.record = record(module)
        # Autocast does not see to the dtypes of these layers.
        self.recurrent = isinstance(module, (nn.RNNBase, nn.RNNCellBase))
        self.follows_weight = isinstance(module, (nn.RMSNorm, nn.EmbeddingBag, nn.Bilinear))
        self.embeds = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        self.fuses = isinstance(module, FUSED_LAYERS)

    def install(self) -> None:
        attributes = vars(self.module)
        special_layer = self.recurrent or self.follows_weight or self.embeds or self.fuses
        self.needs_special_handling = special_layer or self._is_wide_norm()
        if attributes.get("forward") is not self:
            self.replaced, attributes["forward"] = attributes.get("forward"), self

    def remove(self) -> None:
        attributes = vars(self.module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.replaced is not None:
                attributes["forward"] = self.replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the module's own arguments."""
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = self.record
        if own.is_root and not (torch.compiler.is_compiling() or own.in_a_fit or own.lock.is_held()):
            return HalfForward.call_by_hand(self.module, args, kwargs)
        in_half = torch.is_autocast_enabled(own.device_type) and torch.get_autocast_dtype(own.device_type) == own.dtype
        is_idle = in_half and not (own.pins or self.needs_special_handling)
        if not torch.compiler.is_compiling() and self.was_idle is not False:
            self.was_idle = is_idle and not own.is_root
        if is_idle or own.mode >= WeightMode.REFERENCE:
            return self._call_module(args, kwargs)
        if "" in own.pins:
            args, kwargs = cast_floats((args, kwargs), torch.float32)
            with torch.autocast(own.device_type, enabled=False):
                return self._forward(args, kwargs)
        if in_half:
            return self._in_half(args, kwargs)
        args, kwargs = map_tensors(self._usable, (args, kwargs))
        if torch.compiler.is_compiling():
            with torch.autocast(own.device_type, own.dtype):
                return widen(self._in_half(args, kwargs))
        return self._from_outside(args, kwargs)

    def _from_outside(self, args: Any, kwargs: Any) -> Any:
        own, module = self.record, self.module
        if own.mode is WeightMode.HALF:
            refresh_half_copies(torch_private.all_modules(module))
        may_begin_training = (
            own.mode is WeightMode.HALF and torch.is_grad_enabled() and torch_private.can_hook_saved_tensors()
        )
        with (
            self._compile_scope(),
            half_scope(module, own.device_type, own.dtype, backward=False),
            autocast(own.device_type, own.dtype),
            _saving_by_value() if may_begin_training else nullcontext(),
        ):
            output = widen(self._in_half(args, kwargs), contiguous=True)
        for t in () if torch_private.in_func_transform() else tensors(output):
            if t.grad_fn is not None:
                t.register_hook(partial(_in_backward, own, may_begin_training))  # type: ignore[no-untyped-call]
        return output

    def _compile_scope(self) -> AbstractContextManager[Any]:
        """A fit has entered it already."""
        own = self.record
        by_hand = own.is_root and not own.in_a_fit and torch.is_grad_enabled()
        if by_hand and torch_private.has_compiled_part(torch_private.all_modules(self.module)):
            return torch_private.backward_compiled_without_autocast(own.device_type)
        return nullcontext()

    def _is_wide_norm(self) -> bool:
        on_device = self.record.device_type in device_rules.NORMS_NEED_FP32
        return on_device and isinstance(self.module, device_rules.STATISTICS_NORMS)

    def _in_half(self, args: Any, kwargs: Any) -> Any:
        if self.recurrent:
            args, kwargs = cast_floats((args, kwargs), self.record.dtype)
        elif self.follows_weight:
            args, kwargs = cast_floats((args, kwargs), getattr(self.module.weight, "dtype", torch.float32))
        own = self.record
        if self._is_wide_norm():
            return device_rules.norm_in_fp32(self._forward, args, kwargs, own.device_type)
        if self.recurrent and own.device_type == "cuda" and own.dtype is torch.bfloat16:
            with device_rules.RecurrentInBf16():
                return self._forward(args, kwargs)
        output = self._forward(args, kwargs)
        # An fp32 embedding would make all of a transformer's residual stream fp32.
        return cast_floats(output, self.record.dtype) if self.embeds or self.recurrent else output

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if self.fuses and not self.module.training:
            return unfused(self.module, self._call_module, args, kwargs)
        return self._call_module(args, kwargs)

    def _call_module(self, args: Any, kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        module = self.module
        return type(module).forward(module, *args, **kwargs)

    def _usable(self, t: Tensor) -> Tensor:
        """Autocast narrows fp32 where an op needs it, but leaves float64 alone and trips over the other half."""
        if t.dtype == self.record.dtype or not t.is_floating_point():
            return t
        return t.to(self.record.dtype) if t.is_meta else t.float()  # There is no autocast on "meta".

    def __getstate__(self) -> dict[str, Any]:
        """`deepcopy` drops a parameter's attributes, and so its master. They travel here."""
        refresh_half_copies([self.module])
        ours = (masters.MASTER, masters.ARRIVED_AS, OWNER)
        notes = [(p, {key: vars(p)[key] for key in ours if key in vars(p)}) for p in weights_of(self.module)]
        return super().__getstate__() | {"notes": notes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for p, notes in state.pop("notes"):
            vars(p).update(notes)
            if master := notes.get(masters.MASTER):
                master["version"] = torch_private.version(master["values"])
        super().__setstate__(state)
        half_modules.add(self.module)


def _saving_by_value() -> AbstractContextManager[None]:
    """A graph saves a parameter by reference, and its backward pass would fail once that holds the fp32 master."""
    pack, unpack = torch_private.current_saved_tensor_hooks()
    return torch.autograd.graph.saved_tensors_hooks(lambda t: pack(t.detach()), unpack)


def _in_backward(own: Record, begins_training: bool, grad: Tensor) -> None:
    """Runs when a backward pass reaches the output of a call from outside."""
    checked_owners.discard(own.owner)
    if own.device_type == "cpu" and own.dtype in HALVES:
        cpu_kernels_in_backward(own.dtype)
    if begins_training:
        torch_private.after_this_backward(partial(begin_training, own.owner))
