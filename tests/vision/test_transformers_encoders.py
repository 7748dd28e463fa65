"""`vision_learner` with the image models of transformers, against plain transformers."""

import copy
import json
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

from learnkit import Callback, Normalize, Points, load_learner
from learnkit.callbacks import Checkpoint
from learnkit.vision import (
    ImageDataLoaders,
    SegmentationDataLoaders,
    build_model,
    get_image_files,
    unet_learner,
    vision_learner,
)
from tests.engine.graphs.twins import same_as_eager
from tests.helpers import assert_same_bits, exact_state

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT = {**BLOCKS, "image_size": 48, "patch_size": 8}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "image_size": 64, "window_size": 8}
TOWERS = {"vision_config": VIT, "text_config": {**BLOCKS, "vocab_size": 50_000}}
FAMILIES = {
    "vit": VIT,
    "deit": VIT,
    "beit": {**VIT, "use_relative_position_bias": True},
    "dinov2": VIT,
    "dinov2_with_registers": VIT,
    "dinov3_vit": VIT,
    "swin": SWIN,
    "swinv2": SWIN,
    "convnext": {**STAGES, "num_stages": 2},
    "resnet": {**STAGES, "embedding_size": 8},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    "clip": TOWERS,
    "siglip": TOWERS,
}
MAIN = ["vit", "dinov2", "swin", "convnext", "resnet", "clip", "siglip"]
MEAN, STD = [0.3, 0.4, 0.6], [0.2, 0.25, 0.4]


def published(family, head=True):
    """A small model with random weights, which is also saved in the folder `family` with an image processor."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], architectures=[])
    has_head = head and family not in ("clip", "siglip", "dinov3_vit")
    model = (transformers.AutoModelForImageClassification if has_head else transformers.AutoModel).from_config(config)
    with torch.no_grad():
        for p in model.parameters():  # So that a weight that is made anew differs, even a norm's or a bias.
            p += 0.05 * torch.randn_like(p)
    model.save_pretrained(family)
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(family)
    return model.eval()


def plain_features(model, x):
    """What the library's classifier gives its head, or else what the image tower pools."""
    with torch.no_grad():
        if not hasattr(model, "classifier"):
            return getattr(model, "vision_model", model)(x, interpolate_pos_encoding=True).pooler_output
        seen = []
        with model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            model(x, interpolate_pos_encoding=True)
        return seen[0].flatten(1)


def features(learn):
    seen = []
    with learn.model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        learn.get_preds()
    return seen[-1].cpu()


@pytest.fixture
def dls(photos):
    return ImageDataLoaders.from_folder(photos, size=64, bs=8)


