"""The classifier and the U-Net, and the recipes from which an export rebuilds them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit.vision.encoders import Weights, create_encoder, resized
from learnkit.vision.preprocess import as_size
from learnkit.vision.reader import Size

_MOST_CHANNELS = 100_000


class Classifier(nn.Module):
    """A timm network's pooled features, under a new linear head."""

    y_mean: Tensor
    y_std: Tensor

    def __init__(self, arch: str, n_in: int, n_out: int, size: Size, pretrained: Weights, scaled: bool = False) -> None:
        super().__init__()
        encoder, size, self.fixed_size, sample = create_encoder(arch, size, pretrained, in_chans=n_in, num_classes=0)
        self.encoder = encoder
        self.head = nn.Linear(sample.shape[1], n_out)
        self.scaled = scaled
        if scaled:  # So that the head learns amounts near 1, whether they are ages or prices.
            self.register_buffer("y_mean", torch.zeros(n_out))
            self.register_buffer("y_std", torch.ones(n_out))
        self.recipe = _recipe("classifier", arch, n_in, n_out, size, scaled=scaled)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.head(self.encoder(resized(x, self.fixed_size)))
        return out * self.y_std + self.y_mean if self.scaled else out


class UNet(nn.Module):
    """A timm encoder under a light decoder. The output has the height and width of the input, whatever they are."""

    def __init__(self, arch: str, n_in: int, n_out: int, size: Size, pretrained: Weights) -> None:
        super().__init__()
        encoder, size, self.fixed_size, sample = create_encoder(
            arch, size, pretrained, in_chans=n_in, features_only=True
        )
        info: Any = encoder.feature_info
        self.channels_last = getattr(encoder, "output_fmt", None) == "NHWC" or any(
            level.shape[1] != channels for level, channels in zip(sample, info.channels(), strict=True)
        )
        self.encoder = encoder
        self.decoder = Decoder(n_in, info.channels(), info.reduction(), n_out)
        self.recipe = _recipe("unet", arch, n_in, n_out, size)

    def forward(self, x: Tensor) -> Tensor:
        levels = self.encoder(resized(x, self.fixed_size))
        if self.channels_last:
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        return resized(self.decoder(x, levels), x.shape[-2:])


class Decoder(nn.Module):
    """Climbs from the coarsest level to the finest, joining each on the way."""

    def __init__(self, n_in: int, channels: list[int], strides: list[int], n_out: int) -> None:
        super().__init__()
        # ConvNeXt's finest level has stride 4 and a ViT's 16, so the finer ones are made here from the image.
        missing = [stride for stride in (2, 4, 8) if stride * 1.5 < strides[0]]
        made = [12 * stride for stride in missing]
        self.stem = nn.ModuleList(_conv(a, b, stride=2) for a, b in zip([n_in, *made], made, strict=False))
        channels, strides = [*made, *channels][::-1], [*missing, *strides][::-1]
        widths = [{1: 32, 2: 48, 4: 64, 8: 96}.get(stride, 128) for stride in strides]
        self.bottom = _conv(channels[0], widths[0], kernel=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(*_conv(below + skip, width), *_conv(width, width))
            for below, skip, width in zip(widths, channels[1:], widths[1:], strict=False)
        )
        # Larger features let the head reach confident scores within the few steps of a fine-tuning.
        nn.init.constant_([m for m in self.modules() if isinstance(m, nn.BatchNorm2d)][-1].weight, 3.0)
        self.head = nn.Conv2d(widths[-1], n_out, 1)

    def forward(self, x: Tensor, levels: list[Tensor]) -> Tensor:
        fine = []
        for layer in self.stem:
            fine.append(x := layer(x))
        coarsest, *skips = [*fine, *levels][::-1]
        x = self.bottom(coarsest)
        for block, skip in zip(self.blocks, skips, strict=True):
            x = block(torch.cat([F.interpolate(x, size=skip.shape[-2:]), skip], dim=1))
        return self.head(x)  # type: ignore[no-any-return]


def _conv(n_in: int, n_out: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(n_in, n_out, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(n_out), nn.ReLU(inplace=True))


def _recipe(kind: str, arch: str, n_in: int, n_out: int, size: Size, **more: Any) -> dict[str, Any]:
    return {"kind": kind, "arch": arch, "n_in": n_in, "n_out": n_out, "size": list(size), **more}


def build_model(recipe: Mapping[str, Any]) -> Classifier | UNet:
    """The architecture that `model.recipe` describes, with random weights. Nothing is downloaded."""
    keys = {"kind", "arch", "n_in", "n_out", "size"}
    known = isinstance(recipe, Mapping) and (
        (recipe.get("kind"), set(recipe)) in (("unet", keys), ("classifier", keys | {"scaled"}))
    )
    if not known or not all(
        type(recipe[key]) is int and 0 < recipe[key] <= _MOST_CHANNELS for key in ("n_in", "n_out")
    ):
        raise ValueError(f"This version of learnkit cannot build a model from the recipe {str(recipe)[:200]}.")
    arguments = recipe["arch"], recipe["n_in"], recipe["n_out"], as_size(recipe["size"]), False
    return UNet(*arguments) if recipe["kind"] == "unet" else Classifier(*arguments, scaled=bool(recipe["scaled"]))
