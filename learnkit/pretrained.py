"""The applications' Learners: their defaults, and fine-tuning a pretrained encoder under a new linear head."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from learnkit._utils import shards
from learnkit._utils.cancel import CancelTrainException
from learnkit._utils.origin import is_known
from learnkit._utils.tree import cast_floats
from learnkit.data import Category, DataLoaders, HeadsLoss, Loader, MultiCategory, Number, Target
from learnkit.data.sources.indexed import Indexed
from learnkit.data.targets.losses import loss_family
from learnkit.engine import inference
from learnkit.engine.calls.loss_call import compute_loss
from learnkit.engine.events import Callback, Callbacks, Run, as_callbacks
from learnkit.engine.feed import check_length
from learnkit.engine.linear_probe import solve
from learnkit.learner import Learner
from learnkit.metrics import accuracy, accuracy_multi, rmse
from learnkit.precision import masters
from learnkit.state.rng import seeded

MOST_ROWS = 20_000  # A head gains little from more, and their features take 160 MB at a width of 2,048.
FEW_ROWS = 2_000  # Up to here, a second pass with augmentation is cheap, and gains about 0.007 in accuracy.


def usual_metric(target: Target) -> Any:
    return accuracy if isinstance(target, Category) else accuracy_multi if isinstance(target, MultiCategory) else rmse


def mean_and_std(y: Tensor) -> tuple[Tensor, Tensor]:
    """Of each of a regression's targets. A model scales its outputs by them, so that its head learns values near 1."""
    std, mean = torch.std_mean(y.reshape(len(y), -1).double(), dim=0, correction=0)
    return mean.float(), std.where(std > 0, 1.0).float()


def checked_range(y_range: Sequence[float] | None, target: Target | None, y: Tensor) -> list[float] | None:
    """`y` holds training targets. One outside the range would pull the outputs outwards without end."""
    if y_range is None:
        return None
    if not isinstance(target, Number):
        raise ValueError(
            "y_range is for a target of numbers. If the labels are amounts, pass target=Number() to the loaders."
        )
    bounds = [float(bound) for bound in y_range]
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise ValueError(f"y_range is (lowest, highest), both finite; got {y_range!r}.")
    if y.min() < bounds[0] or y.max() > bounds[1]:
        raise ValueError(f"The targets run from {y.min():g} to {y.max():g}, outside y_range={y_range}. Widen it.")
    return bounds


def bounded(out: Tensor, y_range: Sequence[float] | None) -> Tensor:
    """Clamped, with the gradient of the plain output. Under fastai's sigmoid, a head could not be solved for."""
    return out if y_range is None else out.detach().clamp(*y_range) + (out - out.detach())


class ApplicationLearner(Learner):
    """It declares `independent_rows`, unless code of the user's sees the batch: a layer, the loss or a custom step."""

    def __init__(self, dls: DataLoaders, model: nn.Module, loss_func: Any = None, **options: Any) -> None:
        losses = loss_func.losses if isinstance(loss_func, HeadsLoss) else [] if loss_func is None else [loss_func]
        parts = [*model.modules(), *(getattr(loss, "func", loss) for loss in losses)]
        options.setdefault("independent_rows", all(map(is_known, parts)) and options.get("step") is None)
        super().__init__(dls, model, loss_func, **options)


class Unfrozen(NamedTuple):
    """The defaults of `fine_tune`'s second stage."""

    base_lr: float = 2e-3
    lr_mult: float = 100
    keep_eval: tuple[type[nn.Module], ...] = ()


