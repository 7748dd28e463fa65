"""Batches, models and losses as people have them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, accuracy
from tests.helpers import batches, blobs, exact_state, mlp, switch

BOTH = pytest.mark.parametrize("precision", ["fp32", "fp16"])


class ByName(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class Whole(nn.Linear):
    def forward(self, batch):
        return super().forward(torch.cat([batch["left"], batch["right"]], 1))


class ModelLoss(nn.Linear):
    def forward(self, left, right, labels=None):
        logits = super().forward(torch.cat([left, right], 1))
        return {"logits": logits, "loss": None if labels is None else F.cross_entropy(logits, labels)}


def halves(x):
    return {"right": x[:, 4:], "left": x[:, :4]}


FORMS = {
    "several inputs": (ByName, lambda x, y: (x[:, :4], x[:, 4:], y)),
    "dict by keyword": (ByName, lambda x, y: {**halves(x), "id": y, "label": y}),
    "dict and target": (ByName, lambda x, y: (halves(x), y)),
    "dict whole": (Whole, lambda x, y: {**halves(x), "y": y}),
    "dict of one input": (nn.Linear, lambda x, y: {"image": x, "target": y}),
    "own loss": (ModelLoss, lambda x, y: {**halves(x), "labels": y}),
}


@BOTH
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_batch_trains_as_the_plain_one_does(form, precision):
    kind, shape = FORMS[form]
    data, plain, model = batches(*blobs()), nn.Linear(8, 3), kind(8, 3)
    model.load_state_dict(plain.state_dict())
    results = []
    for net, each in ((plain, data), (model, [shape(x, y) for x, y in data])):
        learn = switch(Learner(DataLoaders(each, each), net, metrics=accuracy), precision)
        learn.fit(2, 0.05)
        results.append((exact_state(learn), learn.validate(), learn.get_preds()))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


LOSSES = {
    "default": None,
    "module": nn.MSELoss(),
    "function": F.mse_loss,
    "by hand": lambda pred, y: ((pred - y) ** 2).mean(),
    "reversed": lambda pred, y: (y - pred).square().mean(),
    "wrapped": lambda pred, y: F.mse_loss(pred * 1, y * 1),
    "casts": lambda pred, y: ((pred - y.type_as(pred)) ** 2).mean(),
    "squeezes": lambda pred, y: ((pred.squeeze(1) - y) ** 2).mean(),
    "unsqueezes": lambda pred, y: ((pred - y[:, None]) ** 2).mean(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LOSSES)
def test_a_column_of_predictions_never_broadcasts_against_the_targets(name):
    x, model = torch.randn(17, 8), nn.Linear(8, 1)
    y = x[:, 0] * 3
    expected = (model(x)[:, 0] - y).square().mean().item()
    learn = Learner(DataLoaders(batches(x, y), batches(x, y)), model, LOSSES[name])
    assert learn.validate()["valid_loss"] == pytest.approx(expected)


def test_a_column_of_class_numbers_suits_torchs_loss():
    (x, y), model = blobs(), mlp(norm=False)
    expected = F.cross_entropy(model(x), y).item()
    data = batches(x, y[:, None].int())
    assert Learner(DataLoaders(data, data), model, nn.CrossEntropyLoss()).validate()["valid_loss"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("change", "loss_func", "message"),
    [
        (lambda x, y: (x, y.float()), nn.MSELoss(), r"shape \(16, 3\) and the targets \(16,\)"),
        (lambda x, y: (x, y.float()), nn.CrossEntropyLoss(), r"y.long\(\)"),
        (lambda x, y: (x, y), nn.CrossEntropyLoss(reduction="none"), "one number"),
        (lambda x, y: (x.long(), y), None, "Make any others floats"),
    ],
)
@BOTH
def test_a_mismatch_says_what_to_do(change, loss_func, message, precision):
    learn = Learner(DataLoaders([change(*blobs(16))]), mlp(), loss_func)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        switch(learn, precision).fit(1)


def test_the_validation_loss_is_the_whole_sets_however_it_is_batched():
    (x, y), model = blobs(50), mlp(norm=False)
    y[:20], y[33] = -100, -100
    loss_func = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]))
    expected = loss_func(model(x), y).item()
    learn = Learner(DataLoaders(batches(x, y), batches(x, y)), model, loss_func)
    assert learn.validate()["valid_loss"] == pytest.approx(expected)


def test_batches_of_different_lengths_come_back_item_by_item():
    data = [(x, x) for x in (torch.randint(5, (2, 3)), torch.randint(5, (3, 7)))]
    preds, targets = Learner(DataLoaders(data, data), nn.Embedding(5, 5)).get_preds()
    assert [tuple(p.shape) for p in preds] == [(3, 5)] * 2 + [(7, 5)] * 3
    assert torch.equal(targets[4].cpu(), data[1][1][2])


@BOTH
def test_torchmetrics(precision):
    from torchmetrics.classification import MulticlassAccuracy

    data = batches(*blobs(), 20)
    learn = Learner(DataLoaders(data, data), mlp(), metrics=[accuracy, MulticlassAccuracy(3, average="micro")])
    switch(learn, precision).fit(2, 1e-2)
    assert all(row["multiclass_accuracy"] == pytest.approx(row["accuracy"]) for row in learn.recorder.history)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("part", ["all", "body"])
def test_torchscript_modules_train(part):
    data, model = batches(*blobs()), mlp(norm=False)
    scripted = copy.deepcopy(model)
    scripted = (
        torch.jit.script(scripted) if part == "all" else nn.Sequential(torch.jit.script(scripted[0]), scripted[1])
    )
    full, half = (Learner(DataLoaders(data), net, opt_func=torch.optim.SGD) for net in (model, scripted))
    full.fit(1, 0.1)
    half.to_fp16().fit(1, 0.1)
    torch.testing.assert_close(exact_state(half), exact_state(full), atol=2e-3, rtol=0)


def test_rows_that_a_loss_picks_out_are_still_paired():
    x, y, model = torch.randn(16, 8), torch.randn(16), nn.Linear(8, 1)
    learn = Learner(DataLoaders([(x, y)], [(x, y)]), model, lambda pred, y: (pred[y > 0] - y[y > 0]).square().mean())
    assert learn.validate()["valid_loss"] == pytest.approx(F.mse_loss(model(x)[y > 0, 0], y[y > 0]).item())


PAIRWISE = {
    "ranking": lambda pred, y: (F.softplus(pred.T - pred) * (y[:, None] > y[None, :])).mean(),
    "survival": lambda pred, y: ((pred.exp() * (y[:, None] >= y)).sum(0).log() - pred[:, 0]).mean(),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_loss_that_means_to_broadcast_still_does(name):
    x, y, model = torch.randn(16, 8), torch.randn(16), nn.Linear(8, 1)
    expected = PAIRWISE[name](model(x), y).item()
    assert Learner(DataLoaders([(x, y)], [(x, y)]), model, PAIRWISE[name]).validate()["valid_loss"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("n", [7, 8])
def test_a_detectors_lists_come_back_with_an_entry_for_each_image(n):
    class Detector(nn.Linear):
        def forward(self, images):
            return [{"boxes": super(Detector, self).forward(image[0])} for image in images]

    images = [torch.randn(1, i + 1, 4) for i in range(n)]
    data = [(images[i : i + 4], [{"id": torch.tensor([j])} for j in range(n)][i : i + 4]) for i in (0, 4)]
    preds, targets = Learner(DataLoaders(data, data), Detector(4, 4), lambda pred, y: 0).get_preds()
    assert [len(pred["boxes"]) for pred in preds] == [int(target["id"]) + 1 for target in targets] == [*range(1, n + 1)]


def test_outputs_that_cannot_be_joined_come_back_batch_by_batch():
    class Uncertain(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(mean := super().forward(x), 1), mean

    data = batches(*blobs(40))
    (normals, means), _ = Learner(DataLoaders(data, data), Uncertain(8, 1), lambda pred, y: 0).get_preds()
    assert torch.equal(torch.cat([normal.loc.cpu() for normal in normals]), means)


def test_a_learner_on_dict_batches_can_be_copied():
    data = [FORMS["own loss"][1](x, y) for x, y in batches(*blobs())]
    learn = Learner(DataLoaders(data, data), ModelLoss(8, 3)).to_fp16()
    learn.fit(1)
    assert copy.deepcopy(learn).validate() == learn.validate()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_torchscript_model_can_be_pinned():
    x, model = torch.full((8, 4), 170.0), nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU())
    nn.init.constant_(model[0].weight, 100)
    learn = Learner(DataLoaders([(x, x)], [(x, x)]), torch.jit.script(model), F.mse_loss).to_fp16()
    assert (learn.get_preds(learn.dls.test_dl(x))[0] == 68_000).all()


def test_a_models_own_nan_loss_is_not_taken_for_divergence():
    x, y = blobs(16)
    learn = Learner(DataLoaders([{**halves(x), "labels": torch.full_like(y, -100)}] * 3), ModelLoss(8, 3)).to_fp16()
    with pytest.raises(FloatingPointError, match="no counted target"):
        learn.fit(1)
