"""A module's call as one node of autograd: an eager call that is observed, or the replay of a graph."""

import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.errors import NeedsEagerError
from learnkit._utils.torch_private import backward_ends_at, clone_each, gradient_hook_tables, in_users_partial_backward
from learnkit.engine.graphs.capture import Graph, Pool, Usage, inner_outputs
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.trees import Tensors, tensors_in, with_tensors
from learnkit.precision.autocast import widened
from learnkit.state import rng
from learnkit.state.gradients import graph_leaves
from learnkit.state.snapshot import Snapshot

Gradients = Sequence[Tensor | None]


class _Pending:
    """Lives from a call until its first backward pass, or until its outputs are dropped."""

    def __init__(self, pool: Pool, graph: Graph | None = None) -> None:
        self.graph = graph
        pool.awaiting = weakref.ref(self)


def _surprise(pending: _Pending | None) -> str:
    """What a graph cannot do about the backward pass that is running."""
    if torch.is_grad_enabled():
        return "is differentiated twice, with create_graph"
    return "" if pending else "has several backward passes for one call"


def spied(output: Any, pool: Pool) -> Any:
    """An eager call's own output. It notes whether the user looks at the gradients of inner outputs."""
    trained = [y for y in tensors_in(output).values() if y.grad_fn is not None]
    pending = [_Pending(pool)] if trained else []
    for y, is_inner in zip(trained, inner_outputs(trained), strict=True):
        y.register_hook(lambda grad: pending.clear())  # type: ignore[no-untyped-call]
        if is_inner:
            _Spy(y, pool, is_cut_off=False)
    return output


class _Spy:
    """A hook that notices others, `retain_grad` and `autograd.grad` on one output.

    is_cut_off: the output is a sibling of those that are computed from it, so its gradient lacks their part.
    """

    def __init__(self, y: Tensor, pool: Pool, is_cut_off: bool) -> None:
        y.register_hook(self)  # type: ignore[no-untyped-call]
        hooks = gradient_hook_tables(y)[0] or {}
        self.y, self.hooks, self.n_hooks = weakref.ref(y), weakref.ref(hooks), len(hooks)
        self.pool, self.is_cut_off = pool, is_cut_off

    def __call__(self, grad: Tensor | None) -> None:
        y, has_hook = self.y(), len(self.hooks() or ()) > self.n_hooks
        is_wanted = y is not None and (y.retains_grad or backward_ends_at(y.grad_fn) or in_users_partial_backward())
        if has_hook or is_wanted:
            self.pool.is_inspected = True
            if self.is_cut_off:
                raise NeedsEagerError(
                    "A CUDA graph cannot give the gradient of an output from which it computes another, such as a "
                    "hidden state. Pass cuda_graphs=False to the Learner."
                )


def observed(output: Any, usage: Usage, pool: Pool) -> Any:
    """An eager call's output as a graph would give it. It notes how its backward pass goes."""
    trained = {key: y for key, y in tensors_in(output).items() if y.requires_grad}
    if not trained:
        return output
    usage.leaves.update((id(leaf), leaf) for leaf in graph_leaves(*trained.values()))
    siblings = _Observe.apply(usage, pool, *trained.values())
    for y in compress(siblings, inner_outputs(list(trained.values()))):
        _Spy(y, pool, is_cut_off=True)
    return with_tensors(output, trained, siblings)


class _Observe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, usage: Usage, pool: Pool, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.usage, ctx.pool, ctx.pending = usage, pool, _Pending(pool)
        ctx.set_materialize_grads(False)
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        ctx.pool.surprise, ctx.pending = _surprise(ctx.pending) or ctx.pool.surprise, None
        ctx.usage.seeds = tuple(None if grad is None else torch.empty_like(grad, device="meta") for grad in grads)
        return None, None, *grads