class PretrainedLearner(ApplicationLearner):
    """Its model ends in an `nn.Linear`, the head."""

    pretrained = True

    def fit_head(self, cbs: Callbacks = ()) -> None:
        """Compute the frozen encoder's features once, and solve for the best head on them.

        To callbacks this is a fit of one epoch that has no training batches, and then the usual validation.
        """
        if reason := self._why_not_solvable():
            raise ValueError(f"fit_head needs {reason}. Use freeze() and fit_one_cycle instead.")
        self.freeze_to(-1).fit(1, cbs=[*as_callbacks(cbs), _HeadStage(self._solve_head)])

    def fine_tune(
        self,
        epochs: int,
        base_lr: float | None = None,
        freeze_epochs: int | None = None,
        lr_mult: float | None = None,
        pct_start: float = 0.3,
        div: float = 5.0,
        cbs: Callbacks = (),
        **options: Any,
    ) -> None:
        """`fit_head`, and then one cycle for the whole model, at rates that suit its weights and the data's size.

        With `freeze_epochs`, or where `fit_head` does not apply, the first stage is `Learner.fine_tune`'s.
        """
        check_length(epochs)
        solves = freeze_epochs is None and self.pretrained and not self._why_not_solvable()
        usual = self._unfrozen_defaults(solves, base_lr)
        base_lr, lr_mult = usual.base_lr if base_lr is None else base_lr, lr_mult or usual.lr_mult
        if not solves:
            first = 1 if freeze_epochs is None else freeze_epochs
            return super().fine_tune(epochs, base_lr, first, lr_mult, pct_start, div, cbs, **options)
        cbs, rates, own = as_callbacks(cbs), self._unfrozen_rates(base_lr, lr_mult, pct_start, div), self.keep_eval
        with self._in_stage(1):
            self.fit_head(cbs)
        try:
            self.keep_eval = [*([own] if isinstance(own, (str, type, nn.Module)) else own), *usual.keep_eval]
            self._fit_unfrozen(epochs, rates, True, pct_start=pct_start, div=div, cbs=cbs, **options)
        finally:
            self.keep_eval = own

    def _unfrozen_defaults(self, head_is_solved: bool, base_lr: float | None) -> Unfrozen:
        return Unfrozen()

    def _head(self) -> nn.Module | None:
        return getattr(self.model, "head", None)

    def _why_not_solvable(self) -> str | None:
        head, target = self._head(), self.target
        if not isinstance(head, nn.Linear) or self.step is not None:
            return "a linear head, and no custom step"
        if type(target) not in (Category, MultiCategory, Number):
            return "classes or numbers as the target"
        if loss_family(self.loss_func) in ("exp", "probability") or isinstance(self.loss_func, nn.PoissonNLLLoss):
            return "a loss that takes scores or amounts"
        train = self.dls.train
        y = train.inputs_and_targets(train.first(1))[1][0]
        wanted = len(target.vocab or ()) if isinstance(target, Category) else y[0].numel()
        if head.out_features != wanted and loss_family(self.loss_func) not in ("softmax", "sigmoid"):
            return "one output for each class or number"
        return None if train.n_items is not None else "training data that has a length"

    def _solve_head(self) -> float:
        """Returns the loss on the training data."""
        head, target = self._head(), self.target
        assert isinstance(head, nn.Linear)
        features, y = self._features(head)
        loss_func, ignored = self._objective.for_scoring(self.device)
        if isinstance(target, Category):
            self.dls.train.check_labels(y, max(head.out_features, 2), ignored)
        features, y = features.to(self.device), y.to(self.device)
        # The model may scale its outputs by the targets' `mean_and_std`.
        mean, std = (getattr(self.model, name, default) for name, default in (("y_mean", 0.0), ("y_std", 1.0)))
        fit = partial(solve, features, head.out_features, has_bias=head.bias is not None)
        if isinstance(target, Number):
            weight, bias = fit(amounts=(y.reshape(len(y), -1) - mean) / std)
        else:
            usual = loss_func if loss_family(loss_func) in ("softmax", "sigmoid") else target.loss()
            per_output = head.out_features if isinstance(target, MultiCategory) else 1
            weight, bias = fit(lambda pred: per_output * compute_loss(usual, pred, (y,)))
        state = self.opt.state
        with torch.no_grad():
            for p, values in ((head.weight, weight), (head.bias, bias)):
                if p is not None:
                    masters.assign(p, shards.like(values, p))
                    state.pop(p, None)
            # A loss of the user's may depend on the batch, as one with in-batch labels does.
            bs = len(y) if loss_family(loss_func) else self.dls.bs or len(y)
            batches = zip(torch.split((features @ weight.T + bias) * std + mean, bs), torch.split(y, bs), strict=True)
            losses = [compute_loss(loss_func, pred, (part,)) * (len(part) / len(y)) for pred, part in batches]
            return float(sum(losses))

    def _features(self, head: nn.Linear) -> tuple[Tensor, Tensor]:
        """What the head gets for each training item, and their targets, on the CPU."""
        train = self.dls.train

        def of(dl: Loader) -> tuple[Tensor, Tensor]:
            loop = self.new_loop(loss=False)
            loop.compiled = None  # Compiled code would not call the hook.
            return inference.get_preds(loop, dl, features_of)

        rows, repeats = _training_rows(train)
        with self._reading_features(head) as features_of, seeded(0):
            passes = [of(rows)]
            if len(passes[0][1]) <= FEW_ROWS and train.source.augments:
                passes.append(of(rows.augmented()))
        features, y = (torch.cat([part[repeats] for part in parts]) for parts in zip(*passes, strict=True))
        return features, cast_floats(y, torch.float32)

    @contextmanager
    def _reading_features(self, head: nn.Linear) -> Iterator[Callable[[Any], Tensor]]:
        """Yields a function from the model's result for a batch to what the head got."""
        seen: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            yield lambda pred: seen.pop().float()


def _training_rows(train: Loader) -> tuple[Loader, Tensor | slice]:
    """A loader over the items that an epoch draws, up to a limit; and those draws, as places in it."""
    source = train.source
    if not isinstance(source, Indexed):
        return train.ordered(), slice(None)
    order = replace(source, shuffle=True, lengths=None).order(0)
    assert order is not None
    rows, places = torch.unique(order[:MOST_ROWS], return_inverse=True)
    if source.lengths is not None:  # For less padding.
        by_length = source.lengths[rows].argsort(stable=True)
        rows, places = rows[by_length], by_length.argsort()[places]
    return train.select(rows), places


@dataclass
class _HeadStage(Callback):
    """Takes the place of an epoch's training."""

    predictable = training_only = True
    solve: Callable[[], float]

    def around_fit(self, run: Run) -> Iterator[None]:
        # Before `before_fit`, at which an EMA copies the weights.
        started = time.perf_counter()
        self._loss = self.solve()
        self._seconds = time.perf_counter() - started
        yield

    def before_train(self, run: Run) -> None:
        raise CancelTrainException

    def score_epoch(self, run: Run) -> None:
        run.record.update(train_loss=self._loss, time=run.record["time"] + self._seconds)
