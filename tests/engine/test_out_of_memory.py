"""An out-of-memory error or a Ctrl-C that a notebook keeps holds none of the batch's tensors."""

import weakref

import pytest
import torch
from torch import nn

from tests.helpers import at, learner, switch
from tests.precision.hard_models import Code


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("where", ["forward", "backward", "step", "validate", "lr_find"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_the_activations_are_freed(error, where, precision, device):
    activations = []

    def run_out(*args):
        raise error("CUDA out of memory.")

    def forward(m, x):
        h = m.first(x).tanh()
        activations.append(weakref.ref(h.untyped_storage()))
        out = m.last(h)
        activations.append(weakref.ref(out.untyped_storage()))
        if len(x) == 16 and where == "backward":
            out.register_hook(run_out)
        elif len(x) == 16 and where != "step":
            run_out()
        return out

    model = Code(forward, first=nn.Linear(8, 16), last=nn.Linear(16, 3))
    learn = switch(learner(model, splitter=None, device=device), precision)
    call = {"validate": learn.validate, "lr_find": learn.lr_find}.get(where)
    with pytest.raises(error) as kept:
        call() if call else learn.fit(1, cbs=at(before_step=run_out))
    assert activations
    assert [ref for ref in activations if ref() is not None] == []
    assert "run_out" in [entry.name for entry in kept.traceback]
