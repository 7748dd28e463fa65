import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from learnkit import DataLoaders, Learner, accuracy
from learnkit.callbacks import EMA, SaveModelCallback
from learnkit.precision import set_pins
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch

pytestmark = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def trained(precision, **options):
    torch.manual_seed(0)
    learn = switch(learner(**{"cbs": EMA(0.9), "metrics": accuracy, **options}), precision)
    learn.fit(3, 0.03)
    return learn


def predicting_state(learn):
    with learn.as_predicted():
        return exact_state(learn)


def test_small_updates_are_not_rounded_away(precision, device):
    model, one = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.ones_(model.weight)
    ema = EMA(0.999, warmup=False)
    learn = Learner(DataLoaders([(one, one)] * 1000), model, nn.MSELoss(), cbs=ema, device=device)
    switch(learn, precision).fit(1, 0.0, cbs=at(before_train=lambda run: nn.init.constant_(run.model.weight, 1.25)))
    assert ema.average["weight"].item() == pytest.approx(1.25 - 0.25 * 0.999**1000, abs=1e-4)
    assert learn.predict(one[0])[2].item() == pytest.approx(1.158, abs=1e-3)
    assert learn.model.weight.item() == 1.25


def test_weights_and_buffers_match_torchs_average(precision):
    learn = switch(learner(cbs=EMA(0.8, warmup=False)), precision)
    plain = mlp()
    truth = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)

    def update(run):
        plain.load_state_dict(exact_state(learn))
        truth.update_parameters(plain)

    learn.fit(2, 0.03, cbs=at(before_fit=update, after_step=update))
    learn.fit(1, 0.03, cbs=at(after_step=update))
    found, expected = predicting_state(learn), truth.module.state_dict()
    del found["0.1.num_batches_tracked"], expected["0.1.num_batches_tracked"]
    torch.testing.assert_close(found, dict(expected))


def test_every_prediction_uses_the_average_and_training_does_not(precision, device):
    learn = trained(precision, device=device)
    other = trained(precision, cbs=(), device=device)
    live, preds = exact_state(learn), learn.get_preds()[0]
    assert_same_bits(live, exact_state(other))
    assert not torch.allclose(preds, other.get_preds()[0], atol=1e-2)
    assert learn.validate()["valid_loss"] == learn.recorder.history[-1]["valid_loss"]
    other.model.load_state_dict(predicting_state(learn))
    assert_same_bits(preds, other.get_preds()[0])
    item = blobs()[0][0]
    assert_same_bits(learn.predict(item)[2], other.predict(item)[2])
    assert_same_bits(exact_state(learn), live)


def test_the_warm_up_forgets_the_untrained_weights(precision):
    warm, cold = (trained(precision, cbs=EMA(warmup=warmup)).validate()["valid_loss"] for warmup in (True, False))
    assert warm < 0.6 * cold


def test_passed_to_one_fit_it_leaves_the_average_in_the_model(precision, device):
    expected = predicting_state(trained(precision, device=device))
    torch.manual_seed(0)
    learn = switch(learner(device=device), precision)
    learn.fit(3, 0.03, cbs=EMA(0.9))
    assert_same_bits(exact_state(learn), expected)


@pytest.mark.parametrize("for_one_fit", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_what_is_saved_as_the_best_is_what_was_scored(precision, for_one_fit, order):
    cbs = [EMA(), SaveModelCallback()][::order]
    learn = switch(learner(cbs=() if for_one_fit else cbs), precision)
    spoil = at(after_loss=lambda run: setattr(run, "loss", -run.loss if run.training and run.epoch > 1 else run.loss))
    learn.fit(4, 0.05, cbs=[spoil, *cbs * for_one_fit])
    losses = [row["valid_loss"] for row in learn.recorder.history]
    assert min(losses) < losses[-1]
    assert learn.validate()["valid_loss"] == min(losses)
    for fresh in (learner(), learner(cbs=EMA())):
        assert switch(fresh, precision).load("model").validate()["valid_loss"] == min(losses)


def test_an_export_predicts_as_the_learner_does(precision):
    from learnkit import load_learner

    learn, item = trained(precision), blobs()[0][0]
    live = exact_state(learn)
    loaded = load_learner(learn.export("model.safetensors"), model=mlp())
    torch.testing.assert_close(loaded.predict(item)[2], learn.predict(item)[2], atol=1e-3, rtol=0)
    assert_same_bits(exact_state(learn), live)


def test_save_and_load_keep_both_sets_of_weights(precision):
    learn = trained(precision)
    learn.save("stage")
    other = learner(cbs=EMA(0.9)).to_bf16().load("stage")
    assert_same_bits(exact_state(other), exact_state(learn))
    assert_same_bits(predicting_state(other), predicting_state(learn))


def test_switches_and_pins_keep_the_average(precision, device):
    learn = trained(precision, device=device)
    live, average, preds = exact_state(learn), predicting_state(learn), learn.get_preds()[0]
    for step in ("fp16", "bf16", "fp32", "fp16"):
        torch.testing.assert_close(switch(learn, step).get_preds()[0], preds, atol=2e-2, rtol=0)
    learn.get_preds(cbs=at(before_validate=lambda run: set_pins(run.model, {"1": "a test"})))
    assert_same_bits((exact_state(learn), predicting_state(learn)), (live, average))
    assert_same_bits(learn.model[0][0].weight.cpu(), live["0.0.weight"].half())


@pytest.mark.parametrize("edit", ["load", "init", "data", "head", "model"])
def test_edited_weights_are_not_hidden_by_an_old_average(precision, edit):
    learn = trained(precision)
    learn.get_preds()
    if edit == "load":
        learn.model.load_state_dict(mlp().state_dict())
    elif edit == "init":
        nn.init.zeros_(learn.model[1].weight)
    elif edit == "data":
        learn.model[1].weight.data.zero_()
    elif edit == "head":
        learn.model[1] = nn.Linear(16, 3)
    else:
        learn.model = mlp()
    preds = learn.get_preds()[0]
    assert_same_bits(preds, learn.remove_cb(EMA).get_preds()[0])


def test_frozen_weights_take_no_room_and_join_when_unfrozen(precision, device):
    ema = EMA(0.9)
    learn = switch(learner(cbs=ema, device=device), precision).freeze()
    learn.fit(1)
    assert "1.weight" in ema.average and "0.0.weight" not in ema.average
    learn.fit(2, cbs=at(after_epoch=lambda run: learn.unfreeze()))
    assert not torch.equal(ema.average["0.0.weight"].cpu(), exact_state(learn)["0.0.weight"])


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.b.weight = self.a.weight
        self.phase = nn.Parameter(torch.ones(8, dtype=torch.complex64))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor([0.0] * 3 + [-torch.inf] * 5))
        self.register_buffer("latest", torch.zeros(1, 8))

    def forward(self, x):
        self.latest = x.detach().float()
        return self.gain * self.b(self.a(x) * self.phase.abs()) + self.mask


