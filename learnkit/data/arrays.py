"""Tensors from the arrays and tables that users hold, with errors that name the column."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit.data.batches import check_n_inp
from learnkit.data.targets.heads import Heads
from learnkit.data.targets.kinds import Category, MultiCategory, Target, brief, check_labels


def column_names(table: Any) -> list[str] | None:
    return [str(name) for name in table.columns] if hasattr(table, "columns") and hasattr(table, "iloc") else None


def as_tensor(values: Any, what: str) -> Tensor:
    """Numbers keep their type, so float64 stays exact."""
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, (list, tuple)) and values and all(isinstance(v, Tensor) for v in values):
        values = [v.detach().cpu().numpy() for v in values]
    if hasattr(values, "toarray"):
        raise TypeError(f"{what} is a sparse matrix. Make it dense with .toarray(), or use DataLoaders.from_dsets.")
    if column_names(values) and len(kinds := {dtype.kind for dtype in values.dtypes}) > 1 and kinds <= set("biuf"):
        values = values.astype("float64")  # Else a column of bools makes a Python object of every cell.
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"The rows of {what} differ in length. Pad them, or use from_dsets with collate_fn=."
        ) from error
    if array.dtype.kind not in "biufc":
        array = _numbers(array, what, column_names(values))
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    usable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    return torch.from_numpy(array if usable else array.astype(array.dtype.newbyteorder("="), order="C"))


def _numbers(array: Any, what: str, names: list[str] | None) -> Any:
    """A table with columns of several types arrives as an array of objects."""
    result = np.empty(array.shape)
    for place, value in np.ndenumerate(array):
        is_number = hasattr(value, "__float__") and not isinstance(value, (str, bytes)) and not np.ndim(value)
        if array.dtype.kind in "mM" or not (is_number or is_missing(value)):
            column = f"Column {_column(place[1], names)} of " if len(place) == 2 else ""
            shown = value.item() if isinstance(value, np.str_) else value
            raise TypeError(f"{column}{what} holds {shown!r}, which is not a number. Encode it as numbers, or drop it.")
        result[place] = np.nan if is_missing(value) else float(value)
    return result


def is_missing(value: Any) -> bool:
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    return value is None or value is pandas_na or (isinstance(value, float) and value != value)


def _column(index: int, names: list[str] | None) -> str:
    return repr(names[index]) if names else str(index)


def check_finite(x: Tensor, what: str, names: list[str] | None = None) -> None:
    # A sum is quick, needs no memory, and is finite for nearly all clean data.
    if not x.is_floating_point() or math.isfinite(x.sum()) or not (bad := ~x.isfinite()).any():
        return
    where = ""
    if x.ndim == 2:
        counts = [(i, n) for i, n in enumerate(bad.sum(0).tolist()) if n]
        where = " in " + ", ".join(f"column {_column(i, names)} ({n} of {len(x)} rows)" for i, n in counts[:5])
        if len(counts) > 5:
            where += f" and {len(counts) - 5} more columns"
    first = int(bad.reshape(bad.shape or (1,)).nonzero()[0, 0])
    raise ValueError(
        f"{what} holds NaN or infinite values{where}, first in row {first}. Fill them in or drop those rows."
    )


def input_and_target_arrays(
    x: Any, y: Any, n_inp: int | None, target: Target | None
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The inputs, named as errors call them, and the targets. `n_inp` moves the boundary between the two."""
    xs, ys = x if isinstance(x, tuple) else (x,), () if y is None else (y,)
    # A tuple holds several targets, unless it has one label for each row.
    holds_columns = isinstance(y, tuple) and all(map(_is_column, y))
    if holds_columns and (isinstance(target, Heads) or len(y) != len(as_tensor(xs[0], "x"))):
        ys = y
    if n_inp is not None:
        check_n_inp(n_inp, most=len(xs) + len(ys))
        xs, ys = (*xs, *ys)[:n_inp], (*xs, *ys)[n_inp:]
    return {f"x[{i}]": part for i, part in enumerate(xs)} if isinstance(x, tuple) or xs[1:] else {"x": x}, ys


def _is_column(part: Any) -> bool:
    return isinstance(part, (list, tuple)) or getattr(part, "ndim", 0) > 0


