"""Models that work out their own loss, and losses with named parts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Interpretation, Learner, accuracy, load_learner
from learnkit.callbacks import GradientAccumulation
from learnkit.engine.calls.loss_call import compute_loss, loss_and_parts
from tests.any_batch import BOTH, assert_trains_as_by_hand, close, language_model, padded
from tests.helpers import batches, blobs, switch

X, Y = blobs(48)


def terms(scores, y):
    return F.cross_entropy(scores, y, label_smoothing=0.3), scores.square().mean()


class Scored(nn.Linear):
    def __init__(self, pack):
        super().__init__(8, 3)
        self.pack = pack

    def forward(self, x, y=None):
        scores = super().forward(x)
        return scores if y is None else self.pack(scores, *terms(scores, y))


PACKS = {
    "a number": (lambda scores, a, b: a + b, []),
    "a tuple": (lambda scores, a, b: (scores, a + b), []),
    "a total and a part": (lambda scores, a, b: {"logits": scores, "kl": b, "loss": a + b}, ["kl"]),
    "parts": (lambda scores, a, b: {"fit": a, "kl": b}, ["fit", "kl"]),
}


@BOTH
@pytest.mark.parametrize("form", PACKS)
def test_a_model_that_takes_its_target_gives_the_loss(form, precision):
    (pack, names), data = PACKS[form], batches(X, Y)
    learn = Learner(DataLoaders(data, data), Scored(pack), opt_func=torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, data, lambda m, b: sum(terms(m(b[0]), b[1])))
    assert list(loss_and_parts(learn.loss_func, plain(X, Y), (Y,))[1]) == names
    for each in learn, load_learner(learn.export(), Scored(pack)):
        assert each.validate(data)["valid_loss"] == pytest.approx(sum(terms(plain(X), Y)).item(), 1e-2)
        close(each.get_preds(data)[0], plain(X).softmax(1).detach(), precision)
        assert each.predict(X[0])[0] == plain(X[0]).argmax()


def test_metrics_need_the_scores_beside_the_loss():
    dls = DataLoaders([(X, Y)], [(X, Y)])
    learn = Learner(dls, Scored(PACKS["a tuple"][0]), metrics=accuracy)
    assert learn.validate()["accuracy"] == accuracy(learn.model(X), Y)
    with pytest.raises(ValueError, match="returned only a loss"):
        Learner(dls, Scored(PACKS["parts"][0]), metrics=accuracy).validate()


def test_a_target_is_handed_over_only_for_a_loss_or_if_it_is_required():
    class Margin(nn.Linear):
        def forward(self, x, labels):
            return super().forward(x) - F.one_hot(labels, 3)

    dls, optional, required = DataLoaders([(X, Y)], [(X, Y)]), Scored(lambda scores, a, b: scores * 0), Margin(8, 3)
    assert Learner(dls, optional).validate()["valid_loss"] == pytest.approx(F.cross_entropy(optional(X), Y).item())
    learn = Learner(dls, required)
    assert learn.validate()["valid_loss"] == pytest.approx(F.cross_entropy(required(X, Y), Y).item())
    with pytest.raises(TypeError, match="a default of None"):
        learn.predict(X[0])


class AutoEncoder(nn.Linear):
    def forward(self, x):
        made = super().forward(x)
        return {"made": made, "error": F.mse_loss(made, x), "size": made.abs().mean()}


@BOTH
def test_a_model_with_no_target_gives_the_loss(precision):
    dls = DataLoaders.from_arrays(X, valid_pct=0, bs=16, shuffle=False)
    learn = Learner(dls, AutoEncoder(8, 8), opt_func=torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, X.split(16), lambda m, x: m(x)["error"] + m(x)["size"])
    for each in learn, load_learner(learn.export(), AutoEncoder(8, 8)):
        close(each.get_preds(each.dls.test_dl(X))[0], plain(X)["made"].detach(), precision)


def test_a_batchs_loss_is_not_passed_off_as_predictions():
    class OnlyLoss(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    learn = Learner(DataLoaders.from_arrays(X), OnlyLoss(8, 2))
    learn.fit(1)
    with pytest.raises(ValueError, match="returns only its loss"):
        learn.get_preds()


@BOTH
@pytest.mark.parametrize("total", [False, True])
def test_a_loss_func_may_return_a_dict(total, precision):
    def loss_func(pred, y):
        a, b = terms(pred, y)
        return {"fit": a, "size": b[None]} | ({"loss": a + b / 2, "beta": 0.5} if total else {})

    def by_hand(model, batch):
        a, b = terms(model(batch[0]), batch[1])
        return a + b / (1 + total)

    learn = Learner(DataLoaders(batches(X, Y)), nn.Linear(8, 3), loss_func, torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, batches(X, Y), by_hand)
    loss, parts = loss_and_parts(loss_func, plain(X), (Y,))
    close((loss, compute_loss(loss_func, plain(X), (Y,))), (by_hand(plain, (X, Y)),) * 2)
    assert list(parts) == ["fit", "size", "beta"][: 2 + total]
    assert all(part.shape == () and not part.requires_grad for part in parts.values())


def test_a_part_that_is_not_one_number_is_named():
    with pytest.raises(TypeError, match=r"its 'kl' is a tensor of shape \(48,\)"):
        Learner(DataLoaders([(X, Y)]), nn.Linear(8, 3), lambda pred, y: {"a": pred.sum(), "kl": pred.sum(1)}).fit(1)


@pytest.mark.parametrize("batch", [(X,), (X, Y), {"x": X}, {"x": X, "labels": Y}])
@BOTH
def test_a_model_with_no_forward_is_never_called(batch, precision):
    model = nn.ModuleDict({"generator": nn.Linear(2, 8), "critic": nn.Linear(8, 1)})
    model.register_forward_pre_hook(lambda *args: pytest.fail("It was called."))
    learn = switch(Learner(DataLoaders([batch]), model), precision)
    objective = learn.new_loop(loss=False).objective
    assert (objective.known_loss is None) == (len(batch) == 1) == (objective.known_target.kind == "raw")
    assert [row["layer"] for row in learn.summary().layers] == ["generator", "critic"]


def detector():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    return RetinaNet(backbone, 2, min_size=32, max_size=48, anchor_generator=anchors, score_thresh=0.0)


def detection_batch(counts):
    images = [torch.rand(3, 32, 32 + 4 * i) for i in range(len(counts))]
    boxes = [torch.tensor([[2.0, 2, 14, 14]]) + 5 * torch.arange(n)[:, None] for n in counts]
    return images, [{"boxes": each, "labels": torch.ones(len(each), dtype=torch.int64)} for each in boxes]


@pytest.mark.filterwarnings("ignore:.*lacks the preprocessing")
@BOTH
def test_a_torchvision_detector_trains_validates_and_predicts(precision):
    data = [detection_batch([3, 1]), detection_batch([1, 2, 2])]
    as_tuples = [tuple(map(tuple, data[0]))] * 2  # As torchvision's own collate_fn makes them.
    metrics = {"images": lambda found, targets: len([each["boxes"] for each in found])}
    learn = Learner(DataLoaders(data, data), detector(), opt_func=torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, data, lambda m, b: sum(m(*b).values()), lr=0.01)
    plain.train().backbone.eval()
    losses = [sum(plain(*batch).values()).item() for batch in data]
    assert learn.recorder.history[0]["valid_loss"] == pytest.approx((2 * losses[0] + 3 * losses[1]) / 5, 1e-2)
    assert not any(module.training for module in learn.model.modules())
    learn.metrics = metrics
    assert learn.validate(data[1:])["images"] == 3
    assert list(map(len, learn.get_preds(as_tuples))) == [4, 4]
    found, targets = learn.get_preds()
    assert len(found) == len(targets) == len(Interpretation.from_learner(learn).losses) == 5
    close(found[0]["scores"][:3], plain.eval()(data[0][0])[0]["scores"][:3].detach(), precision)
    assert learn.summary().layers and learn.export().exists()
    assert len(learn.show_results(1).axes[0].patches) == 3


@BOTH
@pytest.mark.parametrize("kind", ["causal", "masked", "encoder-decoder"])
@pytest.mark.parametrize("bs", [1, 2])
def test_accumulating_a_language_models_own_loss_gives_the_big_batchs_step(kind, bs, precision):
    rows = [torch.randint(2, 20, (n,)) for n in (3, 2, 7, 16)]
    data, whole, model = [padded(rows[i : i + bs]) for i in range(0, 4, bs)], padded(rows), language_model(kind)
    learn = Learner(DataLoaders(data, data), model, opt_func=torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, [whole], lambda m, b: m(**b).loss, cbs=GradientAccumulation(4))
    expected = pytest.approx(plain(**whole).loss.item(), 1e-5 if precision == "fp32" else 1e-3)
    assert learn.recorder.history[0]["valid_loss"] == expected
    assert load_learner(learn.export(), language_model(kind)).validate(data)["valid_loss"] == expected


def test_finding_out_about_a_models_loss_leaves_no_trace():
    class Causal(nn.Embedding):
        calls = 0

        def forward(self, ids, targets=None):
            self.calls += 1
            scores = F.dropout(super().forward(ids), 0.5, self.training)
            return F.cross_entropy(scores[:, :-1].flatten(0, 1), targets[:, 1:].flatten())

    data, model = [(ids, ids) for ids in (torch.randint(9, (1, n)) for n in (3, 2, 7, 16))], Causal(9, 9)
    plain, state = copy.deepcopy(model).eval(), torch.get_rng_state()
    expected = sum(plain(*batch).item() * (batch[0].numel() - 1) for batch in data) / 24
    assert Learner(DataLoaders(data, data), model).validate()["valid_loss"] == pytest.approx(expected)
    assert model.calls == 4 and model.training and torch.equal(state, torch.get_rng_state())