def normalized(dls):
    return (next(iter(dls.valid))[0] - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_and_a_model_give_the_features_of_plain_transformers(dls, family):
    model = published(family)
    expected = plain_features(model, normalized(dls))
    for source in (family, Path(family), type(model).from_pretrained(family)):
        learn = vision_learner(dls, source)
        torch.testing.assert_close(features(learn), expected, atol=1e-4, rtol=1e-4)
    rebuilt = build_model(json.loads(json.dumps(learn.model.recipe))).eval()
    rebuilt.load_state_dict(learn.model.state_dict())
    torch.testing.assert_close(rebuilt.encoder(normalized(dls)), expected, atol=1e-4, rtol=1e-4)


def test_a_base_model_is_copied_and_its_untrained_pooler_is_not_used(dls):
    published("vit", head=False)
    model = transformers.ViTModel.from_pretrained("vit")
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    learn = vision_learner(dls, model)
    expected = model(normalized(dls), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(features(learn), expected, atol=1e-4, rtol=1e-4)
    learn.fine_tune(1)
    assert_same_bits(model.state_dict(), before)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("family", MAIN)
def test_it_is_fine_tuned_in_fp16_and_served_with_no_network(dls, family, device, monkeypatch, capsys):
    published(family)
    learn = vision_learner(dls, family, device=device).to_fp16()
    matrices = {
        name: p for name, p in learn.model.encoder.named_parameters() if p.ndim > 1 and "mask_token" not in name
    }
    before = {name: p.detach().clone() for name, p in matrices.items()}
    learn.fit(1)
    assert [name for name, p in matrices.items() if not torch.equal(p, before[name])] == []
    learn.fine_tune(2, 5e-3)
    assert [name for name, p in matrices.items() if torch.equal(p, before[name])] == []
    assert learn.validate()["accuracy"] == 1 and learn.independent_rows and not learn.pins
    file = learn.export()
    shutil.rmtree(family)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went to the network"))
    label, _, probs = load_learner(file).predict("photos/red/red0.png")
    assert label == "red" and "changed" not in capsys.readouterr().out
    torch.testing.assert_close(probs, learn.predict("photos/red/red0.png")[2], atol=1e-2, rtol=0)


def test_the_default_rate_follows_the_size_of_the_weights(dls):
    model, rates = published("vit"), []
    for size in (0.016, 0.08):
        for p in model.parameters():
            torch.nn.init.normal_(p, std=size)
        model.save_pretrained("vit")
        (learn := vision_learner(dls, "vit")).fine_tune(1)
        rates.append(learn.opt.param_groups[-1]["lr"])
    assert rates[1] == pytest.approx(5 * rates[0])


@pytest.mark.cuda
@pytest.mark.parametrize("family", MAIN)
def test_cuda_graphs_give_the_weights_of_eager_steps(photos, family):
    published(family)
    dls = ImageDataLoaders.from_folder(photos, size=64, bs=3)
    assert same_as_eager(vision_learner(dls, family, device="cpu").unfreeze().model, dls=dls).replays > 0


@pytest.mark.parametrize("family", ["dinov2", "swin"])
def test_onnx_gives_the_same_predictions(dls, family):
    published(family)
    learn = vision_learner(dls, family)
    session = onnxruntime.InferenceSession(learn.export_onnx())
    found = session.run(None, {session.get_inputs()[0].name: next(iter(dls.valid))[0].numpy()})[0]
    np.testing.assert_allclose(found, learn.get_preds()[0], atol=1e-4)


class Crash(Callback):
    def after_batch(self, run):
        if run.epoch == 1:
            raise KeyboardInterrupt


def test_a_checkpoint_resumes_fine_tuning_to_the_same_bits(photos):
    published("vit")

    def script(*cbs):
        torch.manual_seed(0)
        dls = ImageDataLoaders.from_folder(photos, size=32, bs=8)
        learn = vision_learner(dls, "vit", hidden_dropout_prob=0.1).to_fp16()
        learn.fine_tune(3, cbs=cbs)
        return exact_state(learn)

    with pytest.raises(KeyboardInterrupt):
        script(Checkpoint("run"), Crash())
    assert_same_bits(script(Checkpoint("run")), script())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MobileViTImageProcessor", {}),  # Blue first, and no statistics.
        ("EfficientNetImageProcessor", {"image_mean": MEAN, "image_std": STD}),  # It divides by them twice.
        ("ViTImageProcessor", {"do_rescale": False, "do_normalize": False}),
    ],
)
def test_the_network_gets_the_pixels_that_its_processor_gives(dls, kind, options):
    published("resnet")
    processor = getattr(transformers, kind)(**options)
    processor.save_pretrained("resnet")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    expected = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values.float()
    learn, seen = vision_learner(dls, "resnet"), []
    for each in (learn, load_learner(learn.export())):
        each.model.encoder.network.resnet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        each.predict(image)
        torch.testing.assert_close(seen.pop().cpu(), expected, atol=1e-3, rtol=1e-3)


def test_without_a_processor_it_asks_for_the_statistics(dls, photos):
    model = published("vit")
    Path("vit/preprocessor_config.json").unlink()
    own = ImageDataLoaders.from_folder(photos, size=64, normalize=Normalize(MEAN, STD))
    for source in ("vit", model):
        with pytest.raises(ValueError, match=r"no image processor.*normalize=Normalize"):
            vision_learner(dls, source)
        torch.testing.assert_close(features(vision_learner(own, source)), plain_features(model, normalized(dls)))


