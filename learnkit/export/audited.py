"""Borrow a learner's model for an export: audit it in the export's precision, and hand it back as it was."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import cast_floats, map_tensors, take_rows
from learnkit.data import DataLoaders
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.loop import Loop
from learnkit.export.constants import find_constants
from learnkit.export.fingerprint import Inputs, describe_inputs
from learnkit.export.stored_data import LoadedData
from learnkit.precision import (
    DTYPES,
    Precision,
    WeightMode,
    half_weights,
    lock_of,
    pins_of,
    precision_held,
    set_pins,
    set_precision,
    weight_mode,
)
from learnkit.precision.audit.range_pins import weight_pins
from learnkit.precision.audit.search import announce, audit
from learnkit.precision.audit.trace import Batch, Job
from learnkit.state.modules import exact_dtype, in_mode
from learnkit.state.snapshot import Snapshot


@dataclass
class Audited:
    """A model in eval mode that holds its master weights, and what the audit and a real batch showed of it."""

    model: nn.Module
    call: ModelCall
    precision: Precision
    pins: dict[str, str]
    halved: dict[Tensor, torch.dtype]  # The parameters that are stored in half precision.
    constants: list[str]
    xb: tuple[Any, ...] | None  # The inputs of a whole batch, if there is data.
    inputs: Inputs | None


@contextmanager
def audited(loop: Loop, precision: Precision, dl: Iterable[Any] | None) -> Iterator[Audited]:
    check_precision(precision)
    run, model = loop.run, loop.run.model
    batch, loaded = _first_batch(run.dls, dl), run.dls.description if isinstance(run.dls, LoadedData) else {}
    if batch is None and precision not in ("fp32", loaded.get("precision")):
        raise ValueError(
            f"An export in {precision} is audited on a batch first, and this learner came without data. "
            "Pass some typical items: dl=learn.dls.test_dl(items)."
        )
    with lock_of(model).writing(), as_predicted(run):
        if precision != "fp32" and {p.dtype for p in model.parameters()} == {torch.float64}:
            model = copy.deepcopy(model).float()  # The switch would round the original.
        batch = cast_floats(batch, exact_dtype(model))
        call = ModelCall(model, loop.objective.call.own_loss, predicting=True)
        # In place, since many models cannot be copied, and a GPU may have no room for a second one.
        with Snapshot().add_model(model, largest=0), precision_held(model, held=False), in_mode(model, training=False):
            set_precision(model, precision)
            if batch is None:
                xb, inputs, constants = None, loaded.get("inputs"), loaded["tensors"]["constants"] if loaded else []
                if precision != "fp32":
                    set_pins(model, pins_of(model) | (pins := weight_pins(model)))
                    announce(model, pins)
            else:
                if precision != "fp32":
                    audit(Job(model, partial(call, model), independent_rows=run.independent_rows), batch, "full")
                rows = map_tensors(Tensor.clone, take_rows(batch, slice(2)) if run.independent_rows else batch)
                constants = find_constants(model, partial(call, model, *rows))
                xb, inputs = batch[0], describe_inputs(batch[0])
            halved = dict.fromkeys(half_weights(model), DTYPES[precision])
            with weight_mode(model, WeightMode.REFERENCE), torch.no_grad():
                yield Audited(model, call, precision, pins_of(model), halved, constants, xb, inputs)


def check_precision(precision: Precision | None) -> None:
    if precision not in (None, *DTYPES):
        raise ValueError(f"precision must be None or one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")


def _first_batch(dls: DataLoaders, dl: Iterable[Any] | None) -> Batch | None:
    if dl is None and not dls.has_data and dls.valid is None:
        return None
    loader = dls.valid or dls.train if dl is None else dls.adopt(dl)
    return loader.inputs_and_targets(loader.first())
