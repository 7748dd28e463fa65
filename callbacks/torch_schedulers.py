"""Schedulers from torch or transformers: those passed as `scheduler=`, and those that the user steps."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from learnkit._utils.origin import is_core
from learnkit.callbacks.schedule import ParamScheduler, hypers_restored, lr_filters, set_scheduled_lr
from learnkit.engine.events import Callback, Run, hook_table
from learnkit.engine.feed import total_steps
from learnkit.engine.optim.groups import rate_of, set_rate
from learnkit.engine.optim.optimizers import named_parts, parts_of
from learnkit.state.hooks import reachable

Scheduler = LRScheduler | Callable[[Optimizer, int], LRScheduler]
"""A scheduler of `learn.opt`, or a function that makes one from an optimizer and the fit's number of steps."""

SAMPLED_STEPS = 20_000  # A checkpoint compares this much of a schedule, which takes a fraction of a second.

# What torch's schedulers write into a parameter group. Other keys may be the optimizer's state.
_KEYS = {"lr", "momentum", "betas", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def add_schedulers(run: Run, scheduler: Scheduler | Mapping[str, Scheduler] | None, rate_given: bool) -> None:
    """Give a fit the callback for its torch schedulers, if it has any. Call this before the fit sets its rates."""
    given = [(run.opt, scheduler)] if scheduler else []
    if isinstance(scheduler, Mapping):
        if unknown := scheduler.keys() - (parts := named_parts(run.opt)).keys():
            raise ValueError(f"scheduler= names {min(unknown)!r}, but the optimizers are {list(parts)}.")
        given = [(parts[name], each) for name, each in scheduler.items()]
    schedulers = SteppedSchedulers(run, given, rate_given)
    if given or schedulers.held:
        if any(isinstance(cb, ParamScheduler) and "lr" in cb.schedules for cb in run.cbs):
            raise ValueError("Both a torch scheduler and a schedule of learnkit's would set the rate. Use plain fit.")
        run.cbs.append(schedulers)


class SteppedSchedulers(Callback):
    """Steps each `given` scheduler after its optimizer, or a `ReduceLROnPlateau` after each epoch.

    Schedulers that the user holds, whoever steps them, keep their rates from fit to fit and are saved in checkpoints.
    """

    predictable = training_only = True

    def __init__(self, run: Run, given: list[tuple[Optimizer, Any]], rate_given: bool) -> None:
        self.in_run_signature = bool(given)
        self._given, self._rate_given = given, rate_given
        self._for_this_fit = bool(given) and all(callable(each) for _, each in given)
        self._stepped: list[LRScheduler] = []
        self.held = self._find_held(run)
        self._groups_before = {s: [dict(group) for group in s.optimizer.param_groups] for s in self.held}

    def around_run(self, run: Run) -> AbstractContextManager[None]:
        return hypers_restored(run.opt, _KEYS if self._for_this_fit else set())

    def before_fit(self, run: Run) -> None:
        self._stepped, self._filters = self._make(run), lr_filters(run)
        self._total = _length(run) if self._for_this_fit else math.inf  # It may be an underestimate.
        # The fit has set its rates. That is undone only now, since a callback's `before_fit` may replace a scheduler.
        self.held, asked = self._find_held(run), {id(group): rate_of(group) for group in run.opt.param_groups}
        for scheduler in filter(self._groups_before.__contains__, self.held):
            for i, group in enumerate(scheduler.optimizer.param_groups):
                before = self._groups_before[scheduler][i]
                group.update({key: before[key] for key in ("lr", "initial_lr") if key in before})
                if self._rate_given and "max_lr" not in group and not hasattr(scheduler, "max_lrs"):
                    _set_base_lr(scheduler, i, asked[id(group)])

    def after_step(self, run: Run) -> None:
        for scheduler in self._stepped:
            is_due = not isinstance(scheduler, ReduceLROnPlateau) and scheduler.last_epoch < self._total
            if is_due and not set(parts_of(run.opt)).isdisjoint(parts_of(scheduler.optimizer)):
                groups = scheduler.optimizer.param_groups if self._filters else []
                for group, rate in zip(groups, scheduler.get_last_lr(), strict=False):
                    set_rate(group, float(rate))  # Unfiltered, since the scheduler may compute the next rate from it.
                scheduler.step()
                for group in groups:
                    set_scheduled_lr(group, rate_of(group), self._filters)

    def after_epoch(self, run: Run) -> None:
        for scheduler in self._stepped:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(run.record.get("valid_loss", run.record["train_loss"]))

    def sample_schedules(self, run: Run) -> dict[str, list[Any]]:
        steps, rates = int(min(_length(run), SAMPLED_STEPS)), []
        with hypers_restored(run.opt, _KEYS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a scheduler steps before its optimizer.
            for scheduler in self._make(run):
                state = copy.deepcopy(scheduler.state_dict())
                with suppress(ValueError):  # One that is already in use may have fewer steps left.
                    for step in range(0 if isinstance(scheduler, ReduceLROnPlateau) else steps):
                        if step % math.ceil(steps / 16) == 0:
                            rates.append([rate_of(group) for group in scheduler.optimizer.param_groups])
                        scheduler.step()
                scheduler.load_state_dict(state)
        return {"the scheduler's rates": rates}

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [s.state_dict() for s in self._stepped], "held": [s.state_dict() for s in self.held]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, schedulers in (("schedulers", self._stepped), ("held", self.held)):
            for scheduler, saved in zip(schedulers, state.get(key, ()), strict=False):
                scheduler.load_state_dict(copy.deepcopy(saved))

    def _find_held(self, run: Run) -> list[LRScheduler]:
        return [each for _, each in self._given if _belongs_to(each, run.opt)] + stepped_by_user(run)

    def _make(self, run: Run) -> list[LRScheduler]:
        made: list[Any] = []
        for opt, each in self._given:
            made += [_call(each, part, run) for part in parts_of(opt)] if callable(each) else [each]
        for scheduler in made:
            if not _belongs_to(scheduler, run.opt):
                raise TypeError(
                    f"scheduler= gave {scheduler!r}, which is no scheduler of learn.opt. Pass a function such as "
                    "lambda opt, steps: CosineAnnealingLR(opt, steps)."
                )
            if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != "min":
                raise ValueError("scheduler= steps ReduceLROnPlateau by the loss. Give it mode='min'.")
        return made


def stepped_by_user(run: Run) -> list[LRScheduler]:
    """The schedulers of the run's optimizer that a callback of the user's or the custom step refers to."""
    hooks = hook_table([cb for cb in run.cbs if type(cb) is Callback or not is_core(type(cb))]).values()
    code = [run.custom_step, *(hook for pairs in hooks for _, hook in pairs)]
    return [found for found in reachable(code) if _belongs_to(found, run.opt)]


def _length(run: Run) -> float:
    """A scheduler that does not ask for the number of steps also works on a stream."""
    return math.inf if run.n_steps is None and run.n_train is None else total_steps(run)


def _call(make: Callable[..., Any], opt: Optimizer, run: Run) -> Any:
    """A function gets the number of steps by position, and a class or a partial by name, if it needs them."""
    _, *rest = inspect.signature(make).parameters.values()
    required = [p.name for p in rest if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not isinstance(make, (partial, type)):
        return make(opt, total_steps(run)) if rest else make(opt)
    if not set(required) <= {"num_training_steps", "total_steps", "steps", "T_max"}:
        raise TypeError(f"The scheduler lacks {required[0]}. Pass a function: lambda opt, steps: Scheduler(opt, ...).")
    return make(opt, **{name: total_steps(run) for name in required})


def _belongs_to(scheduler: Any, opt: Optimizer) -> bool:
    return isinstance(scheduler, LRScheduler) and set(parts_of(scheduler.optimizer)) <= set(parts_of(opt))


def _set_base_lr(scheduler: LRScheduler, i: int, rate: float) -> None:
    """Rescale group `i` as if it had had this rate when the scheduler was made."""
    group = scheduler.optimizer.param_groups[i]
    if (start := float(group.get("initial_lr", group["lr"]))) != rate:
        set_rate(group, rate_of(group) / start * rate if start else rate)
        group["initial_lr"] = rate
        for part in (parts := [scheduler]):  # It may be made of others, as `SequentialLR` is.
            parts += [inner for inner in reachable([vars(part)]) if isinstance(inner, LRScheduler)]
            if hasattr(part, "base_lrs"):
                part.base_lrs[i] = rate
