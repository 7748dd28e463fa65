import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import nn

from learnkit import CheckpointError, Learner, load_learner
from learnkit.callbacks import Checkpoint
from learnkit.tabular import TabularDataLoaders, tabular_learner
from tests.fixtures import released_exports, released_runs
from tests.helpers import assert_same_bits, at, exact_state, relative, switch

FIXTURES = Path(__file__).parents[1] / "fixtures"


def orders(n=400):
    """The price is nearly linear in a long-tailed column."""
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"units": rng.lognormal(3, 1.2, n), "at": 1.7e9 + rng.uniform(0, 1e6, n), "same": 0.1})
    df["shop"] = rng.choice(["north", "south"], n)
    return df.assign(price=1e6 * (df.units + 5 * (df.shop == "north") + rng.normal(size=n)))


DF = orders()


def learner(df=DF, y="price", **options):
    torch.manual_seed(0)
    return tabular_learner(TabularDataLoaders.from_df(df, y, valid=df.index % 5 == 0, bs=32), **options)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_long_tail_is_followed_and_wild_values_stay_in_range(precision):
    df = orders(1500)
    learn, valid, x = switch(learner(df), precision), df.index % 5 == 0, pd.get_dummies(df.drop(columns="price"))
    learn.fit_one_cycle(8)
    errors = HistGradientBoostingRegressor().fit(x[~valid], df.price[~valid]).predict(x[valid]) - df.price[valid]
    assert learn.validate()["rmse"] < 0.6 * np.sqrt((errors**2).mean())
    wild = df[:4].assign(units=[1e300, -1e300, np.nan, 1e5], at=[0, 1e18, 1e9, np.nan], same=1e30)
    assert learn.predict_df(wild).prediction.abs().max(skipna=False) < 2 * df.price.max()
    assert not learn.pins


def test_one_wild_training_value_does_not_hide_the_others():
    df = DF.assign(units=DF.units.mask(DF.index == 1, 1e15))
    (learn := learner(df).to_fp16()).fit_one_cycle(8)
    assert learn.validate()["rmse"] < 0.5 * DF.price.std()


def test_a_column_that_is_mostly_zeros_is_followed_to_its_top():
    rng, _ = np.random.default_rng(0), torch.manual_seed(0)
    df = pd.DataFrame({"base": rng.normal(size=3000), "claim": rng.uniform(1, 9, 3000) * (rng.random(3000) < 0.008)})
    (learn := tabular_learner(TabularDataLoaders.from_df(df.assign(y=10 * df.claim + df.base), "y"))).fit_one_cycle(20)
    found = learn.predict_df(pd.DataFrame({"base": 0.0, "claim": [3.0, 5.0, 7.0]})).prediction
    np.testing.assert_allclose(found, [30, 50, 70], rtol=0.15)


def test_a_target_with_a_large_offset_loses_no_more_than_fp32_must():
    x = np.random.default_rng(0).normal(size=1000)
    (learn := learner(df := pd.DataFrame({"x": x, "price": 1.7e9 + 100 * x}))).fit_one_cycle(5)
    errors = learn.predict_df(df).prediction.astype(float) - df.price
    assert errors.std() < 1.5 * (df.price.astype("float32").astype(float) - df.price).std()


def ranking(pred, y):
    """It compares the rows of a batch, so it must get one member at a time."""
    return F.kl_div((pred[:, 0] / 1e7).log_softmax(0), (y.flatten() / 1e7).softmax(0), reduction="sum")


def two_heads(pred, price, shop):
    return F.mse_loss(pred[0][:, 0], price) / DF.price[DF.index % 5 > 0].var(ddof=0) + F.cross_entropy(pred[1], shop)


@pytest.mark.parametrize(
    ("y", "loss_func", "plain"),
    [
        ("shop", None, F.cross_entropy),
        ("shop", nn.CrossEntropyLoss(reduction="sum"), nn.CrossEntropyLoss(reduction="sum")),
        ("price", ranking, ranking),
        (["price", "shop"], None, two_heads),
    ],
)
def test_each_member_trains_on_its_own_loss_and_callbacks_see_their_mean(y, loss_func, plain, device):
    learn, seen = learner(y=y, loss_func=loss_func, layers=[16], device=device), {}
    model = copy.deepcopy(learn.model)

    def before_step(run):
        seen.update(
            xb=run.xb, yb=run.yb, pred=run.pred, grads=[p.grad.flatten().clone() for p in run.model.parameters()]
        )

    learn.fit(steps=1, cbs=at(before_step=before_step))
    outputs = model(*seen["xb"], per_member=True)
    members = list(zip(*outputs, strict=True) if isinstance(outputs, tuple) else outputs)
    (sum(plain(member, *seen["yb"]) for member in members) / 8).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert relative(torch.cat(seen["grads"]), expected) < 1e-3
    torch.testing.assert_close(seen["pred"], model(*seen["xb"]))


