"""Pair (N, 1) predictions with (N,) targets row by row, where torch would broadcast them to (N, N)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from learnkit._utils.tree import map_tensors, tensors

# These read only the shape or the dtype of their second tensor.
_CONVERSIONS = (Tensor.view_as, Tensor.reshape_as, Tensor.type_as, Tensor.to)


def differ_in_unit_axes(pred: Any, y: Any) -> bool:
    """Whether these are tensors whose shapes differ, but only in axes of length 1."""
    both = isinstance(pred, Tensor) and isinstance(y, Tensor)
    return both and pred.shape != y.shape and _squeezed(pred.shape) == _squeezed(y.shape)


def reshape_targets(y: Tensor, pred: Tensor, advice: str, shape: Sequence[int] | None = None) -> Tensor:
    """`y` in `shape`, by default that of `pred`. Only axes of length 1 may differ; else the error gives `advice`."""
    shape = pred.shape if shape is None else shape
    if y.shape == shape:
        return y
    if _squeezed(y.shape) != _squeezed(shape):
        raise ValueError(
            f"The model's output has shape {tuple(pred.shape)} and the targets {tuple(y.shape)}, but it needs targets "
            f"of shape {tuple(shape)}. {advice}"
        )
    return y.reshape(shape)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]


class WouldBroadcast(Exception):
    """An op was given tensors of the predictions' shape and of the targets'."""


class BroadcastGuard(TorchFunctionMode):
    """Catches the ops of a user's function in which the shape of `pred` meets that of `y`.

    Reshaping beforehand would break the functions that line the two up themselves, some of them silently.

    By default such an op raises `WouldBroadcast`, and the caller starts again with equal shapes. A function that must
    run only once, such as a loss, gives `pair_in` instead: the ops that it selects get both sides in `pred`'s shape.
    Tensors that the function has reshaped, or that come from one side only, still broadcast, as ranking losses intend.
    """

    def __init__(
        self, pred: Tensor, y: Tensor, pair_in: Callable[[Any], bool] | None = None, others: Iterable[Tensor] = ()
    ) -> None:
        """others: further predictions and targets, of those two shapes."""
        self.shapes, self.pair_in = (pred.shape, y.shape), pair_in
        # For each tensor, the shape of the side that it was computed from.
        self.origins = {t: t.shape for t in (pred, y, *others)} if pair_in else {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sources = args[:1] if func is Tensor.__getitem__ else (args, kwargs)  # A mask only chooses rows.
        origins = {t: self.origins[t] for t in tensors(sources) if t in self.origins}
        given = {arg.shape for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Tensor)}
        if self.pair_in is None:
            if given.issuperset(self.shapes) and func not in _CONVERSIONS:
                raise WouldBroadcast
        elif self.pair_in(func):
            args, kwargs = self._paired(origins, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        if origins and isinstance(result, Tensor):
            sides = [side for side in self.shapes if side in origins.values()]
            self.origins[result] = next((side for side in sides if _has_rows_of(result, side)), sides[0])
        return result

    def _paired(self, origins: dict[Tensor, Any], arguments: Any) -> Any:
        rows = {t: origin for t, origin in origins.items() if _has_rows_of(t, origin)}
        if len(set(rows.values())) < 2 or len({t.numel() for t in rows}) > 1:
            return arguments
        like = next(t for t, origin in rows.items() if origin == self.shapes[0])
        return map_tensors(lambda t: t.reshape(like.shape) if t in rows else t, arguments)


@contextmanager
def rows_paired(pred: Any, yb: Any, pair_in: Callable[[Any], bool]) -> Iterator[None]:
    """A `BroadcastGuard` for each shape of an output that differs from that of a target in unit axes alone."""
    outputs, targets = tensors(pred), tensors(yb)
    pairs = {(p.shape, y.shape): (p, y) for p in outputs for y in targets if differ_in_unit_axes(p, y)}
    with ExitStack() as stack:
        for p, y in pairs.values():
            others = [t for t in outputs if t.shape == p.shape] + [t for t in targets if t.shape == y.shape]
            stack.enter_context(BroadcastGuard(p, y, pair_in, others))
        yield


def _has_rows_of(t: Tensor, shape: Sequence[int]) -> bool:
    """Whether `t` is laid out as `shape` is, perhaps with only some of its rows."""
    return t.ndim == len(shape) and t.shape[1:] == shape[1:]
