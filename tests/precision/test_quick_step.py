"""The short cuts of a half step change no result."""

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.precision.autocast import HalfForward
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp, relative, throw

DATA = batches(*blobs(160))


def half_learner(model, data=DATA, **options):
    return Learner(DataLoaders(data), model, nn.CrossEntropyLoss(), device="cpu").to_fp16(**options)


def wrapped(model):
    return [name for name, module in model.named_modules() if isinstance(module.forward, HalfForward)]


def test_in_a_fit_only_modules_that_need_a_wrapper_have_one():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                x = self[0](x)
            seen.append(wrapped(self))
            dtypes.append([x.dtype, (x := self[1](x)).dtype, (x := self[2](x)).dtype])
            return x

    dtypes, seen, model = [], [], Mixed(nn.Linear(8, 8), mlp(8, 8), nn.Linear(8, 3))
    (learn := half_learner(model, keep_fp32="2")).fit(1)
    assert dtypes[-1] == [torch.float32, torch.float16, torch.float32] and list(learn.pins) == ["2"]
    assert seen[-1] == ["", "0", "2"]


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_outside_the_forward_pass_every_module_takes_any_float(error):
    def check(run=None):
        assert len(wrapped(model)) == len(list(model.modules()))
        assert model[1](torch.ones(2, 16, dtype=torch.bfloat16)).dtype == torch.float32

    model, batch = mlp(), []
    model[0].register_forward_hook(lambda *call: throw(error, lambda run: error and len(batch) > 4)(None))
    learn, cb = half_learner(model), at(after_pred=check, after_batch=batch.append)
    if error:
        with pytest.raises(error):
            learn.fit(1, cbs=cb)
    else:
        learn.fit(1, cbs=cb)
    check()


@pytest.mark.parametrize("how", ["in place", "attribute", "data", "list"])
def test_a_late_bad_batch_is_undone_however_the_model_keeps_its_state(how):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            self.register_buffer("total", torch.zeros(()))
            self.sums = []

        def forward(self, x):
            if how == "in place":
                self.total += x.sum()
            elif how == "attribute":
                self.total = self.total + x.sum()
            elif how == "data":
                self.total.data = self.total + x.sum()
            else:
                self.sums.append(x.sum())
            return super().forward(x)

    results = []
    for data in (DATA, [*DATA[:5], (DATA[0][0] * torch.nan, DATA[0][1]), *DATA[5:]]):
        torch.manual_seed(0)
        (learn := half_learner(Counting(), data)).fit(1)
        results.append((exact_state(learn), learn.model.sums))
    assert_same_bits(*results)


def test_a_leaf_that_a_callback_brings_in_late_gets_its_true_gradient():
    def gradient(precision):
        def add_a_leaf(run):
            if run.iter == 5:
                run.pred = run.pred + leaf

        torch.manual_seed(0)
        leaf, learn = torch.zeros(3, requires_grad=True), half_learner(mlp())
        getattr(learn, f"to_{precision}")().fit(1, cbs=at(after_pred=add_a_leaf))
        return leaf.grad

    assert relative(gradient("fp16"), gradient("fp32")) < 0.01


def test_hooks_on_the_optimizer_see_only_the_steps_that_are_taken():
    learn, steps = half_learner(mlp(), [*DATA[:5], (DATA[0][0] * torch.nan, DATA[0][1]), *DATA[5:]]), []
    learn.opt.register_step_post_hook(lambda *call: steps.append(1))
    learn.fit(1)
    assert len(steps) == 10
