import math
import operator
from pathlib import Path

import pytest
import torch

from learnkit import Callback, DataLoaders, Learner, accuracy
from learnkit.callbacks import (
    EarlyStoppingCallback,
    ParamScheduler,
    ReduceLROnPlateau,
    SaveModelCallback,
    SchedLin,
    TerminateOnNaNCallback,
    TrackerCallback,
)
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch

both = pytest.mark.parametrize("precision", ["fp32", "fp16"])


class Scripted(Callback):
    def __init__(self, values, name="my_loss"):
        self.values, self.name = values, name

    def before_fit(self, run):
        run.names.append(self.name)

    def score_epoch(self, run):
        run.record[self.name] = self.values[run.epoch]


def fit(learn, values, *cbs, name="my_loss", **options):
    """The state after each epoch that ran."""
    states = []
    spy = at(epoch_done=lambda run: states.append(exact_state(learn)))
    learn.fit(len(values), cbs=[*cbs, Scripted(values, name), spy], **options)
    return states


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([3, 2, 2, 1], {}, 3),
        ([3, 4, 2, 4, 4, 1], {"patience": 2}, 5),
        ([3, 2.95, 2.91, 1], {"min_delta": 0.1, "patience": 2}, 3),
        ([3, 3.05, 3.09, 9], {"min_delta": 0.1, "patience": 2, "comp": operator.gt}, 3),
        ([math.nan, 3, math.nan, math.nan, 1], {"patience": 2}, 4),
        ([3, 2, 1], {"patience": 0}, 3),
    ],
)
def test_early_stopping(values, options, epochs, capsys):
    learn, cb = learner(), EarlyStoppingCallback("my_loss", **options)
    assert [len(fit(learn, values, cb)) for _ in range(2)] == [epochs] * 2
    assert capsys.readouterr().out.count("Stopped early") == 2 * (epochs < len(values))


LOWER = ["valid_loss", "error_rate", "rmse", "mae", "mse", "MeanAbsoluteError", "val_mape", "perplexity"]
HIGHER = ["accuracy", "dice_multi", "f1_score", "MeanIoU", "r2", "maestro_score"]


@pytest.mark.parametrize("name", LOWER + HIGHER)
def test_the_name_tells_which_way_is_better(name):
    assert TrackerCallback(name).comp(1, 2) == (name in LOWER)


def test_a_guess_at_the_direction_is_said_once(capsys):
    assert len(fit(learner(), [1, 2, 3], EarlyStoppingCallback("shine"), name="shine")) == 3
    assert capsys.readouterr().out.count("taking a higher shine as better") == 1


@pytest.mark.parametrize("tracker", [EarlyStoppingCallback, SaveModelCallback, ReduceLROnPlateau])
def test_an_unknown_name_is_refused_before_training(tracker):
    learn = learner(metrics=accuracy)
    before = exact_state(learn)
    with pytest.raises(ValueError, match=r"'acuracy'.*valid_loss, accuracy"):
        learn.fit(1, cbs=tracker("acuracy"))
    assert_same_bits(exact_state(learn), before)
    with pytest.raises(ValueError, match=r"train_loss.*no validation data"):
        Learner(DataLoaders(batches(*blobs())), mlp()).fit(1, cbs=tracker())


@both
@pytest.mark.parametrize("order", [1, -1])
def test_the_best_weights_are_saved_and_restored(precision, order, device):
    learn = switch(learner(device=device, path="out"), precision)
    cbs = [EarlyStoppingCallback("my_loss", patience=2), SaveModelCallback("my_loss", fname="best")][::order]
    states = fit(learn, [3, 1, math.nan, 2, 0], *cbs)
    assert len(states) == 4 and learn.precision == precision
    assert_same_bits(exact_state(learn), states[1])
    assert_same_bits(exact_state(learner(path="out").load("best")), states[1])


@pytest.mark.parametrize("reset", [True, False])
def test_a_second_fit_must_beat_the_first_only_if_asked(reset):
    learn, cb = learner(), SaveModelCallback("my_loss", reset_on_fit=reset)
    first, second = fit(learn, [1, 2], cb), fit(learn, [3, 4], cb)
    for holder in (learn, learner().load("model")):
        assert_same_bits(exact_state(holder), (second if reset else first)[0])


def test_a_file_from_another_run_is_never_loaded():
    learner().save("model")
    learn = learner()
    states = fit(learn, [math.nan], SaveModelCallback("my_loss"))
    assert_same_bits(exact_state(learn), states[0])