def replayed(graph: Graph, inputs: Tensors, guard: ReplayGuard) -> Any:
    """The output for these inputs. It is a copy, and so are the gradients, since the user may keep either."""
    given = list(inputs.values())
    rng_state = torch.cuda.get_rng_state(graph.device) if graph.draws and any(graph.differentiable) else None
    graph.replay_forward(given, guard)  # The GPU starts before the host has made the autograd node.
    guard.after_replay(graph.checks)
    if any(graph.differentiable):
        uses = [given[place] for place, _ in graph.input_grads]
        outputs = _Replay.apply(graph, rng_state, *given, *graph.params, *uses)
        for y, static in compress(zip(outputs, graph.outputs.values(), strict=True), graph.inner):
            if y.dtype == static.dtype:  # Eager code also returns a copy where it widens.
                _Spy(y, graph.pool, is_cut_off=True)
    else:
        outputs = _copied_outputs(graph)
    return with_tensors(graph.output, graph.outputs, outputs)


def _copied_outputs(graph: Graph) -> tuple[Tensor, ...]:
    """Those that are about to be widened get no copy in half."""
    outputs = graph.outputs.values()
    copies = [widened(y, contiguous=True) for y in outputs] if graph.widens else outputs
    return tuple(y.clone() if copy is y else copy for y, copy in zip(outputs, copies, strict=True))


class _Replay(torch.autograd.Function):
    """Its tensors are the inputs, the parameters, and an input again for each of `Graph.input_grads`."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, rng_state: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.pool, ctx.pending, ctx.replay_number = graph.pool, _Pending(graph.pool, graph), graph.pool.replays
        # A loss that is kept must not keep the graph's memory.
        ctx.graph, ctx.eager, ctx.differentiable = weakref.ref(graph), graph.eager, graph.differentiable
        ctx.n_inputs, ctx.params, ctx.rng_state, ctx.device = len(graph.inputs), graph.params, rng_state, graph.device
        ctx.save_for_backward(*tensors[: len(graph.inputs) + len(graph.params)])
        ctx.set_materialize_grads(False)
        outputs = _copied_outputs(graph)
        ctx.mark_non_differentiable(*[y for y, wanted in zip(outputs, graph.differentiable, strict=True) if not wanted])
        return outputs

    @staticmethod
    def backward(ctx: Any, *all_grads: Tensor | None) -> Gradients:
        grads = [grad for grad, wanted in zip(all_grads, ctx.differentiable, strict=True) if wanted]
        pending, ctx.pending = ctx.pending, None
        surprise = _surprise(pending)
        if not surprise and [grad is None for grad in grads] != [seed is None for seed in pending.graph.seeds]:
            surprise = "has other outputs in the loss from one batch to the next"
        if surprise:
            ctx.pool.surprise = surprise
            found = _recomputed(ctx, grads)
            return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))
        return None, None, *_replay_backward(pending.graph, grads)


def _replay_backward(graph: Graph, grads: Gradients) -> Gradients:
    for seed, grad in zip(graph.seeds, grads, strict=True):
        if seed is not None and grad is not None:
            seed.copy_(grad)
    if graph.backward is not None:
        graph.backward.replay()
    copies = dict(zip(graph.param_grads, clone_each(list(graph.param_grads.values())), strict=True))
    uses = [grad.clone() for _, grad in graph.input_grads]
    return [*[None] * len(graph.inputs), *map(copies.get, range(len(graph.params))), *uses]


def _recomputed(ctx: Any, grads: Gradients) -> Gradients:
    """The gradients of the inputs and the parameters, from an eager call with the replay's state and random numbers."""
    creates_graph, eager, graph = torch.is_grad_enabled(), ctx.eager, ctx.graph()
    with Snapshot().add_model(eager.modules[0], largest=1), rng.forked(ctx.device), torch.enable_grad():
        eager.as_captured.restore()
        if graph is not None and graph.pool.replays == ctx.replay_number:
            graph.buffers_before.restore()
        if ctx.rng_state is not None:
            torch.cuda.set_rng_state(ctx.rng_state, ctx.device)
        views = [t.view_as(t) for t in ctx.saved_tensors]  # Autograd stops at these.
        with AssertGuard():
            output = eager.run(views[: ctx.n_inputs], dict(zip(ctx.params, views[ctx.n_inputs :], strict=True)))
        trained = [y for y in tensors_in(output).values() if y.requires_grad]
        seeded = [(y, grad.to(y.dtype)) for y, grad in zip(trained, grads, strict=True) if grad is not None]
        wanted = [view for view in views if view.requires_grad]
        outputs, seeds = zip(*seeded, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=creates_graph, allow_unused=True))
    return [next(found) if view.requires_grad else None for view in views]
