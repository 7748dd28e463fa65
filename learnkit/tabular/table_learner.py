"""The Learner for tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from learnkit.data import Category, DataLoaders, Heads, HeadsLoss, Loader, Number, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.learner import Learner
from learnkit.pretrained import checked_range, mean_and_std, usual_metric
from learnkit.tabular.embeddings import NumberEmbedding, scaled_values
from learnkit.tabular.migrations import MigratingLearner
from learnkit.tabular.table_loaders import TabularDataLoaders, reencoded
from learnkit.tabular.table_model import StandardizedLoss, TabularModel

RATE = 5e-3


class TabularLearner(MigratingLearner):
    """It encodes any TabularDataLoaders that it is given as its own training rows were."""

    def _accept(self, dls: DataLoaders) -> DataLoaders:
        if not isinstance(dls, TabularDataLoaders):
            return dls
        own, encoding = dls.view(None), self.dls.preprocess
        own.preprocess, own.as_in_0_2 = encoding, None
        own.train, own.valid = reencoded(dls.train, encoding), dls.valid and reencoded(dls.valid, encoding)
        return own

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        return super().loader(reencoded(dl, self.dls.preprocess) if isinstance(dl, Loader) else dl)


def tabular_learner(
    dls: TabularDataLoaders,
    layers: Sequence[int] | None = None,
    dropout: float | None = None,
    *,
    y_range: Sequence[float] | None = None,
    **options: Any,
) -> Learner:
    """A Learner for an ensemble of MLPs. Other arguments go to `Learner`.

        learn = tabular_learner(dls).to_fp16()
        learn.fit_one_cycle(20)

    layers, dropout: by default two hidden layers of 128, with no dropout.
    y_range: the lowest and the highest number to predict.
    """
    if not isinstance(dls, TabularDataLoaders):
        raise TypeError(f"The first argument is a TabularDataLoaders, not a {type(dls).__name__}.")
    y_range = checked_range(y_range, dls.target, dls.train.dataset.tensors[-1])
    settings = {"layers": layers, "dropout": dropout, "y_range": y_range}
    given = {key: value for key, value in settings.items() if value is not None}
    model, loss_func = _model_and_loss(given, dls, most_bins=32, members=8)
    metrics = list(dict.fromkeys(map(usual_metric, kinds_in(dls.target))))
    # Strong decay keeps a small table's noise out. On a large one it would only blur the details.
    wd = min(4000 / len(dls.train.dataset), 1.0)
    learn = make_learner(
        dls, model, options.pop("loss_func", None) or loss_func, **{"metrics": metrics, "wd": wd} | options
    )
    learn.build_model, learn.usual = partial(_model_and_loss, given), {"loss_func": loss_func, "wd": wd}
    return learn


def _model_and_loss(
    given: dict[str, Any], dls: DataLoaders, most_bins: int, **defaults: Any
) -> tuple[TabularModel, nn.Module]:
    assert dls.target is not None
    numbers, codes, *ys = dls.train.dataset.tensors
    pairs = list(zip(kinds_in(dls.target), ys, strict=True))
    outputs = [len(kind.vocab or ()) if isinstance(kind, Category) else y[0].numel() for kind, y in pairs]
    bins = min(max(round(len(numbers) ** 0.5 / 2.5), 2), most_bins)  # With few rows, fine detail only fits the noise.
    model = TabularModel(numbers.shape[1], codes.shape[1], dls.preprocess.n_codes, outputs, bins, **defaults | given)
    if isinstance(model.numbers, NumberEmbedding):
        for at, feature in enumerate(dls.preprocess.of_numbers):
            model.numbers.scaled_values[at] = scaled_values(feature, numbers[:, at])
    means, stds = torch.split(model.y_mean, outputs), torch.split(model.y_std, outputs)
    for (kind, y), mean, std in zip(pairs, means, stds, strict=True):
        if isinstance(kind, Number):
            mean[:], std[:] = mean_and_std(y)
    return model, _usual_loss(dls.target, model)


def make_learner(dls: DataLoaders, model: TabularModel, loss_func: Any, **options: Any) -> TabularLearner:
    assert dls.target is not None
    return TabularLearner(dls, model, loss_func or _usual_loss(dls.target, model), **{"lr": RATE, **options})


def _usual_loss(target: Target, model: TabularModel) -> nn.Module:
    heads = zip(kinds_in(target), torch.split(model.y_std, model.outputs), strict=True)
    losses = [StandardizedLoss(std) if isinstance(kind, Number) else kind.loss() for kind, std in heads]
    return HeadsLoss(dict(zip(target.names, losses, strict=True))) if isinstance(target, Heads) else losses[0]
