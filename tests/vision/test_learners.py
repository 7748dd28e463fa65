import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from learnkit import DataLoaders, Normalize, Points, load_learner
from learnkit.vision import (
    ImageDataLoaders,
    SegmentationDataLoaders,
    aug_transforms,
    build_model,
    get_image_files,
    load_image,
    unet_learner,
    vision_learner,
)

TINY = "test_resnet"
CODES = ["blue", "green", "red"]


def test_a_classifier_learns_in_fp16_and_predicts_from_every_kind_of_item(photos, device):
    learn = vision_learner(ImageDataLoaders.from_folder(photos, size=32, bs=8), TINY, False, device=device).to_fp16()
    learn.fit_one_cycle(10, 1e-2)
    assert learn.validate()["accuracy"] == 1
    path = Path(learn.dls.valid.dataset.files[-1])
    expected = learn.get_preds()[0][-1]
    with Image.open(path) as image:
        for item in (path, str(path), path.read_bytes(), image, np.asarray(image), load_image(path)):
            label, index, probs = learn.predict(item)
            assert (label, index) == ("red", 2)
            torch.testing.assert_close(probs, expected, atol=1e-2, rtol=0)


def test_a_unet_learns_in_fp16_and_agrees_after_the_switch_back(scenes, device):
    dls = SegmentationDataLoaders.from_folders(*scenes, codes=[*CODES, "void"], ignore="void", size=(48, 64), bs=2)
    learn = unet_learner(dls, TINY, pretrained=False, device=device).to_fp16()
    learn.fit_one_cycle(6, 1e-2)
    assert learn.validate()["accuracy"] > 0.93 and learn.model.decoder.head.weight.dtype == torch.float16
    mask, _, probs = learn.predict("images/0.png")
    assert (mask.numpy() == np.asarray(Image.open("masks/0.png"))).mean() > 0.93
    assert learn.show_results(1).axes
    torch.testing.assert_close(learn.to_fp32().predict("images/0.png")[2], probs, atol=1e-2, rtol=0)


def test_several_labels_get_their_loss_metric_and_decoding(photos):
    dls = ImageDataLoaders.from_path_func(photos, lambda p: [p.parent.name, "$5_$"], size=32, bs=8)
    learn = vision_learner(dls, TINY, pretrained=False).to_fp16()
    learn.fit_one_cycle(15, 2e-2)
    assert learn.validate()["accuracy_multi"] == 1
    assert learn.predict(photos / "red/red0.png")[0] == ["$5_$", "red"]
    learn.show_results(2).savefig("results.png", dpi=20)


def test_amounts_past_fp16s_range_are_learnt(photos):
    prices = {"blue": 100_000.0, "green": 300_000.0, "red": 500_000.0}
    dls = ImageDataLoaders.from_path_func(photos, lambda p: prices[p.parent.name], size=32, bs=24)
    learn = vision_learner(dls, TINY, pretrained=False).to_fp16()
    learn.fit_one_cycle(40, 1e-2)
    assert learn.validate()["rmse"] < 40_000
    assert learn.predict(photos / "red/red0.png")[0] == pytest.approx(500_000, rel=0.15)


def test_predictions_stay_in_y_range_and_reach_its_ends(photos):
    save_file(timm.create_model(TINY).state_dict(), "weights.safetensors")
    stars = {"blue": 1.0, "green": 2.5, "red": 5.0}
    dls = ImageDataLoaders.from_path_func(photos, lambda p: stars[p.parent.name], size=32, bs=8)
    plain, learn = (vision_learner(dls, TINY, "weights.safetensors", y_range=each) for each in (None, (1, 5)))
    for each in (plain, learn):
        each.fit_head()
        each.model.y_std *= 1.5
    free = plain.get_preds()[0]
    assert free.min() < 1 and free.max() > 5
    torch.testing.assert_close(learn.get_preds()[0], free.clamp(1, 5))
    learn.to_fp16().fine_tune(1)
    served = load_learner(learn.export())
    served.model.y_mean += 100
    assert served.predict("photos/red/red0.png")[0] == 5


