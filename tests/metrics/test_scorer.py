import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from sklearn import metrics as sk

from learnkit.metrics import CohenKappa, F1Score, RocAuc, Scorer, accuracy, kept_batches, rmse, top_k_accuracy

SIZES = [16, 1, 30, 13]
N = sum(SIZES)
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Metric `Spearman")


def batches(pred, y):
    return list(zip(pred.split(SIZES), y.split(SIZES), strict=True))


def fed(metrics, batches):
    scorer = Scorer(metrics)
    for batch in batches:
        scorer.update(*batch)
    return scorer


def on_ranks(metrics, shares):
    """The result of each rank, with the states sent as bytes."""
    scorers, sent = [fed(metrics, share) for share in shares], []

    def send(state):
        sent.append(pickle.dumps(state))
        raise InterruptedError  # Where a rank would wait for the others.

    for scorer in scorers:
        with pytest.raises(InterruptedError):
            scorer.result(send)
    return [scorer.result(lambda own: [pickle.loads(state) for state in sent]) for scorer in scorers]


def auc(pred, y):
    return sk.roc_auc_score(y, pred[:, 1])


def median_error(pred, y):
    return (pred - y).abs().median()


class Largest(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("largest", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, pred, y):
        self.largest = self.largest.maximum((pred - y).abs().max())

    def compute(self):
        return self.largest


def test_a_plain_function_sees_the_whole_epoch(device):
    pred, y = torch.randn(N, 2), torch.randint(2, (N,))
    scorer = fed([auc, F.cross_entropy], batches(pred.to(device).requires_grad_(), y.to(device)))
    assert scorer.result() == {"auc": auc(pred.detach(), y), "cross_entropy": F.cross_entropy(pred, y).item()}


@pytest.mark.parametrize(
    "f",
    [
        lambda pred, y: (pred - y).abs().mean(),
        lambda pred, y: pred.mul_(2).sub(other=2 * y).abs().mean() / 2,
        F.l1_loss,
        lambda pred, y: (pred.squeeze(1) - y).abs().mean(),
        lambda pred, y: (pred - y.type_as(pred)[:, None]).abs().mean(),
        lambda pred, y: (pred[:, :1].view_as(y) - y).abs().mean(),
        lambda pred, y: sk.mean_absolute_error(y, pred),
    ],
)
def test_a_column_never_broadcasts_against_flat_targets(f):
    pred, y = torch.randn(N, 1), torch.randn(N)
    assert fed({"f": f}, batches(pred, y)).result() == {"f": pytest.approx(sk.mean_absolute_error(y, pred))}


def test_flat_outputs_and_one_channel_masks_never_broadcast():
    for pred, y in [(torch.randn(N), torch.randn(N, 1)), (torch.randn(N, 1, 3, 3), torch.randn(N, 3, 3))]:
        assert fed(median_error, batches(pred, y)).result() == {
            "median_error": median_error(pred.squeeze(), y.squeeze())
        }


def test_a_function_of_all_pairs_gets_flat_predictions():
    def concordant(pred, y):
        return ((pred[:, None] > pred) & (y[:, None] > y)).sum()

    pred, y = torch.randn(N, 1), torch.randn(N)
    assert fed(concordant, batches(pred, y)).result() == {"concordant": concordant(pred[:, 0], y)}


def test_functions_get_the_models_containers():
    def f(pred, y):
        assert pred["extra"] is None and isinstance(y, tuple)
        return pred["loss"] + pred["logits"].sum() + y[1].sum()

    parts = [
        ({"loss": torch.tensor(loss), "logits": torch.ones(n, 2), "extra": None}, (torch.zeros(n), torch.ones(n)))
        for loss, n in [(1.0, 3), (5.0, 1)]
    ]
    assert fed(f, parts).result() == {"f": 2 + 8 + 4}


def test_neither_a_reused_buffer_nor_another_function_changes_what_is_kept():
    scorer, buffer = Scorer({"a": lambda pred, y: pred.zero_().sum(), "b": lambda pred, y: pred.sum()}), torch.ones(2)
    for _ in range(2):
        scorer.update(buffer.mul_(2), buffer)
    assert scorer.result() == scorer.result() == {"a": 0, "b": 12}


@pytest.mark.parametrize("cause", ["differ in shape", "more than 0.001 MB", "cannot be concatenated"])
def test_batches_that_cannot_be_kept_are_averaged_by_rows_with_one_warning(cause, monkeypatch):
    def mean(pred, y):
        return pred.mean()

    monkeypatch.setattr(kept_batches, "LIMIT_MB", 0.001 if "MB" in cause else 256)
    parts = [
        (torch.full((n, n if "shape" in cause else 10), float(n)), ["a"] * n if "cannot" in cause else torch.ones(n))
        for n in SIZES
    ]
    with pytest.warns(UserWarning, match=f"mean: averaged over chunks.*{cause}"):
        assert fed(mean, parts).result() == {"mean": pytest.approx(sum(n * n for n in SIZES) / N)}
    fed(mean, parts).result()


def test_torchmetrics_objects(device):
    pred, y = torch.randn(N, 3), torch.randint(3, (N,))
    used = tm.CohenKappa("multiclass", num_classes=3)
    used.update(y[:5], y[:5])
    collection = tm.MetricCollection({"f1": tm.F1Score("multiclass", num_classes=3, average="macro")}, prefix="val_")
    parts = [({"logits": pred.to(device)}, y) for pred, y in batches(pred, y)]
    expected = {
        "multiclass_cohen_kappa": sk.cohen_kappa_score(y, pred.argmax(1)),
        "val_f1": sk.f1_score(y, pred.argmax(1), average="macro"),
    }
    for _ in range(2):
        assert fed([used, collection], parts).result() == pytest.approx(expected, abs=1e-6)
    assert used.compute() == 1


@pytest.mark.parametrize("shares", [[[0, 1], [2, 3]], [[3], [0, 2], [1]], [[], [0, 1, 2, 3]], [[0], [], [1, 2, 3]]])
def test_every_rank_gets_the_result_of_one_process(shares):
    pred, y = torch.randn(N, 1), torch.randint(2, (N,))
    classes = [accuracy, F1Score(), tm.AUROC("binary"), tm.Precision("binary")]
    numbers = [rmse, median_error, tm.R2Score(), tm.PearsonCorrCoef(), tm.SpearmanCorrCoef(), Largest()]
    numbers.append(2 * tm.MeanAbsoluteError())
    for metrics, parts in [(classes, batches(pred.sigmoid(), y)), (numbers, batches(pred, y + pred[:, 0] / 2))]:
        alone = fed(metrics, parts).result()
        for result in on_ranks(metrics, [[parts[i] for i in share] for share in shares]):
            assert result == pytest.approx(alone, abs=1e-5)


def test_five_items_on_two_ranks():
    pred, y = torch.eye(5), torch.tensor([1, 1, 2, 3, 4])
    assert on_ranks(accuracy, [[(pred[rank::2], y[rank::2])] for rank in (0, 1)]) == [{"accuracy": 0.8}] * 2


def test_no_batches_give_nan_and_no_metrics_nothing():
    assert [math.isnan(value) for value in Scorer([accuracy, auc, Largest()]).result().values()] == [True] * 3
    assert fed((), [(None, None)]).result() == Scorer(None).result() == {}


def test_names():
    def time(pred, y):
        return 0

    top = [partial(top_k_accuracy, k=k) for k in (2, 5)]
    metrics = [F1Score, *top, {"accuracy": rmse}, accuracy, lambda *_: 0, lambda *_: 0, time, torch.nn.MSELoss()]
    assert " ".join(Scorer(metrics).names) == (
        "f1_score top_k_accuracy_2 top_k_accuracy accuracy accuracy_2 metric metric_2 time_2 mse_loss"
    )


def test_a_metric_with_several_values_gives_a_column_for_each():
    pred, y = torch.randn(N, 3), torch.randint(3, (N,))
    metrics = {
        "recall": tm.Recall("multiclass", num_classes=3, average=None),
        "f1": lambda pred, y: sk.f1_score(y, pred.argmax(1), average=None),
        "logit": lambda pred, y: {"low": pred.min(), "high": pred.max()},
    }
    truth = [*sk.recall_score(y, pred.argmax(1), average=None), *metrics["f1"](pred, y), pred.min(), pred.max()]
    names = ["recall_a", "recall_b", "recall_c", "f1_a", "f1_b", "f1_c", "logit_low", "logit_high"]
    scorer = fed(metrics, batches(pred, y))
    assert scorer.result(vocab="abc") == pytest.approx(dict(zip(names, map(float, truth), strict=True)))
    assert list(scorer.result())[:3] == ["recall_0", "recall_1", "recall_2"]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="'accuracy' is not a metric"):
        Scorer(["accuracy"])
    pred, y = torch.randn(4, 3), torch.ones(4).long()
    for metric in (lambda pred, y: pred[:3], tm.ConfusionMatrix("multiclass", num_classes=3)):
        with pytest.raises(TypeError, match=r"mine must return one number, .* values of shape \(3, 3\)"):
            fed({"mine": metric}, [(pred, y)]).result()
    with pytest.raises(ValueError, match="the same classes"):
        fed(F1Score(), [(pred, y), (pred[:, :2], y)])


@pytest.mark.parametrize("label", [3, -1, 255])
@pytest.mark.parametrize(
    "metric",
    [accuracy, top_k_accuracy, F1Score(), CohenKappa(), RocAuc(), tm.Accuracy("multiclass", num_classes=3, top_k=2)],
)
def test_a_label_with_no_class_is_named_at_the_end_of_the_pass(metric, label, device):
    pred, y = torch.randn(N, 3), torch.randint(2, (N,))
    pred[3], y[20] = math.nan, label
    scorer = fed(metric, batches(pred.to(device), y.to(device)))
    with pytest.raises(ValueError, match=f"the target {label}, which is not the index"):
        scorer.result()
