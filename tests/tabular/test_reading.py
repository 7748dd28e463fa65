"""A value means the same in a file and in a DataFrame, in training and in prediction."""

import datetime
import unicodedata
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from learnkit import Category, CheckpointError, Number, load_learner
from learnkit.tabular import TabularDataLoaders, tabular_learner
from tests.helpers import assert_same_bits

RNG = np.random.default_rng(0)
N = 120
DF = pd.DataFrame({"x": RNG.integers(8, 800, N) / 8, "town": RNG.choice(["EU", "US", "Asia"], N)})
DF["y"] = (DF.x + RNG.normal(size=N)).round(2)
DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(1000, size=N), "D"))


def from_df(df=DF, **options):
    return TabularDataLoaders.from_df(df, "y", **options)


def from_text(text, y="y", **options):
    Path("train.csv").write_text(text, options.get("encoding", "utf-8"))
    return TabularDataLoaders.from_csv("train.csv", y, **options)


def tensors(dls):
    return [*dls.train.dataset.tensors, *dls.valid.dataset.tensors]


def encoded(dls, items):
    if isinstance(items, str):
        Path("test.csv").write_text(items, "utf-8")
        items = "test.csv"
    return dls.test_dl(items).dataset.tensors


def test_out_of_fold_predictions_land_on_their_rows():
    df = DF[DF.x > 20].sample(frac=1, random_state=0)
    learn = tabular_learner(dls := from_df(df), layers=[8])
    expected = learn.predict_df(df).prediction
    df["oof"] = learn.predict_df().prediction
    assert df.oof.notna().sum() == dls.valid.n_items
    np.testing.assert_allclose(df.oof.dropna(), expected[df.oof.notna()], rtol=1e-4)
    for dl in (dls.valid, dls.train, dls.test_dl(df[:9])):
        found = learn.predict_df(dl).prediction
        np.testing.assert_allclose(found, expected[found.index], rtol=1e-4)


def test_with_both_lists_of_names_no_other_column_is_used(capsys):
    df = DF.assign(alive=DF.y > 50)
    assert from_df(df, cont_names="x").preprocess.columns == ["x", "town", "alive"]
    assert from_df(df, cat_names=["town"], cont_names=["x"]).preprocess.columns == ["x", "town"]
    assert "Left out 'alive'" in capsys.readouterr().out
    assert from_df(df, cat_names=[], cont_names=["x"]).preprocess.columns == ["x"]


@pytest.mark.parametrize("name", ["NA", "None", "n/a", "null"])
def test_a_category_that_pandas_reads_as_missing(name):
    text = DF.replace("US", name).to_csv(index=False)
    for dls in (from_text(text), from_df(pd.read_csv("train.csv"))):
        numbers, codes = encoded(dls, text)
        assert_same_bits((numbers, codes), encoded(dls, pd.read_csv("train.csv")))
        assert codes.unique().tolist() == [1, 2, 3]


def test_na_and_an_empty_cell_stay_two_categories():
    dls = from_text(DF.replace({"US": "NA", "EU": ""}).to_csv(index=False))
    assert dls.train.dataset.tensors[1].unique().tolist() == [1, 2, 3]


@pytest.mark.parametrize("other", ["", "EU"])
def test_a_frame_in_which_pandas_merged_two_categories_gets_a_message(other, capsys):
    DF.replace({"US": "NA", "EU": other}).to_csv("train.csv", index=False)
    dls = from_text(Path("train.csv").read_text())
    dls.test_dl("train.csv")
    dls.test_dl(pd.read_csv("train.csv", keep_default_na=False))
    dls.test_dl(pd.read_csv("train.csv", keep_default_na=False, na_values=[""]))
    assert "keep_default_na" not in capsys.readouterr().out
    dls.test_dl(pd.read_csv("train.csv"))
    assert ("'NA' was not a missing value" in capsys.readouterr().out) == (other == "")


def test_each_column_has_its_own_decimal_mark():
    df = DF.assign(other=DF.x / 2)
    expected = tensors(from_df(df))
    commas = df.assign(other=df.other.astype(str).str.replace(".", ","))
    assert_same_bits(tensors(from_text(commas.to_csv(sep="\t", index=False))), expected)
    assert_same_bits(tensors(from_df(commas)), expected)
    with pytest.raises(ValueError, match=r"line 2: the dot in '7\.125' could mark thousands"):
        from_text("x\tlist\ty\n7.125\t1,2\ta\n8.375\t3,4\tb\n")


