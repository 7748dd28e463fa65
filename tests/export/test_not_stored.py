"""An export holds no code. What that leaves out is named, and is never silently skipped."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import Callback, Category, DataLoaders, Learner, Normalize, load_learner, to_half
from tests.export.models import VOCAB, assert_agree, mlp, probs, table, trained

pytestmark = pytest.mark.filterwarnings("error:.*holds no code")


class ModelLoss:
    def __init__(self, activation=None):
        if activation:
            self.activation = activation

    def __call__(self, pred, y):
        return F.cross_entropy(pred, y)


class Focal(nn.CrossEntropyLoss):
    pass


LOSSES = {
    "lambda": lambda pred, y: F.cross_entropy(pred, y),
    "function": F.cross_entropy,
    "partial": partial(F.nll_loss, ignore_index=2),
    "weighted": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
    "subclass": Focal(),
    "nll": nn.NLLLoss(),
    "no activation": ModelLoss(),
    "own softmax": ModelLoss(lambda pred: F.softmax(pred, dim=-1)),
    "own sigmoid": ModelLoss(torch.sigmoid),
    "own identity": ModelLoss(lambda pred: pred),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_activation_outlives_the_loss(loss):
    learn, x = trained(loss_func=LOSSES[loss])
    loaded = load_learner(learn.export(), model=mlp())
    for each in (loaded, load_learner(loaded.export(), model=mlp())):
        assert torch.equal(probs(each, x), probs(learn, x))
        assert each.predict(x[0])[0] == learn.predict(x[0])[0]


@pytest.mark.parametrize("loss", ["lambda", "weighted", "subclass"])
def test_validating_asks_for_a_loss_that_is_gone(loss):
    learn, _ = trained(loss_func=LOSSES[loss])
    with pytest.raises(ValueError, match="loss_func="):
        load_learner(learn.export(), model=mlp()).validate(learn.dls.valid)
    loaded = load_learner("export.safetensors", model=mlp(), loss_func=LOSSES[loss])
    assert loaded.validate(learn.dls.valid) == learn.validate()


def parse(text):
    return torch.tensor([float(part) for part in text.split()])


def doubled(batch):
    return batch[0] * 2, *batch[1:]


class Shouting(Category):
    def decode(self, probs):
        label, index = super().decode(probs)
        return label.upper(), index


class Clipping(Normalize):
    def __call__(self, x):
        return super().__call__(x).clamp(-1, 1)


@pytest.mark.parametrize(
    ("argument", "part", "name"),
    [
        ("preprocess", parse, "preprocessing parse"),
        ("tfms", doubled, "batch transform doubled"),
        ("loss_func", ModelLoss(lambda pred: (pred / 2).softmax(-1)), "activation of the loss ModelLoss"),
        ("normalize", Clipping(20, 5), "normalization Clipping"),
        ("target", Shouting(VOCAB), "target Shouting"),
        ("target", Category([(0, 1), (0, 2), (1, 1)]), "target Category"),
    ],
)
def test_code_is_named_at_export_and_needed_at_load(argument, part, name):
    x, data = table(), {argument: part} if argument in ("preprocess", "normalize", "target") else {}
    dls = DataLoaders.from_arrays(x, torch.arange(60) % 3, **{"target": Category(VOCAB), **data})
    if argument == "tfms":
        dls.valid.add_tfm(part)
    learn = Learner(dls, mlp(), loss_func=part if argument == "loss_func" else None)
    item = "1 2 3 4 5 6" if argument == "preprocess" else x[0]
    with pytest.warns(UserWarning, match=f"lacks the {name} .pass it to load_learner as {argument}="):
        file = learn.export()
    with pytest.raises(ValueError, match=rf"{name} is code.*load_learner\(file, {argument}="):
        load_learner(file, model=mlp()).predict(item)
    loaded = load_learner(file, model=mlp(), **{argument: part})
    assert loaded.predict(item)[0] == learn.predict(item)[0]
    assert_agree(probs(loaded, [item, item]), probs(learn, [item, item]), 0)
    with pytest.warns(UserWarning, match=f"lacks the {name}"):
        loaded.export()


def test_a_second_export_still_knows_what_the_first_lacked():
    learn, x = trained()
    learn.dls.valid.add_tfm(doubled)
    with pytest.warns(UserWarning, match="doubled") as caught:
        file = load_learner(learn.export(), model=mlp()).export("again")
    assert len(caught) == 2
    with pytest.raises(ValueError, match="doubled"):
        probs(load_learner(file, model=mlp()), x)
    assert probs(load_learner(file, model=mlp(), tfms=[]), x).shape == (60, 3)


def test_what_predictions_do_not_need_is_not_named():
    learn, x = trained()
    learn.dls.train.add_tfm(doubled)
    learn.dls.valid.add_tfm(to_half)
    assert torch.equal(probs(load_learner(learn.export(), model=mlp()), x), probs(learn, x))


def test_a_datasets_transform_and_a_callback_that_changes_predictions_are_named():
    class Rows(list):
        transform = staticmethod(parse)

    class Tempered(Callback):
        def after_pred(self, run):
            run.pred = run.pred / 2

    x = table()
    learn = Learner(DataLoaders.from_dsets(Rows((row, i % 3) for i, row in enumerate(x))), mlp(), cbs=Tempered)
    with pytest.warns(UserWarning, match="dataset's transform parse.*callback Tempered"):
        loaded = load_learner(learn.export(), model=mlp(), cbs=Tempered)
    assert torch.equal(probs(loaded, x), probs(learn, x))
