"""The Learner for tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from learnkit._utils.notices import say
from learnkit.callbacks import Checkpoint
from learnkit.checkpoint.file_format import CheckpointError, read
from learnkit.checkpoint.save_load import Name, find
from learnkit.data import Category, DataLoaders, Heads, HeadsLoss, Loader, Number, Target
from learnkit.data.targets.heads import kinds_in
from learnkit.engine.events import Callbacks, as_callbacks
from learnkit.export.container import is_export
from learnkit.export.load import export_as_state
from learnkit.learner import Learner
from learnkit.precision import set_precision
from learnkit.pretrained import ApplicationLearner, mean_and_std, usual_metric
from learnkit.tabular.embeddings import scaled_values
from learnkit.tabular.table_loaders import TabularDataLoaders, reencoded
from learnkit.tabular.table_model import StandardizedLoss, TabularModel

RATE, MEMBERS = 5e-3, 8


class TabularLearner(ApplicationLearner):
    """It encodes any TabularDataLoaders that it is given as its own training rows were."""

    old_model: Callable[[], TabularModel] | None = None  # Builds what the same `tabular_learner` call did in 0.2.0.

    def _accept(self, dls: DataLoaders) -> DataLoaders:
        if not isinstance(dls, TabularDataLoaders):
            return dls
        own, encoding = dls.view(None), self.dls.preprocess
        own.preprocess = encoding
        own.train, own.valid = reencoded(dls.train, encoding), dls.valid and reencoded(dls.valid, encoding)
        return own

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        return super().loader(reencoded(dl, self.dls.preprocess) if isinstance(dl, Loader) else dl)

    def load(self, name: Name, with_opt: bool = True, strict: bool = True) -> TabularLearner:
        with self._model_for([find(name, self.path)]):
            return super().load(name, with_opt, strict)

    def fit(self, n_epoch: Any = None, lr: Any = None, wd: Any = None, cbs: Callbacks = (), **options: Any) -> None:
        cbs = as_callbacks(cbs)
        resuming = (cb for cb in (*self.cbs, *cbs) if isinstance(cb, Checkpoint) and cb.resume)
        with self._model_for(self.path / cb.path.expanduser() for cb in resuming):
            super().fit(n_epoch, lr, wd, cbs, **options)

    @contextmanager
    def _model_for(self, files: Iterable[Path]) -> Iterator[None]:
        """Take 0.2.0's model and weight decay if a file holds that model, and undo this if the file is refused."""
        model, before = self.model, dict(vars(self))
        states = ((export_as_state if is_export(file) else read)(file) for file in files if file.is_file())
        is_new = getattr(model, "takes_per_member", False)
        if self.old_model and is_new and any("numbers.bends" in state["model"] for state in states):
            say("Changing to the tabular model of learnkit 0.2.0, whose weights this file holds.")
            set_precision(old := self.old_model(), self.precision)
            self.model, self.opt, self.independent_rows = old, None, self.independent_rows
            if self.wd == _usual_decay(rows := len(self.dls.train.dataset)):
                self.wd = min(max((6000 / rows) ** 3, 0.02), 2.5)
        try:
            yield
        except CheckpointError:
            if self.model is not model:
                self.model = model
                vars(self).update(before)
            raise


def tabular_learner(
    dls: TabularDataLoaders, layers: Sequence[int] | None = None, dropout: float | None = None, **options: Any
) -> Learner:
    """A Learner for an ensemble of MLPs. Other arguments go to `Learner`.

        learn = tabular_learner(dls).to_fp16()
        learn.fit_one_cycle(20)

    layers, dropout: by default two hidden layers of 128, with no dropout.
    """
    if not isinstance(dls, TabularDataLoaders):
        raise TypeError(f"The first argument is a TabularDataLoaders, not a {type(dls).__name__}.")
    (numbers, codes, *ys), kinds = dls.train.dataset.tensors, kinds_in(dls.target)
    pairs = list(zip(kinds, ys, strict=True))
    outputs = [len(kind.vocab or ()) if isinstance(kind, Category) else y[0].numel() for kind, y in pairs]
    build = partial(TabularModel, numbers.shape[1], codes.shape[1], dls.preprocess.n_codes, outputs)
    given: dict[str, Any] = {key: v for key, v in (("layers", layers), ("dropout", dropout)) if v is not None}
    bins = max(round(len(numbers) ** 0.5 / 2.5), 2)  # With few rows, fine detail would only fit the noise.
    model = build(min(bins, 32), members=MEMBERS, **given)
    for at, feature in enumerate(dls.preprocess.of_numbers):
        model.get_buffer("numbers.scaled_values")[at] = scaled_values(feature, numbers[:, at])
    means, stds = torch.split(model.y_mean, outputs), torch.split(model.y_std, outputs)
    for (kind, y), mean, std in zip(pairs, means, stds, strict=True):
        if isinstance(kind, Number):
            mean[:], std[:] = mean_and_std(y)
    usual = {"metrics": list(dict.fromkeys(map(usual_metric, kinds))), "wd": _usual_decay(len(numbers))}
    learn = make_learner(dls, model, options.pop("loss_func", None), **usual | options)
    learn.old_model = partial(build, min(bins, 48), **{"layers": (256, 256), "dropout": 0.1} | given)
    return learn


def make_learner(dls: DataLoaders, model: TabularModel, loss_func: Any, **options: Any) -> TabularLearner:
    assert dls.target is not None
    return TabularLearner(dls, model, loss_func or _usual_loss(dls.target, model), **{"lr": RATE, **options})


def _usual_decay(rows: int) -> float:
    """Strong decay keeps a small table's noise out. On a large one it would only blur the details."""
    return min(4000 / rows, 1.0)


def _usual_loss(target: Target, model: TabularModel) -> nn.Module:
    heads = zip(kinds_in(target), torch.split(model.y_std, model.outputs), strict=True)
    losses = [StandardizedLoss(std) if isinstance(kind, Number) else kind.loss() for kind, std in heads]
    return HeadsLoss(dict(zip(target.names, losses, strict=True))) if isinstance(target, Heads) else losses[0]
