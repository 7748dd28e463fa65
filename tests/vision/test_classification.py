import multiprocessing
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from learnkit.data import Category, MultiCategory, Number
from learnkit.vision import ImageDataLoaders, ImageError, get_image_files


def names(loader):
    return [Path(file).name for file in loader.dataset.files]


def test_each_image_has_its_folders_class(photos):
    dls = ImageDataLoaders.from_folder(photos, size=(8, 12), bs=30)
    assert dls.vocab == ["blue", "green", "red"]
    for loader in (dls.train, dls.valid):
        x, y = next(iter(loader))
        assert x.shape[1:] == (3, 8, 12) and 0.5 < x.max() <= 1
        assert torch.equal(2 - x.mean((2, 3)).argmax(1), y)
    assert Counter(y.tolist()) == {0: 2, 1: 2, 2: 2}


def test_clutter_is_neither_an_item_nor_a_class(save, recwarn):
    for name in ("x/a.jpg", "x/b.JPG", "y/c.JPEG", "y/d.Png", ".ipynb_checkpoints/a.jpg", "x/.ipynb_checkpoints/a.jpg"):
        save(f"data/{name}")
    save("data/__MACOSX/x/a.jpg")
    for name in ("x/._a.jpg", "x/Thumbs.db", ".DS_Store", "y/notes.txt"):
        Path("data", name).write_bytes(b"\0\5")
    Path("data/y/loop").symlink_to("..")
    dls = ImageDataLoaders.from_folder("data", valid_pct=0)
    assert names(dls.train) == ["a.jpg", "b.JPG", "c.JPEG", "d.Png"]
    assert dls.vocab == ["x", "y"] and dls.valid is None and not recwarn


@pytest.mark.parametrize("valid", ["valid", "val", "Validation"])
def test_split_folders_and_a_class_found_only_in_validation(save, valid):
    for name in ("train/a/1", "train/b/2020/2", f"{valid}/c/3", "test/4"):
        save(f"data/{name}.png")
    dls = ImageDataLoaders.from_folder("data")
    assert (dls.vocab, names(dls.train), names(dls.valid)) == (["a", "b", "c"], ["1.png", "2.png"], ["3.png"])
    assert next(iter(dls.valid))[1].tolist() == [2]


def test_train_can_be_a_class(save):
    for name in ("bus/1", "bus/2", "train/3", "train/4"):
        save(f"data/{name}.png")
    assert ImageDataLoaders.from_folder("data").vocab == ["bus", "train"]


@pytest.mark.parametrize("files", [["1", "2"], ["train/cat.1", "train/dog.1", "test/1"]])
def test_images_without_class_folders_point_to_the_other_constructors(save, files):
    for name in files:
        save(f"data/{name}.png")
    with pytest.raises(ValueError, match="from_csv or from_path_func"):
        ImageDataLoaders.from_folder("data")


def test_an_image_left_out_is_named(photos, save):
    save(photos / "stray.jpg")
    with pytest.warns(UserWarning, match=r"stray\.jpg"):
        ImageDataLoaders.from_folder(photos)


def test_the_split_depends_only_on_the_seed_and_the_relative_names(photos, save):
    held_out = names(ImageDataLoaders.from_folder(photos).valid)
    assert held_out == ["blue0.png", "blue1.png", "green1.png", "green8.png", "red1.png", "red5.png"]
    moved = shutil.copytree(photos, "elsewhere/deep")
    assert names(ImageDataLoaders.from_folder(Path(moved).absolute()).valid) == held_out
    assert names(ImageDataLoaders.from_folder(photos, seed=1).valid) != held_out
    save(photos / "blue/a.png")
    assert len(set(held_out) - set(names(ImageDataLoaders.from_folder(photos).valid))) <= 1


def test_building_opens_no_image_and_a_batch_only_its_own(photos, monkeypatch):
    opened, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or original(file))
    dls = ImageDataLoaders.from_folder(photos, size=8, bs=4, num_workers=0)
    assert not opened
    dls.one_batch()
    assert len(opened) == 4


@pytest.mark.parametrize(
    ("label", "kind", "first"),
    [
        (lambda p: p.parent.name == "blue", Category, 1),
        (lambda p: [p.parent.name, "all"], MultiCategory, [1, 1, 0, 0]),
        (lambda p: len(p.parent.name) * 17_500.0, Number, 70_000),
        (lambda p: (1.5, len(p.parent.name)), Number, [1.5, 4]),
    ],
)
def test_a_label_function_decides_the_kind_of_target(photos, label, kind, first):
    for files in (None, get_image_files(photos)):
        dls = ImageDataLoaders.from_path_func(photos, files, label, size=8, valid_pct=0)
        assert type(dls.target) is kind
        assert dls.train.first(1)[1][0].tolist() == first


def test_bad_labels_and_missing_files_are_named(photos):
    with pytest.raises(ValueError, match=r"red3\.png has no label"):
        ImageDataLoaders.from_path_func(photos, lambda p: None if p.stem == "red3" else p.parent.name)
    with pytest.raises(ValueError, match=r"failed on .*green0\.png"):
        ImageDataLoaders.from_path_func(photos, lambda p: {"blue": 0}[p.parent.name])
    with pytest.raises(ValueError, match=r"green0\.png: 'green' is not in the vocabulary"):
        ImageDataLoaders.from_folder(photos, vocab=["red", "blue"])
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        ImageDataLoaders.from_path_func(photos, ["red/red0.png", "gone.png"], str)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(photos, workers):
    (photos / "red/red3.png").write_bytes(b"oops")
    with pytest.raises(ImageError, match=r"red3\.png"):
        list(ImageDataLoaders.from_folder(photos, size=8, valid_pct=0, num_workers=workers).train)


