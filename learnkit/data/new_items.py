"""Loaders over new items, which treat them as the validation data is treated."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from learnkit.data.arrays import as_targets, as_tensor, check_lengths
from learnkit.data.batches import as_batch, has_rows, split_batch
from learnkit.data.items import ArrayItem, prepare_item
from learnkit.data.loader import Loader
from learnkit.data.setting import Setting
from learnkit.data.sources.indexed import Indexed
from learnkit.data.targets.heads import Heads, kinds_in
from learnkit.data.targets.kinds import Category, Target
from learnkit.state.rng import repeatably


def items_loader(
    items: Any,
    with_labels: bool,
    bs: int | None,
    like: Loader | None,
    setting: Setting,
    preprocess: Callable[[Any], Any],
    n_inputs: int | None,
) -> Loader:
    """The batch size, collation, workers and augmentation are taken from `like`."""
    names = None
    if isinstance(items, (str, os.PathLike)) and hasattr(preprocess, "items_in") and not os.path.isfile(items):
        names, items = map(list, zip(*preprocess.items_in(items).items(), strict=True))
    if hasattr(preprocess, "new_items"):
        items = preprocess.new_items(items, with_labels)
    if hasattr(items, "iterrows") and setting.pixels:
        raise TypeError("Pass the folder of the new images, or their paths, such as [f'test/{i}.jpg' for i in df.id].")
    if isinstance(items, (str, bytes, Mapping)) or not (isinstance(items, Iterable) or hasattr(items, "__len__")):
        raise TypeError(f"test_dl takes a list or an array of items, not one {type(items).__name__}.")
    collate = getattr(preprocess, "collate", None)
    parts = items if isinstance(items, tuple) else (items,)
    if setting.preprocess is None and like and like.source.collate and _is_dataset(items):
        dataset, collate = items, _Collate(like.source.collate, None if with_labels else n_inputs, setting.n_inp)
    elif isinstance(preprocess, ArrayItem) and parts and hasattr(parts[0], "__array__"):
        dataset = _arrays(parts, preprocess, setting, with_labels)
        if with_labels and isinstance(setting.target, Heads) and setting.n_inp is None:
            collate = _Nest(len(setting.target.kinds))
    else:
        target = setting.target or (Category(setting.vocab) if setting.vocab else Target())
        dataset = _Items(_indexable(items), preprocess, target, with_labels, n_inputs, setting.n_inp is not None, names)
    if not len(dataset):
        raise ValueError("test_dl was given no items.")
    options: dict[str, Any] = {"num_workers": "auto" if setting.pixels else 0}
    if like and isinstance(like.source, Indexed) and (workers := like.source.workers):
        options = {"num_workers": workers.count, "augment": workers.reader.augment}
        if isinstance(dataset, _Items) and (augmenting := getattr(workers.reader.augmented, "preprocess", None)):
            options["augmented"] = replace(dataset, preprocess=augmenting)
    bs = bs or (like.bs if like else None) or 64
    loader = Loader.from_dataset(dataset, bs, collate_fn=collate, labelled=with_labels, **options)
    if like and isinstance(like.source, Indexed) and isinstance(loader.source, Indexed) and not with_labels:
        loader.source = like.source.for_new_items(loader.source)
    return loader


def batch_is_stacked_items(loader: Loader) -> bool:
    """Whether an item of the data needs only a batch axis to be the model's input."""
    batch = as_batch(loader.source.first(2))
    inputs = () if isinstance(batch, Mapping) else split_batch(batch, len(batch) > 1, loader.setting.n_inp)[0]
    return has_rows(batch) and all(isinstance(x, (Tensor, Mapping)) for x in inputs) and not _changes_values(loader)


def _changes_values(loader: Loader) -> bool:
    collate = loader.source.collate
    if collate is None or (not _is_dataset(loader.dataset) and not isinstance(loader.dataset, list)):
        return False
    item = repeatably(lambda: loader.dataset[0])
    if not isinstance(item, (tuple, list)) or not hasattr(item[0], "__array__") or hasattr(item[0], "getbands"):
        return False
    raw, batch = default_collate([item[0]]), as_batch(repeatably(lambda: collate([item])))
    made = None if isinstance(batch, Mapping) else batch[0]
    return isinstance(made, Tensor) and made.shape == raw.shape and not torch.allclose(made.double(), raw.double())


def unknown_preprocess(item: Any) -> Tensor:
    raise ValueError(
        "The loader does more than stack its items, so how one item becomes the model's input is not known. Pass "
        "preprocess= (item -> tensor) to the DataLoaders, or give get_preds a torch DataLoader like the training one."
    )


def _is_dataset(items: Any) -> bool:
    indexable = hasattr(items, "__getitem__") and not isinstance(items, (list, tuple, IterableDataset))
    return indexable and (isinstance(items, Dataset) or not hasattr(items, "__array__"))


