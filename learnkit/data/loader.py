"""One loader: batches from a source, brought to the device, transformed and normalized."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.data.batches import (
    as_batch,
    first_rows,
    inputs_and_targets,
    join_batch,
    split_batch,
    target_key,
    to_device,
    to_half,
)
from learnkit.data.model_limits import check_ids, check_labels_for_own_loss, has_tables
from learnkit.data.setting import Setting, Transform
from learnkit.data.sources import torch_loader
from learnkit.data.sources.base import Source, pick_rows
from learnkit.data.sources.indexed import Indexed, Reader
from learnkit.data.sources.workers import NumWorkers, Workers
from learnkit.data.targets.heads import Heads
from learnkit.data.targets.kinds import Category, Picture, Target, check_labels
from learnkit.data.targets.losses import ignored_by
from learnkit.state.rng import CPU, repeatably


class Loader:
    """Batches from a torch DataLoader or any other re-iterable; see also `from_dataset`."""

    def __init__(self, batches: Iterable[Any] | Source, *, labelled: bool | None = None) -> None:
        self.source = _as_source(batches)
        self.setting = Setting()
        self.tfms: list[Transform] = []
        self._labelled = labelled
        self.n_inputs: Callable[[], int] | None = None

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        bs: int = 64,
        *,
        training: bool = False,
        shuffle: bool | None = None,
        drop_last: bool = False,
        augmented: Any = None,
        augment: Transform | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: NumWorkers = 0,
        labelled: bool | None = None,
        weights: Tensor | None = None,
    ) -> "Loader":
        """A loader over anything with `__getitem__` and `__len__`. A `training` one shuffles and augments.

        `augmented` is the same items with training augmentation; `augment` changes a collated batch on the host.
        `weights` has a number for each item, in proportion to which it is drawn.
        """
        if weights is not None and shuffle is False:
            raise ValueError("weights= draws the items at random, so it cannot go with shuffle=False.")
        if isinstance(dataset, DataLoader):
            raise TypeError("This is a DataLoader, not a dataset. Use DataLoaders(train, valid).")
        if isinstance(dataset, IterableDataset):
            count = 0 if num_workers == "auto" else num_workers
            return cls(DataLoader(dataset, bs, collate_fn=collate_fn, num_workers=count), labelled=labelled)
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(f"A dataset needs __getitem__ and __len__, which this {type(dataset).__name__} lacks.")
        bare = (
            type(dataset).__getitem__ is TensorDataset.__getitem__
            and augmented is None
            and augment is None
            and collate_fn is None
        )
        workers = None if bare else Workers(Reader(dataset, augmented, augment, collate_fn), num_workers)
        shuffle = training if shuffle is None else shuffle
        return cls(
            Indexed(dataset, workers, bs, training, shuffle, training, drop_last, weights=weights), labelled=labelled
        )

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    @property
    def bs(self) -> int | None:
        return self.source.bs

    @property
    def n_batches(self) -> int | None:
        return self.source.n_batches

    @property
    def n_items(self) -> int | None:
        """The number of items in the data, before any is dropped or left to another process."""
        return self.source.n_items

    @property
    def item_names(self) -> Sequence[str] | None:
        """What to call each item of `ordered()`, if the dataset has `item_names`: an image's file, for one."""
        return getattr(self.dataset, "item_names", None) if isinstance(self.source, Indexed) else None

    def __len__(self) -> int:
        if (n := self.n_batches) is None:
            raise TypeError("This loader has no length.")
        return n

    def __bool__(self) -> bool:
        return True

    @property
    def labelled(self) -> bool:
        """Whether the batches hold a target."""
        if self.setting.n_inp is not None:  # A transform may add one.
            return len(self.first(1)) > self.setting.n_inp
        return self._has_target(as_batch(self.source.first(1))) if self._labelled is None else self._labelled

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs of one of its batches, as a tuple or a Mapping; and None, its target, or a tuple of them."""
        return split_batch(batch, self._ends_with_target, self.setting.n_inp)

    def inputs_and_targets(self, batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """One of its batches as the loop's `xb` and `yb`."""
        return inputs_and_targets(batch, self._ends_with_target, self.setting.n_inp)

    @property
    def _ends_with_target(self) -> bool:
        return self.setting.n_inp is None and self.labelled

    def _has_target(self, batch: Any) -> bool:
        if self.setting.n_inp is not None:
            return len(batch) > self.setting.n_inp
        if self._labelled is None:
            if isinstance(batch, Mapping):
                self._labelled = target_key(batch) is not None
            else:
                self._labelled = len(batch) > 1 and (self.n_inputs is None or len(batch) > self.n_inputs())
        return self._labelled

    def add_tfm(self, f: Transform) -> "Loader":
        """Run `f(batch) -> batch` on each batch, on the device, before it is normalized."""
        if not callable(f):
            raise TypeError(f"A transform is a function from a batch to a batch, not a {type(f).__name__}.")
        self.tfms.append(f)
        return self

    def remove_tfm(self, f: Transform) -> "Loader":
        """Take `f` away, if it is there."""
        self.tfms[:] = [other for other in self.tfms if other != f]
        return self

    def exact(self, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        """One epoch's batches from number `skip` on, never rounded to half. The epoch's seed is drawn by this call."""
        device = self.setting.live.device
        batches = self.source.batches(skip, seed, pin=device is not None and device.type == "cuda")
        if has_tables(self.setting.model):
            batches = map(self._checked_against_model, batches)
        nothing_to_apply = not (self.tfms or self.setting.normalize or self.setting.pixels)
        if nothing_to_apply and (device is None or device.type == "cpu"):
            return (batch if _on_host(batch) else self._prepare(batch) for batch in batches)
        may_refill = self.source.may_refill
        return (self._prepare(batch, may_refill=may_refill) for batch in batches)

    def __iter__(self) -> Iterator[Any]:
        dtype = self.setting.live.dtype
        if dtype in HALVES:
            return (to_half(batch, dtype) for batch in self.exact())
        return map(to_half, self.exact()) if to_half in self.tfms else self.exact()

    def prepare(self, batch: Any, for_loss: bool = True) -> Any:
        """Make a source's batch exact: checked, on the device, scaled, transformed and normalized."""
        return self._prepare(self._checked_against_model(batch) if has_tables(self.setting.model) else batch, for_loss)

    def _checked_against_model(self, batch: Any) -> Any:
        if all(f is to_half for f in self.tfms):  # Any other may change the ids.
            parts = as_batch(batch)
            inputs, y = split_batch(parts, self._has_target(parts), self.setting.n_inp)
            check_ids(self.setting.model, inputs)
            if isinstance(batch, Mapping) or self.setting.owner.loss_func is None:  # The model then gets the labels.
                check_labels_for_own_loss(self.setting.model, y)
        return batch

    def _prepare(self, batch: Any, for_loss: bool = True, may_refill: bool = True) -> Any:
        setting, batch = self.setting, as_batch(batch)
        device, normalize, labelled = setting.live.device, setting.normalize, self._has_target(batch)
        tfms = [f for f in self.tfms if f is not to_half]
        if labelled:
            on_accelerator = for_loss and device is not None and device.type != "cpu"
            batch = self._with_checked_labels(batch, check=on_accelerator and not tfms)
        # MPS has no float64, and large raw values need it until they are normalized.
        on_mps = device is not None and device.type == "mps"
        move_last = on_mps and any(t.dtype == torch.float64 for t in tensors(batch))
        if device is not None and not move_last and not (device.type == "cpu" and _on_host(batch)):
            batch = to_device(batch, device, may_refill)
        if setting.pixels:
            inputs, y = self.split(batch)
            y = _each_target(_from_pixels, setting.target, y)
            batch = join_batch(batch, map_tensors(_scale_pixels, inputs), y)
        for f in tfms:
            if (batch := f(batch)) is None:
                raise TypeError(f"The transform {getattr(f, '__name__', f)} returned None. It must return the batch.")
            batch = as_batch(batch)
        if normalize is not None:
            inputs, y = split_batch(batch, labelled, setting.n_inp)
            batch = join_batch(batch, normalize.encode_inputs(inputs), y)
        return to_device(batch, device) if move_last else batch

    def _with_checked_labels(self, batch: Any, check: bool) -> Any:
        setting = self.setting
        if setting.vocab is None and not isinstance(setting.target, Heads):
            return batch

        def checked(target: Target | None, y: Any) -> Any:
            vocab = target.vocab if target and heads else setting.vocab
            if vocab is not None and isinstance(y, (list, tuple)) and y and isinstance(y[0], str):
                encode = (target or Category(vocab)).encode
                return torch.stack([torch.as_tensor(encode(label)) for label in y])
            # On an accelerator a bad label is a device-side assert, which makes the device unusable.
            if check and vocab is not None and isinstance(target, Category) and isinstance(y, Tensor) and y.is_cpu:
                ignored = target.ignore_index
                ignored = ignored_by(getattr(setting.owner, "loss_func", None)) if ignored == -100 else ignored
                check_labels(y, len(vocab), ignored)
            return y

        inputs, y = self.split(batch)
        target = setting.target or setting.inferred
        if target is None and len(batch) > len(inputs) + 1:
            target = Heads([Target(setting.vocab), *[None] * (len(y) - 1)])
        heads = isinstance(target, Heads)
        labels = _each_target(checked, target, y)
        return batch if labels is y else join_batch(batch, inputs, labels)

    def check_labels(self, y: Any, n_classes: int, ignore_index: int | None = -100) -> None:
        """Raise an error that names the label and the fix, if `y` holds a label with no class."""
        if isinstance(self.dataset, TensorDataset) and not self.tfms and self.labelled:
            try:
                check_labels(y, n_classes, ignore_index)
            except ValueError:
                labels = self.inputs_and_targets(self.dataset.tensors)[1][0]
                check_labels(labels, n_classes, ignore_index, "item {} of the loader's dataset")
        check_labels(y, n_classes, ignore_index)

    def first(self, n: int | None = None) -> Any:
        """The first whole batch, in item order and never rounded to half; or its first `n` items.

        No RNG state changes. Run a model only on the whole batch, unless its rows are known to be independent.
        """
        if n is not None and n < 1:
            raise ValueError(f"The number of items must be at least 1, not {n}.")
        if not self.tfms:
            return self.prepare(self.source.first(n), for_loss=False)
        batch = self._prepare_seeded(self.source.first())
        return batch if n is None else first_rows(batch, n)

    def showcase(self, n: int) -> Any:
        """Like `first`, but a dataset may choose the items with a `showcase(n)` that returns their indices."""
        return self.take(self.showcased(n)) if hasattr(self.dataset, "showcase") and n > 0 else self.first(n)

    def showcased(self, n: int) -> Sequence[int]:
        n = min(n, self.bs or n, self.n_items or n)
        return self.dataset.showcase(n) if hasattr(self.dataset, "showcase") else range(n)

    def describe(self, indices: Sequence[int]) -> dict[str, list[str]] | None:
        """These items as columns of text, if that is how the dataset shows them."""
        as_columns = getattr(self.dataset, "as_columns", None) if isinstance(self.source, Indexed) else None
        return as_columns and as_columns([int(i) for i in indices])

    def take(self, indices: Sequence[int] | Tensor) -> Any:
        """An exact batch of the items at these places in `ordered()`."""
        if not len(indices):
            raise ValueError("take needs at least one index.")
        places = [int(i) for i in indices]
        if not self.tfms:
            return self.prepare(self.source.take(places), for_loss=False)
        if self.source.collate:  # It makes a whole batch of any items.
            return self._prepare_seeded(self.source.take(places))
        batches = repeatably(lambda: list(self.source.batches_holding(places)), generators=self.generators())
        return pick_rows(((held, self._prepare_seeded(batch)) for held, batch in batches), places)

    def _prepare_seeded(self, batch: Any) -> Any:
        """Transforms get only whole batches: on a GPU, an index past the end of a slice would be fatal."""
        return repeatably(lambda: self.prepare(batch, for_loss=False), device=self.setting.live.device or CPU)

    def ordered(self) -> "Loader":
        """Every item once, in item order, with no training augmentation."""
        return self.with_source(self.source.ordered())

    @property
    def augments(self) -> bool:
        """Whether `augmented()` does more than `ordered()`."""
        return self.source.augments or any(f not in (*self.tfms, to_half) for f in self.setting.train_tfms or ())

    def augmented(self) -> "Loader":
        """Every item once, in item order, with the training augmentation and the training loader's transforms."""
        loader = self.with_source(self.source.augmented())
        if self.setting.train_tfms:
            loader.tfms = list(self.setting.train_tfms)
        return loader

    def shard(self, rank: int, world: int, training: bool) -> "Loader":
        """The part of one process among `world`, with `bs` rows a batch in each."""
        if not 0 <= rank < world:
            raise ValueError(f"rank must be from 0 to {world - 1}, not {rank}.")
        if world == 1 and training:
            return self
        return self.with_source(self.source.shard(rank, world, training))

    def select(self, rows: Tensor) -> "Loader":
        """For one pass: these items of one of learnkit's own loaders, in order."""
        assert isinstance(self.source, Indexed)
        return self.with_source(replace(self.source.ordered(), rows=rows))

    def with_bs(self, bs: int) -> "Loader":
        """The same items in batches of another size."""
        if not isinstance(self.source, Indexed):
            raise ValueError("These batches come from a loader of your own. Make that anew, with the other batch size.")
        return self.with_source(replace(self.source, size=bs))

    def draw_seed(self) -> int:
        """Draw an epoch's seed as `exact()` would. One process draws it, and all pass it to `exact(seed=)`."""
        return self.source.draw_seed()

    def generators(self) -> list[torch.Generator]:
        """The generators that a torch DataLoader or its sampler holds."""
        return self.source.generators()

    def holding(self, batch: Any) -> "Loader":
        """A loader of just this exact batch, which it splits as this one does."""
        return Loader([batch], labelled=self._ends_with_target).within(Setting(n_inp=self.setting.n_inp))

    def with_source(self, source: Source) -> "Loader":
        loader = copy.copy(self)
        loader.source, loader.tfms = source, list(self.tfms)
        return loader

    def within(self, setting: Setting) -> "Loader":
        """The same data and transforms in another setting."""
        loader = copy.copy(self)
        loader.setting = setting
        return loader

    def __repr__(self) -> str:
        return f"Loader({self.size()})"

    def size(self) -> str:
        """In words, as far as it is known without reading."""
        items = "" if self.n_items is None else f"{self.n_items:,} items, "
        batches = "a stream of batches" if self.n_batches is None else f"{self.n_batches:,} batch"
        return items + batches + "es" * (self.n_batches not in (None, 1)) + f" of {self.bs}" * bool(self.bs)


def _as_source(batches: Any) -> Source:
    if isinstance(batches, Source):
        return batches
    if isinstance(batches, DataLoader):
        return torch_loader.wrap(batches)
    name = type(batches).__name__
    if isinstance(batches, Iterator):
        raise TypeError(
            f"A {name} can be read only once, but a loader is read every epoch. Pass a list of the batches, "
            "a torch DataLoader, or an object whose __iter__ starts again."
        )
    if hasattr(batches, "__array__") or (isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)):
        maker = "from_arrays(x, y)" if hasattr(batches, "__array__") else "from_dsets(train, valid)"
        raise TypeError(f"A {name} holds items, not batches. Use DataLoaders.{maker}, or dls.test_dl(items).")
    if not isinstance(batches, Iterable) or isinstance(batches, (str, bytes, Mapping)):
        raise TypeError(f"A loader is a torch DataLoader or another re-iterable of batches, not a {name}.")
    return Source(batches)


def _on_host(batch: Any) -> bool:
    """Whether this is the common batch of plain CPU tensors. It is asked at every step, so it avoids generators."""
    if type(batch) is not tuple and type(batch) is not list:
        return False
    for part in batch:  # noqa: SIM110
        if type(part) is not Tensor or not part.is_cpu:
            return False
    return True


def _each_target(f: Callable[[Target | None, Any], Any], target: Target | None, y: Any) -> Any:
    """`f(kind, y)` for the one target, or for that of each head. If nothing changes, the result is `y` itself."""
    if not isinstance(target, Heads) or y is None:
        return f(target, y)
    target.check_count(len(y) if isinstance(y, (tuple, list)) else 1)
    parts = tuple(map(f, target.kinds, y))
    return y if all(new is old for new, old in zip(parts, y, strict=True)) else parts


def _from_pixels(target: Target | None, y: Any) -> Any:
    return map_tensors(_scale_pixels if isinstance(target, Picture) else _to_int64, y)


def _scale_pixels(x: Tensor) -> Tensor:
    return x.float().div_(255) if x.dtype == torch.uint8 else x


def _to_int64(y: Tensor) -> Tensor:
    return y.long() if y.dtype in (torch.uint8, torch.int16, torch.int32) else y
