import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import CheckpointError, DataLoaders, Learner, MultiCategory, Normalize, Number, load_learner
from learnkit.callbacks import Checkpoint

X = torch.arange(20.0)[:, None]
Y = (torch.arange(20) % 5 == 0).long()
MASK = np.arange(20) % 4 == 1


def drawn(dls, seed=0):
    return torch.cat([x[:, 0] for x, _ in dls.train.exact(seed=seed)]).long().bincount(minlength=20)


@pytest.mark.parametrize(
    "valid",
    [
        MASK,
        MASK.tolist(),
        MASK.astype(int),
        torch.tensor(MASK),
        pd.Series(MASK, dtype="boolean"),
        [17, 1, 5, 9, 13],
        range(1, 20, 4),
    ],
)
def test_a_mask_or_positions_choose_the_validation_rows(valid):
    for dls in (DataLoaders.from_arrays(X, Y, valid=valid), DataLoaders.from_dsets(TensorDataset(X, Y), valid)):
        assert dls.valid.first(20)[0][:, 0].tolist() == dls.splits[1].tolist() == [1, 5, 9, 13, 17]
        assert drawn(dls).tolist() == (~MASK).tolist()


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (np.arange(20) % 5, "If they are folds"),
        (MASK[:10], "10 entries, but there are 20 rows"),
        ([3, 20], "from 3 to 20"),
        ([], "takes none"),
        (np.ones(20, bool), "takes all"),
        (0.2, "valid_pct"),
    ],
)
def test_what_is_neither_is_refused(valid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoaders.from_arrays(X, Y, valid=valid)


def test_each_row_is_drawn_its_share_of_times_give_or_take_one():
    weights = torch.arange(20.0) % 7
    dls = DataLoaders.from_arrays(X, Y, bs=5, valid=MASK, weights=weights)
    expected = weights * ~torch.tensor(MASK)
    expected *= 15 / expected.sum()
    epochs = torch.stack([drawn(dls, seed) for seed in range(300)])
    assert (epochs - expected).abs().max() < 1 and (epochs.float().mean(0) - expected).abs().max() < 0.1


def test_balanced_weights_for_arrays_datasets_and_several_labels():
    tags = torch.stack([Y, torch.ones(20)], 1)
    for dls in (
        DataLoaders.from_arrays(X, Y, 0, weights="balanced"),
        DataLoaders.from_dsets(TensorDataset(X, Y), weights="balanced"),
        DataLoaders.from_arrays(X, tags, 0, weights="balanced", target=MultiCategory(["rare", "all"])),
    ):
        assert np.mean([drawn(dls, seed)[::5].sum() for seed in range(50)]) == pytest.approx(10.5, abs=1)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (X, {"weights": "balanced"}, "needs labels that are classes"),
        (Y, {"weights": "balanced", "target": Number()}, "needs labels that are classes"),
        (Y, {"weights": [1, 2]}, "each of the 20 rows"),
        (Y, {"weights": -X[:, 0]}, "not negative"),
        (Y, {"weights": "balanced", "shuffle": False}, "shuffle=False"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        DataLoaders.from_arrays(X, y, **options)


def test_a_checkpoint_is_not_for_other_weights():
    def fit(weights):
        Learner(DataLoaders.from_arrays(X, Y, weights=weights), nn.Linear(1, 2)).fit(1, cbs=Checkpoint("run.pth"))

    fit(X[:, 0])
    with pytest.raises(CheckpointError, match="sampling weights"):
        fit(20 - X[:, 0])


def test_a_new_batch_size_is_used_or_refused():
    learn = Learner(DataLoaders.from_arrays(X, Y, bs=16), nn.Linear(1, 2))
    learn.dls.bs = 4
    learn.fit(1)
    assert len(learn.recorder.losses) == 4 and learn.dls.valid.bs == 4
    with pytest.raises(ValueError, match="loader of your own"):
        DataLoaders(DataLoader(TensorDataset(X, Y), 4)).bs = 8


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(96, 2)

    def forward(self, a, b):
        return self.head(torch.cat([a, b], 1).flatten(1))


def test_a_file_that_says_nothing_of_pairs_goes_on_normalizing_the_first_image_only(monkeypatch):
    images = torch.rand(20, 3, 4, 4), torch.rand(20, 3, 4, 4)

    def learner(**options):
        return Learner(DataLoaders.from_arrays(images, Y, normalize=Normalize(0.5, 0.1, **options)), Twins())

    old, to_json = learner(pairs=False), Normalize.to_json
    with monkeypatch.context() as patch:
        patch.setattr(Normalize, "to_json", lambda self: {k: v for k, v in to_json(self).items() if k != "pairs"})
        exported, saved = old.export(), old.save("old")
    item = images[0][0], images[1][0]
    expected = old.model((item[0][None] - 0.5) / 0.1, item[1][None]).softmax(1)[0]
    for learn in (load_learner(exported, Twins()), learner().load(saved)):
        torch.testing.assert_close(learn.predict(item)[2], expected)


def test_groups_are_held_out_whole_and_a_large_one_is_passed_over():
    groups = np.array([0] * 12 + [1, 1, 2, 2, 3, 3, 4, 4])
    for seed in range(5):
        held_out = groups[DataLoaders.from_arrays(X, Y, groups=groups, seed=seed).splits[1]]
        assert np.unique(held_out, return_counts=True)[1].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1] * 20, "in one group"), ([1, 2], "each of the 20 rows"), ([*range(19), None], "no value at position 19")],
)
def test_groups_that_allow_no_split_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        DataLoaders.from_arrays(X, Y, groups=groups)
