"""The steps of fastai's first lessons, with learnkit's imports, on small generated data."""

import importlib
import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18
from torchvision.transforms import v2

from learnkit import (
    ClassificationInterpretation,
    DataLoaders,
    Normalize,
    SegmentationInterpretation,
    accuracy,
    error_rate,
    load_learner,
)
from learnkit.tabular import TabularDataLoaders, tabular_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from learnkit.vision import (
    ImageDataLoaders,
    Resize,
    SegmentationDataLoaders,
    aug_transforms,
    get_image_files,
    unet_learner,
    verify_images,
    vision_learner,
)

RED, GREEN, BLUE = (220, 30, 20), (20, 200, 40), (20, 40, 220)


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)


def paint(pattern, colours, n=15):
    """Noisy photos, each with a white corner that shows how it was cropped or flipped."""
    rng = np.random.default_rng(0)
    for name, colour in colours.items():
        for i in range(n):
            pixels = np.clip(colour + rng.normal(0, 12, (48, 64, 3)), 0, 255).astype(np.uint8)
            pixels[:16, :24] = 255
            (file := Path(pattern.format(name=name, i=i))).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    return Path(pattern.split("/")[0])


def small_learner(dls):
    return vision_learner(dls, "test_resnet", pretrained=False, metrics=error_rate)


def grid(fig):
    return fig.axes[0].get_subplotspec().get_geometry()[:2]


def pictures(fig):
    return {ax.images[0].get_array().tobytes() for ax in fig.axes}


def test_is_it_a_bird():
    path = paint("found/{name}/{i}.jpg", {"bird": BLUE, "forest": GREEN})
    (path / "bird/page.jpg").write_text("<html>Not found</html>")
    (path / "bird/half.jpg").write_bytes((path / "bird/0.jpg").read_bytes()[:900])
    failed = verify_images(get_image_files(path))
    assert failed == [path / "bird/half.jpg", path / "bird/page.jpg"]
    for file in failed:
        file.unlink()
    dls = ImageDataLoaders.from_folder(path, valid_pct=0.2, seed=42, item_tfms=[Resize(32, method="squish")], bs=8)
    spelt_out = ImageDataLoaders.from_folder(path, seed=42, size=32, resize="stretch", bs=8)
    assert torch.equal(dls.valid.one_batch()[0], spelt_out.valid.one_batch()[0])
    assert len(dls.show_batch(max_n=6).axes) == 6
    learn = small_learner(dls)
    learn.fine_tune(3)
    is_bird, _, probs = learn.predict(Image.open(path / "bird/0.jpg"))
    assert is_bird == "bird" and probs[0] > 0.5


def test_cats_and_dogs():
    path = paint("pets/{name}_{i}.jpg", {"Bengal": RED, "beagle": BLUE})

    def is_cat(name):
        return name[0].isupper()

    dls = ImageDataLoaders.from_name_func(
        path, get_image_files(path), valid_pct=0.2, seed=42, label_func=is_cat, item_tfms=Resize(32), bs=8
    )
    assert (dls.vocab, dls.c, len(dls.train_ds), len(dls.valid_ds)) == ([False, True], 2, 24, 6)
    assert [is_cat(file.name) for file in dls.valid.items] == [bool(y) for _, y in dls.valid_ds]
    assert dls.valid_ds.items == dls.valid.items
    learn = small_learner(dls)
    learn.fine_tune(3)
    assert grid(learn.show_results(max_n=4, nrows=2)) == (2, 2)
    learn.export("model.pkl")
    loaded = load_learner("model.pkl")
    assert loaded.dls.c == 2 and loaded.predict(path / "Bengal_0.jpg")[0] is True


def test_pet_breeds():
    path = paint("pets/{name}_{i}.jpg", {"Maine_Coon": RED, "great_dane": BLUE, "pug": GREEN})
    files = get_image_files(path)
    dls = ImageDataLoaders.from_name_re(
        path, files, r"^(.*)_\d+.jpg", item_tfms=Resize(46), batch_tfms=aug_transforms(size=32, min_scale=0.75), bs=8
    )
    assert dls.vocab == ["Maine_Coon", "great_dane", "pug"]
    assert ImageDataLoaders.from_path_re(path, files, r"pets/(\w+)_\d").vocab == dls.vocab
    assert dls.one_batch()[0].shape == dls.valid.one_batch()[0].shape == (8, 3, 32, 32)
    assert grid(dls.show_batch(nrows=1, ncols=3)) == (1, 3)
    learn = vision_learner(dls, resnet18, pretrained=False, metrics=error_rate)
    learn.fine_tune(1, 3e-3)
    interp = ClassificationInterpretation.from_learner(learn)
    assert interp.plot_top_losses(9, figsize=(15, 10)).get_size_inches().tolist() == [15, 10]
    assert len(dls.train_ds[1:3]) == 2 and len(repr(dls.train_ds)) < 80
    assert interp.plot_confusion_matrix(figsize=(12, 12), dpi=60).dpi == 60
    with pytest.raises(ValueError, match=r"captures nothing in Maine_Coon_0\.jpg"):
        ImageDataLoaders.from_name_re(path, files, r"(.*)\.png")


