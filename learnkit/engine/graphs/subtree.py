"""Decide, for each call of a module, whether it runs eagerly, is captured or is replayed."""

import threading
import traceback
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from learnkit._utils.errors import is_out_of_memory
from learnkit._utils.torch_private import (
    function_modes,
    is_eager,
    plain_call,
    routed_call,
    saved_tensors_are_hooked,
    unwatched,
    version,
)
from learnkit.engine.graphs import threads
from learnkit.engine.graphs.capture import Graph, Pool, Usage
from learnkit.engine.graphs.eager_call import as_if_capturing
from learnkit.engine.graphs.frozen import FrozenState, Hooked, has_hook
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.replay import observed, replayed, spied
from learnkit.engine.graphs.trees import NotReplayable, Tensors, signature
from learnkit.state import rng

EAGER_CALLS = 2  # Of each signature before its capture. They load the kernels, and show what the module does.
MOST_GRAPHS = 16  # Of a module, in training and again outside it. Further signatures run eagerly.
MOST_SIGNATURES = 1000  # That are counted.
REPLAYS_THAT_PAY = 16  # For the eager calls and the capture.
MOST_SETBACKS = 3  # A module stays eager once it has lost its graphs more often than this before they paid.

HOOKED = "has a hook, which must see every call"


@dataclass(eq=False)
class Context:
    """What the subtrees of one call of the Learner share."""

    model: nn.Module
    device: torch.device
    guard: ReplayGuard
    vouched: Collection[nn.Module]
    widened: nn.Module | None  # The model, if the step widens its outputs.
    trains: bool = False
    runs_users_code: bool = True  # Between two calls of a module. It could change anything.
    thread: int | None = None  # The one whose calls may be replayed now.
    is_outdated: bool = True  # A subtree has come into use or gone out of it.
    lacks_memory: bool = False
    has_captured: bool = False
    subtrees: WeakSet["Subtree"] = field(default_factory=WeakSet)

    def held(self) -> int:
        return sum(pool.size for pool in {subtree.pool for subtree in self.subtrees} if pool.graphs)

    def drop_graphs(self) -> None:
        for subtree in self.subtrees:
            subtree.drop_graphs()
        if self.has_captured:
            torch.cuda.empty_cache()


