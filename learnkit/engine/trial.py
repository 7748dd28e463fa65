"""Put a learner back exactly as it was."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import map_tensors
from learnkit.checkpoint.rng_state import chance_of, fresh_workers, put_chance
from learnkit.engine.events import Callback, Run
from learnkit.precision.convert import exact_weights, record
from learnkit.precision.pins import pins_of, set_pins
from learnkit.state.snapshot import Snapshot


@contextmanager
def undone(run: Run) -> Iterator[None]:
    """However the block ends, restore the model, the optimizer, the Learner's callbacks and the random generators."""
    model = run.model
    with ExitStack() as stack:
        stack.callback(put_chance, run, chance_of(run))
        stack.enter_context(fresh_workers(run))
        own = [cb for cb in run.cbs if not any(cb is guest for guest in run.guests)]
        parts = [run.opt.state, run.opt.param_groups, run.loss_func, own]
        _remember(parts, stack, {id(module) for module in model.modules()})
        stack.enter_context(_model_undone(model))
        yield


@contextmanager
def _model_undone(model: nn.Module) -> Iterator[None]:
    pins, inferred = pins_of(model), record(model).inferred
    modes = {module: module.training for module in model.modules()}
    with exact_weights(model):
        weights = [(p, p.detach().to("cpu", copy=True), p.requires_grad) for p in model.parameters()]
        rest = Snapshot(model.modules())
        rest.take()
    try:
        yield
    finally:
        with exact_weights(model):
            rest.restore()
            for p, value, trained in weights:
                p.requires_grad_(trained).data.copy_(value)
        set_pins(model, pins)
        record(model).inferred = inferred
        for module, mode in modes.items():
            module.training = mode


def _remember(value: Any, stack: ExitStack, seen: set[int]) -> None:
    """Have `stack` restore `value` in place, so that whoever else holds it sees the same as before."""
    if isinstance(value, (int, float, str, type, nn.Parameter)) or id(value) in seen:
        return
    seen.add(id(value))
    inside: Iterable[Any] = ()
    if isinstance(value, Tensor):
        stack.callback(_refill_tensor, value, value.detach().to("cpu", copy=True))
    elif isinstance(value, (list, deque, set, dict)):
        stack.callback(_refill, value, value.copy())
        inside = value.values() if isinstance(value, dict) else value
    elif isinstance(value, tuple):
        inside = value
    elif isinstance(value, Callback) or (dataclasses.is_dataclass(value) and not isinstance(value, Run)):
        inside = [getattr(value, "__dict__", ())]
    for part in inside:
        _remember(part, stack, seen)
    # Such as a torch scheduler that a callback holds. This runs first, and what was noted above then has the last word.
    if hasattr(type(value), "load_state_dict") and not isinstance(value, torch.optim.Optimizer):
        with suppress(AttributeError):  # A callback may have no state until its first fit.
            stack.callback(value.load_state_dict, copy.deepcopy(map_tensors(Tensor.detach, value.state_dict())))


def _refill_tensor(t: Tensor, value: Tensor) -> None:
    if t.shape != value.shape or t.layout != torch.strided or 0 in t.stride():
        t.data = value.to(t.device)
    elif not t.is_inference():
        t.data.copy_(value)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (set, dict)) else container.extend)(content)
