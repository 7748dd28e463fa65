"""Each is scored in uneven batches, and compared with scikit-learn on the whole."""

import math

import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from learnkit import CohenKappa, DataLoaders, F1ScoreMulti, Learner, MultiCategory, PrecisionMulti, RecallMulti, RocAuc
from learnkit.metrics import Scorer


def scored(metric, pred, y, **known):
    ranks = [Scorer(metric, **known) for _ in range(2)]
    for i, batch in enumerate(zip(pred.split(7), y.split(7), strict=True)):
        ranks[i % 2].update(*batch)
    states = []
    ranks[1].result(lambda own: states.append(own) or [own])
    (value,) = ranks[0].result(lambda own: [own, *states]).values()
    return value


def classes(n_classes, n=200):
    y = torch.randint(n_classes, (n,))
    return (torch.randn(n, n_classes) + torch.eye(n_classes)[y]).round(decimals=1), y


def tags():
    y = (torch.rand(200, 4) < torch.tensor([0.5, 0.3, 0.1, 0.05])).float()
    return torch.randn(200, 4) + 2 * y - 1.5, y


@pytest.mark.parametrize("form", [lambda s: s, lambda s: s[:, None], lambda s: torch.stack([0 * s, s], 1)])
def test_roc_auc_of_two_classes_with_ties_and_very_sure_scores(form):
    pred, y = classes(2)
    assert scored(RocAuc(), form(100 * pred[:, 1]), y) == pytest.approx(sk.roc_auc_score(y, pred[:, 1]), abs=1e-12)


@pytest.mark.parametrize("average", ["macro", "weighted", "micro"])
def test_roc_auc_of_many_classes_and_of_several_labels(average):
    pred, y = torch.randn(200, 4), torch.randint(4, (200,))
    expected = sk.roc_auc_score(y, pred.double().softmax(1), multi_class="ovr", average=average)
    for form in (pred, pred.softmax(1)):
        assert scored(RocAuc(average=average), form, y) == pytest.approx(expected, abs=1e-9)
    pred, y = tags()
    assert scored(RocAuc(average=average), pred, y) == pytest.approx(sk.roc_auc_score(y, pred, average=average))


def test_roc_auc_leaves_out_ignored_items_and_absent_classes():
    pred, y = classes(3)
    probs, kept = pred.double().softmax(1), y != 2
    expected = sum(sk.roc_auc_score(y[kept] == i, probs[kept, i]) for i in (0, 1)) / 2
    assert scored(RocAuc(), pred, y, ignore_index=2) == pytest.approx(expected, abs=1e-3)
    assert math.isnan(RocAuc()(pred, 0 * y))
    with pytest.raises(ValueError, match="not the index"):
        RocAuc()(pred, y + 1)


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
def test_cohens_kappa(weights):
    pred, y = classes(5)
    expected = sk.cohen_kappa_score(y, pred.argmax(1), weights=weights)
    assert scored(CohenKappa(weights=weights), pred, y) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "samples"])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [(PrecisionMulti, sk.precision_score), (RecallMulti, sk.recall_score), (F1ScoreMulti, sk.f1_score)],
)
def test_scores_for_several_labels(metric, reference, average):
    pred, y = tags()
    expected = reference(y, pred.sigmoid() > 0.4, average=average, zero_division=0)
    for form in (pred, pred.sigmoid()):
        assert scored(metric(average=average, thresh=0.4), form, y) == pytest.approx(expected, abs=1e-8)


def test_in_a_half_learner(device):
    dls = DataLoaders.from_arrays(*tags(), 0.5, bs=16, target=MultiCategory(list("abcd"), threshold=0.2))
    learn = Learner(dls, nn.Linear(4, 4), metrics=[RocAuc, F1ScoreMulti], device=device).to_fp16()
    learn.fit(3, 0.1)
    (logits, y), scores = learn.get_preds(act=lambda out: out), learn.recorder.history[-1]
    assert scores["roc_auc_score"] == pytest.approx(sk.roc_auc_score(y, logits))
    assert scores["f1_score"] == pytest.approx(sk.f1_score(y, logits.sigmoid() > 0.2, average="macro"))


def test_cohens_kappa_rounds_a_regressions_predictions():
    y = torch.randint(5, (200,)).float()
    pred = y[:, None] + torch.randn(200, 1)
    expected = sk.cohen_kappa_score(y, pred.round().clamp(0, 4), weights="quadratic")
    assert scored(CohenKappa(weights="quadratic", n_classes=5), pred, y) == pytest.approx(expected)
    with pytest.raises(ValueError, match="n_classes="):
        scored(CohenKappa(), pred, y)