@pytest.mark.parametrize("family", MAIN)
def test_other_sizes_and_grey_images_train_and_keep_their_last_pixels(photos, family):
    published(family)
    learn = vision_learner(ImageDataLoaders.from_folder(photos, size=(22, 45), channels=1), family).unfreeze()
    learn.fit(1)
    learn.dls = ImageDataLoaders.from_folder(photos, size=70, channels=1)
    learn.fit(1)
    x = torch.rand(1, 1, 70, 70, requires_grad=True)
    learn.model.cpu().eval()(x)[0, 0].backward()
    assert x.grad[..., -1, :].any() and x.grad[..., -1].any()


def test_options_reach_the_configuration_and_random_weights_are_not_frozen(dls):
    model = published("convnext")
    learn = vision_learner(dls, "convnext", pretrained=False, drop_path_rate=0.25)
    assert all(p.requires_grad for p in learn.model.parameters())
    assert not torch.equal(next(learn.model.parameters()).cpu(), next(model.parameters()))
    assert load_learner(learn.export()).model.encoder.network.config.drop_path_rate == 0.25


def test_what_cannot_work_is_refused_before_training(dls, photos, scenes):
    model = published("vit")
    with pytest.raises(TypeError, match="drop_rate= is an option of neither Learner nor transformers' ViTConfig"):
        vision_learner(dls, "vit", drop_rate=0.1)
    with pytest.raises(ValueError, match=r"vit lacks weights .* such as vit\."):
        vision_learner(dls, "vit", num_hidden_layers=3)
    with pytest.raises(TypeError, match="Pass its folder"):
        vision_learner(dls, "vit", "vit/model.safetensors")
    with pytest.raises(TypeError, match="Mine is not a class of transformers"):
        vision_learner(dls, type("Mine", (type(model),), {"__module__": __name__})(model.config))
    transformers.BertConfig().save_pretrained("bert")
    with pytest.raises(ValueError, match="cannot use transformers' 'bert' models"):
        vision_learner(dls, "bert")
    with pytest.raises(ValueError, match="only from timm"):
        unet_learner(SegmentationDataLoaders.from_folders(*scenes, codes=list("bgr")), "facebook/dinov2-small")
    with pytest.raises(ValueError, match="only from timm"):
        vision_learner(ImageDataLoaders.from_path_func(photos, lambda _: (9, 9), target=Points()), "vit")
    with pytest.raises(ValueError, match="takes 3 channels, but the images have 4"):
        build_model(vision_learner(dls, "vit").model.recipe | {"n_in": 4})


def test_a_recipe_names_neither_code_nor_anything_to_fetch(dls):
    published("vit")
    recipe = vision_learner(dls, "vit").model.recipe
    config = recipe["arch"]["config"]
    config |= {"auto_map": {"AutoModelForImageClassification": "own.Model"}, "_attn_implementation": "own/kernel"}
    assert type(build_model(recipe).encoder.network) is transformers.ViTForImageClassification
    for config["model_type"] in ("timm_wrapper", "detr", "own"):
        with pytest.raises(ValueError, match="cannot use transformers'"):
            build_model(recipe)
    with pytest.raises(ValueError, match="not the name of a timm architecture"):
        build_model(recipe | {"arch": "vit"})


def test_without_transformers_the_error_gives_the_command(dls, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match='pip install "transformers>=5"'):
        vision_learner(dls, "facebook/dinov2-small")


@pytest.mark.real_data
@pytest.mark.pretrained
def test_dinov2_learns_from_ten_photos_a_class(real_data):
    path = real_data("cifar10.tar.gz") / "cifar10/train"
    files = [file for name in ("cat", "ship", "horse") for file in get_image_files(path / name)[:20]]
    dls = ImageDataLoaders.from_path_func(path, files, lambda p: p.parent.name, valid_pct=0.5, size=70, bs=16)
    learn = vision_learner(dls, "facebook/dinov2-small")
    assert learn.dls.normalize.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406], abs=1e-6)
    learn.to_fp16().fine_tune(1)
    assert learn.recorder.history[-1]["accuracy"] > 0.85
