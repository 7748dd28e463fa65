"""The counters and running values of a step function that has no `state_dict` to say what its state is."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from learnkit.state.hooks import cells_of, globals_of

LARGEST = 2**16  # A larger tensor is taken to be data.

Variable = tuple[str, Any, Callable[[Any], None]]
"""A name, a value, and what sets it."""


def state_holder(step: Callable[..., Any] | None) -> Any:
    """What gives and takes the step's state."""
    return step if step is None or hasattr(type(step), "load_state_dict") else StepVariables(step)


class StepVariables:
    """The numbers and small tensors in the variables that the step names, in its attributes, and in dicts there."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value, _ in self._variables() if _is_kept(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value, assign in self._variables():
            if name in state and (value is None or _is_kept(value)):
                saved = state[name]
                is_alike = isinstance(value, Tensor) and isinstance(saved, Tensor) and value.shape == saved.shape
                if not is_alike:
                    assign(saved)
                elif not value.equal(saved):
                    value.data.copy_(saved)

    def _variables(self) -> Iterator[Variable]:
        for name, value, assign in _named_by(self.step):
            yield name, value, assign
            if isinstance(value, dict):
                yield from _entries(value, f"{name}[{{!r}}]")


def _named_by(step: Any) -> Iterator[Variable]:
    if isinstance(step, partial):
        yield from _entries(dict(enumerate(step.args)) | step.keywords, "argument {}")
        yield from _named_by(step.func)
    elif isinstance(step, FunctionType):
        for name, (cell, value) in cells_of(step).items():
            yield name, value, partial(setattr, cell, "cell_contents")
        for name, value in globals_of(step).items():
            yield name, value, partial(step.__globals__.__setitem__, name)
    else:
        yield from _entries(getattr(step.__self__ if isinstance(step, MethodType) else step, "__dict__", {}), "self.{}")


def _entries(table: dict[Any, Any], label: str) -> Iterator[Variable]:
    for key, value in list(table.items()):
        yield label.format(key), value, partial(table.__setitem__, key)


def _is_kept(value: Any) -> bool:
    return type(value) in (bool, int, float) or (type(value) is Tensor and value.numel() <= LARGEST)
