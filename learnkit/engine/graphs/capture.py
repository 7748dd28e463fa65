"""Capture one call of a module as a forward and a backward graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import copy_each, forget_cublas_workspaces, has_compiled_part
from learnkit._utils.tree import is_dense
from learnkit.engine.graphs.eager_call import EagerCall
from learnkit.engine.graphs.frozen import FrozenState
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.trees import NotReplayable, Tensors, tensors_in, with_tensors
from learnkit.state import rng
from learnkit.state.gradients import graph_leaves, graph_nodes
from learnkit.state.snapshot import Snapshot


class Pool:
    """The memory that all of a module's graphs share. It holds the activations of one call at a time."""

    def __init__(self) -> None:
        self.graphs: WeakSet[Graph] = WeakSet()
        self.grads: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()  # One set for all shapes.
        self.awaiting: Callable[[], Any] = lambda: None  # Gives the call whose backward pass is still to come.
        self.size = 0  # The bytes that its captures have taken.
        self.replays = 0
        self.surprise = ""  # What a backward pass has done that no graph can.
        self.is_inspected = False  # The user may have read the gradient of an output that another is computed from.

    def handle(self) -> Any:
        """CUDA forgets a pool with its last graph."""
        return next((graph.handle for graph in self.graphs), None) or torch.cuda.graph_pool_handle()


@dataclass
class Usage:
    """What the eager calls with one signature have shown."""

    calls: int = 0
    draws: bool = False  # From the GPU's generator.
    seeds: tuple[Tensor | None, ...] = ()  # For each output that requires one, a meta tensor like its gradient.
    leaves: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)  # Of autograd, by id.


