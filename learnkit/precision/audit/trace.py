"""Run one pass without side effects, recording a sample of each tensor that enters or leaves a module."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import ProcessError
from learnkit._utils.errors import NeedsEagerError, is_out_of_memory
from learnkit._utils.shards import is_sharded
from learnkit._utils.to_host import to_host
from learnkit._utils.torch_private import all_modules, in_func_transform, unwatched, version
from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.precision.audit.gate import Gate, SelectiveMode
from learnkit.precision.audit.input_range import dense_floats
from learnkit.precision.audit.ops import LargestResult, LastLayers, MaskedRows
from learnkit.precision.audit.regression import Output, as_columns
from learnkit.precision.audit.replay import Choices, Replay
from learnkit.precision.audit.samples import can_sample, sample
from learnkit.precision.audit.thresholds import OUTLINE_MODULES
from learnkit.precision.audit.weight_access import CopyOnWrite, widened_on_use
from learnkit.precision.autocast import half_forward, half_scope, widen
from learnkit.precision.record import INPUT, RECORD, WeightMode, record, weights_of
from learnkit.precision.switch import half_weights, stays_fp32
from learnkit.state import rng
from learnkit.state.gradients import GradientsAside
from learnkit.state.modules import device_of, is_stock, own_attributes, state_tensors
from learnkit.state.snapshot import dry_run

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
    by_hand: bool = False  # The user's code makes the call: its inputs are not rounded, and it is in their grad mode.
    code: tuple[Any, ...] = ()  # Callables of the user's that may collect things as they run.
    optimizer: Callable[[], str] = str  # Gives the name of the loss's optimizer, once the job has run.
    independent_rows: bool = False  # Declared: the model and the loss can run on any subset of a batch's rows.


class Spot(NamedTuple):
    """A place in a pass: an "input", "output", "state" or "gradient" of a module, the "prediction" or the "loss"."""

    kind: str
    module: str
    call: int = 0
    position: int = 0


@dataclass
class Trace:
    """What a pass showed. All but its `choices` is on the host."""

    samples: dict[Spot, Tensor] = field(default_factory=dict)  # In the order of the pass.
    authors: dict[Spot, str] = field(default_factory=dict)  # The module whose own code ran last before the spot.
    depths: dict[Spot, int] = field(default_factory=dict)  # How many modules are running around an input or output.
    narrow: set[Spot] = field(default_factory=set)  # Computed in half.
    flows: dict[Spot, Tensor] = field(default_factory=dict)  # The gradients at the inputs, in the order of backward.
    choices: Choices = field(default_factory=dict)
    stack: list[str] = field(default_factory=list)  # Left as it was when an error was raised.
    error: Exception | None = None
    outputs: list[Output] = field(default_factory=list)
    largest_result: float = 0.0  # Of any op, in fp16.
    replaced_values: bool = False  # The assert guard did, so the rest of the trace means nothing.


def can_be_rescued(error: Exception) -> bool:
    """Whether half precision may be what made a pass raise this."""
    return not isinstance(error, (Signal, ProcessError, NeedsEagerError)) and not is_out_of_memory(error)


def outline_of(model: nn.Module) -> set[nn.Module] | None:
    """The top levels of the module tree, such as a transformer's blocks. None if that is all of it."""
    found, level = {model}, {model}
    while level := {child for module in level for child in module.children()} - found:
        if len(found) >= OUTLINE_MODULES:
            return found
        found |= level
    return None


@contextmanager
def traceless(job: Job, guard: AssertGuard | None = None, *modes: SelectiveMode) -> Iterator[None]:
    """The scope of a pass that changes nothing and runs no collective.

    guard: records bad indices. With none, they raise at once, on a GPU too.
    modes: more that are to be on, inside the guard.
    """
    model, root, device_type = job.model, record(job.model), device_of(job.model).type
    modules = all_modules(model)
    params = {p: None for part in (model, *job.others) for module in all_modules(part) for p in weights_of(module)}
    in_fp32 = [m for m in modules if root.mode >= WeightMode.REFERENCE or stays_fp32(m)]
    with ExitStack() as stack:
        stack.enter_context(root.lock.writing())
        stack.enter_context(torch.autocast(device_type, enabled=False))  # The user may have turned it on.
        threads = partial(getattr, root.lock, "has_met_threads") if rng.is_shared() else bool
        snapshot = stack.enter_context(dry_run(model, *job.others, code=job.code, threads=threads))
        if job.backward:
            stack.callback(GradientsAside(filterfalse(nn.parameter.is_lazy, params)).drop)
        for module in modules:
            if root.mode >= WeightMode.REFERENCE and not is_stock(module):  # A half pass leaves half tensors.
                carried = {key: value for key, value in own_attributes(module).items() if key != RECORD}
                vars(module).update(map_tensors(lambda t: t if isinstance(t, nn.Parameter) else widen(t), carried))
            if isinstance(module, nn.SyncBatchNorm) and module.training:  # It then normalizes by this rank's rows.
                module.training, module.running_mean, module.running_var = False, None, None
        stack.enter_context(half_scope(model, device_type, root.dtype, backward=True))
        gate = Gate(CopyOnWrite(snapshot, params), guard or AssertGuard(blocking=True), *modes)
        stack.enter_context(widened_on_use(p for module in in_fp32 for p in weights_of(module)))
        stack.enter_context(gate)
        yield


