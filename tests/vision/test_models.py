import json
import runpy
import sys

import pytest
import timm
import torch

import learnkit.vision
from learnkit.vision import build_model

FAMILIES = [
    "resnet10t",
    "convnext_atto",
    "mobilenetv3_small_050",
    "test_efficientnet",
    "test_vit",
    "swinv2_cr_tiny_224",
    "swin_tiny_patch4_window7_224",
    "levit_128s",
    "test_mambaout",
    "hrnet_w18_small",
]


def recipe(kind="unet", **changes):
    base = {"kind": kind, "arch": "test_resnet", "n_in": 3, "n_out": 5, "size": [64, 96]}
    return {**base, **({"scaled": False} if kind == "classifier" else {}), **changes}


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("kind", ["unet", "classifier"])
def test_any_family_takes_any_size_and_trains_every_weight(kind, arch):
    model = build_model(recipe(kind, arch=arch))
    assert json.loads(json.dumps(model.recipe)) == recipe(kind, arch=arch)
    for size in ((64, 96), (45, 71)):
        out = model(torch.randn(2, 3, *size))
        assert out.shape == ((2, 5, *size) if kind == "unet" else (2, 5))
    out.sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("arch", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:.", "resnet18.a/b", "timm:resnet18", "x"])
def test_a_recipe_can_name_only_timms_own_architectures(arch, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: pytest.fail("timm was asked to build it"))
    with pytest.raises(ValueError, match="not the name of a timm architecture"):
        build_model(recipe(arch=arch))


@pytest.mark.parametrize("changes", [{"kind": "gan"}, {"n_out": 10**9}, {"n_in": "3"}, {"pretrained": True}])
def test_an_unknown_recipe_is_refused(changes):
    with pytest.raises(ValueError, match="cannot build a model"):
        build_model({**recipe(), **changes})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'resnet18'"):
        build_model(recipe(arch="resnet_18"))


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r'needs timm. In your clone of learnkit, run: pip install ".\[vision\]"'):
        runpy.run_path(learnkit.vision.__file__)
