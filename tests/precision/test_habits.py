"""What people do inside a training loop gives in fp16 what it gives in fp32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, NonFiniteError
from learnkit.callbacks import GradientClip
from tests.helpers import at, batches, blobs, exact_state, learner, mlp, relative, switch


def in_both(train, model=None, data=None, **options):
    """The weights after `train(learn, precision)` in fp32 and in fp16."""
    model, data, states = mlp(norm=False) if model is None else model, data or batches(*blobs()), []
    for precision in ("fp32", "fp16"):
        own = copy.deepcopy(options)
        learn = Learner(DataLoaders(data), copy.deepcopy(model), opt_func=torch.optim.SGD, lr=0.1, **own)
        train(learn, precision)
        states.append(exact_state(learn))
    return states


def each(f, when=lambda run: True):
    return lambda run: [f(p) for p in run.model.parameters() if when(run)]


CALLBACKS = {
    "clamp now and then": {"after_step": each(lambda p: p.data.clamp_(-0.05, 0.05), lambda run: run.step % 5 == 0)},
    "decay before the step": {"before_step": each(lambda p: p.data.mul_(0.9))},
    "prune each epoch": {"after_epoch": each(lambda p: p.data[0].zero_())},
    "clear a gradient": {"before_step": lambda run: setattr(run.model[1].weight, "grad", None)},
    "read the predictions": {"after_batch": lambda run: run.pred.sum()},
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks_that_touch_the_weights(name, device):
    full, half = in_both(lambda learn, p: switch(learn, p).fit(3, cbs=at(**CALLBACKS[name])), device=device)
    torch.testing.assert_close(half, full, atol=5e-3, rtol=0)


def test_the_predictions_are_there_after_an_overflow():
    seen = []
    learn = learner().to_fp16(loss_scale=2.0**18)
    learn.fit(1, cbs=at(after_batch=lambda run: seen.append(run.pred.shape[1])))
    assert learn.recorder.skipped
    assert set(seen) == {3}


def test_a_layer_that_limits_its_own_weights(device):
    class MaxNorm(nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
            return super().forward(x)

    full, half = in_both(lambda learn, p: switch(learn, p).fit(3), MaxNorm(8, 3), device=device)
    torch.testing.assert_close(half, full, atol=2e-3, rtol=0)


def test_a_layer_that_sets_its_weights_from_its_first_batch(device):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.loc = nn.Parameter(torch.zeros(8))
            self.register_buffer("ready", torch.tensor(False))

        def forward(self, x):
            if not self.ready:
                self.loc.data.copy_(-x.mean(0))
                self.ready.fill_(True)
            return x + self.loc

    def train(learn, precision):
        switch(learn, precision).summary()
        learn.fit(1)

    full, half = in_both(train, nn.Sequential(ActNorm(), nn.Linear(8, 3)), device=device)
    torch.testing.assert_close(half, full, atol=2e-3, rtol=0)


@pytest.mark.parametrize("when", ["before", "after"])
def test_gradient_hooks_see_true_gradients(when, device):
    def train(learn, precision):
        switch(learn, precision if when == "after" else "fp32")
        for p in learn.model.parameters():
            p.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
        switch(learn, precision).fit(2)
        assert learn.pins == {}

    full, half = in_both(train, mlp(), device=device)
    torch.testing.assert_close(half, full, atol=3e-3, rtol=0)


class Uncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, pred, y):
        self.calls += 1
        return F.cross_entropy(pred, y) * (-self.log_variance).exp() + self.log_variance


def test_a_loss_with_parameters_and_state(capsys, device):
    losses = []

    def train(learn, precision):
        learn.opt = torch.optim.SGD([*learn.model.parameters(), *learn.loss_func.to(device).parameters()], 0.1)
        switch(learn, precision).fit(2)
        losses.append(dict(learn.loss_func.state_dict()))

    in_both(train, loss_func=Uncertainty(), device=device)
    torch.testing.assert_close(*losses, atol=2e-3, rtol=0)
    assert "not being trained" not in capsys.readouterr().out
    learn = learner(loss_func=Uncertainty())
    learn.opt = torch.optim.SGD(learn.model.parameters(), 0.1)
    learn.fit(1)
    assert "Uncertainty has parameters which are not being trained" in capsys.readouterr().out


class TwoNets(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.other = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.main(x)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_teacher_that_follows_by_steps_too_small_for_half(through_data, device):
    @torch.no_grad()
    def follow(run):
        for teacher, student in zip(run.model.other.parameters(), run.model.main.parameters(), strict=True):
            (teacher.data if through_data else teacher).lerp_(student.to(teacher.dtype), 1e-3)

    model = TwoNets()
    model.other.requires_grad_(False)
    full, half = in_both(lambda learn, p: switch(learn, p).fit(10, cbs=at(after_step=follow)), model, device=device)
    start = model.other.weight
    assert relative(half["other.weight"] - start, full["other.weight"] - start) < 0.01


@pytest.mark.parametrize("made", ["before", "after"])
def test_a_second_optimizer_in_a_callback(made, device):
    def train(learn, precision):
        switch(learn, precision if made == "after" else "fp32")
        opt = torch.optim.Adam(learn.model.other.parameters(), 0.01)

        def train_other(run):
            opt.zero_grad()
            F.cross_entropy(run.model.other(run.xb[0]), run.yb[0]).backward()
            opt.step()

        switch(learn, precision).fit(2, cbs=at(after_batch=train_other))

    full, half = in_both(train, TwoNets(), device=device)
    torch.testing.assert_close(half, full, atol=3e-3, rtol=0)


def regression(n=40):
    x = torch.randn(32 * n, 8)
    return batches(x, x[:, :1] * 1e-3, 32)


def test_one_outlier_does_not_keep_the_loss_scale_down():
    data = regression()
    data[5] = (data[5][0], data[5][1] + 1e6)
    learn = Learner(DataLoaders(data), mlp(classes=1, norm=False), F.mse_loss).to_fp16()
    learn.fit(1, cbs=GradientClip())
    scales = learn.recorder.loss_scales
    assert scales[5] < scales[4] / 1000
    assert scales[6] >= scales[4] / 4
    assert learn.recorder.skipped == []


def test_the_loss_scale_follows_a_new_loss():
    learn = Learner(DataLoaders(regression(2)), mlp(classes=1), lambda pred, y: F.mse_loss(pred, y) * 1e9).to_fp16()
    learn.fit(1)
    assert learn.recorder.loss_scales[-1] < 1e-3
    learn.loss_func = F.mse_loss
    learn.fit(1)
    assert learn.recorder.loss_scales[0] > 100


def test_a_fit_that_diverges_leaves_no_pins():
    learn = learner(mlp(norm=False), loss_func=lambda pred, y: pred.square().mean(), opt_func=torch.optim.SGD).to_fp16()
    with pytest.raises(NonFiniteError, match="diverged"):
        learn.fit(10, 1e3)
    assert learn.pins == {}


@pytest.mark.parametrize(("start", "then"), [("fp32", "fp16"), ("fp16", "fp32"), ("fp16", "bf16")])
def test_a_switch_in_mid_fit_is_refused(start, then):
    learn = switch(learner(), start)
    with pytest.raises(RuntimeError, match="cannot change in mid-fit"):
        learn.fit(2, cbs=at(after_epoch=lambda run: switch(learn, then)))
    assert learn.precision == start
    switch(learn, then).fit(1)


def test_channels_last_lasts_only_for_the_fit():
    x, layouts = torch.randn(8, 3, 6, 6), []
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    learn = Learner(DataLoaders([(x, torch.arange(8) % 3)]), model).to_fp16(channels_last=True)
    model[0].register_forward_hook(lambda layer, args, out: layouts.append(out.is_contiguous()))
    seen = []
    learn.fit(1, cbs=at(after_batch=lambda run: seen.extend([layouts[-1], model[0].weight.is_contiguous()])))
    learn.get_preds(learn.dls.train)
    assert [*seen, layouts[-1]] == [False, True, True]