class Subtree:
    """Takes the calls of a module during a step. Each phase has its own, since a mode may change what a module does."""

    def __init__(self, name: str, module: nn.Module, context: Context, pool: Pool) -> None:
        self.name, self.module, self.context, self.pool = name, module, context, pool
        self.inner = routed_call(module)  # Compiled code, if there is any.
        self._forward: Callable[..., Any] = self.inner or partial(plain_call, module)
        self.in_use = False  # It was called, and not from another subtree that is in use.
        self.refusal: NotReplayable | None = None  # Why it stays eager. The subtrees inside it then get their turn.
        self.obstacle = ""  # Why the latest call was eager.
        self.replays = self._replays_at_setback = self._setbacks = 0
        context.subtrees.add(self)
        self.drop_graphs()

    def drop_graphs(self) -> None:
        self.state: FrozenState | None = None
        self.is_checked = False  # No code that could change `state` has run since it was compared.
        self.usage: dict[Hashable, Usage] = {}
        self.graphs: dict[Hashable, Graph] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        context, modes = self.context, function_modes()
        if self.refusal or context.thread != threading.get_ident() or not _is_plain_call(context, modes):
            return self._forward(*args, **kwargs)
        inputs: Tensors = {}
        try:
            with unwatched():
                key = signature((args, kwargs), inputs), self.module.training, len(modes), _grad_and_autocast()
                usage = self._usage_of(key)
        except NotReplayable as refusal:
            self._refuse(refusal)
            return self._forward(*args, **kwargs)
        thread, context.thread = context.thread, None  # The subtrees inside only pass their calls on.
        try:
            if usage is not None and usage.calls >= EAGER_CALLS and key not in self.graphs:
                self._capture(key, usage, (args, kwargs), inputs)
            if usage is not None and key in self.graphs:
                self.replays, self.obstacle = self.replays + 1, ""
                return replayed(self.graphs[key], inputs, context.guard)
            self.is_checked = False
            with as_if_capturing():
                if usage is None or usage.calls >= EAGER_CALLS:
                    return self._forward(*args, **kwargs)
                return self._watch(usage, (args, kwargs), inputs)
        finally:
            context.thread = thread

    def _usage_of(self, key: Hashable) -> Usage | None:
        """None if this call cannot be replayed, or lead to a graph."""
        context, pool = self.context, self.pool
        if not self.in_use:  # The first pass is unlike the others: it finds the subtrees and the guard's lookups.
            FrozenState(self.module, context.model, context.vouched)  # Which refuses what it cannot follow.
            if has_hook(self.module):
                raise Hooked(HOOKED)
            self.in_use = context.is_outdated = True
            return None
        if pool.is_inspected and context.trains:
            raise NotReplayable("has its gradient read at an output from which it computes another")
        if pool.awaiting() is not None:
            if torch.is_grad_enabled():  # Autocast shares a weight's cast among such calls, which a graph cannot.
                self._start_again("is called again before its backward pass")
            return None
        if pool.surprise:
            reason, pool.surprise = pool.surprise, ""
            self._start_again(reason)
        state = self.state
        if state is None or (state.weights_changed() if self.is_checked else state.changed()):
            if has_hook(self.module):  # The graphs hold again once it is removed.
                self.obstacle = HOOKED
                return None
            if state is not None:
                self._start_again("has its weights, modes or attributes changed too often")
            self.state = FrozenState(self.module, context.model, context.vouched)
        self.is_checked = not context.runs_users_code
        if key not in self.graphs and (len(self.graphs) >= MOST_GRAPHS or len(self.usage) >= MOST_SIGNATURES):
            return None
        return self.usage.get(key) or self.usage.setdefault(key, Usage())

    def _watch(self, usage: Usage, arguments: tuple[Any, Any], inputs: Tensors) -> Any:
        """An eager call, which shows whether a graph would do the same."""
        (args, kwargs), device = arguments, self.context.device
        before, rng_before = _written(arguments, inputs), rng.global_state(device)
        output = self._forward(*args, **kwargs)
        drawn = rng.moved(rng_before, device)
        try:
            if drawn - {device.type}:
                raise NotReplayable("draws random numbers on the host, as layer drop does")
            if _written(arguments, inputs) != before:
                raise NotReplayable("writes to its input")
            if self.state is not None and self.state.changed():
                self._start_again("changes its own attributes in each call")
            usage.calls, usage.draws = usage.calls + 1, usage.draws or bool(drawn)
            return spied(output, self.pool) if usage.calls < EAGER_CALLS else observed(output, usage, self.pool)
        except NotReplayable as refusal:
            self._refuse(refusal)
            return output

    def _capture(self, key: Hashable, usage: Usage, arguments: tuple[Any, Any], inputs: Tensors) -> None:
        """A capture that fails leaves everything as it was, so the call can still run eagerly."""
        context, state, device = self.context, self.state, self.context.device
        assert state is not None
        with threads.alone() as is_alone:
            if not is_alone:
                return
            torch.cuda.empty_cache()  # The pool cannot use what the eager calls have left cached.
            before, context.has_captured = torch.cuda.memory_reserved(device), True
            held = self.pool.size if self.pool.graphs else 0
            try:
                self.graphs[key] = Graph(
                    self._forward,
                    arguments,
                    inputs,
                    state=state,
                    usage=usage,
                    pool=self.pool,
                    guard=context.guard,
                    device=device,
                    widens=self.module is context.widened,
                )
            except Exception as error:
                context.lacks_memory |= is_out_of_memory(error)
                self._refuse(_as_refusal(error))
        self.pool.size = held + torch.cuda.memory_reserved(device) - before
        # Eager calls cannot use the pools. With this much to spare they fit, even where they could not be retried.
        context.lacks_memory |= torch.cuda.mem_get_info(device)[0] < context.held()
        if context.lacks_memory:
            context.drop_graphs()

    def _start_again(self, reason: str) -> None:
        has_paid = self.replays - self._replays_at_setback >= REPLAYS_THAT_PAY
        self._setbacks, self._replays_at_setback = 1 if has_paid else self._setbacks + 1, self.replays
        self.obstacle = reason
        self.drop_graphs()
        if self._setbacks > MOST_SETBACKS:
            raise NotReplayable(reason)

    def _refuse(self, refusal: NotReplayable) -> None:
        self.refusal, self.in_use, self.context.is_outdated = type(refusal)(*refusal.args), False, True
        self.drop_graphs()


def _is_plain_call(context: Context, modes: list[Any]) -> bool:
    """Not one of an audit, under a transform or in a checkpointed layer, all of which must see each op."""
    if context.lacks_memory or (modes and modes != [context.guard]) or not is_eager([], "cuda"):
        return False
    if torch.is_grad_enabled():
        return context.trains and not saved_tensors_are_hooked()
    return not torch.is_inference_mode_enabled()


def _grad_and_autocast() -> Hashable:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")


def _written(arguments: tuple[Any, Any], inputs: Tensors) -> Hashable:
    return signature(arguments, {}), tuple(map(version, inputs.values()))


def _as_refusal(error: Exception) -> NotReplayable:
    if isinstance(error, NotReplayable):
        return error
    frames = [frame for frame in traceback.walk_tb(error.__traceback__) if frame[0].f_code.co_name == "forward"]
    where = "".join(f" at {Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames[-1:])
    cause = next(iter(str(error).splitlines()), type(error).__name__)[:200].rstrip(".")
    return NotReplayable(f"could not be captured{where}: {cause}")
