"""A custom step trains as a hand-written loop does, with all of the Learner around it."""

import copy
import gc
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import CheckpointError, DataLoaders, Learner, NonFiniteError, accuracy
from learnkit.callbacks import (
    EMA,
    Checkpoint,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    MixedPrecision,
    SaveModelCallback,
)
from tests.custom_steps import DATA, SGD, Distil, Gan, Sam, by_hand, gap, learner_for, mlp, noise_of_rows
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, switch
from tests.resuming import Break, Crash, arrays

STEPS = {"gan": Gan(), "gan with a lazy generator": Gan(n_critic=3), "sam": Sam(), "distil": Distil()}
HALF = [("fp16", 0.02), ("bf16", 0.1)]


@pytest.mark.parametrize("name", STEPS)
def test_fp32_gives_the_bits_of_a_hand_written_loop(name, device):
    (learn := learner_for(STEPS[name], device=device)).fit(3)
    assert_same_bits(exact_state(learn), by_hand(STEPS[name], 3, device=device)[1])


@pytest.mark.parametrize("precision, within", HALF)
@pytest.mark.parametrize("name", STEPS)
def test_half_precision_tracks_it_in_every_part(name, precision, within):
    step, dtypes = STEPS[name], set()
    learn = learner_for(step, precision)
    next(m for m in learn.model.modules() if isinstance(m, nn.Linear)).register_forward_hook(
        lambda module, args, out: dtypes.add(out.dtype)
    )
    learn.fit(3)
    for part, _ in learn.model.named_children() if name != "sam" else [("", None)]:
        assert gap(exact_state(learn), *by_hand(step, 3), part) < within
    assert learn.dtype in dtypes or name != "distil"
    assert not learn.pins and not learn.recorder.skipped


def test_the_default_step_can_be_written_out():
    def step(run):
        run.update(run.compute_loss(run.forward()))

    results = []
    for options in ({}, {"step": step}):
        torch.manual_seed(0)
        (learn := learner(metrics=accuracy, **options)).fit_one_cycle(2, cbs=[GradientAccumulation(32), EMA()])
        results.append((exact_state(learn), learn.validate(), learn.recorder.losses, learn.get_preds()))
    assert_same_bits(*results)


def test_each_loss_and_what_is_logged_get_columns_for_trackers_and_loggers():
    def step(run):
        Gan()(run)
        run.log(rows=len(run.xb[0]))

    step.model, step.opt_func, step.keep_eval = Gan().model, Gan.opt_func, ()
    learn = learner_for(step, "fp16", valid=batches(*blobs(20)))
    learn.fit(2, cbs=[logger := CSVLogger(), saver := SaveModelCallback("valid_generator_loss")])
    names = ["spread", "rows", "critic_loss", "generator_loss"]
    columns = ["epoch", "train_loss", *names, "valid_loss", *(f"valid_{name}" for name in names), "time"]
    row = learn.recorder.history[-1]
    assert list(row) == list(logger.read_log()) == columns
    assert (row["rows"], row["valid_rows"]) == (16, (16 * 16 + 4 * 4) / 20)
    assert row["train_loss"] == pytest.approx(row["critic_loss"] + row["generator_loss"], abs=1e-5)
    assert saver.best == min(row["valid_generator_loss"] for row in learn.recorder.history)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", STEPS)
def test_validation_runs_the_step_and_changes_nothing(name, precision):
    learn = learner_for(STEPS[name], precision, valid=DATA[:2])
    before, scores = exact_state(learn), []
    for each in (learn, learner_for(STEPS[name], valid=DATA[:2])):
        torch.manual_seed(1)
        scores.append(each.validate())
    assert scores[0] == pytest.approx(scores[1], rel=5e-3, abs=1e-3)
    assert_same_bits(exact_state(learn), before)
    assert all(p.grad is None for p in learn.model.parameters())


