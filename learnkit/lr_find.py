"""Try rising learning rates for a few steps, suggest one, and undo it all (Smith, 2017)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from learnkit._utils.asserts import NonFiniteProbabilityError
from learnkit._utils.cancel import CancelEpochException, CancelFitException
from learnkit._utils.errors import NonFiniteError
from learnkit._utils.notices import say
from learnkit.callbacks.schedule import SchedExp
from learnkit.callbacks.torch_schedulers import stepped_by_user
from learnkit.checkpoint.trial import trial
from learnkit.display.figures import finish, new_figure
from learnkit.display.plots import BLUE, ORANGE, RED
from learnkit.engine.events import Callback, Run
from learnkit.engine.loop import Loop
from learnkit.engine.optim import groups as optim

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Suggest = Callable[[Sequence[float], Sequence[float]], float]
"""From the rates that were tried and their smoothed losses to a rate."""

FEWEST_STEPS = 5


def minimum(lrs: Sequence[float], losses: Sequence[float]) -> float:
    """A tenth of the rate with the lowest loss."""
    return lrs[int(np.argmin(losses))] / 10


def steep(lrs: Sequence[float], losses: Sequence[float]) -> float:
    """The rate at which the loss falls fastest, on its way to the lowest."""
    return lrs[int(np.argmin(np.gradient(losses)[: np.argmin(losses) + 1]))]


def valley(lrs: Sequence[float], losses: Sequence[float]) -> float:
    """The rate at which the loss has come two thirds of the way down to its lowest."""
    falling = losses[: int(np.argmin(losses)) + 1]
    level = max((_plateau(falling) + 2 * falling[-1]) / 3, falling[-1])
    return max(lr for lr, loss in zip(lrs, falling, strict=False) if loss >= level)


def _plateau(falling: Sequence[float]) -> float:
    return median(falling[: len(falling) // 4 + 1])


class Sweep(tuple[float, ...]):
    """The suggested rates, also by name (`found.valley`), with the `lrs` tried and their smoothed `losses`."""

    lrs: list[float]
    losses: list[float]
    names: list[str]

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("names", ()):
            raise AttributeError(f"{name!r} was not suggested. Pass it in suggest_funcs=.")
        return self[self.names.index(name)]

    def __repr__(self) -> str:
        return f"SuggestedLRs({', '.join(f'{name}={lr:.3g}' for name, lr in zip(self.names, self, strict=True))})"

    def plot(self) -> Figure:
        fig = new_figure(figsize=(6, 3.6))
        ax = fig.subplots()
        ax.plot(self.lrs, self.losses, color=BLUE)
        for i, (name, lr) in enumerate(zip(self.names, self, strict=True)):
            loss = np.interp(np.log(lr), np.log(self.lrs), self.losses)
            ax.plot(lr, loss, "osD^v"[i % 5], color=(ORANGE, RED, "#009e73")[i % 3], label=f"{name}: {lr:.2g}")
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        # The rise at the end would flatten the descent.
        low, high = min(self.losses), max(self.losses[: int(np.argmin(self.losses)) + 1])
        if high > low:
            ax.set_ylim(low - 0.08 * (high - low), min(max(self.losses), 1.5 * high - 0.5 * low) + 0.08 * (high - low))
        ax.spines[["top", "right"]].set_visible(False)
        if self:
            for text in ax.legend(frameon=False).get_texts():
                text.set_parse_math(False)
        return finish(fig)


def lr_find(
    loop: Loop,
    wd: optim.PerGroup | None,
    start_lr: float,
    end_lr: float,
    num_it: int,
    stop_div: bool,
    suggest_funcs: Suggest | Iterable[Suggest] | None,
) -> Sweep:
    if not 0 < start_lr < end_lr < math.inf or num_it < FEWEST_STEPS:
        raise ValueError(
            f"lr_find needs 0 < start_lr < end_lr and num_it of at least {FEWEST_STEPS}, "
            f"but they are {start_lr}, {end_lr} and {num_it}."
        )
    funcs = [suggest_funcs] if callable(suggest_funcs) else list(suggest_funcs or ())
    run, cause = loop.run, None
    finder, loop.guards_all_ops = LRFinder(start_lr, end_lr, num_it, stop_div), True  # Diverged weights give NaNs.
    with trial(loop), ExitStack() as stack:
        for scheduler in stepped_by_user(run):
            stack.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
        optim.set_hypers(run.opt, start_lr, wd)
        run.n_epochs, run.cbs = 2 * num_it, [*run.cbs, finder]
        try:
            loop.fit()
        except (NonFiniteError, NonFiniteProbabilityError) as error:  # The loss has diverged.
            cause = error
    if len(finder.losses) < FEWEST_STEPS:
        raise cause or ValueError(
            f"lr_find got only {len(finder.losses)} steps with a finite loss. Look for NaN in the data and in the "
            "loss, or lower start_lr."
        )
    losses = _smoothed(finder.losses)
    if not _falls(finder.losses, losses):
        say(
            "lr_find: the loss fell at none of the rates, so the suggestion is a guess. Stay well below where it rises."
        )
    found = Sweep(float(suggest(finder.lrs, losses)) for suggest in funcs)
    found.lrs, found.losses = finder.lrs, losses
    found.names = [getattr(suggest, "__name__", type(suggest).__name__) for suggest in funcs]
    return found


class LRFinder(Callback):
    """Sets one rate for each optimizer step, however many batches that takes. It overrules any schedule."""

    predictable = True

    def __init__(self, start_lr: float, end_lr: float, num_it: int, stop_div: bool) -> None:
        self.schedule, self.num_it, self.stop_div = SchedExp(start_lr, end_lr), num_it, stop_div
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self._batches: list[float] = []
        self._recent: list[float] = []
        self._opt_names: set[str] = set()

    def after_backward(self, run: Run) -> None:
        run.stepper.raise_if_out_of_range()
        self._opt_names.add(run.opt_name)
        if len(self._opt_names) > 1:
            raise ValueError(
                f"lr_find follows one loss, but this step has one for each of {sorted(self._opt_names)}, and they "
                "depend on each other. Choose the rates by hand: lr={name: rate}."
            )
        self._batches.append(run.loss.item())

    def prepare_grads(self, run: Run) -> None:
        loss = sum(run.world.gather(sum(self._batches) / len(self._batches))) / run.world.size
        if not math.isfinite(loss):
            raise CancelFitException
        lr, self._batches = self.schedule(len(self.lrs) / (self.num_it - 1)), []
        self.lrs.append(lr)
        self.losses.append(loss)
        self._recent.append(median(self.losses[-5:]))
        first, best = self._recent[min(4, len(self._recent) - 1)], min(self._recent)
        if len(self.lrs) == self.num_it or (self.stop_div and self._recent[-1] > best + 3 * max(abs(first), abs(best))):
            raise CancelFitException
        for group in run.opt.param_groups:
            optim.set_rate(group, lr)

    def after_train(self, run: Run) -> None:
        raise CancelEpochException


def _smoothed(losses: list[float]) -> list[float]:
    """A centred mean of medians: a running mean would lag, and one huge loss would spill into the rates before it."""
    reach = max(len(losses) // 25, 1)
    values: Any = np.asarray(losses)
    for average in (np.median, np.mean):
        values = np.array([average(values[max(i - reach, 0) : i + reach + 1]) for i in range(len(values))])
    return [float(value) for value in values]


def _falls(raw: list[float], smoothed: list[float]) -> bool:
    """Whether the loss fell by more than the noise between batches."""
    falling = smoothed[: int(np.argmin(smoothed)) + 1]
    noise = median(abs(a - b) for a, b in pairwise(raw[: max(len(falling), FEWEST_STEPS)]))
    return _plateau(falling) - falling[-1] > 1.5 * noise
