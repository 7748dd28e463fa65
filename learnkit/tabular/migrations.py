"""Load and resume what learnkit 0.2.0 saved. The same script then made another model, and perhaps other loaders."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit.callbacks import Checkpoint
from learnkit.checkpoint.file_format import CheckpointError, read
from learnkit.checkpoint.save_load import Name, find
from learnkit.data import DataLoaders
from learnkit.data.splits import Splits, split_rows
from learnkit.data.tables.table import Table
from learnkit.engine.events import Callbacks, as_callbacks
from learnkit.export.container import is_export
from learnkit.export.load import export_as_state
from learnkit.precision import set_precision
from learnkit.pretrained import ApplicationLearner
from learnkit.tabular import columns
from learnkit.tabular.columns import Kind

Self = TypeVar("Self", bound="MigratingLearner")


class PiecewiseLinear(nn.Module):
    """The embedding of numbers in 0.2.0: a line in the rank, which learns a bend at each bin's edge."""

    def __init__(self, n_numbers: int, bins: int, width: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.randn(n_numbers, width) * 0.5)
        self.bends = nn.Parameter(torch.zeros(n_numbers, bins, width))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        bins, x = self.bends.shape[1], x.T[..., None]
        ramps = ((x.float() + 1) * (bins / 2) - torch.arange(bins, device=x.device)).clamp_(0, 1).sub_(0.5)
        return (torch.bmm(ramps, self.bends) * (2 / math.sqrt(bins)) + x * self.slope[:, None]).transpose(0, 1), None


@dataclass
class OldLoaders:
    """Makes the loaders that a call of `from_df` made in 0.2.0, or None if those are the same.

    That release also took row counters and the columns that were not named, and split duplicates like other rows.
    """

    build: Callable[[dict[str, Kind], Splits], DataLoaders]
    table: Table
    not_inputs: Sequence[Any]
    kinds: dict[str, Kind]
    splits: Splits
    random_split: tuple[float, int | None] | None  # `valid_pct` and `seed`.

    def __call__(self) -> DataLoaders | None:
        table, kinds, taken = self.table, {}, set(map(self.table.title, self.not_inputs))
        for name in (name for name in table.header if name not in taken):
            kind = self.kinds.get(name) or columns.kind_of(table, name)
            if name in self.kinds or columns.why_useless(table, name, kind) in (None, columns.COUNTER):
                kinds[name] = kind
        splits = split_rows(len(table), *self.random_split) if self.random_split else self.splits
        return None if kinds == self.kinds and splits[1].equal(self.splits[1]) else self.build(kinds, splits)


class MigratingLearner(ApplicationLearner):
    """Given a file of 0.2.0, it takes that release's model, loaders and weight decay. A refused file undoes that."""

    # `tabular_learner` sets these, so a learner from an export keeps the model that it has.
    build_model: Callable[..., tuple[nn.Module, nn.Module]] | None = None  # With its usual loss.
    usual: dict[str, Any]  # The default `loss_func` and `wd`, which the user may have replaced.

    def load(self: Self, name: Name, with_opt: bool = True, strict: bool = True) -> Self:
        with self._migrated_for([find(name, self.path)]):
            return super().load(name, with_opt, strict)

    def fit(self, n_epoch: Any = None, lr: Any = None, wd: Any = None, cbs: Callbacks = (), **options: Any) -> None:
        cbs = as_callbacks(cbs)
        resuming = (cb for cb in (*self.cbs, *cbs) if isinstance(cb, Checkpoint) and cb.resume)
        with self._migrated_for(self.path / cb.path.expanduser() for cb in resuming):
            super().fit(n_epoch, lr, wd, cbs, **options)

    @contextmanager
    def _migrated_for(self, files: Iterable[Path]) -> Iterator[None]:
        states = ((export_as_state if is_export(file) else read)(file) for file in files if file.is_file())
        are_old = ["numbers.bends" in state["model"] for state in states] if self.build_model else []
        is_new = getattr(self.model, "takes_per_member", False)
        if not (is_new or all(are_old)) and isinstance(getattr(self.model, "numbers", None), PiecewiseLinear):
            raise CheckpointError(
                "This learner has taken the model of a file from 0.2.0. Make a new one for this file."
            )
        if not (is_new and any(are_old)):
            yield
            return
        model, loss_func, before = self.model, self.loss_func, dict(vars(self))
        try:
            self._migrate()
            yield
        except CheckpointError:
            self.model, self.loss_func = model, loss_func
            vars(self).update(before)
            raise

    def _migrate(self) -> None:
        assert self.build_model is not None
        say("This file is from learnkit 0.2.0, so the learner takes that release's model, columns and split.")
        old_loaders, independent_rows = getattr(self.dls, "as_in_0_2", None), self.independent_rows
        if old_loaders and (dls := old_loaders()):
            self._dls = dls.view(self._placement)
        model, loss_func = self.build_model(self.dls, most_bins=48, members=0, layers=(256, 256), dropout=0.1)
        set_precision(model, self.precision)
        if self.loss_func is self.usual["loss_func"]:
            self.loss_func = loss_func
        if self.wd is self.usual["wd"]:
            self.wd = min(max((6000 / len(self.dls.train.dataset)) ** 3, 0.02), 2.5)
        self.model, self.opt, self.independent_rows = model, None, independent_rows
