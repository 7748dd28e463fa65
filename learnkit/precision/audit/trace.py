"""Run one pass that leaves no trace, noting a sample of each tensor that enters or leaves a module."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import edits, own_parameters, unwatched
from learnkit._utils.tree import HALVES, cast_floats, map_tensors, tensors
from learnkit.precision.audit.replay import Choices, SameChances
from learnkit.precision.convert import DTYPES, INPUT, device_of, pairs_of, precision_of, record
from learnkit.precision.forward import autocast, half_scope, widen
from learnkit.precision.hooks import SuspendedHooks
from learnkit.state.rng import forked
from learnkit.state.snapshot import Snapshot

SAMPLE = 2048
SMALL = 2**16  # Parameters up to this size are put back too, for layers that set them from their first batch.

Batch = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The inputs and the targets."""


@dataclass
class Job:
    """What is done with a batch. With `backward`, that includes the gradients."""

    model: nn.Module
    forward: Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
    loss: Callable[[Any, tuple[Any, ...]], Tensor] | None = None
    backward: bool = False
    others: tuple[nn.Module, ...] = ()  # More that a pass may change, such as the loss.


class Spot(NamedTuple):
    """A place in a pass: an "input", "output" or "gradient" of a module, the "prediction" or the "loss"."""

    kind: str
    module: str
    call: int = 0
    position: int = 0


@dataclass
class Trace:
    samples: dict[Spot, Tensor] = field(default_factory=dict)  # In the order of the pass.
    authors: dict[Spot, str] = field(default_factory=dict)  # The module whose own code ran last before the spot.
    depths: dict[Spot, int] = field(default_factory=dict)  # How many modules are running around an input or output.
    narrow: set[Spot] = field(default_factory=set)  # Computed in half.
    flows: dict[Spot, Tensor] = field(default_factory=dict)  # The gradients at the inputs, in the order of backward.
    choices: Choices = field(default_factory=dict)
    stack: list[str] = field(default_factory=list)  # Left as it was when an error was raised.
    error: Exception | None = None
    pred: Any = None  # Empty tensors of the predictions' shapes.
    last_layer: str = ""


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "out of memory" in text or "allocate mem" in text


