"""Images that come from a `datasets.Dataset` or from a list are treated as the same images in files are."""

import io
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from learnkit import CheckpointError, ClassificationInterpretation, Learner, MultiCategory, Number, load_learner
from learnkit.callbacks import Checkpoint
from learnkit.vision import ImageDataLoaders, ImageError, aug_transforms, get_image_files, vision_learner

datasets = pytest.importorskip("datasets")

NAMES = ["red", "blue", "green"]  # Not sorted.
SMALL = {"size": 16, "bs": 8}
VALID = list(range(0, 30, 5))


def dataset_of(files, stored="bytes", **columns):
    cell = {
        "bytes": lambda file: {"bytes": file.read_bytes(), "path": None},
        "named": lambda file: {"bytes": file.read_bytes(), "path": file.name},
        "paths": str,
    }[stored]
    rows = {"image": list(map(cell, files)), "label": [NAMES.index(file.parent.name) for file in files], **columns}
    data = datasets.Dataset.from_dict(rows)
    return data.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=NAMES))


@pytest.fixture
def files(photos):
    return get_image_files(photos)


def of_files(files, **options):
    return ImageDataLoaders.from_lists(".", files, [file.parent.name for file in files], vocab=NAMES, **options)


def assert_same_batches(ours, theirs):
    assert ours.vocab == theirs.vocab
    for a, b in ((ours.train, theirs.train), (ours.valid, theirs.valid)):
        for _ in range(2):  # The second pass is from the cache.
            torch.testing.assert_close(list(a.exact(seed=1)), list(b.exact(seed=1)), rtol=0, atol=0)


def tiny(dls, **options):
    torch.manual_seed(0)
    return Learner(dls, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)), **options)


@pytest.mark.parametrize("stored", ["bytes", "named", "paths"])
@pytest.mark.parametrize("augment", [True, aug_transforms(), v2.RandomRotation(20)], ids=["flips", "views", "own"])
def test_batches_equal_those_from_files(files, stored, augment):
    options = {"valid": VALID, "augment": augment, **SMALL}
    assert_same_batches(ImageDataLoaders.from_df(dataset_of(files, stored), **options), of_files(files, **options))


@pytest.mark.cuda
def test_batches_equal_those_from_files_on_a_gpu(files):
    both = ImageDataLoaders.from_df(dataset_of(files), valid=VALID, **SMALL), of_files(files, valid=VALID, **SMALL)
    ours, theirs = (tiny(dls) for dls in both)
    assert ours.dls.one_batch()[0].is_cuda
    assert_same_batches(ours.dls, theirs.dls)


def test_large_jpegs_are_decoded_as_their_files_are(save):
    rng = np.random.default_rng(0)
    files = [save(f"{NAMES[i % 3]}/{i}.jpg", rng.integers(0, 255, (200, 300, 3), np.uint8)) for i in range(6)]
    assert_same_batches(
        ImageDataLoaders.from_df(dataset_of(files), valid=[1], **SMALL), of_files(files, valid=[1], **SMALL)
    )


@pytest.mark.parametrize("augment", [True, v2.RandomRotation(20)], ids=["threads", "processes"])
def test_views_of_a_dataset_on_disk_with_workers(files, augment):
    dataset_of(files, place=list(range(30))).save_to_disk("saved", num_shards=3)
    view = datasets.load_from_disk("saved").filter(lambda row: row["place"] % 7).shuffle(0).select(range(2, 22))
    options = {"valid": [0, 3, 9], "augment": augment, **SMALL}
    dls = ImageDataLoaders.from_df(view.with_format("torch"), num_workers=2, **options)
    assert_same_batches(dls, of_files([files[i] for i in view["place"]], **options))


def test_the_images_stay_on_disk(save):
    import pyarrow

    rng = np.random.default_rng(0)
    files = [save(f"{NAMES[i % 3]}/{i}.png", rng.integers(0, 255, (200, 200, 3), np.uint8)) for i in range(30)]
    dataset_of(files).save_to_disk("saved")
    view = datasets.load_from_disk("saved").shuffle(0)
    before, one_image = pyarrow.total_allocated_bytes(), files[0].stat().st_size
    dls = ImageDataLoaders.from_df(view, **SMALL)
    assert pyarrow.total_allocated_bytes() - before < one_image
    sent = pickle.dumps(dls.train.dataset)  # As a spawned worker gets it.
    assert len(sent) < one_image
    torch.testing.assert_close(pickle.loads(sent)[3], dls.train.dataset[3])


@pytest.mark.parametrize("stored", ["bytes", "named", "paths"])
def test_the_split_ignores_the_order_and_keeps_repeats_together(files, stored):
    data = dataset_of(files, stored, place=list(range(30)))

    def sides(view):
        return [{view["place"][i] for i in rows.tolist()} for rows in ImageDataLoaders.from_df(view).splits]

    assert sides(data) == sides(data.shuffle(1))
    assert [files[i].parent.name for i in sorted(sides(data)[1])] == ["blue"] * 2 + ["green"] * 2 + ["red"] * 2
    train, valid = sides(data.select([*range(30), *range(30)]))
    assert len(valid) == 6 and not train & valid


