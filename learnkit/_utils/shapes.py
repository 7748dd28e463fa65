"""Pair (N, 1) predictions with (N,) targets row by row, where torch would broadcast them to (N, N)."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from learnkit._utils.tree import map_tensors, tensors

Op = Callable[..., Any]

_known_ops: dict[tuple[Any, ...], bool] = {}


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


@contextmanager
def rows_paired(pred: Any, yb: Any) -> Iterator[None]:
    """For a user's loss: an elementwise op on an output and a target gets both in the output's shape.

    Reshaping beforehand would break the losses that line the two up themselves, some of them silently. Tensors that
    the loss has reshaped, or that come from one side only, still broadcast, as ranking losses intend.
    """
    outputs, targets = tensors(pred), tensors(yb)
    shapes = dict.fromkeys((p.shape, y.shape) for p in outputs for y in targets if differ_in_unit_axes(p, y))
    with ExitStack() as stack:
        for pair in shapes:
            stack.enter_context(_PairRows(pair, (t for t in (*outputs, *targets) if t.shape in pair)))
        yield


class _PairRows(TorchFunctionMode):
    def __init__(self, shapes: tuple[torch.Size, torch.Size], given: Iterable[Tensor]) -> None:
        self.shapes = shapes  # The output's and the target's.
        self.origins = {t: t.shape for t in given}  # For each tensor, the shape of the side that it comes from.

    def __torch_function__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = args[:1] if func is Tensor.__getitem__ else (args, kwargs)  # An index only chooses rows.
        origins = {t: self.origins[t] for t in tensors(sources) if t in self.origins}
        rows = {t: origin for t, origin in origins.items() if _has_rows_of(t, origin)}
        both_sides = len(set(rows.values())) == 2 and len({t.numel() for t in rows}) == 1
        if both_sides and _is_elementwise(func, args, kwargs, rows):
            shape = next(t.shape for t, origin in rows.items() if origin == self.shapes[0])
            args, kwargs = map_tensors(lambda t: t.reshape(shape) if t in rows else t, (args, kwargs))
        result = func(*args, **kwargs)
        if origins and isinstance(result, Tensor):
            sides = [side for side in self.shapes if side in origins.values()]
            self.origins[result] = next((side for side in sides if _has_rows_of(result, side)), sides[0])
        return result


def _has_rows_of(t: Tensor, shape: Sequence[int]) -> bool:
    """Whether `t` is laid out as `shape` is, perhaps with only some of its rows."""
    return t.ndim == len(shape) and t.shape[1:] == shape[1:]


class WouldBroadcast(Exception):
    """An op was given tensors of the predictions' shape and of the targets'."""


class BroadcastGuard(TorchFunctionMode):
    """For a function that can be called again with equal shapes, as a metric can: raises where the two shapes meet."""

    def __init__(self, pred: Tensor, y: Tensor) -> None:
        self.shapes = {pred.shape, y.shape}

    def __torch_function__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = {t for t in tensors((args, kwargs)) if t.shape in self.shapes}
        meet = {t.shape for t in given} == self.shapes
        if meet and (func is Tensor.__getitem__ or _is_elementwise(func, args, kwargs, given)):
            raise WouldBroadcast
        return func(*args, **kwargs)


def _is_elementwise(op: Op, args: Any, kwargs: Any, operands: Collection[Tensor]) -> bool:
    """Whether `op` broadcasts these operands against each other, or needs them in one shape.

    An op broadcasts if expanding its operands beforehand does not change the shape of its result. That is tried once
    for each op, on tiny CPU tensors. torch's `pointwise` tag would miss aliases, and ops that go on to reduce.
    """
    small = {t: [min(n, 2) for n in t.shape] for t in tensors((args, kwargs))}

    def result_shapes(operand_shape: Sequence[int] | None) -> list[torch.Size] | None:
        def ones(t: Tensor) -> Tensor:
            shape = operand_shape if operand_shape is not None and t in operands else small[t]
            return torch.ones(shape, dtype=torch.float32 if t.is_floating_point() else t.dtype, device="cpu")

        small_args, small_kwargs = map_tensors(ones, (args, kwargs))
        try:
            result = op(*small_args, **small_kwargs)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return None
        return None if result is None else [t.shape for t in tensors(result)]

    key = (op, *((t.dtype, t in operands, *shape) for t, shape in small.items()))
    if key not in _known_ops:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            full_shape = np.broadcast_shapes(*(tuple(small[t]) for t in operands))
            as_given, expanded = result_shapes(None), result_shapes(full_shape)
        _known_ops[key] = expanded is not None and as_given in (None, expanded)
    return _known_ops[key]
