"""The head on frozen features, against scikit-learn's solvers."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

from learnkit import DataLoaders, MultiCategory, accuracy
from learnkit import pretrained as module
from learnkit.callbacks import EMA, Checkpoint, CSVLogger, MixUp, SaveModelCallback
from learnkit.pretrained import PretrainedLearner
from tests.helpers import assert_same_bits, at, blobs, exact_state, switch, throw


class Net(nn.Module):
    def __init__(self, n_out):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh()), nn.Linear(16, n_out)

    def forward(self, x):
        return self.head(self.encoder(x))


def learner(y=None, n_out=3, data=None, **options):
    torch.manual_seed(0)
    x, classes = blobs(200)
    data = {"vocab": ["a", "b", "c"]} if data is None else data
    dls = DataLoaders.from_arrays(x, classes if y is None else y(x), bs=16, **data)
    return PretrainedLearner(dls, Net(n_out), splitter=lambda m: [m.encoder, m.head], **options)


def unit_features(learn):
    """Those of the training and the validation rows, as the penalty is stated for them."""
    with torch.no_grad():
        train, valid = (
            learn.model.eval().encoder(dl.dataset.tensors[0].to(learn.device)).cpu()
            for dl in (learn.dls.train, learn.dls.valid)
        )
    centre, length = train.mean(0), (train - train.mean(0)).square().sum(1).mean().sqrt()
    return (train - centre) / length, learn.dls.train.dataset.tensors[1], (valid - centre) / length


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_head_is_logistic_regressions_and_the_encoder_is_untouched(precision, device):
    learn = learner(metrics=accuracy, device=device)
    (train, y, valid), before = unit_features(learn), exact_state(learn)
    switch(learn, precision).fit_head()
    reference = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(train, y)
    np.testing.assert_allclose(learn.get_preds()[0], reference.predict_proba(valid), atol=1e-2)
    assert_same_bits(*({k: t for k, t in state.items() if "head" not in k} for state in (before, exact_state(learn))))
    (row,) = learn.recorder.history
    assert row["train_loss"] == pytest.approx(learn.validate(learn.dls.train.ordered())["valid_loss"], abs=1e-2)
    assert row["accuracy"] == learn.validate()["accuracy"]


def test_numbers_get_ridge_regression_and_several_labels_one_regression_each():
    learn = learner(lambda x: 3 * x[:, :2] + 10, 2, {})
    train, y, valid = unit_features(learn)
    learn.fit_head()
    np.testing.assert_allclose(learn.get_preds()[0], Ridge(0.5).fit(train, y).predict(valid), atol=1e-2)
    learn = learner(lambda x: (x[:, :2] > 1).float(), 2, {"target": MultiCategory(["a", "b"])})
    train, y, valid = unit_features(learn)
    learn.fit_head()
    expected = LogisticRegression(C=10, tol=1e-8).fit(train, y[:, 1]).predict_proba(valid)[:, 1]
    np.testing.assert_allclose(learn.get_preds()[0][:, 1], expected, atol=1e-2)


def test_class_weights_and_sampling_weights_count():
    def share_of_a(learn):
        learn.fit_head()
        return learn.get_preds()[0][:, 0].mean()

    weighted = learner(loss_func=nn.CrossEntropyLoss(torch.tensor([9.0, 1, 1])))
    drawn = learner(data={"vocab": list("abc"), "weights": 1 + 8 * (blobs(200)[1] == 0)})
    assert min(share_of_a(weighted), share_of_a(drawn)) > share_of_a(learner()) + 0.08


def test_large_data_is_sampled_and_read_once(monkeypatch):
    monkeypatch.setattr(module, "MOST_ROWS", 100)
    learn, rows = learner(metrics=accuracy), []
    learn.model.encoder.register_forward_hook(lambda _, inputs, out: rows.append(len(out)))
    learn.fit_head()
    assert sum(rows) == 100 + 40 and learn.recorder.history[0]["accuracy"] > 0.7


def test_callbacks_see_two_fits_and_an_average_starts_from_the_solved_head(tmp_path):
    learn, rows = learner(metrics=accuracy, cbs=[EMA(0.999), MixUp()]), []
    learn.fine_tune(
        2, cbs=[SaveModelCallback(), CSVLogger(append=True), at(epoch_done=lambda run: rows.append(run.record))]
    )
    assert [row["epoch"] for row in rows] == [0, 0, 1] and min(row["accuracy"] for row in rows) > 0.7
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 4 and learn.keep_eval == ()


def test_an_interrupted_fine_tune_resumes_to_the_same_bits():
    whole, first, second = learner(), learner(), learner()
    torch.manual_seed(1)
    whole.fine_tune(2)
    torch.manual_seed(1)
    with pytest.raises(RuntimeError, match="power cut"):
        first.fine_tune(
            2,
            cbs=[
                Checkpoint("run.pth", every=3),
                at(after_step=throw(RuntimeError("power cut"), lambda run: run.step > 13)),
            ],
        )
    second.fine_tune(2, cbs=Checkpoint("run.pth", every=3))
    assert_same_bits(exact_state(second), exact_state(whole))


def test_where_no_head_can_be_solved_for_the_first_stage_is_an_epoch():
    learn, steps = learner(n_out=5, loss_func=lambda pred, y: pred.square().mean()), []
    with pytest.raises(ValueError, match="one output for each class"):
        learn.fit_head()
    for each, options in ((learn, {}), (learner(), {"freeze_epochs": 1})):
        each.fine_tune(0, cbs=at(after_fit=lambda run: steps.append(run.step)), **options)
    assert steps == [10, 10]