def test_thousands_are_read_where_a_cell_or_the_option_shows_them():
    df = DF.assign(x=DF.x * 1000)
    expected = tensors(from_df(df))
    assert_same_bits(tensors(from_df(df.assign(x=df.x.map("{:,.1f}".format)))), expected)
    whole = df.assign(x=df.x.map("{:,.0f}".format))
    assert_same_bits(tensors(from_df(whole, decimal=".")), expected)
    with pytest.raises(ValueError, match="row 0: the comma in"):
        from_df(whole)


@pytest.mark.parametrize("decimal", [None, ","])
def test_training_with_decimal_commas_and_predicting_with_dots(decimal):
    dls = from_text(DF.to_csv(sep=";", decimal=",", index=False), decimal=decimal)
    expected = encoded(dls, [{"x": 7.125, "town": "EU"}])
    for items in ("x,town\n7.125,EU\n", "x;town\n7,125;EU\n", [{"x": "7,125", "town": "EU"}]):
        assert_same_bits(encoded(dls, items), expected)
    if decimal is None:
        assert_same_bits(encoded(dls, [{"x": "7.125", "town": "EU"}]), expected)
        with pytest.raises(ValueError, match=r"test\.csv, line 2: the dot in '7\.125'"):
            encoded(dls, "x;town\n7.125;EU\n")


def test_a_declared_decimal_comma_holds_for_prediction():
    df = DF.assign(x=DF.x * 15)
    learn = tabular_learner(from_text(df.to_csv(sep=";", decimal=",", index=False), decimal=","), layers=[8])
    for one in (learn, load_learner(learn.export())):
        Path("test.csv").write_text("x;town\n1.200;EU\n")
        np.testing.assert_array_equal(one.predict_df("test.csv"), one.predict_df([{"x": 1200, "town": "EU"}]))
        with pytest.raises(ValueError, match=r"the dot in '1\.200'"):
            one.predict({"x": "1.200", "town": "EU"})
    dls = from_df(df.assign(x=df.x.astype(str).str.replace(".", ",")), decimal=",")
    assert_same_bits(*(encoded(dls, [{"x": x, "town": "EU"}]) for x in ("1.200", 1200)))


@pytest.mark.parametrize("text", ["x,town\n1,Köln\n", "\ufeffx,town\n1,EU\n"])
def test_a_utf8_test_file_is_not_read_in_the_training_files_other_encoding(text):
    dls = from_text(DF.replace("US", "Köln").to_csv(index=False), encoding="cp1252")
    with pytest.raises(ValueError, match="looks like UTF-8, but the training file was read as cp1252"):
        encoded(dls, text)
    assert encoded(dls, "x,town\n1,EU\n")[1].all()


def test_numbers_that_are_not_text_have_no_decimal_mark():
    mixed = DF.x.astype(object).mask(DF.index == 0, str(DF.x[0]).replace(".", ","))
    for x in (mixed, DF.x.map(Decimal)):
        assert_same_bits(tensors(from_df(DF.assign(x=x), decimal=",")), tensors(from_df()))


def test_one_row_of_a_test_file_is_read_as_the_training_file_was():
    dls = from_text(DF.to_csv(sep="\t", index=False))
    assert_same_bits(encoded(dls, "x\ttown\n7.125\tEU\n"), encoded(dls, [{"x": 7.125, "town": "EU"}]))


def test_the_training_files_options_read_a_test_file_after_load_learner():
    df = DF.assign(x=DF.x * 1000, town=DF.town.replace("EU", "Köln"))
    text = df.assign(x=df.x.map("{:,.0f}".format).str.replace(",", ".")).to_csv(sep="~", decimal=",", index=False)
    learn = tabular_learner(from_text(text, delimiter="~", decimal=",", encoding="cp1252"), layers=[8])
    for one in (learn, load_learner(learn.export())):
        np.testing.assert_allclose(one.predict_df("train.csv"), learn.predict_df(df), rtol=1e-5)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("row", [0, 1, 15])
