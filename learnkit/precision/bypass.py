"""Take the `HalfForward` wrappers out of the way for a while, where they would only cost time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from learnkit.precision.autocast import HalfForward
from learnkit.precision.record import record


class Bypass:
    """Runs a training step's forward pass without the idle wrappers, which would add a tenth to its Python time.

    Even a wrapper that only asks whether autocast is on adds 4%, and none can be left off for good, since the user may
    call any module. One pass is watched to find the idle ones, and another whenever the pins have changed.

    replayed: a live set of the modules whose Python does not run, and which are left as they are.
    """

    def __init__(self, model: nn.Module, modules: list[nn.Module], replayed: Collection[nn.Module]) -> None:
        self.root, self.modules, self.replayed = record(model), modules, replayed
        self._watched_at = (-1, 0)
        self._idle: list[tuple[dict[str, Any], HalfForward, Callable[..., Any]]] = []

    def __call__(self, forward: Callable[[], Any]) -> Any:
        if self._watched_at != (self.root.pin_changes, len(self.replayed)):
            return self._watch(forward)
        try:
            for attributes, wrapper, plain in self._idle:
                if attributes.get("forward") is wrapper:
                    attributes["forward"] = plain
            return forward()
        finally:
            for attributes, wrapper, plain in self._idle:
                if attributes.get("forward") is plain:
                    attributes["forward"] = wrapper

    def _watch(self, forward: Callable[[], Any]) -> Any:
        wrappers = [found for m in self.modules if isinstance(found := vars(m).get("forward"), HalfForward)]
        for wrapper in wrappers:
            wrapper.was_idle = None
        output = forward()
        self._idle = [
            (vars(w.module), w, w.__wrapped__) for w in wrappers if w.was_idle and w.module not in self.replayed
        ]
        self._watched_at = self.root.pin_changes, len(self.replayed)
        return output


@contextmanager
def wrappers_as_methods(modules: list[nn.Module]) -> Iterator[None]:
    """`torch.compile` ties its code to each object that it calls, but not to the object of a method."""
    found = [(own, own["forward"]) for own in map(vars, modules) if isinstance(own.get("forward"), HalfForward)]
    try:
        for attributes, wrapper in found:
            attributes["forward"] = wrapper.__call__
        yield
    finally:
        for attributes, wrapper in found:
            attributes["forward"] = wrapper
