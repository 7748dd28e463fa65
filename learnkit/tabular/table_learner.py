"""The Learner for tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from learnkit.data import Category, DataLoaders, Heads, HeadsLoss, Loader, Number, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.learner import Learner
from learnkit.pretrained import ApplicationLearner, mean_and_std, usual_metric
from learnkit.tabular.table_loaders import TabularDataLoaders, reencoded
from learnkit.tabular.table_model import StandardizedLoss, TabularModel

RATE = 5e-3


class TabularLearner(ApplicationLearner):
    """It encodes any TabularDataLoaders that it is given as its own training rows were."""

    def _accept(self, dls: DataLoaders) -> DataLoaders:
        if not isinstance(dls, TabularDataLoaders):
            return dls
        own, encoding = dls.view(None), self.dls.preprocess
        own.preprocess = encoding
        own.train, own.valid = reencoded(dls.train, encoding), dls.valid and reencoded(dls.valid, encoding)
        return own

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        return super().loader(reencoded(dl, self.dls.preprocess) if isinstance(dl, Loader) else dl)


def tabular_learner(
    dls: TabularDataLoaders, layers: Sequence[int] = (256, 256), dropout: float = 0.1, **options: Any
) -> Learner:
    """A Learner for an MLP with these hidden `layers`. Other arguments go to `Learner`.

    learn = tabular_learner(dls).to_fp16()
    learn.fit_one_cycle(20)
    """
    if not isinstance(dls, TabularDataLoaders):
        raise TypeError(f"The first argument is a TabularDataLoaders, not a {type(dls).__name__}.")
    (numbers, codes, *ys), kinds = dls.train.dataset.tensors, kinds_in(dls.target)
    pairs = list(zip(kinds, ys, strict=True))
    outputs = [len(kind.vocab or ()) if isinstance(kind, Category) else y[0].numel() for kind, y in pairs]
    # With few rows, many bins would only fit the noise.
    bins = min(max(round(len(numbers) ** 0.5 / 2.5), 2), 48)
    model = TabularModel(numbers.shape[1], codes.shape[1], dls.preprocess.n_codes, outputs, bins, layers, dropout)
    means, stds = torch.split(model.y_mean, outputs), torch.split(model.y_std, outputs)
    for (kind, y), mean, std in zip(pairs, means, stds, strict=True):
        if isinstance(kind, Number):
            mean[:], std[:] = mean_and_std(y)
    # Strong decay lets a small table's useless columns fade. On a large one it would only blur the details.
    decay = min(max((6000 / len(numbers)) ** 3, 0.02), 2.5)
    metrics = list(dict.fromkeys(map(usual_metric, kinds)))
    return make_learner(dls, model, options.pop("loss_func", None), **{"metrics": metrics, "wd": decay, **options})


def make_learner(dls: DataLoaders, model: TabularModel, loss_func: Any, **options: Any) -> Learner:
    assert dls.target is not None
    return TabularLearner(dls, model, loss_func or _usual_loss(dls.target, model), **{"lr": RATE, **options})


def _usual_loss(target: Target, model: TabularModel) -> nn.Module:
    heads = zip(kinds_in(target), torch.split(model.y_std, model.outputs), strict=True)
    losses = [StandardizedLoss(std) if isinstance(kind, Number) else kind.loss() for kind, std in heads]
    return HeadsLoss(dict(zip(target.names, losses, strict=True))) if isinstance(target, Heads) else losses[0]
