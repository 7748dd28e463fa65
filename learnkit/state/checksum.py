"""Tell whether values have changed where there is no room for a copy, or the copy is on another rank."""

import torch
from torch import Tensor

from learnkit._utils.shards import is_shard, local, reduced

_PIECE = 2**18  # Values that are added at a time, since the sum makes an int64 copy of them.


def checksum(t: Tensor) -> int:
    """The sum of a dense tensor's bits, which is the same on every device, and however it is sharded."""
    if is_shard(t):
        return int(reduced(torch.tensor(checksum(local(t)), device=t.device), t, "sum"))
    flat = t.detach().reshape(-1)
    bits = flat.view({1: torch.uint8, 2: torch.int16}.get(t.itemsize, torch.int32))
    return int(sum(piece.sum() for piece in torch.split(bits, _PIECE)))