@pytest.mark.parametrize(
    ("option", "saved"),
    [({"every_epoch": True}, {"m_0": 0, "m_1": 1}), ({"every_epoch": 2}, {"m_0": 0}), ({"at_end": True}, {"m": 1})],
)
def test_saving_whatever_the_score(option, saved):
    learn = Learner(DataLoaders(batches(*blobs())), mlp())
    states = fit(learn, [1, 2], SaveModelCallback(fname="m", with_opt=True, **option))
    assert_same_bits(exact_state(learn), states[1])
    assert {file.stem for file in Path("models").iterdir()} == set(saved)
    for name, epoch in saved.items():
        other = Learner(learn.dls, mlp()).load(name)
        assert_same_bits(exact_state(other), states[epoch])
        assert {int(state["step"]) for state in other.opt.state.values()} == {6 * (epoch + 1)}


@both
def test_each_groups_rate_is_reduced_down_to_the_floor(precision):
    learn, rates = switch(learner(), precision), []
    spy = at(after_train=lambda run: rates.append([run.opt.param_groups[i]["lr"] for i in (0, -1)]))
    cb = ReduceLROnPlateau("my_loss", patience=2, min_lr=2e-4)
    for _ in range(2):
        fit(learn, [1, 2, 2, 2, 2, 2], cb, spy, lr=[1e-4, 1e-2])
    torch.testing.assert_close(rates, ([[1e-4, 1e-2]] * 3 + [[1e-4, 1e-3]] * 2 + [[1e-4, 2e-4]]) * 2, atol=0, rtol=1e-9)


@pytest.mark.parametrize("order", [1, -1])
def test_a_reduction_applies_on_top_of_a_schedule(order):
    learn = learner()
    fit(learn, [1, 2, 0], *[ReduceLROnPlateau("my_loss"), ParamScheduler({"lr": SchedLin(0.02, 0.01)})][::order])
    n = len(learn.recorder.lrs)
    assert learn.recorder.lrs == pytest.approx(
        [(0.02 - 0.01 * i / n) / (10 if i >= 2 * n / 3 else 1) for i in range(n)]
    )


@both
@pytest.mark.parametrize("fault", ["data", "gradient"])
def test_a_nan_ends_the_fit_with_the_model_as_it_was(precision, fault, device, capsys):
    data, states = batches(*blobs()), []
    data[3] = (data[3][0] * (torch.nan if fault == "data" else 1), torch.full((16,), 2))

    def loss_func(pred, y):
        return pred.square().mean() + (pred.square().sum() * (y != 2).any()).sqrt()

    learn = switch(Learner(DataLoaders(data), mlp(), loss_func, device=device), precision)
    learn.fit(2, cbs=[TerminateOnNaNCallback, at(after_step=lambda run: states.append(exact_state(learn)))])
    assert len(states) == 3 and "batch 3 of epoch 0" in capsys.readouterr().out
    assert_same_bits(exact_state(learn), states[-1])


def test_an_overflow_is_no_reason_to_stop():
    learn = learner().to_fp16(loss_scale=2.0**21)
    learn.fit(3, cbs=TerminateOnNaNCallback)
    assert learn.recorder.skipped and len(learn.recorder.history) == 3


@both
def test_fine_tune_keeps_the_first_stages_best_if_the_second_is_worse(precision):
    learn, cb, scores = switch(learner(), precision), SaveModelCallback(), []
    spoil = at(
        after_loss=lambda run: setattr(run, "loss", -run.loss if run.training and run.second_stage else run.loss),
        epoch_done=lambda run: scores.append(run.record["valid_loss"]),
    )
    learn.fine_tune(2, 0.05, cbs=[cb, spoil])
    assert learn.validate()["valid_loss"] == learn.load("model").validate()["valid_loss"] == scores[0] < min(scores[1:])


def test_a_metric_with_a_value_for_each_class_has_columns_that_can_be_monitored():
    def share(pred, y):
        return pred.argmax(1).bincount(minlength=3) / len(y)

    learn = learner(metrics=[share, accuracy])
    learn.fit(2, cbs=EarlyStoppingCallback("share_b", comp=operator.gt))
    record = learn.recorder.history[-1]
    assert list(record)[3:] == ["share_a", "share_b", "share_c", "accuracy", "time"]
    assert learn.validate()["share_b"] == record["share_b"] == share(*learn.get_preds())[1]
    with pytest.raises(ValueError, match=r"monitors 'share', but the scores are .* share_a, share_b"):
        learn.fit(2, cbs=EarlyStoppingCallback("share", comp=operator.gt))