@pytest.mark.parametrize("mode", [None, "L"])
@pytest.mark.parametrize("names", ["distinct", "the same in each folder"])
def test_saving_a_dataset_keeps_its_split(files, names, mode):
    if names != "distinct":
        files = [file.rename(file.with_stem(str(i % 10))) for i, file in enumerate(files)]
    data = dataset_of(files, "paths").cast_column("image", datasets.Image(mode))
    data.save_to_disk("saved")
    before, after = (ImageDataLoaders.from_df(each).splits[1] for each in (data, datasets.load_from_disk("saved")))
    assert len(before) == 6 and before.equal(after)


def test_another_dataset_or_a_split_is_for_validation(files, capsys):
    data, rest = dataset_of(files), [i for i in range(30) if i not in VALID]
    train, valid, expected = data.select(rest), data.select(VALID), of_files(files, valid=VALID, **SMALL)
    renumbered = valid.align_labels_with_mapping({"blue": 0, "green": 1, "red": 2}, "label")
    for given, options in [
        (train, {"valid": valid}),
        (train, {"valid": renumbered}),
        (datasets.DatasetDict(train=train, validation=valid, test=data), {}),
        (datasets.DatasetDict(train=train, test=valid), {"valid": "test"}),
        (data.add_column("held", [i in VALID for i in range(30)]), {"valid_col": "held"}),
    ]:
        assert_same_batches(ImageDataLoaders.from_df(given, **options, **SMALL), expected)
    assert tiny(ImageDataLoaders.from_df(train, valid=valid, **SMALL)).predict_df().index.tolist() == list(range(6))
    weighted = ImageDataLoaders.from_df(train, valid=valid, weights=[label == 2 for label in train["label"]], **SMALL)
    assert set(weighted.one_batch()[1].tolist()) == {2}
    dls = ImageDataLoaders.from_df(datasets.DatasetDict(train=train, test=valid))
    assert dls.train.n_items + dls.valid.n_items == len(train)
    assert "pass valid='test'" in "".join(capsys.readouterr())


def test_labels_of_other_kinds(files):
    tags = [[0, 2] if i % 2 else [1] for i in range(30)]
    data = dataset_of(files, tags=tags, age=[i / 2 for i in range(30)], word=[f.parent.name for f in files])
    data = data.cast_column("tags", datasets.Sequence(datasets.ClassLabel(names=["z", "y", "x"])))
    tagged, aged, worded = (
        ImageDataLoaders.from_df(data, label_col=column, valid=[0, 1], **SMALL) for column in ("tags", 3, "word")
    )
    assert (tagged.target, aged.target, worded.vocab) == (MultiCategory(["z", "y", "x"]), Number(), sorted(NAMES))
    for dls, expected in ((tagged, [[0, 1, 0], [1, 0, 1]]), (aged, [0, 0.5]), (worded, [0, 0])):
        assert dls.valid.first()[1].tolist() == expected
        assert dls.test_dl(data, with_labels=True).first(2)[1].tolist() == expected


def test_a_filtered_view_keeps_the_datasets_class_numbers(files):
    view = dataset_of(files).filter(lambda label: label > 0, input_columns="label")
    dls = ImageDataLoaders.from_df(view, weights="balanced", **SMALL)
    assert dls.vocab == NAMES and set(torch.cat([y for _, y in dls.train]).tolist()) == {1, 2}


