"""Refuse to use a model after a fit was skipped without its weights, because `Checkpoint(keep=)` had deleted them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

from learnkit.checkpoint.file_format import CheckpointError

_refusals: WeakKeyDictionary[nn.Module, tuple[str, list[RemovableHandle]]] = WeakKeyDictionary()


def refuse_use(model: nn.Module, message: str) -> None:
    """Until weights are loaded, the model's `forward` and `state_dict` raise, and so do predictions and saves."""

    def refuse(*args: Any) -> None:
        raise CheckpointError(message)

    _allow_use(model)
    hooks = [model.register_forward_pre_hook(refuse), model.register_state_dict_pre_hook(refuse)]  # type: ignore[no-untyped-call]
    _refusals[model] = message, hooks


@contextmanager
def being_loaded(model: nn.Module) -> Iterator[None]:
    """The model can be used in this block, and after it unless it raises."""
    message = _allow_use(model)
    try:
        yield
    except BaseException:
        if message is not None:
            refuse_use(model, message)
        raise


def _allow_use(model: nn.Module) -> str | None:
    message, hooks = _refusals.pop(model, (None, []))
    for hook in hooks:
        hook.remove()
    return message
