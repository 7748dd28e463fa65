import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit.data import Category, DataLoaders, Mask, MultiCategory, Number, Picture, Target, target_from_json

CLASSES, BITS = torch.tensor([0, 2, 1, 1]), torch.tensor([[0.0, 1, 1], [0, 0, 0], [1, 0, 0], [0, 1, 0]])
MASKS = torch.arange(64).view(4, 4, 4) % 3


def infer(y, loss, **options):
    return DataLoaders([(torch.zeros(4, 2), y)], **options).target_for(loss)


@pytest.mark.parametrize(
    ("y", "loss", "expected"),
    [
        (CLASSES, None, Category()),
        (CLASSES[:, None], None, Category()),
        (CLASSES, lambda p, y: 0, Category()),
        (CLASSES, nn.L1Loss(), Number()),
        (CLASSES, F.mse_loss, Number()),
        (CLASSES + 0.5, None, Number()),
        (BITS[:, 0], nn.BCEWithLogitsLoss(), Category()),
        (BITS, nn.BCELoss(), MultiCategory()),
        (BITS, nn.MSELoss(), Number()),
        (MASKS, None, Mask()),
        (MASKS, partial(F.cross_entropy, ignore_index=2), Mask(ignore_index=2)),
        (MASKS[:, None].clamp(max=1).float(), nn.BCEWithLogitsLoss(), Mask()),
        (MASKS[:, None] / 2, nn.BCEWithLogitsLoss(), Picture()),
        (MASKS[:, None] / 2, None, Picture()),
        (MASKS.flatten(1), None, Category()),
        (torch.rand(4, 12, 2) + 2, None, Number()),
        (MASKS.flatten(1), nn.CrossEntropyLoss(), Category(axis=1)),
        ({"boxes": BITS}, lambda p, y: 0, Target()),
    ],
)
def test_the_kind_follows_from_the_labels_and_the_loss(y, loss, expected):
    assert infer(y, loss) == expected


@pytest.mark.parametrize("y", [BITS, BITS[:, 0], BITS.long(), (MASKS > 0).float()])
def test_zeros_and_ones_are_not_guessed_at(y):
    with pytest.raises(ValueError, match="target="):
        infer(y, None)
    assert infer(y, None, target=Number()) == Number()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("target", "shape"), [(Category(), (4,)), (Category(), (4, 3)), (Mask(), (4, 3, 3))])
def test_class_losses_match_torch(target, shape, reduction):
    y, pred = torch.randint(3, shape), torch.randn(shape[0], 3, *shape[1:])
    ours, loss = pred.movedim(1, target.axis), target.loss(reduction)
    expected = F.cross_entropy(pred, y, reduction=reduction)
    for labels in (y, y.int(), y[..., None], F.one_hot(y, 3).movedim(-1, target.axis).double()):
        torch.testing.assert_close(loss(ours, labels), expected)
    torch.testing.assert_close(target.activate(ours, loss), pred.softmax(1).movedim(1, target.axis))


def test_ignored_pixels_do_not_count_even_when_there_are_no_others():
    pred, loss = torch.randn(4, 3, 4, 4, requires_grad=True), Mask(ignore_index=2).loss()
    assert torch.equal(loss(pred, MASKS), F.cross_entropy(pred, MASKS, ignore_index=2))
    nothing = loss(pred, torch.full_like(MASKS, 2))
    nothing.backward()
    assert nothing == 0 and not pred.grad.any()


def test_losses_never_broadcast():
    pred, y = torch.randn(4, 1), torch.randn(4)
    assert torch.equal(Number().loss()(pred, y), F.mse_loss(pred[:, 0], y))
    with pytest.raises(ValueError, match=r"shape \(4, 4\)"):
        Number().loss()(torch.randn(4, 4), y)
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        Category().loss()(pred, CLASSES)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (nn.CrossEntropyLoss(), lambda p: p.softmax(1)),
        (F.nll_loss, torch.exp),
        (nn.BCEWithLogitsLoss(), torch.sigmoid),
        (nn.BCELoss(), lambda p: p),
        (nn.HuberLoss(), lambda p: p),
        (lambda p, y: 0, lambda p: p.softmax(-1)),
    ],
)
def test_the_activation_is_the_losses(loss, expected):
    pred = torch.randn(2, 3, 4)
    assert torch.equal(Category().activate(pred, loss), expected(pred))


def test_decoding():
    names, probs = ["a", "b", "c"], torch.tensor([0.1, 0.7, 0.6])
    assert Category(names).decode(probs) == ("b", 1)
    assert Category(names).decode(torch.tensor([0.8])) == Category(names).decode(torch.tensor(0.8)) == ("b", 1)
    assert Category(names).decode(torch.eye(3).flip(0))[0] == ["c", "b", "a"]
    assert MultiCategory(names).decode(probs)[0] == ["b", "c"]
    assert torch.equal(Mask(names).decode(F.one_hot(MASKS[0]).movedim(-1, 0).float())[0], MASKS[0])
    assert Number().decode(torch.tensor([2049.0]))[0] == 2049


@pytest.mark.parametrize("target", [Mask(["a", "é"], 255), MultiCategory([1], threshold=0.2), Number(), Picture()])
def test_json_round_trip(target):
    assert target_from_json(json.loads(json.dumps(target.to_json()))) == target
