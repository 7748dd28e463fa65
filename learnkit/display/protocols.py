"""What drawing needs to know of targets and loaders. `learnkit.data` imports this package, never the reverse."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

from torch import Tensor


class TargetLike(Protocol):
    """A `learnkit.data.Target`. Its `kind` decides how it is drawn."""

    kind: str
    axis: int
    vocab: list[Any] | None
    ignore_index: int

    def name(self, index: int) -> str: ...


class ClassTarget(TargetLike, Protocol):
    def classes(self, probs: Tensor) -> Tensor: ...


class MultiLabelTarget(TargetLike, Protocol):
    threshold: float


class HeadsTarget(TargetLike, Protocol):
    names: list[str]

    @property
    def kinds(self) -> Sequence[TargetLike]: ...


class InputDecoder(Protocol):
    """A `learnkit.data.DataLoaders`, or the `Setting` of its loaders."""

    def decode_inputs(self, xb: Any) -> Any: ...

    def input_columns(self) -> list[list[str] | None]: ...


def has_classes(target: TargetLike) -> TypeGuard[ClassTarget]:
    return target.kind in ("category", "mask")


def has_heads(target: TargetLike) -> TypeGuard[HeadsTarget]:
    return target.kind == "heads"


def is_multi_label(target: TargetLike) -> TypeGuard[MultiLabelTarget]:
    return target.kind == "multi_category"
