"""Borrow a learner's model for an export: audit it in the export's precision, and hand it back as it was."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from learnkit._utils.tree import cast_floats
from learnkit.data import DataLoaders
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.loop import Loop
from learnkit.export.stored_data import LoadedData
from learnkit.precision import Precision, pins_of, set_pins, set_precision
from learnkit.precision.audit.search import announce, audit, weight_pins
from learnkit.precision.audit.trace import Batch, Job
from learnkit.precision.record import DTYPES, WeightMode, lock_of
from learnkit.precision.switch import exact_dtype, half_weights, precision_held, weight_mode
from learnkit.state.modules import in_mode
from learnkit.state.snapshot import Snapshot

_ROWS = 64


@dataclass
class Audited:
    """A model in eval mode that computes in fp32 inside `fp32_pass`, and what its half-precision self is like."""

    model: nn.Module
    call: ModelCall
    precision: Precision
    pins: dict[str, str]
    halved: set[torch.Tensor]  # The parameters that are stored in `precision`.
    inputs: tuple[Any, ...] | None  # A batch as the model gets it, if there is data.


@contextmanager
def audited(loop: Loop, precision: Precision, dl: Iterable[Any] | None) -> Iterator[Audited]:
    if precision not in DTYPES:
        raise ValueError(f"precision must be None or one of {', '.join(map(repr, DTYPES))}, not {precision!r}.")
    dls, model = loop.run.dls, loop.run.model
    batch = _batch(dls, dl)
    if batch is None and precision != "fp32" and not (isinstance(dls, LoadedData) and dls.audited == precision):
        raise ValueError(
            f"An export in {precision} is audited on a batch first, and this learner came without data. "
            "Pass some typical items: dl=learn.dls.test_dl(items)."
        )
    with lock_of(model).writing(), as_predicted(loop.run):
        if precision != "fp32" and {p.dtype for p in model.parameters()} == {torch.float64}:
            model = copy.deepcopy(model).float()  # The switch would round the original.
        batch = cast_floats(batch, exact_dtype(model))
        call = ModelCall(model, loop.objective.call.own_loss, predicting=True)
        # In place, since many models cannot be copied, and a GPU may have no room for a second one.
        with Snapshot().add_model(model, largest=0), precision_held(model, held=False), in_mode(model, training=False):
            set_precision(model, precision)
            if precision != "fp32" and batch is not None:
                audit(Job(model, lambda xb, yb: call(model, xb, yb)), batch, "halves")
            elif precision != "fp32":
                set_pins(model, pins_of(model) | (pins := weight_pins(model)))
                announce(model, pins)
            with weight_mode(model, WeightMode.REFERENCE), torch.no_grad():
                yield Audited(model, call, precision, pins_of(model), half_weights(model), batch and batch[0])


def _batch(dls: DataLoaders, dl: Iterable[Any] | None) -> Batch | None:
    if dl is None and not dls.has_data and dls.valid is None:
        return None
    loader = dls.valid or dls.train if dl is None else dls.adopt(dl)
    return loader.inputs_and_targets(loader.first(loader.bs or _ROWS))
