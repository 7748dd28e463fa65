"""Raw items, as `predict` and `test_dl` get them, made into the inputs that the model was trained on."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors
from learnkit.data.arrays import as_tensor, check_finite, column_names
from learnkit.data.batches import split_batch

_ADVICE = "Pass the item as the training data gives it, or pass preprocess= (item -> tensor) to the DataLoaders."


@dataclass
class Input:
    """What one of the model's inputs looks like, for one item."""

    shape: list[int] | None = None
    dtype: str | None = None
    columns: list[str] | None = None
    fixed: bool = False
    """Whether a vector's length is known never to vary."""

    @classmethod
    def like(cls, rows: Any, columns: list[str] | None = None, fixed: bool = False) -> "Input":
        if not isinstance(rows, Tensor):
            return cls()
        return cls(list(rows.shape[1:]), str(rows.dtype).removeprefix("torch."), columns, fixed)

    def one(self, item: Any) -> Tensor:
        if isinstance(item, (str, bytes, os.PathLike)) or hasattr(item, "getbands"):
            raise TypeError(f"How a {type(item).__name__} becomes the model's input is not known. {_ADVICE}")
        x = as_tensor(self._in_column_order(item), "The item")
        if self.shape is not None and x.ndim == len(self.shape) + 1 and len(x) == 1:
            x = x[0]
        if self.shape == [1] and not x.ndim:
            x = x[None]
        return self._checked(x[None], "The item")[0]

    def many(self, rows: Any) -> Tensor:
        return self._checked(as_tensor(self._in_column_order(rows), "The items"), "Each item")

    def _in_column_order(self, values: Any) -> Any:
        if self.columns is None or not hasattr(values, "keys"):
            return values
        keys = {str(key): key for key in values.keys()}  # noqa: SIM118 (a Series iterates over its values)
        if missing := [name for name in self.columns if name not in keys]:
            raise ValueError(f"The column {missing[0]!r} is missing. The model was trained on {self.columns}.")
        wanted = [keys[name] for name in self.columns]
        return values[wanted] if column_names(values) else [values[key] for key in wanted]

    def _checked(self, rows: Tensor, what: str) -> Tensor:
        if self.shape is None or self.dtype is None:
            return rows
        shape, dtype = list(rows.shape[1:]), getattr(torch, self.dtype)
        channels_differ = len(shape) == len(self.shape) == 3 and shape[0] != self.shape[0] <= 4
        if len(shape) != len(self.shape) or channels_differ or (self.fixed and len(shape) == 1 and shape != self.shape):
            raise ValueError(f"{what} has shape {tuple(shape)}, but training items have {tuple(self.shape)}. {_ADVICE}")
        if len(shape) > 1 and rows.dtype == torch.uint8 and dtype.is_floating_point:
            raise ValueError(f"{what} is uint8, but training items are {self.dtype}, on an unknown scale. {_ADVICE}")
        if self.fixed:
            check_finite(rows, "The input", self.columns)
        # Fractions are never cut off to suit a column that happened to hold whole numbers.
        cast = rows.to(dtype)
        return cast if dtype.is_floating_point or torch.equal(cast.to(rows.dtype), rows) else rows


class ArrayItem:
    """The preprocessing of items that are numbers already: checks their shape, and gives them the training dtype."""

    def __init__(self, inputs: Sequence[Input] | Mapping[str, Input] | None = None) -> None:
        self.inputs = inputs

    @classmethod
    def like(cls, inputs: Any) -> "ArrayItem":
        """For items like the rows of a batch's inputs."""
        if isinstance(inputs, Mapping):
            return cls({key: Input.like(x) for key, x in inputs.items() if isinstance(x, Tensor)})
        return cls([Input.like(x) for x in inputs])

    def __call__(self, item: Any) -> Any:
        inputs = self.inputs
        if isinstance(inputs, Mapping) or (inputs is None and isinstance(item, Mapping)):
            if not isinstance(item, Mapping):
                raise TypeError(
                    f"The model takes a dict of {list(inputs or ())}, not a {type(item).__name__}. {_ADVICE}"
                )
            parts = split_batch(item)[0]
            kept = {key: x for key, x in parts.items() if not inputs or key in inputs or not isinstance(x, str)}
            return {key: (inputs or {}).get(key, Input()).one(x) for key, x in kept.items()}
        if inputs is None:
            several = isinstance(item, tuple) and not all(isinstance(x, (int, float)) for x in item)
            inputs = [Input()] * (len(item) if several else 1)
        return tuple(_one(spec, x) for spec, x in zip(inputs, self._parts(item, inputs), strict=True))

    def many(self, items: Any) -> tuple[Tensor, ...]:
        """Whole arrays of items at once."""
        parts = items if isinstance(items, tuple) else (items,)
        inputs = self.inputs if isinstance(self.inputs, Sequence) else [Input()] * len(parts)
        return tuple(spec.many(x) for spec, x in zip(inputs, self._parts(parts, inputs), strict=True))

    @staticmethod
    def _parts(item: Any, inputs: Sequence[Input]) -> Sequence[Any]:
        if len(inputs) == 1:
            wrapped = isinstance(item, tuple) and len(item) == 1 and not isinstance(item[0], (int, float))
            if not wrapped and isinstance(item, tuple) and any(getattr(x, "ndim", 0) for x in item):
                raise ValueError(f"The model takes 1 input, but this is a tuple of {len(item)}. Leave the label out.")
            return item if wrapped else (item,)
        if not isinstance(item, (tuple, list)) or len(item) != len(inputs):
            raise ValueError(f"The model takes {len(inputs)} inputs. Pass a tuple with one entry for each.")
        return item

    def to_json(self) -> dict[str, Any]:
        if isinstance(self.inputs, Mapping):
            return {"kind": "array", "inputs": {key: asdict(spec) for key, spec in self.inputs.items()}}
        return {"kind": "array", "inputs": self.inputs and [asdict(spec) for spec in self.inputs]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ArrayItem":
        inputs = data["inputs"]
        if isinstance(inputs, Mapping):
            return cls({key: Input(**spec) for key, spec in inputs.items()})
        return cls(inputs and [Input(**spec) for spec in inputs])


def _one(spec: Input, x: Any) -> Any:
    nested = spec.shape is None and isinstance(x, Mapping)
    return {key: spec.one(value) for key, value in x.items()} if nested else spec.one(x)


def prepare_item(preprocess: Callable[[Any], Any], item: Any) -> Any:
    """One item's inputs: a tuple or a dict of tensors."""
    result = preprocess(item)
    if isinstance(preprocess, ArrayItem):
        return result
    return (result,) if isinstance(result, Tensor) else ArrayItem()(result)


def add_batch_axis(inputs: Any) -> Any:
    # A copy, so that a transform or a model that works in place cannot reach the user's item.
    return map_tensors(lambda t: t[None].clone(), inputs)
