"""Run one pass without side effects, recording a sample of each tensor that enters or leaves a module."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.cancel import Signal
from learnkit._utils.collectives import ProcessError
from learnkit._utils.errors import is_out_of_memory
from learnkit._utils.shards import local
from learnkit._utils.torch_private import in_func_transform, unwatched, version
from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.precision.audit.input_range import dense_floats
from learnkit.precision.audit.ops import LargestResult, LastLayers, MaskedRows
from learnkit.precision.audit.regression import Output, as_columns
from learnkit.precision.audit.replay import Choices, Replay
from learnkit.precision.audit.thresholds import SAMPLE_SIZE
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


def can_be_rescued(error: Exception) -> bool:
    """Whether half precision may be what made a pass raise this."""
    return not isinstance(error, (Signal, ProcessError)) and not is_out_of_memory(error)


@contextmanager
def traceless(job: Job) -> Iterator[None]:
    """The scope of a pass that changes nothing and runs no collective. In it, a bad index raises on a GPU too."""
    model, root, device_type = job.model, record(job.model), device_of(job.model).type
    params = [p for part in (model, *job.others) for p in part.parameters() if not nn.parameter.is_lazy(p)]
    in_fp32 = [m for m in model.modules() if root.mode >= WeightMode.REFERENCE or stays_fp32(m)]
    with ExitStack() as stack:
        stack.enter_context(root.lock.writing())
        stack.enter_context(torch.autocast(device_type, enabled=False))  # The user may have turned it on.
        threads = partial(getattr, root.lock, "has_met_threads") if rng.is_shared() else bool
        snapshot = stack.enter_context(dry_run(model, *job.others, code=job.code, threads=threads))
        if job.backward:
            stack.callback(GradientsAside(params).drop)
        for module in model.modules():
            if root.mode >= WeightMode.REFERENCE and not is_stock(module):  # A half pass leaves half tensors.
                carried = {key: value for key, value in own_attributes(module).items() if key != RECORD}
                vars(module).update(map_tensors(lambda t: t if isinstance(t, nn.Parameter) else widen(t), carried))
            if isinstance(module, nn.SyncBatchNorm) and module.training:  # It then normalizes by this rank's rows.
                module.training, module.running_mean, module.running_var = False, None, None
        stack.enter_context(half_scope(model, device_type, root.dtype, backward=True))
        stack.enter_context(CopyOnWrite(snapshot, model, *job.others))
        stack.enter_context(widened_on_use(p for module in in_fp32 for p in weights_of(module)))
        stack.enter_context(AssertGuard(blocking=True))
        yield


def trace(job: Job, batch: Batch, scale: float = 1.0, choices: Choices | None = None) -> Trace:
    """One pass of the model as it is now. Gradients are taken at `scale` and noted unscaled."""
    return rng.repeatably(lambda: _trace(job, batch, scale, choices), seed=None, device=device_of(job.model))


def _trace(job: Job, batch: Batch, scale: float, choices: Choices | None) -> Trace:
    model, found, replay = job.model, Trace(), Replay(choices)
    xb, yb = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)
    notes, largest, device_type = _Notes(model, found, scale), LargestResult(), device_of(model).type

    def forward(inputs: Any) -> Any:
        notes.enter("", model, inputs, {})
        output = job.forward(inputs, yb)
        output = notes.last_output if output is None else output  # A step function need not say what it predicts.
        notes.leave("", model, inputs, output)
        return output

    with traceless(job), torch.set_grad_enabled(job.backward or (job.by_hand and torch.is_grad_enabled())):
        try:
            with replay:
                with notes, notes.masked, notes.layers if record(model).mode >= WeightMode.REFERENCE else largest:
                    pred = forward(xb) if job.by_hand else half_forward(model, device_type, forward, xb)
                notes.note_predictions(pred)
                if job.loss is not None:
                    loss = job.loss(pred, yb)
                    notes.note("loss", "", loss, notes.last_leaf, always=True)
                    if job.backward and loss.requires_grad:
                        found.flows.clear()  # Of gradients that are part of the loss, as in a gradient penalty.
                        # Unlike `loss.backward`, this keeps the modes on while checkpointed layers run again.
                        torch.autograd.backward(loss * scale)
                        notes.note_gradients()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found.error = error.with_traceback(None)
        finally:
            notes.latest = notes.last_output = None  # A notebook keeps the traceback of Ctrl-C, which leads to these.
    found.choices, found.largest_result = replay.choices, largest.value()
    return found


def sample(t: Tensor) -> Tensor:
    """Evenly spread values as fp32, and the two extremes, which show any NaN or infinity in the whole."""
    with unwatched():
        t = local(t)
        flat = (t.detach().coalesce().values() if t.is_sparse else t.detach()).reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        if len(flat) <= SAMPLE_SIZE:
            return flat.to(torch.float32, copy=True)
        step = len(flat) // SAMPLE_SIZE
        step += next(i for i in range(8) if all((step + i) % prime for prime in (2, 3, 5)))  # Meets every channel.
        return torch.cat([flat[::step], torch.stack(torch.aminmax(flat))]).float()


def _can_sample(t: Tensor) -> bool:
    plain = t.layout in (torch.strided, torch.sparse_coo) and not t.is_nested
    return plain and (t.is_floating_point() or t.is_complex()) and t.numel() > 0 and not t.is_meta


class _Notes(ExitStack):
    def __init__(self, model: nn.Module, found: Trace, scale: float) -> None:
        super().__init__()
        self.found, self.scale, self.modules = found, scale, dict(model.named_modules())
        self.calls: Counter[tuple[str, str]] = Counter()
        self.latest: tuple[Tensor, int, Tensor] | None = None
        self.finished: dict[str, None] = {}
        self.last_leaf = self.last_layer = ""
        self.last_output: Any = None
        self.half, self.thread = half_weights(model), get_ident()
        self.layers, self.masked = LastLayers(), MaskedRows()

    def __enter__(self) -> "_Notes":
        # The model itself gets no hooks, which another thread's call would meet before it waits for the lock.
        for name, module in self.modules.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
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
        self.note("output", name, output, name)
        self.note("state", name, state_tensors(module), name)
        self.finished[name], self.last_output = None, output
        if weights_of(module) and name == self.last_leaf:
            self.last_layer = name
            self.layers.mark(output, name)

    def note_predictions(self, pred: Any) -> None:
        self.note("prediction", "", pred, self.last_leaf, always=True)
        for t in filter(_can_sample, dense_floats(pred)):
            layers = self.layers.of(t)
            with unwatched():
                output = Output(t.shape[1:].numel(), as_columns(t), {self.last_layer} if layers is None else layers)
            self.found.outputs.append(output)

    def note(self, kind: str, name: str, tree: Any, author: str, always: bool = False) -> None:
        if in_func_transform():  # A fault in there shows in what comes out.
            return
        self.calls[kind, name] += 1
        for position, t in enumerate(tensors(tree)):
            if not _can_sample(t):
                continue
            spot = Spot(kind, name, self.calls[kind, name], position)
            # One layer's output is mostly the next one's input.
            edits = 0 if t.is_inference() else version(t)
            if always or self.latest is None or self.latest[0] is not t or self.latest[1] != edits:
                self.latest = t, edits, sample(self.masked.blanked(t))
            self.found.samples[spot], self.found.authors[spot] = self.latest[2], author
            if kind != "state":  # An error in state persists, even if the enclosing outputs are right.
                self.found.depths[spot] = len(self.found.stack)
            # A layer's output is widened on its way to a pinned parent.
            of_half_layer = name == self.last_leaf and not self.half.isdisjoint(weights_of(self.modules[name]))
            if t.dtype in HALVES or (kind == "output" and of_half_layer):
                self.found.narrow.add(spot)
            if kind == "input" and t.grad_fn is not None:
                t.register_hook(partial(_note_flow, self.found.flows, spot, self.scale))  # type: ignore[no-untyped-call]

    def note_gradients(self) -> None:
        for name in [*reversed(self.finished), *(name for name in self.modules if name not in self.finished)]:
            params = weights_of(self.modules[name])
            grads = [sample(p.grad) for p in params if p.grad is not None and _can_sample(p.grad)]
            if grads:
                spot = Spot("gradient", name)
                self.found.samples[spot], self.found.authors[spot] = torch.cat(grads) / self.scale, name


def _note_flow(flows: dict[Spot, Tensor], spot: Spot, scale: float, grad: Tensor | None) -> None:
    if grad is not None and _can_sample(grad):
        flows[spot] = sample(grad) / scale