def test_an_update_touches_only_its_own_optimizers_gradients():
    learn, seen = learner_for(Gan()), set()

    def note(run):
        owners = {name.partition(".")[0] for name, p in run.model.named_parameters() if p.grad is not None}
        seen.add((run.opt_name, *owners, run.opt is learn.opt[run.opt_name]))

    learn.fit(1, cbs=at(before_step=note))
    assert seen == {("critic", "critic", True), ("generator", "generator", True)}


def test_each_optimizer_is_clipped():
    step = Gan()
    step.opt_func = {"generator": SGD, "critic": SGD}
    (learn := learner_for(step)).fit(1, cbs=GradientClip(0.01))
    assert_same_bits(exact_state(learn), by_hand(step, 1, clip=0.01)[1])


@pytest.mark.parametrize("precision, within", [("fp32", 1e-5), ("fp16", 5e-3)])
def test_each_optimizer_accumulates_to_the_big_batchs_step(precision, within):
    def step(run):
        for name, part in run.model.items():
            run.update(F.cross_entropy(part(*run.xb), *run.yb), name)

    step.model, step.keep_eval = lambda: nn.ModuleDict({"a": mlp(8, 3), "b": mlp(8, 3)}), ()
    step.opt_func, (x, y) = {"a": SGD, "b": SGD}, blobs(160)
    (whole := learner_for(step, data=batches(x, y, 64))).fit(2)
    small = learner_for(step, precision, data=batches(x, y, 16))
    before = exact_state(small)
    small.fit(2, cbs=GradientAccumulation(64))
    assert max(gap(exact_state(small), before, exact_state(whole), part) for part in "ab") < within


def test_an_optimizer_that_misses_a_windows_last_batch_still_steps():
    steps = []
    learn = learner_for(Gan(n_critic=2))
    learn.fit(1, cbs=[GradientAccumulation(32), at(after_step=lambda run: steps.append((run.step, run.opt_name)))])
    assert steps == [(i, name) for i in range(1, 6) for name in ("critic", "generator")]


@pytest.mark.parametrize("n_critic", [1, 3])
@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_each_optimizer_has_its_own_loss_scale(factor, n_critic):
    step = Gan(factor=factor, n_critic=n_critic)
    step.opt_func = {"generator": partial(SGD, lr=0.01 / factor), "critic": partial(SGD, lr=0.01)}
    (learn := learner_for(step, "fp16")).fit(2)
    assert gap(exact_state(learn), *by_hand(step, 2), "generator") < 0.02 and not learn.recorder.skipped
    scalers = next(cb for cb in learn.cbs if isinstance(cb, MixedPrecision)).scalers
    assert not 1e-3 < scalers["generator"].scale / scalers["critic"].scale < 1e3


def test_an_optimizer_that_starts_late_finds_its_scale():
    def step(run):
        for name, factor in [("a", 1.0), ("b", 1e-9)][: 1 + (run.seen >= 3)]:
            run.update(F.cross_entropy(run.model[name](*run.xb), *run.yb) * factor, name)

    step.model, step.keep_eval = lambda: nn.ModuleDict({"a": mlp(8, 3), "b": mlp(8, 3)}), ()
    step.opt_func = {"a": SGD, "b": partial(SGD, lr=1e7)}
    before = exact_state(exact := learner_for(step))
    exact.fit(6)
    (learn := learner_for(step, "fp16")).fit(6)
    assert gap(exact_state(learn), before, exact_state(exact), "b") < 0.05 and len(learn.recorder.skipped) <= 1


def test_an_overflow_in_the_second_update_does_not_repeat_the_first():
    steps = []
    learn = learner_for(Gan(factor=1e4), "fp16", half={"loss_scale": 2.0**10})
    learn.fit(2, cbs=at(after_step=lambda run: steps.append((run.seen, run.opt_name))))
    assert [seen for seen, name in steps if name == "critic"] == list(range(20))
    assert learn.recorder.skipped and [s for s, name in steps if name == "generator"][-5:] == list(range(15, 20))


