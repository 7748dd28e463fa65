"""learnkit's own loaders, over arrays and datasets. An epoch is a pure function of one seed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from learnkit.data.batches import as_batch
from learnkit.data.preparation import Preparation
from learnkit.data.sources.base import Source, check_enough, check_indices, rows_to_train_on
from learnkit.data.sources.sampling import grouped, weighted_order
from learnkit.data.sources.workers import Workers
from learnkit.data.targets.kinds import brief
from learnkit.state.rng import draw_seed, mix, repeatably

Job = tuple[list[int], int, bool]
"""A batch's items, its seed, and whether it is augmented."""


@dataclass
class Reader:
    """Reads and collates one batch under that batch's seed, in whichever process it is asked to."""

    dataset: Any
    augmented: Any = None
    augment: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None

    def __getitem__(self, job: Job) -> Any:
        indices, seed, augmenting = job
        return repeatably(lambda: self._read(indices, augmenting), seed)

    def dataset_for(self, augmenting: bool) -> Any:
        return self.augmented if augmenting and self.augmented is not None else self.dataset

    def _read(self, indices: list[int], augmenting: bool) -> Any:
        dataset = self.dataset_for(augmenting)
        read_many = getattr(dataset, "__getitems__", None)
        items = read_many(indices) if read_many else [dataset[i] for i in indices]
        batch = as_batch(self._collate(items, indices))
        batch = tuple(batch) if isinstance(batch, list) else batch
        return self.augment(batch) if augmenting and self.augment else batch

    def _collate(self, items: list[Any], indices: list[int]) -> Any:
        if self.collate:
            return self.collate(items)
        try:
            return default_collate(_lists_as_tensors(items))
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The items {brief(indices)} cannot be stacked into a batch: {error}. "
                "Have the dataset return tensors, arrays or numbers of one shape, or pass collate_fn=."
            ) from error


def _lists_as_tensors(items: list[Any]) -> list[Any]:
    """Torch would collate a list of numbers into one tensor for each position, not one row for each item."""
    first = items[0]
    fields = first.items() if isinstance(first, Mapping) else enumerate(first) if type(first) in (tuple, list) else ()
    keys = [key for key, value in fields if isinstance(value, list) and _holds_numbers(value)]
    if not keys:
        return items
    copies: list[Any] = [dict(item) if isinstance(item, Mapping) else list(item) for item in items]
    for item in copies:
        for key in keys:
            item[key] = torch.from_numpy(np.array(item[key]))
    return copies


def _holds_numbers(value: Any) -> bool:
    return bool(value) and _holds_numbers(value[0]) if isinstance(value, list) else isinstance(value, (int, float))


@dataclass(eq=False)
class Indexed(Source):
    data: Any
    """The dataset; with no `workers`, a TensorDataset whose tensors are indexed a batch at a time."""
    workers: Workers | None
    size: int
    training: bool = False
    shuffle: bool = False
    augmenting: bool = False
    drop_last: bool = False
    rank: int = 0
    world: int = 1
    weights: Tensor | None = None  # How often each item is drawn in training, relative to the others.
    lengths: Tensor | None = None  # Of each item, if a training batch is to hold items of similar length.
    rows: Tensor | None = None  # The dataset's items that it covers, if not all.

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise ValueError(f"bs must be a whole number from 1 up, not {self.size!r}.")

    @property
    def augments(self) -> bool:  # type: ignore[override]
        reader = self.workers.reader if self.workers else None
        return reader is not None and (reader.augment is not None or reader.augmented is not None)

    @property
    def dataset(self) -> Any:
        return self.data

    @property
    def collate(self) -> Callable[[list[Any]], Any] | None:
        return self.workers.reader.collate if self.workers else None

    @property
    def may_refill(self) -> bool:
        return self.workers is not None and not self.workers.count_for(self.n_batches)

    @property
    def bs(self) -> int:
        return self.size

    @property
    def block_size(self) -> int:
        return self.size

    @property
    def n_items(self) -> int:
        return len(self.data if self.rows is None else self.rows)

    @property
    def n_batches(self) -> int:
        return len(self.starts())

    def starts(self) -> range:
        """Where in the epoch's order each batch starts."""
        n, step = self.n_items, self.size * self.world
        if not self.training:
            return range(self.rank * self.size, n, step)
        drops_last = self.drop_last and n >= step
        return range(0, n - n % step if drops_last else rows_to_train_on(n, self.size, self.world), step)

    def places(self, start: int) -> slice:
        """This rank's places in the epoch's order, for the batch that starts there."""
        if self.training:
            return slice(start + self.rank, start + self.size * self.world, self.world)
        return slice(start, start + self.size)

    def epoch_seed(self, given: int | None) -> int:
        return given if given is not None else draw_seed() if self.shuffle or self.augmenting else 0

    def prepared(self, prepare: Preparation, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        if self.workers is None and prepare.is_ready(self.data.tensors):
            return self.batches(skip, seed)
        return super().prepared(prepare, skip, seed)

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        if self.workers is None:
            return (self._rows(rows) for _, rows in self._picks(skip, self.epoch_seed(seed)))
        return self.workers.read(list(self.jobs(skip, seed)), pin)

    def jobs(self, skip: int, seed: int | None) -> Iterator[Job]:
        seed, salt = self.epoch_seed(seed), self.rank if self.training else 0
        return ((rows.tolist(), mix(seed, start, salt), self.augmenting) for start, rows in self._picks(skip, seed))

    def _picks(self, skip: int, seed: int) -> Iterator[tuple[int, Tensor]]:
        n, order = self.n_items, self.order(seed)
        for start in self.starts()[skip:]:
            places = self.places(start)
            yield start, torch.arange(*places.indices(n), device="cpu") if order is None else order[places]

    def order(self, seed: int) -> Tensor | None:
        """The items of an epoch, or None for each once, in order."""
        if not self.shuffle:
            return self.rows
        generator = torch.Generator().manual_seed(seed)
        if self.weights is None:
            order = torch.randperm(self.n_items, generator=generator, device="cpu")
        else:
            order = weighted_order(self.weights, generator)
        return order if self.lengths is None else grouped(order, self.lengths, self.size * self.world, generator)

    def _rows(self, rows: Tensor) -> tuple[Tensor, ...]:
        # Always a copy, so that nothing that works in place can reach the user's data.
        return tuple([t.index_select(0, rows) if t.is_cpu else t[rows] for t in self.data.tensors])

    def ordered(self) -> "Indexed":
        # The result of `augmented()` is in order already, and keeps its augmentation.
        if not self.training:
            return replace(self, shuffle=False)
        unshuffled = replace(self, shuffle=False, weights=None, lengths=None)
        return replace(unshuffled, training=False, augmenting=False, drop_last=False, rank=0, world=1)

    def augmented(self) -> "Indexed":
        return replace(self.ordered(), augmenting=True)

    def take(self, indices: Sequence[int]) -> Any:
        check_indices(indices, self.n_items)
        indices = indices if self.rows is None else self.rows[list(indices)].tolist()
        if self.workers is None:
            return self._rows(torch.tensor(indices, dtype=torch.int64, device="cpu"))
        return self.workers.reader[list(indices), mix(0, 0, 0), False]

    def for_new_items(self, source: "Indexed") -> "Indexed":
        """`source`, which `test_dl` has made for items with no labels, read as this one's are."""
        return source

    def shard(self, rank: int, world: int, training: bool) -> "Indexed":
        if training:
            check_enough(self.n_items, world, "items")
            return replace(self, rank=rank, world=world, training=True)
        return replace(self.ordered(), rank=rank, world=world)
