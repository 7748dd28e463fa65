"""DataLoaders: the training and validation loaders, and all that is needed to treat new items as they do."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from learnkit._utils.notices import say
from learnkit.data.arrays import (
    as_targets,
    as_tensor,
    check_finite,
    check_lengths,
    column_names,
    input_and_target_arrays,
)
from learnkit.data.batches import as_batch, check_n_inp, split_batch
from learnkit.data.items import ArrayItem, Input, add_batch_axis, prepare_item
from learnkit.data.loader import Loader
from learnkit.data.new_items import batch_is_stacked_items, items_loader, unknown_preprocess
from learnkit.data.normalize import Normalize
from learnkit.data.setting import Setting
from learnkit.data.sources.base import WHY_EMPTY
from learnkit.data.sources.resident import Resident
from learnkit.data.sources.sampling import Weights, as_classes, classes_of, training_weights
from learnkit.data.sources.workers import NumWorkers
from learnkit.data.splits import Splits, check_aligned, chooses_rows, given_split, split_rows
from learnkit.data.targets.heads import Heads, Kinds, as_target, kinds_in, vocab_and_target
from learnkit.data.targets.kinds import Target, brief, other_numbers
from learnkit.display.text import listing, name_of

Self = TypeVar("Self", bound="DataLoaders")


class _Shared:
    """An attribute kept in the setting, where the loaders see it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, dls: DataLoaders | None, owner: type) -> Any:
        return self if dls is None else getattr(dls._setting, self.name)

    def __set__(self, dls: DataLoaders, value: Any) -> None:
        setattr(dls._setting, self.name, value)


