"""from_arrays, Normalize, and new items."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from learnkit.data import ArrayItem, Category, DataLoaders, MultiCategory, Normalize

RNG = np.random.default_rng(0)
X, Y = RNG.normal(5, 3, (50, 3)), np.arange(50)
TABLE = pd.DataFrame(X, columns=["a", "b", "c"])


def whole(dl, part=0):
    return torch.cat([batch[part] for batch in dl.ordered().exact()])


def test_the_split_is_seeded_and_loses_nothing():
    a, b, c = (DataLoaders.from_arrays(X, Y, seed=seed) for seed in (0, 0, 1))
    assert whole(a.valid, 1).tolist() == whole(b.valid, 1).tolist() != whole(c.valid, 1).tolist()
    assert whole(a.valid, 1).tolist() == sorted(np.random.RandomState(0).permutation(50)[:10])
    assert sorted(whole(a.train, 1).tolist() + whole(a.valid, 1).tolist()) == Y.tolist()
    assert torch.equal(a.splits[1], whole(a.valid, 1))
    assert DataLoaders.from_arrays(X, Y, valid_pct=0).valid is None


def test_statistics_come_from_the_training_rows_and_leave_y_alone():
    x = np.column_stack([X, np.full(50, 0.1), 1.7e9 + Y / 8])
    dls = DataLoaders.from_arrays(x, Y * 1e4, normalize=True)
    train, valid = ((whole(dl, 1) / 1e4).long().numpy() for dl in (dls.train, dls.valid))
    np.testing.assert_allclose(whole(dls.valid), StandardScaler().fit(x[train]).transform(x[valid]), atol=1e-6)
    np.testing.assert_allclose(dls.normalize.decode(whole(dls.valid)), x[valid], rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3, 8, 8), (0, 2, 3)), ((8, 8, 3), (0, 1, 2)), ((2, 30), (0, 2)), ((30, 2), (0, 1)), ((8, 8), None), ((), None)],
)
def test_statistics_are_per_channel(shape, dims):
    x = torch.randint(256, (20, *shape), dtype=torch.uint8)
    dls = DataLoaders.from_arrays(x, Y[:20], valid_pct=0, normalize=True)
    torch.testing.assert_close(dls.normalize.mean, x.float().mean(dims).flatten())
    torch.testing.assert_close(dls.normalize.std, x.float().std(dims, correction=0).flatten())
    torch.testing.assert_close(dls.normalize.decode(whole(dls.train)[0]), x[0].float(), atol=1e-4, rtol=0)


def test_several_inputs_normalize_the_floats_and_keep_the_ids():
    dls = DataLoaders.from_arrays((Y[:, None], X, X * 100), Y, valid_pct=0, normalize=True)
    ids, a, b, _ = dls.train.first(50)
    assert ids.flatten().tolist() == Y.tolist()
    torch.testing.assert_close(a, b)
    assert a.mean().abs() < 1e-9
    item = dls.item_batch(([7], X[7], X[7] * 100))
    torch.testing.assert_close(item, (ids[7:8], a[7:8], b[7:8]))
    torch.testing.assert_close(whole(dls.test_dl((Y[:, None], X, X * 100)), 2), b)


def test_stats_are_shown_in_half_but_used_exactly():
    owner = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float16)
    dls = DataLoaders([(torch.tensor([[2049.5]]), torch.zeros(1))], normalize=Normalize([2049.0], [1e5]))
    view = dls.view(owner, normalize=Normalize(0, 1))
    assert (view.normalize.mean.dtype, view.normalize.mean.item(), view.normalize.std.item()) == (torch.half, 2048, 1e5)
    assert next(view.train.exact())[0].item() == pytest.approx(0.5e-5)
    owner.dtype = torch.float32
    assert view.normalize.mean.item() == dls.normalize.mean.item() == 2049


def test_json_keeps_every_bit_of_the_preprocessing():
    dls = DataLoaders.from_arrays((TABLE, X), Y, normalize=True)
    normalize, preprocess = json.loads(json.dumps([dls.normalize.to_json(), dls.preprocess.to_json()]))
    loaded = DataLoaders.for_inference(
        normalize=Normalize.from_json(normalize), preprocess=ArrayItem.from_json(preprocess)
    )
    item = (TABLE.iloc[0][::-1], X[0])
    torch.testing.assert_close(loaded.item_batch(item), dls.item_batch(item), rtol=0, atol=0)
    with pytest.raises(ValueError, match="without data"):
        loaded.one_batch()


def test_bad_statistics_are_refused():
    with pytest.raises(ValueError, match="std above 0"):
        Normalize([0, 0], [1, 0])
    with pytest.raises(ValueError, match=r"3 channels .* shape \(2, 1, 8, 8\)"):
        Normalize([0] * 3, [1] * 3)(torch.zeros(2, 1, 8, 8))


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, lambda y: pd.Series(y, dtype="category"), pd.DataFrame])
def test_names_become_a_vocabulary(wrap):
    dls = DataLoaders.from_arrays(X[:3], wrap(["NA", "dog", "NA"]), valid_pct=0)
    assert (dls.target, whole(dls.train, 1).tolist()) == (Category(["NA", "dog"]), [0, 1, 0])
    assert whole(dls.test_dl((X[:1], ["dog"]), with_labels=True), 1).tolist() == [1]
    assert whole(dls.test_dl([(X[0], "dog")], with_labels=True), 1).tolist() == [1]


def test_a_vocabulary_of_numbers_holds_the_labels_themselves():
    dls = DataLoaders.from_arrays(X[:3], [30, 10, 20], valid_pct=0, vocab=[10, 20, 30])
    assert whole(dls.train, 1).tolist() == [2, 0, 1]
    assert whole(dls.test_dl([(X[0], 30)], with_labels=True), 1).tolist() == [2]


def test_lists_of_names_are_several_labels():
    dls = DataLoaders.from_arrays(X[:3], [["b", "a"], [], ["b"]], valid_pct=0)
    assert (dls.target, whole(dls.train, 1).tolist()) == (MultiCategory(["a", "b"]), [[1, 1], [0, 0], [0, 1]])


def test_tables_of_mixed_types_and_awkward_arrays():
    table = pd.DataFrame({"n": pd.array([1, 2], dtype="Int64"), "flag": [True, False], "x": [0.5, 1.5]})
    for x in (table, np.array([[2, 0, 1.5], [1, 1, 0.5]], dtype=">f4")[::-1], table.to_numpy().tolist()):
        assert whole(DataLoaders.from_arrays(x, [0, 1], valid_pct=0).train).tolist() == [[1, 1, 0.5], [2, 0, 1.5]]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (TABLE.assign(b=TABLE.b.where(Y != 7)), Y, {}, r"column 'b' \(1 of 50 rows\), first in row 7"),
        (TABLE.assign(town="Ely"), Y, {}, "Column 'town' of x holds 'Ely'"),
        (X, np.where(Y == 3, np.nan, Y), {}, "y holds NaN .* row 3"),
        (X[:2], ["a", None], {}, "Row 1 of y has no label"),
        (X[:2], ["a", "b"], {"vocab": ["a"]}, "'b' in row 1 of y is not in the vocabulary"),
        (X, Y, {"vocab": ["a", "b"]}, "label 2 in row 2 of y"),
        (X, Y[:49], {}, "x has 50, y has 49"),
        (X[:0], Y[:0], {}, "at least one"),
        ([[1], [1, 2]], [0, 1], {}, "differ in length"),
        (X, Y, {"valid_pct": 20}, "fraction"),
        (X, Y, {"bs": 0}, "bs must be"),
        (X, Y, {"target": "category"}, "such as Category"),
    ],
)
def test_bad_arrays_get_an_error_that_names_the_place(x, y, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoaders.from_arrays(x, y, **options)


def test_every_form_of_an_item_is_treated_like_the_validation_data():
    dls = DataLoaders.from_arrays(TABLE, Y, normalize=True)
    dls.valid.add_tfm(lambda b: (b[0] * 2, *b[1:]))
    expected, rows = dls.valid.first(2)
    row, table = TABLE.iloc[int(rows[0])], TABLE.iloc[rows.tolist()].assign(extra="text")[["c", "extra", "a", "b"]]
    for item in (
        row[::-1],
        row.to_dict(),
        row.tolist(),
        tuple(row),
        torch.tensor(row.tolist(), dtype=float),
        table[:1],
    ):
        assert torch.equal(dls.item_batch(item)[0], expected[:1])
    values = torch.tensor(X[rows])
    for items in (
        table,
        table.to_dict("records"),
        X[rows],
        list(X[rows]),
        TensorDataset(values, rows),
        DataLoader(values),
    ):
        dl = dls.test_dl(items)
        assert torch.equal(whole(dl), expected)
        assert not dl.labelled


def test_adopt_tells_labels_from_a_second_input():
    dls = DataLoaders.from_arrays((X, X), Y)
    x = torch.tensor(X)
    assert not dls.adopt(DataLoader(TensorDataset(x, x), 4)).labelled
    assert dls.adopt(DataLoader(TensorDataset(x, x, x), 4)).labelled


def test_whole_numbers_suit_a_float_model_and_fractions_are_not_cut():
    assert DataLoaders([(torch.zeros(2, 3), torch.zeros(2))]).item_batch([1, 2, 3])[0].dtype == torch.float32
    dls = DataLoaders.from_arrays(np.array([[0], [2]]), [0, 1], valid_pct=0, normalize=True)
    assert dls.item_batch([1.5])[0].item() == 0.5


@pytest.mark.parametrize("item", ["cat.jpg", Path("cat.jpg"), np.zeros((8, 8, 3)), np.zeros((3, 8, 8), "u1"), [1.0]])
def test_unknown_preprocessing_is_asked_for(item):
    batches = [(torch.zeros(2, 3, 8, 8), torch.zeros(2))]
    with pytest.raises((TypeError, ValueError), match="preprocess="):
        DataLoaders(batches).item_batch(item)
    assert DataLoaders(batches, preprocess=lambda _: np.ones((3, 8, 8))).item_batch(item)[0].shape == (1, 3, 8, 8)
