import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from learnkit import Category, DataLoaders, Learner, MultiCategory, Number

X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"], index=range(100, 120))


def test_a_dataframe_keeps_its_index_and_one_logit_gives_both_classes():
    dls = DataLoaders.from_arrays(X, np.where(X.a > 0, "prediction", "no"))
    learn = Learner(dls, nn.Linear(2, 1), nn.BCEWithLogitsLoss())
    frame = learn.predict_df(X[["b", "a"]])
    assert frame.index.equals(X.index) and list(frame.columns) == ["prediction", "no", "prediction_"]
    np.testing.assert_allclose(
        frame.prediction_, learn.model(torch.tensor(X.values).float()).detach().sigmoid()[:, 0], 1e-5
    )
    assert frame.prediction.tolist() == [learn.predict(row)[0] for _, row in X.iterrows()]


class ThreeHeads(nn.Linear):
    def forward(self, x):
        return super().forward(x).split([2, 2, 1], 1)


def test_each_head_has_its_columns():
    target = {"side": Category(), "tags": MultiCategory(["p", "q"]), "size": Number()}
    dls = DataLoaders.from_arrays(X, (np.where(X.a > 0, "r", "l"), (X > 0) * 1.0, X.b), target=target)
    learn = Learner(dls, ThreeHeads(2, 5))
    row = learn.predict_df(X).iloc[3]
    assert list(row.index) == [
        "prediction_side",
        "side_l",
        "side_r",
        "prediction_tags",
        "tags_p",
        "tags_q",
        "prediction_size",
    ]
    side, tags, size = learn.predict(X.iloc[3])[0]
    assert (row.prediction_side, row.prediction_tags) == (side, tags) and abs(row.prediction_size - size) < 1e-6


class Shouted(Category):
    def decode(self, probs):
        label, index = super().decode(probs)
        return label.upper(), index


@pytest.mark.parametrize(
    "target", [Category(list("pqr"), axis=1), Shouted(list("pqr")), MultiCategory(list("pqr"), threshold=0.55)]
)
def test_each_rows_prediction_is_what_predict_gives(target):
    y = torch.eye(3)[torch.arange(20) % 3] if isinstance(target, MultiCategory) else torch.arange(20) % 3
    learn = Learner(DataLoaders.from_arrays(X, y, target=target), nn.Linear(2, 3))
    expected = [learn.predict(row)[0] for _, row in X.iterrows()]
    assert learn.predict_df(X).prediction.tolist() == expected and len(set(map(str, expected))) > 1


def test_the_validation_rows_keep_their_index():
    learn = Learner(DataLoaders.from_arrays(X, X.a), nn.Linear(2, 1))
    found = learn.predict_df().prediction
    np.testing.assert_allclose(found, learn.predict_df(X).prediction[found.index], rtol=1e-5)
