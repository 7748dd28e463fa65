"""Test-time augmentation: predictions averaged over changed copies of each item."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors, tensors
from learnkit.data import Loader, Mask, Picture, Target
from learnkit.data.batches import as_one, join_batch
from learnkit.data.targets.heads import kinds_in
from learnkit.engine.calls.objective import Objective
from learnkit.engine.events import Callbacks, as_callbacks
from learnkit.engine.inference import get_preds
from learnkit.engine.loop import Loop

Flips = Literal["horizontal", "vertical", "both"]
_AXES: dict[str, list[tuple[int, ...]]] = {"horizontal": [(-1,)], "vertical": [(-2,)], "both": [(-1,), (-2,), (-2, -1)]}


def tta(
    new_loop: Callable[[Callbacks], Loop],
    objective: Objective,
    dl: Loader,
    n: int = 4,
    *,
    beta: float = 0.25,
    use_max: bool = False,
    flips: Flips | None = None,
    cbs: Callbacks = (),
) -> tuple[Any, Any]:
    """Predictions and targets as `get_preds` gives them, from a plain pass and `n` with the training augmentation.

    The plain pass has the weight `beta`; `use_max` takes the largest value of all passes instead. With `flips`, the
    passes are the mirror images, all of one weight. Masks and pictures always use flips, since those can be undone.
    """
    if n < 1 or not 0 <= beta <= 1:
        raise ValueError(f"tta needs an n of at least 1 and a beta from 0 to 1, not n={n} and beta={beta}.")
    if flips is not None and flips not in _AXES:
        raise ValueError(f"flips is 'horizontal', 'vertical' or 'both', not {flips!r}.")
    loader, target, cbs = dl.ordered(), objective.known_target, as_callbacks(cbs)
    if any(kind.kind in ("points", "boxes") for kind in kinds_in(target)):
        raise ValueError("tta cannot average points or boxes, since augmentation moves them.")
    flips = flips or ("horizontal" if any(map(_is_dense, kinds_in(target))) else None)
    if flips is None and not loader.augments and getattr(loader.setting.preprocess, "mirrored", False):
        flips = "horizontal"
    if flips is None and not loader.augments:
        raise ValueError(
            "These loaders have no training augmentation that tta can apply. For images, pass flips='horizontal', "
            "or to predict_df tta={'flips': 'horizontal'}; otherwise add the augmentation with dls.train.add_tfm(f)."
        )
    activation = objective.activation()

    def predict(loader: Loader, undo: tuple[int, ...] = ()) -> tuple[Any, Any]:
        def lined_up(pred: Any) -> tuple[Tensor, ...]:
            kind, probs = activation.by_head(pred)
            heads = zip(kinds_in(kind), probs if isinstance(probs, tuple) else [probs], strict=True)
            return tuple(_lined_up(kind, probs, undo) for kind, probs in heads)

        preds, y = get_preds(new_loop(cbs), loader, lined_up)
        if not all(isinstance(head, Tensor) for head in preds):
            raise ValueError("tta needs predictions of one shape for every item. Resize or pad the items to one size.")
        return preds, y

    plain, y = predict(loader)
    passes: Iterator[tuple[Tensor, ...]]
    if flips is None:
        passes = (_same_targets(*predict(loader.augmented()), y) for _ in range(n))
    else:
        n, beta = len(_AXES[flips]), 1 / (len(_AXES[flips]) + 1)
        passes = (predict(_mirrored(loader, axes), axes)[0] for axes in _AXES[flips])
    totals = plain if use_max else [head.mul_(beta) for head in plain]
    for heads in passes:
        for total, preds in zip(totals, heads, strict=True):
            torch.maximum(total, preds, out=total) if use_max else total.add_(preds, alpha=(1 - beta) / n)
    return as_one(totals), y


def _is_dense(kind: Target) -> bool:
    return isinstance(kind, (Mask, Picture))


def _lined_up(kind: Target, probs: Any, undo: tuple[int, ...]) -> Tensor:
    """One head's predictions, in the positions of the plain pass."""
    if not isinstance(probs, Tensor):
        raise ValueError("tta averages tensors, and cannot pair up the objects that a detector finds in two passes.")
    if probs.ndim > 2 and not _is_dense(kind):
        raise ValueError(
            f"The predictions have shape {tuple(probs.shape)}: tta cannot line up their positions across "
            "augmented inputs. If they are masks or pictures, pass target=Mask() or Picture() to the DataLoaders."
        )
    if undo and probs.ndim < 3 and _is_dense(kind):
        raise ValueError("tta cannot mirror a flat output back. Have the model give it the picture's shape.")
    return _mirror(probs, undo)


def _same_targets(preds: tuple[Tensor, ...], found: Any, y: Any) -> tuple[Tensor, ...]:
    if not all(map(torch.equal, tensors(found), tensors(y))):
        raise ValueError("The training augmentation changes the targets, so its predictions cannot be averaged.")
    return preds


def _mirrored(loader: Loader, axes: tuple[int, ...]) -> Loader:
    def flip(batch: Any) -> Any:
        inputs, y = loader.split(batch)
        flipped = map_tensors(lambda x: _mirror(x, axes), inputs)
        if flipped is inputs:
            raise ValueError("flips= is for images, but no input has a height and a width.")
        return join_batch(batch, flipped, y)

    return loader.ordered().add_tfm(flip)


def _mirror(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.ndim < 3 or not axes:
        return x
    channels_last = x.ndim == 4 and x.shape[3] <= 4 < min(x.shape[1:3])
    return x.flip([axis - channels_last for axis in axes])
