"""The classifier, and rebuilding any of the models from the recipe in an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from learnkit.pretrained import bounded
from learnkit.vision.encoders import (
    Options,
    Weights,
    check_options,
    create_encoder,
    recipe,
    require_transformers,
    resized,
)
from learnkit.vision.preprocess import as_size
from learnkit.vision.reader import Size
from learnkit.vision.unet import Decoder as Decoder  # Pickled models name it and UNet by this module.
from learnkit.vision.unet import PointFinder, UNet

if TYPE_CHECKING:
    from learnkit.vision.transformers_encoder import TransformersEncoder

_MOST_CHANNELS, MOST_SCALE = 100_000, 8


class Classifier(nn.Module):
    """An encoder's pooled features, under a new linear head."""

    y_mean: Tensor
    y_std: Tensor
    y_range: Sequence[float] | None = None  # As it is in a pickle that does not say.

    def __init__(
        self,
        arch: str | TransformersEncoder,
        n_in: int,
        n_out: int,
        size: Size,
        pretrained: Weights,
        options: Options | None = None,
        scaled: bool = False,
        y_range: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(arch, str):
            encoder, size, self.fixed_size, sample = create_encoder(
                arch, size, pretrained, in_chans=n_in, num_classes=0, **options or {}
            )
        else:
            encoder, (self.fixed_size, sample) = arch, arch.try_sizes(n_in, size)
        if sample.ndim != 2:
            raise ValueError("The head needs pooled features. Pass a global_pool such as 'avg', 'max' or 'catavgmax'.")
        self.encoder = encoder
        self.head = nn.Linear(sample.shape[1], n_out)
        self.scaled, self.y_range = scaled, y_range
        if scaled:  # So that the head learns amounts near 1, whether they are ages or prices.
            self.register_buffer("y_mean", torch.zeros(n_out))
            self.register_buffer("y_std", torch.ones(n_out))
        stored = arch if isinstance(arch, str) else arch.to_json()
        self.recipe = recipe("classifier", stored, n_in, n_out, size, options=options, y_range=y_range) | {
            "scaled": scaled
        }

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.head(self.encoder(resized(x, self.fixed_size)))
        return bounded(out * self.y_std + self.y_mean if self.scaled else out, self.y_range)


MODELS: dict[str, tuple[Any, dict[str, type]]] = {
    "classifier": (Classifier, {"options": dict, "scaled": bool, "y_range": list}),
    "unet": (UNet, {"options": dict, "detail": bool, "scale": int}),
    "points": (PointFinder, {"options": dict}),
}
"""For each kind of recipe: the class, and the further arguments that it may have."""


def build_model(recipe: Mapping[str, Any]) -> Classifier | UNet:
    """The architecture that `model.recipe` describes, with random weights. Nothing is downloaded."""
    try:
        more = dict(recipe)
        make, optional = MODELS[more.pop("kind")]
        arch, n_in, n_out, size = map(more.pop, ("arch", "n_in", "n_out", "size"))
        known = all(type(value) is optional[key] for key, value in more.items())
        known = known and 0 < more.get("scale", 1) <= MOST_SCALE
    except (KeyError, TypeError, ValueError):
        known = False
    if not (known and all(type(n) is int and 0 < n <= _MOST_CHANNELS for n in (n_in, n_out))):
        raise ValueError(f"This version of learnkit cannot build a model from the recipe {str(recipe)[:200]}.")
    check_options(more.get("options", {}))
    if make is Classifier and isinstance(arch, Mapping):
        require_transformers()
        from learnkit.vision import transformers_encoder

        arch = transformers_encoder.from_json(arch)
    return make(arch, n_in, n_out, as_size(size), False, **more)  # type: ignore[no-any-return]
