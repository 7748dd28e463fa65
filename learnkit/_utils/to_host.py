"""Copy many tensors from the device with few reads, since each read makes the host wait."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import as_bytes, is_dense, map_tensors, tensors

MOST_WAITING = 2**24  # Bytes that may wait on the device. To copy this many takes far longer than one more wait does.
BLOCK = 512  # The fewest bytes that CUDA's allocator gives a tensor.
SMALL = MOST_WAITING // 4  # A larger tensor is read by itself, rather than copied on the device first.


def to_host(tree: Any) -> Any:
    """A copy of `tree` on the host. A device's small tensors take one read together, and a repeated one stays one."""
    found = {id(t): t for t in tensors(tree)}.values()
    small: dict[torch.device, list[Tensor]] = defaultdict(list)
    for t in filter(_can_wait, found):
        if 0 < t.nbytes <= SMALL:
            small[t.device].append(t)
    copies: dict[int, Tensor] = {}
    for group in small.values():
        parts = torch.split(torch.cat(list(map(as_bytes, group))).cpu(), [t.nbytes for t in group])
        # Not the views themselves, each of which would be pickled with all of the others.
        copies |= {id(t): part.clone().view(t.dtype).view(t.shape) for t, part in zip(group, parts, strict=True)}
    copies |= {id(t): t.detach().to("cpu", copy=True) for t in found if id(t) not in copies}
    return map_tensors(lambda t: copies[id(t)], tree)


class HostQueue:
    """Brings batches to the host in their order. Small ones wait on the device, and are read together."""

    def __init__(self) -> None:
        self._waiting: list[Any] = []
        self._size = 0

    def put(self, batch: Any) -> list[Any]:
        """Returns copies of the batches that have now arrived. The caller may write to `batch` afterwards."""
        on_device = [t for t in tensors(batch) if not t.is_cpu]
        if on_device and all(map(_can_wait, on_device)):
            self._size += sum(max(t.nbytes, BLOCK) for t in on_device)
            if self._size < MOST_WAITING:
                self._waiting.append(map_tensors(lambda t: t.detach().clone(), batch))
                return []
        self._waiting.append(batch)
        return self.flush()

    def flush(self) -> list[Any]:
        """The batches that were still waiting."""
        waiting, self._waiting, self._size = self._waiting, [], 0
        return list(to_host(waiting))


def _can_wait(t: Tensor) -> bool:
    return type(t) is Tensor and not t.is_cpu and is_dense(t) and not t.is_quantized
