"""Run a fit's forward pass without the wrappers that would only pass the call on, which is nearly all of them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from learnkit.precision.autocast import HalfForward
from learnkit.precision.record import record


class Bypass:
    """One pass is watched to find those wrappers, and another whenever the pins have changed."""

    def __init__(self, model: nn.Module, modules: list[nn.Module]) -> None:
        self.root, self.modules = record(model), modules
        self._pin_changes = -1
        self._idle: list[tuple[dict[str, Any], HalfForward, Callable[..., Any]]] = []

    def __call__(self, forward: Callable[[], Any]) -> Any:
        if self._pin_changes != self.root.pin_changes:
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
        self._idle = [(vars(w.module), w, w.__wrapped__) for w in wrappers if w.was_idle]
        self._pin_changes = self.root.pin_changes
        return output
