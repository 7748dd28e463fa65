"""timm networks as encoders that take images of any size."""

from __future__ import annotations

import inspect
import os
import re
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from learnkit._utils.origin import packages_of
from learnkit.vision.reader import Size

Weights: TypeAlias = "bool | str | os.PathLike[str]"
Options: TypeAlias = dict[str, Any]

# An export's recipe may name these, so none of them reads a file or takes code.
TIMM_OPTIONS = (
    *("drop_rate", "drop_path_rate", "drop_block_rate", "attn_drop_rate", "proj_drop_rate", "pos_drop_rate"),
    *("patch_drop_rate", "global_pool", "output_stride", "act_layer", "norm_layer", "bn_eps", "bn_momentum"),
    "patch_size",
)


def check_options(options: Options) -> Options:
    for name, value in options.items():
        if name not in TIMM_OPTIONS:
            raise TypeError(f"{name}= is an option of neither Learner nor timm, of whose these pass: {TIMM_OPTIONS}.")
        if not isinstance(value, int | float | str):
            raise TypeError(f"{name}= takes a number or one of timm's names, which an export can hold; got {value!r}.")
    return options


def recipe(kind: str, arch: str | dict[str, Any], n_in: int, n_out: int, size: Size, **more: Any) -> dict[str, Any]:
    """What `build_model` takes. Further arguments are in it only if they are set."""
    given = {name: value for name, value in more.items() if value}
    return {"kind": kind, "arch": arch, "n_in": n_in, "n_out": n_out, "size": list(size), **given}


def timm_name(arch: object) -> str | None:
    """What a user's architecture is called in timm. None for a model of transformers, its name or its folder."""
    if inspect.isfunction(arch) and packages_of(arch) <= {"torchvision", "timm"}:
        return arch.__name__
    if isinstance(arch, str):
        name = re.sub(r"^(hf[-_]hub:)?timm/", "", arch)  # The Hub has timm's own models under their usual names.
        is_elsewhere = os.path.isdir(arch) or ("/" in name and ":" not in name)
        return None if is_elsewhere and not timm.is_model(name) else name
    if isinstance(arch, os.PathLike) or (isinstance(arch, nn.Module) and hasattr(arch, "name_or_path")):
        return None
    raise TypeError(
        "The architecture is a timm name such as 'resnet18', or a model of transformers, its name or its folder; "
        f"got a {type(arch).__name__}. For any other model, use Learner(dls, model)."
    )


def check_architecture(arch: object) -> str:
    """Accept only timm's own names: with a prefix such as `hf-hub:`, timm would fetch a stranger's model."""
    if not isinstance(arch, str):
        raise TypeError(f"Pass the architecture by its timm name, such as 'resnet18'; got a {type(arch).__name__}.")
    if not re.fullmatch(r"\w+(\.[\w-]+)?", arch, re.ASCII) or not timm.is_model(arch):
        close = get_close_matches(arch, timm.list_models())
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "timm.list_models() lists them."
        raise ValueError(f"{arch!r} is not the name of a timm architecture. {hint}")
    return arch


class Encoder(NamedTuple):
    network: nn.Module
    size: Size
    """The size from which `create_encoder` builds this network again."""
    fixed_size: Size | None
    """The one size that it takes, if it is that strict."""
    sample: Any
    """Its output for a blank image."""


def create_encoder(arch: str, size: Size, pretrained: Weights, **options: Any) -> Encoder:
    config = timm.models.get_pretrained_cfg(check_architecture(arch))
    native = config.input_size[1:] if config else (224, 224)
    # Ways to build it, best first: timm's arguments, and the size that the network is then tied to.
    strict = config is not None and config.fixed_input_size
    attempts: list[tuple[dict[str, Any], Size | None]] = [
        ({"dynamic_img_size": True, "dynamic_img_pad": True} if strict else {}, None),
        *([({"img_size": size} if strict else {}, size)] if max(size) <= 1024 else []),
        ({}, native),
    ]
    odd_size = min(size[0], 128) | 1, min(size[1], 128) | 1
    failures = []
    for arguments, fixed in attempts:
        try:
            # A trial without the weights, so that a failed download is never mistaken for an unfit size.
            network = timm.create_model(arch, pretrained=False, **arguments, **options)
            with torch.no_grad():
                sample = network.eval()(torch.zeros(1, options["in_chans"], *(fixed or odd_size)))
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            failures.append(error)
            continue
        try:
            network = _with_weights(arch, pretrained, **arguments, **options) if pretrained else network
        except RuntimeError as error:
            # Weights that fit only the native size, as an MLP-Mixer's do. A failed download has another cause.
            if type(error.__cause__ or error) is RuntimeError and "img_size" in arguments and size != native:
                return create_encoder(arch, native, pretrained, **options)
            raise
        return Encoder(network.train(), size, fixed, sample)
    raise ValueError(f"timm's {arch} cannot be used here ({failures[-1]}). Choose another.") from failures[-1]


def _with_weights(arch: str, source: Weights, **arguments: Any) -> nn.Module:
    if not isinstance(source, bool):
        if not os.path.isfile(source):
            raise FileNotFoundError(f"There is no weights file {source}. pretrained=True downloads timm's weights.")
        return _from_file(arch, os.fspath(source), arguments)
    try:
        return timm.create_model(arch, pretrained=True, **arguments)
    except Exception as error:
        raise RuntimeError(
            f"Could not get pretrained weights for {arch}: {error}\n"
            "Without a network, pass the path of a weights file as pretrained=, or pretrained=False."
        ) from error


def _from_file(arch: str, file: str, arguments: dict[str, Any]) -> nn.Module:
    """timm skips the weights that a file lacks. Those are the ones that differ when it is loaded twice."""
    network, again = (
        timm.create_model(arch, pretrained=True, pretrained_cfg_overlay={"file": file}, **arguments) for _ in range(2)
    )
    pairs = zip(network.named_parameters(), again.parameters(), strict=True)
    if unfilled := [name for (name, one), other in pairs if not torch.equal(one, other)]:
        raise ValueError(
            f"{file} lacks {len(unfilled)} of {arch}'s weights, such as {unfilled[0]!r}. pretrained= takes a file of "
            "timm's for this architecture. For learnkit's own, pass pretrained=False and call learn.load(file)."
        )
    return network


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ModuleNotFoundError('This encoder needs transformers. Run: pip install "transformers>=5"')


def resized(x: Tensor, size: Size | torch.Size | None) -> Tensor:
    return x if size is None or x.shape[-2:] == size else F.interpolate(x, size=size, mode="bilinear")
