"""The model under `torch.compile`."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import map_tensors

_compilations = count()


def compiled(model: nn.Module, options: Mapping[str, Any]) -> Callable[..., Any]:
    """torch keeps at most 8 graphs for each code object, and all half models would share their wrapper's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_compilations)}")
    net = torch.compile(call, **options)
    return _Replayed(net, model) if _uses_cuda_graphs(options) else net


def _uses_cuda_graphs(options: Mapping[str, Any]) -> bool:
    by_name = options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
    return by_name or bool((options.get("options") or {}).get("triton.cudagraphs"))


class _Replayed:
    """Each replay of a CUDA graph overwrites the last one's results, so whatever may outlive a batch is copied."""

    def __init__(self, net: Callable[..., Any], model: nn.Module) -> None:
        self.net, self.model = net, model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._copy_gradients()
        return map_tensors(Tensor.clone, self.net(*args, **kwargs))

    def _copy_gradients(self) -> None:
        """Those that are being accumulated."""
        for p in self.model.parameters():
            if p.grad is not None:
                p.grad = p.grad.clone()
