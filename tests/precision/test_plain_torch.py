"""Tools of plain torch work on a learner's model."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from learnkit.precision import pins_of, precision_of
from tests.helpers import assert_same_bits, blobs, exact_state, learner, mlp, switch

LOAD = """
import sys, torch
sys.modules["learnkit"] = None
for name in sys.argv[1:]:
    model, x, expected = torch.load(name, weights_only=False)
    assert torch.equal(model(x), expected) and next(model.half().parameters()).dtype == torch.float16
"""


def test_a_model_in_fp32_unpickles_without_learnkit():
    x, names = blobs(4)[0], ["fp32", "fp16"]
    for precision in names:
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), mlp())
        learn = switch(learner(model, device="cpu"), precision)
        learn.fit(1)
        torch.save((model, x, learn.to_fp32().model(x)), precision)
    subprocess.run([sys.executable, "-c", LOAD, *names], check=True)


def test_pickling_leaves_the_model_a_learners_and_keeps_its_pins():
    learn = learner().to_fp16(keep_fp32="1").to_fp32()
    before, twin = exact_state(learn), copy.deepcopy(learn.model)
    assert list(pins_of(twin)) == ["1"] and precision_of(twin) == "fp32"
    assert twin.half()[0][1].weight.dtype == torch.float32 and precision_of(twin) == "fp16"
    learn.model.half()
    assert learn.precision == "fp16"
    assert_same_bits(exact_state(learn), before)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("made_in", ["fp32", "half"])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_averages_the_masters(use_buffers, made_in, precision, device):
    learn, states = learner(mlp(norm=not use_buffers), device=device), []  # torch cannot average integer buffers.
    averaged = AveragedModel(switch(learn, precision if made_in == "half" else "fp32").model, use_buffers=use_buffers)
    switch(learn, precision)
    for _ in range(3):
        learn.fit(1, 1e-2)
        states.append(exact_state(learn))
        averaged.update_parameters(learn.model)
    for name, _ in learn.model.named_parameters():
        expected = torch.stack([state[name] for state in states]).mean(0)
        torch.testing.assert_close(averaged.module.state_dict()[name].cpu(), expected, rtol=0, atol=1e-6)
    learn.validate()
    assert learn.model[1].weight.dtype == learn.dtype
