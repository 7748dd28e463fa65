"""Transforms see the whole photo, and move whatever lies on it."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from learnkit import Boxes, Picture, Points
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders, aug_transforms

STRONG = aug_transforms(mult=2, flip_vert=True, max_lighting=0, min_scale=0.6)
MOVES = [True, False, STRONG, [v2.RandomHorizontalFlip(), v2.RandomResizedCrop(40, (0.7, 1))], [v2.RandomRotation(20)]]
MOVES += [[v2.RandomVerticalFlip(), v2.RandomHorizontalFlip()], [*STRONG, v2.Identity()]]


def copies(file, n, labels=None, **options):
    labels = list("ab") * (n // 2) if labels is None else [labels] * n
    return ImageDataLoaders.from_lists(".", [file] * n, labels, bs=n, valid_pct=0, **{"size": 32, **options})


@pytest.fixture
def spot(save):
    """A white box from (70, 30) to (90, 44) on a black photo of 160 × 90."""
    pixels = np.zeros((90, 160, 3), np.uint8)
    pixels[30:44, 70:90] = 255
    return save("spot.png", pixels)


@pytest.mark.parametrize("transform", [v2.RandomResizedCrop(32), v2.Compose([v2.Resize(36), v2.RandomCrop(32)])])
def test_a_crop_finds_an_object_at_the_edge_as_often_as_in_torchvision(save, transform):
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[:, :40] = 255
    file = save("wide.png", pixels)
    seen = (copies(file, 400, augment=transform).one_batch()[0].amax((1, 2, 3)) > 0.5).sum()
    expected = sum(np.asarray(transform(Image.open(file))).max() > 127 for _ in range(400))
    assert expected > 100 and abs(seen - expected) < 45


@pytest.mark.parametrize("augment", [aug_transforms(max_lighting=0), [v2.RandomCrop(32)]])
def test_both_ends_of_a_wide_photo_are_seen(save, augment):
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[:, :30, 0] = pixels[:, -30:, 1] = 255
    x, _ = copies(save("wide.png", pixels), 100, augment=augment).one_batch()
    assert ((x.amax((2, 3)) > 0.5).sum(0)[:2] > 15).all()


def test_a_small_crop_has_the_photos_own_detail(save):
    stripes = save("stripes.png", np.tile(np.uint8([0, 0, 255, 255]), (96, 24)))
    x, _ = copies(stripes, 10, augment=v2.RandomResizedCrop(32, (0.11, 0.11), (1, 1))).one_batch()
    assert x.std((1, 2, 3)).min() > 0.45


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("augment", MOVES)
def test_a_point_stays_on_what_it_marks(spot, augment, resize):
    x, y = copies(spot, 30, (80, 37), target=Points(), augment=augment, resize=resize, size=(48, 64)).one_batch()
    brightness = x[:, 0] / x[:, 0].sum((1, 2), keepdim=True)
    centres = torch.stack(
        [brightness.sum(1) @ (torch.arange(64) + 0.5), brightness.sum(2) @ (torch.arange(48) + 0.5)], 1
    )
    whole = (y[:, 0].abs() < 0.6).all(1)
    assert y.shape == (30, 1, 2) and whole.sum() > 15
    torch.testing.assert_close(((y[:, 0] + 1) * torch.tensor([32, 24]))[whole], centres[whole], atol=0.8, rtol=0)


FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
EXPAND = v2.RandomRotation(180, v2.InterpolationMode.BILINEAR, expand=True)


@pytest.mark.parametrize(
    "augment",
    [
        [*FLIPS, v2.Identity()],
        v2.Compose([v2.RandomApply(torch.nn.ModuleList(FLIPS)), v2.RandomChoice(FLIPS), v2.RandomOrder(FLIPS)]),
        EXPAND,
    ],
)
def test_a_point_is_exact_under_torchvisions_flips_and_expanding_rotation(spot, augment):
    before = repr(augment)
    x, y = copies(spot, 30, (80, 37), target=Points(), augment=augment, size=(90, 160)).one_batch()
    brightness = x[:, 0] / x[:, 0].sum((1, 2), keepdim=True)
    across, down = brightness.sum(1) @ (torch.arange(160) + 0.5), brightness.sum(2) @ (torch.arange(90) + 0.5)
    torch.testing.assert_close((y[:, 0] + 1) * torch.tensor([80, 45]), torch.stack([across, down], 1), atol=0.1, rtol=0)
    assert len(down.unique()) > 1 and repr(augment) == before


@pytest.mark.parametrize("augment", [EXPAND, v2.Compose([EXPAND, *FLIPS]), v2.RandomRotation((90, 90), expand=True)])
def test_boxes_follow_a_rotation_that_expands_the_image(spot, augment):
    labels = [([[70, 30, 90, 44]], ["spot"])] * 60 + [([], [])] * 4
    options = {"target": Boxes(), "augment": augment, "size": (90, 160), "valid_pct": 0}
    found = 0
    for image, y in zip(*ImageDataLoaders.from_lists(".", [spot] * 64, labels, **options).one_batch(), strict=True):
        weights = image[0] / image[0].sum()
        centre = [weights.sum(0) @ (torch.arange(160) + 0.5), weights.sum(1) @ (torch.arange(90) + 0.5)]
        for box in y["boxes"]:
            torch.testing.assert_close((box[:2] + box[2:]) / 2, torch.stack(centre), atol=0.1, rtol=0)
            found += 1
    assert found == 60


def test_an_expanding_rotation_about_another_centre_is_refused_at_once(spot):
    with pytest.raises(ValueError, match="without center="):
        copies(spot, 2, (80, 37), target=Points(), augment=v2.RandomRotation(30, expand=True, center=(0, 0)))


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("augment", MOVES)
def test_a_box_stays_around_its_object(spot, augment, resize):
    label = [[70, 30, 20, 14]], ["spot"]
    dls = copies(spot, 20, label, target=Boxes(format="xywh"), augment=augment, resize=resize, size=(72, 96))
    for image, y in zip(*dls.one_batch(), strict=True):
        rows, columns = (image[0] > 0.3).nonzero().T
        found = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        torch.testing.assert_close(y["boxes"], found, atol=2.2, rtol=0)
        assert y["labels"].tolist() == [1]


def test_a_box_that_a_crop_leaves_out_is_dropped_with_its_class(spot):
    label = [[0, 0, 20, 20], [70, 30, 90, 44]], ["corner", "spot"]
    dls = copies(spot, 2, label, target=Boxes(), resize="crop", augment=False)
    assert dls.vocab == ["background", "corner", "spot"] and dls.one_batch()[1][0]["labels"].tolist() == [2]


@pytest.mark.parametrize("augment", [*MOVES, aug_transforms()])
def test_a_picture_gets_the_changes_of_its_input(save, augment):
    pixels = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    x, y = copies(
        save("in.png", pixels), 6, save("out.png", pixels[..., ::-1].copy()), target=Picture(), augment=augment
    ).one_batch()
    torch.testing.assert_close(x.flip(1), y)
    assert torch.equal(x[:1].expand_as(x), x) == (augment is False)


def test_a_picture_of_higher_resolution_keeps_its_detail(save):
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (32, 8))
    x, y = copies(save("in.png", stripes[::4, ::4].copy()), 4, save("out.png", stripes), target=Picture()).one_batch()
    assert x.shape == y.shape and y.std() > 0.49 > 0.01 > x.std()


def test_masks_stay_on_their_images_under_aug_transforms(scenes):
    x, y = SegmentationDataLoaders.from_folders(*scenes, codes=list("bgr"), size=48, augment=STRONG).one_batch()
    assert (2 - x.argmax(1) == y).float().mean() > 0.98


@pytest.mark.parametrize("pixels", [np.uint8([[0, 60, 180, 255]]), np.uint16([[0, 15000, 46000, 65535]])])
def test_lighting_keeps_black_and_white_and_the_order_between(save, pixels):
    lighting = aug_transforms(do_flip=False, p_affine=0, p_lighting=1)
    x = copies(save("ramp.png", pixels), 50, size=(1, 4), augment=lighting).one_batch()[0][:, 0, 0]
    assert (x[:, 0] < 1e-3).all() and (x[:, 3] > 0.999).all() and (x.diff() > 0).all() and 0.02 < x[:, 1].std() < 0.1


@pytest.mark.parametrize("step", aug_transforms(p_affine=1, p_lighting=1))
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_step_called_by_hand_keeps_the_dtype_and_leaves_its_input_alone(step, dtype):
    image = v2.functional.to_dtype(torch.randint(256, (3, 12, 16), dtype=torch.uint8), dtype, scale=True)
    result = step(given := image.clone())
    assert (result.shape, result.dtype) == (image.shape, dtype)
    assert torch.equal(given, image) and not torch.equal(result, image)


def test_lighting_leaves_a_picture_and_its_input_alone(save):
    grey = save("grey.png", (100, 100, 100))
    for part in copies(grey, 20, grey, target=Picture(), augment=aug_transforms()).one_batch():
        assert (255 * part).round().unique().tolist() == [100]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("steps", [aug_transforms(flip_vert=True, max_lighting=0), aug_transforms()[1:]])
def test_small_photos_get_changes_of_their_own_as_they_do_one_by_one(save, steps, dtype):
    """After a function, the steps take one photo at a time."""
    pixels = np.linspace(0, np.iinfo(dtype).max, 24 * 32).reshape(24, 32).astype(dtype)
    files = [save(f"ramp/{i}.png", pixels).name for i in range(256)]
    found = []
    for augment in (steps, [*steps, lambda image: image], [lambda image: image, *steps]):
        dls = ImageDataLoaders.from_lists(
            "ramp", files, ["a", "b"] * 128, size=16, bs=256, valid_pct=0, augment=augment
        )
        found.append(torch.std_mean(dls.one_batch()[0].cpu(), dim=0))
    assert found[0][0].mean() > 0.02
    for other in found[1:]:
        torch.testing.assert_close(found[0], other, atol=0.07, rtol=0)
        torch.testing.assert_close(found[0][0].mean(), other[0].mean(), rtol=0.15, atol=0)


@pytest.mark.parametrize("augment", [True, aug_transforms(min_scale=0.3)])
@pytest.mark.parametrize(("points", "moves"), [([[2, 20], [30, 3]], True), ([[0, 0], [64, 48]], False)])
def test_no_point_is_cut_out_of_the_view(save, augment, points, moves):
    file = save("dots.png", np.zeros((48, 64, 3), np.uint8))
    found = copies(file, 100, points, target=Points(), augment=augment).one_batch()[1].cpu()
    assert found.abs().max() <= 1 + 1e-5
    if moves:
        assert len(found.flatten(1).unique(dim=0)) > 50


@pytest.mark.parametrize("wrap", [list, v2.Compose])
def test_the_size_of_aug_transforms_takes_the_place_of_the_loaders(photos, wrap):
    dls = ImageDataLoaders.from_folder(photos, size=46, augment=wrap(aug_transforms(size=(24, 32), min_scale=0.75)))
    same = ImageDataLoaders.from_folder(photos, size=(24, 32), augment=aug_transforms(min_scale=0.75))
    assert dls.one_batch()[0].shape[-2:] == dls.item_batch("photos/red/red0.png")[0].shape[-2:] == (24, 32)
    assert torch.equal(next(iter(dls.valid))[0], next(iter(same.valid))[0])


@pytest.mark.parametrize("extra", [v2.Grayscale(3), [v2.Grayscale(3)]])
def test_extra_transforms_run_after_the_usual_ones(photos, extra):
    x, _ = ImageDataLoaders.from_folder(photos, size=16, augment=aug_transforms(xtra_tfms=extra)).one_batch()
    assert torch.equal(x[:, 0], x[:, 2])


def test_fastais_other_options_are_taken_only_at_their_defaults():
    usual = {"min_zoom": 1.0, "mode": "bilinear", "pad_mode": "reflection", "align_corners": True, "batch": False}
    assert aug_transforms(**usual) == aug_transforms()
    with pytest.raises(ValueError, match=r"only pad_mode='reflection'.*resize='pad'"):
        aug_transforms(pad_mode="zeros")
    with pytest.raises(TypeError, match="no option max_rotation="):
        aug_transforms(max_rotation=5)
