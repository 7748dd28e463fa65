"""Where half precision is really on: each layer's dtypes, and the memory beside fp32's."""

import html
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from learnkit._utils.notices import without_math
from learnkit._utils.torch_private import current_saved_tensor_hooks
from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.data.batches import count_items
from learnkit.display.text_table import TextTable
from learnkit.engine.carried_state import explaining_state
from learnkit.engine.events import half_settings
from learnkit.engine.graphs.report import preview
from learnkit.engine.loop import Loop
from learnkit.precision import DTYPES, INPUT, WeightMode, masters, pins_of, precision_of, weight_mode
from learnkit.precision.audit.search import audit
from learnkit.precision.audit.trace import Batch, Job, traceless
from learnkit.precision.audit.weight_access import is_weight_copy
from learnkit.precision.autocast import half_forward
from learnkit.state.modules import device_of, has_forward, in_mode

COLUMNS = ("layer", "type", "output", "parameters", "trains", "weights", "computed in", "kept in fp32 because")
_NO_ARITHMETIC = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "__get__"}


@dataclass
class Summary:
    """`layers` has a dict for each layer, by `COLUMNS`. `memory` has bytes now and in fp32."""

    title: str
    layers: list[dict[str, Any]]
    memory: dict[str, tuple[int, int]]
    notes: list[str] = field(default_factory=list)

    def _tables(self) -> list[TextTable]:
        layers = {name: [row[name] for row in self.layers] for name in COLUMNS}
        layers["parameters"] = [f"{count:,}" for count in layers["parameters"]]
        now, fp32 = ([*map(_size, sizes), _size(sum(sizes))] for sizes in zip(*self.memory.values(), strict=True))
        memory = {"memory": [*self.memory, "total"], "now": now, "fp32": fp32}
        return [TextTable({name: cells for name, cells in layers.items() if any(cells)}), TextTable(memory)]

    def __repr__(self) -> str:
        return "\n\n".join([self.title, *map(repr, self._tables()), *self.notes])

    def _repr_html_(self) -> str:
        title, *notes = (f"<p>{html.escape(text)}</p>" for text in (self.title, *self.notes))
        return without_math("".join([title, *(table._repr_html_() for table in self._tables()), *notes]))


def summarize(loop: Loop, batch: Batch, opt: Optimizer | None) -> Summary:
    """Run `batch` once in the model's precision and once in fp32, leaving no trace but any pins that it needs."""
    model, settings = loop.run.model, half_settings(loop.run.cbs)
    runs, precision = has_forward(model), precision_of(model)
    forward = partial(loop.objective.call, model) if runs else lambda xb, yb: None
    job = Job(model, forward, independent_rows=loop.run.independent_rows)
    with weight_mode(model, WeightMode.MASTER), in_mode(model, training=True), explaining_state(model):
        if runs and settings is not None and settings.audit:
            audit(job, batch)
        now = _Watch(job, batch)
        with weight_mode(model, WeightMode.REFERENCE):
            exact = now if precision == "fp32" else _Watch(job, batch)
        graphs = _graph_notes(loop, job, batch) if runs else []
    pins, counted = pins_of(model), set[Tensor]()
    layers = []
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        if own or name in pins or not any(True for _ in module.children()):
            new = [p for p in own if p not in counted]
            counted.update(own)
            trains = {p.requires_grad for p in own}
            frozen = "" if not own else "partly" if len(trains) > 1 else "yes" if True in trains else "frozen"
            cells = (name or "(model)", type(module).__name__, now.outputs.get(name, ""), sum(p.numel() for p in new))
            dtypes = _names({p.dtype for p in own}), _names(now.computed[name])
            layers.append(dict(zip(COLUMNS, (*cells, frozen, *dtypes, pins.get(name, "")), strict=True)))

    params = list(model.parameters())
    total = sum(p.numel() for p in params)
    half = sum(p.numel() for p in params if p.element_size() == 2) / max(total, 1)
    state = _bytes([t for per_param in (opt.state.values() if opt else ()) for t in tensors(per_param)])
    gradients = _bytes([p for p in params if p.requires_grad], widened=True)
    mastered = [p for p in params if p.dtype in HALVES and not masters.arrived_half(p)]
    memory = {
        "weights and buffers": (_bytes([*params, *model.buffers()]), _bytes([*params, *model.buffers()], widened=True)),
        "fp32 masters": (_bytes(mastered, widened=True), 0),
        "gradients": (gradients, gradients),
        "optimizer state": (state, state),
        f"activations, {_rows(batch)} rows": (now.saved_bytes, exact.saved_bytes),
    }
    trained = sum(p.numel() for p in params if p.requires_grad)
    title = f"{type(model).__name__} in {precision} on {device_of(model)}: {total:,} parameters, {trained:,} trained"
    notes = [f"The input stays fp32, because {pins[INPUT]}."] if INPUT in pins and precision != "fp32" else []
    if not runs:
        notes.append("The model has no forward, so outputs and activations are left out.")
    if gradients and not state:
        notes.append("The optimizer has no state until its first step.")
    return Summary(title + (f", {half:.1%} half" if half else ""), layers, memory, [*notes, *graphs])


