"""Models with several heads: each is trained, scored, activated, decoded, drawn and saved."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import (
    Category,
    CheckpointError,
    ClassificationInterpretation,
    DataLoaders,
    ExportError,
    HeadsLoss,
    Learner,
    Mask,
    MultiCategory,
    Number,
    SegmentationInterpretation,
    accuracy,
    load_learner,
    mae,
    on_head,
)
from learnkit.callbacks import Checkpoint, CutMix, MixUp
from learnkit.engine.calls.loss_call import loss_and_parts
from tests.any_batch import (
    BOTH,
    NAMES,
    MaskAndLabel,
    TwoHeads,
    assert_trains_as_by_hand,
    close,
    scenes,
    texts,
    two_targets,
)
from tests.helpers import assert_same_bits, at, exact_state, switch, throw

X, Y, Z = two_targets()
WORDS = [NAMES[i] for i in Y]
SIZES = ["big" if z > 0 else "small" for z in Z]
BATCHES = list(zip(X.split(16), Y.split(16), Z.split(16), strict=True))
KINDS = {"animal": Category(NAMES), "size": Number()}


def summed(pred, y, z):
    return F.cross_entropy(pred[0], y) + F.mse_loss(pred[1][:, 0], z)


def datasets(items):
    return DataLoaders.from_dsets(items, items, 16, shuffle=False, target=KINDS)


DATA = {
    "arrays": lambda: DataLoaders.from_arrays(X.numpy(), (WORDS, Z.numpy()), 0, 16, shuffle=False),
    "items": lambda: datasets(list(zip(X, WORDS, Z, strict=True))),
    "nested items": lambda: datasets([(x, (word, z)) for x, word, z in zip(X, WORDS, Z, strict=True)]),
    "batches": lambda: DataLoaders(BATCHES, n_inp=1, vocab=NAMES),
    "nested batches": lambda: DataLoaders([(x, (y, z)) for x, y, z in BATCHES], vocab=NAMES),
}


@BOTH
@pytest.mark.parametrize("data", DATA)
def test_two_heads_train_on_the_sum_and_are_each_decoded(data, precision):
    learn = Learner(DATA[data](), TwoHeads(), opt_func=torch.optim.SGD)
    plain = assert_trains_as_by_hand(learn, precision, BATCHES, lambda m, b: summed(m(b[0]), *b[1:]))
    scores, sizes = (t.detach() for t in plain(X))
    assert list(learn.target) == list(KINDS.values())

    for each in learn, load_learner(learn.export(), TwoHeads()):
        (word, size), (index, _), probs = each.predict(X[5])
        assert word == NAMES[index] == NAMES[scores[5].argmax()] and isinstance(size, float)
        close(probs, (scores[5].softmax(0), sizes[5]), precision)
        close(each.get_preds(each.dls.test_dl(X))[0], (scores.softmax(1), sizes), precision)
        flat = list(zip(X, WORDS, Z, strict=True))
        for items in (X, (WORDS, Z)), (X, WORDS, Z), flat, [(x, (word, z)) for x, word, z in flat]:
            labelled = each.dls.test_dl(items, with_labels=True)
            close(tuple(each.get_preds(labelled)[1]), (Y, Z))
            assert each.validate(labelled)["valid_loss"] == pytest.approx(summed((scores, sizes), Y, Z).item(), 1e-2)
        assert sum(text.startswith("prediction ") for text in texts(each.show_results(dl=labelled))) == 2


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "pack",
    [
        list,
        Pair._make,
        lambda o: {"size": o[1], "animal": o[0]},
        lambda o: {"logits": o},
        lambda o: (o[0], o[1].squeeze()),
    ],
)
def test_outputs_are_paired_by_name_or_else_in_order(pack):
    model = TwoHeads()
    scores, sizes = (t.detach() for t in model(X))
    model.pack = pack
    learn = Learner(DataLoaders(BATCHES, BATCHES, target=KINDS), model)
    assert learn.validate()["valid_loss"] == pytest.approx(summed((scores, sizes), Y, Z).item())
    assert learn.predict(X[0])[0] == (NAMES[scores[0].argmax()], pytest.approx(sizes[0].item(), abs=1e-6))


def test_each_heads_loss_is_a_named_part():
    learn = Learner(DataLoaders(BATCHES, target=KINDS), TwoHeads())
    total, parts = loss_and_parts(learn.loss_func, pred := learn.model(X), (Y, Z))
    close(parts, {"loss_animal": F.cross_entropy(pred[0], Y), "loss_size": F.mse_loss(pred[1][:, 0], Z)})
    close((total, learn.loss_func(pred, Y, Z)), (summed(pred, Y, Z),) * 2)


@BOTH
def test_each_head_can_have_its_own_loss_and_weight(precision):
    yes = (Z > 0).float()
    loss_func = HeadsLoss([nn.CrossEntropyLoss(label_smoothing=0.1), F.binary_cross_entropy_with_logits], [1, 0.25])
    learn = Learner(DataLoaders([(X, Y, yes)], n_inp=1), TwoHeads(), loss_func, torch.optim.SGD)

    def by_hand(model, x):
        a, b = model(x)
        return F.cross_entropy(a, Y, label_smoothing=0.1) + 0.25 * F.binary_cross_entropy_with_logits(b[:, 0], yes)

    plain = assert_trains_as_by_hand(learn, precision, [X], by_hand)
    loaded = load_learner(learn.export(), TwoHeads())
    labelled = loaded.dls.test_dl((X, Y, yes), with_labels=True)
    close(loaded.get_preds(labelled)[0][1], plain(X)[1].sigmoid().detach(), precision)
    assert loaded.validate(labelled)["valid_loss"] == pytest.approx(by_hand(plain, X).item(), 1e-2)


def test_a_batch_may_lack_every_label_of_one_head():
    data = [(X, torch.full_like(Y, 9), Z)]
    dls = DataLoaders(data, target=[Category(NAMES, ignore_index=9), Number()])
    for loss_func in None, HeadsLoss([nn.CrossEntropyLoss(), nn.MSELoss()]):
        learn = Learner(dls, TwoHeads(), loss_func, torch.optim.SGD)
        assert_trains_as_by_hand(learn, "fp32", [X], lambda m, x: F.mse_loss(m(x)[1][:, 0], Z))


def test_under_a_loss_of_ones_own_the_kinds_give_the_activations():
    tags = [["x", "y"] if z > 0 else ["y"] for z in Z]
    dls = DataLoaders.from_arrays(X, (WORDS, tags))
    learn = Learner(dls, TwoHeads(3, 2), lambda pred, y, t: F.cross_entropy(pred[0], y) + (pred[1] - t).abs().mean())
    learn.fit(1)
    assert learn.target[1] == MultiCategory(["x", "y"])
    a, b = (t.detach() for t in learn.model(X))
    loaded = load_learner(learn.export(), TwoHeads(3, 2))
    for each in learn, loaded, load_learner(loaded.export("again"), TwoHeads(3, 2)):
        close(each.get_preds(each.dls.test_dl(X))[0], (a.softmax(1), b.sigmoid()))
        assert each.predict(X[0])[0][1] == [name for name, logit in zip("xy", b[0], strict=True) if logit > 0]


def test_built_in_metrics_score_the_heads_that_they_suit():
    from torchmetrics.classification import MulticlassAccuracy

    def gap(pred, y, z):
        return (pred[1][:, 0] - z).abs().max()

    per_class = on_head(MulticlassAccuracy(3, average=None), "animal")
    metrics = [accuracy, mae, on_head(lambda pred, z: (pred - z).abs().max(), 1), gap, per_class]
    learn = Learner(DataLoaders(BATCHES, BATCHES, target=KINDS), TwoHeads(), metrics=metrics)
    learn.fit(1)
    scores, sizes = (t.detach() for t in learn.model(X))
    right, errors = (scores.argmax(1) == Y).float(), (sizes[:, 0] - Z).abs()
    expected = {"accuracy": right.mean(), "mae": errors.mean(), "metric_1": errors.max(), "gap": errors.max()}
    expected |= {f"multiclass_accuracy_animal_{name}": right[i == Y].mean() for i, name in enumerate(NAMES)}
    assert {key: learn.recorder.history[0][key] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}
    )
    learn.metrics = on_head(mae, "weight")
    with pytest.raises(ValueError, match="The heads are animal, size"):
        learn.validate()


def test_heads_of_one_kind_get_a_column_each_and_ignore_their_own_class():
    second = (Z > 0).long().where(Y > 0, 7)
    data = [(X, Y, second)]
    dls = DataLoaders(data, data, target=[Category(), Category(ignore_index=7)])
    learn = Learner(dls, TwoHeads(3, 2), metrics=accuracy)
    a, b = (t.argmax(1) for t in learn.model(X))
    found = learn.validate()
    assert found["accuracy_0"] == pytest.approx((a == Y).float().mean().item())
    assert found["accuracy_1"] == pytest.approx((b == second)[Y > 0].float().mean().item())


def test_the_class_names_of_every_head_are_checked():
    def learner(sizes, **options):
        dls = DataLoaders.from_arrays(X, (WORDS, SIZES), target=[None, Category(sizes)])
        return Learner(dls, TwoHeads(3, 2, **options))

    learn, other = learner(["big", "small"]), learner(["small", "big"])
    for file in learn.save("two"), learn.export():
        learner(["big", "small"]).load(file)
        with pytest.raises(CheckpointError, match="other classes for target 1"):
            other.load(file)
    with pytest.raises(ExportError, match="other classes for target 1"):
        load_learner(file, TwoHeads(3, 2), target=list(other.target))
    with pytest.raises(ValueError, match="other classes for target 1"):
        learn.dls = other.dls
    with pytest.raises(ValueError, match="numbers them as"):
        learn.validate(other.dls.valid)
    with pytest.warns(UserWarning, match="3 names, but the model has 2"):
        learner(["big", "small", "tiny"]).export()


@BOTH
def test_a_fit_with_two_heads_resumes_to_the_same_bits(precision):
    def fit(path, *cbs, weights=(1, 2)):
        torch.manual_seed(0)
        loss_func = HeadsLoss([nn.CrossEntropyLoss(), F.l1_loss], weights)
        learn = switch(
            Learner(DataLoaders.from_arrays(X, (WORDS, Z), bs=8), TwoHeads(), loss_func, path=path), precision
        )
        learn.fit(3, 1e-2, cbs=[Checkpoint("run.pth"), MixUp(), *cbs])
        return exact_state(learn)

    with pytest.raises(ZeroDivisionError):
        fit("broken", at(before_train=throw(ZeroDivisionError(), lambda run: run.epoch == 2)))
    with pytest.raises(CheckpointError, match="loss"):
        fit("broken", weights=(1, 3))
    assert_same_bits(fit("broken"), fit("whole"))


def test_onnx_has_an_output_for_each_head():
    import onnxruntime

    learn = Learner(DataLoaders.from_arrays(X, (WORDS, Z), normalize=True), TwoHeads())
    found = onnxruntime.InferenceSession(learn.export_onnx()).run(None, {"input": X.numpy()})
    close(tuple(map(torch.from_numpy, found)), learn.get_preds(learn.dls.test_dl(X))[0])


def mask_and_label(**options):
    data = [scenes()]
    dls = DataLoaders(data, data, target={"shape": Mask(["ground", "square"]), "colour": Category(NAMES)})
    return Learner(dls, MaskAndLabel(), **options), *data[0]


@BOTH
def test_tta_mirrors_back_only_the_heads_with_positions(precision):
    learn, x, masks, labels = mask_and_label()
    with torch.no_grad():
        plain, flipped = ([t.softmax(1) for t in learn.model(each)] for each in (x, x.flip(-1)))
    expected = (plain[0] + flipped[0].flip(-1)) / 2, (plain[1] + flipped[1]) / 2
    close(switch(learn, precision).tta(flips="horizontal"), (expected, (masks, labels)), precision)


def test_every_head_is_drawn_and_interpreted():
    learn, x, masks, labels = mask_and_label()
    assert {"target shape", "target colour: bee"} <= texts(learn.dls.show_batch(3))
    assert {"prediction shape", "errors shape", "target colour: bee", "square"} <= texts(learn.show_results(3))
    pred = learn.model(x)
    interp = ClassificationInterpretation.from_learner(learn, head="colour")
    assert interp.vocab == NAMES and interp.confusion_matrix().trace() == (pred[1].argmax(1) == labels).sum()
    losses = F.cross_entropy(pred[0], masks, reduction="none").mean((1, 2))
    close(interp.losses, (losses + F.cross_entropy(pred[1], labels, reduction="none")).detach())
    assert "errors shape" in texts(interp.plot_top_losses(2))
    assert SegmentationInterpretation.from_learner(learn).confusion_matrix().sum() == masks.numel()


def test_a_second_head_with_no_target_of_its_own_is_predicted_too():
    def gaussian(pred, z):
        return F.gaussian_nll_loss(pred[0][:, 0], z, pred[1][:, 0].exp())

    learn = Learner(DataLoaders([(X, Z)], [(X, Z)]), TwoHeads(1, 1), gaussian)
    learn.dls.train.add_tfm(lambda batch: (batch[0] + 1, *batch[1:]))
    with torch.no_grad():
        plain, shifted = learn.model(X), learn.model(X + 1)
    close(learn.predict(X[0])[2], (plain[0][0], plain[1][0]))
    close(learn.tta(beta=0.5)[0], tuple((a + b) / 2 for a, b in zip(plain, shifted, strict=True)))
    assert {"target 0", "prediction 0", "prediction 1"} <= texts(learn.show_results())


def test_an_export_activates_the_first_of_two_heads_as_the_learner_does():
    learn = Learner(DataLoaders([(X, Y)], vocab=NAMES), TwoHeads(3, 5), lambda pred, y: F.cross_entropy(pred[0], y))
    scores, other = (t[0].detach() for t in learn.model(X))
    for each in learn, load_learner(learn.export(), TwoHeads(3, 5)):
        close(each.predict(X[0])[2], (scores.softmax(0), other))


def test_an_output_that_the_loss_leaves_out_is_mentioned_once(capsys):
    learn = Learner(DataLoaders([(X, Y)], [(X, Y)]), TwoHeads())
    close(learn.get_preds()[0], learn.model(X)[0].softmax(1).detach())
    assert isinstance(learn.predict(X[0])[0], int)
    assert capsys.readouterr().out.count("returns 2 outputs") == 1


@pytest.mark.parametrize("loss_func", [None, lambda pred, y: 0])
@pytest.mark.parametrize(
    ("second", "pack"),
    [(3, tuple), (5, lambda o: {"out": o[0], "aux": o[1]}), (5, lambda o: {"hidden": o[1], "logits": o[0]})],
)
def test_auxiliary_outputs_are_left_out(second, pack, loss_func, capsys):
    model = TwoHeads(3, second)
    expected, model.pack = model(X)[0][0].softmax(0).detach(), pack
    close(Learner(DataLoaders([(X, Y)]), model, loss_func).predict(X[0])[2], expected)
    assert ("returns 2 outputs" in capsys.readouterr().out) == (pack is tuple)  # The others say so by their names.


def mixed_step(learn, cb, precision):
    """What the one training batch was made into, and its loss."""
    seen = []
    switch(learn, precision).fit(1, 0, cbs=[cb, at(before_backward=lambda r: seen.append((r.xb[0], r.pred, r.loss)))])
    return seen[0]


@BOTH
def test_mixup_blends_the_loss_of_every_head(precision):
    x, y, z = torch.eye(8), Y[:8], Z[:8]
    mixed, pred, loss = mixed_step(Learner(DataLoaders([(x, y, z)], n_inp=1), TwoHeads()), MixUp(8.0), precision)
    assert not torch.equal(mixed, x)
    errors = (pred[1] - z).square()  # Of each prediction against each row's target.
    close(loss, F.cross_entropy(pred[0], mixed @ F.one_hot(y, 3).float()) + (mixed * errors).sum(1).mean())


@BOTH
def test_cutmix_pastes_masks_and_blends_labels(precision):
    learn, _, masks, labels = mask_and_label()
    x = torch.arange(16.0).view(16, 1, 1, 1).repeat(1, 3, 16, 16) / 16
    learn.dls.train = [(x, masks, labels)]
    mixed, pred, loss = mixed_step(learn, CutMix(8.0), precision)
    assert not torch.equal(mixed, x)
    source = (mixed[:, 0] * 16).long()
    soft = F.one_hot(labels[source], 3).float().mean((1, 2))
    close(loss, F.cross_entropy(pred[0], masks.gather(0, source)) + F.cross_entropy(pred[1], soft))


@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_mixing_refuses_a_custom_step(kind):
    loop = mask_and_label()[0].new_loop(kind(), fitting=True)
    loop.run.custom_step, loop.run.n_epochs = lambda run: None, 1
    with pytest.raises(ValueError, match="custom step"):
        loop.fit()
    assert loop.run.seen == 0
