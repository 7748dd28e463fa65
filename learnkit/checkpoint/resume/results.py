"""What the weights give on a real, whole batch. A checkpoint stores this, and a resume computes it again.

That shows an edit of `forward`, the loss or a custom step. The batches themselves show an edit of a transform.
"""

import copy
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from learnkit._utils.origin import is_users
from learnkit._utils.torch_private import module_hooks, only_hooks
from learnkit._utils.tree import cast_floats, is_dense, map_tensors, tensors
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.resume.rng_state import seeded
from learnkit.data import Loader
from learnkit.data.batches import first_rows, to_device
from learnkit.data.digest import pattern
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Run
from learnkit.engine.step.dry_run import DryRunStep, audit_jobs
from learnkit.precision.audit.trace import Job, traceless
from learnkit.precision.hardware import card_name
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from learnkit.state.checksum import crc32
from learnkit.state.modules import exact_dtype, in_mode
from learnkit.state.snapshot import dry_run

# Tolerances, as fractions of a tensor's root mean square.
SAME_CPU = 1e-4  # The same kernels run again.
SAME_GPU = 5e-3  # cuDNN may choose another kernel, and some round their inputs to TF32.
OTHER_ENVIRONMENT = 2e-2  # One side may use TF32 throughout.

DRAWS = 8  # Of a batch's transforms, since one may act only now and then.
MOST_VALUES = 2**18  # Of one tensor that go into its summary.

Summary = list[float]
"""A tensor's number of values, root mean square and mean, and a signed sum that also depends on their order."""


class Results:
    """Reads the first training and validation batch, and keeps them in host memory for the length of the fit."""

    def __init__(self, run: Run) -> None:
        self._run, self._loss_func = run, run.loss_func  # A callback may replace the loss during training.
        self._loaders = {role: dl for role, dl in (("training", run.dls.train), ("validation", run.dls.valid)) if dl}
        self._hooks = module_hooks(run.model.modules())
        self._code, self._weight_names = _code_of(run.model), list(dict(run.model.named_parameters()))
        self._batches: dict[str, Any] = {}
        self.batch_summaries: dict[str, list[Summary]] = {}
        for role, dl in self._loaders.items():
            with suppress(Exception):  # The fit itself will report a fault in the data.
                raw, batch, summaries = _first_batch(run, dl)
                if agree(summaries, _first_batch(run, dl)[2]):  # Otherwise it uses an RNG that cannot be seeded.
                    # A stream or a custom batch sampler may start with other items in each run. The label then
                    # identifies the items, so that only transforms of the same ones are compared.
                    varies = dl.source.is_stream or getattr(dl.source, "own_batcher", False)
                    label = f"{role} {crc32(repr(_summaries(raw)))}" if varies else role
                    self._batches[role], self.batch_summaries[label] = _rows_to_run(run, batch), summaries

    def to_store(self, epoch: int) -> State | None:
        """None once the fit has replaced a layer, a function or a weight's name, since no checkpoint restores those."""
        model = self._run.model
        with only_hooks(model.modules(), self._hooks):
            is_unchanged = list(map(id, _code_of(model))) == list(map(id, self._code))
        is_unchanged &= list(dict(model.named_parameters())) == self._weight_names  # A pruned layer needs its hook.
        return self._compute(epoch) if all(self._run.world.gather(is_unchanged)) else None

    def _compute(self, epoch: int, seed: int = 0) -> State:
        """In fp32, and without side effects. A pass that fails, as for lack of memory, is left out.

        Hooks that the fit added do not run, since a resumed fit may not have added them yet.
        """
        found: State = {"epoch": epoch, "environment": environment(self._run.device)}
        for mode, role in (
            ("eval", "validation" if "validation" in self._batches else "training"),
            ("train", "training"),
        ):
            with suppress(Exception), warnings.catch_warnings(), only_hooks(self._run.model.modules(), self._hooks):
                warnings.simplefilter("ignore")
                found[mode] = {"batch": _summaries(self._batches[role])} | self._pass(
                    role, mode == "train", epoch, seed
                )
        return found

    def differences(self, then: State | None) -> list[str]:
        """How the code now computes other values than it did `then`, from the weights that were saved then."""
        if then is None:
            return []
        now = self._compute(then["epoch"])
        is_same = now["environment"] == then["environment"]
        tolerance = OTHER_ENVIRONMENT if not is_same else SAME_CPU if self._run.device.type == "cpu" else SAME_GPU
        # Random numbers differ between environments, and training mode mostly draws some.
        modes = [mode for mode in (("eval", "train") if is_same else ("eval",)) if mode in then and mode in now]
        modes = [mode for mode in modes if agree(then[mode]["batch"], now[mode]["batch"])]
        changes = {mode: part for mode in modes if (part := _first_change(then[mode], now[mode], tolerance))}
        # What does not repeat here, or in another environment depends on the seed, is no sign of an edit.
        seeds = (1, 2) if any(self._run.world.gather(bool(changes))) else ()  # A sharded model needs every rank.
        repeats = [self._compute(then["epoch"], 0 if is_same else seed) for seed in seeds]
        for mode, part in changes.items():
            if all(mode in again and agree(now[mode][part], again[mode][part], tolerance / 1000) for again in repeats):
                loss = "the loss function" if self._run.custom_step is None else "the step function"
                text = f"{'the model' if part == 'outputs' else loss} computes other values"
                return [text if mode == "eval" else f"{text} in training mode"]
        return []

    def _pass(self, role: str, training: bool, epoch: int, seed: int) -> State:
        run = copy.copy(self._run)
        run.loss_func, run.dl, run.epoch, run.training = self._loss_func, self._loaders[role], epoch, False
        batch = to_device(map_tensors(Tensor.clone, self._batches[role]), run.device)
        xb, yb = run.dl.inputs_and_targets(cast_floats(batch, exact_dtype(run.model)))
        call = ModelCall(run.model, isinstance(run.loss_func, ModelLoss))
        if run.custom_step is None:
            return _run_job(run, next(audit_jobs(run, call, routine=True)), xb, yb, training, seed)
        # As in an audit, the step is told that it is not training, unless it then gives no loss.
        found = _run_job(run, (step := DryRunStep(run, call, training=False)).job(), xb, yb, training, seed)
        if step.gave_no_loss and training:
            found = _run_job(run, DryRunStep(run, call, training=True).job(), xb, yb, training, seed)
        return found


