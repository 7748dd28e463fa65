"""What a model holds, beside its `state_dict` too."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit._utils.torch_private import plain_name, version
from learnkit._utils.tree import map_tensors, take_rows, tensors
from learnkit.engine.calls.model_call import ModelCall
from learnkit.precision.audit.weight_access import widened_on_use
from learnkit.state.snapshot import dry_run


@contextmanager
def fp32_pass(model: nn.Module, substitutes: Iterable[Tensor] = ()) -> Iterator[None]:
    """A dry run in which weights that arrived in half, and any half `substitutes` for weights, act as fp32 ones."""
    with dry_run(model), widened_on_use([*model.parameters(), *substitutes]):
        yield


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The live tensors of `state_dict`, under the same names whether or not a part is compiled."""
    return {plain_name(name): t for name, t in model.state_dict(keep_vars=True).items()}


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def loose_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The buffers, and the tensors that are plain attributes."""
    found = dict(model.named_buffers())
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}".lstrip("."): t for name, t in vars(module).items() if isinstance(t, Tensor)}
    return found


def constants(model: nn.Module, xb: tuple[Any, ...]) -> dict[str, Tensor]:
    """Tensors that `state_dict` leaves out but predictions depend on, such as `self.projection = torch.randn(...)`.

    They are those that a forward pass reads and does not change. The rest are caches, and may hold training data.
    """
    saved = model.state_dict().keys()
    loose = {name: (t, _edits(t)) for name, t in loose_tensors(model).items() if name not in saved}
    for rows in (slice(2), slice(None)) if loose else ():
        with suppress(Exception), fp32_pass(model):
            inputs = map_tensors(Tensor.clone, take_rows(xb, rows))
            with _Reads() as reads:
                ModelCall(model)(model, inputs, ())
            after = loose_tensors(model)
            kept = {name: t for name, (t, count) in loose.items() if after.get(name) is t and _edits(t) == count}
            return {plain_name(name): t for name, t in kept.items() if id(t) in reads.ids}
    return {}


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