def test_long_captions_stay_inside_the_figure():
    path = paint("pets/{name}_{i}.jpg", {"staffordshire_bull_terrier": RED, "american_pit_bull_terrier": BLUE})
    dls = ImageDataLoaders.from_name_re(path, get_image_files(path), r"^(.*)_\d+.jpg", size=32, valid_pct=0.5)
    interp = ClassificationInterpretation.from_learner(vision_learner(dls, "test_resnet", pretrained=False))
    fig = interp.plot_top_losses(5, nrows=1)
    fig.canvas.draw()
    assert max(ax.title.get_window_extent().y1 for ax in fig.axes) <= fig.bbox.y1


def test_bears():
    path = paint("bears/{name}/{i}.jpg", {"black": BLUE, "grizzly": GREEN, "teddy": RED})
    padded = ImageDataLoaders.from_folder(path, item_tfms=Resize(32, "pad", pad_mode="zeros"))
    assert not padded.valid.one_batch()[0][:, :, 0].any()
    dls = ImageDataLoaders.from_folder(path, seed=42, item_tfms=Resize(32), batch_tfms=aug_transforms(mult=2), bs=4)
    shown = dls.valid.show_batch(max_n=4, nrows=1)
    assert grid(shown) == (1, 4) and {ax.get_title() for ax in shown.axes} == set(dls.vocab)
    views = dls.train.show_batch(max_n=8, nrows=2, unique=True)
    assert grid(views) == (2, 4) and len(pictures(views)) > 4 and len({ax.get_title() for ax in views.axes}) == 1
    assert len(pictures(dls.valid.show_batch(max_n=3, unique=True))) == 1
    assert len(dls.test_dl(dls.valid.items).show_batch(3).axes) == 3
    learn = small_learner(dls)
    learn.fine_tune(1)
    interp = ClassificationInterpretation.from_learner(learn)
    assert interp.confusion_matrix().sum() == len(dls.valid.items)
    worst = interp.plot_top_losses(5, nrows=1, figsize=(17, 4))
    file = dls.valid.items[interp.top_losses(1)[1]]
    assert grid(worst) == (1, 5) and f"{file.parent.name}/{file.name}" in worst.axes[0].get_title()


@pytest.mark.cuda
def test_views_of_one_image_are_drawn_from_a_gpu():
    path = paint("bears/{name}/{i}.jpg", {"black": BLUE, "teddy": RED})
    dls = small_learner(ImageDataLoaders.from_folder(path, size=32, batch_tfms=aug_transforms(), bs=4)).dls
    assert dls.one_batch()[0].is_cuda
    assert len(pictures(dls.show_batch(max_n=8, unique=True))) > 4
    assert len(pictures(dls.valid.show_batch(max_n=3, unique=True))) == 1


def test_camvid():
    path, rng = Path("camvid"), np.random.default_rng(0)
    for folder in ("images", "labels"):
        (path / folder).mkdir(parents=True)
    for i in range(20):
        mask = np.zeros((48, 64), np.uint8)
        mask[rng.integers(10, 30) :], mask[20:36, i : i + 20] = 1, 2
        Image.fromarray(np.array([BLUE, GREEN, RED], np.uint8)[mask]).save(path / f"images/{i}.png")
        Image.fromarray(mask).save(path / f"labels/{i}_P.png")
    (path / "codes.txt").write_text("Sky\nRoad\nCar\n")
    given = {
        "fnames": get_image_files(path / "images"),
        "label_func": lambda file: path / "labels" / f"{file.stem}_P{file.suffix}",
        "codes": np.loadtxt(path / "codes.txt", dtype=str),
    }
    dls = SegmentationDataLoaders.from_label_func(path, bs=8, item_tfms=Resize((24, 32)), **given)
    assert dls.c == 3 and dls.one_batch()[1].shape == (8, 24, 32)
    learn = unet_learner(dls, "resnet10t", pretrained=False)
    learn.fine_tune(1)
    assert learn.show_results(max_n=3, figsize=(7, 8)).get_size_inches().tolist() == [7, 8]
    assert len(SegmentationInterpretation.from_learner(learn).plot_top_losses(k=3).axes) == 3 * 4
    with pytest.raises(ValueError, match="stretched"):
        SegmentationDataLoaders.from_label_func(path, item_tfms=Resize(32, "crop"), **given)