def _rows_to_run(run: Run, batch: Any) -> Any:
    """A language model's logits for a whole batch, in fp32, would take more memory than its training step."""
    is_language_model = isinstance(run.loss_func, ModelLoss) and run.loss_func.shifts
    return first_rows(batch, 1) if is_language_model and run.independent_rows else batch


def _code_of(model: nn.Module) -> list[Any]:
    modules = list(model.modules())
    attributes = (value for module in modules for value in vars(module).values())
    functions = [value for value in attributes if isinstance(value, (FunctionType, BuiltinFunctionType, partial))]
    return [*modules, *functions, *module_hooks(modules)]


def _run_job(run: Run, job: Job, xb: tuple[Any, ...], yb: tuple[Any, ...], training: bool, seed: int) -> State:
    forwards = [kind.forward for kind in {type(module) for module in run.model.modules()} if is_users(kind)]
    # With `backward`, any gradients that a custom step computes for itself are dropped.
    job = replace(job, code=(*job.code, run.loss_func, *forwards), backward=run.custom_step is not None)
    with seeded(run, seed), weight_mode(run.model, WeightMode.REFERENCE), traceless(job), torch.no_grad():
        with in_mode(run.model, training):
            pred = job.forward(xb, yb)
        outputs = _summaries([t for t in tensors(pred) if t.is_floating_point()])  # Rounding can flip an index.
        return {"outputs": outputs, "loss": _summaries(job.loss and job.loss(pred, yb))}


def _first_batch(run: Run, dl: Loader) -> tuple[Any, Any, list[Summary]]:
    """The augmented batch before and after the loader's transforms, and summaries of several draws of those."""
    modules = [f for f in dl.tfms if isinstance(f, nn.Module)]
    with dry_run(nn.Module(), *modules, code=dl.tfms), seeded(run):
        if dl is run.dls.train and dl.source.augments:
            rows = list(range(min(dl.bs or 1, dl.n_items or 1)))
            raw = dl.source.workers.reader[rows, 0, True]  # type: ignore[attr-defined]
        else:
            raw = dl.source.first()
        summaries: list[Summary] = []
        for _ in range(DRAWS if dl.tfms else 1):
            batch = dl.prepare(map_tensors(Tensor.clone, raw))
            summaries += _summaries(batch)
    return raw, map_tensors(lambda t: t.detach().cpu().requires_grad_(t.requires_grad), batch), summaries


def _summaries(tree: Any) -> list[Summary]:
    found = []
    for t in tensors(tree):
        if is_dense(t) and t.numel():
            values = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).detach().reshape(-1)
            values = values[:: len(values) // MOST_VALUES | 1].cpu().double().nan_to_num(0.0, 0.0, 0.0)
            root, signed = len(values) ** 0.5, values @ pattern(len(values)).double()
            found.append([t.numel(), float(values.norm()) / root, float(values.mean()), float(signed) / root])
    return found


def agree(a: list[Summary], b: list[Summary], tolerance: float = SAME_CPU) -> bool:
    return len(a) == len(b) and all(
        x[0] == y[0] and np.allclose(x[1:], y[1:], 0, tolerance * max(x[1], y[1])) for x, y in zip(a, b, strict=True)
    )


def _first_change(then: State, now: State, tolerance: float) -> str | None:
    """Which of the "outputs" and the "loss" differs first."""
    pairs = list(zip(then["outputs"], now["outputs"], strict=False))
    if tolerance > SAME_CPU:  # Rounding may reorder a detector's boxes, or change how many there are.
        pairs = [(old[:3], new[:3]) for old, new in pairs if old[0] == new[0]]
    if not all(agree([old], [new], tolerance) for old, new in pairs):
        return "outputs"
    # A loss near 0 is as uncertain as the outputs that it is computed from.
    scale = max((summary[1] for summary in then["outputs"]), default=0.0)
    losses = zip(then["loss"], now["loss"], strict=False)
    return "loss" if any(abs(old[2] - new[2]) > tolerance * (old[1] + scale) for old, new in losses) else None


def environment(device: torch.device) -> str:
    """What decides the rounding and the random numbers, besides the code."""
    if device.type == "cuda":
        tf32 = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        hardware = [card_name(device), *tf32]
    else:
        hardware = [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    return " ".join(map(str, (device.type, *hardware, torch.__version__, np.__version__, *sys.version_info[:2])))
