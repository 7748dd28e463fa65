"""Image models and real data, as they are deployed."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from PIL import Image
from torch import nn

from learnkit import DataLoaders, ExportError, Learner, load_learner
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders, unet_learner, vision_learner
from tests.distributed.launching import finish, run_script, start
from tests.export.models import assert_agree, description_of, probs, rewritten

pytestmark = pytest.mark.usefixtures("one_onnx_registry")

SERVER = """
import json, sys, onnxruntime, torch
from learnkit import load_learner

learn = load_learner("half.safetensors")
label, _, probs = learn.predict("new.png")
pixels = learn.dls.preprocess("new.png")[None].numpy() / 255
from_onnx = onnxruntime.InferenceSession("half.onnx").run(None, {"input": pixels.astype("float32")})[0][0]
print(json.dumps([label, probs.tolist(), from_onnx.tolist()]))
"""


@pytest.fixture
def images():
    rng, files = np.random.default_rng(0), []
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    for i in range(20):
        pixels = rng.integers(0, 200, (40, 48, 3), dtype=np.uint8)
        pixels[..., i % 2] += 50
        files.append(Path(f"images/{('red', 'green')[i % 2]}_{i}.png"))
        Image.fromarray(pixels).save(files[-1])
        Image.fromarray((pixels[..., 0] > 128).astype(np.uint8)).save(f"masks/{files[-1].name}")
    return files


def classifier(images, arch="resnet10t", **options):
    dls = ImageDataLoaders.from_path_func("images", images, lambda file: Path(file).name.split("_")[0], size=32, bs=8)
    return vision_learner(dls, arch, pretrained=False, **options)


def test_a_resnet_is_half_the_size_and_agrees_in_a_new_process_without_its_data_or_code(images):
    learn = classifier(images, loss_func=lambda pred, y: F.cross_entropy(pred, y)).to_fp16()
    learn.fit(2, 1e-4)
    for export, suffix in ((learn.export, "safetensors"), (learn.export_onnx, "onnx")):
        assert export(f"half.{suffix}").stat().st_size <= 0.52 * export(f"full.{suffix}", "fp32").stat().st_size
    label, _, expected = learn.predict(shutil.copy(images[0], "new.png"))
    assert 0.02 < expected[0] < 0.98  # Saturated probabilities would agree whatever the weights.
    shutil.rmtree("images")
    Path("server.py").write_text(SERVER)
    assert finish(start(run_script, ["server.py"], "log", HF_HUB_OFFLINE=1)) == 0, Path("log").read_text()
    output = Path("log").read_text().splitlines()[-1]
    found_label, found, from_onnx = json.loads(output)
    assert found_label == label
    assert_agree(found, expected, 1e-2)
    assert_agree(from_onnx, expected, 1e-2)


def test_a_unet_rebuilds_itself_with_no_network(images, monkeypatch):
    dls = SegmentationDataLoaders.from_folders("images", "masks", codes=["dark", "light"], size=(32, 48), bs=8)
    learn = unet_learner(dls, "resnet10t", pretrained=False)
    learn.fit(1)
    file, random_state = learn.export(precision="fp16"), torch.get_rng_state()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", lambda *args, **kwargs: pytest.fail("Loading opened a socket."))
        loaded = load_learner(file)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_agree(probs(loaded, images[:3]), probs(learn, images[:3]), 1e-2)
    assert loaded.predict(images[0])[0].shape == (32, 48)
    assert loaded.validate(learn.dls.valid)["valid_loss"] == pytest.approx(learn.validate()["valid_loss"], abs=1e-2)
    assert not next(loaded.freeze().model.encoder.parameters()).requires_grad

    pixels = torch.stack([dls.preprocess(image) for image in images[:3]]) / 255
    session = onnxruntime.InferenceSession(loaded.export_onnx(precision="fp16", dynamic_axes=(2, 3)))
    assert_agree(session.run(None, {"input": pixels.numpy()})[0], probs(learn, images[:3]), 1e-2)
    larger = torch.rand(1, 3, 50, 70)
    assert_agree(session.run(None, {"input": larger.numpy()})[0], learn.get_preds([(larger,)])[0], 1e-2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "head", nn.Sequential(nn.Dropout(), model.head)),
        lambda model: setattr(model.encoder, "act1", nn.Tanh()),
    ],
)
def test_a_model_changed_since_it_was_built_says_so_at_export(images, change, capsys):
    learn, other = classifier(images), classifier(images).model
    for model in (learn.model, other):
        change(model)
    learn.fit(1)
    file = learn.export()
    assert "was changed after learnkit built it" in capsys.readouterr().out
    with pytest.raises(ValueError, match="model="):
        load_learner(file)
    assert_agree(probs(load_learner(file, model=other), images), probs(learn, images), 1e-6)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"arch": "local-dir:images"}, "not the name of a timm architecture"),
        ({"arch": "vit_gigantic_patch14_224"}, "far larger model"),
        ({"n_in": 100_000, "size": [256, 256]}, "far larger model"),
        ({"arch": "test_resnet"}, "not the one that was exported"),
        ({"kind": "subprocess"}, "cannot build"),
    ],
)
def test_a_recipe_that_does_not_suit_the_file_is_refused(recipe, message):
    file = Path(__file__).parents[1] / "fixtures/exports-0.2.0/classifier.safetensors"
    description = description_of(file)
    description["recipe"] |= recipe
    with pytest.raises(ExportError, match=message):
        load_learner(rewritten(file, description))


def made_up_houses():
    x = pd.DataFrame(np.random.default_rng(0).uniform(1, 30_000, (2000, 8)), columns=list("abcdefgh"))
    return x, 50_000 + 10 * x["a"] + 5 * x["b"]


@pytest.mark.parametrize("source", ["made up", pytest.param("california", marks=pytest.mark.real_data)])
def test_house_prices_past_halfs_range_survive_both_half_exports(source, real_data, capsys):
    x, y = made_up_houses()
    if source == "california":
        x = pd.read_csv(real_data("housing.csv")).dropna().select_dtypes("number")
        y = x.pop("median_house_value")

    def model():
        return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    learn = Learner(DataLoaders.from_arrays(x, y, bs=256, normalize=True), model(), wd=0)
    learn.fit_one_cycle(10, 0.2)
    expected = probs(learn, x)
    assert expected.max() > 300_000
    loaded = load_learner(learn.export(precision="fp16"), model=model())
    assert "keeping '4' (Linear) in fp32" in capsys.readouterr().out
    assert (list(loaded.pins), learn.pins) == (["4"], {})
    file, feed = learn.export_onnx(precision="fp16"), {"input": x.to_numpy("float32")}
    served = {
        "fp32": probs(loaded, x[x.columns[::-1]]),
        "fp16": probs(loaded.to_fp16(audit=False), x),
        "onnxruntime": onnxruntime.InferenceSession(file).run(None, feed)[0],
        "half arithmetic": ReferenceEvaluator(str(file)).run(None, feed)[0],
    }
    for name, found in served.items():
        assert (torch.as_tensor(found) - expected).square().mean().sqrt() < 2e-3 * expected.mean(), name
