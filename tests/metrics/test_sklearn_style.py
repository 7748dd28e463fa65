"""scikit-learn's functions as metrics, and R2Score, against scikit-learn on the whole validation set."""

import math
from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from learnkit import Category, DataLoaders, Learner, Number, R2Score, accuracy, load_learner, mae, skm_to_learnkit
from learnkit.metrics import Scorer


def validate(pred, y, metrics, loss_func=None, **options):
    """Of a model that gives `pred`, in uneven batches."""
    batches = list(zip(pred.split(16), y.split(16), strict=True))
    return Learner(DataLoaders(batches, batches, **options), nn.Identity(), loss_func, metrics=metrics).validate()


def scores_for(y, n_classes):
    return torch.randn(*y.shape, n_classes) + nn.functional.one_hot(y, n_classes)


@pytest.mark.parametrize("shapes", [((50, 1), (50,)), ((50, 3), (50, 3))])
@pytest.mark.parametrize("f", [sk.r2_score, sk.mean_absolute_percentage_error, sk.explained_variance_score])
def test_a_regression_metric_gets_the_targets_first(f, shapes):
    y = torch.randn(shapes[1]) + 5
    pred = (y / 2 + torch.rand_like(y) + 2).reshape(shapes[0])
    assert validate(pred, y, f)[f.__name__] == pytest.approx(f(y.double(), pred.double()))


def test_class_metrics_get_classes_or_probabilities(device):
    y = torch.arange(50) % 3
    pred = scores_for(y, 3)
    of_classes = [sk.accuracy_score, sk.cohen_kappa_score, partial(sk.precision_score, average="macro")]
    of_probabilities = [sk.log_loss, partial(sk.roc_auc_score, multi_class="ovr"), sk.top_k_accuracy_score]
    expected = [f(y, pred.argmax(1)) for f in of_classes] + [f(y, pred.double().softmax(1)) for f in of_probabilities]
    for outputs, loss_func in ((pred, None), (pred.log_softmax(1), nn.NLLLoss())):
        found = validate(outputs, y, of_classes + of_probabilities, loss_func, device=device)
        assert list(found.values())[1:] == pytest.approx(expected)


@pytest.mark.parametrize("form", ["two scores", "logit", "probability", "logit under a custom loss"])
def test_two_classes_give_the_probability_of_class_1(form):
    y = (torch.arange(50) % 3 == 0).long()
    logit = torch.randn(50) + y
    pred, loss_func = {
        "two scores": (torch.stack([0 * logit, logit], 1), None),
        "logit": (logit[:, None], nn.BCEWithLogitsLoss()),
        "probability": (logit.sigmoid(), nn.BCELoss()),
        "logit under a custom loss": (logit, lambda pred, y: (pred - y).mean()),
    }[form]
    metrics = [sk.recall_score, skm_to_learnkit(sk.recall_score, thresh=0.8), sk.roc_auc_score, sk.log_loss]
    probs = logit.double().sigmoid()
    expected = {"recall_score": sk.recall_score(y, probs > 0.5), "recall_score_0.8": sk.recall_score(y, probs > 0.8)}
    expected |= {"roc_auc_score": sk.roc_auc_score(y, probs), "log_loss": sk.log_loss(y, probs)}
    found = validate(pred, y, metrics, loss_func)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_several_labels_an_item():
    y = (torch.rand(50, 4) > 0.5).float()
    pred = torch.randn(50, 4) + y
    metrics = [partial(sk.f1_score, average="macro"), partial(sk.f1_score, average="micro"), sk.average_precision_score]
    found = validate(pred, y, metrics, nn.BCEWithLogitsLoss())
    assert found["f1_score_macro"] == pytest.approx(sk.f1_score(y, pred > 0, average="macro"))
    assert found["f1_score_micro"] == pytest.approx(sk.f1_score(y, pred > 0, average="micro"))
    assert found["average_precision_score"] == pytest.approx(sk.average_precision_score(y, pred))


def test_a_mask_is_scored_by_pixel_without_its_ignored_class():
    y = torch.randint(4, (20, 3, 3))
    pred = scores_for(y, 4)[..., :3].movedim(-1, 1)
    found = validate(pred, y, partial(sk.jaccard_score, average=None), nn.CrossEntropyLoss(ignore_index=3))
    expected = sk.jaccard_score(y[y != 3], pred.argmax(1)[y != 3], average=None)
    assert [found[f"jaccard_score_{i}"] for i in range(3)] == pytest.approx(expected)


def test_a_class_that_the_validation_data_lacks():
    y = torch.arange(50) % 2
    found = validate(scores_for(y, 3), y, sk.log_loss)
    assert found["log_loss"] == pytest.approx(found["valid_loss"])


def test_each_head_gets_the_metrics_that_suit_it():
    class TwoHeads(nn.Module):
        def forward(self, x):
            return x[:, :3], x[:, 3]

    x, y, size = torch.randn(50, 4), torch.arange(50) % 3, torch.randn(50)
    dls = DataLoaders([(x, y, size)], [(x, y, size)], target=[Category(), Number()])
    found = Learner(dls, TwoHeads(), metrics=[sk.accuracy_score, sk.r2_score]).validate()
    assert found["accuracy_score"] == pytest.approx(sk.accuracy_score(y, x[:, :3].argmax(1)))
    assert found["r2_score"] == pytest.approx(sk.r2_score(size, x[:, 3]))


def share_too_high(y_true, y_pred):
    return (y_pred > y_true).mean()


@pytest.mark.parametrize("f", [share_too_high, sk.hinge_loss, sk.silhouette_score, sk.make_scorer(sk.f1_score)])
def test_a_function_of_unknown_form_is_refused_before_training(f):
    with pytest.raises(TypeError, match="skm_to_learnkit"):
        Learner(DataLoaders([(torch.randn(4, 2), torch.randn(4))]), nn.Linear(2, 1), metrics=f)