def test_a_y_range_that_cannot_be_right_is_refused(photos):
    amounts = ImageDataLoaders.from_path_func(photos, lambda p: float(p.stem[-1]), size=32)
    points = ImageDataLoaders.from_path_func(photos, lambda p: (9, 9), target=Points(), size=32)
    for dls, y_range, message in [
        (amounts, (0, 5), r"run from 0 to 9, outside y_range=\(0, 5\)"),
        (amounts, (9, 0), r"\(lowest, highest\)"),
        (ImageDataLoaders.from_folder(photos), (0, 2), r"target=Number\(\)"),
        (points, (0, 1), "always predicted from -1 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            vision_learner(dls, TINY, False, y_range=y_range)
    assert vision_learner(points, TINY, False, y_range=(-1, 1)).get_preds()[0].abs().max() <= 1


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        (torchvision.models.resnet18, "resnet18"),
        (timm.models.resnet10t, "resnet10t"),
        ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("hf_hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
    ],
)
def test_functions_and_the_hubs_names_stand_for_timms_architectures(photos, scenes, arch, name):
    Path(name).mkdir()  # A folder of results does not hide the name.
    masks = SegmentationDataLoaders.from_folders(*scenes, codes=CODES, size=32)
    for given in (arch, name):
        assert vision_learner(ImageDataLoaders.from_folder(photos, size=32), given, False).model.recipe["arch"] == name
    assert unet_learner(masks, arch, False).model.recipe["arch"] == name


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (torchvision.models.alexnet, "'alexnet' is not the name of a timm architecture"),
        ("hf_hub:someone/resnet18", "not the name of a timm architecture"),
        (torch.nn.Conv2d(3, 3, 1), r"use Learner\(dls, model\)"),
        (lambda: None, r"use Learner\(dls, model\)"),
    ],
)
def test_other_architectures_are_refused(photos, arch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vision_learner(ImageDataLoaders.from_folder(photos), arch, False)


@pytest.mark.parametrize("arch", ["resnet10t", "test_vit"])
def test_the_weights_normalization_and_the_precision_outlast_new_loaders(photos, arch):
    config = timm.get_pretrained_cfg(arch)
    mean, std = (torch.tensor(stat)[:, None, None] for stat in (config.mean, config.std))
    small, large = (ImageDataLoaders.from_folder(photos, size=size) for size in (32, 48))
    learn = vision_learner(small, arch, pretrained=False).to_fp16()
    learn.fit(1)
    learn.dls = large
    learn.fit(1)
    assert small.normalize is None and large.normalize is None and learn.precision == "fp16"
    x, raw = next(iter(learn.dls.valid))[0], next(iter(large.valid))[0]
    assert x.shape[-1] == 48
    torch.testing.assert_close(x.cpu(), ((raw - mean) / std).half())


def test_data_that_the_user_has_normalized_is_left_alone(photos):
    own = ImageDataLoaders.from_folder(photos, size=32, normalize=Normalize(0.25, 2.0))
    assert vision_learner(own, TINY, pretrained=False).dls.normalize.std == 2
    grey = DataLoaders.from_arrays(torch.randn(10, 1, 32, 32), torch.arange(10) % 2, vocab=["a", "b"])
    learn = vision_learner(grey, TINY, pretrained=False)
    assert learn.dls.normalize is None and learn.get_preds()[0].shape == (2, 2)


@pytest.mark.parametrize("kind", ["classifier", "unet"])
def test_weights_from_a_file_start_frozen_and_leave_no_path_in_the_recipe(photos, scenes, kind):
    source = timm.create_model(TINY)
    save_file(source.state_dict(), "weights.safetensors")
    if kind == "unet":
        learn = unet_learner(
            SegmentationDataLoaders.from_folders(*scenes, codes=CODES, size=32), TINY, "weights.safetensors"
        )
    else:
        learn = vision_learner(ImageDataLoaders.from_folder(photos, size=32), TINY, "weights.safetensors")
    first = learn.model.encoder.conv1[0].weight
    learn.fit(1)
    assert torch.equal(first.cpu(), source.conv1[0].weight)
    learn.unfreeze().fit(1, slice(1e-4, 1e-2))
    assert not torch.equal(first.cpu(), source.conv1[0].weight)
    assert sorted({group["lr"] for group in learn.opt.param_groups}) == pytest.approx([1e-4, 1e-3, 1e-2])
    assert "weights" not in json.dumps(learn.model.recipe)
    build_model(learn.model.recipe).load_state_dict(learn.model.state_dict())


def test_weights_that_fit_only_their_own_size_are_used_at_it(photos):
    source = timm.create_model("mixer_s32_224").eval()
    save_file(source.state_dict(), "weights.safetensors")
    model = vision_learner(ImageDataLoaders.from_folder(photos, size=64), "mixer_s32_224", "weights.safetensors").model
    assert torch.equal(model.encoder.stem.proj.weight.cpu(), source.stem.proj.weight)
    rebuilt, x = build_model(model.recipe), torch.rand(1, 3, 64, 64)
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt.eval()(x), model.cpu().eval()(x))


def test_the_wrong_learner_for_the_data_names_the_right_one(photos, scenes):
    with pytest.raises(ValueError, match="Use vision_learner"):
        unet_learner(ImageDataLoaders.from_folder(photos), TINY, False)
    with pytest.raises(ValueError, match="Use unet_learner"):
        vision_learner(SegmentationDataLoaders.from_folders(*scenes, codes=CODES), TINY, False)


@pytest.mark.pretrained
def test_fine_tune_with_a_frozen_epoch_moves_timms_large_weights(photos):
    learn = vision_learner(ImageDataLoaders.from_folder(photos, size=32, bs=8), "resnet18").to_fp16()
    start = timm.create_model("resnet18", pretrained=True).conv1.weight
    assert torch.equal(learn.model.encoder.conv1.weight.cpu(), start.half())
    learn.fine_tune(2, freeze_epochs=1)
    assert (learn.to_fp32().model.encoder.conv1.weight.cpu() - start).norm() > 0.002 * start.norm()


