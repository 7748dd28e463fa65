"""What a fit's code computes from made-up values. That shows an edit of `forward`, the loss or a transform.

A probe uses none of the real weights, so it is the same for a script that does not seed them. One that fails, or gives
two answers, is left out and is not compared. The labels and the made-up values are part of the file format.
"""

import copy
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import plain_name, unwatched
from learnkit._utils.tree import cast_floats, map_tensors, tensors
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.made_up_weights import made_up_weights
from learnkit.checkpoint.rng_state import generators_of, rng_state_of, seed_all, set_rng_state
from learnkit.data import Loader
from learnkit.data.digest import pattern
from learnkit.data.targets.losses import loss_family
from learnkit.engine.calls.loss_call import compute_loss
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Run
from learnkit.engine.step.dry_run import DryRunStep
from learnkit.precision.audit.trace import Job, trace
from learnkit.precision.hardware import card_name
from learnkit.precision.record import WeightMode, lock_of
from learnkit.precision.switch import exact_dtype, weight_mode
from learnkit.state import rng
from learnkit.state.modules import in_mode
from learnkit.state.snapshot import Snapshot, dry_run

MODEL, TRAINING, LOSS, WIDE_LOSS = "the model", "the model in training", "the loss function", "the loss of large scores"
STEP, ITEMS = "the step function", "the {} dataset"
AUGMENTATION, TRANSFORMS = "the augmentation", "the transform of {} batches"

ROWS = 4
MOMENTS = ((0, 0), (1, 12), (120, 100_800))  # Epochs and steps, which most periods divide.
DRAWS = 32  # Misses what happens half of the time never, and what happens a tenth of the time in 3% of scripts.
# Of a tensor's root mean square. A GPU may round the inputs of fp32 convolutions to 11 bits.
TOLERANCE, MODEL_TOLERANCE, GPU_TOLERANCE = 1e-4, 1e-3, 5e-2
_NOISE_FLOOR = 1e-6
_MOST_SCORES = 2**22

Values = dict[str, list[float]]


def probes_of(run: Run, twice: bool = True) -> State:
    """Nothing is changed. Without `twice`, what is not repeatable stays in, so compare those only with full probes."""
    probes, rng_state = _Probes(run, twice), rng_state_of(run)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for role, dl in (("training", run.dls.train), ("validation", run.dls.valid)):
                with suppress(Exception):
                    if dl is not None:
                        probes.add_transforms(role, dl)
            with suppress(Exception):
                probes.add_model_and_loss()
    finally:
        set_rng_state(run, rng_state)
    return probes.found


def comparable(a: State, b: State) -> bool:
    """Random numbers differ between devices and versions."""
    return bool(a["given"] == b["given"] and (a["where"] == b["where"] or not (a["local"] or b["local"])))


def first_difference(a: State, b: State) -> str | None:
    """The first place at which two probes disagree, if they can be compared."""
    tolerance, values = max(a["tolerance"], b["tolerance"]), b["values"] if comparable(a, b) else {}
    return next((key for key, old in a["values"].items() if not _close(old, values.get(key, old), tolerance)), None)


def _close(a: list[float], b: list[float], tolerance: float) -> bool:
    return bool(np.allclose(a, b, 0, tolerance * max(a[0], b[0]) + _NOISE_FLOOR))


