"""How a module with half weights runs, whatever dtype it is called with and whoever calls it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import HALVES, cast_floats, map_tensors
from learnkit.precision.cpu_kernels.overrides import cpu_kernels, cpu_kernels_in_backward


@contextmanager
def half_scope(device_type: str, dtype: torch.dtype, backward: bool) -> Iterator[None]:
    """What half work needs around both its forward and its backward pass."""
    # The fused transformer layers read their children's weights directly, and cannot mix half with fp32 ones.
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with cpu_kernels(dtype, backward=backward) if device_type == "cpu" and dtype in HALVES else nullcontext():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_attention)


def autocast(device_type: str, dtype: torch.dtype) -> torch.autocast:
    # The weights are half already. A cache would only serve stale casts of the few that are not.
    return torch.autocast(device_type, dtype, cache_enabled=False)


def widen(tree: Any, contiguous: bool = False) -> Any:
    """Half tensors as fp32."""

    def wide(t: Tensor) -> Tensor:
        if t.dtype not in HALVES:
            return t
        reorder = contiguous and t.layout == torch.strided and not t.is_nested
        return t.float().contiguous() if reorder else t.float()

    return map_tensors(wide, tree)


class HalfForward:
    """Replaces `forward` on one module instance. Hooks could not do this: Ctrl-C would leave autocast on.

    Called from half code, it just runs. Called from outside, or from a pinned parent, it turns autocast on and
    returns fp32. Pinned, it runs its own code in fp32.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = None
        self.dtype, self.device_type, self.pinned = torch.float16, "cpu", False
        self.needs_own_dtype = isinstance(module, (nn.RNNBase, nn.RNNCellBase, nn.RMSNorm))
        self.is_norm = isinstance(module, nn.RMSNorm)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the module's own arguments."""
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.pinned:
            args, kwargs = map_tensors(self._exact, (args, kwargs))
            with torch.autocast(self.device_type, enabled=False):
                return self._forward(args, kwargs)
        if self.needs_own_dtype:  # Autocast does not see to these layers' inputs and states.
            args, kwargs = cast_floats((args, kwargs), torch.float32 if self.is_norm else self.dtype)
        if torch.is_autocast_enabled(self.device_type) and torch.get_autocast_dtype(self.device_type) == self.dtype:
            return self._forward(args, kwargs)
        args, kwargs = map_tensors(self._usable, (args, kwargs))
        if torch.compiler.is_compiling():
            with autocast(self.device_type, self.dtype):
                return widen(self._forward(args, kwargs))
        with half_scope(self.device_type, self.dtype, backward=False), autocast(self.device_type, self.dtype):
            return map_tensors(self._ready_for_backward, widen(self._forward(args, kwargs), contiguous=True))

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _exact(self, t: Tensor) -> Tensor:
        return t.float() if t.is_floating_point() else t

    def _usable(self, t: Tensor) -> Tensor:
        """Autocast narrows fp32 where an op needs it, but leaves float64 alone and trips over the other half."""
        return t if t.dtype == self.dtype else self._exact(t)

    def _ready_for_backward(self, t: Tensor) -> Tensor:
        if t.grad_fn is not None and self.device_type == "cpu":
            dtype = self.dtype
            t.register_hook(lambda grad: cpu_kernels_in_backward(dtype))  # type: ignore[no-untyped-call]
        return t