def _graph_notes(loop: Loop, job: Job, batch: Batch) -> list[str]:
    def forward() -> Any:
        xb, yb = map_tensors(Tensor.clone, batch)
        return half_forward(job.model, "cuda", lambda inputs: job.forward(inputs, yb), xb)

    if loop.run.device.type != "cuda":
        return []
    if callable(loop.compiled):
        return ["CUDA graphs are left to torch.compile, which has the whole model."]
    return preview(loop.run, loop.cuda_graphs, forward)


def _rows(batch: Batch) -> int:
    xb, yb = batch
    return count_items(xb) if tensors(xb) else count_items(xb, yb)


class _Watch(TorchFunctionMode):
    """One training pass: each module's output shape, the dtypes that its own ops gave, and what backward needs."""

    def __init__(self, job: Job, batch: Batch) -> None:
        self.outputs: dict[str, str] = {}
        self.computed: dict[str, set[torch.dtype]] = defaultdict(set)
        self._stack: list[str] = []
        model, saved = job.model, dict[int, Tensor]()  # Kept alive, so that no address is used twice.

        def note(t: Tensor) -> Any:
            if t.layout == torch.strided and not is_weight_copy(t):
                saved[t.untyped_storage().data_ptr()] = t.detach()
            return pack(t.detach())

        xb, yb = map_tensors(Tensor.clone, batch)
        with ExitStack() as stack:
            stack.enter_context(traceless(job))
            stack.enter_context(torch.enable_grad())
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            pack, unpack = current_saved_tensor_hooks()
            with torch.autograd.graph.saved_tensors_hooks(note, unpack), self:
                half_forward(model, device_of(model).type, lambda inputs: job.forward(inputs, yb), xb)
            own = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers()) if not t.is_sparse}
        self.saved_bytes = sum(t.untyped_storage().nbytes() for place, t in saved.items() if place not in own)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._stack.append(name)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._stack.pop()
        shapes = ["×".join(map(str, t.shape)) or "scalar" for t in tensors(output)]
        self.outputs.setdefault(name, ", ".join([*shapes[:2], "..."] if len(shapes) > 2 else shapes))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._stack and getattr(func, "__name__", "") not in _NO_ARITHMETIC:
            self.computed[self._stack[-1]].update(t.dtype for t in tensors(result) if t.is_floating_point())
        return result


def _names(dtypes: set[torch.dtype]) -> str:
    short: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
    return ", ".join(sorted(short.get(dtype) or str(dtype).removeprefix("torch.") for dtype in dtypes))


def _bytes(found: Iterable[Tensor], widened: bool = False) -> int:
    return sum(t.numel() * (4 if widened and t.dtype in HALVES else t.element_size()) for t in found)


def _size(n: float) -> str:
    unit = next((i for i in (3, 2, 1) if n >= 1000**i), 0)
    return f"{n / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"
