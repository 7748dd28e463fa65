"""One loader: batches from a source, brought to the device, transformed and normalized."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from learnkit._utils.memory import giving_way
from learnkit._utils.tree import HALVES
from learnkit.data.batches import (
    as_batch,
    as_one,
    first_rows,
    inputs_and_targets,
    split_batch,
    target_key,
    to_half,
)
from learnkit.data.preparation import Preparation
from learnkit.data.setting import Setting, Transform
from learnkit.data.sources import torch_loader
from learnkit.data.sources.base import EMPTY, Source, pick_rows
from learnkit.data.sources.indexed import Indexed, Reader
from learnkit.data.sources.sampling import evenly_spaced
from learnkit.data.sources.workers import NumWorkers, Workers
from learnkit.data.targets.heads import Heads
from learnkit.data.targets.infer import heads_in, infer_heads, infer_target
from learnkit.data.targets.kinds import Picture, Target, check_labels
from learnkit.display.results import check_count, results_figure
from learnkit.state.rng import CPU, repeatably


class Loader:
    """Batches from a torch DataLoader or any other re-iterable; see also `from_dataset`."""

    index: Any = None
    """For `predict_df`: each item's label in its DataFrame, or else its position among the rows that were split."""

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
        holds_tensors = type(dataset).__getitem__ is TensorDataset.__getitem__
        needs_reader = not holds_tensors or any(part is not None for part in (augmented, augment, collate_fn))
        workers = Workers(Reader(dataset, augmented, augment, collate_fn), num_workers) if needs_reader else None
        shuffle = training if shuffle is None else shuffle
        source = Indexed(dataset, workers, bs, training, shuffle, training, drop_last, weights=weights)
        return cls(source, labelled=labelled)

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
        """The number of items in the data, before any is dropped or left to another rank."""
        return self.source.n_items

    @property
    def items(self) -> Any:
        """The raw items, in order: image files, texts or a table's rows. For other data, the dataset."""
        return getattr(self.dataset, "items", self.dataset)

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
        """Remove `f`, if it is there."""
        self.tfms[:] = [other for other in self.tfms if other != f]
        return self

    def exact(self, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        """One epoch's batches from number `skip` on, never rounded to half. The epoch's seed is drawn by this call."""
        prepare = Preparation(self.setting, self.tfms, self._has_target, may_refill=self.source.may_refill)
        if prepare.device == CPU:  # The model may have left the GPU.
            self.setting.gpu_caches.empty()
        return self.source.prepared(prepare, skip, seed)

    def __iter__(self) -> Iterator[Any]:
        dtype = self.setting.live.dtype
        if dtype in HALVES:
            return (to_half(batch, dtype) for batch in self.exact())
        return map(to_half, self.exact()) if to_half in self.tfms else self.exact()

    def prepare(self, batch: Any, for_loss: bool = True) -> Any:
        """Make a source's batch exact: checked, on the device, scaled, transformed and normalized."""
        return giving_way(Preparation(self.setting, self.tfms, self._has_target, for_loss), batch)

    def check_labels(self, y: Any, n_classes: int, ignore_index: int | None = -100) -> None:
        """Raise an error that names the label and the fix, if `y` holds a label with no class."""
        if isinstance(self.dataset, TensorDataset) and not self.tfms and self.labelled:
            try:
                check_labels(y, n_classes, ignore_index)
            except ValueError:
                labels = self.inputs_and_targets(self.dataset.tensors)[1][0]
                check_labels(labels, n_classes, ignore_index, "item {} of the loader's dataset")
        check_labels(y, n_classes, ignore_index)

    def given_heads(self) -> Heads | None:
        """If there are several targets: their kinds, as far as those were given."""
        if isinstance(self.setting.target, Heads):
            return self.setting.target
        return heads_in(*self.inputs_and_targets(self.first(2)), None, self.setting.vocab)

    def infer_target(self, loss_func: Any = None) -> Target:
        """The kind of target that its labels and the loss imply. Raises a ValueError if that is ambiguous."""

        def more() -> Any:
            at_hand = type(self.dataset) is TensorDataset and not self.tfms
            return self.split(self.dataset.tensors if at_hand else self.first())[1]

        xb, yb = self.inputs_and_targets(self.first(2))
        given, vocab, y = self.setting.target, self.setting.vocab, as_one(yb)
        heads = given if isinstance(given, Heads) else heads_in(xb, yb, loss_func, vocab)
        return infer_heads(heads, y, more, loss_func) if heads else infer_target(y, more, loss_func, vocab)

    def one_batch(self) -> Any:
        """A batch, as iterating gives it."""
        for batch in self:
            return batch
        raise ValueError(EMPTY)

    def show_batch(self, max_n: int = 9, *, unique: bool = False, **layout: Any) -> Any:
        """Draw items as the model gets them, but denormalized, with their targets. Texts and rows give a table.

        unique: draw the first item `max_n` times, to see how it is augmented.
        layout: `nrows`, `ncols` and `figsize`.
        """
        check_count(max_n)
        batch, columns = self._batch_to_show(max_n, unique)
        if batch is None:
            raise ValueError(EMPTY)
        xb, y = self.split(batch)
        try:
            target = self.setting.settled_target or self.setting.inferred or self.infer_target()
        except ValueError:  # With no loss to go by, targets of an unclear kind are shown as they are.
            target = self.given_heads() or (Picture() if isinstance(y, Tensor) and y.ndim > 2 else Target())
        return results_figure(self.setting, target, xb, y, None, max_n=max_n, columns=columns, **layout)

    def _batch_to_show(self, n: int, unique: bool) -> tuple[Any, dict[str, list[str]] | None]:
        if not isinstance(self.source, Indexed):
            if unique:
                raise ValueError("unique=True needs learnkit's own loaders. Use DataLoaders.from_dsets.")
            return next(self.exact(), None), None
        training = self.source.training
        if unique:
            first = self.select(torch.zeros(n, dtype=torch.int64, device="cpu")).with_bs(n)
            return next((first.augmented() if training else first).exact()), self.describe([0] * n)
        if self.describe([0]):  # Raw texts and rows are looked up by their places.
            rows = torch.randperm(self.source.n_items)[:n].tolist() if training else self.showcased(n)
            return self.take(rows), self.describe(rows)
        return next(self.exact(), None) if training or self.source.augmenting else self.showcase(n), None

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

    @property
    def independent_items(self) -> bool:
        """Whether the dataset declares that any of its items make a batch, as separate images and texts do."""
        return bool(getattr(self.dataset, "independent_items", False))

    def showcase(self, n: int) -> Any:
        """A batch of the items at `showcased(n)`."""
        return self.take(self.showcased(n)) if self.independent_items else self.first(n)

    def showcased(self, n: int) -> Sequence[int]:
        """Up to `n` items to draw: evenly spaced if they are independent, since files are often sorted by class."""
        n = min(n, self.bs or n, self.n_items or n)
        return evenly_spaced(n, self.n_items or n) if self.independent_items else range(n)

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
        batches = repeatably(lambda: list(self.source.batches_holding(places)))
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
        """The shard of one rank among `world`. Each rank has `bs` rows in a batch."""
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
            raise ValueError("These batches come from a loader of your own. Build it again with the new batch size.")
        return self.with_source(replace(self.source, size=bs))

    def draw_seed(self) -> int:
        """Draw an epoch's seed as `exact()` would. One rank draws it, and all pass it to `exact(seed=)`."""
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

    def read_by(self, kind: type[Indexed]) -> "Loader":
        """One of learnkit's own loaders, with a subclass of its source, such as `Resident`."""
        return self.with_source(kind(**vars(self.source)))

    def within(self, setting: Setting) -> "Loader":
        """The same data and transforms in another setting."""
        loader = copy.copy(self)
        loader.setting = setting
        return loader

    def __repr__(self) -> str:
        return f"Loader({self.size()})"

    def size(self) -> str:
        """In words, as far as it is known without reading."""
        n = self.n_batches
        batches = "a stream of batches" if n is None else "1 batch" if n == 1 else f"{n:,} batches"
        batches = f"{batches} of {self.bs}" if self.bs else batches
        return batches if self.n_items is None else f"{self.n_items:,} items, {batches}"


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