def trace(
    job: Job,
    batch: Batch,
    scale: float = 1.0,
    choices: Choices | None = None,
    outline: Collection[nn.Module] | None = None,
) -> Trace:
    """One pass of the model as it is now. Gradients are taken at `scale` and noted unscaled.

    outline: the only modules whose inputs and outputs are noted. Every module's state and gradients are.
    """

    def run(blocking: bool) -> Trace:
        one_pass = partial(_trace, job, batch, scale, choices, outline, blocking)
        return rng.repeatably(one_pass, seed=None, device=device_of(job.model))

    found = run(blocking=is_sharded(job.model))  # One rank could not repeat a pass by itself.
    return run(blocking=True) if found.replaced_values else found


def _trace(
    job: Job, batch: Batch, scale: float, choices: Choices | None, outline: Collection[nn.Module] | None, blocking: bool
) -> Trace:
    model, found, replay, guard = job.model, Trace(), Replay(choices), AssertGuard(blocking)
    xb, yb = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)
    notes, largest, device_type = _Notes(model, found, outline), LargestResult(), device_of(model).type
    every_op: AbstractContextManager[Any]
    # These two look at every op. A result's size matters only for how much larger a float input may be.
    if record(model).mode >= WeightMode.REFERENCE:
        every_op = notes.layers if outline is None else nullcontext()
    else:
        every_op = largest if dense_floats(xb) else nullcontext()

    def forward(inputs: Any) -> Any:
        notes.enter("", model, inputs, {})
        output = job.forward(inputs, yb)
        output = notes.last_output if output is None else output  # A step function need not say what it predicts.
        notes.leave("", model, inputs, output)
        return output

    has_grad = job.backward or (job.by_hand and torch.is_grad_enabled())
    with traceless(job, guard, replay, notes.masked), torch.set_grad_enabled(has_grad):
        try:
            with notes, every_op:
                pred = forward(xb) if job.by_hand else half_forward(model, device_type, forward, xb)
            notes.note_other_state()
            notes.note_predictions(pred)
            if job.loss is not None:
                loss = job.loss(pred, yb)
                notes.note("loss", "", loss, notes.last_leaf, always=True)
                if job.backward and loss.requires_grad:
                    found.flows.clear()  # Of gradients that are part of the loss, as in a gradient penalty.
                    # Given a tensor, it would turn the modes off, and checkpointed layers would run again without them.
                    torch.autograd.backward(get_gradient_edge(loss), torch.full_like(loss, scale))
                    notes.note_gradients()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found.error = error.with_traceback(None)
        finally:
            notes.latest = notes.last_output = None  # A notebook keeps the traceback of Ctrl-C, which leads to these.
    tripped = guard.tripped()
    on_device = found.samples, found.flows, found.outputs, notes.gradients, largest.peak(), tripped
    found.samples, flows, found.outputs, gradients, peak, tripped = to_host(on_device)
    found.flows = {spot: flow / scale for spot, flow in flows.items()}
    for name, parts in gradients.items():
        spot = Spot("gradient", name)
        found.samples[spot], found.authors[spot] = torch.cat(parts) / scale, name
    found.choices, found.largest_result, found.replaced_values = replay.choices, float(peak or 0), bool(tripped)
    return found