def test_the_columns_mode_and_paths_in_archives(files):
    grey = dataset_of(files).cast_column("image", datasets.Image(mode="L"))
    x = ImageDataLoaders.from_df(grey, **SMALL).valid.first()[0]
    assert torch.equal(x[:, 0], x[:, 2])
    with zipfile.ZipFile("all.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    zipped = dataset_of(files, image=[f"zip://{file.name}::all.zip" for file in files])
    assert_same_batches(ImageDataLoaders.from_df(zipped, valid=VALID, **SMALL), of_files(files, valid=VALID, **SMALL))


def test_predictions_equal_those_for_files_and_survive_an_export(files):
    data = dataset_of(files, "named", thumb=[Image.new("RGB", (4, 4))] * 30)
    dls = ImageDataLoaders.from_df(data, fn_col="image", size=32, bs=8)
    learn = vision_learner(dls, "test_resnet", pretrained=False)
    learn.fit(1)
    hidden = data.remove_columns("label").add_column("label", [-1] * 30, feature=datasets.ClassLabel(names=NAMES))
    expected = learn.get_preds(learn.dls.test_dl(files))[0]
    for each in (learn, load_learner(learn.export("model.safetensors"))):
        frame = each.predict_df(hidden)
        assert frame["item"].tolist() == [file.name for file in files]
        torch.testing.assert_close(torch.tensor(frame[NAMES].to_numpy()), expected)
        undecoded = data.cast_column("image", datasets.Image(decode=False))
        for item in (data[4], data[4]["image"], undecoded[4], undecoded[4]["image"]):
            torch.testing.assert_close(each.predict(item)[2], expected[4])
        with pytest.raises(TypeError, match=r"with_format\(None\)"):
            each.predict(data.with_format("torch")[4])
        assert each.get_preds(each.dls.test_dl(data, with_labels=True))[1].tolist() == list(data["label"])
        with pytest.raises(ValueError, match=r"row 0 has no class in 'label'.*hidden as -1"):
            each.dls.test_dl(hidden, with_labels=True)
    averaged = []
    for items in (hidden, files):
        torch.manual_seed(0)
        averaged.append(learn.tta(learn.dls.test_dl(items))[0])
    torch.testing.assert_close(*averaged)


def test_figures_name_the_rows(files):
    learn = tiny(ImageDataLoaders.from_df(dataset_of(files), valid=VALID, **SMALL))
    interp = ClassificationInterpretation.from_learner(learn)
    _, places, names = interp.top_losses(items=True)
    assert names == [f"row {VALID[i]}" for i in places]
    assert names[0] in interp.plot_top_losses(2).axes[0].get_title()
    assert len(learn.show_results().axes) == 6


@pytest.mark.parametrize("kind", ["bytes", "named", "PIL"])
def test_a_checkpoint_knows_its_images(files, save, kind):
    def fit():
        if kind == "PIL":
            dls = ImageDataLoaders.from_lists(list(map(Image.open, files)), NAMES * 10, valid=VALID, **SMALL)
        else:
            dls = ImageDataLoaders.from_df(dataset_of(files, kind), valid=VALID, **SMALL)
        learn = tiny(dls)
        learn.fit(1, cbs=Checkpoint("run"))
        return learn.model[2].weight

    assert torch.equal(fit(), fit())
    shutil.copy(files[-1], files[2])  # Not among the few items that are sampled.
    with pytest.raises(CheckpointError, match="image files"):
        fit()


@pytest.mark.parametrize("load", [Image.open, lambda file: np.array(Image.open(file)), lambda file: file.read_bytes()])
def test_lists_of_images(files, load):
    images, labels = list(map(load, files)), [file.parent.name for file in files]
    options = {"valid": VALID, "num_workers": 2, **SMALL}
    expected = of_files(files, **options)
    assert_same_batches(ImageDataLoaders.from_lists(images, labels, vocab=NAMES, **options), expected)
    mixed = [*files[:9], *images[9:]]
    assert_same_batches(ImageDataLoaders.from_lists(".", mixed, labels, vocab=NAMES, **options), expected)


def test_an_image_that_is_edited_is_read_again(files):
    images = list(map(Image.open, files))
    dls = ImageDataLoaders.from_lists(images, NAMES * 10, valid=VALID, **SMALL)
    assert next(iter(dls.valid))[0][0].max() > 0
    images[0].paste("black", (0, 0, 48, 40))
    assert next(iter(dls.valid))[0][0].max() == 0


def test_mistakes_are_named(files):
    data = dataset_of(files)
    cells = [file.read_bytes() for file in files]
    numbered, png = data.cast_column("label", datasets.Value("int64")), io.BytesIO()
    Image.new("L", (48, 40)).save(png, "png")
    masked = dataset_of(files, mask=[png.getvalue()] * 30).cast_column("mask", datasets.Image())
    for given, options, message in [
        (dataset_of(files, label=[0, 1, -1] * 10), {}, "row 2 has no class in 'label'"),
        (data, {"valid": dataset_of(files, label=[-1] * 30)}, "row 0 has no class in 'label'"),
        (dataset_of(files, image=[*cells[:-1], None]), {}, "no image in row 29"),
        (numbered, {"valid": numbered.map(lambda row: {"label": -1})}, "all of the column 'label' is -1"),
        (data.remove_columns("label"), {}, "has no labels"),
        (data.to_pandas(), {}, "'image' holds images"),
        (datasets.Dataset.from_dict({"image": cells, "label": data["label"][:]}), {}, "cast_column"),
        (data, {"valid": datasets.DatasetDict(test=data)}, "valid is one dataset"),
        (data.with_transform(dict), {}, r"with_format\(None\)"),
        (data.to_iterable_dataset(), {}, "streaming"),
        (datasets.DatasetDict(test=data), {}, "no split 'train'"),
        (datasets.DatasetDict(train=data), {"valid": "dev"}, "no split 'dev'"),
        (masked, {}, "fn_col="),
        (masked, {"fn_col": "image", "label_col": "mask"}, "SegmentationDataLoaders"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ImageDataLoaders.from_df(given, **options)
    with pytest.raises(ImageError, match=r"row 29.*corrupt"):
        list(ImageDataLoaders.from_df(dataset_of(files, image=[*cells[:-1], b"junk"]), valid=[29]).valid)
