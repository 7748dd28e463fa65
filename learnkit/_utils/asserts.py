"""Keep bad indices, labels and probabilities away from GPU kernels.

On a CPU such a value raises an error. On CUDA it trips a device-side assert, after which the process cannot use the
GPU again. `AssertGuard` replaces the value before the kernel sees it, and records that it did.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from learnkit._utils.host_copies import host_copy
from learnkit._utils.torch_private import in_func_transform, unwatched
from learnkit._utils.tree import is_dense, stacked


class OutOfRangeError(ValueError):
    """An op was given an index, a label or a token id that it has no place for."""


class NonFiniteProbabilityError(OutOfRangeError):
    """An op was given a probability that is NaN or infinite, as after an overflow."""


class _Check(NamedTuple):
    """What one op was given. `below` and `above` are how far its values left the range, so 0 if they were valid."""

    below: Tensor
    above: Tensor
    low: float
    high: float
    message: str  # With `{}` for the value.

    def error(self) -> OutOfRangeError | None:
        below, above = torch.stack([self.below, self.above]).tolist()
        if below == above == 0:
            return None
        value = self.high + above if above > 0 else self.low + below
        kind = OutOfRangeError if math.isfinite(value) else NonFiniteProbabilityError
        return kind(self.message.format(value if isinstance(value, int) else f"{value:.7g}"))


class AssertGuard(TorchFunctionMode):
    """Inside, ops that can assert on a GPU get valid inputs only. It can be entered many times.

        with AssertGuard() as guard:
            loss = F.cross_entropy(logits, labels)
        if error := guard.error():
            raise error

    Nothing is read from the device until `error`. Valid inputs give the same results and gradients as without the
    guard. After an invalid one the results are meaningless, but the backward pass is safe too, since autograd saved the
    replacement. Ops on the CPU are left to raise their own errors. Compiled code, TorchScript and `torch.func`
    transforms are not guarded.

    blocking: wait for the device at each guarded op, and raise its error there, as a CPU would.
    """

    def __init__(self, blocking: bool = False) -> None:
        self.blocking = blocking
        self.n_checked = 0  # Tensors so far.
        self._checks: list[_Check] = []

    def __enter__(self) -> "AssertGuard":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def acts_on(self, func: Callable[..., Any]) -> bool:
        return func in _RULES

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or (rule := _RULES.get(func)) is None or in_func_transform():
            return func(*args, **(kwargs or {}))
        call = _Call(func.__name__, list(args), dict(kwargs or {}))
        with unwatched():
            first = call.get(0, "input")
            if _can_check(first) and not first.is_cpu:
                rule(self, call)
        return func(*call.args, **call.kwargs)

    def excesses(self) -> list[Tensor]:
        """How far the guarded values left their ranges, as 0-d tensors on the device. All 0 if none was replaced."""
        return [end for check in self._checks for end in (check.below, check.above)]

    def tripped(self) -> Tensor | None:
        """Whether any value was replaced, as a 0-d bool tensor on the device. None if no op was guarded."""
        return stacked(ends).any() if (ends := self.excesses()) else None

    def error(self) -> OutOfRangeError | None:
        """The error for the first op that was given a bad value, if any. This reads from the device."""
        return next(filter(None, (check.error() for check in self._checks))) if self.tripped() else None

    def take(self) -> "AssertGuard | None":
        """Move what has been recorded so far to a new guard. None if no op was guarded."""
        if not self._checks:
            return None
        taken = AssertGuard()
        taken._checks, self._checks = self._checks, []
        return taken

    def embedding_ids(self, ids: Tensor, size: int) -> Tensor:
        """`ids`, made valid for an embedding of `size` rows. The guard need not be entered for this."""
        message = (
            f"An embedding was given the id {{}}, but its size is {size}, so ids must be from 0 to {size - 1}. "
            "Number ids from 0, and make the embedding large enough for all of them, added tokens included. "
            "If these are positions, the sequence is too long."
        )
        safe: Tensor = self.integers(ids, 0, size - 1, message)
        return safe

    def integers(self, values: Any, low: int, high: int, message: str, ignore: int | None = None) -> Any:
        """`values`, clamped to a range, except where they are `ignore`. Other dtypes are left for torch to judge."""
        if not _can_check(values) or values.dtype not in (torch.int64, torch.int32) or not values.numel():
            return values
        self.n_checked += 1
        if (source := host_copy(values)) is not None:
            with suppress(OutOfRangeError):  # The copy misses an edit through `.data`, so the device has the last word.
                AssertGuard().integers(source, low, high, message, ignore)
                return values
            AssertGuard().integers(values.cpu(), low, high, message, ignore)
            return values
        if high < low:  # There is no valid value to put in its place.
            raise OutOfRangeError(message.format("of a missing element"))
        shape, is_expanded = values.shape, 0 in values.stride()
        if is_expanded:  # A copy of it could be far larger.
            values = values[tuple(slice(None if stride else 1) for stride in values.stride())]
        limits = torch.iinfo(values.dtype)
        safe = values.clamp(max(low, limits.min), min(high, limits.max))
        if ignore is not None:
            safe = torch.where(values == ignore, values, safe)
        self.note(values - safe, low, high, message)
        return safe.expand(shape) if is_expanded else safe

    def floats(self, values: Any, high: float, message: str) -> Any:
        """`values`, with 0.5 in place of each that is NaN or not from 0 to `high`."""
        if not _can_check(values) or not values.is_floating_point() or not values.numel():
            return values
        self.n_checked += 1
        high = min(high, torch.finfo(values.dtype).max)
        excess = values.detach() - values.detach().clamp(0, high)
        self.note(excess, 0.0, high, message)
        safe = values.clone()  # Unlike `where`, this saves no tensor that a checkpointed layer's second run would lack.
        safe.detach().masked_fill_(excess != 0, 0.5)
        return safe

    def note(self, excess: Tensor, low: float, high: float, message: str) -> None:
        """Record how far each value is outside a range. On the host that costs no wait, so a bad one raises at once."""
        below, above = excess.aminmax()
        check = _Check(below, above, low, high, message)
        if not (self.blocking or excess.is_cpu):
            self._checks.append(check)
        elif error := check.error():
            raise error


class _Call(NamedTuple):
    """The arguments of one op, each of which may be given by position or by name."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replace(self, position: int, name: str, change: Callable[[Any], Any]) -> None:
        if position < len(self.args):
            self.args[position] = change(self.args[position])
        elif name in self.kwargs:
            self.kwargs[name] = change(self.kwargs[name])


