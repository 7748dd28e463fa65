"""Points, boxes and pictures, from their labels to predictions in the photo's pixels."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import nms

from learnkit import Boxes, DataLoaders, Interpretation, Learner, Normalize, Picture, Points, load_learner
from learnkit.vision import ImageDataLoaders, ImageError, get_image_files, load_image, unet_learner, vision_learner

TINY = "test_resnet"
BOX = ["x", "y", "w", "h", "colour"]


@pytest.fixture
def squares(save):
    """A red or a green square on each of 40 photos of 128 × 96."""
    rng, rows = np.random.default_rng(0), []
    for i in range(40):
        pixels = rng.integers(60, size=(96, 128, 3), dtype=np.uint8)
        x, y = rng.integers(88), rng.integers(56)
        pixels[y : y + 40, x : x + 40, i % 2] = 255
        rows.append((save(f"squares/{i}.png", pixels).stem, x, y, 40, 40, ["red", "green"][i % 2]))
    return pd.DataFrame(rows, columns=["id", *BOX])


def test_points_are_learnt_in_fp16_and_predicted_in_the_photos_pixels(squares, device):
    df = squares.assign(x=squares.x + 20, y=squares.y + 20)
    dls = ImageDataLoaders.from_df(df, "squares", label_col=["x", "y"], target=Points(), size=32, bs=8)
    learn = vision_learner(dls, TINY, False, device=device).to_fp16()
    learn.fit_one_cycle(6, 1e-2)
    frame = learn.predict_df()
    found, true = np.array(frame.prediction.tolist())[:, 0], df[["x", "y"]].to_numpy()[frame.index]
    assert np.abs(found - true).mean() < 4
    served = load_learner(learn.export())
    np.testing.assert_allclose(served.predict(f"squares/{frame.item.iloc[0]}")[0][0], found[0], atol=0.5)
    ring, cross = learn.show_results(1).axes[0].lines
    np.testing.assert_allclose(ring.get_xydata()[0] + 0.5, true[0] * [32 / 128, 32 / 96], atol=1e-3)
    np.testing.assert_allclose(cross.get_xydata()[0] + 0.5, found[0] * [32 / 128, 32 / 96], atol=0.2)
    with pytest.raises(ValueError, match="cannot average points"):
        learn.predict_df("squares", tta=True)


def detector(n_classes):
    layers = [(nn.Conv2d(a, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ReLU()) for a in (3, 32, 32)]
    backbone = nn.Sequential(*(layer for block in layers for layer in block))
    backbone.out_channels = 32
    head, anchors = FCOSHead(32, 1, n_classes, num_convs=1), AnchorGenerator(((8,),), ((1.0,),))
    return FCOS(backbone, n_classes, 48, 64, anchor_generator=anchors, head=head, detections_per_img=10)


@pytest.fixture
def nms_on_any_device(monkeypatch):
    """A simulated GPU lacks torchvision's own CUDA kernels."""
    if "stand_in_gpu" in sys.modules:
        monkeypatch.setattr(
            "torchvision.ops.boxes.nms", lambda b, s, iou: nms(b.cpu().float(), s.cpu().float(), iou).to(b.device)
        )


def test_a_torchvision_detector_trains_in_fp16_and_is_scored_and_drawn(squares, device, nms_on_any_device):
    dls = ImageDataLoaders.from_df(squares, "squares", label_col=BOX, target=Boxes(format="xywh"), size=(48, 64), bs=8)
    assert [text.get_text() for text in dls.show_batch(1).axes[0].texts] in (["red"], ["green"])
    learn = Learner(
        dls, detector(len(dls.vocab)), metrics=MeanAveragePrecision("xywh", class_metrics=True), device=device
    ).to_fp16()
    learn.fit_one_cycle(12, 5e-3)
    reference = MeanAveragePrecision()
    reference.update(*learn.get_preds())
    scores = learn.validate()
    assert scores["map_50"] > 0.9 and scores["map"] == pytest.approx(float(reference.compute()["map"]))
    assert (scores["map_of_1"] + scores["map_of_2"]) / 2 == pytest.approx(scores["map"], abs=1e-6)
    row = squares.iloc[int(dls.splits[1][0])]
    for each in (learn, load_learner(learn.export(), detector(3))):
        found, _, _ = each.predict(f"squares/{row.id}.png")
        assert found["labels"][0] == row.colour
        np.testing.assert_allclose(found["boxes"][0], [row.x, row.y, row.x + 40, row.y + 40], atol=7)
    assert learn.predict_df().prediction.iloc[0]["labels"][0] == row.colour
    target, prediction = learn.show_results(1).axes
    assert target.patches[0].get_width() == 20 and prediction.texts[0].get_text().startswith(row.colour)
    assert len(Interpretation.from_learner(learn).plot_top_losses(2).axes) == 4


def test_a_detector_with_no_class_for_the_background_is_told_so(squares, device):
    dls = ImageDataLoaders.from_df(squares, "squares", label_col=BOX, target=Boxes(format="xywh"), size=(48, 64), bs=8)
    with pytest.raises(ValueError, match=r"label 2, .* only 2 classes .*num_classes=len\(dls.vocab\)"):
        Learner(dls, detector(2), device=device).fit(1)


def test_a_table_has_a_row_for_each_box_and_an_empty_one_for_none(squares):
    text = 'image_id,bbox\n0,"[1, 2, 30, 40]"\n1,\n0,"[50.5, 2, 30, 40]"\n2,"[5, 6, 7, 8]"\n'
    with open("squares/labels.csv", "w") as file:
        file.write(text)
    options = {"target": Boxes(format="xywh"), "size": (96, 128)}
    dls = ImageDataLoaders.from_csv("squares", valid=[3], **options)
    assert [y["boxes"].tolist() for y in dls.train.first(2)[1]] == [[[1, 2, 31, 42], [50.5, 2, 80.5, 42]], []]
    assert (dls.vocab, dls.valid.item_names) == (["background", "object"], ["2.png"])
    with pytest.raises(ValueError, match=r"Some boxes of 0\.png"):
        ImageDataLoaders.from_csv("squares", valid=[0], **options)