def test_spawned_workers_give_the_same_batches_with_a_lambda_labeller(photos):
    def epoch(workers):
        dls = ImageDataLoaders.from_path_func(photos, lambda p: p.parent.name, size=8, bs=8, num_workers=workers)
        return list(dls.train.exact(seed=1))

    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        torch.testing.assert_close(epoch(1), epoch(0), atol=0, rtol=0)
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_images_leave_the_host_as_uint8(photos):
    dls = ImageDataLoaders.from_folder(photos, size=8)
    for loader in (dls.train, dls.valid, dls.test_dl(get_image_files(photos))):
        assert next(loader.source.batches())[0].dtype == torch.uint8


def test_only_training_is_augmented_and_numbers_are_not(photos):
    def varies(loader):
        return not torch.equal(*(next(iter(loader))[0].sum(0).mul(255).round() for _ in range(2)))

    dls = ImageDataLoaders.from_folder(photos, size=8)
    assert varies(dls.train) and not varies(dls.valid)
    assert not varies(ImageDataLoaders.from_folder(photos, size=8, augment=False).train)
    assert not varies(ImageDataLoaders.from_path_func(photos, lambda p: 0.5, size=8).train)


def test_the_users_transforms_are_drawn_again_for_each_item(photos):
    dls = ImageDataLoaders.from_folder(photos, size=8, augment=[v2.RandomInvert(), v2.RandomCrop(6)])
    x, _ = dls.one_batch()
    assert x.shape == (24, 3, 8, 8)
    assert 4 < (x.mean((1, 2, 3)) > 0.5).sum() < 20


def test_normalizing_twice_is_refused(photos):
    steps = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]
    with pytest.raises(ValueError, match="Leave out Normalize"):
        ImageDataLoaders.from_folder(photos, size=8, augment=steps).one_batch()


def test_the_default_augmentation_shifts_and_flips_each_image(save):
    dot = np.zeros((32, 64, 3), np.uint8)
    dot[10, 20] = 255
    files = [save("dot.png", dot)] * 400
    x, _ = ImageDataLoaders.from_lists(".", files, list("ab") * 200, size=(32, 64), bs=400, valid_pct=0).one_batch()
    items, rows, columns = x[:, 0].nonzero().T
    assert items.tolist() == list(range(400))
    assert set(rows.tolist()) == set(range(8, 13)) and set(columns.tolist()) == {*range(16, 25), *range(39, 48)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("slots", "reopened"), [(0, 30), (10, 20), (1000, 0)])
def test_later_epochs_decode_only_what_is_past_the_cache(photos, monkeypatch, workers, slots, reopened):
    if workers and multiprocessing.get_start_method() != "fork":
        pytest.skip("only forked workers share the cache")
    cache_mb = slots * 3 * 16 * 16 / 2**20
    dls = ImageDataLoaders.from_folder(photos, size=16, bs=8, valid_pct=0, num_workers=workers, cache_mb=cache_mb)
    plain = ImageDataLoaders.from_folder(photos, size=16, bs=8, valid_pct=0, num_workers=0, cache_mb=0)
    for seed in (1, 2):
        torch.testing.assert_close(list(dls.train.exact(seed=seed)), list(plain.train.exact(seed=seed)), atol=0, rtol=0)
    opened, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or original(file))
    dls.train.take(range(30))
    assert len(opened) == reopened


def test_a_file_that_changes_between_epochs_is_read_again(photos, save):
    dls = ImageDataLoaders.from_folder(photos, size=8, valid_pct=0)
    assert dls.train.first(1)[0].min() < 1
    save(photos / "blue/blue0.png", (255, 255, 255))
    assert dls.train.first(1)[0].min() == 1
    (photos / "blue/blue0.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"blue0\.png"):
        dls.train.first(1)


@pytest.mark.parametrize("form", [int, bool])
def test_one_hot_rows_need_a_target_and_then_give_their_classes(photos, form):
    def one_hot(file):
        return [form(file.parent.name == name) for name in ("red", "green", "blue")]

    with pytest.raises(ValueError, match=r"rows of zeros and ones.*Category\(names\)"):
        ImageDataLoaders.from_path_func(photos, one_hot)
    for kind, first in ((Category, 2), (MultiCategory, [0, 0, 1])):
        dls = ImageDataLoaders.from_path_func(photos, one_hot, target=kind(["r", "g", "b"]), valid_pct=0)
        assert dls.train.first(1)[1][0].tolist() == first


def test_integer_keypoints_need_a_target_and_tag_numbers_do_not(photos):
    with pytest.raises(ValueError, match=r"such as \[8, 20\]\. Pass target=Points"):
        ImageDataLoaders.from_path_func(photos, lambda p: [8, 20])
    assert ImageDataLoaders.from_path_func(photos, lambda p: [8, 20][: len(p.parent.name) - 2]).vocab == [8, 20]


def test_another_sampler_is_refused_rather_than_dropping_the_augmentation(photos):
    dls = ImageDataLoaders.from_folder(photos, size=8)
    with pytest.raises(ValueError, match=r"without its augmentation.*weights="):
        dls.train = torch.utils.data.DataLoader(dls.train.dataset, 4, sampler=range(8))
    dls.bs = 5
    assert [len(x) for x, _ in dls.train] == [5, 5, 5, 5, 4] and len(dls.valid) == 2 and dls.train.augments