def test_an_overflow_in_mid_step_leaves_no_weight_perturbed():
    learn = learner_for(Sam(), "fp16", half={"loss_scale": 2.0**40})
    before = exact_state(learn)
    learn.fit(1)
    assert learn.recorder.skipped == list(range(10))
    torch.testing.assert_close(exact_state(learn), before, atol=1e-6, rtol=0)


def test_a_loss_that_is_never_finite_stops_the_fit_though_the_other_is():
    with pytest.raises(NonFiniteError):
        learner_for(Gan(factor=float("nan")), "fp16").fit(2)


@pytest.mark.parametrize("precision, within", [("fp32", 1e-6), *HALF])
def test_a_callback_makes_a_further_backward_pass_at_the_loss_scale(precision, within):
    def loss(pred, y):
        return 1e-7 * F.cross_entropy(pred, y)

    def second_pass(run):
        come_back = Sam.climb(run.model)
        run.backward(loss(run.model(*run.xb), *run.yb))
        come_back()

    torch.manual_seed(0)
    learn = Learner(DataLoaders(DATA), Sam().model(), loss, partial(SGD, lr=0.05e7), device="cpu")
    switch(learn, precision).fit(3, cbs=at(before_step=second_pass))
    assert gap(exact_state(learn), *by_hand(Sam(), 3)) < within * (10 if precision == "fp32" else 1)


def test_around_batch_surrounds_every_pass_and_no_step():
    inside, notes = [], set()

    def around_batch(run):
        inside.append(True)
        yield
        inside.pop()

    def note(event):
        return lambda run: notes.add((event, len(inside)))

    cb = at(around_batch=around_batch, after_loss=note("loss"), before_step=note("step"))
    learner_for(Gan()).fit(1, cbs=cb)
    assert notes == {("loss", 1), ("step", 0)} and not inside


class Loud(nn.Module):
    def forward(self, x):
        return (x * 3000).square() / 9e6


def test_the_audit_pins_what_only_the_second_update_uses_and_leaves_no_trace():
    calls, outside = [], mlp(8, 3)

    def step(run):
        calls.append(run.seen)
        with torch.no_grad():
            outside[0].weight.add_(1.0)
        for name, part in run.model.items():
            run.update(F.cross_entropy(part(*run.xb), *run.yb), name)

    step.model = lambda: nn.ModuleDict({"a": mlp(8, 3), "b": nn.Sequential(nn.Linear(8, 8), Loud(), nn.Linear(8, 3))})
    step.opt_func, step.keep_eval = {"a": SGD, "b": partial(SGD, lr=0.01)}, ()
    expected = outside[0].weight.detach() + 10
    (learn := learner_for(step, "fp16")).fit(1)
    assert list(learn.pins) == ["b.1"] and not learn.recorder.skipped and calls == list(range(10))
    torch.testing.assert_close(outside[0].weight.detach(), expected)


def test_a_steps_regression_keeps_its_last_layer_in_fp32():
    def step(run):
        run.update(F.mse_loss(run.model.net(*run.xb), *run.yb))

    x, model = torch.randn(64, 8), nn.ModuleDict({"net": mlp(8, 1)})
    learn = Learner(DataLoaders(batches(x, 5000 + x[:, :1])), model, step=step).to_bf16()
    learn.fit(1)
    assert list(learn.pins) == ["net.2"]


def test_the_average_follows_each_part_when_it_steps():
    learn, averages = learner_for(Gan(n_critic=3), cbs=(ema := EMA(0.9, warmup=False))), {}
    averages = copy.deepcopy(learn.model.state_dict())

    def note(run):
        for name, p in run.model[run.opt_name].named_parameters(run.opt_name):
            averages[name].lerp_(p.detach(), 0.1)

    learn.fit(1, cbs=at(after_step=note))
    torch.testing.assert_close(ema.average, dict(averages))


def test_one_cycle_peaks_at_each_optimizers_own_rate():
    rates = {"generator": [], "critic": []}
    note = at(before_step=lambda run: rates[run.opt_name].append(run.opt.param_groups[0]["lr"]))
    learner_for(Gan()).fit_one_cycle(2, {"generator": 1e-4, "critic": 4e-4}, cbs=note)
    assert [max(each) for each in rates.values()] == pytest.approx([1e-4, 4e-4])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("length", [{"n_epoch": 3}, {"steps": 14, "valid_every": 4}])
