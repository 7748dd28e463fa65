import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch._subclasses import FakeTensorMode

from learnkit.metrics import (
    Dice,
    DiceMulti,
    F1Score,
    JaccardCoeffMulti,
    MeanIoU,
    Precision,
    Recall,
    Scorer,
    accuracy,
    accuracy_multi,
    confusion,
    error_rate,
    mae,
    main_output,
    main_target,
    mse,
    rmse,
    top_k_accuracy,
)

SIZES = [16, 1, 30, 13]
N = sum(SIZES)
CLASS_METRICS = [accuracy, error_rate, top_k_accuracy, Precision(), Recall(), F1Score(), Dice(), DiceMulti(), MeanIoU()]


def score(metric, pred, y, **known):
    scorer = Scorer(metric, **known)
    for batch in zip(pred.split(SIZES), y.split(SIZES), strict=True):
        scorer.update(*batch)
    (value,) = scorer.result().values()
    return value


def exactly(value):
    return pytest.approx(value, rel=1e-12)


def references(labels=None):
    yield accuracy, sk.accuracy_score
    yield error_rate, sk.zero_one_loss
    pairs = [(Precision, sk.precision_score), (Recall, sk.recall_score), (F1Score, sk.f1_score)]
    for metric, reference in [*pairs, (DiceMulti, sk.f1_score), (MeanIoU, sk.jaccard_score)]:
        for average in ("macro", "micro", "weighted"):
            yield metric(average=average), partial(reference, average=average, labels=labels, zero_division=0)
    for metric, reference in [*pairs, (Dice, sk.f1_score), (JaccardCoeffMulti, sk.jaccard_score)]:
        yield metric(), partial(reference, average="macro", labels=labels, zero_division=0)


@pytest.mark.parametrize(
    ("shape", "axis"), [((N, 5), 1), ((N, 5, 4, 3), 1), ((N, 7, 5), -1)], ids=["items", "masks", "tokens"]
)
@pytest.mark.parametrize("ignored", [None, 0, 4, 255, -100])
def test_class_metrics_match_scikit_learn(shape, axis, ignored, device):
    pred = torch.randn(shape)
    guess = pred.argmax(axis)
    y = guess.where(torch.rand(guess.shape) < 0.4, torch.randint(5, guess.shape))
    if ignored is not None:
        y[torch.rand(y.shape) < 0.3] = ignored
        y[SIZES[0]] = ignored  # A whole batch.
    kept = y != (-1 if ignored is None else ignored)
    for metric, reference in references([label for label in range(5) if label != ignored]):
        found = score(metric, pred.to(device), y, ignore_index=None if ignored == -100 else ignored)
        assert found == exactly(reference(y[kept], guess[kept])), metric


def test_classes_that_neither_occur_nor_are_predicted_do_not_count():
    pred, y = torch.randn(N, 6) + torch.tensor([0, 0, 0, -99, -99, 0]), torch.randint(4, (N,))
    for metric, reference in references():
        assert score(metric, pred, y) == exactly(reference(y, pred.argmax(1))), metric


@pytest.mark.parametrize("k", [1, 3, 5])
def test_top_k(k):
    pred, y = torch.randn(N, 8), torch.randint(8, (N,))
    assert score(partial(top_k_accuracy, k=k), pred, y) == exactly(sk.top_k_accuracy_score(y, pred, k=k))
    assert top_k_accuracy(pred, y, k=9) == 1


@pytest.mark.parametrize(
    "outputs",
    [lambda z: z, lambda z: z[:, None], lambda z: z.sigmoid()[:, None], lambda z: torch.stack([0 * z, z], 1)],
    ids=["logits", "column", "probabilities", "two scores"],
)
@pytest.mark.parametrize("targets", [torch.Tensor.long, torch.Tensor.bool, lambda y: y.float()[:, None]])
def test_binary_models(outputs, targets):
    z, y = torch.randn(N), torch.randint(2, (N,))
    z[SIZES[0]] = 0.25  # Alone in its batch, this logit could pass for a probability.
    for metric, reference in [
        (accuracy, sk.accuracy_score),
        (Precision(), sk.precision_score),
        (Recall(pos_label=0), partial(sk.recall_score, pos_label=0)),
        (F1Score(), sk.f1_score),
        (Dice(), sk.f1_score),
        (MeanIoU(), partial(sk.jaccard_score, average="macro")),
    ]:
        assert score(metric, outputs(z), targets(y)) == exactly(reference(y, z > 0)), metric