@pytest.mark.parametrize("edit", [lambda run: run.pred.mul_(0), lambda run: setattr(run, "pred", run.pred * 0)])
def test_the_loss_follows_a_callbacks_edit_of_the_prediction(edit):
    (learn := learner(y="shop")).fit(steps=1, cbs=at(after_pred=edit))
    assert learn.recorder.losses == pytest.approx([np.log(2)])


def test_the_model_trains_in_a_custom_step_and_in_a_plain_learner():
    custom = learner(step=lambda run: run.update(run.compute_loss(run.forward())))
    other = learner()
    for learn in (custom, Learner(other.dls, other.model, other.loss_func, lr=5e-3)):
        learn.fit_one_cycle(5)
        assert learn.validate()["valid_loss"] < 0.2


@pytest.mark.parametrize("layers", [[], [24, 12, 6]])
def test_layers_and_dropout_reach_the_model_and_its_export(layers):
    (learn := learner(layers=layers, dropout=0.3)).fit(1)
    served = load_learner(learn.export())
    assert [m.out_features for m in served.model.modules() if isinstance(m, nn.Linear)] == layers
    assert [m.p for m in served.model.modules() if isinstance(m, nn.Dropout)] == [0.3] * len(layers)
    np.testing.assert_allclose(served.predict_df(DF).prediction, learn.predict_df(DF).prediction, rtol=1e-5)


def test_predictions_stay_in_y_range_also_in_an_export():
    df = DF.assign(price=(DF.price / 1e7).clip(1, 5))
    (learn := learner(df, y_range=(1, 5)).to_fp16()).fit_one_cycle(10)
    assert learn.validate()["rmse"] < 0.3 * df.price.std()
    for each in (learn, load_learner(learn.export())):
        found = each.predict_df(df).prediction
        assert (found.min(), found.max()) == (1, 5)
    with pytest.raises(ValueError, match="outside y_range"):
        learner(df, y_range=(0, 4))
    with pytest.raises(ValueError, match="y_range is for a target of numbers"):
        learner(y="shop", y_range=(0, 1))


def test_onnx_gives_the_members_mean():
    onnxruntime = pytest.importorskip("onnxruntime")
    (learn := learner(y="shop").to_fp16()).fit(1)
    with pytest.warns(UserWarning, match="lacks the table's encoding"):
        session = onnxruntime.InferenceSession(learn.export_onnx())
    inputs = {
        given.name: t.numpy() for given, t in zip(session.get_inputs(), learn.dls.valid.dataset.tensors, strict=False)
    }
    np.testing.assert_allclose(session.run(None, inputs)[0], learn.get_preds()[0], atol=5e-3)


@pytest.mark.cuda
def test_replayed_steps_match_eager_ones(monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    fits = [learner(y=["price", "shop"], device="cuda", cuda_graphs=graphs).to_fp16() for graphs in (False, None)]
    for learn in fits:
        torch.manual_seed(0)
        learn.fit(steps=10)
    assert len(replays) >= 10
    assert fits[1].recorder.losses == pytest.approx(fits[0].recorder.losses, rel=1e-3)


def test_a_new_learner_loads_an_export_of_0_2_and_trains_on():
    file, df = FIXTURES / "exports-0.2.0/tabular.safetensors", released_exports.houses()
    learn = tabular_learner(TabularDataLoaders.from_df(df, "price", bs=32), layers=[16]).to_fp16().load(file)
    assert learn.precision == "fp16"
    np.testing.assert_allclose(learn.predict_df(df).prediction, load_learner(file).predict_df(df).prediction, rtol=2e-3)
    before = learn.validate()["rmse"]
    learn.fit_one_cycle(5)
    assert learn.validate()["rmse"] < before


def test_a_learner_that_took_the_model_of_0_2_says_why_it_refuses_a_newer_file():
    learn = tabular_learner(TabularDataLoaders.from_df(released_exports.houses(), "price", bs=32), layers=[16])
    learn.save("new")
    with pytest.raises(CheckpointError, match="Make a new one"):
        learn.load(FIXTURES / "exports-0.2.0/tabular.safetensors").load("new")


def parts_of(learn):
    return learn.model, learn.dls, learn.loss_func, learn.opt, learn.wd, learn.independent_rows


def test_a_refused_file_of_0_2_leaves_the_learner_as_it_was():
    shutil.unpack_archive(FIXTURES / "runs-0.2.0/repeated-rows.zip", ".")
    (learn := released_runs.repeated_rows()).fit(1)
    (other := learner()).fit(1)
    for refused, use in (
        (learn, lambda: learn.fit(3, cbs=Checkpoint("run.pth"))),
        (other, lambda: other.load("saved.pth")),
    ):
        parts, state = parts_of(refused), exact_state(refused)
        with pytest.raises(CheckpointError):
            use()
        assert parts_of(refused) == parts
        assert_same_bits(exact_state(refused), state)


def test_a_pickled_model_of_0_2_predicts_the_same():
    saved = torch.load(FIXTURES / "runs-0.2.0/tabular-model.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(saved["model"].eval()(*saved["batch"]), saved["output"], atol=5e-3, rtol=0)
