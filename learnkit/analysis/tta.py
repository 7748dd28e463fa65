"""Test-time augmentation: predictions averaged over changed copies of each item."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from learnkit._utils.tree import map_tensors, tensors
from learnkit.data import Loader, Mask, Picture, split_batch
from learnkit.data.batches import join_batch
from learnkit.engine.events import Callbacks, as_callbacks
from learnkit.engine.inference import get_preds
from learnkit.engine.loop import Loop
from learnkit.engine.objective import Objective
from learnkit.metrics import main_output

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
) -> tuple[Tensor, Any]:
    """Predictions and targets as `get_preds` gives them, from a plain pass and `n` with the training augmentation.

    The plain pass has the weight `beta`; `use_max` takes the largest value of all passes instead. With `flips`, the
    passes are the mirror images, all of one weight. Masks and pictures always use flips, since those can be undone.
    """
    if n < 1 or not 0 <= beta <= 1:
        raise ValueError(f"tta needs an n of at least 1 and a beta from 0 to 1, not n={n} and beta={beta}.")
    if flips is not None and flips not in _AXES:
        raise ValueError(f"flips is 'horizontal', 'vertical' or 'both', not {flips!r}.")
    loader, target, cbs = dl.ordered(), objective.known_target, as_callbacks(cbs)
    if flips is None and not loader.augments:
        raise ValueError(
            "These loaders have no training augmentation that tta can apply. For images, pass flips='horizontal'; "
            "otherwise add the augmentation with dls.train.add_tfm(f)."
        )
    dense = isinstance(target, (Mask, Picture))
    flips = flips or ("horizontal" if dense else None)
    activate = objective.activation()

    def predict(loader: Loader, undo: tuple[int, ...] = ()) -> tuple[Tensor, Any]:
        preds, y = get_preds(new_loop(cbs), loader, lambda p: _mirror(activate(main_output(p)), undo))
        if not isinstance(preds, Tensor):
            raise ValueError("tta needs predictions of one shape for every item. Resize or pad the items to one size.")
        if preds.ndim > 2 and not dense:
            raise ValueError(
                f"The predictions have shape {tuple(preds.shape)}: tta cannot line up their positions across "
                "augmented inputs. If they are masks or pictures, pass target=Mask() or Picture() to the DataLoaders."
            )
        return preds, y

    plain, y = predict(loader)
    passes: Iterator[Tensor]
    if flips is None:
        passes = (_same_targets(*predict(loader.augmented()), y) for _ in range(n))
    else:
        n, beta = len(_AXES[flips]), 1 / (len(_AXES[flips]) + 1)
        passes = (predict(_mirrored(loader, axes), axes if dense else ())[0] for axes in _AXES[flips])
    total = plain if use_max else plain.mul_(beta)
    for preds in passes:
        total = torch.maximum(total, preds) if use_max else total.add_(preds, alpha=(1 - beta) / n)
    return total, y


def _same_targets(preds: Tensor, found: Any, y: Any) -> Tensor:
    if not all(map(torch.equal, tensors(found), tensors(y))):
        raise ValueError("The training augmentation changes the targets, so its predictions cannot be averaged.")
    return preds


def _mirrored(loader: Loader, axes: tuple[int, ...]) -> Loader:
    def flip(batch: Any) -> Any:
        inputs, y = split_batch(batch, loader.labelled)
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
