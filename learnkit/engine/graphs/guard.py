"""The assert guard's checks, in calls that are replayed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.torch_private import clone_each


@dataclass
class CapturedChecks:
    """Those of a graph's inputs run before each replay, on the host if they can. The others are in the graph."""

    inputs: list[Tensor]
    of_inputs: list[tuple[int, tuple[Any, ...]]] = field(default_factory=list)
    in_graph: list[Any] = field(default_factory=list)


class ReplayGuard(AssertGuard):
    _capturing: CapturedChecks | None = None

    @contextmanager
    def capturing(self, inputs: list[Tensor]) -> Iterator[CapturedChecks]:
        earlier, captured = self._checks, CapturedChecks(inputs)
        try:
            self._capturing, self._checks = captured, captured.in_graph
            yield captured
        finally:
            self._capturing, self._checks = None, earlier

    def integers(self, values: Any, low: int, high: int, message: str, ignore: int | None = None) -> Any:
        if self._capturing is not None:
            for place, static in enumerate(self._capturing.inputs):
                if values is static:
                    self._capturing.of_inputs.append((place, (low, high, message, ignore)))
                    return values
        return super().integers(values, low, high, message, ignore)

    def before_replay(self, captured: CapturedChecks, inputs: list[Tensor]) -> None:
        """Replace the inputs with valid ones."""
        for place, rule in captured.of_inputs:
            inputs[place] = self.integers(inputs[place], *rule)

    def after_replay(self, captured: CapturedChecks) -> None:
        """Copy the graph's flags, which its next replay overwrites."""
        if checks := captured.in_graph:
            ends = iter(clone_each([end for check in checks for end in (check.below, check.above)]))
            self._checks += [check._replace(below=next(ends), above=next(ends)) for check in checks]