def test_thresholds_and_what_is_known_of_the_loss():
    z, y = torch.rand(N), torch.randint(2, (N,))
    assert score(accuracy, z, y) == exactly(sk.accuracy_score(y, z > 0.5))
    assert score(accuracy, z, y, sigmoid=True) == exactly(sk.accuracy_score(y, z > 0))
    assert score(F1Score(sigmoid=False), z, y, sigmoid=True) == exactly(sk.f1_score(y, z > 0.5))
    assert score(F1Score(thresh=0.6), z, y, sigmoid=True) == exactly(sk.f1_score(y, z.sigmoid() > 0.6))
    assert score(F1Score(thresh=3, sigmoid=False), 9 * z, y) == exactly(sk.f1_score(y, 9 * z > 3))


@pytest.mark.parametrize("mask_shape", [(N, 4, 3), (N, 1, 4, 3)])
def test_masks_from_one_channel(mask_shape):
    pred, y = torch.randn(N, 1, 4, 3), torch.randint(2, mask_shape, dtype=torch.uint8)
    assert score(Dice(), pred, y) == exactly(sk.f1_score(y.flatten(), pred.flatten() > 0))


def test_several_labels_an_item():
    pred, y = torch.randn(N, 4), torch.randint(2, (N, 4)).float()
    assert score(accuracy_multi, pred, y) == exactly(1 - sk.hamming_loss(y, pred > 0))
    assert score(accuracy_multi, pred, y, axis=-1) == exactly(1 - sk.hamming_loss(y, pred > 0))


def test_a_batch_with_as_many_tokens_as_classes_is_read_like_the_others():
    batches = [torch.randn(3, length, 5) for length in (5, 8, 5)]
    scorer = Scorer(accuracy)
    for pred in batches:
        scorer.update(pred, pred.argmax(-1))
    assert scorer.result() == {"accuracy": 1}
    square = torch.randn(N, 5, 5)
    assert score(accuracy, square, square.argmax(1)) == score(accuracy, square, square.argmax(-1), axis=-1) == 1


@pytest.mark.parametrize(
    ("pred_shape", "y_shape"), [((N,), (N,)), ((N, 1), (N,)), ((N,), (N, 1)), ((N, 3), (N, 3)), ((N, 1, 2), (N, 2))]
)
def test_regression_matches_scikit_learn(pred_shape, y_shape, device):
    pred, y = 450_000 * torch.rand(pred_shape), torch.randint(450_000, y_shape)
    flat = y.flatten().double(), pred.flatten().double()
    assert score(mse, pred.to(device), y) == exactly(sk.mean_squared_error(*flat))
    assert score(rmse, pred.to(device), y, ignore_index=3) == exactly(math.sqrt(sk.mean_squared_error(*flat)))
    assert score(mae, pred.to(device), y) == exactly(sk.mean_absolute_error(*flat))


def test_a_model_that_squeezes_a_batch_of_one():
    assert mae(torch.tensor(2.0), torch.tensor([3.0])) == mae(torch.ones(3), torch.zeros(1, 3)) == 1
    assert accuracy(torch.tensor(2.0), torch.tensor([1])) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nothing_is_added_up_in_half(dtype):
    mask = (torch.rand(1, 512, 512) < 0.5).long()
    assert Dice()(torch.stack([1 - mask, mask], 1).to(dtype), mask.to(dtype)) == 1
    scorer = Scorer([mae, lambda pred, y: pred.mean()])
    for _ in range(3000):
        scorer.update(torch.ones(1, dtype=dtype), torch.zeros(1, dtype=dtype))
    assert scorer.result() == {"mae": 1, "metric": 1}
    assert mae(torch.zeros(2, dtype=dtype), torch.tensor([2049.0, 70001.0])) == 36025


