"""Run a model on the CPU, wherever its weights are.

Made-up inputs and partial batches may hold a bad index. The CPU raises an error for one, while CUDA trips a
device-side assert, after which the process cannot use the GPU again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit._utils.attention import padding_as_if_fused
from learnkit._utils.tree import HALVES, map_tensors
from learnkit.state.snapshot import dry_run


@contextmanager
def cpu_dry_run(model: nn.Module, substitutes: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Passes in this block run on the CPU in full precision, and leave no trace. `substitutes` replace weights."""
    with dry_run(model), torch.no_grad(), padding_as_if_fused(model.modules()), OnCpu(substitutes or {}):
        yield


class OnCpu(TorchFunctionMode):
    """Gives each op CPU copies of its tensors. A weight is copied for one op only, to avoid a second model."""

    def __init__(self, substitutes: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self.substitutes = substitutes
        self.copies: dict[Tensor, Tensor] = {}  # Of buffers and of weights that may be edited, for later ops to see.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        may_edit = attribute == "data" or (name.endswith("_") and not name.endswith("__"))
        args, kwargs = map_tensors(partial(self._on_cpu, may_edit), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _on_cpu(self, may_edit: bool, t: Tensor) -> Tensor:
        is_weight = isinstance(t, nn.Parameter)
        if t in self.copies or t.is_meta or (t.is_cpu and not is_weight):
            return self.copies.get(t, t)
        dtype = torch.float32 if is_weight and t.dtype in HALVES else t.dtype
        copy = self.substitutes.get(t, t).detach().to("cpu", dtype, copy=True)
        if may_edit or not is_weight:
            self.copies[t] = copy
        return copy
