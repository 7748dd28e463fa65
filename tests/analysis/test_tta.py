import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from learnkit import DataLoaders, Learner
from learnkit.data import Loader

X = torch.rand(10, 2, 6, 8, generator=torch.Generator().manual_seed(0))
CLASSES, MASKS = torch.arange(10) % 3, X.argmax(1)


def shift(batch):
    return tuple(t.roll(1, -1) if t.ndim > 2 else t for t in batch)


def learner(y, model, augment=None):
    loaders = (Loader.from_dataset(TensorDataset(X, y), 4, training=t, augment=augment) for t in (True, False))
    return Learner(DataLoaders(*loaders), model, device="cpu")


def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(96, 3))


@pytest.mark.parametrize("added", [False, True])
def test_the_plain_pass_is_blended_with_the_augmented_ones(added):
    learn = learner(CLASSES, classifier(), None if added else shift)
    if added:
        learn.dls.train.add_tfm(shift)
    plain, moved = (learn.model(x).softmax(1) for x in (X, X.roll(1, -1)))
    torch.testing.assert_close(learn.tta(), (0.25 * plain + 0.75 * moved, CLASSES))
    torch.testing.assert_close(learn.tta(learn.dls.test_dl(X), use_max=True), (plain.maximum(moved), None))
    torch.testing.assert_close(learn.get_preds()[0], plain)
    torch.testing.assert_close(learn.to_fp16().tta(beta=0.5)[0], (plain + moved) / 2, atol=2e-3, rtol=0)


def test_each_pass_draws_its_own_augmentation():
    drawn = []
    learner(CLASSES, classifier(), lambda batch: drawn.append(torch.rand(()).item()) or batch).tta(n=5)
    assert len(set(drawn)) == 5 * 3


def test_masks_come_back_aligned():
    learn = learner(MASKS, nn.Conv2d(2, 2, 3, padding=1), shift)
    mirrored = [learn.model(X.flip(axes)).softmax(1).flip(axes) for axes in ([], [3], [2], [2, 3])]
    torch.testing.assert_close(learn.tta(), (sum(mirrored[:2]) / 2, MASKS))
    torch.testing.assert_close(learn.tta(flips="both")[0], sum(mirrored) / 4)
    pointwise = learner(MASKS, nn.Conv2d(2, 2, 1), shift)
    torch.testing.assert_close(pointwise.tta()[0], pointwise.get_preds()[0])


def test_flips_need_no_training_augmentation():
    learn = learner(CLASSES, classifier())
    with pytest.raises(ValueError, match="flips='horizontal'"):
        learn.tta()
    expected = (learn.model(X).softmax(1) + learn.model(X.flip(2)).softmax(1)) / 2
    torch.testing.assert_close(learn.tta(flips="vertical")[0], expected)


def test_what_cannot_be_lined_up_is_refused():
    points = learner(torch.rand(10, 3), classifier(), lambda batch: (batch[0].flip(-1), 1 - batch[1]))
    with pytest.raises(ValueError, match="changes the targets"):
        points.tta()
    tokens = learner(torch.randint(8, (10, 12)), nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 8)), shift)
    with pytest.raises(ValueError, match="cannot line up"):
        tokens.tta()
