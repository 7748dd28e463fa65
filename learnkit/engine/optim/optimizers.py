"""Several optimizers behind the interface of one, and what some optimizers need beyond `step()`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer


class Optimizers(Optimizer):
    """What `learn.opt` holds for a list or a dict of optimizers. `learn.opt["critic"]` is one of them.

    It shares the parts' own groups and state, so code that is written for one optimizer reaches them all.
    """

    _opt_called = True  # The parts are stepped directly, and torch's schedulers would warn that this never is.

    def __init__(self, parts: Mapping[str, Any] | Sequence[Any]) -> None:
        keyed = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        self.parts: dict[Any, Optimizer] = {key: as_optimizer(part) for key, part in keyed}
        self.names = list(parts) if isinstance(parts, Mapping) else []
        if not self.parts or not all(isinstance(name, str) and name for name in self.names):
            raise ValueError("Give a list of optimizers, or a dict of them with a name for each.")

    def __getitem__(self, key: str | int) -> Optimizer:
        return self.parts[key]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts.values() for group in part.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {p: state for part in self.parts.values() for p, state in part.state.items()}

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The options that all the parts have."""
        first, *others = (part.defaults for part in self.parts.values())
        return {key: value for key, value in first.items() if all(key in other for other in others)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for part in self.parts.values():
            part.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts.values():
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"parts": {key: part.state_dict() for key, part in self.parts.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, part in self.parts.items():
            part.load_state_dict(state_dict["parts"][key])

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "names": self.names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"Optimizers({self.parts if self.names else list(self.parts.values())})"


def as_optimizer(given: Any) -> Optimizer:
    if isinstance(given, (Mapping, list, tuple)):
        return Optimizers(given)
    if not isinstance(given, Optimizer):
        raise TypeError(f"An optimizer must be a torch.optim.Optimizer, or a list or a dict of them, not {given!r}.")
    return given


def parts_of(opt: Optimizer) -> list[Optimizer]:
    """The plain optimizers in `opt`, which may be one itself."""
    return [leaf for part in opt.parts.values() for leaf in parts_of(part)] if isinstance(opt, Optimizers) else [opt]


def named_parts(opt: Optimizer) -> dict[str, Optimizer]:
    """Those that `run.update` can name."""
    return opt.parts if isinstance(opt, Optimizers) and opt.names else {}


with_closure: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()


def needs_closure(opt: Optimizer) -> bool:
    """Whether `step` has an argument without a default, or has been seen to refuse a call without one."""
    if (known := with_closure.get(opt)) is None:
        _, *arguments = inspect.signature(type(opt).step).parameters.values()
        known = with_closure[opt] = any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
    return known


def refuse_closure(opt: Optimizer, done_to_gradients: str) -> None:
    for part in filter(needs_closure, parts_of(opt)):
        name = type(part).__name__
        raise ValueError(f"{name} computes its own gradients during the step, so they cannot be {done_to_gradients}.")


@contextmanager
def in_train_mode(opt: Optimizer) -> Iterator[None]:
    """A schedule-free optimizer puts other weights into the model for training than for anything else."""
    with ExitStack() as stack:
        for part in parts_of(opt):
            if hasattr(part, "train") and hasattr(part, "eval"):
                part.train()
                stack.callback(part.eval)
        yield
