import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression
from torch import nn

from learnkit import CheckpointError, DataLoaders, Interpretation, Learner, MultiCategory, Number, load_learner
from learnkit.tabular import TabularDataLoaders, tabular_learner
from tests.helpers import assert_same_bits, switch


def sales(n=600):
    rng = np.random.default_rng(0)
    df = pd.DataFrame(
        {
            "area": rng.uniform(30, 200, n).round(1),
            "town": rng.choice(["North", "South", "West"], n),
            "garden": rng.random(n) < 0.4,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1000, size=n), "D"),
            "age": np.where(rng.random(n) < 0.2, np.nan, rng.integers(80, size=n)),
            "noise": rng.normal(size=n).round(3),
        }
    )
    effects = 3000 * df.area + 2e5 * (df.town == "North") + 1e5 * df.garden + 1.5e5 * df.age.isna()
    return df.assign(price=(effects + 1e5 * (df.sold.dt.day_of_week > 4) + rng.normal(0, 1e4, n)).round(2))


DF = sales()


def trained(df=DF, y="price", precision="fp16", epochs=12, device=None, **options):
    torch.manual_seed(0)
    learn = switch(tabular_learner(TabularDataLoaders.from_df(df, y, **options), device=device), precision)
    learn.fit_one_cycle(epochs)
    return learn


def tensors(dls):
    return [*dls.train.dataset.tensors, *dls.valid.dataset.tensors]


def test_every_kind_of_column_is_learnt_from_and_rows_are_matched_by_name(device):
    learn = trained(device=device)
    assert learn.validate()["rmse"] < 0.17 * DF.price.std()
    new = DF.iloc[learn.dls.splits[1]].drop(columns="price").iloc[:, ::-1].assign(other="x")
    frame = learn.predict_df(new)
    assert frame.index.equals(new.index)
    np.testing.assert_allclose(frame.prediction, learn.get_preds()[0][:, 0], rtol=2e-3)
    as_json = json.loads(new.iloc[0].to_json(date_format="iso"))
    for row in (new.iloc[0], new.iloc[0].to_dict(), new[:1], as_json):
        assert learn.predict(row)[0] == pytest.approx(frame.prediction.iloc[0], rel=2e-3)
    with pytest.raises(ValueError, match="no column 'town'"):
        learn.predict_df(new.drop(columns="town"))


def test_a_new_category_and_a_new_gap_are_predicted_in_between():
    learn, row = trained(), DF.iloc[0].to_dict()
    south, north, unknown, same = (
        learn.predict(row | {"town": town})[0] for town in ("South", "North", "Mars", " north")
    )
    assert south < unknown < north == same
    assert (
        learn.predict(row | {"area": 60})[0]
        < learn.predict(row | {"area": None})[0]
        < learn.predict(row | {"area": 170})[0]
    )


def test_nothing_is_fitted_on_the_validation_rows():
    held_out = DF.index < 100
    changed = DF.assign(
        area=DF.area.mask(held_out, 1e6), town=DF.town.mask(held_out, "Mars"), price=DF.price.mask(held_out, 0.5)
    )
    a, b = (trained(df, valid=held_out, epochs=1) for df in (DF, changed))
    assert_same_bits(a.model.state_dict(), b.model.state_dict())


def test_fp16_is_within_1_percent_of_fp32_with_timestamps_huge_prices_and_ids():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"at": 1.7e9 + rng.integers(10**4, size=4000), "cost": 1e9 + rng.normal(0, 1e3, 4000)})
    df["shop_id"] = 10**6 + rng.integers(20, size=4000)
    df["y"] = (
        1e9 + 1e4 * (df["at"] - 1.7e9) + 3e4 * (df.cost - 1e9) + 4e6 * (df.shop_id - 10**6) + rng.normal(0, 1e7, 4000)
    )
    full, half = (trained(df, "y", precision, 6).validate()["rmse"] for precision in ("fp32", "fp16"))
    assert half == pytest.approx(full, rel=0.01) and half < 1.25e7


def test_classes_and_several_targets():
    df = DF.assign(
        size=np.where(DF.area > 100, "large", "small"), share=DF.area / 1000, big=DF.area > 100, old=DF.age > 40
    )
    base = df.drop(columns=["size", "share", "big", "old"])
    assert trained(base.assign(y=df["size"]), "y").validate()["accuracy"] > 0.93
    learn = trained(base.assign(share=df.share), ["price", "share"])
    found, true = learn.predict_df(), df.iloc[learn.dls.splits[1]]
    assert all((found[name] - true[name]).std() < 0.25 * true[name].std() for name in ("price", "share"))
    assert TabularDataLoaders.from_df(df, ["big", "old"]).target == MultiCategory(["big", "old"])
    learn = trained(base.assign(size=df["size"]), ["size", "price"])
    size, price = load_learner(learn.export()).predict(df.iloc[df.area.argmax()])[0]
    assert size == "large" and price == pytest.approx(df.price[df.area.argmax()], rel=0.15)
    assert learn.validate(learn.dls.test_dl(true, with_labels=True)) == pytest.approx(learn.validate())