class Graph:
    """The passes of `forward(*args, **kwargs)`, whose tensors are `inputs`. Capturing them changes nothing."""

    def __init__(
        self,
        forward: Callable[..., Any],
        arguments: tuple[Any, Any],
        inputs: Tensors,
        *,
        state: FrozenState,
        usage: Usage,
        pool: Pool,
        guard: ReplayGuard,
        device: torch.device,
        widens: bool,
    ) -> None:
        self.widens = widens  # The caller turns half outputs into fp32.
        self.pool, self.handle, self.device, self.draws = pool, pool.handle(), device, usage.draws
        self.params = state.params if torch.is_grad_enabled() else []
        self.inputs = [x.detach().clone() for x in inputs.values()]
        self.seeds = [None if like is None else torch.empty_like(like, device=device) for like in usage.seeds]
        self.forward = torch.cuda.CUDAGraph()
        self.backward: torch.cuda.CUDAGraph | None = None
        self.input_grads: list[tuple[int, Tensor]] = []  # One for each use of an input, in autograd's order.
        self.param_grads: dict[int, Tensor] = {}
        self.eager = EagerCall(forward, arguments, inputs, state.modules)

        # New leaves on the same memory, since the parameters' own autograd nodes belong to the default stream.
        aliases = [nn.Parameter(p.detach()) for p in self.params]
        leaves = [
            x.detach().requires_grad_() if real.requires_grad else x
            for x, real in zip(self.inputs, inputs.values(), strict=True)
        ]
        with self.eager.as_captured, _ready_to_capture(device, state):
            # Autocast caches the casts of a leaf, so an input is one only if the real one is.
            given = [x if real.is_leaf else x.view_as(x) for x, real in zip(leaves, inputs.values(), strict=True)]
            with guard.capturing(self.inputs) as self.checks, self._capturing(self.forward):
                self.buffers_before = Snapshot().add_tensors(state.written_buffers() if self.seeds else ())
                output = self.eager.run(given, dict(zip(self.params, aliases, strict=True)))
            found = tensors_in(output)
            self.differentiable = [y.requires_grad for y in found.values()]
            self.inner = inner_outputs(list(found.values()))
            if any(seed is not None for seed in self.seeds):
                seeded = zip([y for y in found.values() if y.requires_grad], self.seeds, strict=True)
                roots = [y.view_as(y) for y, seed in seeded if seed is not None]
                if any(id(leaf) in usage.leaves for leaf in graph_leaves(*roots)):
                    raise NotReplayable("trains a tensor that is not one of its parameters")
                self._note_input_grads(roots, given)
                # A simulated GPU runs the ops that it captures, and so needs the real activations.
                with Snapshot().add_forward_state(state.modules).add_tensors(state.writable), rng.forked(device):
                    self.replay_forward(list(inputs.values()), guard)
                with guard.capturing([]):
                    self._capture_backward(roots, aliases, state)
        self.output = with_tensors(output, found, detached := [y.detach() for y in found.values()])
        self.outputs = {id(y): y for y in detached}
        pool.graphs.add(self)

    def replay_forward(self, inputs: list[Tensor], guard: ReplayGuard) -> None:
        """An input that holds a bad index is replaced in the list."""
        guard.before_replay(self.checks, inputs)
        for static, x in zip(self.inputs, inputs, strict=True):
            static.data.copy_(x.detach())  # Autograd may still hold it for the backward capture.
        self.forward.replay()
        self.pool.replays += 1

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """A read would fail the capture, and leave CUDA's generator unusable. The debug mode stops it first."""
        outer = torch.cuda.get_sync_debug_mode()
        torch.clear_autocast_cache()  # A cached cast would be missing from the graph.
        forget_cublas_workspaces()  # The graph must not depend on one that lies in another pool, or that is freed.
        graph.capture_begin(self.handle, capture_error_mode="thread_local")
        try:
            try:
                torch.cuda.set_sync_debug_mode("error")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(outer)
                torch.clear_autocast_cache()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        else:
            graph.capture_end()
        finally:
            forget_cublas_workspaces()

    def _capture_backward(self, roots: list[Tensor], aliases: list[nn.Parameter], state: FrozenState) -> None:
        """Only from the outputs that get a gradient, so that an unused layer's stays None."""
        self.backward = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            for module in state.modules if self.draws else ():
                stack.enter_context(module.register_forward_pre_hook(_refuse_recomputation))
            with self._capturing(self.backward), torch.autocast("cuda", enabled=False):
                torch.autograd.backward(roots, [seed for seed in self.seeds if seed is not None])
                grads = {i: alias.grad for i, alias in enumerate(aliases) if alias.grad is not None}
                if not all(map(is_dense, grads.values())):
                    raise NotReplayable("has sparse gradients")
                for i, grad in grads.items():
                    key = id(self.params[i]), grad.shape, grad.stride(), grad.dtype
                    self.param_grads[i] = self.pool.grads.setdefault(key, grad)
                others = [i for i, grad in grads.items() if self.param_grads[i] is not grad]
                copy_each([self.param_grads[i] for i in others], [grads[i] for i in others])

    def _note_input_grads(self, roots: list[Tensor], given: list[Tensor]) -> None:
        """Keep each use of an input apart, so that they are added to its other gradients in eager code's order."""
        places = {torch.autograd.graph.get_gradient_edge(x).node: i for i, x in enumerate(given) if x.requires_grad}
        for node in graph_nodes(*roots):
            if uses := [(slot, places[to]) for slot, (to, _) in enumerate(node.next_functions) if to in places]:
                node.register_hook(partial(_note_uses, self.input_grads, uses))


def inner_outputs(outputs: list[Tensor]) -> list[bool]:
    """For each output, whether another is computed from it."""
    used = {child for node in graph_nodes(*outputs) for child, _ in node.next_functions} if len(outputs) > 1 else ()
    return [y.grad_fn is not None and y.grad_fn in used for y in outputs]


def _note_uses(found: list[tuple[int, Tensor]], uses: list[tuple[int, int]], grads: Any, _: Any) -> None:
    found += [(place, grads[slot]) for slot, place in uses if grads[slot] is not None]


def _refuse_recomputation(module: nn.Module, args: Any) -> None:
    raise NotReplayable("checkpoints layers and draws random numbers, which a backward graph would draw anew")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Just one, since torch reuses a pool's memory only on the stream that it came from."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def _ready_to_capture(device: torch.device, state: FrozenState) -> Iterator[None]:
    stream, current = _side_stream(device), torch.cuda.current_stream(device)
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The eager calls gave the model's own, and torch's are about the capture.
        if gc.isenabled():  # Freeing an old graph would fail the capture.
            stack.callback(gc.enable)
            gc.disable()
        if has_compiled_part(state.modules):  # The compiler waits for the device.
            stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
        stream.wait_stream(current)
        stack.callback(current.wait_stream, stream)
        with torch.cuda.stream(stream):
            yield
