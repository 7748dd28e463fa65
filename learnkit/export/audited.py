"""Borrow a learner's model for an export: audit it in the export's precision, and hand it back as it was."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from learnkit._utils.tree import cast_floats
from learnkit.data.batches import inputs_and_targets
from learnkit.engine.loss_call import own_loss
from learnkit.engine.model_call import ModelCall
from learnkit.export.stored_data import LoadedData
from learnkit.parts import Parts
from learnkit.precision import Precision, exact_weights, pins_of, precision_of, set_pins, set_precision
from learnkit.precision.audit.search import announce, audit
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.convert import DTYPES, exact_dtype, pairs_of, precision_held, record
from learnkit.state.snapshot import in_mode

_ROWS = 64


@dataclass
class Audited:
    """A plain fp32 model in eval mode, and what its half-precision self is like."""

    model: nn.Module
    call: ModelCall
    precision: Precision
    pins: dict[str, str]
    halved: set[nn.Parameter]  # The parameters that are stored in `precision`.
    inputs: tuple[Any, ...] | None  # A batch as the model gets it, if there is data.


@contextmanager
def audited(learn: Parts, precision: Precision, dl: Iterable[Any] | None) -> Iterator[Audited]:
    if precision not in DTYPES:
        raise ValueError(f"precision must be None or one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")
    batch, model = _batch(learn, dl), learn.model
    if (
        batch is None
        and precision != "fp32"
        and not (isinstance(learn.dls, LoadedData) and learn.dls.audited == precision)
    ):
        raise ValueError(
            f"An export in {precision} is audited on a batch first, and this learner came without data. "
            "Pass some typical items: dl=learn.dls.test_dl(items)."
        )
    if {p.dtype for p in model.parameters()} == {torch.float64}:
        model = model if precision == "fp32" else copy.deepcopy(model).float()  # The switch would round the original.
    batch, call = cast_floats(batch, exact_dtype(model)), ModelCall(model, learn.known_loss() is own_loss)
    with precision_held(model, held=False), _borrowed(model):
        set_precision(model, precision)
        if precision != "fp32":
            job = Job(model, lambda xb, yb: call(model, xb, yb))
            unfit = _unfit_weights(model)
            set_pins(model, pins_of(model) | unfit)
            announce(job.model, unfit)
            if batch is not None:
                audit(job, batch, "halves")
        pins, halved = pins_of(model), {pair.master for pair in pairs_of(model)}
        with exact_weights(model), torch.no_grad():
            yield Audited(model, call, precision, pins, halved, batch and batch[0])


def _batch(learn: Parts, dl: Iterable[Any] | None) -> Batch | None:
    dls = learn.dls
    if dl is None and not dls.has_data and dls.valid is None:
        return None
    loader = dls.valid or dls.train if dl is None else dls.adopt(dl)
    return inputs_and_targets(loader.first(loader.bs or _ROWS), loader.labelled)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """In place, since many models cannot be copied, and a GPU may have no room for a second one."""
    precision, pins, inferred = precision_of(model), pins_of(model), record(model).inferred
    try:
        with in_mode(model, training=False):
            yield
    finally:
        set_precision(model, precision)
        set_pins(model, pins)
        record(model).inferred = inferred


def _unfit_weights(model: nn.Module) -> dict[str, str]:
    """Pins for weights outside half's range. A batch may not reach them, as with a rare row of an embedding."""
    unfit = {}
    for name, module in model.named_modules():
        for pair in record(module).pairs.values():
            exact = pair.master.detach()
            lost = (exact.to(pair.dtype).float() - exact).where(exact.isfinite(), 0)
            if not lost.norm() <= 0.01 * exact.nan_to_num(0, 0, 0).norm() + 1e-6:
                unfit[name] = f"its weights are outside the range of {precision_of(model)}"
    return unfit
