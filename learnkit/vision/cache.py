"""Resized images kept in memory, so that only the first epoch pays for decoding."""

from __future__ import annotations

import mmap
import os
from typing import Any

import torch
from torch import Tensor

from learnkit.vision.preprocess import ReadImage


class ImageCache:
    """`cache[i]` is `read(files[i])`. The files that fit in `megabytes` are read again only if they change."""

    def __init__(self, files: list[str], read: ReadImage, megabytes: float) -> None:
        if not megabytes >= 0:
            raise ValueError(f"cache_mb is a number of megabytes, or 0 for no cache; got {megabytes!r}.")
        self.files, self.read = files, read
        each = 3 * read.size[0] * read.size[1]
        self._slots = int(min(len(files), megabytes * 2**20 / each))
        if self._slots:
            # Anonymous maps take memory only as they fill, are shared with forked workers, and need no room in
            # /dev/shm, of which containers have little.
            memory = mmap.mmap(-1, self._slots * each)
            self._pixels = torch.frombuffer(memory, dtype=torch.uint8).view(-1, 3, *read.size).numpy()
            self._versions = memoryview(mmap.mmap(-1, self._slots * 8)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned workers would each fill a cache of their own.
        return ImageCache, (self.files, self.read, 0)

    def __getitem__(self, index: int) -> Tensor:
        file = self.files[index]
        version = _version(file) if 0 <= index < self._slots else 0
        if version and self._versions[index] == version:
            return torch.from_numpy(self._pixels[index].copy())
        pixels = self.read(file)
        if version and pixels.dtype == torch.uint8:
            self._pixels[index] = pixels.numpy()
            self._versions[index] = version
        return pixels


def _version(file: str) -> int:
    try:
        status = os.stat(file)
    except OSError:  # The reader has the better message.
        return 0
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))
