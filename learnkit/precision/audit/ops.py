"""What the audit learns from single ops, which the modules' inputs and outputs do not show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from learnkit._utils.torch_private import in_func_transform, unwatched, version
from learnkit._utils.tree import is_dense, stacked, tensors
from learnkit.precision.audit import thresholds

_SUMS = {"add", "sub", "radd", "rsub", "iadd", "isub"}


class LargestResult(TorchFunctionMode):
    """Notes the extremes of each result that an op gives in fp16."""

    def __init__(self) -> None:
        self._ends: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor:
            with unwatched():
                if result.dtype is torch.float16 and is_dense(result) and result.numel() and not in_func_transform():
                    self._ends += result.detach().aminmax()
        return result

    def peak(self) -> Tensor | None:
        """The largest size of any result, on the device, leaving out masks."""
        if not self._ends:
            return None
        ends = stacked(self._ends)
        return ends.where(ends > thresholds.MASK_HALF, 0).abs().max()


class MaskedRows(TorchFunctionMode):
    """Finds the positions whose attention mask hides every key, such as the left padding of a causal model.

    Each attention kernel gives them other values, so they are not compared. Whatever is computed from them, such as a
    pooled output or the loss, still is.
    """

    def __init__(self) -> None:
        self._hidden: dict[tuple[int, ...], Tensor] = {}  # By its shape, which is (batch, positions).
        self._masks: Any = WeakTensorKeyDictionary()  # Layers mostly share one, and each look at it is a read.

    def acts_on(self, func: Callable[..., Any]) -> bool:
        return getattr(func, "__name__", "") == "scaled_dot_product_attention"

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.acts_on(func) and not in_func_transform():
            mask = args[3] if args[3:] else (kwargs or {}).get("attn_mask")
            if type(mask) is Tensor:
                with unwatched():
                    self._note(mask, result.shape)
        return result

    def _note(self, mask: Tensor, shape: torch.Size) -> None:
        use = shape[:-1], 0 if mask.is_inference() else version(mask)
        if len(shape) > 2 and shape.numel() and self._masks.get(mask) != use:
            self._masks[mask] = use
            hidden = (mask < thresholds.MASK_HALF if mask.is_floating_point() else ~mask).all(-1)
            hidden = hidden.expand(shape[:-1]).reshape(shape[0], -1, shape[-2]).all(1)
            if hidden.any():
                self._hidden[hidden.shape] = hidden

    def blanked(self, t: Tensor) -> Tensor:
        """`t` with zeros at those positions. NaN and huge values stay, since they can spread to other positions."""
        hidden = self._hidden.get(t.shape[:2])
        if hidden is None or t.ndim < 3 or t.is_sparse:
            return t
        rows = hidden.to(t.device).reshape(*hidden.shape, *[1] * (t.ndim - 2))
        return t.detach().masked_fill(rows & (t.detach().abs() < -thresholds.MASK_HALF), 0)


class LastLayers(TorchFunctionMode):
    """Follows each layer's output through later ops, to find the last layers behind each prediction."""

    def __init__(self) -> None:
        self._layers: Any = WeakTensorKeyDictionary()

    def mark(self, output: Any, layer: str) -> None:
        for t in tensors(output):
            self._layers[t] = {layer}

    def of(self, t: Tensor) -> set[str] | None:
        """None if it comes from no layer that was marked."""
        return self._layers.get(t)  # type: ignore[no-any-return]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if outputs := tensors(args[0] if name == "__setitem__" else result):
            with unwatched():
                found = [self.of(t) for t in tensors((args, kwargs)) if t.is_floating_point() and t.ndim]
            if known := [layers for layers in found if layers is not None]:
                # Added to an anchor or a mean, a layer gives only an offset, and its rounding is as small as that.
                is_offset = len(known) < len(found) and name.strip("_") in _SUMS
                self._layers.update(dict.fromkeys(outputs, set() if is_offset else set().union(*known)))
        return result