def test_tied_and_complex_weights_masks_and_replaced_buffers(precision):
    data = batches(*blobs(40))
    learn = switch(Learner(DataLoaders(data, data), Awkward(), nn.CrossEntropyLoss()), precision)
    learn.fit(2, 0.01, cbs=EMA(0.9))
    assert learn.validate()["valid_loss"] == learn.recorder.history[-1]["valid_loss"] < 2
    assert learn.model.a.weight is learn.model.b.weight


def test_a_callback_may_predict_in_mid_fit(precision):
    expected, item = trained(precision), blobs()[0][0]
    torch.manual_seed(0)
    learn = switch(learner(cbs=EMA(0.9)), precision)
    learn.fit(3, 0.03, cbs=at(after_batch=lambda run: run.fitting and learn.predict(item)))
    assert_same_bits(exact_state(learn), exact_state(expected))
    assert_same_bits(predicting_state(learn), predicting_state(expected))


def test_a_copy_of_the_learner_keeps_its_average(precision):
    learn = trained(precision)
    preds = learn.get_preds()[0]
    assert_same_bits(copy.deepcopy(learn).get_preds()[0], preds)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 4, batch_first=True), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 4, 2))[0][:, -1])


@pytest.mark.parametrize("kind", ["compiled", "recurrent"])
def test_code_that_holds_on_to_the_weights_sees_the_average(precision, kind, device):
    make = Recurrent if kind == "recurrent" else mlp
    learn = switch(learner(make(), splitter=None, cbs=EMA(0.9), device=device), precision)
    (learn.compile(backend="aot_eager") if kind == "compiled" else learn).fit(2, 0.05)
    other = switch(learner(make(), splitter=None, device=device), precision)
    other.model.load_state_dict(predicting_state(learn))
    torch.testing.assert_close(learn.get_preds()[0], other.get_preds()[0], atol=2e-3, rtol=0)
    assert not torch.allclose(learn.remove_cb(EMA).get_preds()[0], other.get_preds()[0], atol=1e-2)


@pytest.mark.parametrize("spectral_norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("for_one_fit", [False, True])
def test_spectral_norm_divides_the_averaged_weight_by_its_own_largest_singular_value(
    precision, spectral_norm, for_one_fit, device
):
    def flip(run):  # u and v may both change sign, and their average then shrinks to nothing.
        for vector in run.model[0].buffers():
            vector.neg_()

    ema, data = EMA(), batches(*blobs())
    model = nn.Sequential(spectral_norm(nn.Linear(8, 3, bias=False)))
    learn = switch(Learner(DataLoaders(data, data), model, cbs=[] if for_one_fit else ema, device=device), precision)
    learn.fit(8, 0.1, cbs=[at(after_batch=flip), *[ema] * for_one_fit])
    (weight,), (x, y) = [t.cpu() for t in ema.average.values()], blobs()
    truth = nn.functional.cross_entropy(x @ weight.T / torch.linalg.matrix_norm(weight, 2), y).item()
    assert learn.validate()["valid_loss"] == pytest.approx(truth, rel=0.002)
    assert learn.recorder.history[-1]["valid_loss"] == pytest.approx(truth, rel=0.002)


def test_a_mask_that_changes_in_mid_fit_is_not_averaged(precision):
    def prune_more(run):
        run.model[1].weight_mask[:, run.step] = 0

    learn = learner(cbs=EMA(0.9))
    prune.identity(learn.model[1], "weight")
    switch(learn, precision).fit(1, cbs=at(after_step=prune_more))
    assert predicting_state(learn)["1.weight_mask"][0].tolist() == [1] + [0] * 5 + [1] * 10
