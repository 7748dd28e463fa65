"""Tensors that `state_dict` leaves out but predictions depend on, such as `self.projection = torch.randn(...)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.torch_private import plain_name, version
from learnkit._utils.tree import tensors
from learnkit.state.snapshot import dry_run


def unsaved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are not persistent, and the tensors that are plain attributes."""
    found, saved = dict(model.named_buffers()), model.state_dict(keep_vars=True)
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}".lstrip("."): t for name, t in vars(module).items() if isinstance(t, Tensor)}
    return {plain_name(name): t for name, t in found.items() if name not in saved}


def find_constants(model: nn.Module, predict: Callable[[], Any]) -> list[str]:
    """The unsaved tensors that `predict` reads and does not change. The rest are caches, and may hold training data."""
    before = {name: (t, _edits(t)) for name, t in unsaved_tensors(model).items()}
    if not before:
        return []
    with dry_run(model), torch.no_grad():
        try:
            with AssertGuard(), _Reads() as reads:
                predict()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A model may have no forward, or state that is left from a batch of another size.
            return []
        after = unsaved_tensors(model)
        unchanged = {name: t for name, (t, edits) in before.items() if after.get(name) is t and _edits(t) == edits}
    return [name for name, t in unchanged.items() if id(t) in reads.ids]


def _edits(t: Tensor) -> int:
    return 0 if t.is_inference() else version(t)


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors(result) or getattr(func, "__name__", "") in ("item", "tolist", "__float__", "__int__", "__bool__"):
            self.ids.update(map(id, tensors((args, kwargs))))
        return result
