"""Train on images with a patch of another pasted in (Yun et al., 2019)."""

import math
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors, tensors
from learnkit.callbacks.mixing import Mixing, mix_targets
from learnkit.engine.events import Run


class CutMix(Mixing):
    """With probability `p`, paste a box from another row into each image, its area drawn from Beta(alpha, alpha).

    Labels are weighted by area. A mask, or any target of the image's size, gets the box too.
    """

    def __init__(self, alpha: float = 1.0, p: float = 1.0) -> None:
        super().__init__(alpha, p)

    def mix(self, run: Run, partners: Tensor, share: float) -> None:
        image = next((x for x in tensors(run.xb) if x.ndim >= 4 and len(x) == len(partners)), None)
        if image is None:
            raise ValueError("CutMix needs images of shape (batch, channels, height, width).")
        size = image.shape[2:]
        box: list[Any] = [_span(length, (1 - share) ** (1 / len(size))) for length in size]

        def fits(t: Tensor) -> bool:
            """A tensor that the whole batch shares, such as a grid, has no rows for `partners` to index."""
            return t.ndim > len(size) and t.shape[-len(size) :] == size and len(t) == len(partners)

        def paste(t: Tensor) -> Tensor:
            pasted = t.clone()
            pasted[(..., *box)] = t[(..., *box)][partners]
            return pasted

        targets = tensors(run.yb)
        if any(y.ndim > len(size) and not fits(y) for y in targets):
            raise ValueError(
                f"CutMix needs labels, or targets of the images' size {tuple(size)}, but they have shapes "
                f"{[tuple(y.shape) for y in targets]}. Resize them to match."
            )
        run.xb, run.yb = map_tensors(lambda t: paste(t) if fits(t) else t, (run.xb, run.yb))
        if not all(map(fits, targets)):
            mix_targets(run, partners, 1 - math.prod(span.stop - span.start for span in box) / math.prod(size), fits)


def _span(length: int, share: float) -> slice:
    width = round(length * share)
    start = int(torch.randint(length, (), device="cpu")) - width // 2
    return slice(max(start, 0), min(start + width, length))