def test_a_value_that_looks_like_a_heading_loses_no_row(header, row):
    df = DF.assign(town=DF.town.mask(DF.index == row, "Target"))
    dls = from_text(df.to_csv(index=False, header=header), 2)
    assert_same_bits(tensors(dls), tensors(from_df(df)))
    assert len(encoded(dls, "1,EU\n0,US\n" if not header else "x,town\n1,EU\n0,US\n")[0]) == 2


def test_a_line_that_is_passed_over_and_may_be_data_is_named(capsys):
    assert_same_bits(tensors(from_text("Sales,by,town\n" + DF.to_csv(index=False))), tensors(from_df()))
    assert capsys.readouterr().out == "Reading train.csv from line 2, with the headings ['x', 'town', 'y'].\n"


def test_cells_below_the_sampled_lines_are_checked_too():
    text = pd.concat([DF] * 10).assign(x=np.arange(10 * N) / 4).to_csv(index=False)
    with pytest.raises(ValueError, match="line 1202: 'tbc' is not a plain number"):
        from_text(text + "tbc,EU,1\n")
    with pytest.raises(ValueError, match="line 1202 has 4 cells"):
        from_text(text + "1,Rome, Italy,1\n")
    with pytest.raises(ValueError, match="line 1204 has no label"):
        from_text(text + '1,"Rome\nItaly",1\n1,EU,\n')


def test_classes_in_a_file_keep_their_names():
    assert from_text("x,y\n1,0\n\n2,1\n3,1\n").vocab == ["0", "1"]
    assert from_text("x,y\n1,0\n2,NA\n3,NA\n").vocab == ["0", "NA"]
    assert from_text("x,y\n1,1.1\n2,1.10\n3,1.1\n", target=Category()).vocab == ["1.1", "1.10"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.map(lambda value: Decimal(str(value))),
        lambda x: x.map(lambda value: Decimal(str(value))).astype(pd.ArrowDtype(pa.decimal128(9, 3))),
        lambda x: x.astype("float64[pyarrow]"),
        lambda x: x.astype(str),
    ],
)
def test_numbers_of_any_dtype(convert):
    assert_same_bits(tensors(from_df(DF.assign(x=convert(DF.x), y=convert(DF.y)))), tensors(from_df()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda days: days.astype("timestamp[us][pyarrow]"),
        lambda days: days.dt.date.astype("date32[pyarrow]"),
        lambda days: days.dt.date,
        lambda days: days.dt.to_period("D"),
        *(lambda days, form=form: days.dt.strftime(form) for form in ("%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%Y/%m/%d")),
    ],
)
def test_dates_of_any_dtype_or_unambiguous_spelling(convert):
    days = DAYS.mask(DAYS.index == 3)
    assert_same_bits(tensors(from_df(DF.assign(day=convert(days)))), tensors(from_df(DF.assign(day=days))))


@pytest.mark.skipif(pd.__version__ < "3", reason="Before 3.0, pandas parses no date after 2262.")
def test_the_last_day_of_the_calendar():
    days = DAYS.astype("datetime64[s]").mask(DAYS.index % 9 == 0, np.datetime64("9999-12-31"))
    expected = tensors(from_df(DF.assign(day=days)))
    for same in (days.astype(str), days.dt.date):
        assert_same_bits(tensors(from_df(DF.assign(day=same))), expected)
    assert days.dt.date[0] == datetime.date.max and expected[0].isfinite().all()