class _Notes(ExitStack):
    """Hooks that fill a trace with samples, which stay on the device. The function modes see none of their ops."""

    def __init__(self, model: nn.Module, found: Trace, outline: Collection[nn.Module] | None) -> None:
        super().__init__()
        self.found, self.outline, self.modules = found, outline, dict(model.named_modules())
        self.calls: Counter[tuple[str, str]] = Counter()
        self.latest: tuple[Tensor, int, Tensor] | None = None
        self.finished: dict[str, None] = {}
        self.gradients: dict[str, list[Tensor]] = {}  # Of each module's weights, in the order of the backward pass.
        self.last_leaf = self.last_layer = ""
        self.last_output: Any = None
        self.half = half_weights(model) if outline is None else set()
        self.notes_flows = outline is None or record(model).mode >= WeightMode.REFERENCE  # For the loss scale.
        self.thread, self.layers, self.masked = get_ident(), LastLayers(), MaskedRows()

    def __enter__(self) -> "_Notes":
        # The model itself gets no hooks, which another thread's call would meet before it waits for the lock.
        for name, module in self.modules.items():
            is_noted = self.outline is None or module in self.outline
            if name and is_noted and not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(partial(self.enter, name), with_kwargs=True, prepend=True)
                self.enter_context(enter)
                self.enter_context(module.register_forward_hook(partial(self.leave, name)))
        return self

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if get_ident() == self.thread:
            stack = self.found.stack
            self.note("input", name, (args, kwargs), stack[-1] if stack else INPUT)
            stack.append(name)
            self.last_leaf = name

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if get_ident() != self.thread:
            return
        while self.found.stack.pop() != name:  # A model may have caught an error of its child's.
            pass
        with unwatched():
            self.note("output", name, output, name)
            self.note("state", name, state_tensors(module), name)
            self.finished[name], self.last_output = None, output
            if weights_of(module) and name == self.last_leaf:
                self.last_layer = name
                self.layers.mark(output, name)

    def note_other_state(self) -> None:
        """That of the modules below the outline, as the forward pass has left it."""
        with unwatched():
            for name, module in self.modules.items() if self.outline is not None else ():
                if name not in self.finished and (state := state_tensors(module)):
                    self.note("state", name, state, name)

    def note_predictions(self, pred: Any) -> None:
        self.note("prediction", "", pred, self.last_leaf, always=True)
        with unwatched():
            for t in filter(can_sample, dense_floats(pred)):
                layers = self.layers.of(t)
                output = Output(t.shape[1:].numel(), as_columns(t), {self.last_layer} if layers is None else layers)
                self.found.outputs.append(output)

    def note(self, kind: str, name: str, tree: Any, author: str, always: bool = False) -> None:
        if in_func_transform():  # A fault in there shows in what comes out.
            return
        self.calls[kind, name] += 1
        with unwatched():
            for position, t in enumerate(tensors(tree)):
                if can_sample(t):
                    self._note_tensor(Spot(kind, name, self.calls[kind, name], position), t, author, always)

    def _note_tensor(self, spot: Spot, t: Tensor, author: str, always: bool) -> None:
        found, edits = self.found, 0 if t.is_inference() else version(t)
        # One layer's output is mostly the next one's input.
        if always or self.latest is None or self.latest[0] is not t or self.latest[1] != edits:
            self.latest = t, edits, sample(self.masked.blanked(t))
        found.samples[spot], found.authors[spot] = self.latest[2], author
        if spot.kind != "state":  # An error in state persists, even if the enclosing outputs are right.
            found.depths[spot] = len(found.stack)
        # A layer's output is widened on its way to a pinned parent.
        is_leafs_output = spot.kind == "output" and spot.module == self.last_leaf
        if t.dtype in HALVES or (is_leafs_output and not self.half.isdisjoint(weights_of(self.modules[spot.module]))):
            found.narrow.add(spot)
        if spot.kind == "input" and self.notes_flows and t.grad_fn is not None:
            t.register_hook(partial(_note_flow, found.flows, spot))  # type: ignore[no-untyped-call]

    def note_gradients(self) -> None:
        # Below an outline, the order of definition stands in for that of the calls.
        order = [*reversed(self.finished), *self.modules] if self.outline is None else reversed(self.modules)
        with unwatched():
            for name in dict.fromkeys(order):
                grads = [p.grad for p in weights_of(self.modules[name]) if p.grad is not None]
                if parts := [sample(grad) for grad in grads if can_sample(grad)]:
                    self.gradients[name] = parts


def _note_flow(flows: dict[Spot, Tensor], spot: Spot, grad: Tensor | None) -> None:
    with unwatched():
        if grad is not None and can_sample(grad):
            flows[spot] = sample(grad)