class _Probes:
    def __init__(self, run: Run, twice: bool) -> None:
        self.run, self.twice, self.where = run, twice, _environment(run.device)
        self.found: State = {}
        self.generators, self.drew = generators_of(run), False
        self.pred: Any = None

    def add(self, label: str, compute: Callable[[], Values], given: Any, tolerance: float, local: bool = False) -> None:
        """given: what the values depend on, beside the code. local: they hold only on a machine like this one."""
        self.drew = False
        with suppress(Exception):  # The code may refuse what is made up.
            first = compute()
            second, values = compute() if self.twice else first, {}
            for key, value in first.items():
                if key not in second or not _close(value, second[key], tolerance / 100):
                    break
                values[key] = value
            if values:
                about = {"given": zlib.crc32(repr(given).encode()), "where": self.where, "local": local or self.drew}
                self.found[label] = about | {"tolerance": tolerance, "values": values}

    @contextmanager
    def seeded(self, *callables: Any) -> Iterator[None]:
        """Notes whether the block draws random numbers, and undoes what it does to the attributes of `callables`."""
        seed_all(self.generators, self.run.device)
        before = self.rng_state()
        with Snapshot() as snapshot:
            for f in callables:
                snapshot.add_object(
                    f if isinstance(f, nn.Module) else getattr(getattr(f, "__self__", f), "__dict__", None)
                )
            try:
                yield
            finally:
                self.drew |= before != self.rng_state()

    def rng_state(self) -> Any:
        return map_tensors(_crc, [rng.global_state(self.run.device), *map(rng.generator_state, self.generators)])

    def repeated(self, compute: Callable[[int], Any]) -> Values:
        """Code that draws random numbers may act only now and then."""
        before, values = self.rng_state(), _summaries(compute(0))
        for i in range(1, DRAWS if before != self.rng_state() else 0):
            values |= {f"{key} in draw {i + 1}": value for key, value in _summaries(compute(i)).items()}
        return values

    def add_transforms(self, role: str, dl: Loader) -> None:
        with self.seeded():
            raw = dl.source.first(ROWS)
        given = [_crc(t) for t in tensors(raw)]

        def transformed() -> Values:
            with self.seeded(*dl.tfms):
                return self.repeated(lambda i: dl.prepare(map_tensors(Tensor.clone, raw), for_loss=False))

        def items() -> Values:
            with self.seeded():
                return self.repeated(lambda i: dl.dataset[i % len(dl.dataset)])

        def augmented() -> Values:
            reader = dl.source.workers.reader  # type: ignore[attr-defined]
            with self.seeded(reader.augment):
                return _summaries(reader[list(range(min(2 * ROWS, dl.n_items or 0))), 0, True])

        if dl.n_items and dl.dataset is not None and not dl.source.is_stream and not dl.source.augments:
            self.add(ITEMS.format(role), items, dl.n_items, MODEL_TOLERANCE, local=True)
        if dl.tfms:
            self.add(TRANSFORMS.format(role), transformed, given, MODEL_TOLERANCE)
        if role == "training" and dl.source.augments:
            self.add(AUGMENTATION, augmented, given, MODEL_TOLERANCE, local=True)

    def add_model_and_loss(self) -> None:
        run, model, train = self.run, self.run.model, self.run.dls.train
        with self.seeded(*train.tfms):
            batch = cast_floats(train.first(ROWS), exact_dtype(model))
        xb, yb = train.inputs_and_targets(map_tensors(_made_up_if_float, batch))
        held = [run.loss_func, *(value for cb in run.cbs for value in vars(cb).values())]
        others = [part for part in held if isinstance(part, nn.Module) and part is not model]
        tolerance = MODEL_TOLERANCE if run.device.type == "cpu" else GPU_TOLERANCE
        with lock_of(model).writing(), weight_mode(model, WeightMode.REFERENCE), made_up_weights([model, *others]):
            given = _described((xb, yb))
            if run.custom_step is not None:
                self.add(STEP, partial(self.step, xb, yb), given, tolerance, local=True)
            self.add(MODEL, partial(self.forward, xb, yb, False), given, tolerance)
            # The batch statistics of so few rows magnify rounding.
            self.add(TRAINING, partial(self.forward, xb, yb, True), given, tolerance, local=True)
            if self.pred is not None and not isinstance(run.loss_func, ModelLoss):
                self.add_loss(yb, others)

    def forward(self, xb: tuple[Any, ...], yb: tuple[Any, ...], training: bool) -> Values:
        model, values = self.run.model, Values()

        def note(place: str, tree: Any) -> None:
            if place not in values and (found := [t for t in tensors(tree) if _is_plain_float(t)]):
                with unwatched():
                    values[place] = _summary(found[0])

        def watched(xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
            with self.seeded(), ExitStack() as stack:
                for name, module in list(model.named_modules())[1:]:
                    if not isinstance(module, torch.jit.ScriptModule):
                        layer = repr(plain_name(name))
                        before = partial(lambda place, _, args: note(place, args), f"the input of {layer}")
                        after = partial(lambda place, _, args, out: note(place, out), f"the output of {layer}")
                        stack.enter_context(module.register_forward_pre_hook(before))
                        stack.enter_context(module.register_forward_hook(after))
                pred = ModelCall(model, isinstance(self.run.loss_func, ModelLoss))(model, xb, yb)
            values.update({f"its output{key}": value for key, value in _summaries(pred).items()})
            self.pred = map_tensors(_outline, pred)
            return pred

        with in_mode(model, training):
            trace(Job(model, watched), (xb, yb))
        return values

    def step(self, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Values:
        """Its losses at a few moments of a fit, since a term may be annealed."""
        run, values = copy.copy(self.run), Values()
        run.dl, run.training, run.iter = run.train_dl, True, 0
        for run.epoch, run.step in MOMENTS:
            run.seen = run.step
            for training in (False, True):  # As in an audit.
                dry_step = DryRunStep(run, ModelCall(run.model, isinstance(run.loss_func, ModelLoss)), training)
                with in_mode(run.model, training=True), self.seeded():
                    trace(replace(dry_step.job(), loss=None), (xb, yb))
                if not dry_step.gave_no_loss:
                    break
            values |= {f"loss {i + 1} at step {run.step}": _summary(t) for i, (_, t) in enumerate(dry_step.losses)}
        return values

    def add_loss(self, yb: tuple[Any, ...], others: list[nn.Module]) -> None:
        run, loss_func = self.run, self.run.loss_func
        assert loss_func is not None
        # On an accelerator, a value that a loss does not take is a device-side assert, which cannot be caught.
        safe, family = run.device.type == "cpu", loss_family(loss_func)

        def scored(like: Any, yb: tuple[Any, ...], wide: bool) -> Values:
            def made_up(t: Tensor) -> Tensor:
                if not t.is_meta:
                    return t
                noise = pattern(t.numel(), 1000).view(t.shape).to(run.device, t.dtype)
                return (noise * 4 if wide else noise / 2 + 0.5).requires_grad_()

            pred = map_tensors(made_up, like)
            with dry_run(run.model, *others), self.seeded(*[loss_func][: loss_func not in others]), torch.enable_grad():
                loss = compute_loss(loss_func, map_tensors(Tensor.clone, pred), map_tensors(Tensor.clone, yb))
                grads = torch.autograd.grad(loss, [t for t in tensors(pred) if t.requires_grad], allow_unused=True)
            return {"its value": _summary(loss)} | {f"its gradient{key}": v for key, v in _summaries(grads).items()}

        for label in (LOSS, WIDE_LOSS) if safe or family not in (None, "probability") else (LOSS,):
            # The first probe is the same on every device, so that it can be compared.
            most = len(run.dls.vocab) if run.dls.vocab else sys.maxsize if family or label == WIDE_LOSS else 0
            for like, targets in (_with_every_class(self.pred, yb, most), (self.pred, yb)):
                if label not in self.found:
                    given = [tuple(t.shape) for t in tensors(like)], _described(targets)
                    self.add(label, partial(scored, like, targets, label == WIDE_LOSS), given, TOLERANCE)


def _with_every_class(pred: Any, yb: tuple[Any, ...], most: int) -> tuple[Any, tuple[Any, ...]]:
    """More rows, so that the weight of each class counts."""
    y = yb[0] if len(yb) == 1 else None
    if not (most and isinstance(pred, Tensor) and isinstance(y, Tensor)) or y.is_floating_point() or not y.ndim:
        return pred, yb
    axis = -1 if y.shape == pred.shape[:-1] else 1 if y.shape == pred.shape[:1] + pred.shape[2:] else None
    if axis is None or pred.ndim != y.ndim + 1:
        return pred, yb
    classes = min(most, max(2, pred.shape[axis]))
    rows = max(len(y), min(-(-2 * classes // y[0].numel()), _MOST_SCORES // pred[0].numel()))
    labels = torch.arange(rows * y[0].numel(), device=y.device).remainder(classes).view(rows, *y.shape[1:])
    return pred.new_empty(rows, *pred.shape[1:]), (labels.to(y.dtype),)


def _is_plain_float(t: Tensor) -> bool:
    return t.layout == torch.strided and not t.is_nested and t.is_floating_point() and t.numel() > 0


def _outline(t: Tensor) -> Tensor:
    return torch.empty(t.shape, dtype=t.dtype, device="meta") if _is_plain_float(t) else torch.zeros_like(t)


def _made_up_if_float(t: Tensor) -> Tensor:
    """Integers stay, since only the data knows which are valid."""
    return (pattern(t.numel(), 2000) / 2 + 0.5).view(t.shape).to(t) if _is_plain_float(t) else t


def _described(tree: Any) -> list[Any]:
    return [(tuple(t.shape), None if _is_plain_float(t) else _crc(t)) for t in tensors(tree)]


def _crc(t: Tensor) -> int:
    with unwatched():
        return zlib.crc32(t.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().data)


def _summaries(tree: Any) -> Values:
    dense = [t for t in tensors(tree) if t.layout == torch.strided and not t.is_nested and not t.is_complex()]
    return {f" {i + 1}" if i else "": _summary(t) for i, t in enumerate(dense)}


def _summary(t: Tensor) -> list[float]:
    """The root mean square, and a signed sum of about that size, which also shows values that changed places."""
    values = t.detach().reshape(-1).cpu().double().nan_to_num(0.0, 0.0, 0.0)
    root = max(1, len(values)) ** 0.5
    return [float(values.norm()) / root, float(values @ pattern(len(values), 3000).double()) / root]


def _environment(device: torch.device) -> str:
    chip = card_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    versions = (torch.__version__, np.__version__, *map(str, sys.version_info[:2]))
    return " ".join((device.type, chip, str(torch.get_num_threads()), *versions))
