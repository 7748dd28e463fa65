"""Calling and stepping a half model outside the Learner's verbs."""

import copy

import pytest
import torch

from learnkit import DataLoaders, Learner
from tests.helpers import assert_same_bits, batches, blobs, exact_state, learner, mlp, switch


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_model_and_its_parts_take_any_float(dtype, precision, device):
    model, x = mlp().to(device).eval(), blobs(8)[0].to(device)
    expected = model(x), model[0](x), model[0][0](x)
    switch(learner(model), precision)
    found = model(x.to(dtype)), model[0](x.to(dtype)), model[0][0](x.to(dtype))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    assert not torch.is_autocast_enabled(device.type)


@pytest.mark.parametrize("zero", ["opt", "model"])
def test_steps_by_hand_train_as_fp32_does(zero, device):
    data, model = DataLoaders(batches(*blobs())), mlp()
    pair = [Learner(data, copy.deepcopy(model), opt_func=torch.optim.SGD, lr=0.1, device=device) for _ in "ab"]
    start = exact_state(pair[0])["0.0.weight"]
    for learn in (pair[0].to_fp16(), pair[1]):
        for x, y in learn.dls.train:
            learn.loss_func(learn.model(x), y).backward()
            learn.opt.step()
            getattr(learn, zero).zero_grad()
    half, full = map(exact_state, pair)
    torch.testing.assert_close(half, full, atol=3e-3, rtol=0)
    assert (full["0.0.weight"] - start).abs().max() > 0.02


def test_a_step_by_hand_on_overflowed_gradients_raises_and_changes_nothing():
    learn = learner().to_fp16()
    x, y = learn.dls.one_batch()
    (learn.loss_func(learn.model(x), y) * 1e9).backward()
    before = exact_state(learn)
    with pytest.raises(FloatingPointError, match="MixedTraining"):
        learn.opt.step()
    assert_same_bits(exact_state(learn), before)
