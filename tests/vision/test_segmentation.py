import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from learnkit import Learner, load_learner
from learnkit.vision import ImageError, SegmentationDataLoaders, get_image_files

CODES = ["blue", "green", "red"]


def loaders(scenes, **options):
    return SegmentationDataLoaders.from_folders(*scenes, **{"codes": CODES, "size": (48, 64), "bs": 12, **options})


def agreement(x, y):
    """The share of counted pixels whose colour is that of their class."""
    return (2 - x.argmax(1) == y)[y != -100].float().mean()


@pytest.mark.parametrize("size", [(48, 64), (24, 32), (37, 91)])
def test_masks_stay_on_their_images_through_resizing_and_flips(scenes, size):
    x, y = loaders(scenes, size=size).one_batch()
    assert x.shape == (10, 3, *size) and y.shape == (10, *size) and y.dtype == torch.int64
    assert agreement(x, y) > 0.98
    assert set(y[:, -1, 0].tolist()) == {0, 1}  # Unflipped, that corner is always 1.


@pytest.mark.parametrize("fill", [0, 255])
def test_the_users_transforms_move_both_and_made_up_pixels_are_ignored(scenes, fill):
    dls = loaders(scenes, augment=[v2.RandomRotation((30, 60), fill=fill), v2.RandomVerticalFlip(), v2.CenterCrop(48)])
    x, y = dls.one_batch()
    assert y.unique().tolist() == [-100, 0, 1, 2] and (y[:, 0, 0] == -100).all()
    assert agreement(x, y) > 0.97
    assert next(iter(dls.test_dl(get_image_files(scenes[0])).augmented()))[0].shape == (12, 3, 48, 64)


def test_transforms_that_cannot_move_a_mask_are_refused(scenes):
    with pytest.raises(TypeError, match=r"transforms\.v2"):
        loaders(scenes, augment=v2.Compose([transforms.RandomHorizontalFlip()]))


@pytest.mark.parametrize("kind", ["palette", "RGB", "16-bit"])
def test_a_mask_gives_the_numbers_that_it_stores(save, kind):
    values = np.array([[0, 2, 1, 0]], np.uint8).repeat(10, 0).repeat(10, 1)
    mask = Image.fromarray(values.astype(np.uint16) if kind == "16-bit" else values)
    if kind == "palette":
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    save("images/a.jpg", size=(40, 10))
    save("masks/a.png", mask.convert("RGB") if kind == "RGB" else mask)
    _, y = loaders(("images", "masks"), size=(3, 8), augment=False).one_batch()
    assert y[0].tolist() == [[0, 0, 2, 2, 1, 1, 0, 0]] * 3


def test_a_large_sideways_photo_fits_its_upright_mask(save):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("images/a.jpg", size=(401, 203), exif=exif)
    save("masks/a.png", np.ones((401, 203), np.uint8))
    assert loaders(("images", "masks"), size=8).one_batch()[1].unique().tolist() == [1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((24, 32), np.uint8), "is 32 wide and 24 high"),
        (np.pad(np.uint8([[255]]), ((0, 47), (0, 63))), "holds the value 255, .* 3 codes.* ignore=255"),
        (np.full((48, 64, 3), (128, 0, 0), np.uint8), "holds colours"),
    ],
)
def test_a_bad_mask_is_named(scenes, save, mask, message, workers):
    save("masks/7.png", mask)
    with pytest.raises(ImageError, match=rf"7\.png.* {message}"):
        list(loaders(scenes, size=8, valid_pct=0, num_workers=workers).train)


def test_ignore_is_a_code_or_a_value(scenes, save):
    assert loaders(scenes, ignore="red").target.ignore_index == 2
    with pytest.raises(ValueError, match="not among the codes"):
        loaders(scenes, ignore="void")
    save("masks/7.png", np.full((48, 64), 255, np.uint8))
    dls = loaders(scenes, ignore=255, valid_pct=0)
    assert dls.one_batch()[1].unique().tolist() == [0, 1, 2, 255] and dls.target.ignore_index == 255