def test_a_gan_resumes_to_the_same_bits(precision, length):
    def fit(seed, *cbs):
        learn = learner_for(Gan(n_critic=2), precision, data=arrays(), cbs=EMA(0.9))
        torch.manual_seed(seed)
        learn.fit_one_cycle(**length, cbs=[GradientClip(), GradientAccumulation(16), *cbs])
        rows = [{key: value for key, value in row.items() if key != "time"} for row in learn.recorder.history]
        return exact_state(learn), rows, learn.recorder.loss_scales, learn.validate()

    with pytest.raises(Crash):
        fit(0, Checkpoint("run.pth", every=3), Break(17))
    assert_same_bits(fit(1, Checkpoint("run.pth", every=3)), fit(0))


def test_an_edited_step_is_refused():
    learner_for(Gan()).fit(1, cbs=Checkpoint("run.pth"))
    with pytest.raises(CheckpointError, match="the step function computes other values"):
        learner_for(Gan(factor=2.0)).fit(1, cbs=Checkpoint("run.pth"))


def test_save_and_load_keep_every_optimizer_and_loss_scale():
    step = Gan(noise_of_rows, factor=1e-6)
    (first := learner_for(step, "fp16")).fit(1)
    second = learner_for(step, "fp16").load(first.save("gan"))
    for learn in (first, second):
        learn.fit(1)
    assert_same_bits(exact_state(second), exact_state(first))
    assert second.recorder.loss_scales == first.recorder.loss_scales


def test_what_cannot_work_says_so_before_training():
    learn = learner_for(Gan(), valid=DATA, metrics=accuracy)
    before = exact_state(learn)
    with pytest.raises(ValueError, match="lr_find follows one loss"):
        learn.lr_find()
    assert_same_bits(exact_state(learn), before)
    with pytest.raises(ValueError, match="Metrics need predictions"):
        learn.fit(1, cbs=Break(2))
    with pytest.raises(NotImplementedError) as raised:
        learn.get_preds()
    assert "needs a forward" in raised.exconly()


def test_lr_find_and_benchmark_take_a_step_with_one_loss():
    learn = learner_for(Sam(), "fp16")
    before = exact_state(learn)
    assert 1e-3 < learn.lr_find(show_plot=False).valley < 10
    assert learn.benchmark(2, "fp16")["fp16"].seconds > 0
    assert_same_bits(exact_state(learn), before)


def loss_of(run):
    return run.model.critic(*run.xb).mean()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "step, error, message",
    [
        (loss_of, ValueError, "did not call run.update"),
        (lambda run: run.backward(loss_of(run)), ValueError, "did not call run.update"),
        (lambda run: run.update(loss_of(run), "critc"), ValueError, "'critc'.*'generator', 'critic'"),
        (lambda run: run.update(), ValueError, "no loss"),
        (lambda run: run.update(run.model.critic(*run.xb)), TypeError, r"shape \(16, 1\)"),
        (lambda run: run.log(rows=run.xb[0]), TypeError, "one number"),
        (lambda run: run.log(train_loss=1.0), ValueError, "its own 'train_loss'"),
    ],
)
def test_a_mistake_in_the_step_is_named_at_the_first_batch(step, error, message, precision):
    learn, done = learner_for(Gan(), precision), []
    learn.step = step
    with pytest.raises(error, match=message):
        learn.fit(1, cbs=at(batch_done=done.append))
    assert not done


def test_a_parameter_in_no_optimizer_is_named(capsys):
    with pytest.raises(ValueError, match=r"No optimizer holds .*generator\.0\.weight"):
        learner_for(Gan(), opt_func={"critic": SGD}).fit(1)
    with pytest.raises(ValueError, match="'critik', which is no submodule"):
        learner_for(Gan(), opt_func={"critik": SGD}).fit(1)
    learn = learner()
    learn.opt = SGD(learn.model[1].parameters())
    learn.fit(1)
    assert "No optimizer holds" in capsys.readouterr().out