class DataLoaders:
    """A training loader and, optionally, a validation loader: torch DataLoaders or any re-iterables of batches.

    `preprocess` makes a raw item into what the training data yields, for `predict` and `test_dl`.
    `n_inp` is how many of a batch's parts are inputs; the rest are targets. By default only the last is a target.
    `target` is the kind of target, or a list or dict with the kind of each.
    """

    normalize, vocab, preprocess, n_inp = _Shared(), _Shared(), _Shared(), _Shared()
    splits: Splits | None = None
    """The row, among those that were given, that each training item and each validation item is."""
    normalization_is_bound = False
    """The normalization came with the model's weights, so it holds even if it is None, and for any other data."""

    def __init__(
        self,
        train: Iterable[Any],
        valid: Iterable[Any] | None = None,
        *,
        normalize: Normalize | None = None,
        vocab: Iterable[Any] | None = None,
        target: Kinds | None = None,
        n_inp: int | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if normalize is not None and not isinstance(normalize, Normalize):
            raise TypeError("normalize must be Normalize(mean, std). Only from_arrays can work them out for you.")
        names, target = vocab_and_target(vocab, target)
        check_n_inp(n_inp)
        place = None if device is None else torch.device(device)
        self._setting = Setting(None, place, normalize=normalize, vocab=names, target=target, preprocess=preprocess)
        self._sample: dict[str, Any] = {}
        self._train: Loader | None = None
        self._valid: Loader | None = None
        if train is not _NO_DATA:
            self.train = train
        self.valid = valid
        self.n_inp = n_inp or self._inputs_before_heads()

    def _inputs_before_heads(self) -> int | None:
        """A kind for each target tells how many inputs `(x, y1, y2)` has."""
        if not (isinstance(self.target, Heads) and self.has_data):
            return None
        batch = as_batch(self.train.source.first(1))
        if isinstance(batch, Mapping) or len(batch) <= len(self.target.kinds):
            return None
        nested = isinstance(batch[-1], (tuple, list)) and not isinstance(batch[-1][0], str)
        return None if nested else len(batch) - len(self.target.kinds)

    @classmethod
    def from_dsets(
        cls: type[Self],
        train: Any,
        valid: Any = None,
        bs: int = 64,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: NumWorkers = 0,
        weights: Weights = None,
        **kwargs: Any,
    ) -> Self:
        """Loaders over datasets. Other arguments go to `DataLoaders`.

        valid: a dataset; or a mask over `train`, or positions in it.
        weights: how often to draw each item of `train`. "balanced" needs its classes, as `targets` or `labels`.
        """
        splits = given_split(valid, len(train)) if chooses_rows(valid) else None
        if weights is not None:
            rows = torch.arange(len(train), device="cpu") if splits is None else splits[0]
            weights = training_weights(weights, rows, len(train), classes_of(train))
        if splits is not None:
            train, valid = (Subset(train, rows.tolist()) for rows in splits)
        common: dict[str, Any] = {"bs": bs, "collate_fn": collate_fn, "num_workers": num_workers}
        train_dl = Loader.from_dataset(
            train, training=True, shuffle=shuffle, drop_last=drop_last, weights=weights, **common
        )
        dls = cls(train_dl, None if valid is None else Loader.from_dataset(valid, **common), **kwargs)
        if splits is not None:
            dls.set_splits(splits)
        return dls

    @classmethod
    def from_arrays(
        cls: type[Self],
        x: Any,
        y: Any = None,
        valid_pct: float = 0.2,
        bs: int = 64,
        *,
        normalize: bool | Normalize | None = False,
        seed: int | None = 0,
        vocab: Iterable[Any] | None = None,
        target: Kinds | None = None,
        n_inp: int | None = None,
        valid: Any = None,
        groups: Any = None,
        weights: Weights = None,
        **kwargs: Any,
    ) -> Self:
        """Loaders over tensors, arrays or DataFrames, split at random by `seed`, or by the mask or positions `valid`.

        `x` and `y` may each be a tuple of several, and `y` may be left out. `n_inp` moves the boundary between them.
        `groups` has a value for each row, and rows with equal ones stay on one side of the split.
        `normalize=True` takes its statistics from the training rows. Other arguments go to `from_dsets`.
        """
        names, target = vocab_and_target(vocab, target)
        given, ys = input_and_target_arrays(x, y, n_inp, target)
        xs = {name: as_tensor(part, name) for name, part in given.items()}
        labels, target = as_targets(ys, names, target)
        check_lengths(columns := xs | labels)
        for name, part in xs.items():
            check_finite(part, name, column_names(given[name]))
        first = next(iter(given))
        n, index = len(xs[first]), given[first].index if hasattr(given[first], "iloc") else None
        check_aligned(groups, index, "groups")
        splits = split_rows(n, valid_pct, seed, groups) if valid is None else given_split(valid, n, index, groups)
        if weights is not None:
            check_aligned(weights, index, "weights")
            classes = as_classes(next(iter(labels.values()), None), next(iter(kinds_in(target)), None))
            kwargs["weights"] = training_weights(weights, splits[0], n, classes)
        train, valid = (TensorDataset(*(t[rows] for t in columns.values())) for rows in splits)
        if normalize is True:
            normalize = Normalize.from_inputs(train.tensors[: len(xs)])
        inputs = [Input.like(part, column_names(given[name]), fixed=True) for name, part in xs.items()]
        kwargs.setdefault("preprocess", ArrayItem(inputs))
        kwargs["n_inp"] = n_inp if len(ys) == 1 else len(xs)
        dls = cls.from_dsets(
            train, valid if len(valid) else None, bs, normalize=normalize or None, vocab=names, target=target, **kwargs
        )
        if dls.train.source.collate is None:
            dls.train, dls.valid = dls.train.read_by(Resident), dls.valid and dls.valid.read_by(Resident)
        dls.set_splits(splits, index)
        return dls

    def set_splits(self, splits: Splits, index: Any = None) -> None:
        """Record which of the given rows each loader holds. `index` is that of their DataFrame."""
        self.splits = splits
        if index is not None and not index.is_unique:
            say("The index repeats labels, so predict_df() will not line up with it. Use df.reset_index(drop=True).")
        for dl, rows in zip((self._train, self._valid), splits, strict=True):
            if dl is not None:
                dl.index = rows.numpy() if index is None else index[rows.numpy()]

    @classmethod
    def for_inference(cls: type[Self], **kwargs: Any) -> Self:
        """No data: only `normalize`, `target` and `preprocess`, for a loaded export."""
        return cls(_NO_DATA, **kwargs)

    @property
    def train(self) -> Loader:
        if self._train is None:
            raise ValueError("This learner came without data. Set learn.dls = DataLoaders(...) or use test_dl(items).")
        return self._train

    @train.setter
    def train(self, dl: Iterable[Any]) -> None:
        old = self._train
        if isinstance(dl, DataLoader) and old and old.source.augments and _whole(dl.dataset) is old.dataset:
            raise ValueError(
                "A torch DataLoader over this dataset would train without its augmentation. To draw some items more "
                'often, build the loaders with weights="balanced" or a weight for each row. For another batch size, '
                "set dls.bs."
            )
        self._train, self._sample = self._own(dl, "training"), {}
        self._setting.train_tfms = self._train.tfms

    @property
    def valid(self) -> Loader | None:
        return self._valid

    @valid.setter
    def valid(self, dl: Iterable[Any] | None) -> None:
        self._valid = None if dl is None else self._own(dl, "validation")

    @property
    def train_ds(self) -> Any:
        return self.train.dataset

    @property
    def valid_ds(self) -> Any:
        return self._valid and self._valid.dataset

    @property
    def c(self) -> int:
        """The number of classes, as in fastai."""
        if not self.vocab:
            raise AttributeError(
                "dls.c is len(dls.vocab), but this data names no classes. If it has some, pass vocab=."
            )
        return len(self.vocab)

    @property
    def bs(self) -> int | None:
        """The training batch size. Setting it changes the validation loader's too."""
        return self.train.bs

    @bs.setter
    def bs(self, bs: int) -> None:
        self.train, self.valid = self.train.with_bs(bs), self._valid and self._valid.with_bs(bs)

    @property
    def gpu_share(self) -> float:
        """The share of the GPU's free memory that keeps images, arrays, tables and tokens. Setting it frees them."""
        return self._setting.gpu_share

    @gpu_share.setter
    def gpu_share(self, share: float) -> None:
        if not 0 <= share < 1:
            raise ValueError(f"gpu_share is a share of the GPU's free memory, from 0 to under 1; got {share!r}.")
        self._setting.gpu_share = share
        self._setting.gpu_caches.empty()
        self._setting.gpu_caches.restore_shares()

    def _own(self, dl: Iterable[Any], role: str) -> Loader:
        loader = dl if isinstance(dl, Loader) else Loader(dl)
        if loader.n_batches == 0:
            raise ValueError(f"The {role} loader is empty. {WHY_EMPTY}")
        return loader.within(self._setting)

    @property
    def has_data(self) -> bool:
        return self._train is not None

    @property
    def target(self) -> Target | None:
        """The kind of target that was given, or that labels of text imply."""
        return self._setting.target

    @target.setter
    def target(self, target: Kinds | None) -> None:
        self._setting.target = as_target(target)

    @property
    def settled_target(self) -> Target | None:
        """`target`, unless a part of it is left to be inferred."""
        return self._setting.settled_target

    @property
    def inferred_target(self) -> Target | None:
        """`settled_target`, or else what `target_for` last found."""
        return self.settled_target or self._setting.inferred

    @property
    def device(self) -> torch.device | None:
        """Where batches go; None leaves them where they are."""
        return self._setting.live.device  # type: ignore[no-any-return]

    def view(self: Self, owner: Any, normalize: Normalize | None = None) -> Self:
        """The same data and transforms, following `owner.device` and `owner.dtype`. `normalize` is a fallback."""
        view = copy.copy(self)
        normalize = self.normalize or normalize
        view._setting = replace(self._setting, owner=owner, normalize=normalize and normalize.view(owner))
        view._setting.gpu_caches.restore_shares()  # It may have been another model that ran out of memory.
        view.normalization_is_bound = False
        view._train, view._valid = (dl and dl.within(view._setting) for dl in (self._train, self._valid))
        return view

    def bind_normalization(self, normalize: Normalize | None) -> None:
        """Take the normalization that the model's weights were trained with."""
        self.normalize, self.normalization_is_bound = normalize and normalize.view(self._setting.owner), True

    def check_normalization(self, normalize: Normalize) -> None:
        """Raise if these statistics do not fit the inputs."""
        if self.has_data:
            self.train.within(replace(self._setting, normalize=normalize)).first(1)

    def adopt(self, dl: Iterable[Any]) -> Loader:
        """`dl` with this device, precision and normalization. A plain loader also gets the validation transforms."""
        loader = dl if isinstance(dl, Loader) else Loader(dl)
        own = loader.setting
        if own is self._setting:
            return loader
        heads = zip(kinds_in(self.target), kinds_in(own.target), strict=False)
        for known, new in ((self.vocab, own.vocab), *((ours.vocab, theirs.vocab) for ours, theirs in heads)):
            if known and new and new != known[: len(new)] and loader.labelled:
                raise ValueError(other_numbers(known, new))
        for known, new in zip(self.input_columns(), own.input_columns(), strict=False):
            if known and new and any(a != b and (a in new or b in known) for a, b in zip(known, new, strict=False)):
                raise ValueError(f"The model takes the columns {brief(known)}, but this data has {brief(new)}.")
        if own.train_tfms is not None or own.normalize is not None:
            # The model has learnt these statistics, whichever rows the loader took its own from.
            normalize = self.normalize if self.normalize or self.normalization_is_bound else own.normalize
            owner = self._setting.live
            return loader.within(replace(own, owner=owner, normalize=normalize, inferred=self._setting.inferred))
        loader = loader.within(self._setting)
        if self._valid is not None and not loader.tfms:
            loader.tfms = list(self._valid.tfms)
        if self._knows_inputs:
            loader.n_inputs = self._count_inputs
        return loader

    def _inputs(self) -> Any:
        """The inputs of one training item, as the data yields them."""
        if "inputs" not in self._sample:
            batch = as_batch(self.train.source.first(1))
            self._sample["inputs"] = split_batch(batch, len(batch) > 1, self.n_inp)[0]
        return self._sample["inputs"]

    @property
    def _knows_inputs(self) -> bool:
        return self.has_data

    def _count_inputs(self) -> int:
        return len(self._inputs())

    def item_preprocess(self) -> Callable[[Any], Any]:
        """`preprocess`, or with none given, a check that an item is like the training items."""
        if self.preprocess is not None:
            return self.preprocess  # type: ignore[no-any-return]
        if not self.has_data:
            return ArrayItem()
        if "preprocess" not in self._sample:
            known = batch_is_stacked_items(self.train)
            self._sample["preprocess"] = ArrayItem.like(self._inputs()) if known else unknown_preprocess
        return self._sample["preprocess"]  # type: ignore[no-any-return]

    def item_batch(self, item: Any) -> Any:
        """An exact batch of one raw item, with no target."""
        batch = add_batch_axis(prepare_item(self.item_preprocess(), item))
        return self.adopt(Loader([batch], labelled=False)).prepare(batch)

    def test_dl(self, items: Any, with_labels: bool = False, bs: int | None = None) -> Loader:
        """A loader that treats new items like the validation data, in order.

        `items` is an array, a tuple of arrays, a list of raw items, a dataset or a torch DataLoader. With
        `with_labels`, the labels come last: `(x, y)` arrays, or `(item, label)` pairs; several as a tuple.
        """
        if isinstance(items, (DataLoader, Loader)):
            return self.adopt(items).ordered()
        if hasattr(self.preprocess, "new_dataset"):
            data = self.preprocess.new_dataset(items, self.target if with_labels else None)
            loader = Loader.from_dataset(data, bs or 1024, labelled=with_labels)
        else:
            like, n_inputs = self._valid or self._train, self._count_inputs() if self._knows_inputs else None
            target = self.target or (self._given_heads() if self.n_inp or with_labels else None)
            setting = replace(self._setting, target=target)
            loader = items_loader(items, with_labels, bs, like, setting, self.item_preprocess(), n_inputs)
        first = items[0] if isinstance(items, tuple) and items else items
        loader.index = first.index if hasattr(first, "iloc") and len(first) == loader.n_items else None
        return self.adopt(loader)

    def _given_heads(self) -> Heads | None:
        """If there are several targets: their kinds, as far as those were given."""
        if isinstance(self.target, Heads):
            return self.target
        return self.train.given_heads() if self.has_data else None

    def target_for(self, loss_func: Any = None) -> Target:
        """The kind of target: `target` if it was given, else what the labels and the loss say."""
        if self.settled_target is not None or not self.has_data:
            return self.target or Target(self.vocab)
        self._setting.inferred = self.train.infer_target(loss_func)
        return self._setting.inferred

    def one_batch(self) -> Any:
        """A training batch, as iterating `train` gives it."""
        return self.train.one_batch()

    def show_batch(self, max_n: int = 9, **options: Any) -> Any:
        """Draw training items, augmented and denormalized, with their targets. See `Loader.show_batch`."""
        return self.train.show_batch(max_n, **options)

    def decode_inputs(self, xb: Any) -> Any:
        """A batch's inputs with the normalization undone."""
        return self._setting.decode_inputs(xb)

    def input_columns(self) -> list[list[str] | None]:
        """The column names of each input, where it came from a DataFrame."""
        return self._setting.input_columns()

    def __repr__(self) -> str:
        target = self.inferred_target
        kinds = dict(zip(target.names, target.kinds, strict=True)) if isinstance(target, Heads) else target
        rows = {
            "training": self._train and self._train.size(),
            "validation": self._valid and self._valid.size(),
            "target": kinds and name_of(kinds),
            "classes": self.vocab and brief(self.vocab),
            "normalize": self.normalize,
        }
        return listing(f"{type(self).__name__} on {self.device}" if self.device else type(self).__name__, rows)


_NO_DATA: Any = object()


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, Subset) else dataset
