"""The U-Net, for masks and pictures; and its form that finds points."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit.vision.encoders import Options, Weights, create_encoder, recipe, resized
from learnkit.vision.reader import Size


class UNet(nn.Module):
    """A timm encoder under a light decoder. The output has `scale` times the height and width of the input.

    detail: add a last stage at the input's resolution. Without it, the output is enlarged from half of that.
    """

    scale, has_detail = 1, False  # As they are in a pickle that does not say.

    def __init__(
        self,
        arch: str,
        n_in: int,
        n_out: int,
        size: Size,
        pretrained: Weights,
        options: Options | None = None,
        detail: bool = False,
        scale: int = 1,
    ) -> None:
        super().__init__()
        encoder, size, self.fixed_size, sample = create_encoder(
            arch, size, pretrained, in_chans=n_in, features_only=True, **options or {}
        )
        info: Any = encoder.feature_info
        self.channels_last = getattr(encoder, "output_fmt", None) == "NHWC" or any(
            level.shape[1] != channels for level, channels in zip(sample, info.channels(), strict=True)
        )
        self.encoder, self.scale, self.has_detail = encoder, scale, detail
        self.decoder = Decoder(n_in, info.channels(), info.reduction(), n_out)
        if detail:
            self.detail = Detail(n_in, self.decoder.head.in_channels, n_out)
        self.recipe = recipe(
            "unet", arch, n_in, n_out, size, options=options, detail=detail, scale=scale != 1 and scale
        )

    def enlarged(self, x: Tensor) -> Tensor:
        return x if self.scale == 1 else F.interpolate(x, scale_factor=self.scale, mode="bicubic")

    def levels(self, x: Tensor) -> list[Tensor]:
        levels = self.encoder(resized(x, self.fixed_size))
        return [level.permute(0, 3, 1, 2) if self.channels_last else level for level in levels]

    def forward(self, x: Tensor) -> Tensor:
        x = self.enlarged(x)
        if not self.has_detail:
            return resized(self.decoder(x, self.levels(x)), x.shape[-2:])
        out, features = self.decoder(x, self.levels(x), with_features=True)
        return resized(out, x.shape[-2:]) + self.detail(x, features)  # type: ignore[no-any-return]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The weights of a U-Net without the detail stage leave that at 0."""
        own = f"{prefix}detail."
        lacks_it = f"{prefix}decoder.head.weight" in state_dict and not any(key.startswith(own) for key in state_dict)
        for key, value in self.detail.state_dict().items() if self.has_detail and lacks_it else ():
            state_dict[own + key] = torch.zeros_like(value) if key in ("skip", "out.weight") else value
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @torch.no_grad()
    def start_from_the_input(self, x: Tensor, y: Tensor) -> None:
        """For pictures: begin with the best linear map from a pixel of `x` to that of `y`, and learn only the rest."""
        inputs, wanted = (t.movedim(1, -1).flatten(0, -2).cpu().double() for t in (self.enlarged(x), y))
        fit = torch.linalg.lstsq(F.pad(inputs, (0, 1), value=1.0), wanted, driver="gelsd").solution
        self.detail.skip.copy_(fit[:-1].T[..., None, None])
        self.decoder.head.weight.zero_()
        self.decoder.head.bias.copy_(fit[-1])  # type: ignore[union-attr]
        # Adam's steps have a fixed size. This keeps their effect in proportion to what is left to learn.
        self.decoder.last_norm.weight.fill_(float((wanted - inputs @ fit[:-1] - fit[-1]).std()))


class PointFinder(UNet):
    """Gives each point as the centre of a heat map. Pooled features would have lost track of where things are."""

    def __init__(
        self, arch: str, n_in: int, n_out: int, size: Size, pretrained: Weights, options: Options | None = None
    ) -> None:
        super().__init__(arch, n_in, n_out, size, pretrained, options)
        self.recipe["kind"] = "points"

    def forward(self, x: Tensor) -> Tensor:
        scores = self.decoder(x, self.levels(x))
        heat = scores.flatten(2).float().softmax(-1).view_as(scores)
        centres = []
        for profile in (heat.sum(2), heat.sum(3)):
            n = profile.shape[-1]
            centres.append((profile * ((2 * torch.arange(n, device=x.device) + 1) / n - 1)).sum(-1))
        return torch.stack(centres, -1)


class Decoder(nn.Module):
    """Climbs from the coarsest level to the finest, joining each on the way. `head` makes outputs of its features."""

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
        nn.init.constant_(self.last_norm.weight, 3.0)
        self.head = nn.Conv2d(widths[-1], n_out, 1)

    @property
    def last_norm(self) -> nn.BatchNorm2d:
        return [m for m in self.modules() if isinstance(m, nn.BatchNorm2d)][-1]

    def forward(self, x: Tensor, levels: list[Tensor], with_features: bool = False) -> Any:
        fine = []
        for layer in self.stem:
            fine.append(x := layer(x))
        coarsest, *skips = [*fine, *levels][::-1]
        x = self.bottom(coarsest)
        for block, skip in zip(self.blocks, skips, strict=True):
            x = block(torch.cat([F.interpolate(x, size=skip.shape[-2:]), skip], dim=1))
        return (self.head(x), x) if with_features else self.head(x)


class Detail(nn.Module):
    """What to add to the enlarged output, from the image's own pixels. It starts at 0."""

    skip: Tensor

    def __init__(self, n_in: int, n_features: int, n_out: int, width: int = 16) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(n_features, width, 1)
        self.mix = _conv(width + n_in, width)
        self.out = nn.Conv2d(width, n_out, 3, padding=1, bias=False)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("skip", torch.zeros(n_out, n_in, 1, 1))

    def forward(self, x: Tensor, features: Tensor) -> Tensor:
        joined = torch.cat([resized(self.narrow(features), x.shape[-2:]), x], dim=1)
        return self.out(self.mix(joined)) + F.conv2d(x, self.skip)  # type: ignore[no-any-return]


def _conv(n_in: int, n_out: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(n_in, n_out, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(n_out), nn.ReLU(inplace=True))
