"""Mistakes that would otherwise silently train a wrong model."""

import io
import shutil
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

from learnkit import CheckpointError, Learner, Normalize
from learnkit.callbacks import Checkpoint, SaveModelCallback
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders, load_image, unet_learner, vision_learner


def loaders(photos, **options):
    return ImageDataLoaders.from_folder(photos, size=8, bs=8, num_workers=0, **options)


def small(dls):
    return Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))


def test_a_weights_file_must_fill_the_encoder(photos, scenes):
    network = timm.create_model("resnet10t")
    torch.save(network.state_dict(), "right.pth")
    learn = vision_learner(loaders(photos), "resnet10t", pretrained="right.pth")
    assert torch.equal(learn.model.encoder.layer4[0].conv1.weight.cpu(), network.layer4[0].conv1.weight)
    with pytest.raises(ValueError, match=r"lacks \d+ of resnet10t's weights.*learn.load"):
        vision_learner(loaders(photos), "resnet10t", pretrained=learn.save("own"))
    masks = SegmentationDataLoaders.from_folders("images", "masks", codes=["b", "g", "r"], size=32)
    with pytest.raises(ValueError, match="lacks"):
        unet_learner(masks, "resnet10t", pretrained="models/own.pth")


def test_loaders_that_number_the_classes_differently_are_refused(photos):
    learn = small(loaders(photos))
    shutil.copytree(photos, "fewer", ignore=shutil.ignore_patterns("blue"))
    for other in (loaders("fewer"), loaders(photos, vocab=["red", "green", "blue"])):
        with pytest.raises(ValueError, match=r"vocab=learn\.dls\.vocab"):
            learn.validate(other.valid)
        with pytest.raises(ValueError, match=r"vocab=learn\.dls\.vocab"):
            learn.dls = other
    assert set(learn.get_preds(loaders("fewer", vocab=learn.dls.vocab).valid)[1].tolist()) == {1, 2}


def test_the_best_models_file_knows_its_classes(photos):
    small(loaders(photos)).fit(1, cbs=SaveModelCallback())
    with pytest.raises(CheckpointError, match="other classes"):
        small(loaders(photos, vocab=["red", "green", "blue"])).load("model")


@pytest.mark.parametrize(("train", "test"), [("training_set", "test_set"), ("seg_train", "seg_test")])
def test_split_folders_are_not_taken_for_classes(photos, train, test):
    for name in (train, test):
        shutil.copytree(photos, f"data/{name}")
    with pytest.raises(ValueError, match="train= and valid="):
        loaders("data")
    assert loaders("data", train=train, valid=test).vocab == ["blue", "green", "red"]


def test_class_folders_that_differ_only_in_capitals(photos):
    for name in ("train", "valid"):
        shutil.copytree(photos, f"data/{name}")
    shutil.move("data/valid/blue", "data/valid/Blue")
    with pytest.raises(ValueError, match="Spell them alike"):
        loaders("data")


@pytest.mark.parametrize(
    ("change", "named"),
    [({"augment": [v2.RandomRotation(30)]}, "augmentation"), ({"normalize": Normalize(0.5, 0.1)}, "normalization")],
)
def test_a_checkpoint_is_not_for_other_augmentation_or_statistics(photos, change, named):
    same = {"augment": [v2.RandomRotation(10)], "normalize": Normalize(0.5, 0.2)}
    for _ in range(2):
        small(loaders(photos, **same)).fit(1, cbs=Checkpoint("run.pth"))
    with pytest.raises(CheckpointError, match=named):
        small(loaders(photos, **same | change)).fit(1, cbs=Checkpoint("run.pth"))


@pytest.mark.parametrize(
    "loss_func", [nn.CrossEntropyLoss(label_smoothing=0.1), partial(F.cross_entropy, label_smoothing=0.1)]
)
def test_torchs_losses_leave_out_the_ignored_class(scenes, loss_func):
    dls = SegmentationDataLoaders.from_folders("images", "masks", codes=["b", "g", "void"], ignore="void", size=16)
    learn = Learner(dls, nn.Conv2d(3, 3, 1), loss_func)
    logits, y = learn.get_preds(act=lambda pred: pred)
    expected = F.cross_entropy(logits, y, ignore_index=2, label_smoothing=0.1).item()
    assert learn.validate()["valid_loss"] == pytest.approx(expected)


def test_an_upload_is_read_as_its_file_is(photos):
    file = photos / "red/red0.png"
    assert torch.equal(load_image(io.BytesIO(file.read_bytes())), load_image(file))
    learn = small(loaders(photos))
    assert torch.equal(learn.predict(io.BytesIO(file.read_bytes()))[2], learn.predict(file)[2])
