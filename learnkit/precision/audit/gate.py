"""One function mode in place of several, since each adds microseconds of Python to every op."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from torch.overrides import TorchFunctionMode


class SelectiveMode(Protocol):
    """A function mode that passes most ops on unchanged."""

    def acts_on(self, func: Callable[..., Any]) -> bool: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> Any: ...


class Gate(TorchFunctionMode):
    """Enters each of `modes`, in order, only for the ops that it acts on, or that are given `out` or a `generator`."""

    def __init__(self, *modes: SelectiveMode) -> None:
        self.modes = modes
        self._acting: dict[Callable[..., Any], list[SelectiveMode]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (acting := self._acting.get(func)) is None:
            acting = self._acting[func] = [mode for mode in self.modes if mode.acts_on(func)]
        if not (modes := self.modes if "out" in kwargs or "generator" in kwargs else acting):
            return func(*args, **kwargs)
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            return func(*args, **kwargs)
