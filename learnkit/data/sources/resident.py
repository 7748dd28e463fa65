"""Tensors that are copied to the GPU once, and from which each batch is then gathered there."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learnkit._utils.host_copies import INDICES, note_host_copy
from learnkit._utils.memory import giving_way
from learnkit._utils.torch_private import version
from learnkit._utils.tree import is_dense, tensors
from learnkit.data.batches import to_device
from learnkit.data.gpu_cache import GpuCache
from learnkit.data.preparation import Preparation
from learnkit.data.sources.indexed import Indexed
from learnkit.data.sources.threads import in_threads
from learnkit.state.checksum import crc32

Columns = tuple[Tensor, ...]
_PIECE = 2**22  # The values that one thread checks at a time.


@dataclass(eq=False)
class Resident(Indexed):
    """For tensors that learnkit owns. An edit through torch is seen at the next batch, any other at the next pass."""

    cache: GpuCache = field(default_factory=GpuCache)

    @property
    def columns(self) -> Columns:
        """All of the data, on the host."""
        return tuple(self.data.tensors)

    def gather(self, columns: Columns, rows: Tensor, host_rows: Tensor) -> Any:
        """A batch for the GPU, out of `columns` or their copies. `rows` is on their device. The result is no view."""
        return tuple([column.index_select(0, rows) for column in columns])

    def for_checks(self, batch: Any, host_rows: Tensor) -> Any:
        """`batch`, with at least its labels and ids gathered on the host, where checking them costs no kernel."""
        pairs = zip(self.columns, batch, strict=True)
        return tuple([column.index_select(0, host_rows) if part.dtype in INDICES else part for column, part in pairs])

    def prepared(self, prepare: Preparation, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        can_keep = all(t.is_cpu and is_dense(t) and not (t.requires_grad or t.is_inference()) for t in self.columns)
        if prepare.gpu is None or not can_keep:
            return super().prepared(prepare, skip, seed)
        order = self.order(self.epoch_seed(seed))
        order = torch.arange(self.n_items, device="cpu") if order is None else order
        return self._gathered(prepare, prepare.gpu, order, skip)

    def _gathered(self, prepare: Preparation, device: torch.device, order: Tensor, skip: int) -> Iterator[Any]:
        prepare.start_pass(self.cache)
        device_order = giving_way(self._keep, device, order)

        def batch(places: slice) -> Any:
            rows = order[places]
            if device_order is None or (copies := self._copies(device)) is None:
                return prepare(self.gather(self.columns, rows, rows))
            moved = self.gather(copies, device_order[places], rows)
            on_host = self.for_checks(moved, rows)
            for part, source in zip(tensors(moved), tensors(on_host), strict=True):
                if source is not part:
                    note_host_copy(part, source)
            return prepare(on_host, moved)

        for start in self.starts()[skip:]:
            yield giving_way(batch, self.places(start))

    def _keep(self, device: torch.device, order: Tensor) -> Tensor | None:
        """Copy the columns unless they are there. Returns `order` on the device, or None if there is no room."""
        cache, columns = self.cache, self.columns
        if self._copies(device) is None or cache.kept[device].checksums != _checksums(columns):
            cache.kept.pop(device, None)
            cache.nbytes.pop(device, None)
            if not cache.has_room(nbytes := sum(column.nbytes for column in columns), device):
                return None
            # Not pinned: torch would hold on to a pinned copy of all the data.
            copies = tuple(column.to(device, non_blocking=True) for column in columns)
            cache.kept[device] = _Kept(copies, _stamp(columns), _checksums(columns), columns)
            cache.count(nbytes, device)
        return to_device((order,), device)[0]  # type: ignore[no-any-return]

    def _copies(self, device: torch.device) -> Columns | None:
        kept = self.cache.kept.get(device)
        return kept.copies if kept and kept.stamp == _stamp(self.columns) else None


class _Kept(NamedTuple):
    copies: Columns
    stamp: list[tuple[int, int, int]]
    checksums: list[Any]
    originals: Columns  # So that the ids in the stamp are not reused.


def _checksums(columns: Columns) -> list[Any]:
    """An edit through NumPy or `.data` leaves no other trace."""
    pieces = [piece for column in columns for piece in torch.split(column.flatten(), _PIECE)]
    return list(in_threads(crc32, iter(pieces), torch.get_num_threads() if len(pieces) > len(columns) else 0))


def _stamp(columns: Columns) -> list[tuple[int, int, int]]:
    return [(id(column), column.data_ptr(), version(column)) for column in columns]