@contextmanager
def untraceable(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Afterwards, the model's state and gradients and the random generators are as before."""
    snapshot = Snapshot(module for part in (model, *others) for module in part.modules())
    snapshot.take()
    shown = [p for part in (model, *others) for p in part.parameters() if not nn.parameter.is_lazy(p)]
    params = [*shown, *(pair.master for pair in pairs_of(model))]
    grads = {p: p.grad for p in params}
    small = [(p, p.data, p.data.clone()) for p in shown if p.numel() <= SMALL]
    with ExitStack() as stack:
        stack.callback(SuspendedHooks(params).resume)
        stack.enter_context(forked(device_of(model)))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for p in params:
                p.grad = None
            yield
        finally:
            snapshot.restore()
            for p, storage, values in small:
                p.data = storage.copy_(values)
            for p, grad in grads.items():
                p.grad = None
                if grad is not None:  # A stand-in may hold its master's fp32 gradient, which `p.grad =` refuses.
                    wide, grad.data = grad.data, grad.data.to(p.dtype)
                    p.grad, grad.data = grad, wide


@contextmanager
def as_trained(model: nn.Module, xb: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The scope of a forward pass in the model's precision, and the inputs as the model then gets them."""
    dtype, root = DTYPES[precision_of(model)], record(model)
    if dtype not in HALVES or root.released:
        yield xb
        return
    with autocast(device_of(model).type, dtype):
        yield xb if INPUT in root.pins else cast_floats(xb, dtype)


def trace(job: Job, batch: Batch, scale: float = 1.0, choices: Choices | None = None) -> Trace:
    """One pass of the model as it is now. Gradients are taken at `scale` and noted unscaled."""
    model, found, chances = job.model, Trace(), SameChances(choices)
    xb, yb = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)
    scope = half_scope(device_of(model).type, record(model).dtype, job.backward)
    with untraceable(model, *job.others), scope, torch.set_grad_enabled(job.backward):
        try:
            with chances:
                with _Notes(model, found, scale) as notes, as_trained(model, xb) as inputs:
                    pred = widen(job.forward(inputs, yb), contiguous=True)
                notes.note("prediction", "", pred, notes.last_leaf, always=True)
                found.pred = map_tensors(lambda t: t if t.is_nested else torch.empty(t.shape, device="meta"), pred)
                if job.loss is not None:
                    loss = job.loss(pred, yb)
                    notes.note("loss", "", loss, notes.last_leaf, always=True)
                    if job.backward and loss.requires_grad:
                        # Unlike `loss.backward`, this keeps `chances` on while checkpointed layers run again.
                        torch.autograd.backward(loss * scale)
                        notes.note_gradients()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found.error = error.with_traceback(None)
    found.choices = chances.choices
    return found


def sample(t: Tensor) -> Tensor:
    """Evenly spread values as fp32, and the two extremes, which show any NaN or infinity in the whole."""
    with unwatched():
        flat = (t.detach().coalesce().values() if t.is_sparse else t.detach()).reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        if len(flat) <= SAMPLE:
            return flat.to(torch.float32, copy=True)
        step = len(flat) // SAMPLE
        step += next(i for i in range(8) if all((step + i) % prime for prime in (2, 3, 5)))  # Meets every channel.
        return torch.cat([flat[::step], torch.stack(torch.aminmax(flat))]).float()


def _can_sample(t: Tensor) -> bool:
    plain = t.layout in (torch.strided, torch.sparse_coo) and not t.is_nested
    return plain and (t.is_floating_point() or t.is_complex()) and t.numel() > 0


class _Notes(ExitStack):
    def __init__(self, model: nn.Module, found: Trace, scale: float) -> None:
        super().__init__()
        self.found, self.scale, self.modules = found, scale, dict(model.named_modules())
        self.calls: Counter[tuple[str, str]] = Counter()
        self.latest: tuple[Tensor, int, Tensor] | None = None
        self.finished: dict[str, None] = {}
        self.last_leaf = ""

    def __enter__(self) -> "_Notes":
        for name, module in self.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                self.enter_context(enter)
                self.enter_context(module.register_forward_hook(partial(self._leave, name)))
        return self

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        stack = self.found.stack
        self.note("input", name, (args, kwargs), stack[-1] if stack else INPUT)
        stack.append(name)
        self.last_leaf = name

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        while self.found.stack.pop() != name:  # A model may have caught an error of its child's.
            pass
        self.note("output", name, output, name)
        self.finished[name] = None
        if any(p is not None for p in own_parameters(module).values()) and name == self.last_leaf:
            self.found.last_layer = name

    def note(self, kind: str, name: str, tree: Any, author: str, always: bool = False) -> None:
        self.calls[kind, name] += 1
        for position, t in enumerate(tensors(tree)):
            if not _can_sample(t):
                continue
            spot = Spot(kind, name, self.calls[kind, name], position)
            # One layer's output is mostly the next one's input.
            version = 0 if t.is_inference() else edits(t)
            if always or self.latest is None or self.latest[0] is not t or self.latest[1] != version:
                self.latest = t, version, sample(t)
            self.found.samples[spot], self.found.authors[spot] = self.latest[2], author
            self.found.depths[spot] = len(self.found.stack)
            # A layer's output is widened on its way to a pinned parent.
            if t.dtype in HALVES or (kind == "output" and name == self.last_leaf and record(self.modules[name]).pairs):
                self.found.narrow.add(spot)
            if kind == "input" and t.grad_fn is not None:
                t.register_hook(partial(_note_flow, self.found.flows, spot, self.scale))  # type: ignore[no-untyped-call]

    def note_gradients(self) -> None:
        for name in [*reversed(self.finished), *(name for name in self.modules if name not in self.finished)]:
            params = own_parameters(self.modules[name]).values()
            grads = [sample(p.grad) for p in params if p is not None and p.grad is not None and _can_sample(p.grad)]
            if grads:
                spot = Spot("gradient", name)
                self.found.samples[spot], self.found.authors[spot] = torch.cat(grads) / self.scale, name


def _note_flow(flows: dict[Spot, Tensor], spot: Spot, scale: float, grad: Tensor | None) -> None:
    if grad is not None and _can_sample(grad):
        flows[spot] = sample(grad) / scale
