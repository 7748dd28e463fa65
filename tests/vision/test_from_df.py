"""A competition's data: a DataFrame, folds, and a submission."""

import shutil
from pathlib import Path
from threading import get_native_id

import pandas as pd
import pytest
import torch
from torch import nn

from learnkit import Category, Interpretation, Learner, MultiCategory, Number, load_learner
from learnkit.vision import ImageDataLoaders, aug_transforms, get_image_files
from learnkit.vision.preprocess import ReadImage

CLASSES = ["blue", "green", "red"]


@pytest.fixture
def df(photos):
    files = get_image_files(photos)
    table = {"id": [f.stem for f in files], "label": [f.parent.name for f in files], "fold": [0, 1, 2] * 10}
    return pd.DataFrame(table).sample(frac=1, random_state=0)


def loaders(df, **options):
    return ImageDataLoaders.from_df(df, "photos", size=8, bs=8, **options)


def model(n_out=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, n_out))


def test_a_fold_is_given_as_a_mask_positions_or_a_column(df):
    mask = df.fold == 1
    for options in ({"valid": mask}, {"valid": mask.to_numpy().nonzero()[0]}, {"valid_col": "held"}):
        dls = loaders(df.assign(held=mask), **options)
        assert df.iloc[dls.splits[1]].equals(df[mask]) and df.iloc[dls.splits[0]].equals(df[~mask])
        assert [Path(name).stem for name in dls.valid.item_names] == df.id[mask].tolist()
        assert [CLASSES[i] for _, y in dls.valid for i in y] == df.label[mask].tolist()


def test_a_dataframe_gives_what_its_file_does(df):
    df.to_csv("photos/labels.csv")
    from_file = ImageDataLoaders.from_csv("photos", size=8, bs=8)
    torch.testing.assert_close(list(loaders(df).train.exact(seed=0)), list(from_file.train.exact(seed=0)))


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (lambda df: df.fold, "If they are folds"),
        (lambda df: df.fold == 7, "takes none"),
        (lambda df: df.index[df.fold == 0], "index labels"),
        (lambda df: df.sort_index().fold == 0, "another index"),
    ],
)
def test_a_choice_of_rows_that_may_not_be_what_was_meant_is_refused(df, valid, message):
    with pytest.raises(ValueError, match=message):
        loaders(df, valid=valid(df))


def test_each_kind_of_label_column(df):
    numbers = df.label.map(CLASSES.index)
    assert loaders(df.assign(label=numbers)).target == Category([0, 1, 2])
    assert loaders(df.assign(label=numbers / 4)).target == Number()
    assert loaders(df.assign(label=df.label + " all"), label_delim=" ").target == MultiCategory(["all", *CLASSES])
    assert loaders(df.assign(label=[[name, "all"] for name in df.label])).target == MultiCategory(["all", *CLASSES])
    one_hot = df.join(pd.get_dummies(df.label))
    assert loaders(one_hot, label_col=CLASSES).target == MultiCategory(CLASSES)
    assert torch.equal(
        *(d.valid.first(8)[1] for d in (loaders(one_hot, label_col=CLASSES, target=Category()), loaders(df)))
    )
    with pytest.raises(ValueError, match="decimal point"):
        loaders(df.assign(label=numbers * 1.0))
    with pytest.raises(ValueError, match="row 7 has no label"):
        loaders(df.assign(label=df.label.drop(7)))
    with pytest.raises(ValueError, match=r"again.*weights="):
        loaders(pd.concat([df, df[:1]]))


def test_paths_may_be_absolute_and_lie_anywhere(df):
    paths = [Path("photos", label, f"{name}.png").absolute() for name, label in zip(df.id, df.label, strict=True)]
    dls = ImageDataLoaders.from_df(df.assign(id=paths), "elsewhere", fn_col="id", valid=[0], size=8)
    assert dls.valid.dataset.files == [str(paths[0])]


def test_balanced_weights_draw_each_class_equally_often(df):
    few_reds = df[(df.label != "red") | (df.id < "red2")]
    dls = loaders(few_reds, weights="balanced", valid=few_reds.id.isin(["blue0"]))
    assert (torch.cat([y for _, y in dls.train]).bincount() - 7).abs().max() <= 2
    assert torch.cat([y for _, y in dls.train.ordered()]).bincount().tolist() == [9, 10, 2]


