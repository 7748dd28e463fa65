"""The targets and the predictions of each of a model's heads, arranged for drawing."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.display import panels
from learnkit.display.captions import Caption, caption
from learnkit.display.protocols import TargetLike, has_heads


@dataclass
class Head:
    """A batch of targets and of predictions, either of which may be missing. Among several, it has a name."""

    name: str
    target: TargetLike
    y: Tensor | None
    probs: Tensor | None
    dense: bool = False  # It is drawn as images, not put into words.

    def item(self, i: int) -> tuple[Tensor | None, Tensor | None]:
        return None if self.y is None else self.y[i], None if self.probs is None else self.probs[i]

    def captions(self, n: int) -> list[Caption]:
        return [replace(caption(self.target, *self.item(i)), head=self.name) for i in range(n)]


def split_heads(target: TargetLike, y: Any, probs: Any) -> list[Head]:
    def part(side: Any, i: int) -> Tensor | None:
        return next(iter(tensors(side)[i:]), None)

    named = zip(target.names, target.kinds, strict=True) if has_heads(target) else [("", target)]
    heads = [Head(name, kind, part(y, i), part(probs, i)) for i, (name, kind) in enumerate(named)]
    return [head for head in heads if head.y is not None or head.probs is not None]


def laid_out(head: Head, inputs: dict[str, Tensor], rows: int, n: int) -> Head:
    """The first `n` of its `rows` items. A flat output gets the shape of the image that it stands for."""
    y, probs = (side if side is None else _by_item(side, rows)[:n] for side in (head.y, head.probs))
    y, probs = map_tensors(on_host, (y, probs))
    dense = head.target.kind in ("mask", "picture")
    like = y if y is not None else next(iter(inputs.values()), None)
    if probs is not None and like is not None and like.numel() == probs.numel():
        reconstructs = head.target.kind == "raw" and panels.as_images(like) is not None
        dense = dense or reconstructs
        probs = probs.reshape(like.shape) if reconstructs or (dense and probs.ndim == 2) else probs
    if head.target.kind == "picture":
        y, probs = map_tensors(unflattened, (y, probs))
    return replace(head, y=y, probs=probs, dense=dense)


def _by_item(side: Tensor, rows: int) -> Tensor:
    """A language model may give its scores as (items × tokens, classes)."""
    side = side if side.ndim else side[None]
    if len(side) % rows:
        raise ValueError(
            f"The batch has {rows} targets, but an output of shape {tuple(side.shape)} has no row for each, so they "
            "cannot be drawn side by side. Use get_preds."
        )
    return side if len(side) == rows else side.reshape(rows, -1, *side.shape[1:])


def unflattened(x: Tensor) -> Tensor:
    """Rows whose length is a square, as squares."""
    side = math.isqrt(x.shape[-1])
    return x.reshape(-1, side, side) if x.ndim == 2 and side > 1 and side**2 == x.shape[1] else x


def on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return tensor.float() if tensor.dtype in HALVES else tensor