def _can_check(t: Any) -> bool:
    return isinstance(t, Tensor) and is_dense(t) and not t.is_meta


def _index(guard: AssertGuard, op: str, index: Any, size: int, wraps: bool) -> Any:
    low = -size if wraps else 0
    message = f"{op} was given the index {{}}, but that dimension has size {size}: it allows {low} to {size - 1}."
    return guard.integers(index, low, size - 1, message)


def _along_dim(guard: AssertGuard, call: _Call, wraps: bool = False) -> None:
    """`op(input, dim, index, ...)`."""
    data, dim = call.get(0, "input"), call.get(1, "dim")
    if isinstance(dim, int) and -data.ndim <= dim < data.ndim:
        call.replace(2, "index", lambda index: _index(guard, call.op, index, data.shape[dim], wraps))


def _take(guard: AssertGuard, call: _Call) -> None:
    call.replace(1, "index", lambda index: _index(guard, call.op, index, call.get(0, "input").numel(), wraps=True))


def _take_along_dim(guard: AssertGuard, call: _Call) -> None:
    data, dim = call.get(0, "input"), call.get(2, "dim")
    size = data.numel() if dim is None else data.size(dim)
    call.replace(1, "indices", lambda index: _index(guard, call.op, index, size, wraps=dim is not None))


def _subscript(guard: AssertGuard, call: _Call) -> None:
    """`input[index]`, an assignment to it, or `index_put`."""
    data, index = call.get(0, "input"), call.get(1, "indices")
    is_many = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(i, Tensor) for i in index))
    parts = list(index) if is_many else [index]
    arrays = {place: array for place, part in enumerate(parts) if (array := _as_array(part)) is not None}
    if not arrays or not all(array.numel() for array in arrays.values()):
        return
    widths = [_dims_indexed(arrays.get(place, part)) for place, part in enumerate(parts)]
    if (spare := data.ndim - sum(widths)) < 0:
        return
    for place, array in arrays.items():
        dim = sum(widths[:place]) + (spare if any(part is ... for part in parts[:place]) else 0)
        if array.dtype in (torch.int64, torch.int32):
            safe = _index(guard, "Tensor indexing", array, data.shape[dim], wraps=True)
            parts[place] = parts[place] if array.is_cpu else safe
    if is_many:
        call.replace(1, "indices", lambda _: parts if isinstance(index, list) else tuple(parts))
    else:
        call.replace(1, "indices", lambda _: parts[0])


def _as_array(part: Any) -> Tensor | None:
    """A part of a subscript that a kernel will look up. torch checks single numbers and slices on the host."""
    if isinstance(part, np.ndarray) or (isinstance(part, (list, range)) and all(type(i) is int for i in part)):
        part = torch.from_numpy(np.array(part))
    return part if _can_check(part) and part.ndim else None