def test_a_submission_has_each_file_with_its_prediction(df):
    learn = Learner(loaders(df, valid=df.fold == 0), model()).to_fp16()
    learn.fit(5, 1e-2)
    shutil.copytree("photos/red", "test")
    files = get_image_files("test")
    frame = learn.predict_df("test")
    assert list(frame.columns) == ["item", "prediction", *CLASSES] and set(frame.prediction) == {"red"}
    assert frame.item.tolist() == [file.name for file in files]
    torch.testing.assert_close(torch.tensor(frame[CLASSES].to_numpy()), learn.get_preds(learn.dls.test_dl(files))[0])
    paths = pd.Series(files[::-1], index=range(5, 15))
    again = load_learner(learn.export(), model()).predict_df(paths)
    assert again.item.equals(paths.map(str)) and again.red.tolist() == pytest.approx(frame.red[::-1].tolist(), abs=1e-2)
    held_out = learn.predict_df()
    assert held_out.prediction.tolist() == df.label[held_out.index].tolist() == df.label[df.fold == 0].tolist()
    with pytest.raises(TypeError, match="folder of the new images"):
        learn.predict_df(df)


def test_workers_read_new_images_as_predict_does(df, auto_workers, monkeypatch):
    learn = Learner(ImageDataLoaders.from_df(df, "photos", size=8, bs=4), model())
    expected = torch.stack([learn.predict(file)[2] for file in get_image_files("photos")])
    read, here = ReadImage.fitted, get_native_id()  # Another process has another thread too.
    monkeypatch.setattr(ReadImage, "fitted", lambda *a: read(*a) if get_native_id() != here else pytest.fail("here"))
    torch.testing.assert_close(learn.get_preds(learn.dls.test_dl("photos"))[0], expected)
    learn.fit(1)


@pytest.mark.parametrize("augment", [True, aug_transforms()])
def test_a_submission_with_tta_is_what_tta_gives(df, augment):
    learn = Learner(loaders(df, augment=augment), model())
    found = []
    for predict in (
        lambda: learn.predict_df("photos", tta=True)[CLASSES].to_numpy(),
        lambda: learn.tta(learn.dls.test_dl("photos"))[0],
    ):
        torch.manual_seed(0)
        found.append(torch.tensor(predict().tolist()))
    torch.testing.assert_close(*found)
    assert (found[0] - learn.get_preds(learn.dls.test_dl("photos"))[0]).abs().max() > 1e-3


def test_the_largest_losses_name_their_files(df):
    wrong = df.assign(label=df.label.where(df.id != "red3", "blue"))
    learn = Learner(loaders(wrong, valid=wrong.id.str.endswith("3")), model())
    learn.fit(5, 1e-2)
    interp = Interpretation.from_learner(learn)
    assert interp.top_losses(1, items=True)[2] == ["red/red3.png"]
    assert interp.plot_top_losses(2).axes[0].get_title().startswith("red/red3.png\nloss")


def test_an_export_flips_for_tta_only_if_training_did(df):
    served = load_learner(Learner(loaders(df), model()).export(), model())
    expected = served.predict_df("photos", tta={"flips": "horizontal"})
    assert served.predict_df("photos", tta=True).equals(expected) and not served.predict_df("photos").equals(expected)
    with pytest.raises(ValueError, match=r"tta=\{'flips'"):
        load_learner(Learner(loaders(df, augment=False), model()).export(), model()).predict_df("photos", tta=True)


def test_weights_in_another_order_are_refused_and_positions_that_may_be_labels_get_a_message(df, capsys):
    with pytest.raises(ValueError, match="weights has another index"):
        loaders(df, weights=df.fold.sort_index())
    loaders(df, valid=[0, 1])
    assert "taken as row positions" in capsys.readouterr().out


def test_statistics_can_come_from_the_training_images(df):
    x = torch.cat([x for x, _ in loaders(df, normalize=True, augment=False).train])
    torch.testing.assert_close(torch.std_mean(x, (0, 2, 3)), (torch.ones(3), torch.zeros(3)), atol=1e-2, rtol=0)


def test_groups_stay_on_one_side(df):
    df = df.assign(scene=df.id.str[-1])
    for dls in (
        loaders(df[["id", "label", "scene"]].rename(columns={"label": "colour"}), groups="scene"),
        loaders(df, groups=df.scene),
        ImageDataLoaders.from_folder("photos", size=8, groups=lambda file: file.stem[-1]),
    ):
        train, valid = ({Path(name).stem[-1] for name in dl.item_names} for dl in (dls.train, dls.valid))
        assert len(valid) == 2 and not train & valid