def _indexable(items: Any) -> Any:
    if hasattr(items, "iterrows"):
        return [row for _, row in items.iterrows()]
    return items if _is_dataset(items) else list(items)


def _arrays(parts: tuple[Any, ...], preprocess: ArrayItem, setting: Setting, with_labels: bool) -> TensorDataset:
    if with_labels and len(parts) < 2:
        raise ValueError("With with_labels=True, pass the labels too: test_dl((x, y), with_labels=True).")
    inputs, labels = _cut_labels(parts, setting.target) if with_labels else (parts, ())
    columns = {f"x[{i}]": x for i, x in enumerate(preprocess.many(inputs))}
    if with_labels:
        columns |= as_targets(labels, setting.vocab, setting.target)[0]
    check_lengths(columns)
    return TensorDataset(*columns.values())


def _cut_labels(parts: Sequence[Any], target: Target | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The inputs and the labels. Those of several heads may come one by one, or in a tuple."""
    n = len(target.kinds) if isinstance(target, Heads) else 1
    if n > 1 and isinstance(parts[-1], (tuple, list)) and (len(parts) <= n or type(parts[-1]) is tuple):
        return tuple(parts[:-1]), tuple(parts[-1])
    n = min(n, len(parts) - 1)
    return tuple(parts[:-n]), tuple(parts[-n:])


@dataclass
class _Nest:
    """Collates to `(x, (y1, y2))`, if the training batches are nested like that."""

    n_targets: int

    def __call__(self, items: list[Any]) -> Any:
        batch = default_collate(items)
        return (*batch[: -self.n_targets], tuple(batch[-self.n_targets :]))


@dataclass
class _Collate:
    """The user's collation, keeping only the inputs if `n_inputs` is given."""

    collate: Callable[[list[Any]], Any]
    n_inputs: int | None
    n_inp: int | None

    def __call__(self, items: list[Any]) -> Any:
        batch = as_batch(self.collate(items))
        return batch if self.n_inputs is None else split_batch(batch, len(batch) > self.n_inputs, self.n_inp)[0]


@dataclass
class _Items:
    """A dataset of raw items, preprocessed as they are read. `with_labels`, each item ends with its labels."""

    items: Any
    preprocess: Callable[[Any], Any]
    target: Target
    with_labels: bool
    n_inputs: int | None
    flat: bool  # Several labels are parts of the batch, rather than one tuple.
    names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def item_names(self) -> list[str] | None:
        """The items themselves, if they are paths or texts; or the `item_name` that each has."""
        if self.names is not None or not isinstance(self.items, list):
            return self.names
        items = [getattr(item, "item_name", item) for item in map(self.raw_item, range(len(self)))]
        return list(map(os.fspath, items)) if all(isinstance(item, (str, os.PathLike)) for item in items) else None

    def as_columns(self, indices: list[int]) -> dict[str, list[str]] | None:
        as_columns = getattr(self.preprocess, "as_columns", None)
        return as_columns and as_columns([self.raw_item(i) for i in indices])

    def raw_item(self, index: int) -> Any:
        return self._item_and_label(index)[0]

    def _item_and_label(self, index: int) -> tuple[Any, Any]:
        item = self.items[index]
        if isinstance(item, Mapping):
            return item, split_batch(item)[1]
        if isinstance(item, (tuple, list)) and len(item) > 1 and (self.with_labels or self._ends_with_label(item)):
            parts, labels = _cut_labels(item, self.target)
            return parts[0] if len(parts) == 1 else parts, labels if isinstance(self.target, Heads) else labels[0]
        return item, None

    def __getitem__(self, index: int) -> Any:
        (item, label), several = self._item_and_label(index), isinstance(self.target, Heads)
        if self.with_labels and label is None:
            raise ValueError(f"Item {index} has no label. With with_labels=True, pass (item, label) pairs.")
        with_label = getattr(self.preprocess, "with_label", None) if self.with_labels else None
        if with_label and (both := with_label(item, label, self.target)) is not None:
            return both
        inputs = prepare_item(self.preprocess, item)
        if not self.with_labels:
            return inputs

        def collatable(label: Any) -> Any:
            return label if isinstance(label, (int, float)) else as_tensor(label, f"The label of item {index}")

        label = self.target.encode(label)
        label = tuple(map(collatable, label)) if several else collatable(label)
        if isinstance(inputs, Mapping):
            return {**inputs, "labels": label}
        return (*inputs, *label) if several and self.flat else (*inputs, label)

    def _ends_with_label(self, item: Sequence[Any]) -> bool:
        """A labelled dataset may serve as a test set."""
        longer = self.n_inputs is not None and len(item) - self.n_inputs in (1, len(kinds_in(self.target)))
        return longer and isinstance(item, tuple) and not all(isinstance(x, (int, float)) for x in item)