def test_offsets_in_whole_hours_and_a_time_without_one():
    times = (DAYS + pd.Timedelta(hours=12)).dt.tz_localize("Europe/Berlin")
    as_text = times.astype(str).str.removesuffix(":00")
    assert set(as_text.str[-3:]) == {"+01", "+02"}
    assert_same_bits(*(tensors(from_df(DF.assign(at=at))) for at in (as_text, times.dt.tz_convert("UTC"))))
    dls = from_df(DF.assign(at=times))
    assert_same_bits(
        tensors(from_df(DF.assign(at=times.astype("timestamp[us, Europe/Berlin][pyarrow]")))), tensors(dls)
    )
    rows = DF[:2].assign(at=["2021-06-01 10:00:00Z", "2021-06-01 12:00:00"], x=1, town="EU")
    both, alone = encoded(dls, rows)[0], encoded(dls, rows[1:])[0]
    assert both[0].equal(both[1]) and both[1].equal(alone[0])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("São Paulo", unicodedata.normalize("NFD", "São Paulo")),
        ("West End", "West\N{NO-BREAK SPACE}End"),
        (0.1, float(np.float32(0.1))),
    ],
)
def test_a_category_in_another_spelling_is_known(one, other):
    for trained, new in ((one, other), (other, one)):
        dls = from_df(DF.assign(town=[trained, 2.5] * (N // 2)), cat_names="town")
        codes = encoded(dls, DF[:2].assign(town=[trained, new]))[1]
        assert codes[0] == codes[1] != 0
    if isinstance(one, str):
        assert from_df(DF.assign(town=[one, other] * (N // 2))).preprocess.n_codes == 2


def test_a_column_that_is_empty_only_in_prediction_gets_one_line(capsys):
    dls = from_df(DF.assign(day=DAYS, gaps=DF.x.mask(DF.x > 50)))
    encoded(dls, DF[:1].assign(day=DAYS, gaps=None))
    assert not capsys.readouterr().out
    for column in ("x", "town", "day", "gaps"):
        for _ in range(2):
            encoded(dls, DF.assign(day=DAYS, gaps=1).assign(**{column: None}))
        assert capsys.readouterr().out == f"There are no values in the column {column!r}. They count as missing.\n"


def test_whole_prices_are_numbers():
    df = DF.assign(y=(DF.y * 100).astype(int))
    assert from_df(df).target == from_text(df.to_csv(index=False)).target == Number()


def sides(dls, values):
    return [set(np.asarray(values)[rows.numpy()]) for rows in dls.splits]


def test_a_table_with_no_duplicates_has_the_plain_random_split():
    assert from_df().splits[1].tolist() == sorted(np.random.RandomState(0).permutation(N)[:24])


@pytest.mark.parametrize("times", [3, 20])
def test_duplicate_rows_stay_on_one_side(times, capsys):
    df = pd.concat([DF.assign(x=DF.x + RNG.random(N), y=RNG.choice(["a", "b"], N))] * times)
    train, valid = sides(from_df(df.assign(id=range(len(df)))), df.index)
    assert not train & valid and len(valid) == 24
    assert f"{N * (times - 1):,} of {N * times:,} rows repeat another" in capsys.readouterr().out


def test_rows_that_only_share_a_few_categories_are_not_duplicates():
    train, valid = sides(from_df(DF[["town"]].assign(y=DF.x > 50)), DF.town)
    assert train == valid == {"EU", "US", "Asia"}


def test_groups_stay_on_one_side_and_duplicates_do_not_join_them(capsys):
    df = DF.assign(x=np.arange(N) / 8, patient=np.arange(N) // 4)
    df.iloc[::4, :3] = df.iloc[[0] * (N // 4), :3].to_numpy()
    for seed, groups in enumerate(["patient", df.patient, df.patient.tolist()]):
        dls = from_df(df, groups=groups, ignore="patient", seed=seed)
        assert not set.intersection(*sides(dls, df.patient)) and dls.valid.n_items == 24
    assert not capsys.readouterr().out
    from_df(groups=np.arange(N) // 60)
    assert "Holding out 60 of 120 rows, not 24" in capsys.readouterr().out
    assert from_df(df, groups="patient").preprocess.columns == ["x", "town"]
    with pytest.raises(ValueError, match="only part of the group 0"):
        from_df(df, groups="patient", valid=[0])


@pytest.mark.parametrize("counter", [np.arange(N), 1000 + 3 * np.arange(N), np.arange(N)[::-1], RNG.permutation(N)])
def test_a_column_that_counts_the_rows_is_left_out(counter, capsys):
    df = DF.sort_values("y").assign(customer_no=counter)
    for load, source in ((from_df, df), (from_text, df.to_csv(index=False))):
        assert load(source).preprocess.columns == ["x", "town"]
        assert "Left out 'customer_no' (counts the rows)" in capsys.readouterr().out
    with_it = from_df(df, cont_names="customer_no")
    assert "customer_no" in with_it.preprocess.columns
    with pytest.raises(CheckpointError, match="encoded from other training rows or columns"):
        tabular_learner(from_df(df), layers=[8]).load(tabular_learner(with_it, layers=[8]).save("then"))


def test_a_column_that_the_table_is_sorted_by_is_no_counter():
    assert "people" in from_df(DF.assign(people=np.sort(RNG.choice(10**6, N, replace=False)))).preprocess.columns


def test_measurements_in_a_short_table_and_an_only_input_are_no_counters():
    areas = np.sort(np.random.default_rng(0).choice(800, 80, replace=False))
    assert "area" in from_df(DF[:80].assign(area=areas)).preprocess.columns
    assert "census" in from_df(DF[:22].assign(census=range(1790, 2010, 10))).preprocess.columns
    assert from_df(DF[["y"]].assign(year=range(1900, 1900 + N))).preprocess.columns == ["year"]


def test_a_row_of_totals_is_named():
    with pytest.raises(ValueError, match="line 122 says 'Total'"):
        from_text(DF.to_csv(index=False) + f"{DF.x.sum()},Total,{DF.y.sum()}\n")
    brand = from_df(DF.assign(town=["Shell", "Total"] * (N // 2)))
    assert brand.train.n_items + brand.valid.n_items == N
    assert_same_bits(tensors(from_df(DF.assign(note=[""] * (N - 1) + ["total"]), ignore="note")), tensors(from_df()))
    with pytest.raises(ValueError, match="says 'Total'"):
        from_df(DF.assign(name=[""] * (N - 1) + ["Total"])[["name", *DF]], ignore="name")


def test_a_word_far_down_a_column_of_numbers_parts_no_group():
    n = 20_000  # With this many columns, pandas parses them in several chunks.
    df = pd.DataFrame(np.ones((n, 40), int)).add_prefix("v").assign(y=np.arange(n) % 2, shop=np.arange(n) % 50)
    dls = from_text(df.to_csv(index=False) + "1," * 41 + "A7\n", groups="shop", cat_names=[], cont_names="v0")
    assert not set.intersection(*sides(dls, [*df.shop, -1]))
    assert not set.intersection(*sides(from_df(groups=[*range(60), *map(str, range(60))]), np.arange(N) % 60))


def test_leading_zeros_below_the_sampled_lines_are_kept():
    dls = from_text("postcode,y\n" + "35004,11\n35005,12\n" * 600 + "06001,01\n" * 9)
    assert dls.vocab == ["01", "11", "12"]
    assert [feature.kind for feature in dls.preprocess.features] == ["category"]


def test_a_space_before_a_quoted_cell():
    assert from_text('x,y\n1, "a, b"\n2, "c"\n3, "c"\n').vocab == ["a, b", "c"]


def test_empty_cells_after_the_last_column():
    df = pd.concat([DF] * 10, ignore_index=True)
    for text in (df.to_csv(index=False, lineterminator=", \n"), df.to_csv(index=False).rstrip() + ",,,\n,,\n"):
        assert_same_bits(tensors(from_text(text)), tensors(from_df(df)))
    with pytest.raises(ValueError, match="line 1202 has 6 cells"):
        from_text(df.to_csv(index=False) + "1,EU,1,,,more\n")


def test_first_rows_that_end_in_an_empty_cell_are_no_title():
    df = DF[["y", "town"]].assign(x=DF.x.mask(DF.index < 2))
    assert_same_bits(tensors(from_text(df.to_csv(index=False, header=False), 0)), tensors(from_df(df)))


def test_a_test_files_empty_rows_are_named(capsys):
    assert len(encoded(from_df(), "x,town\n1,EU\n,\n2,US\n")[0]) == 2
    assert len(encoded(from_df(DF[["x", "y"]]), 'x\n1\n""\n2\n')[0]) == 2
    assert capsys.readouterr().out.count("The empty lines [3] of test.csv get no prediction") == 2


def test_an_index_that_repeats_gets_a_line(capsys):
    from_df(DF.set_axis(np.arange(N) % 60))
    assert "df.reset_index(drop=True)" in capsys.readouterr().out


def test_a_databases_dates_and_missing_values():
    df = DF.assign(x=DF.x.mask(DF.x > 90), at=DAYS.dt.tz_localize("UTC"))
    text = df.to_csv(index=False, na_rep="\\N", date_format="%Y-%m-%d %H:%M:%S UTC")
    assert_same_bits(tensors(from_text(text)), tensors(from_df(df)))


def test_a_compressed_file_is_refused_with_advice():
    DF.to_csv("train.csv.gz")
    with pytest.raises(ValueError, match="Read a compressed file"):
        TabularDataLoaders.from_csv("train.csv.gz", "y")
