"""Masters, the loss scale and skipped batches."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, NonFiniteError
from learnkit.precision import LossScaler
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch

HALF = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def one_weight(device, loss_func, steps, **kwargs):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return Learner(DataLoaders([(torch.ones(1, 1), torch.zeros(1))] * steps), model, loss_func, device=device, **kwargs)


@HALF
def test_updates_too_small_for_half_add_up_in_the_master(precision, device):
    learn = switch(one_weight(device, lambda pred, y: pred.sum(), 100, opt_func=torch.optim.SGD), precision)
    learn.fit(1, 1e-4)
    assert learn.model.weight.element_size() == 2
    assert learn.to_fp32().model.weight.item() == pytest.approx(0.99, abs=1e-5)


@pytest.mark.parametrize("gradient", [0.0, 1e-4])
def test_adam_with_its_default_eps_stays_finite(gradient, device):
    learn = one_weight(device, lambda pred, y: pred.sum() * gradient, 5, opt_func=torch.optim.Adam).to_fp16()
    learn.fit(1, 0.01)
    assert learn.to_fp32().model.weight.item() == pytest.approx(0.95 if gradient else 1.0, abs=1e-4)


@pytest.mark.parametrize("size", [1e-7, 1e-14])
def test_tiny_gradients_need_the_loss_scale(size, device):
    def final_loss(**options):
        torch.manual_seed(0)
        loss_func = lambda pred, y: F.cross_entropy(pred, y) * size  # noqa: E731
        learn = learner(mlp(norm=False), loss_func=loss_func, opt_func=torch.optim.SGD, device=device)
        learn.to_fp16(**options).fit(6, 0.3 / size)
        assert learn.pins == {}
        return learn.recorder.history[-1]["train_loss"] / size

    assert final_loss() < 0.5
    assert final_loss(loss_scale=1, dynamic=False) > 1.0


def test_the_scaler_moves_as_torchs_does():
    ours, theirs, rng = (
        LossScaler(growth_interval=3, calibrated=True),
        torch.amp.GradScaler("cpu", growth_interval=3),
        random.Random(0),
    )
    p = nn.Parameter(torch.ones(1))
    opt = torch.optim.SGD([p], 0.0)
    for _ in range(200):
        overflows = rng.random() < 0.2
        theirs.scale(p * (math.inf if overflows else 1.0)).backward()
        theirs.step(opt)
        theirs.update()
        opt.zero_grad()
        ours.back_off() if overflows else ours.accept()
        assert ours.scale == theirs.get_scale()


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("size", [1.0, 1e4, 1e9])
def test_no_early_step_is_lost_to_finding_the_scale(size, audit, device):
    def loss_func(pred, y):
        return F.cross_entropy(pred, y) * size

    data, model = batches(*blobs()), mlp()
    twin, (x, y) = copy.deepcopy(model), data[0]
    loss = loss_func(twin(x), y)
    peak = max(grad.abs().max().item() for grad in torch.autograd.grad(loss, list(twin.parameters())))
    learn = Learner(DataLoaders(data), model, loss_func, device=device).to_fp16(audit=audit)
    learn.fit(1)
    assert learn.recorder.skipped == []
    assert learn.recorder.losses[0] == pytest.approx(loss.item(), rel=1e-2)
    # The audit leaves room for larger gradients. Without it, the scale falls 16-fold until the first batch fits.
    low, high = (2**7, 2**12) if audit else (2**11, torch.finfo(torch.float16).max)
    assert low < peak * learn.recorder.loss_scales[0] < high


def overflow_at(*iters):
    def blow_up(run):
        if run.training and run.iter in iters:
            run.loss = run.loss * 1e20

    return at(after_loss=blow_up)


def test_an_overflow_is_skipped_counted_shown_and_changes_nothing(capsys, device):
    learn, states = learner(device=device).to_fp16(), []

    def note(run):
        if run.training:
            states.append(copy.deepcopy((dict(run.model.state_dict()), run.params, run.opt.state_dict()["state"])))

    learn.fit(1, cbs=[overflow_at(2), at(batch_done=note)])
    assert_same_bits(states[2], states[1])
    assert not torch.equal(states[3][1][0], states[2][1][0])
    scales = learn.recorder.loss_scales
    assert (learn.recorder.skipped, learn.recorder.skipped_steps, scales[3]) == ([2], 1, scales[2] / 2)
    assert "fp16: skipped 1 of 5 batches: 1 overflowed" in capsys.readouterr().out


def test_a_scale_that_is_given_is_kept_to():
    learn = learner().to_fp16(loss_scale=128, dynamic=False, growth_interval=1)
    learn.fit(1, cbs=overflow_at(1))
    assert (learn.recorder.loss_scales, learn.recorder.skipped) == ([128] * 5, [1])
    learn.to_fp16(loss_scale=8, growth_interval=2).fit(1)
    assert learn.recorder.loss_scales == [8, 8, 16, 16, 32]


def test_overflow_that_persists_is_an_error_and_the_weights_are_safe():
    for options, message in (({}, "every loss scale"), ({"loss_scale": 2.0**30, "dynamic": False}, "fixed loss scale")):
        learn = learner(loss_func=lambda pred, y: F.cross_entropy(pred, y)).to_fp16(**options)
        before = exact_state(learn)
        with pytest.raises(NonFiniteError, match=message):
            learn.fit(20, cbs=overflow_at(*range(5)))
        assert_same_bits(exact_state(learn), before)


@pytest.mark.parametrize("options", [{"loss_scale": 0}, {"loss_scale": math.inf}, {"growth_interval": 0}])
def test_bad_options_change_nothing(options):
    learn = learner()
    with pytest.raises(ValueError, match="must be"):
        learn.to_fp16(**options)
    assert learn.precision == "fp32"


def test_gradients_are_true_and_reachable_through_the_model_too(device):
    found = []

    def note(run):
        found.append(torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3).item())
        found.append(torch.nn.utils.get_total_norm([p.grad for p in run.params]).item())

    data, model = batches(*blobs(16)), mlp()
    for precision in ("fp32", "fp16"):
        switch(Learner(DataLoaders(data), copy.deepcopy(model), device=device), precision).fit(
            1, cbs=at(before_step=note)
        )
    assert found[2:] == pytest.approx(found[:2], rel=1e-2)
    assert found[3] == pytest.approx(1e-3, rel=1e-3)


def test_a_gradient_hook_made_before_the_switch_still_runs():
    model = mlp()
    model[1].weight.register_hook(torch.zeros_like)
    before = copy.deepcopy(model[1].state_dict())
    learn = learner(model, opt_func=torch.optim.SGD, device="cpu").to_fp16()
    learn.fit(1, 0.1)
    after = exact_state(learn)
    assert_same_bits(after["1.weight"], before["weight"])
    assert not torch.equal(after["1.bias"], before["bias"])


@HALF
@pytest.mark.parametrize("where", [0, 3])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_batch_is_as_if_it_were_not_there(precision, where, value, capsys, device):
    clean, model = batches(*blobs()), mlp()
    bad = (clean[0][0].clone(), clean[0][1])
    bad[0][11, 2] = value
    runs = [
        Learner(DataLoaders(data), copy.deepcopy(model), device=device)
        for data in (clean, [*clean[:where], bad, *clean[where:]])
    ]
    for learn in runs:
        switch(learn, precision, **{"loss_scale": 256.0} if where == 0 else {}).fit(1)
    assert_same_bits(*map(exact_state, runs))
    assert (runs[1].recorder.skipped, runs[1].pins) == ([where], {})
    assert runs[1].recorder.losses == runs[0].recorder.losses
    assert runs[1].recorder.loss_scales[-1] == runs[0].recorder.loss_scales[-1]
    assert "skipped 1 of 7 batches: in 1, the data holds NaN" in capsys.readouterr().out


def test_a_batch_of_huge_values_is_rescued_not_lost(device):
    data = batches(*blobs())
    data[2] = (data[2][0].sign() * 30_000, data[2][1])
    model = mlp()
    nn.init.constant_(model[0][0].weight[0], 1.0)
    half, full = (Learner(DataLoaders(data, data[:1]), copy.deepcopy(model), device=device) for _ in range(2))
    half.to_fp16().fit(1)
    full.fit(1)
    assert half.recorder.skipped == []
    assert half.recorder.losses == pytest.approx(full.recorder.losses, abs=1e-2)
    torch.testing.assert_close(half.model[0][1].running_var, full.model[0][1].running_var, rtol=1e-2, atol=0)
    torch.testing.assert_close(half.get_preds()[0], full.get_preds()[0], rtol=0, atol=1e-2)


CAUSES = {
    "data holds NaN": {"x": math.nan},
    "loss function gives NaN": {"loss_func": lambda pred, y: (-pred.abs() - 1).log().mean()},
    "gradients are not finite in fp32": {"loss_func": lambda pred, y: (pred - pred.detach()).abs().sqrt().mean()},
    "diverged": {"loss_func": lambda pred, y: pred.square().mean(), "opt_func": torch.optim.SGD, "lr": 1e3},
}


@HALF
@pytest.mark.parametrize(("n_batches", "streak"), [(3, "[345]"), (50, "10")])
@pytest.mark.parametrize("cause", CAUSES)
def test_bad_batches_that_persist_stop_the_fit_and_name_the_cause(cause, n_batches, streak, precision):
    """Ten in a row stop it, or a whole epoch of them, whose streak may have begun in the epoch before."""
    options, (x, y) = dict(CAUSES[cause]), blobs(16)
    data = [(x * options.pop("x", 1), y)] * n_batches
    learn = switch(Learner(DataLoaders(data), mlp(norm=False), **options), precision)
    with pytest.raises(NonFiniteError, match=f"^{streak} batches in a row .*{cause}"):
        learn.fit(100)
    assert len(learn.recorder.loss_scales) < 20
    assert all(t.isfinite().all() for t in exact_state(learn).values())


@HALF
def test_the_loss_the_metrics_and_get_preds_see_unrounded_targets(precision, device):
    y, seen = torch.tensor([2049, 1000.3, 70000]), {"loss": [], "metric": []}

    def spy(name):
        return lambda pred, y: (seen[name].append(y.flatten().cpu()), F.l1_loss(pred, y))[1]

    data = [(torch.randn(3, 8), y.double())]
    learn = Learner(DataLoaders(data, data), mlp(classes=1), spy("loss"), metrics=spy("metric"), device=device)
    switch(learn, precision).fit(1)
    assert_same_bits([seen["loss"][-1], seen["metric"][-1], learn.get_preds()[1]], [y] * 3)


@HALF
def test_the_model_gets_half_inputs_and_its_outputs_keep_their_containers(precision):
    class Several(nn.Linear):
        def forward(self, x, ids):
            inputs.append((x.element_size(), ids.dtype))
            logits = super().forward(x)
            return {"logits": logits, "extra": (logits.argmax(1), None)}

    def loss_func(pred, y):
        outputs.append((pred["logits"].dtype, pred["extra"][0].dtype, pred["extra"][1]))
        return F.cross_entropy(pred["logits"], y)

    inputs, outputs = [], []
    data = [(x, y, y) for x, y in batches(*blobs(32))]
    learn = switch(Learner(DataLoaders(data, data), Several(8, 3), loss_func), precision)
    learn.fit(1)
    assert inputs[-1] == (2, torch.int64)
    assert set(outputs) == {(torch.float32, torch.int64, None)}
    preds, _ = learn.get_preds()
    assert (preds["logits"].shape, preds["extra"][0].shape, preds["extra"][1]) == ((32, 3), (32,), None)