def test_results_are_tables_of_the_raw_values():
    learn = trained(epochs=1, valid=range(5))
    table = learn.show_results(2).columns
    assert list(table) == [*DF.columns[:-1], "target", "prediction"]
    assert (table["town"], table["area"][0], table["sold"][0]) == (
        DF.town[:2].tolist(),
        str(DF.area[0]),
        str(DF.sold[0].date()),
    )
    assert table["target"][0] == f"{DF.price[0]:,.0f}"
    shown = learn.dls.show_batch(3).columns
    for noise, area, target in zip(shown["noise"], shown["area"], shown["target"], strict=True):
        (price,) = DF.price[(DF.noise == float(noise)) & (DF.area == float(area))]
        assert float(target.replace(",", "")) == pytest.approx(price, abs=1)


def test_permutation_importance_finds_the_columns_that_matter():
    interp = Interpretation.from_learner(trained())
    rises = interp.permutation_importance()
    assert list(rises)[:2] == ["area", "town"] and list(rises)[-1] == "noise" and abs(rises["noise"]) < 0.01
    assert [label.get_text() for label in interp.plot_importance(3).axes[0].get_yticklabels()] == list(rises)[:3]


def test_permutation_importance_of_arrays_is_scikit_learns():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 3)), columns=list("abc"))
    y, model = x @ [1.0, -3.0, 0.0], nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, -3.0, 0.0]])
    learn = Learner(DataLoaders.from_arrays(x, y, 0.9, bs=512), model)
    expected = permutation_importance(
        LinearRegression().fit(x, y), x, y, scoring="neg_mean_squared_error", random_state=0
    )
    rises = Interpretation.from_learner(learn).permutation_importance()
    assert [rises[name] for name in "abc"] == pytest.approx(expected.importances_mean, rel=0.05, abs=1e-6)


def test_an_export_holds_no_rows():
    file = trained(epochs=2).export()
    assert not any(str(price).encode() in file.read_bytes() for price in DF.price[:50])
    assert trained(sales(6000), epochs=0).export("large.safetensors").stat().st_size < 1.1 * file.stat().st_size


def test_other_loaders_get_the_learners_encoding_and_other_weights_are_refused():
    learn, other = trained(epochs=2), TabularDataLoaders.from_df(DF[DF.town != "North"], "price", valid=range(50))
    expected = learn.predict_df(DF[DF.town != "North"][:50]).prediction.to_numpy()
    np.testing.assert_allclose(learn.get_preds(other.valid)[0][:, 0], expected)
    with pytest.raises(CheckpointError, match="encoded from other training rows"):
        tabular_learner(TabularDataLoaders.from_df(DF, "price", seed=1)).load(learn.save("first"))
    learn.dls = other
    np.testing.assert_allclose(learn.get_preds()[0][:, 0], expected)


@pytest.mark.parametrize(
    "save",
    [
        lambda df: df.to_csv(index=False),
        lambda df: df.to_csv(na_rep="NA"),
        lambda df: df.to_csv(index=False, sep=";", decimal=",", na_rep="#N/A"),
        lambda df: "Sales, 2020 to 2022\n\n" + df.to_csv(index=False, sep="\t").replace("\n", "\n\n"),
        lambda df: "\ufeff" + df.to_csv(index=False).upper(),
    ],
)
def test_a_file_as_people_save_it_gives_what_the_dataframe_does(save):
    Path("sales.csv").write_text(save(DF))
    assert_same_bits(
        tensors(TabularDataLoaders.from_csv("sales.csv", "price")), tensors(TabularDataLoaders.from_df(DF, "price"))
    )


def test_a_dot_that_may_mark_thousands_needs_the_decimal_option():
    Path("rents.csv").write_text("rent;y\n825;a\n950;b\n1.200;a\n")
    with pytest.raises(ValueError, match="line 4: the dot in"):
        TabularDataLoaders.from_csv("rents.csv", "y")


