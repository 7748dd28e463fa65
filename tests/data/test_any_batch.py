"""Batches with no target or with several, against plain fp32 torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import Category, DataLoaders, Interpretation, Learner, Normalize, Number, accuracy, load_learner
from tests.any_batch import BOTH, TwoHeads, assert_trains_as_by_hand, close, texts, two_targets
from tests.helpers import at, blobs, mlp


def spread(pred):
    return (pred.std(0) - 1).square().mean() + pred.mean().square()


@BOTH
def test_data_with_no_target_trains_predicts_and_exports(precision):
    x, model = torch.randn(40, 8) * 10 + 50, nn.Linear(8, 3)
    dls = DataLoaders.from_arrays(x, bs=16, normalize=True, shuffle=False)
    train = x[dls.splits[0]]
    normalized = (x - train.mean(0)) / train.std(0, correction=0)
    learn = Learner(dls, model, spread, opt_func=torch.optim.SGD, metrics={"top": lambda pred: pred.max()})
    plain = assert_trains_as_by_hand(learn, precision, normalized[dls.splits[0]].split(16), lambda m, x: spread(m(x)))

    expected = plain(normalized).detach()
    preds, targets = learn.get_preds()
    assert targets is None
    close(preds, expected[dls.splits[1]], precision)
    assert learn.validate()["top"] == pytest.approx(preds.max().item())
    close(learn.get_preds(learn.dls.test_dl(x))[0], expected, precision)
    close(learn.predict(x[3])[0], expected[3], precision)
    close(load_learner(learn.export(), nn.Linear(8, 3)).predict(x[3].tolist())[0], expected[3], precision)
    assert f"{train[0, 0]:.4g}" in texts(dls.show_batch())
    assert {"prediction", "target"} & texts(learn.show_results()) == {"prediction"}


def test_several_inputs_with_no_target_are_all_inputs():
    a, b = torch.randn(20, 4), torch.randn(20, 4)
    pairs = TensorDataset(a, b)
    for dls in DataLoaders.from_arrays((a, b), valid_pct=0), DataLoaders.from_dsets(pairs, n_inp=2):
        learn = Learner(dls, nn.Bilinear(4, 4, 2), spread)
        learn.fit(1)
        expected = learn.model(a, b).detach()
        close(learn.get_preds(DataLoader(pairs, 7))[0], expected)
        close(learn.predict((a[1], b[1]))[0], expected[1])


def test_a_transform_can_make_the_target():
    x, model = torch.randn(20, 4), nn.Linear(4, 4)
    dls = DataLoaders.from_arrays(x, valid_pct=0, shuffle=False)
    dls.train.add_tfm(lambda batch: (batch[0].round(), batch[0]))
    learn = Learner(dls, model, opt_func=torch.optim.SGD)
    assert_trains_as_by_hand(learn, "fp32", [x], lambda m, x: F.mse_loss(m(x.round()), x))


def test_with_no_target_the_largest_losses_are_the_outliers():
    x = torch.randn(20, 4)
    x[7] *= 100
    learn = Learner(DataLoaders([(x,)], [(x,)]), nn.Linear(4, 4), lambda pred: pred.square().mean())
    interp = Interpretation.from_learner(learn)
    assert interp.top_losses(1)[1].tolist() == [7]
    assert any(text.startswith("item 7") for text in texts(interp.plot_top_losses(3)))


def weighted(pred, y, weight):
    return (F.cross_entropy(pred, y, reduction="none") * weight).mean()


MAKERS = {
    "loader": lambda *parts: DataLoaders(*[DataLoader(TensorDataset(*parts), 16)] * 2, n_inp=1),
    "datasets": lambda *parts: DataLoaders.from_dsets(*[TensorDataset(*parts)] * 2, 16, shuffle=False, n_inp=1),
    "arrays": lambda x, *ys: DataLoaders.from_arrays(x, ys, 0, 16, shuffle=False),
    "arrays and n_inp": lambda *parts: DataLoaders.from_arrays(parts, None, 0, 16, shuffle=False, n_inp=1),
}


@BOTH
@pytest.mark.parametrize("maker", MAKERS)
def test_the_parts_after_n_inp_go_to_the_loss(maker, precision):
    (x, y), weight = blobs(48), torch.rand(48)
    learn = Learner(MAKERS[maker](x, y, weight), mlp(norm=False), weighted, torch.optim.SGD, metrics=accuracy)
    data = list(zip(x.split(16), y.split(16), weight.split(16), strict=True))
    plain = assert_trains_as_by_hand(learn, precision, data, lambda m, b: weighted(m(b[0]), *b[1:]))
    scored = learn.dls.test_dl((x, y, weight), with_labels=True)
    preds, targets = learn.get_preds(scored)
    close(preds, plain(x).softmax(1).detach(), precision)
    close(targets, (y, weight))
    assert learn.validate(scored)["accuracy"] == pytest.approx((preds.argmax(1) == y).float().mean().item())
    assert learn.predict(x[0])[0] == preds[0].argmax()


def test_only_inputs_are_normalized():
    ids, y1, y2 = torch.arange(8), torch.randn(8), torch.randn(8)
    dls = DataLoaders([(ids, y1, y2)], n_inp=1, normalize=Normalize(1, 2))
    close(dls.one_batch(), ((ids - 1) / 2, y1, y2))


def test_without_n_inp_only_the_last_part_is_a_target():
    (x, y, z), seen = two_targets(8), []
    note = at(before_batch=lambda run: seen.append((len(run.xb), len(run.yb))))
    Learner(DataLoaders([(x, x, y)]), nn.Bilinear(8, 8, 3), cbs=note).fit(1)

    def both(pred, ys):
        return F.cross_entropy(pred[0], ys[0]) + F.mse_loss(pred[1][:, 0], ys[1])

    nested = [(x, (y, z))]
    learn = Learner(DataLoaders(nested, nested), TwoHeads(), both, metrics=[accuracy, both])
    learn.fit(1, cbs=note)
    assert seen == [(2, 1), (1, 1), (1, 1)]
    raw = tuple(t.detach() for t in learn.model(x))
    close(learn.get_preds(), (raw, (y, z)))
    assert learn.validate() == pytest.approx(
        {"valid_loss": (loss := both(raw, (y, z)).item()), "accuracy": accuracy(raw[0], y).item(), "both": loss}
    )
    for each in learn, load_learner(learn.export(), TwoHeads()):
        assert each.predict(x[0])[0] == (raw[0][0].argmax().item(), pytest.approx(raw[1][0].item(), abs=1e-5))
        close(each.get_preds(each.dls.test_dl(x))[0], raw)


@pytest.mark.parametrize("labels", [("a", "b", "a"), (0, 1, 0), tuple(torch.randn(3, 3))])
def test_a_tuple_with_a_label_for_each_row_is_one_target(labels):
    assert len(DataLoaders.from_arrays(torch.randn(3, 2), labels, valid_pct=0).one_batch()) == 2


X, Y, Z = two_targets(8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DataLoaders.from_arrays(X, (Y, Z[:5])), r"y\[1\] has 5"),
        (lambda: DataLoaders.from_arrays(X, (Y, Z * np.nan)), r"(?s)NaN.*This is y\[1\]"),
        (lambda: DataLoaders.from_arrays(X, Y, n_inp=3), "from 1 to the 2"),
        (lambda: DataLoaders([(X, Y)], n_inp=0), "from 1 up"),
        (lambda: DataLoaders.from_arrays(X, (Y, Z), target=Category()), "needs a list"),
        (lambda: DataLoaders.from_arrays(X, Y, target=[Category(), Number()]), "2 kinds, but the data has 1"),
        (lambda: DataLoaders.from_arrays(X, (Y, Z), target=[Category, Number]), "a kind for each"),
        (lambda: Learner(DataLoaders([(X, Y)], n_inp=3), mlp()).fit(1), "only 2 parts"),
        (lambda: Learner(DataLoaders([{"x": X, "y": Y}], n_inp=1), mlp()).fit(1), "batches that are tuples"),
        (lambda: Learner(DataLoaders.from_arrays(X), mlp()).fit(1), r"loss_func=f\(pred\)"),
        (lambda: Learner(DataLoaders.from_arrays(X), mlp(), spread, metrics=accuracy).fit(1), "no target"),
        (lambda: Learner(DataLoaders.from_arrays(X, (Y, Z)), mlp()).fit(1), "2 heads, but the model returned 1"),
        (lambda: Learner(DataLoaders.from_arrays(X, (Z, Y)), TwoHeads()).fit(1), "loss of head 0"),
        (lambda: Learner(DataLoaders.from_arrays(X, (Y, Z)), TwoHeads(), F.cross_entropy).fit(1), "HeadsLoss"),
        (lambda: Learner(DataLoaders.from_arrays(X, (Y, (Z > 0).float())), TwoHeads()).fit(1), "This is target 1"),
    ],
)
def test_a_mistake_says_what_to_do(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
