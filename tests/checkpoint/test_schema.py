"""Class names, columns and statistics travel with the weights, in every kind of file."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from learnkit import Callback, CheckpointError, DataLoaders, ExportError, Learner, Normalize, load_learner
from learnkit.callbacks import EMA, Checkpoint, SaveModelCallback
from learnkit.data import Category
from tests.fixtures import released
from tests.helpers import assert_same_bits, blobs, exact_state, mlp

FIXTURES = Path(__file__).parents[1] / "fixtures"
X, Y = blobs()


def new(x=X, vocab="abc", normalize=True, model=mlp, **options):
    dls = DataLoaders.from_arrays(x, Y, bs=16, normalize=normalize, vocab=vocab and list(vocab), **options)
    return Learner(dls, model(), device="cpu")


def written(learn, kind):
    learn.fit(1, cbs={"best": SaveModelCallback(), "checkpoint": Checkpoint("run.pth")}.get(kind))
    if kind == "renamed export":
        return learn.export().rename("weights.bin")
    return {"save": lambda: learn.save("a"), "best": lambda: "model", "checkpoint": lambda: "run.pth"}.get(
        kind, learn.export
    )()


every_kind = pytest.mark.parametrize("kind", ["save", "best", "checkpoint", "export", "renamed export"])


@every_kind
def test_classes_in_another_order_are_refused(kind):
    file, other = written(source := new(), kind), new(X * 2, "acb")
    before = exact_state(other), other.get_preds()
    with pytest.raises(CheckpointError, match=r"number 1 was 'b' and is 'c'.*vocab=\['a', 'b', 'c'\].*strict=False"):
        other.load(file)
    assert_same_bits((exact_state(other), other.get_preds()), before)
    with pytest.warns(UserWarning, match="number 1 was 'b' and is 'c'"):
        other.load(file, strict=False)
    assert_same_bits(exact_state(other), exact_state(source))


@every_kind
def test_columns_in_another_order_are_refused(kind):
    table = pd.DataFrame(X.numpy(), columns=list("stuvwxyz"))
    file, other = written(source := new(table), kind), new(table[list("tsuvwxyz")])
    with pytest.raises(CheckpointError, match="other columns: number 0 was 's' and is 't'"):
        other.load(file)
    with pytest.raises(ValueError, match="other columns"):
        source.dls = other.dls


@every_kind
@pytest.mark.parametrize("saved, own", [(True, True), (True, False), (False, True)])
def test_the_statistics_come_with_the_weights(kind, saved, own, capsys):
    file = written(source := new(normalize=saved), kind)
    expected, other = source.get_preds(source.dls.test_dl(X))[0], new(X * 3 + 5, normalize=own).to_fp16()
    foreign = DataLoaders.from_arrays(X, Y, valid_pct=0, normalize=Normalize(9.0, 2.0))
    earlier = other.dls.test_dl(X)
    capsys.readouterr()
    other.load(file).to_fp32()
    assert capsys.readouterr().out.count("normalization") == 1
    for dl in (earlier, foreign.train):
        torch.testing.assert_close(other.get_preds(dl)[0], expected)
    other.dls = foreign
    assert "Keeping the normalization" in capsys.readouterr().out
    torch.testing.assert_close(other.predict(X[0])[2], expected[0])


def test_the_same_statistics_need_no_line_and_other_learners_keep_theirs(capsys):
    file, other = new().save("a"), new(X + 5)
    sharing = Learner(other.dls, mlp())
    new().load(file)
    assert not capsys.readouterr().out
    other.load(file)
    torch.testing.assert_close(sharing.dls.normalize.mean, other.dls.normalize.mean + 5)


def test_a_trained_learner_keeps_its_statistics_for_other_data():
    learn, shifted = new(), new(X + 5).dls
    learn.fit(1)
    expected = learn.get_preds(learn.dls.test_dl(shifted.valid.dataset.tensors[0]))[0]
    assert_same_bits(learn.get_preds(shifted.valid)[0], expected)
    learn.dls = shifted
    assert_same_bits(learn.get_preds()[0], expected)
    untrained = new()
    untrained.dls = shifted
    assert_same_bits(untrained.dls.normalize.mean, shifted.normalize.mean)


def test_statistics_for_other_inputs_stay_behind_in_a_partial_load():
    other = new(X[:, :5], model=lambda: mlp(5))
    with pytest.warns(UserWarning, match="normalization is for inputs of another shape"):
        other.load(new().save("a"), strict=False)
    other.fit(1)


class Clipped(Normalize):
    def __call__(self, x):
        return super().__call__(x).clamp(-1, 1)


def test_a_subclass_of_normalize_gets_the_statistics_and_is_not_dropped():
    source = new(normalize=Clipped(1.0, 2.0))
    file = source.save("a")
    assert_same_bits(new(normalize=Clipped(0.0, 1.0)).load(file).get_preds(), source.get_preds())
    with pytest.raises(CheckpointError, match="normalized by a Clipped"):
        new().load(file)


def test_a_checkpoint_of_version_1_gives_its_rounded_statistics():
    x, y = released.images()
    dls = DataLoaders.from_arrays(x + 1, y, normalize=True)
    learn = Learner(dls, released.model()).load(FIXTURES / "every-callback-0.1.0.pth")
    torch.testing.assert_close(
        learn.dls.normalize.mean.cpu(), released.learner(".").dls.normalize.mean.float(), atol=1e-3, rtol=0
    )
    shutil.copy(FIXTURES / "every-callback-0.1.0.pth", "run.pth")
    learn = released.learner(".")
    learn.dls.normalize = dls.normalize
    with pytest.raises(CheckpointError, match="the normalization differs"):
        released.train(learn)


class Named(Category):
    pass


@pytest.mark.parametrize("kind", [Category, Named])
@pytest.mark.filterwarnings("ignore:.*holds no code")
def test_load_learner_checks_a_target_that_is_passed(kind):
    file = new(vocab=None, target=kind(list("abc"))).export()
    with pytest.raises(ExportError, match="number 1 was 'b' and is 'c'"):
        load_learner(file, mlp(), target=kind(list("acb")))
    assert load_learner(file, mlp(), target=kind(list("ABC"))).predict(X[0])[0] in "ABC"


def test_onnx_metadata_has_the_schema():
    import onnx

    learn = new()
    meaning = json.loads(onnx.load(learn.export_onnx()).metadata_props[0].value)["meaning"]
    assert meaning["vocab"] == list("abc")
    assert meaning["normalize"]["mean"] == pytest.approx(learn.dls.normalize.mean.tolist(), abs=1e-6)


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.projection = mlp(), torch.randn(8, 8)

    def forward(self, x):
        return self.net(x @ self.projection)


def test_load_takes_an_exports_constants():
    source = new(model=Projects)
    assert_same_bits(new(model=Projects).load(source.export()).get_preds(), source.get_preds())


def test_an_average_that_is_left_behind_is_named(capsys):
    learn = new().add_cb(EMA())
    learn.fit(1)
    new().fit(1, cbs=[EMA(), Checkpoint("run.pth")])  # It leaves the average in the model.
    capsys.readouterr()
    new().add_cb(EMA()).load(learn.save("a"))
    new().load("run.pth")
    assert not capsys.readouterr().out
    new().load("a")
    assert "learn.add_cb(EMA()) before load" in capsys.readouterr().out


class Sharpens(Callback):
    def after_pred(self, run):
        run.pred = run.pred * 2


def test_a_callback_that_is_left_behind_is_named(capsys):
    with pytest.warns(UserWarning, match="Sharpens"):
        file = new().add_cb(Sharpens).export()
    load_learner(file, mlp(), cbs=Sharpens)
    assert not capsys.readouterr().out
    load_learner(file, mlp())
    assert "predicted with the callback Sharpens" in capsys.readouterr().out


def test_a_loader_with_its_columns_in_another_order_is_refused():
    table = pd.DataFrame(torch.randn(40, 3).numpy(), columns=["a", "b", "c"])
    ours, theirs = (DataLoaders.from_arrays(table[order], table["a"]) for order in (["a", "b", "c"], ["c", "b", "a"]))
    with pytest.raises(ValueError, match="takes the columns"):
        Learner(ours, nn.Linear(3, 1)).validate(theirs.valid)
