"""What the loaders of one DataLoaders share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from learnkit.data.gpu_cache import GpuCaches
from learnkit.data.items import ArrayItem
from learnkit.data.normalize import Normalize
from learnkit.data.targets.kinds import Target

Transform = Callable[[Any], Any]


@dataclass
class Setting:
    """What the loaders of one DataLoaders have in common. The device and dtype are those of `owner`, if set."""

    owner: Any = None
    device: torch.device | None = None
    dtype: torch.dtype = torch.float32
    normalize: Normalize | None = None
    vocab: list[Any] | None = None
    target: Target | None = None
    inferred: Target | None = None
    preprocess: Callable[[Any], Any] | None = None
    n_inp: int | None = None
    train_tfms: list[Transform] | None = None
    gpu_share: float = 0.25
    gpu_caches: GpuCaches = field(default_factory=GpuCaches)

    @property
    def live(self) -> Any:
        return self if self.owner is None else self.owner

    @property
    def pixels(self) -> bool:
        return bool(getattr(self.preprocess, "pixels", False))

    @property
    def settled_target(self) -> Target | None:
        return self.target if self.target is not None and self.target.is_known else None

    def decode_inputs(self, xb: Any) -> Any:
        return self.normalize.decode_inputs(xb) if self.normalize else xb

    def input_columns(self) -> list[list[str] | None]:
        specs = self.preprocess.inputs if isinstance(self.preprocess, ArrayItem) else None
        return [spec.columns for spec in specs] if isinstance(specs, Sequence) else []
