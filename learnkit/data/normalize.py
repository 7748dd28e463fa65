"""Standardize inputs from exact statistics, whatever precision the model is in."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.data.batches import is_graph, is_list_of_images, to_half


class Normalize:
    """`(x - mean) / std`, for inputs only.

        dls = DataLoaders.from_dsets(train, valid, normalize=Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26]))

    A list of statistics runs along `axis` of the batch: by default the channels (axis 1), or else the last axis.
    `input` is the position or key of the input to change, or a list of them. By default it is the first floating-point
    one, and an error asks if another is like it. `pairs=True` adds every image of as many channels, and False none.
    `others` are the Normalize objects of further inputs.
    """

    pairs: bool | None = False  # As it is in a file or a pickle that does not say.

    def __init__(
        self,
        mean: Any,
        std: Any,
        axis: int | None = None,
        input: int | str | Sequence[int | str] | None = None,
        others: Sequence["Normalize"] = (),
        pairs: bool | None = None,
    ) -> None:
        try:
            stats = np.broadcast_arrays(_exact(mean), _exact(std))
        except ValueError as error:
            raise ValueError(f"Normalize needs one std for each mean, but got mean={mean} and std={std}.") from error
        self._mean, self._std = (torch.from_numpy(stat.copy()) for stat in stats)
        if not (self._mean.isfinite() & self._std.isfinite() & (self._std > 0)).all():
            raise ValueError(f"Normalize needs a finite mean and a std above 0, but got mean={mean} and std={std}.")
        self.input = list(dict.fromkeys(input)) if isinstance(input, (tuple, list)) else input
        self.axis, self.others, self.pairs = axis, tuple(others), pairs
        self._owner: Any = None
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    @classmethod
    def from_data(cls, x: Tensor, input: int | str | None = None) -> "Normalize":
        """The statistics of each column of a table, or each channel of images or signals. Rows are on axis 0."""
        axis = _channel_axis(x.shape)
        dims = [dim for dim in range(x.ndim) if axis is None or dim != axis % x.ndim]
        # In pieces, since a float64 copy of uint8 images is eight times their size.
        pieces = torch.split(x, max(1, 2**22 // max(1, x[0].numel())))
        origin = x[0:1].cpu().double().amin(dims, keepdim=True)  # So that a constant column has a std of exactly 0.
        count = x.numel() // origin.numel()
        mean = origin + sum((piece.cpu().double() - origin).sum(dims, keepdim=True) for piece in pieces) / count
        squares = sum((piece.cpu().double() - mean).square().sum(dims, keepdim=True) for piece in pieces)
        std = (torch.as_tensor(squares) / count).sqrt()
        return cls(mean.flatten(), std.where(std > 0, 1.0).flatten(), axis, input)

    @classmethod
    def from_inputs(cls, inputs: Sequence[Tensor]) -> "Normalize":
        """`from_data` for each input of floats. If there is none, for the first and any uint8 image like it."""
        chosen = [i for i, x in enumerate(inputs) if x.is_floating_point()]
        images = [i for i, x in enumerate(inputs) if x.dtype == torch.uint8 and x.ndim == 4]
        chosen = chosen or [i for i, x in enumerate(inputs) if i == 0 or (i in images and _same_shape(x, inputs[0]))]
        first, *others = (cls.from_data(inputs[i], i) for i in chosen)
        first.others = tuple(others)
        return first

    @property
    def mean(self) -> Tensor:
        """The mean in the learner's current precision. `x` is always normalized with the exact one."""
        return self._in_owner_precision(self._mean)

    @property
    def std(self) -> Tensor:
        return self._in_owner_precision(self._std)

    def _in_owner_precision(self, stat: Tensor) -> Tensor:
        shown = stat.float().to(getattr(self._owner, "device", None))
        dtype = getattr(self._owner, "dtype", None)
        return to_half(shown, dtype) if dtype in HALVES else shown

    def view(self, owner: Any) -> "Normalize":
        """The same statistics, shown on `owner.device` in `owner.dtype`."""
        view = copy.copy(self)
        view._owner, view.others = owner, tuple(other.view(owner) for other in self.others)
        return view

    def with_statistics(self, other: "Normalize") -> "Normalize":
        """A copy of this one, of the same class, with the statistics of `other`."""
        result = copy.copy(self)
        result._mean, result._std, result._copies = other._mean, other._std, {}
        result.axis, result.input, result.others, result.pairs = other.axis, other.input, other.others, other.pairs
        if len(self.others) == len(other.others):
            result.others = tuple(map(Normalize.with_statistics, self.others, other.others))
        return result

    def __call__(self, x: Tensor) -> Tensor:
        """Normalize one tensor. The result is fp32, or float64 if `x` is."""
        wide = _widen(x)
        mean, std = self._stats_for(wide)
        result = (wide - mean).div_(std)
        return result if x.dtype == torch.float64 else result.float()

    def decode(self, x: Tensor) -> Tensor:
        """Undo the normalization of a batch or of one item. The result is fp32, or float64 if `x` is."""
        x = _widen(x)
        mean, std = self._stats_for(x)
        return x * std + mean

    def encode_inputs(self, inputs: Any) -> Any:
        """Normalize the right ones among a batch's inputs, a tuple or a Mapping."""
        if isinstance(inputs, (tuple, list)) and any(map(is_graph, inputs)) and not tensors(inputs):
            raise ValueError("Normalize cannot reach a graph's features. Standardize them in the dataset's transform.")
        for step in (self, *self.others):
            inputs = step._apply(step, inputs)
        return inputs

    def decode_inputs(self, inputs: Any) -> Any:
        for step in (self, *self.others):
            inputs = step._apply(step.decode, inputs)
        return inputs

    def _apply(self, f: Any, inputs: Any) -> Any:
        if self.input is None:
            chosen = self._by_default(inputs)
            return map_tensors(lambda t: f(t) if any(t is other for other in chosen) else t, inputs)
        parts = _by_key(inputs)
        for key in self.input if isinstance(self.input, list) else [self.input]:
            if key not in parts:
                raise ValueError(f"Normalize is set for input {key!r}, but the batch's inputs are {list(parts)}.")
            parts[key] = map_tensors(f, parts[key])
        return tuple(parts.values()) if isinstance(inputs, (tuple, list)) else parts

    def _by_default(self, inputs: Any) -> list[Tensor]:
        """The first floating-point input. One that is like it may be a second view of the item, or a mask."""
        found = tensors(inputs)
        if len(found) < 2:
            return found
        first = next((t for t in found if t.is_floating_point()), found[0])
        if self.others or self.pairs is False:
            return [first]
        is_listed = isinstance(inputs, (tuple, list)) and is_list_of_images(inputs[0]) and inputs[0][0] is first
        if is_listed or (self.pairs and first.ndim == 4):  # A detector takes its batch as a list.
            return [t for t in found if _same_kind_of_image(t, first)]
        alike = [t for t in found if (_same_kind_of_image if first.ndim == 4 else _same_shape)(t, first)]
        if self.pairs is None and alike[1:]:
            raise ValueError(_which_inputs(inputs, alike))
        return [first]

    def _stats_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = self._shape_for(x.shape)
        key = (x.device, x.dtype, shape)
        if key in self._copies:
            return self._copies[key]
        with torch.inference_mode(False):  # The copies outlive this call, and autograd refuses inference tensors.
            mean, std = (stat.to(x.dtype).to(x.device).reshape(shape) for stat in (self._mean, self._std))
        if type(mean) is Tensor and not torch.compiler.is_compiling():
            self._copies[key] = mean, std
        return mean, std

    def _shape_for(self, shape: torch.Size) -> tuple[int, ...]:
        n, ndim = self._mean.numel(), len(shape)
        if n == 1 or self._mean.ndim > 1:
            return () if n == 1 else tuple(self._mean.shape)
        if self.axis is None and ndim == 3 and shape[1] == shape[2] == n:
            raise ValueError(f"Normalize's {n} statistics fit two axes of a {tuple(shape)} batch. Pass axis=1 or -1.")
        # Axis 0 is for one image, which has no batch axis.
        usual = (1, -1, 0) if ndim == 3 else (1, -1)
        for axis in usual if self.axis is None else (self.axis,):
            if -ndim <= axis < ndim and shape[axis] == n:
                return (n, *[1] * (ndim - 1 - axis % ndim))
        raise ValueError(
            f"Normalize has statistics for {n} channels or columns, but the input has shape {tuple(shape)}. "
            "Give it one mean and std for each, or say where they are with axis=."
        )

    def to_json(self) -> dict[str, Any]:
        stats = {"mean": self._mean.tolist(), "std": self._std.tolist(), "axis": self.axis, "input": self.input}
        return {**stats, "pairs": self.pairs, "others": [other.to_json() for other in self.others]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Normalize":
        # They would be broadcast, and a row against a column takes the square of the file's size.
        if np.shape(data["mean"]) != np.shape(data["std"]):
            raise ValueError("The normalization's mean and std differ in shape.")
        others = [cls.from_json(other) for other in data.get("others", ())]
        return cls(data["mean"], data["std"], data.get("axis"), data.get("input"), others, data.get("pairs", False))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": {}}

    def __repr__(self) -> str:
        mean, std = (
            np.array2string(s.numpy(), precision=4, separator=", ", threshold=12) for s in (self._mean, self._std)
        )
        return f"Normalize(mean={mean}, std={std})"


def same_statistics(a: Normalize | None, b: Normalize | None) -> bool:
    """To a ten-thousandth of a std, since another machine may add the rows up in another order."""
    if a is None or b is None:
        return a is b
    if a._mean.numel() != b._mean.numel() or len(a.others) != len(b.others):
        return False
    gaps = torch.stack([a._mean.flatten() - b._mean.flatten(), a._std.flatten() - b._std.flatten()])
    return bool((gaps.abs() <= 1e-4 * a._std.flatten()).all()) and all(map(same_statistics, a.others, b.others))


def _by_key(inputs: Any) -> dict[Any, Any]:
    return dict(enumerate(inputs) if isinstance(inputs, (tuple, list)) else inputs)


def _which_inputs(inputs: Any, alike: list[Tensor]) -> str:
    keys = [key for key, part in _by_key(inputs).items() if any(t is other for t in tensors(part) for other in alike)]
    question = (
        f"Normalize's statistics fit {len(alike)} inputs, and it cannot tell which they are for. For all of them, as "
        f"for two views of an item, pass input={keys}."
    )
    if not keys[1:]:
        return f"{question} For the first alone, pass pairs=False."
    return (
        f"{question} For the first alone, pass input={keys[0]!r}, and to give the next its own statistics, add "
        f"others=[Normalize(mean, std, input={keys[1]!r})]."
    )


def _same_shape(t: Tensor, first: Tensor) -> bool:
    return (t.shape, t.dtype) == (first.shape, first.dtype)


def _same_kind_of_image(t: Tensor, first: Any) -> bool:
    axis = -1 if first.shape[-1] <= 4 < first.shape[-3] else -3
    return (t.ndim, t.dtype) == (first.ndim, first.dtype) and t.shape[axis] == first.shape[axis]


def _exact(stat: Any) -> Any:
    return np.asarray(stat.detach().cpu().double() if isinstance(stat, Tensor) else stat, dtype=np.float64)


def _widen(x: Tensor) -> Tensor:
    if x.dtype in (torch.float32, torch.float64):
        return x
    return x.double() if x.element_size() > 2 and not x.is_mps else x.float()


def _channel_axis(shape: torch.Size) -> int | None:
    """Counted from the end, so that it fits a single item too. None asks for one statistic over everything."""
    if len(shape) == 1 or (len(shape) == 3 and shape[1] == shape[2]):
        return None
    if len(shape) == 3:
        return -2 if shape[1] < shape[2] else -1
    return -1 if shape[-1] <= 4 < shape[1] else 1 - len(shape)
