"""An image model of transformers as an encoder. It is imported only when one is asked for."""

from __future__ import annotations

import copy
import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

from learnkit._utils.hugging_face import config_from_json, config_to_json, from_pretrained
from learnkit._utils.origin import is_from
from learnkit.vision.encoders import Options, Weights, resized
from learnkit.vision.geometry import size_of
from learnkit.vision.reader import Size

# These have no class for classification, and give their features as `pooler_output`.
_POOLED = {"clip_vision_model": "CLIPVisionModel", "siglip_vision_model": "SiglipVisionModel"}
_POOLED |= {"dinov3_vit": "DINOv3ViTModel", "dinov3_convnext": "DINOv3ConvNextModel"}
# They take more than pixels, hold a language model, or have timm fetch their parts.
_UNFIT = ("clip", "imagegpt", "metaclip_2", "perceiver", "shieldgemma2", "siglip", "siglip2", "timm_wrapper")
_ODD_SIZE = (33, 47)  # A network that takes this is taken to be tied to no size.
_LARGEST_TRIAL = 1024


class TransformersEncoder(nn.Module):
    """From images to what transformers' own classifier would give its head, so each family pools in its own way.

    bgr: the network takes blue first. pretrained_cfg: the `mean` and `std` of its inputs, as timm names them.
    """

    def __init__(self, network: Any, bgr: bool = False, pretrained_cfg: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.network, self.bgr, self.pretrained_cfg = network.train(), bgr, pretrained_cfg
        config, parameters = network.config, inspect.signature(network.forward).parameters
        self.channels: int = getattr(config, "num_channels", 3)
        self.patch: int = config.patch_size if isinstance(getattr(config, "patch_size", None), int) else 1
        self.arguments = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}
        self.output = "pooler_output" if config.model_type in _POOLED else "logits"

    def forward(self, x: Tensor) -> Tensor:
        # The network would leave out the pixels that fill no whole patch.
        height, width = (math.ceil(side / self.patch) * self.patch for side in size_of(x))
        x = resized(x.flip(1) if self.bgr else x, (height, width)).expand(-1, self.channels, -1, -1)
        features: Tensor = self.network(pixel_values=x, return_dict=True, **self.arguments)[self.output]
        return features

    def try_sizes(self, n_in: int, size: Size) -> tuple[Size | None, Tensor]:
        """The one size that it takes, if it is that strict, and its output for a blank image."""
        config = self.network.config
        if n_in not in (1, self.channels):
            raise ValueError(
                f"This {config.model_type} takes {self.channels} channels, but the images have {n_in}. "
                f"Pass channels={self.channels} to the loaders, or use a timm architecture, which takes any number."
            )
        native = getattr(config, "image_size", 224)
        native = (native, native) if isinstance(native, int) else tuple(native[-2:])
        attempts = [(None, [_ODD_SIZE, (min(size[0], 128), min(size[1], 128))])]
        failures = []
        for fixed, trials in [*attempts, *((each, [each]) for each in (size, native) if max(each) <= _LARGEST_TRIAL)]:
            # A copy that shares the weights, since a small image shrinks Swin's windows for good.
            encoder = copy.deepcopy(self, {id(p): p for p in self.parameters()}).eval()
            try:
                with torch.no_grad():
                    samples = [encoder(torch.zeros(1, n_in, *trial)) for trial in trials]
                if not samples[0].numel():
                    raise ValueError("its classifier has no form without a head")
                return fixed, samples[0]
            except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
                failures.append(error)
        message = f"transformers' {config.model_type} cannot be used here ({failures[-1]}). Choose another."
        raise ValueError(message) from failures[-1]

    def to_json(self) -> dict[str, Any]:
        return {"config": config_to_json(self.network.config), "bgr": self.bgr}


def from_json(data: Mapping[str, Any]) -> TransformersEncoder:
    """With random weights. Nothing is downloaded."""
    make = _class_for(data["config"]["model_type"])  # First, since other kinds of configuration may fetch their parts.
    return TransformersEncoder(make(config_from_json(data["config"])), bool(data["bgr"]))


def load(source: Any, pretrained: Weights, options: Options) -> TransformersEncoder:
    """From a name on the Hub, a folder or a model, which is copied. `options` are set in its configuration."""
    is_model = isinstance(source, nn.Module)
    if is_model and not is_from("transformers", source):
        raise TypeError(f"{type(source).__name__} is not a class of transformers itself. Give your model to Learner.")
    if not isinstance(pretrained, bool):
        raise TypeError(
            "For a model of transformers, pretrained is True or False. Pass its folder as the architecture."
        )
    name = source.name_or_path if is_model else os.path.expanduser(source)
    config = source.config if is_model else transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = copy.deepcopy(getattr(config, "vision_config", config))
    make = _class_for(config.model_type)
    for option in options:
        if not hasattr(config, option):
            raise TypeError(f"{option}= is an option of neither Learner nor transformers' {type(config).__name__}.")
    config.update({**options, "num_labels": 0})  # With no labels, a classifier has no head.
    if not pretrained:
        return TransformersEncoder(make(config), False, {"mean": [0.5], "std": [0.5]})
    arguments = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    if is_model:
        arguments["state_dict"] = {key: value.to("cpu", copy=True) for key, value in source.state_dict().items()}
    network, _ = from_pretrained(make, None if is_model else name, config.model_type not in _POOLED, **arguments)
    if not name or getattr(config, "num_channels", 3) != 3:
        return TransformersEncoder(network)
    return TransformersEncoder(network, *_pixel_format(name))


def _class_for(model_type: str) -> Any:
    names = _POOLED.get(model_type) or CLASSIFIERS.get(model_type)
    if names is None or model_type in _UNFIT:
        raise ValueError(
            f"vision_learner cannot use transformers' {model_type!r} models. It takes CLIP, SigLIP, DINOv3 and those "
            "that classify plain images, such as ViT, DINOv2, Swin and ConvNeXt. Give any other model to Learner."
        )
    return getattr(transformers, names if isinstance(names, str) else names[0])  # The others are for distillation.


def _pixel_format(name: str) -> tuple[bool, dict[str, Any] | None]:
    """Whether its image processor puts blue first, and the statistics that it applies; None if it has no processor.

    They are read from its results for plain colours, since each family has settings of its own.
    """
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        return False, None
    images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    bgr = bool((red - black).argmax() == 2)
    statistics = {"mean": -black / (white - black), "std": 1 / (white - black)}
    return bgr, {key: (value.flip(0) if bgr else value).round(decimals=6).tolist() for key, value in statistics.items()}
