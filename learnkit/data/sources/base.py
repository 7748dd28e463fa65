"""Where a Loader's batches come from. The base class reads any re-iterable of batches."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from learnkit._utils.memory import giving_way
from learnkit._utils.tree import count_rows, map_tensors, take_rows, tensors
from learnkit.data.batches import first_rows, has_rows
from learnkit.data.preparation import Preparation
from learnkit.state.modules import has_state_dict
from learnkit.state.rng import draw_seed, repeatably, seeded

WHY_EMPTY = "Check that its data is not empty and, with drop_last=True, fills a batch."
EMPTY = f"The loader has no batches. {WHY_EMPTY}"


class Source:
    """Batches on the host, as an iterable yields them."""

    augments = False
    """Whether `augmented()` differs from `ordered()`."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable
        self._peeked: list[Any] = []

    @property
    def dataset(self) -> Any:
        return getattr(self.iterable, "dataset", None)

    @property
    def collate(self) -> Callable[[list[Any]], Any] | None:
        """The user's own `collate_fn`, if there is one."""
        return None

    @property
    def bs(self) -> int | None:
        if isinstance(self.iterable, Sequence) and self.iterable:
            return count_rows(self.iterable[0])
        return getattr(self.iterable, "batch_size", None)

    @property
    def n_batches(self) -> int | None:
        return length(self.iterable)

    @property
    def n_items(self) -> int | None:
        return sum(map(count_rows, self.iterable)) if isinstance(self.iterable, (list, tuple)) else None

    @property
    def is_stream(self) -> bool:
        """Whether its batches can only be read sequentially."""
        return type(self) is Source and not isinstance(self.iterable, Sequence)

    @property
    def may_refill(self) -> bool:
        """Whether the next batch may be written into the same tensors as this one."""
        return not isinstance(self.iterable, (list, tuple))

    @property
    def resumable(self) -> Any:
        """The user's loader or stream, if it has a `state_dict` that holds the position of `batches`."""
        return self.iterable if type(self) is Source and has_state_dict(self.iterable) else None

    @property
    def block_size(self) -> int | None:
        """If `take` can read any item directly: the batch size of `ordered()`."""
        return None

    def draw_seed(self) -> int:
        return draw_seed()

    def prepared(self, prepare: Preparation, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        """`batches`, made ready for the model. The epoch's seed is drawn by this call."""
        if prepare.gpu is None:
            return (prepare(batch) for batch in self.batches(skip, seed))
        return (giving_way(prepare, batch) for batch in self.batches(skip, seed, pin=True))

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        batches = iter(self.iterable)
        if self._peeked:
            batches = chain([self._peeked.pop()], batches)
        for _ in islice(batches, skip):
            pass
        return batches

    def ordered(self) -> "Source":
        return self

    def augmented(self) -> "Source":
        return self.ordered()

    def generators(self) -> list[torch.Generator]:
        return []

    def first(self, n: int | None = None) -> Any:
        """The first whole batch, or its first `n` items."""
        if self.block_size and self.n_items:
            return self.take(range(min(n or self.block_size, self.block_size, self.n_items)))
        batch = self.for_peeking()._first_batch()
        return batch if n is None else first_rows(batch, n)

    def for_peeking(self) -> "Source":
        """`ordered()`, for reading a few batches: it starts no workers, and draws from none of the loader's RNGs."""
        return self

    def _first_batch(self) -> Any:
        def read() -> Any:
            batches = iter(self.iterable)
            batch = self._peeked[0] if self._peeked else next(batches, None)
            if batch is None:
                raise ValueError(EMPTY)
            if iter(self.iterable) is batches:  # A stream that does not start again would lose the batch.
                self._peeked = [batch]
            return batch

        # A resumable stream is put back where it was.
        stream: Any = self.dataset if isinstance(self.iterable, DataLoader) else self.iterable
        state = copy.deepcopy(stream.state_dict()) if self.is_stream and has_state_dict(stream) else None
        try:
            return repeatably(read)
        finally:
            if state is not None:
                stream.load_state_dict(state)

    def take(self, indices: Sequence[int]) -> Any:
        """A batch of the items at these places in `ordered()`."""
        return repeatably(lambda: pick_rows(self.batches_holding(indices), indices))

    def batches_holding(self, indices: Sequence[int]) -> Iterator[tuple[range, Any]]:
        """The whole batches of `ordered()` in which these items are, each with the places of its items."""
        if (size := self.block_size) and (n := self.n_items):
            check_indices(indices, n)
            blocks = (range(start, min(start + size, n)) for start in sorted({i - i % size for i in indices}))
            yield from ((places, self.take(places)) for places in blocks)
            return
        start, last = 0, max(indices)
        for batch in self.for_peeking().batches():
            places = range(start, start := start + count_rows(batch))
            if any(i in places for i in indices) or not has_rows(batch):
                yield places, batch
            if start > last and min(indices) >= 0:
                return
        check_indices(indices, start)

    def shard(self, rank: int, world: int, training: bool) -> "Source":
        if not training:
            return _RoundRobinShard(self.ordered(), rank, world, None)
        if not isinstance(self.iterable, Sequence):
            raise ValueError(
                f"The training loader ({type(self.iterable).__name__}) cannot be sharded across {world} processes: "
                "it is a stream that gives each of them the same items. Have it yield each process's own, by "
                "torch.distributed.get_rank(), or use a dataset with __getitem__ and __len__."
            )
        check_enough(len(self.iterable), world, "batches")
        return _RoundRobinShard(self, rank, world, len(self.iterable) // world * world)


class _RoundRobinShard(Source):
    """Every `world`-th batch of a source that can only be read from its start."""

    def __init__(self, whole: Source, rank: int, world: int, stop: int | None) -> None:
        super().__init__(whole.iterable)
        self.whole, self.share = whole, (rank, stop, world)

    @property
    def n_batches(self) -> int | None:
        total = self.whole.n_batches
        return None if total is None else len(range(total)[slice(*self.share)])

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        # An iterable may shuffle as it starts, and must shuffle alike on every rank.
        with seeded(0):
            batches = self.whole.batches()
            head = list(islice(batches, 1))
        return Source(islice(chain(head, batches), *self.share)).batches(skip)


def length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):  # A torch DataLoader has __len__ even when its dataset has none.
        return None


def check_enough(n: int, world: int, what: str) -> None:
    if n < world:
        raise ValueError(f"{n} training {what} cannot be sharded across {world} processes. Start fewer processes.")


def check_indices(indices: Sequence[int], n: int) -> None:
    for index in indices:
        if not 0 <= index < n:
            raise IndexError(f"There is no item {index}: the loader has {n} items.")


def rows_to_train_on(n: int, bs: int, world: int) -> int:
    """How many of `n` rows fill batches that leave no rank with a last batch of one row, which BatchNorm refuses."""
    tail = n % (bs * world)
    return n - tail if tail < min(bs, 2) * world and n > tail else n


def pick_rows(batches: Iterable[tuple[range, Any]], indices: Sequence[int]) -> Any:
    """One batch of these items, out of what `batches_holding` yields."""
    rows = {}
    for places, batch in batches:
        if not has_rows(batch) or count_rows(batch) != len(places):
            raise ValueError(
                "Items cannot be picked out of these batches, which do not have a row for each. Use a torch DataLoader "
                "whose collate_fn makes them."
            )
        for i in set(indices).intersection(places):
            rows[i] = map_tensors(torch.clone, take_rows(batch, [i - places.start]))
    try:
        columns = iter([torch.cat(column) for column in zip(*(tensors(rows[i]) for i in indices), strict=True)])
    except RuntimeError as error:
        raise ValueError(
            "These items come from batches of different shapes and cannot be joined. Use a torch DataLoader."
        ) from error
    return map_tensors(lambda _: next(columns), rows[indices[0]])
