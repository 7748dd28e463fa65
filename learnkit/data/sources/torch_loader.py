"""A user's own torch DataLoader: read as it is for training, and read in another order for inference."""

import copy
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from learnkit._utils.torch_private import altered_loader
from learnkit.data.sources.base import Source, check_enough, check_indices, length, rows_to_train_on
from learnkit.data.sources.workers import outliving_workers
from learnkit.state.modules import has_state_dict
from learnkit.state.rng import draw_seed, is_shared, mix, repeatably, seeded


def wrap(loader: DataLoader[Any]) -> Source:
    if isinstance(loader.dataset, IterableDataset):
        return _IterableStyle(loader)
    return _MapStyle(loader)


class _TorchSource(Source):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.loader = loader
        batched = loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)
        batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.batcher: Any = batcher if batched else None
        """What yields lists of indices; None if each of the dataset's items is a whole batch."""
        self.sampler: Any = self.batcher.sampler if type(self.batcher) is BatchSampler else loader.sampler
        self.own_batcher = batched and type(self.batcher) is not BatchSampler

    @property
    def bs(self) -> int | None:
        return getattr(self.batcher, "batch_size", None)

    @property
    def collate(self) -> Callable[[list[Any]], Any] | None:
        own = self.loader.batch_sampler is not None and self.loader.collate_fn is not default_collate
        return self.loader.collate_fn if own else None

    @property
    def may_refill(self) -> bool:
        stacks = self.loader.batch_sampler is not None and self.collate is None and type(self.loader) is DataLoader
        return not (stacks or self.loader.num_workers)

    @property
    def resumable(self) -> Any:
        return self.loader if type(self) in (_MapStyle, _IterableStyle) and has_state_dict(self.loader) else None

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        loader = self.iterable
        keeps_workers = self.loader.persistent_workers and threading.current_thread() is threading.main_thread()
        if keeps_workers or not is_shared() or not isinstance(loader, DataLoader):
            return super().batches(skip, seed, pin)
        # A loader draws a seed as it starts, and its persistent workers can serve only one thread.
        return Source(altered_loader(loader, generator=loader.generator or torch.Generator())).batches(skip)

    def _samplers(self) -> tuple[Any, ...]:
        return self.batcher, self.sampler, getattr(self.batcher, "sampler", None)

    def generators(self) -> list[torch.Generator]:
        holders = (self.loader, *self._samplers())
        held = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
        return list({id(value): value for value in held if isinstance(value, torch.Generator)}.values())


class _IterableStyle(_TorchSource):
    @property
    def is_stream(self) -> bool:
        return True

    @property
    def resumable(self) -> Any:
        # Workers advance their own copies of the stream.
        if not self.loader.num_workers and has_state_dict(self.dataset) and not has_state_dict(self.loader):
            return self.dataset
        return super().resumable

    @property
    def n_items(self) -> int | None:
        return length(self.dataset) if self.batcher is not None else None

    def _in_order(self) -> DataLoader[Any]:
        # Workers take turns, which would interleave the stream.
        batcher = None if self.bs is None else BatchSampler(self.sampler, self.bs, drop_last=False)
        return altered_loader(self.loader, batch_sampler=batcher, batch_size=self.bs, drop_last=False, num_workers=0)

    def ordered(self) -> Source:
        if not self.loader.drop_last and not self.loader.num_workers:
            return self
        return _IterableStyle(self._in_order())

    def for_peeking(self) -> Source:
        return Source(altered_loader(self._in_order(), generator=torch.Generator()))