def test_files_without_a_partner_are_named(scenes, save):
    save("masks/spare.png")
    with pytest.warns(UserWarning, match=r"spare\.png"):
        loaders(scenes)
    save("images/alone.jpg")
    with pytest.raises(FileNotFoundError, match=r"no mask .*alone\.jpg"):
        loaders(scenes)
    with pytest.raises(FileNotFoundError, match=r"for alone\.jpg"):
        SegmentationDataLoaders.from_label_func("images", lambda p: f"masks/{p.stem}.png", codes=CODES)


def test_a_label_function_and_a_labelled_test_set_match_the_folders(scenes):
    options = {"codes": CODES, "size": 16, "valid_pct": 0.25}
    dls = SegmentationDataLoaders.from_label_func("images", lambda p: f"masks/{p.name}", **options)
    expected = next(iter(loaders(scenes, **options).valid))
    assert len(expected[0]) == 3
    torch.testing.assert_close(next(iter(dls.valid)), expected)
    pairs = [(f"images/{name}", f"masks/{name}") for name in dls.valid.item_names]
    torch.testing.assert_close(next(iter(dls.test_dl(pairs, with_labels=True))), expected)


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, lambda mask: mask.astype(float), "npy"])
def test_masks_as_arrays_give_what_their_files_do(scenes, form):
    def mask_of(image):
        values = np.array(Image.open(f"masks/{image.name}"))
        if form != "npy":
            return form(values)
        np.save(f"{image.stem}.npy", values)
        return f"{image.stem}.npy"

    dls = SegmentationDataLoaders.from_label_func("images", mask_of, codes=CODES, size=(48, 64), bs=12)
    torch.testing.assert_close(list(dls.train.exact(seed=1)), list(loaders(scenes).train.exact(seed=1)))


def test_an_array_of_another_size_names_its_image(scenes):
    dls = SegmentationDataLoaders.from_pairs([("images/3.png", np.zeros((64, 48), bool))], codes=CODES)
    with pytest.raises(ImageError, match=r"The mask of .*3\.png is 48 wide and 64 high"):
        dls.one_batch()


def test_masks_of_0_and_255_are_two_classes_unless_255_could_be_unlabelled(scenes, save):
    masks = [np.array(Image.open(file)) == 2 for file in get_image_files("masks")]
    for file, mask in zip(get_image_files("masks"), masks, strict=True):
        save(file, mask.astype(np.uint8) * 255)
    options = {"codes": ["rest", "red"], "valid_pct": 0}
    assert torch.equal(loaders(scenes, **options).train.first(12)[1], torch.tensor(np.stack(masks)).long())
    assert loaders(scenes, ignore=255, **options).train.first(12)[1].unique().tolist() == [0, 255]
    save("masks/7.png", np.pad(np.uint8([[1, 255]]), ((0, 47), (0, 62))))
    with pytest.raises(ImageError, match="ignore=255"):
        loaders(scenes, **options).train.first(12)


def test_a_mask_is_predicted_at_the_photos_size_and_with_flips_after_an_export(scenes):
    model = torch.nn.Conv2d(3, 3, 1, bias=False)
    model.weight.data = 20 * torch.eye(3).flip(0)[..., None, None]
    learn = Learner(loaders(scenes, size=32, augment=False), model)
    served = load_learner(learn.export(), torch.nn.Conv2d(3, 3, 1, bias=False))
    for each in (learn, served):
        mask, _, probs = each.predict("images/0.png", full_size=True)
        assert (mask.numpy() == np.asarray(Image.open("masks/0.png"))).mean() > 0.97 and probs.shape == (3, 32, 32)
        dl = each.dls.test_dl("images")
        torch.testing.assert_close(each.tta(dl)[0], each.get_preds(dl)[0])
    with pytest.raises(ValueError, match="full_size=True"):
        learn.predict_df("images")


def test_rows_can_be_chosen_for_validation(scenes):
    pairs = list(zip(get_image_files("images"), get_image_files("masks"), strict=True))
    for dls in (loaders(scenes, valid=[0, 3]), SegmentationDataLoaders.from_pairs(pairs, [0, 3], codes=CODES)):
        assert dls.splits[1].tolist() == [0, 3] and dls.valid.dataset.files == [
            str(pairs[i][0].absolute()) for i in (0, 3)
        ]