def test_free_text_and_unique_ids_are_left_out_with_the_fix(capsys):
    df = DF.assign(
        SaleId=range(600), ref=[f"r{i}x" for i in range(600)], notes=[f"a flat with {i} mice" for i in range(600)]
    )
    assert_same_bits(tensors(TabularDataLoaders.from_df(df, "price")), tensors(TabularDataLoaders.from_df(DF, "price")))
    said = capsys.readouterr().out
    assert "'SaleId' (unique ids), 'ref' (unique ids), 'notes' (free text)" in said and "cat_names=" in said
    for option, name in (("cat_names", "ref"), ("cont_names", "SaleId")):
        assert {name, "area"} < set(TabularDataLoaders.from_df(df, "price", **{option: name}).preprocess.columns)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("area", "unknown", r"row 7: 'unknown' is not a plain number.*cat_names=\['area'\]"),
        ("area", np.inf, "row 7 has an infinity in the column 'area'. Replace it"),
        ("price", np.nan, "row 7 has no label in 'price'"),
        ("price", np.inf, "row 7"),
        ("sold", "soon", "row 7: 'soon' in the column 'sold' is not a date"),
    ],
)
def test_a_bad_cell_is_named_with_the_fix(column, cell, message):
    values = DF[column].astype(object if isinstance(cell, str) else float).mask(DF.index == 7, cell)
    with pytest.raises(ValueError, match=message):
        TabularDataLoaders.from_df(DF.assign(**{column: values}), "price")


def test_dates_that_could_be_read_two_ways_and_a_few_whole_amounts_are_refused():
    with pytest.raises(ValueError, match="the day or the month"):
        TabularDataLoaders.from_df(DF.assign(sold=DF.sold.dt.strftime("%d/%m/%Y")), "price")
    whole = DF.assign(price=DF.price.astype(int) // 20_000 * 20_000)
    with pytest.raises(ValueError, match=r"target=Number\(\)"):
        TabularDataLoaders.from_df(whole, "price")
    assert TabularDataLoaders.from_df(whole, "price", target=Number()).target == Number()


def rmse_over_the_trees(df, y):
    valid, x = np.arange(len(df)) % 5 == 0, pd.get_dummies(df.drop(columns=y))
    errors = (
        HistGradientBoostingRegressor(random_state=0).fit(x[~valid], df[y][~valid]).predict(x[valid]) - df[y][valid]
    )
    return trained(df, y, epochs=20, valid=valid).validate()["rmse"] / np.sqrt((errors**2).mean())


def test_a_small_noisy_table_is_level_with_boosted_trees():
    assert rmse_over_the_trees(load_diabetes(as_frame=True).frame, "target") < 1.05


@pytest.mark.real_data
def test_housing_is_level_with_boosted_trees(real_data):
    assert rmse_over_the_trees(pd.read_csv(real_data("housing.csv")), "median_house_value") < 46_000 / 46_479


def test_numbers_as_headings_are_not_taken_for_positions():
    df = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=[1, 2, 3, 0])
    dls = TabularDataLoaders.from_df(df, np.int64(0), ignore=2, valid=[0])
    assert dls.preprocess.columns == ["1", "3"] and dls.valid.dataset.tensors[2].item() == pytest.approx(df[0][0])


def test_a_category_and_a_moment_are_the_same_however_they_arrive(capsys):
    df = DF.assign(zip=np.where(DF.area > 99, "01234", "05678"), sold=DF.sold.dt.tz_localize("America/New_York"))
    encode, row = TabularDataLoaders.from_df(df, "price").preprocess, df.iloc[0].to_dict()
    utc = row["sold"].tz_convert("UTC")
    for change in (
        {"garden": int(row["garden"])},
        {"zip": float(row["zip"])},
        {"sold": utc},
        {"sold": utc.isoformat()},
    ):
        assert_same_bits(encode(row | change), encode(row))
    assert not capsys.readouterr().out
    for _ in range(2):
        encode(row | {"town": "N"})
    assert capsys.readouterr().out == "Training had no 'N' in the column 'town'. Such values count as unknown.\n"


def test_a_number_column_with_many_question_marks_is_not_made_into_categories():
    with pytest.raises(ValueError, match="'\\?' is not a plain number"):
        TabularDataLoaders.from_df(DF.assign(area=DF.area.astype(object).mask(DF.garden, "?")), "price")


@pytest.mark.cuda
def test_a_code_that_the_model_has_no_embedding_for_is_named():
    learn = tabular_learner(TabularDataLoaders.from_df(DF[DF.town != "North"], "price"))
    assert learn.independent_rows
    with pytest.raises(ValueError, match=r"\b7\b"):
        Learner(TabularDataLoaders.from_df(DF, "price"), learn.model).fit(1)
    assert learn.validate()["rmse"] > 0
