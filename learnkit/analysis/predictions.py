"""Predictions as a DataFrame, with a row for each item."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors
from learnkit.data import Category, DataLoaders, Heads, Loader, MultiCategory, Number, Target
from learnkit.engine.inference import decoded


def check_tabular(target: Target) -> None:
    if any(kind.kind in ("mask", "picture") for kind in (target if isinstance(target, Heads) else [target])):
        raise ValueError("Masks and pictures do not fit a table. Use predict(item, full_size=True) for each item.")


def predictions_frame(dls: DataLoaders, dl: Loader, target: Target, probs: Any) -> Any:
    """`probs` are the activated predictions for `dl`, with a tuple of them for several heads."""
    try:
        import pandas as pd
    except ModuleNotFoundError:
        raise ModuleNotFoundError("predict_df needs pandas. Run: pip install pandas", name="pandas") from None

    columns: dict[Any, Any] = {}
    if isinstance(target, Heads):
        for name, kind, part in zip(target.names, target.kinds, probs, strict=True):
            own = _columns(dls, dl, kind, part)
            columns |= {f"prediction_{name}" if key == "prediction" else f"{name}_{key}": own[key] for key in own}
    else:
        columns = _columns(dls, dl, target, probs)
    names, index = dl.item_names, dl.index if dl.index is not None and len(dl.index) == dl.n_items else None
    return pd.DataFrame({**({} if names is None else {"item": list(names)}), **columns}, index=index)


def _columns(dls: DataLoaders, dl: Loader, target: Target, probs: Any) -> dict[Any, Any]:
    rows = probs.reshape(len(probs), -1) if isinstance(probs, Tensor) and probs.ndim <= 2 else None
    if rows is None or not isinstance(target, (Category, MultiCategory, Number)):
        item = getattr(dl.dataset, "raw_item", lambda i: None)
        found = (decoded(dls, target, item(i), row)[0] for i, row in enumerate(probs))
        return {"prediction": [map_tensors(Tensor.tolist, answer) for answer in found]}
    if isinstance(target, Number):
        if rows.shape[1] == 1:
            return {"prediction": rows[:, 0].numpy()}
        return _named(target.vocab or [f"prediction_{i}" for i in range(rows.shape[1])], rows)
    if isinstance(target, Category):
        rows = torch.cat([1 - rows, rows], 1) if rows.shape[1] == 1 else rows
    names = target.vocab or range(rows.shape[1])
    return {"prediction": _labels(target, rows), **_named(names, rows)}


def _labels(target: Target, rows: Tensor) -> list[Any]:
    """What `target.decode` gives for each row. One call for each would take longer than the model does."""
    if type(target) is Category:
        return Category(target.vocab).decode(rows)[0]  # type: ignore[no-any-return]
    if type(target) is not MultiCategory:
        return [target.decode(row)[0] for row in rows]
    names = target.decode(torch.full_like(rows[0], torch.inf))[0]
    return [list(compress(names, present)) for present in (rows > target.threshold).tolist()]


def _named(names: Sequence[Any], rows: Tensor) -> dict[Any, Any]:
    keys = [f"{name}_" if name in ("item", "prediction") else name for name in names]
    return dict(zip(keys, rows.T.numpy(), strict=False))