def _dims_indexed(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _embedding(guard: AssertGuard, call: _Call) -> None:
    call.replace(0, "input", lambda ids: guard.embedding_ids(ids, call.get(1, "weight").shape[0]))


def _embedding_bag(guard: AssertGuard, call: _Call) -> None:
    _embedding(guard, call)
    count = call.get(0, "input").numel()
    message = f"embedding_bag was given the offset {{}}, but there are only {count} ids."
    call.replace(2, "offsets", lambda offsets: guard.integers(offsets, 0, count, message))


def _one_hot(guard: AssertGuard, call: _Call) -> None:
    count = call.get(1, "num_classes", -1)
    high, allowed = (count - 1, f"from 0 to {count - 1}") if count > 0 else (torch.iinfo(torch.int64).max, "0 or more")
    message = f"one_hot was given the label {{}}, but its labels must be {allowed}."
    call.replace(0, "input", lambda labels: guard.integers(labels, 0, high, message))


def _labels(guard: AssertGuard, op: str, labels: Any, count: int, ignore: int | None) -> Any:
    message = (
        f"{op} was given the label {{}}, but the model has {count} outputs, so labels must be from 0 to {count - 1}. "
        "Number the classes from 0, and give the model one output for each."
    )
    is_bytes = isinstance(labels, Tensor) and labels.dtype == torch.uint8
    return guard.integers(labels.long() if is_bytes else labels, 0, count - 1, message, ignore)


def _class_loss(guard: AssertGuard, call: _Call, ignore: int | None = None) -> None:
    """`loss(input, target, ...)`. torch passes all of its further arguments to a mode by name."""
    scores, ignore = call.get(0, "input"), call.kwargs.get("ignore_index", ignore)
    if scores.ndim:
        count = scores.shape[min(1, scores.ndim - 1)]
        call.replace(1, "target", lambda labels: _labels(guard, call.op, labels, count, ignore))


def _linear_class_loss(guard: AssertGuard, call: _Call) -> None:
    count, ignore = call.get(1, "linear_weight").shape[0], call.kwargs.get("ignore_index")
    call.replace(2, "target", lambda labels: _labels(guard, call.op, labels, count, -100 if ignore is None else ignore))


def _probabilities(guard: AssertGuard, call: _Call, position: int = 0, name: str = "input", advice: str = "") -> None:
    message = f"{call.op} was given the probability {{}}, but probabilities must be from 0 to 1.{advice}"
    call.replace(position, name, lambda values: guard.floats(values, 1.0, message))


def _binary_loss(guard: AssertGuard, call: _Call) -> None:
    message = f"{call.op} was given the target {{}}, but targets must be from 0 to 1."
    call.replace(1, "target", lambda targets: guard.floats(targets, 1.0, message))
    _probabilities(guard, call, advice=" For scores before a sigmoid, use BCEWithLogitsLoss.")


def _bernoulli(guard: AssertGuard, call: _Call) -> None:
    if call.get(1, "p") is not None:
        _probabilities(guard, call, 1, "p")
    elif call.op != "bernoulli_":  # Which overwrites its input.
        _probabilities(guard, call)


def _weights(guard: AssertGuard, call: _Call) -> None:
    message = f"{call.op} was given the value {{}}, but its input must be finite and not negative."
    call.replace(0, "input", lambda values: guard.floats(values, math.inf, message))


def _multinomial(guard: AssertGuard, call: _Call) -> None:
    _weights(guard, call)
    if (weights := call.get(0, "input")).numel():
        is_empty = (weights == 0).all(-1, keepdim=True)
        guard.note(is_empty.int(), 0, -1, "multinomial was given a row whose sum is {}.")
        call.replace(0, "input", lambda _: weights.masked_fill(is_empty, 1))


def _spellings(*names: str) -> list[Callable[..., Any]]:
    """Each op as a function, a method and an in-place method, where this version of torch has those."""
    places = [(owner, name + end) for name in names for owner, end in ((torch, ""), (Tensor, ""), (Tensor, "_"))]
    return [getattr(owner, name) for owner, name in places if hasattr(owner, name)]


_RULES: dict[Callable[..., Any], Callable[[AssertGuard, _Call], None]] = {
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__, torch.index_put_, *_spellings("index_put")], _subscript),
    **dict.fromkeys(_spellings("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(_spellings("index_select", "index_add", "index_copy", "index_reduce"), _along_dim),
    **dict.fromkeys(_spellings("index_fill"), partial(_along_dim, wraps=True)),
    **dict.fromkeys(_spellings("take", "put"), _take),
    **dict.fromkeys(_spellings("take_along_dim"), _take_along_dim),
    **dict.fromkeys(_spellings("bernoulli"), _bernoulli),
    **dict.fromkeys(_spellings("multinomial"), _multinomial),
    **dict.fromkeys([F.cross_entropy, F.nll_loss, F.multi_margin_loss], _class_loss),
    F.multilabel_margin_loss: partial(_class_loss, ignore=-1),
    F.binary_cross_entropy: _binary_loss,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.one_hot: _one_hot,
    torch.poisson: _weights,
}
if hasattr(F, "linear_cross_entropy"):  # From torch 2.13.
    _RULES[F.linear_cross_entropy] = _linear_class_loss
