"""timm networks as encoders that take images of any size."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, TypeAlias

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit.vision.reader import Size

Weights: TypeAlias = "bool | str | os.PathLike[str]"


def check_architecture(arch: object) -> str:
    """Accept only timm's own names: with a prefix such as `hf-hub:`, timm would fetch a stranger's model."""
    if not isinstance(arch, str):
        raise TypeError(f"Pass the architecture by its timm name, such as 'resnet18'; got a {type(arch).__name__}.")
    if not re.fullmatch(r"\w+(\.[\w-]+)?", arch, re.ASCII) or not timm.is_model(arch):
        close = get_close_matches(arch, timm.list_models())
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "timm.list_models() lists them."
        raise ValueError(f"{arch!r} is not the name of a timm architecture. {hint}")
    return arch


def size_options(arch: str, size: Size) -> Iterator[tuple[dict[str, Any], Size | None]]:
    """Ways to build `arch`, best first: timm's arguments, and the one size that the network then takes, if any."""
    config = timm.models.get_pretrained_cfg(arch)
    if config is None or not config.fixed_input_size:
        yield {}, None
    else:
        yield {"dynamic_img_size": True, "dynamic_img_pad": True}, None
        if max(size) <= 1024:
            yield {"img_size": size}, size
    if config is not None:
        yield {}, config.input_size[1:]


def create_encoder(arch: str, size: Size, pretrained: Weights, **options: Any) -> tuple[nn.Module, Size | None, Any]:
    """The network, the one size that it takes if it is that strict, and its output for a blank image."""
    failures, small = [], (min(size[0], 256), min(size[1], 256))
    for arguments, fixed in size_options(check_architecture(arch), size):
        try:
            # A trial without the weights, so that a failed download is never mistaken for an unfit size.
            encoder = timm.create_model(arch, pretrained=False, **arguments, **options)
            with torch.no_grad():
                sample = encoder.eval()(torch.zeros(1, options["in_chans"], *(fixed or small)))
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            failures.append(error)
            continue
        if pretrained:
            encoder = _with_weights(arch, pretrained, **arguments, **options)
        return encoder.train(), fixed, sample
    raise ValueError(f"timm's {arch} cannot be used here: {failures[-1]} Choose another architecture.") from failures[
        -1
    ]


def _with_weights(arch: str, source: Weights, **arguments: Any) -> nn.Module:
    if not isinstance(source, bool):
        if not os.path.isfile(source):
            raise FileNotFoundError(f"There is no weights file {source}. pretrained=True downloads timm's weights.")
        return timm.create_model(arch, pretrained=True, pretrained_cfg_overlay={"file": os.fspath(source)}, **arguments)
    try:
        return timm.create_model(arch, pretrained=True, **arguments)
    except Exception as error:
        raise RuntimeError(
            f"Could not get pretrained weights for {arch}: {error}\n"
            "Without a network, pass the path of a weights file as pretrained=, or pretrained=False."
        ) from error


def resized(x: Tensor, size: Size | torch.Size | None) -> Tensor:
    return x if size is None or x.shape[-2:] == size else F.interpolate(x, size=size, mode="bilinear")