def test_a_tracker_refuses_a_score_that_the_step_never_logs():
    with pytest.raises(ValueError, match=r"monitors 'spraed'.*spread"):
        learner_for(Gan()).fit(2, cbs=EarlyStoppingCallback("spraed"))


def test_keep_eval_holds_modules_in_eval_mode():
    learn, modes = learner(keep_eval=nn.BatchNorm1d), set()
    learn.fit(2, cbs=at(before_backward=lambda run: modes.add((run.model.training, run.model[0][1].training))))
    assert modes == {(True, False)} and not learn.model[0][1].running_mean.any()
    with pytest.raises(ValueError, match="keep_eval names 'teacher'"):
        learner(keep_eval="teacher")


class NoisyLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout(0.5)

    def forward(self, pred, y):
        return F.cross_entropy(self.drop(self.norm(pred)), y)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_module_validates_in_eval_mode_and_gets_its_own_mode_back(precision, capsys):
    learn = switch(learner(loss_func=(loss := NoisyLoss())), precision)
    learn.fit(2)
    assert loss.norm.num_batches_tracked == 10 and capsys.readouterr().out.count("not being trained") == 1
    loss.norm.eval()
    assert learn.validate() == learn.validate() == {"valid_loss": learn.recorder.history[-1]["valid_loss"]}
    assert (loss.training, loss.drop.training, loss.norm.training) == (True, True, False)


def test_a_dropped_learner_is_freed_at_once():
    (learn := learner_for(Gan(), "fp16", valid=DATA[:1])).fit(1)
    gc.collect()
    gc.disable()
    try:
        learn.fit(1)
        model = weakref.ref(learn.model)
        del learn
        assert model() is None and not list(Path().iterdir())
    finally:
        gc.enable()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_on_data_with_no_target_gets_the_models_plain_output(precision):
    def step(run):
        run.update(F.mse_loss(run.forward(), *run.xb))

    x, _ = blobs(200)
    learn = switch(Learner(DataLoaders.from_arrays(x, bs=16), model := mlp(8, 8), step=step), precision)
    learn.fit(2, 1e-2)
    valid = x[learn.dls.splits[1]].to(learn.device)
    assert learn.validate()["valid_loss"] == pytest.approx(F.mse_loss(model(valid), valid).item(), rel=1e-3)
    assert learn.get_preds()[0].shape == valid.shape and learn.predict(x[0])[2].shape == (8,)
    assert "Linear" in repr(learn.summary())


def test_the_parts_of_a_loss_become_columns_that_a_tracker_can_monitor():
    def loss(pred, y):
        return {"fit": F.cross_entropy(pred, y), "size": 0.1 * pred.square().mean()}

    (learn := learner(loss_func=loss)).fit(2, cbs=(stopper := EarlyStoppingCallback("valid_size", comp=float.__lt__)))
    row = learn.recorder.history[-1]
    assert row["train_loss"] == pytest.approx(row["fit"] + row["size"]) and stopper.best <= row["valid_size"]
    assert row["valid_loss"] == pytest.approx(row["valid_fit"] + row["valid_size"])


class Carrying(nn.Module):
    """It overflows only once it has a state."""

    def __init__(self):
        super().__init__()
        self.cell, self.loud, self.out, self.state = nn.GRU(8, 8), Loud(), nn.Linear(8, 3), None

    def forward(self, x):
        had_state, (h, state) = self.state is not None, self.cell(x[None], self.state)
        self.state = state.detach()
        return self.out(self.loud(h[0]) if had_state else h[0])


def test_the_audit_sees_a_model_that_carries_half_state():
    (learn := Learner(DataLoaders(DATA), Carrying(), nn.CrossEntropyLoss()).to_fp16()).fit(1)
    assert list(learn.pins) == ["loud"] and not learn.recorder.skipped
