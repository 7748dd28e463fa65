"""Resized images in memory that forked workers share, for transforms that run in those."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.vision.files import Stored
from learnkit.vision.loaders.cache import file_version
from learnkit.vision.reader import Size

Read = Callable[[Any], tuple[Tensor, Size]]
"""From a file to its resized pixels and its own size."""


class SharedCache:
    """`cache[i]` is `read(files[i])`. The files that fit in `megabytes` are read again only if they change.

    slot: the bytes that are set aside for each image. A larger one is not kept.
    """

    def __init__(self, files: list[Stored], read: Read, slot: int, megabytes: float) -> None:
        self.files, self.read, self.slot = files, read, slot
        self._slots = int(min(len(files), megabytes * 2**20 / slot))
        if self._slots:
            self._pixels = _shared((self._slots, slot), np.uint8)
            self._notes = _shared((self._slots, 6), np.int64)  # The file's version, the pixels' shape, its own size.

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned workers would each fill a cache of their own.
        return SharedCache, (self.files, self.read, self.slot, 0)

    def __getitem__(self, index: int) -> tuple[Tensor, Size]:
        file = self.files[index]
        version = file_version(file) if 0 <= index < self._slots else 0
        if version and self._notes[index, 0] == version:
            _, *shape, height, width = self._notes[index].tolist()
            return torch.from_numpy(self._pixels[index, : math.prod(shape)].reshape(shape).copy()), (height, width)
        pixels, size = self.read(file)
        if version and pixels.dtype == torch.uint8 and pixels.numel() <= self.slot:
            self._pixels[index, : pixels.numel()].reshape(pixels.shape)[:] = pixels.numpy()
            self._notes[index, 1:] = *pixels.shape, *size
            self._notes[index, 0] = version  # Last, since another worker may be looking.
        return pixels, size


def _shared(shape: tuple[int, int], dtype: Any) -> Any:
    """Anonymous maps take memory only as they fill, are shared with forked workers, and need no room in /dev/shm."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
