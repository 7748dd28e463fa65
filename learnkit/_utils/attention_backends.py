"""Keep attention off cuDNN, which takes up to 1.5 s to plan each new shape and is then only 2 to 9% quicker."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

_lock = threading.Lock()
_holders: set[object] = set()  # torch has one switch for all threads, so the last one to leave turns it back on.


def attention_backends_for(modules: list[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """A model that takes images and no tokens keeps cuDNN, since its sequences have one length."""
    if device.type != "cuda":
        return nullcontext()
    kinds = set(map(type, modules))
    has_images, has_tokens = (any(issubclass(kind, layer) for kind in kinds) for layer in (nn.Conv2d, nn.Embedding))
    return nullcontext() if has_images and not has_tokens else without_cudnn_attention(device)


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Unless the user has turned off the math backend too, which is the only one that takes every input."""
    backends: Any = torch.backends.cuda
    holder = object()
    try:
        with _lock:
            if device.type == "cuda" and (_holders or (backends.cudnn_sdp_enabled() and backends.math_sdp_enabled())):
                _holders.add(holder)
                backends.enable_cudnn_sdp(False)
        yield
    finally:
        with _lock:
            if _holders == {holder}:
                backends.enable_cudnn_sdp(True)
            _holders.discard(holder)
