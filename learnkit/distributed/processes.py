"""The world of a process that torchrun has started."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Subset

from learnkit._utils.collectives import Group, current_group
from learnkit.data import Loader
from learnkit.data.digest import differing, digest, digests_of, same_digest
from learnkit.engine.world import World

T = TypeVar("T")


class Processes(World):
    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size

    def __reduce__(self) -> tuple[Any, ...]:
        return current_world, ()

    def gather(self, value: T, topic: str = "") -> list[T]:
        return self.group.gather(value, topic)

    def largest(self, values: Tensor) -> Tensor:
        rows = self.group.numbers(values.flatten().tolist(), "the largest values")
        return torch.tensor(rows, dtype=torch.float64, device="cpu").amax(0).to(values.dtype).view(values.shape)

    def once(self, name: str, work: Callable[[], T]) -> T:
        return self.group.once(name, work)

    def is_signalled(self) -> bool:
        return self.group.is_signalled

    def shard(self, dl: Loader, training: bool) -> Loader:
        with self.group.busy_with("a fit" if training else "a pass without training"):
            if dl.source.is_stream and self._shards_itself(dl):
                return dl
            self._take_first_split(dl)
            self._check_alike(dl, "training" if training else "validation or test")
        return dl.shard(self.rank, self.size, training)

    def _shards_itself(self, dl: Loader) -> bool:
        """Whether the stream starts with other items in each process."""
        head = None
        with suppress(ValueError):  # This process's shard is empty.
            head = digest([dl.source.first()])
        first, *others = self.group.gather(head, "the data")
        return not any(first == theirs or (first and theirs and same_digest(first, theirs)) for theirs in others)

    def _take_first_split(self, dl: Loader) -> None:
        """`random_split` and a loader's own generator follow a seed that may be different in each process."""
        subsets, dataset = [], dl.dataset
        while isinstance(dataset, Subset):
            subsets.append(dataset)
            dataset = dataset.dataset
        sizes = [len(subset) for subset in subsets], len(dl.generators())
        own = [subset.indices for subset in subsets], [generator.get_state() for generator in dl.generators()]
        first_sizes, first = self.group.first((sizes, own), "the split")
        if self.rank and first_sizes == sizes:
            for subset, indices in zip(subsets, first[0], strict=True):
                subset.indices = indices
            for generator, state in zip(dl.generators(), first[1], strict=True):
                generator.set_state(state)

    def _check_alike(self, dl: Loader, role: str) -> None:
        own = (dl.n_items, dl.n_batches, dl.bs), digests_of(dl)
        (sizes, digests), *others = self.group.gather(own, "the data")
        for rank, (their_sizes, their_digests) in enumerate(others, 1):
            if their_sizes != sizes:
                told = [f"{n} items in {batches} batches of {bs}" for n, batches, bs in (sizes, their_sizes)]
                found = f"has {told[0]} in process 0, and {told[1]} in process {rank}"
            elif differing(digests, their_digests):
                found = f"holds other items in process {rank} than in process 0"
            else:
                continue
            raise ValueError(
                f"The {role} data {found}. Give every process all of the data, in one order, and learnkit will share "
                "it out. If it is split or made at random, seed that; if it is a list of files, sort it."
            )


def current_world() -> World:
    group = current_group()
    return World() if group is None else Processes(group)