def test_empty_cases():
    background = torch.zeros(2, 4, 4, dtype=torch.long)
    assert Dice()(torch.full((2, 1, 4, 4), -3.0), background) == 1
    for metric in CLASS_METRICS:
        assert metric(torch.randn(2, 3, 4, 4), background, ignore_index=0).isnan()
        assert metric(torch.randn(0, 3), background[:0, 0, 0]).isnan()


def test_updates_read_nothing_back_from_the_device():
    with FakeTensorMode():  # Its tensors have no values, so a read, or a shape that depends on values, raises.
        for metrics, pred, y in [
            (CLASS_METRICS, torch.empty(4, 3, 5, 5), torch.empty(4, 5, 5, dtype=torch.uint8)),
            ([*CLASS_METRICS, accuracy_multi, mse, rmse, mae], torch.empty(4, 1), torch.empty(4)),
        ]:
            scorer = Scorer(metrics, ignore_index=2)
            scorer.update(pred, y)
            scorer.update(pred, y)
        with pytest.raises(Exception, match="_local_scalar_dense"):
            scorer.result()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: accuracy(torch.randn(3, 4), torch.tensor([0, 4, 255])), "target 255, which is not the index"),
        (lambda: accuracy(torch.randn(2, 1), torch.tensor([0.3, 1.0])), "target 0.3, which is not the index"),
        (lambda: accuracy(torch.randn(3, 4), torch.ones(3, 4)), "use accuracy_multi"),
        (lambda: accuracy(torch.randn(3, 4), torch.ones(2)), r"\(3, 4\) and \(2,\)"),
        (lambda: accuracy(torch.ones(3).long(), torch.ones(3)), "takes the model's scores"),
        (lambda: accuracy(torch.randn(3, 4), ["a", "b", "c"]), "hold no tensor"),
        (lambda: rmse(torch.randn(3, 2), torch.ones(3)), "one target for each predicted value"),
        (lambda: F1Score(average="binary")(torch.randn(3, 4), torch.ones(3)), "needs two classes"),
        (lambda: F1Score(average="mean"), "takes an average of"),
        (lambda: F1Score(thresh=2), "thresh is a probability"),
        (lambda: top_k_accuracy(torch.randn(3, 4), torch.ones(3), k=0), "at least 1"),
        (lambda: rmse(torch.ones(3), torch.ones(3), ignore_index=1), "ignore_index"),
        (lambda: confusion(torch.randn(3, 4), torch.ones(3), 3), "have 4 classes"),
        (lambda: confusion(torch.tensor([3]), torch.ones(1), 3), "outside 0 to 2"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize("as_indices", [False, True])
@pytest.mark.parametrize("outputs", [3, 4])
def test_confusion(as_indices, outputs, device):
    pred, y = torch.randn(N, outputs, 2, 2), torch.randint(4, (N, 2, 2))
    found = confusion((pred.argmax(1) if as_indices else pred).to(device), y, 4, ignore_index=3)
    assert found.device.type == "cpu" and found.dtype == torch.int64
    assert found.tolist() == sk.confusion_matrix(y[y != 3], pred.argmax(1)[y != 3], labels=range(4)).tolist()


def test_scores_and_targets_are_found_in_containers():
    @dataclass
    class Output:
        hidden: torch.Tensor
        logits: torch.Tensor

    logits, other, y = torch.randn(3, 2), torch.randn(3, 5), torch.ones(3).long()
    for pred in [(None, y, torch.tensor(0.5), logits, other), {"a": other, "logits": logits}, Output(other, logits)]:
        assert main_output(pred) is logits
    assert main_target({"mask": other, "labels": y}) is main_target((y, other)) is y
    with pytest.raises(TypeError, match="no floating-point tensor"):
        main_output((y, None))