@pytest.mark.parametrize(
    ("label", "target", "message"),
    [
        (([[50, 20, 30, 30]], ["a"]), Boxes(), "no area when it is taken as xyxy"),
        (([[0.1, 0.2, 0.5, 0.6]], ["a"]), Boxes(), "fractions"),
        (([[90, 60, 120, 90]], ["a"]), Boxes(format="xywh"), "128 wide and 96 high, but has coordinates"),
        (([[1, 2, 3, 4]], ["a", "b"]), Boxes(), "1 boxes and 2 classes"),
        ([[1, 2, 3, 4]], Boxes(), r"is \(boxes, classes\)"),
        ((10, float("nan")), Points(), "none missing"),
        ((-1, -1), Points(), "often marks"),
        ((10, 127), Points(), r"x \(across\) and then y"),
        ((10, 20), Points(["left eye", "right eye"]), "1 points, not 2"),
        ("nowhere.png", Picture(), "do not exist"),
        (np.zeros((128, 96, 3), np.uint8), Picture(), "must show the same view"),
    ],
)
def test_a_label_that_cannot_be_right_is_named(squares, label, target, message):
    with pytest.raises((ValueError, FileNotFoundError, ImageError), match=message):
        ImageDataLoaders.from_path_func("squares", lambda file: label, target=target, size=16).one_batch()


def test_columns_of_widths_are_not_taken_for_corners(squares):
    with pytest.raises(ValueError, match="format='xywh'"):
        ImageDataLoaders.from_df(squares, "squares", label_col=BOX, target=Boxes())


@pytest.mark.parametrize(("given", "wanted"), [(1, 3), (3, 1)])
def test_a_picture_may_have_other_channels_than_its_image(squares, given, wanted):
    target, files = Picture(channels=wanted), get_image_files("squares")[:5]
    dls = ImageDataLoaders.from_path_func("squares", files, lambda file: file, target=target, channels=given, size=32)
    learn = unet_learner(dls, TINY, False).to_fp16()
    learn.fit(1)
    x, y = dls.valid.first(1)
    assert (x.shape[1], y.shape[1]) == (given, wanted)
    assert load_learner(learn.export()).predict("squares/0.png")[0].shape == (wanted, 32, 32)
    assert len(learn.show_results(1).axes) == 3


def test_a_colour_target_for_a_grey_image_needs_its_channels(squares, save):
    options = {"target": Picture(), "channels": 1, "size": 16}
    with pytest.raises(ImageError, match=r"Picture\(channels=3\)"):
        ImageDataLoaders.from_path_func("squares", lambda file: file, **options).one_batch()
    grey = save("grey.png", np.full((96, 128), 51, np.uint8))
    y = ImageDataLoaders.from_path_func("squares", lambda file: grey, **options).valid.first(1)[1]
    torch.testing.assert_close(y, torch.full((1, 1, 16, 16), 0.2))


def blurred(y):
    return F.interpolate(F.interpolate(y, scale_factor=0.5, mode="area"), scale_factor=2, mode="bilinear")


@pytest.mark.parametrize("shrink", [blurred, lambda y: F.interpolate(y, scale_factor=0.5, mode="area")])
def test_super_resolution_beats_its_input(shrink):
    y = F.interpolate(torch.rand(80, 3, 11, 11), 32)
    learn = unet_learner(DataLoaders.from_arrays(shrink(y), y, bs=4), TINY, False).to_fp16()
    learn.fit_one_cycle(2, 1e-2)
    preds, y = learn.get_preds()
    bicubic = F.interpolate(shrink(y), 32, mode="bicubic")
    assert F.mse_loss(preds, y) < 0.8 * F.mse_loss(bicubic, y)
    torch.testing.assert_close(load_learner(learn.export()).predict(shrink(y)[0])[0], preds[0], atol=1e-2, rtol=0)


@pytest.mark.real_data
@pytest.mark.pretrained
def test_super_resolution_of_photos_from_files_beats_its_input(real_data, save):
    files = get_image_files(real_data("cifar10.tar.gz") / "cifar10/valid")[::10]
    for i, file in enumerate(files):
        save(f"blurred/{i}.png", (255 * blurred(load_image(file)[None])[0]).round().byte().permute(1, 2, 0).numpy())
    dls = ImageDataLoaders.from_path_func("blurred", lambda f: files[int(f.stem)], target=Picture(), size=32, bs=8)
    learn = unet_learner(dls).to_fp16()
    learn.fine_tune(2)
    x, y = (torch.cat(part) for part in zip(*dls.valid, strict=True))
    assert learn.validate()["rmse"] < 0.85 * F.mse_loss(x, y).sqrt()


def test_a_pair_of_images_is_normalized_and_drawn_as_a_pair():
    a, b = torch.zeros(4, 3, 16, 16), torch.zeros(4, 3, 16, 16)
    a[:, 0] = b[:, 2] = 1
    dls = DataLoaders(
        [(a, b, torch.arange(4) % 2)], normalize=Normalize(0.5, 0.25, pairs=True), vocab=["other", "same"]
    )
    torch.testing.assert_close(dls.one_batch()[:2], (4 * a - 2, 4 * b - 2))
    drawn = dls.show_batch(2).axes[0].images[0].get_array()
    assert drawn[0, [0, 16, -1]].tolist() == [[1, 0, 0], [1, 1, 1], [0, 0, 1]]
