"""Under a custom loss, outputs get a softmax if they are class scores, and stay as they are otherwise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import Category, ClassificationInterpretation, DataLoaders, HeadsLoss, Learner, Number, load_learner
from learnkit.data import Mask, MultiCategory
from tests.helpers import switch


def contrastive(pred, y):
    z = F.normalize(pred)
    log_probs = (z @ z.T / 0.1).log_softmax(1)
    return -log_probs[y[:, None] == y].mean()


def triplet(pred, y):
    distances, same = torch.cdist(pred, pred), y[:, None] == y
    return (distances.where(same, 0).amax(1) - distances.where(~same, 1e3).amin(1) + 1).relu().mean()


class ArcFace(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(4, width))

    def forward(self, pred, y):
        angles = F.linear(F.normalize(pred), F.normalize(self.centres)).clamp(-0.999, 0.999).acos()
        return F.cross_entropy(16 * (angles + 0.3 * F.one_hot(y, 4)).cos(), y)


def focal(pred, y):
    losses = F.cross_entropy(pred, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def with_z_loss(pred, y):
    return F.cross_entropy(pred, y) + 0.01 * pred.logsumexp(1).square().mean()


def one_against_the_rest(pred, y):
    return F.binary_cross_entropy_with_logits(pred, F.one_hot(y, pred.shape[1]).float())


def learner(loss_func, width, vocab="abcd", n_classes=4, **options):
    x, y = torch.randn(80, 5), torch.arange(80) % n_classes
    dls = DataLoaders.from_arrays(x, y, bs=16, valid=range(16), vocab=vocab and list(vocab))
    return Learner(dls, nn.Linear(5, width), loss_func, **options), x[:16]


def raw(learn):
    return learn.get_preds(act=lambda out: out)[0]


@pytest.mark.parametrize("vocab", ["abcd", None])
@pytest.mark.parametrize("width", [16, 4])
@pytest.mark.parametrize("loss", [contrastive, triplet, ArcFace])
def test_embeddings_stay_as_they_are(loss, width, vocab, device):
    loss_func = loss(width) if loss is ArcFace else loss
    learn, x = learner(loss_func, width, vocab, device=device)
    expected = learn.model(x.to(device)).detach().cpu()
    torch.testing.assert_close(learn.get_preds()[0], expected)
    torch.testing.assert_close(learn.predict(x[0]), (expected[0],) * 3)
    torch.testing.assert_close(torch.tensor(learn.predict_df().prediction.tolist()), expected)
    file = learn.export()
    for given in (None, loss_func):
        served = load_learner(file, nn.Linear(5, width), loss_func=given)
        torch.testing.assert_close(served.predict(x[0])[0], expected[0])


@pytest.mark.parametrize(("width", "vocab"), [(4, "abcd"), (4, None), (16, None)])
@pytest.mark.parametrize("loss", [focal, with_z_loss, one_against_the_rest, nn.MultiMarginLoss()])
def test_class_scores_become_probabilities(loss, width, vocab, device):
    learn, x = learner(loss, width, vocab, device=device)
    expected = raw(learn).softmax(1)
    torch.testing.assert_close(learn.get_preds()[0], expected)
    for each in (learn, load_learner(learn.export(), nn.Linear(5, width))):
        _, index, probs = each.predict(x[0])
        torch.testing.assert_close((index, probs), (expected[0].argmax(), expected[0]))


@pytest.mark.parametrize(("loss", "act"), [(contrastive, torch.clone), (focal, nn.Softmax(1))])
def test_in_half_precision_in_inference_mode_and_in_onnx(loss, act, device):
    onnxruntime = pytest.importorskip("onnxruntime")
    learn, x = learner(loss, 4, device=device)
    switch(learn, "fp16").fit(1)
    with torch.inference_mode():
        torch.testing.assert_close(learn.get_preds()[0], expected := act(raw(learn)))
    (found,) = onnxruntime.InferenceSession(learn.export_onnx(precision="fp32")).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("loss", "n_classes", "act"),
    [
        (lambda logit, y: F.binary_cross_entropy_with_logits(logit[:, 0], y.float()), 2, torch.sigmoid),
        (lambda gap, y: (y * gap[:, 0] ** 2 + (1 - y) * (2 - gap[:, 0]).relu() ** 2).mean(), 2, torch.clone),
        (lambda rating, y: (rating[:, 0] - y).square().mean(), 5, torch.clone),
    ],
    ids=["logit", "distance", "rating"],
)
def test_one_output_gets_a_sigmoid_only_if_it_is_a_logit(loss, n_classes, act):
    learn, _ = learner(loss, 1, None, n_classes)
    torch.testing.assert_close(learn.get_preds()[0], act(raw(learn)))


def soft_f1(probs, y):
    probs = probs.reshape(y.shape)
    return 1 - 2 * (probs * y).sum() / (probs.sum() + y.sum() + 1e-8)


def test_data_that_is_sorted_by_class_gets_probabilities():
    dls = DataLoaders.from_arrays(torch.randn(80, 5), torch.arange(80) // 60, bs=16, vocab=["no", "yes"])
    learn = Learner(dls, nn.Linear(5, 1), lambda logit, y: soft_f1(logit.sigmoid(), y))
    torch.testing.assert_close(learn.get_preds()[0], raw(learn).sigmoid())


def test_counts_that_are_mostly_zero_get_no_sigmoid():
    dls = DataLoaders.from_arrays(torch.randn(80, 5), torch.tensor([0] * 15 + [3]).repeat(5), bs=32)
    learn = Learner(dls, nn.Linear(5, 1), lambda pred, y: F.smooth_l1_loss(pred[:, 0], y.float()))
    torch.testing.assert_close(learn.get_preds()[0], raw(learn))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["category", "tags", "mask"])
def test_a_model_that_ends_in_an_activation_gets_no_second_one(kind, precision, device):
    x = torch.randn(40, 2, 4, 4)
    y, target, last, loss = {
        "category": (
            torch.arange(40) % 3,
            Category(["a", "b", "c"]),
            nn.Softmax(1),
            lambda p, y: F.nll_loss(p.log(), y),
        ),
        "tags": ((x[:, 0, 0, :3] > 0).float(), MultiCategory(["a", "b", "c"]), nn.Sigmoid(), soft_f1),
        "mask": ((x[:, 0] > 0).long(), Mask(["off", "on"]), nn.Sigmoid(), soft_f1),
    }[kind]

    def model():
        body = [nn.Conv2d(2, 1, 1), last] if kind == "mask" else [nn.Conv2d(2, 3, 4), last, nn.Flatten()]
        return nn.Sequential(*body)

    dls = DataLoaders.from_arrays(x, y, valid=range(8), bs=8, target=target)
    learn = switch(Learner(dls, model(), loss, device=device), precision)
    torch.testing.assert_close(learn.get_preds()[0], probs := raw(learn))
    file = learn.export()
    for each in (learn, load_learner(file, model()), load_learner(file, model(), loss_func=loss)):
        torch.testing.assert_close(each.predict(x[0])[2], probs[0], atol=2e-3, rtol=0)
    if kind == "mask":
        assert learn.predict(x[0])[0].equal((learn.predict(x[0])[2][0] > 0.5).long())


def test_a_sigmoid_inside_the_model_is_not_its_activation():
    learn, _ = learner(focal, 4)
    learn.model = nn.Sequential(nn.Linear(5, 4), nn.Sigmoid(), nn.Linear(4, 4))
    torch.testing.assert_close(learn.get_preds()[0], raw(learn).softmax(1))


def test_a_mask_under_a_dice_loss_gets_probabilities():
    def dice(pred, y):
        probs, truth = pred.softmax(1), F.one_hot(y, 3).movedim(-1, 1)
        return 1 - ((probs * truth).sum((2, 3)) / (probs + truth).sum((2, 3))).mean()

    dls = DataLoaders.from_arrays(torch.randn(20, 1, 4, 4), torch.randint(3, (20, 4, 4)))
    learn = Learner(dls, nn.Conv2d(1, 3, 1), dice)
    torch.testing.assert_close(learn.get_preds()[0], raw(learn).softmax(1))


@pytest.mark.parametrize(
    "loss",
    [
        HeadsLoss([focal, contrastive, nn.MSELoss()]),
        lambda pred, a, b, c: focal(pred[0], a) + contrastive(pred[1], b) + F.mse_loss(pred[2], c),
    ],
)
def test_each_head_is_told_apart(loss):
    class Heads(nn.Linear):
        def forward(self, x):
            return *super().forward(x).split(4, 1)[:2], x[:, 0]

    x, y = torch.randn(40, 5), torch.arange(40) % 4
    dls = DataLoaders.from_arrays(x, (y, y, x[:, 1]), valid=range(8), target=[Category(), Category(), Number()])
    learn = Learner(dls, Heads(5, 8), loss)
    scores, embeddings, values = raw(learn)
    torch.testing.assert_close(learn.get_preds()[0], (scores.softmax(1), embeddings, values))
    probs = load_learner(learn.export(), Heads(5, 8)).predict(x[0])[2]
    torch.testing.assert_close(probs, (scores[0].softmax(0), embeddings[0], values[0]))


def test_finding_out_leaves_no_trace():
    class Noisy(ArcFace):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, pred, y):
            self.calls += 1
            return super().forward(F.dropout(pred), y)

    learn, _ = learner(loss := Noisy(), 16)
    before = torch.get_rng_state()
    assert learn.get_preds()[0].min() < 0
    assert (loss.calls, loss.centres.grad, learn.model.training) == (0, None, True)
    assert torch.get_rng_state().equal(before)


def test_a_loss_that_names_its_activation_is_decoded():
    class Classifying(ArcFace):
        def activation(self, pred):
            return F.linear(F.normalize(pred), F.normalize(self.centres)).mul(16).softmax(1)

    with pytest.raises(ValueError, match=r"needs class scores.*activation"):
        ClassificationInterpretation(learner(ArcFace(), 16)[0])
    learn, x = learner(Classifying(), 16)
    assert learn.predict(x[0])[0] == "abcd"[learn.loss_func.activation(raw(learn))[0].argmax()]
    assert not learn.predict(x[0])[2].requires_grad
    assert ClassificationInterpretation(learn).confusion_matrix().sum() == 16


def test_a_loss_that_cannot_be_tried_is_mentioned_once(capsys):
    learn, _ = learner(lambda pred, y, temperature: focal(pred / temperature, y), 4)
    for _ in range(2):
        torch.testing.assert_close(learn.get_preds()[0], raw(learn).softmax(1))
    assert capsys.readouterr().out.count("taken as class scores") == 1


@pytest.mark.parametrize(("loss", "width", "act"), [(contrastive, 16, torch.clone), (focal, 4, nn.Softmax(1))])
@pytest.mark.parametrize("where", ["model", "step"])
def test_under_a_hidden_loss_the_outputs_must_fit_the_vocabulary(where, loss, width, act):
    class WithOwnLoss(nn.Linear):
        def forward(self, x, y=None):
            pred = super().forward(x)
            return pred if y is None else (loss(pred, y), pred)

    learn, x = learner(None, width)
    if where == "model":
        learn.model = WithOwnLoss(5, width)
    else:
        learn.step = lambda run: run.update(loss(run.forward(), *run.yb))
    learn.fit(1)
    expected = act(learn.model(x).detach())
    torch.testing.assert_close(learn.get_preds()[0], expected)
    torch.testing.assert_close(load_learner(learn.export(), type(learn.model)(5, width)).predict(x[0])[2], expected[0])