def test_adult():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"age": rng.integers(18, 70, 400), "workclass": rng.choice([" Private", " State-gov"], 400)})
    df["education-num"] = np.where(rng.random(400) < 0.1, np.nan, rng.integers(1, 16, 400))
    df["salary"] = np.where(df.age > 45, ">=50k", "<50k")
    df.to_csv("adult.csv", index=False)
    columns = {"y_names": "salary", "cat_names": ["workclass"], "cont_names": ["age", "education-num"]}
    for option, hint in (("procs", "Leave out procs="), ("path", "learner takes path="), ("valid_idx", "valid=")):
        with pytest.raises(TypeError, match=hint):
            TabularDataLoaders.from_csv("adult.csv", **columns, **{option: []})
    dls = TabularDataLoaders.from_csv("adult.csv", **columns)
    assert dls.c == 2 and dls.valid.items.age.tolist() == df.age[dls.splits[1].numpy()].tolist()
    assert dls.valid.show_batch(3).columns["age"] == list(map(str, dls.valid.items.age[:3]))
    learn = tabular_learner(dls, layers=[20, 10], metrics=accuracy)
    learn.fit_one_cycle(5)
    assert learn.validate()["accuracy"] > 0.85
    assert learn.predict(df.iloc[df.age.argmax()])[0] == ">=50k"
    assert len(learn.get_preds(dl=learn.dls.test_dl(df.drop(columns="salary")))[0]) == len(df)


def test_imdb(capsys):
    tiny = runpy.run_path(str(Path(__file__).parent / "text/tiny.py"))
    for folder in ("train/pos", "train/neg", "test/pos", "test/neg", "unsup"):
        Path("imdb", folder).mkdir(parents=True)
        for i in range(16 if "train" in folder else 4):
            words = [
                "new" if "pos" in folder else "lost",
                *["a"] * (i % 4),
                *["my"] * (i // 4),
                "today" * ("test" in folder),
            ]
            Path("imdb", folder, f"{i}.txt").write_text(" ".join(words))
    dls = TextDataLoaders.from_folder("imdb", valid="test", bs=8)
    assert (dls.vocab, len(dls.train_ds), len(dls.valid_ds)) == (["neg", "pos"], 32, 8)
    assert all(text.endswith("today") for text in dls.valid.items) and "unsup" in "".join(capsys.readouterr())
    assert set(dls.valid.show_batch(3).columns["text"]) <= set(dls.valid.items)
    assert TextDataLoaders.from_folder("imdb").vocab == ["neg", "pos"]
    for_language = TextDataLoaders.from_folder("imdb", is_lm=True, valid="test")
    assert (len(for_language.train_ds), len(for_language.valid_ds)) == (36, 8)
    with pytest.raises(FileNotFoundError, match="'dev'"):
        TextDataLoaders.from_folder("imdb", valid="dev")
    learn = text_classifier_learner(dls, tiny["encoder"](), metrics=accuracy)
    learn.fine_tune(8, 3e-3)
    assert learn.dls.valid.items == dls.valid.items
    assert learn.predict("new a today")[0] == "pos"


@pytest.mark.parametrize(
    ("package", "name", "hint"),
    [
        ("learnkit", "untar_data", "download_and_extract_archive"),
        ("learnkit.vision", "DataBlock", "ImageDataLoaders.from_folder"),
        ("learnkit.vision", "PILImage", "learn.predict"),
        ("learnkit.vision", "RandomResizedCrop", "min_scale"),
        ("learnkit.vision", "error_rate", "from learnkit import error_rate"),
        ("learnkit.tabular", "Categorify", "Leave out procs="),
        ("learnkit.text", "AWD_LSTM", "Hugging Face"),
    ],
)
def test_an_import_that_is_missing_says_what_to_write(package, name, hint):
    with pytest.raises(ImportError, match=hint):
        exec(f"from {package} import {name}")
    assert not hasattr(importlib.import_module(package), "anything_else")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"item_tfms": v2.Resize(32)}, "one Resize, from learnkit.vision"),
        ({"batch_tfms": aug_transforms(), "augment": False}, "only one"),
        ({"batch_tfms": [*aug_transforms(), Normalize(0.5, 0.5)]}, "normalize="),
        ({"y_block": None}, "target="),
        ({"img_cls": None}, "channels=1"),
    ],
)
def test_an_option_that_is_missing_says_what_to_write(options, hint):
    with pytest.raises(TypeError, match=hint):
        ImageDataLoaders.from_folder(paint("photos/{name}/{i}.png", {"a": RED, "b": BLUE}, 2), **options)


def test_loaders_of_the_users_own():
    data = TensorDataset(torch.rand(6, 3, 8, 8), torch.arange(6) % 2)
    dls = DataLoaders(DataLoader(data, 4), DataLoader(data, 2))
    assert dls.train_ds is data and dls.valid.items is data and len(dls.valid.show_batch().axes) == 2
    with pytest.raises(ValueError, match="from_dsets"):
        dls.show_batch(unique=True)
    with pytest.raises(AttributeError, match="vocab="):
        _ = dls.c
