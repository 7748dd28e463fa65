"""Checksums of tensors: `crc32` for what is stored in a file, and `checksum` for quick comparisons on the device."""

import zlib

import torch
from torch import Tensor

from learnkit._utils.shards import is_shard, local, reduced
from learnkit._utils.tree import as_bytes

_PIECE = 2**18  # Values that are added at a time, since the sum makes an int64 copy of them.


def crc32(*parts: Tensor | str | bytes | memoryview, start: int = 0) -> int:
    """The CRC-32 of the bytes of all `parts`, with text as UTF-8. Pass an earlier result as `start` to continue it."""
    for part in parts:
        if isinstance(part, str):
            start = zlib.crc32(part.encode(errors="backslashreplace"), start)
        elif not isinstance(part, Tensor):
            start = zlib.crc32(part, start)
        elif part.numel():
            start = zlib.crc32(as_bytes(part.cpu()).numpy().data, start)
    return start


def checksum(t: Tensor) -> int:
    """The sum of a dense tensor's bits. It needs no copy to the host, and is the same however the tensor is sharded."""
    if is_shard(t):
        return int(reduced(torch.tensor(checksum(local(t)), device=t.device), t, "sum"))
    flat = t.detach().reshape(-1)
    bits = flat.view({1: torch.uint8, 2: torch.int16}.get(t.itemsize, torch.int32))
    return int(sum(piece.sum() for piece in torch.split(bits, _PIECE)))