def as_targets(
    ys: Sequence[Any], vocab: list[Any] | None, target: Target | None
) -> tuple[dict[str, Tensor], Target | None]:
    """`as_labels` for any number of targets. The tensors are named as errors call them."""
    if isinstance(target, Heads):
        target.check_count(ys)
    if len(ys) < 2:
        labels, target = as_labels(ys[0], vocab, target) if ys else (None, target)
        return {} if labels is None else {"y": labels}, target
    if target is not None and not isinstance(target, Heads):
        raise ValueError(
            f"There are {len(ys)} targets, so target= needs a list, such as [{target.__class__.__name__}(), None]."
        )
    heads = target or Heads.unknown(len(ys), vocab)
    columns, kinds = {}, []
    for i, (y, kind) in enumerate(zip(ys, heads.kinds, strict=True)):
        try:
            columns[f"y[{i}]"], found = as_labels(y, kind.vocab, None if type(kind) is Target else kind)
        except (TypeError, ValueError) as error:
            add_context(error, f"This is y[{i}].")
            raise
        kinds.append(found or kind)
    return columns, heads.with_kinds(kinds)


def as_labels(y: Any, vocab: list[Any] | None, target: Target | None) -> tuple[Tensor, Target | None]:
    """The targets as a tensor, and their kind, which labels that are strings imply."""
    labels = y.tolist() if hasattr(y, "iloc") and y.ndim == 1 and y.dtype.kind == "O" else y
    if isinstance(labels, list) and _are_name_lists(labels):
        names = vocab or sorted({name for row in labels for name in row})
        threshold = getattr(target, "threshold", 0.5)
        multi = MultiCategory(names, threshold=threshold)
        return torch.stack([multi.encode(row) for row in labels]), multi
    if not isinstance(y, Tensor) and _holds_names(y):
        return _encode_names(np.asarray(y, dtype=object), vocab, target)

    values = as_tensor(y, "y")
    check_finite(values, "y", column_names(y))
    classes = isinstance(target, Category) or (target is None and vocab is not None)
    single = values.shape[1:].numel() == 1
    if classes and single and values.is_floating_point() and (values == values.round()).all():
        values = values.long()
    if not values.is_floating_point() and not values.is_complex():
        values = values.long()
        if classes and vocab is not None:
            if single and all(type(name) is int for name in vocab):
                return _encode_names(values.cpu().numpy().astype(object), vocab, target)
            check_labels(values, len(vocab), target.ignore_index if target else -100, "row {} of y")
    return values, target


def _are_name_lists(labels: list[Any]) -> bool:
    lists = all(isinstance(row, (list, tuple, set)) and all(isinstance(n, str) for n in row) for row in labels)
    return lists and any(labels)


def _holds_names(y: Any) -> bool:
    try:
        array = np.asarray(y)
    except ValueError:
        return False
    return array.dtype.kind == "U" or (array.dtype.kind == "O" and any(isinstance(v, str) for v in array.flat))


def _encode_names(labels: Any, vocab: list[Any] | None, target: Target | None) -> tuple[Tensor, Target]:
    if target is not None and not isinstance(target, Category):
        raise ValueError(f"y holds text such as {labels.flat[0]!r}, which does not suit {type(target).__name__}.")
    labels = labels.reshape(len(labels)) if labels.size == len(labels) else labels
    for place, label in np.ndenumerate(labels):
        if is_missing(label):
            raise ValueError(f"Row {place[0]} of y has no label. Fill it in or drop the row.")
    settings = vars(target) if target else {}
    kind = type(target) if target else Category
    result = kind(**{**settings, "vocab": vocab or sorted(set(labels.flat), key=str)})
    index = {result.ignore_index: result.ignore_index} | {name: i for i, name in enumerate(result.vocab or ())}
    for place, label in np.ndenumerate(labels):
        if label not in index:
            raise ValueError(
                f"The label {label!r} in row {place[0]} of y is not in the vocabulary {brief(result.vocab)}. "
                "Add it to vocab=, or drop the row."
            )
    return torch.tensor([index[label] for label in labels.flat]).view(labels.shape), result


def check_lengths(columns: Mapping[str, Tensor]) -> None:
    lengths = {name: len(values) if values.ndim else 0 for name, values in columns.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        found = ", ".join(f"{name} has {n}" for name, n in lengths.items())
        raise ValueError(f"Inputs and targets need the same number of rows, and at least one, but {found}.")