@pytest.mark.real_data
@pytest.mark.pretrained
def test_fine_tune_learns_from_thirty_photos_a_class_at_its_defaults(real_data):
    path = real_data("cifar10.tar.gz") / "cifar10/train"
    files = [file for name in ("cat", "ship", "horse") for file in get_image_files(path / name)[:70]]
    is_valid = [i % 70 >= 30 for i in range(len(files))]
    dls = ImageDataLoaders.from_path_func(path, files, lambda p: p.parent.name, valid=is_valid, size=96, bs=32)
    learn = vision_learner(dls, "resnet18").to_fp16()
    learn.fine_tune(2)
    assert learn.recorder.history[-1]["accuracy"] > 0.7  # Learner.fine_tune's own rates reach about 0.5.


def test_results_show_every_class_though_the_files_are_sorted(photos):
    figure = vision_learner(ImageDataLoaders.from_folder(photos, size=32), TINY, False).show_results(max_n=3)
    assert [ax.get_title().splitlines()[0] for ax in figure.axes] == [f"target: {name}" for name in CODES]


@pytest.fixture
def example(pytestconfig, monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_image_folder_example(photos, example):
    assert "accuracy" in example("image_folder.py", photos, "--size", 32, "--arch", TINY, "--no-pretrained")
    assert load_image("results.png").std() > 0.1


@pytest.mark.real_data
@pytest.mark.pretrained
def test_the_camvid_example(real_data, example):
    whole = real_data("camvid.tar.gz")
    for part, step in {"train": 3, "trainannot": 3, "val": 12, "valannot": 12}.items():
        Path("few", part).mkdir(parents=True)
        for file in get_image_files(next(whole.rglob(part)))[::step]:
            shutil.copy(file, Path("few", part))
    printed = example("camvid.py", "few", "--size", 32, 48, "--epochs", 1)
    assert all(name in printed.split("0016E5_07959.jpg")[1] for name in ("sky", "building", "road"))
    assert load_image("camvid_results.png").std() > 0.1


def test_timms_options_and_four_channels_survive_an_export(save):
    rng = np.random.default_rng(0)
    for i in range(8):
        save(f"bands/{'ab'[i % 2]}/{i}.tif", rng.integers(256, size=(32, 32, 4), dtype=np.uint8))
    dls = ImageDataLoaders.from_folder("bands", size=32, channels=4, augment=aug_transforms())
    learn = vision_learner(dls, TINY, False, drop_path_rate=0.2, drop_rate=0.3, global_pool="catavgmax", wd=0.1)
    learn.fit(1)
    served = load_learner(learn.export())
    for encoder in (learn.model.encoder, served.model.encoder):
        assert (encoder.drop_rate, encoder.global_pool.pool_type, encoder.conv1[0].in_channels) == (0.3, "catavgmax", 4)
        assert encoder.layer4[0].drop_path.drop_prob == pytest.approx(0.2)
    torch.testing.assert_close(served.predict("bands/a/0.tif")[2], learn.predict("bands/a/0.tif")[2])
    assert learn.wd == 0.1 and learn.show_results(1).axes


@pytest.mark.parametrize("name", ["checkpoint_path", "pretrained_cfg_overlay", "metric"])
def test_other_options_reach_timm_neither_directly_nor_from_a_recipe(photos, name):
    with pytest.raises(TypeError, match=f"{name}= is an option of neither"):
        vision_learner(ImageDataLoaders.from_folder(photos), TINY, False, **{name: "x"})
    with pytest.raises(TypeError, match="neither"):
        build_model({"kind": "unet", "arch": TINY, "n_in": 3, "n_out": 2, "size": [8, 8], "options": {name: "x"}})


@pytest.mark.parametrize("first", [0, 1])
def test_images_that_overshoot_a_little_are_normalized_in_any_order(first, capsys):
    save_file(timm.create_model(TINY).state_dict(), "weights.safetensors")
    edges = torch.nn.functional.interpolate(torch.rand(5, 3, 4, 4).round(), 32, mode="bicubic").clamp(-0.08, 1.08)
    x = torch.stack([edges, torch.rand(5, 3, 32, 32)], 1).flatten(0, 1).roll(first, 0)

    def learner(x):
        return vision_learner(DataLoaders.from_arrays(x, list("ab" * 5), 0), TINY, "weights.safetensors")

    assert learner(x).dls.normalize is not None and not capsys.readouterr().out
    assert learner(2 * x - 1).dls.normalize is None and "normalized already" in capsys.readouterr().out


def test_the_weights_of_a_unet_without_detail_give_the_same_predictions_in_one_with(scenes):
    dls = SegmentationDataLoaders.from_folders(*scenes, codes=CODES, size=32)
    old, new = (unet_learner(dls, TINY, False, detail=detail) for detail in (False, True))
    for learn in (old, new):
        learn.fit(1)
    torch.testing.assert_close(new.load(old.save("old")).get_preds()[0], old.get_preds()[0], atol=0, rtol=0)
    new.fit(1)