class _MapStyle(_TorchSource):
    @property
    def n_items(self) -> int | None:
        return len(self.items) if self.batcher is not None else None

    @cached_property
    def _drawn(self) -> list[list[Any]]:
        """Two epochs of a sampler that we know nothing about. An endless one is cut short."""
        sampler, most = self.batcher if self.own_batcher else self.sampler, length(self.dataset)
        with seeded(0, self.generators()):
            return [list(islice(sampler, None if most is None else most + 1)) for _ in range(2)]

    @property
    def items(self) -> Sequence[Any]:
        """The dataset indices that the loader draws from, in item order."""
        sampler = self.batcher if self.own_batcher else self.sampler
        if isinstance(sampler, (SequentialSampler, RandomSampler)):
            return range(len(sampler.data_source))
        if isinstance(sampler, WeightedRandomSampler):
            return sampler.weights.nonzero().flatten().tolist()  # A weight of 0 is a way to hold an item out.
        if isinstance(sampler, (list, tuple, range)) and not self.own_batcher:
            return sampler
        if hasattr(sampler, "indices") and not self.own_batcher:
            return sorted(set(torch.as_tensor(sampler.indices).tolist()))
        if self._shards_itself:
            return range(len(self.dataset))
        one, two = ([_python_index(i) for i in (chain(*epoch) if self.own_batcher else epoch)] for epoch in self._drawn)
        # The same items each time are a subset; otherwise the sampler picks among them all.
        return sorted(set(one)) if set(one) == set(two) else range(len(self.dataset))

    @property
    def _shards_itself(self) -> bool:
        return any(hasattr(sampler, "num_replicas") for sampler in self._samplers())

    def reading(self, plan: Sequence[Any], **changes: Any) -> DataLoader[Any]:
        """The loader, with its own collation and workers, reading the batches in `plan`."""
        changes["sampler" if self.loader.batch_sampler is None else "batch_sampler"] = plan
        return altered_loader(self.loader, **changes)

    def _in_process(self, plan: Sequence[Any]) -> DataLoader[Any]:
        """For a few batches: starts no workers, and leaves the loader's RNG alone."""
        return self.reading(plan, num_workers=0, generator=torch.Generator())

    @property
    def block_size(self) -> int | None:
        if self.batcher is None:
            return None
        return self.bs or statistics.median_low([len(batch) for batch in self._drawn[0]] or [1])

    def _ordered_plan(self) -> Sequence[Any]:
        if self.block_size is None:
            return self.items
        return BatchSampler(self.items, self.block_size, drop_last=False)  # type: ignore[return-value]

    def ordered(self) -> Source:
        in_order = type(self.sampler) is SequentialSampler and not self.own_batcher
        if in_order and not getattr(self.batcher, "drop_last", False) and self.loader.in_order:
            return self
        return _FixedBatches(self, self._ordered_plan())

    def first(self, n: int | None = None) -> Any:
        # A custom batch sampler may keep fixed groups of items together, such as the nodes of a graph.
        if n is None and self.own_batcher and not isinstance(self, _FixedBatches):
            one, two = (sorted(list(map(_python_index, batch)) for batch in epoch) for epoch in self._drawn)
            if one == two:
                return Source(self._in_process(one[:1])).first()
        return super().first(n)

    def for_peeking(self) -> Source:
        return Source(self._in_process(self._ordered_plan()))

    def take(self, indices: Sequence[int]) -> Any:
        if self.batcher is None:
            return super().take(indices)
        items = self.items
        check_indices(indices, len(items))
        return repeatably(lambda: next(iter(self._in_process([[items[i] for i in indices]]))))

    def shard(self, rank: int, world: int, training: bool) -> Source:
        if not training:
            return _FixedBatches(self, list(self._ordered_plan())[rank::world])
        return _Shard(self, rank, world)


class _FixedBatches(_MapStyle):
    """The loader's items in fixed batches."""

    def __init__(self, whole: _MapStyle, plan: Sequence[Any]) -> None:
        super().__init__(whole.loader)
        generator = None if whole.loader.generator is None else torch.Generator()
        self.plan, self.iterable = plan, self.reading(plan, generator=generator, in_order=True)

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        batches = super().batches(skip, seed, pin)
        return outliving_workers(batches, lambda done: self._in_process(list(self.plan)[skip + done :]))

    def ordered(self) -> Source:
        return self


class _Shard(_MapStyle):
    """One rank's part of each training batch."""

    def __init__(self, whole: _MapStyle, rank: int, world: int) -> None:
        super().__init__(whole.loader)
        self.rank, self.world = rank, world
        self.whole_batches = self.batcher is None or self.own_batcher
        total = length(self.loader if self.whole_batches else self.sampler)
        if total is None:
            raise ValueError(
                f"The training loader cannot be sharded across {world} processes, since its sampler has no length. "
                "Give the sampler a __len__."
            )
        if not self._shards_itself:
            check_enough(total, world, "batches" if self.whole_batches else "items")
        self.step = world if self.whole_batches else world * self.batcher.batch_size
        if self.whole_batches or self.batcher.drop_last:
            self.stop = total - total % self.step
        else:
            self.stop = rows_to_train_on(total, self.batcher.batch_size, world)

    @property
    def n_batches(self) -> int:
        return len(self.loader) if self._shards_itself else -(-self.stop // self.step)

    def draw_seed(self) -> int:
        # A DataLoader draws its workers' seed before its shuffle's. Skip one, to shuffle as a single process does.
        if self.loader.generator is None and isinstance(self.sampler, RandomSampler):
            draw_seed()
        return draw_seed()

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        seed = self.draw_seed() if seed is None else seed
        if self.loader.generator is not None:
            draw_seed(self.loader.generator)
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(mix(seed) >> 1)
        with seeded(seed):
            plan = self._plan(seed)
        workers_seed = torch.Generator().manual_seed(mix(seed, self.rank))
        batches = Source(self.reading(plan, generator=workers_seed, in_order=True)).batches(skip)
        return outliving_workers(batches, lambda done: self._in_process(plan[skip + done :]))

    def _plan(self, seed: int) -> list[Any]:
        if self._shards_itself or self.whole_batches:
            plan = list(self.sampler if self.batcher is None else self.batcher)
            return plan if self._shards_itself else plan[self.rank : self.stop : self.world]
        sampler = self.sampler
        if isinstance(sampler, RandomSampler) and sampler.generator is None:
            sampler = copy.copy(sampler)
            sampler.generator = torch.Generator().manual_seed(seed)
        order = list(sampler)[: self.stop]
        return [order[start + self.rank : start + self.step : self.world] for start in range(0, self.stop, self.step)]


def _python_index(index: Any) -> Any:
    return index.item() if isinstance(index, torch.Tensor) else index