def test_skm_to_learnkit_takes_any_function():
    y, values = torch.arange(50) % 3, torch.randn(50)
    pred = scores_for(y, 3)
    with pytest.raises(TypeError, match="is_class=True for classes"):
        skm_to_learnkit(share_too_high)
    assert skm_to_learnkit(share_too_high, True)(pred, y) == pytest.approx((pred.argmax(1) > y).double().mean())
    assert skm_to_learnkit(share_too_high, is_class=False)(values + 0.1, values) == 1
    assert skm_to_learnkit(sk.mean_absolute_error, is_class=True)(pred, y) == (pred.argmax(1) - y).abs().double().mean()
    expected = sk.fbeta_score(y, pred.argmax(1), beta=2, average="macro")
    assert skm_to_learnkit(sk.fbeta_score, beta=2, average="macro")(pred, y) == expected


@pytest.mark.parametrize("f", [sk.average_precision_score, sk.brier_score_loss])
def test_the_probability_is_that_of_the_positive_label(f):
    y = torch.arange(50) % 2
    pred, metric = scores_for(y, 2), partial(f, pos_label=0)
    assert validate(pred, y, metric)[f.__name__] == pytest.approx(metric(y, pred.double().softmax(1)[:, 0]))


@pytest.mark.parametrize("options", [{"pos_label": "spam"}, {"labels": ["spam"]}])
def test_a_class_name_in_an_option_is_refused(options):
    with pytest.raises(ValueError, match=r"vocab.index\('spam'\)"):
        skm_to_learnkit(sk.f1_score, **options)


def test_class_metrics_follow_the_activation_of_the_loss():
    class Cosine(nn.Linear):
        def activation(self, pred):
            return (5 * super().forward(pred)).softmax(1)

        def forward(self, pred, y):
            return nn.functional.nll_loss(self.activation(pred).log(), y)

    def width(pred, y):
        return pred.shape[1]

    pred, y, loss = torch.randn(50, 8), torch.arange(50) % 3, Cosine(8, 3)
    probs = loss.activation(pred).detach()
    found = validate(pred, y, [accuracy, sk.log_loss, width], loss)
    expected = [sk.accuracy_score(y, probs.argmax(1)), -probs[range(50), y].log().mean().item(), 8]
    assert list(found.values())[1:] == pytest.approx(expected, rel=1e-5)


def test_mistakes_name_the_metric():
    y = torch.arange(50) % 3
    with pytest.raises(ValueError, match=r"(?s)average.*metric f1_score.*partial"):
        validate(scores_for(y, 3), y, sk.f1_score)
    with pytest.raises(ValueError, match="accuracy_score met the target 3"):
        skm_to_learnkit(sk.accuracy_score)(scores_for(y, 3), y + 1)
    assert math.isnan(skm_to_learnkit(sk.r2_score)(torch.full((50,), math.nan), y))


@pytest.mark.parametrize("offset", [0, 1e12])
@pytest.mark.parametrize("shape", [(50,), (50, 3)])
@pytest.mark.parametrize("metric", [R2Score(), sk.r2_score])
def test_r2_is_merged_over_batches_and_ranks(metric, shape, offset, device):
    y = torch.randn(shape, dtype=torch.float64).sort(0).values + offset
    pred = y + torch.randn(shape) / 2
    ranks, states = [Scorer(metric) for _ in range(3)], []
    for i, batch in enumerate(zip(pred.split(7), y.split(7), strict=True)):
        ranks[i % 2].update(*(t.to(device) for t in batch))
    for scorer in ranks[1:]:
        scorer.result(lambda own: states.append(own) or [[None]])
    found = ranks[0].result(lambda own: [own, *states])["r2_score"]
    assert found == pytest.approx(sk.r2_score(y - offset, pred - offset), abs=1e-4 if offset else 1e-12)


def test_r2_of_constant_targets_and_of_one_row():
    y = torch.full((50,), 0.1, dtype=torch.float64)
    assert (R2Score()(y, y), R2Score()(y + 1, y)) == (1, 0)
    assert R2Score()(y[:1], y[:1]).isnan()


@pytest.mark.parametrize("log_input", [True, False])
def test_a_poisson_model_predicts_and_is_scored_on_rates(log_input):
    x, y = torch.rand(50, 1) + 0.5, torch.randint(5, (50,))
    rates, loss_func = x.exp() if log_input else x, nn.PoissonNLLLoss(log_input=log_input)
    metrics = [mae, R2Score(), sk.mean_poisson_deviance]
    learn = Learner(DataLoaders([(x, y)], [(x, y)]), nn.Identity(), loss_func, metrics=metrics)
    expected = [f(y, rates) for f in (sk.mean_absolute_error, sk.r2_score, sk.mean_poisson_deviance)]
    assert list(learn.validate().values())[1:] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(learn.get_preds()[0], rates)
    assert load_learner(learn.export(), nn.Identity()).predict(x[0])[0] == pytest.approx(rates[0].item())


def test_a_function_gets_the_logits_of_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    batch = {"input_ids": torch.randint(9, (12, 5)), "labels": torch.arange(12) % 2}
    logits = model(**batch).logits.detach()
    metrics = {"total": lambda pred, y: pred.sum(), "auc": sk.roc_auc_score}
    found = Learner(DataLoaders([batch], [batch]), model, metrics=metrics).validate()
    assert found["total"] == pytest.approx(logits.sum().item())
    assert found["auc"] == pytest.approx(sk.roc_auc_score(batch["labels"], logits.double().softmax(1)[:, 1]))
