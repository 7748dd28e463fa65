"""How a batch's inputs are handed to a model."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.notices import add_context
from learnkit._utils.outputs import WithLoss
from learnkit._utils.tree import cast_floats
from learnkit.data import Loader
from learnkit.data.batches import TARGET_KEYS, is_graph
from learnkit.engine.calls.model_loss import losses_in
from learnkit.precision.record import lock_of
from learnkit.state.modules import is_stock
from learnkit.state.snapshot import Snapshot


class ModelCall:
    """Inputs go by position. A dict goes by keyword if `forward` names any of its keys, and else whole.

    own_loss: the model is handed the targets too. Otherwise it gets them only if it cannot do without.
    predicting: the model's own loss is not wanted, so it need not be made to give one.
    """

    def __init__(self, model: nn.Module, own_loss: bool = False, predicting: bool = False) -> None:
        self.model, self.own_loss, self.wants_loss = model, own_loss, own_loss and not predicting

    def __call__(self, net: Callable[..., Any], xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        if len(xb) == self._n_positional and type(xb[0]) is Tensor and not self.wants_loss:
            return net(*xb)
        pred = self._call(net, xb, yb)
        model = net if isinstance(net, nn.Module) else self.model
        if not self.wants_loss or model.training or losses_in(pred):
            return pred
        with lock_of(self.model).writing(), _giving_losses(model):
            return WithLoss(self._call(net, xb, yb), pred)

    def takes_targets(self, n_inputs: int) -> bool:
        """Whether the argument of `forward` that follows the inputs is to get a target."""
        if n_inputs >= self._n_positional:
            return False
        following = self._positional[n_inputs]
        required, named = following.default is following.empty, bool(_TARGET_NAME.fullmatch(following.name))
        return (required and (named or self.own_loss)) or (named and self.wants_loss)

    def _call(self, net: Callable[..., Any], xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        if len(xb) == 1 and isinstance(xb[0], Mapping):
            return self._call_by_name(net, xb[0], yb)
        # A model may assign to `graph.x`, and the audit or a retry needs the graph as it came.
        xb = tuple(copy.copy(x) if is_graph(x) else x for x in xb)
        if not self.takes_targets(len(xb)):
            return net(*xb, **self.options)
        try:
            return net(*xb, *yb[: self._n_positional - len(xb)], **self.options)
        except TypeError as error:
            if not yb:
                add_context(error, "These items have no target. To predict, give that argument a default of None.")
            raise

    def _call_by_name(self, net: Callable[..., Any], inputs: Mapping[str, Any], yb: tuple[Any, ...]) -> Any:
        named = self._parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in named.values())
        first = next(iter(self._positional), None)
        if inputs.keys() & named.keys() or (takes_any and first is None):
            keywords = {key: value for key, value in inputs.items() if takes_any or key in named}
            if yb and (key := self.target_argument) and self._needs_target(key):
                keywords[key] = yb[0]
            return net(**self.options | keywords)
        found = [value for value in inputs.values() if isinstance(value, Tensor)]
        return net(found[0] if len(found) == 1 and first is not None and first.name in _ONE_TENSOR else inputs)

    @cached_property
    def options(self) -> dict[str, Any]:
        return without_cache(self.model)

    @cached_property
    def target_argument(self) -> str | None:
        """The argument of `forward` that takes the target, if there is one."""
        named = self._parameters
        passes_all_on = bool(named) and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in named.values())
        return next((key for key in TARGET_KEYS if key in named), "labels" if passes_all_on else None)

    def _needs_target(self, key: str) -> bool:
        # Encoder-decoders from Hugging Face make their decoder's input from `labels`, whoever computes the loss.
        return self.own_loss or key == "labels" or self._parameters[key].default is inspect.Parameter.empty

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return dict(inspect.signature(self.model.forward).parameters)
        except ValueError:  # A traced model has no signature.
            return {}

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    @cached_property
    def _n_positional(self) -> int:
        return len(self._positional)


_ONE_TENSOR = ("input", "x", "xb", "img", "image", "images")
_TARGET_NAME = re.compile(r"(labels?|targets?|y|yb|tgt)(\d+|_\w+)?")


def without_cache(model: Any) -> dict[str, Any]:
    """The argument that keeps a Hugging Face decoder from making a cache, which only generation reads.

    A cache holds every layer's keys and values, and a CUDA graph cannot return one.
    """
    is_adapted = type(model).__module__ == "peft.peft_model"
    kind = type(model.get_base_model() if is_adapted else model)
    takes_it = kind.__module__.startswith("transformers.") and "use_cache" in inspect.signature(kind.forward).parameters
    return {"use_cache": False} if takes_it else {}


@contextmanager
def _giving_losses(model: nn.Module) -> Iterator[None]:
    """Train mode for the code that chooses between losses and predictions, but not for dropout and norm layers."""
    parents = [m for m in model.modules() if m is model or (list(m.children()) and not is_stock(m))]
    with Snapshot().add_forward_state(parents):  # Which puts the modes back too.
        for module in parents:
            module.training = not (is_stock(module) or hasattr(module, "running_mean"))
        yield


def splitter(dl: Loader, dtype: torch.dtype) -> Callable[[Any], tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """From a batch of `dl` to its inputs and its targets, with floats in `dtype`."""
    cut = None  # Where the targets of a tuple begin; 0 if it has none.

    def split(batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        nonlocal cut
        if cut is None:
            cut = dl.setting.n_inp or (-1 if dl.labelled else 0)
        if cut and type(batch) in (tuple, list) and cut <= len(batch):  # Tensors that need no cast are quick.
            for t in batch:
                if type(t) is not Tensor or (t.dtype is not dtype and t.is_floating_point()):
                    break
            else:
                batch = tuple(batch)
                return batch[:cut], batch[cut:]
        return dl.inputs_and_targets(cast_floats(batch, dtype))

    return split
