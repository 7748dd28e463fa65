"""The host tensors that labels and ids were copied from, so that a range check needs no read and no kernel."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from learnkit._utils.torch_private import version

INDICES = (torch.int64, torch.int32)
LARGEST = 2**16  # Values. Above this, as for masks, the GPU checks them sooner than the host does.

_sources = WeakTensorKeyDictionary()


def note_host_copy(moved: Tensor, source: Tensor) -> Tensor:
    """Returns `moved`, which was just copied to a GPU from `source`. Nothing may write to `source` afterwards."""
    if source.dtype in INDICES and source.numel() <= LARGEST and not moved.is_inference():
        _sources[moved] = source, version(moved)
    return moved


def host_copy(t: Tensor) -> Tensor | None:
    """The values of `t` on the host, if they came from there and have not been edited since."""
    source, at_copy = _sources.get(t, (None, 0))  # type: ignore[no-untyped-call]
    return source if source is not None and version(t) == at_copy else None
