"""Decoded images and masks, kept on the GPU or else in host memory, so that only the first epoch decodes them.

Each dataset has an `ItemCache`: a dict on the host, and a `GpuCache`, which counts what is on the GPU and gives it up
when memory runs out. Threads pack what the GPU lacks for a batch into a `Parcel`, which the main thread sends. Under
transforms of the user's, which run in worker processes, a `SharedCache` takes the place of all these.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from learnkit.data.batches import to_device
from learnkit.data.gpu_cache import GpuCache
from learnkit.vision.augmentation.photos import places_by_shape, unstacked
from learnkit.vision.files import Stored
from learnkit.vision.reader import Size


class Item(NamedTuple):
    """One decoded file, and its label if that lies on it."""

    planes: tuple[Tensor, ...]
    """The pixels, and then the mask or the picture."""
    version: int
    size: Size
    """The photo's own."""
    xy: Any = None
    """Its points or its boxes' corners, as in `Photos`."""
    classes: Tensor | None = None
    """Of its boxes."""

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)


class Parcel:
    """Items on their way to the GPU. They are stacked by shape, so that a few copies move them all."""

    def __init__(self, items: dict[int, Item]) -> None:
        self.items = items
        columns = zip(*(item.planes for item in items.values()), strict=True)
        self.columns = [
            [(places, torch.stack([planes[i] for i in places])) for places in places_by_shape(planes)]
            for planes in columns
        ]


class ItemCache:
    """Items by their rows. Those for which the GPU has no room take up to `megabytes` of host memory."""

    def __init__(self, megabytes: float, uses_gpu: bool = True) -> None:
        if not megabytes >= 0:
            raise ValueError(f"cache_mb is the megabytes of host memory for images, 0 or more; got {megabytes!r}.")
        self.megabytes, self.uses_gpu, self.gpu = megabytes, uses_gpu, GpuCache()
        self.host: dict[int, Item] = {}
        self._host_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemCache, (self.megabytes, self.uses_gpu)

    def keep_on_host(self, row: int, item: Item) -> None:
        old, nbytes = self.host.pop(row, None), item.nbytes
        freed = 0 if old is None else old.nbytes
        # Worker processes would each fill a cache of their own.
        fits = self._host_bytes - freed + nbytes <= self.megabytes * 2**20 and get_worker_info() is None
        self._host_bytes += (nbytes if fits else 0) - freed
        if fits:
            self.host[row] = item

    def kept_on(self, device: torch.device) -> dict[int, Item]:
        return self.gpu.kept.get(device, {})  # type: ignore[no-any-return]

    def not_on(self, device: torch.device, rows: Sequence[int]) -> list[int]:
        kept = self.kept_on(device)
        return [row for row in rows if row not in kept]

    def send(self, device: torch.device, parcel: Parcel) -> dict[int, Item]:
        """Start to copy these items to the GPU, beside its other work, and keep them where there is room."""
        if not parcel.items:
            return {}
        kept, nbytes = self.kept_on(device), sum(item.nbytes for item in parcel.items.values())
        self.gpu.count(-sum(kept.pop(row).nbytes for row in parcel.items if row in kept), device)
        stays = self.uses_gpu and self.gpu.has_room(nbytes, device)
        planes = zip(*(_copied(groups, device, stays) for groups in parcel.columns), strict=True)
        sent = {row: item._replace(planes=own) for (row, item), own in zip(parcel.items.items(), planes, strict=True)}
        if stays:
            self.gpu.kept.setdefault(device, {}).update(sent)
            self.gpu.count(nbytes, device)
        else:
            for row, item in parcel.items.items():
                if self.host.get(row) is not item:
                    self.keep_on_host(row, item)
        return sent

    def on_gpu(self, device: torch.device, rows: Sequence[int], sent: dict[int, Item]) -> list[Item]:
        """These rows, out of those that are kept and those that were `sent`. The device waits for the copies."""
        torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
        kept = self.kept_on(device)
        return [sent.get(row) or kept[row] for row in rows]


def _copied(groups: list[tuple[list[int], Tensor]], device: torch.device, stays: bool) -> list[Tensor]:
    """What stays gets memory of its own, since a view would keep the whole stack after the others were replaced."""
    with torch.cuda.stream(_copy_stream(device)):
        stacks = to_device([stack for _, stack in groups], device)
        planes = unstacked([(places, stack) for (places, _), stack in zip(groups, stacks, strict=True)])
        planes = [plane.clone() for plane in planes] if stays else planes
    for block in planes if stays else stacks:
        block.record_stream(torch.cuda.current_stream(device))  # Its memory is reused only when that has read it.
    return planes


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """torch gives each stream blocks of its own, so the images that stay do not fragment the activations' memory."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def file_version(file: Stored) -> int:
    """A number that changes with the file; 0 if there is none, for which the reader has the better message."""
    if not isinstance(file, str):
        return file.version()
    try:
        status = os.stat(file)
    except OSError:
        return 0
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))
