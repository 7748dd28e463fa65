"""Schedulers from torch or transformers: those passed as `scheduler=`, and those that the user steps."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from learnkit._utils.tree import map_tensors
from learnkit.engine.events import Callback, Run, hook_table
from learnkit.engine.feed import total_steps
from learnkit.engine.optim.groups import rate_of, set_rate
from learnkit.engine.optim.optimizers import named_parts, parts_of
from learnkit.state.hooks import reachable

Scheduler = LRScheduler | Callable[[Optimizer, int], LRScheduler]
"""A scheduler of `learn.opt`, or a function that makes one from an optimizer and the fit's number of steps."""

SAMPLED_STEPS = 20_000  # A checkpoint compares this much of a schedule, which takes a fraction of a second.


def add_schedulers(run: Run, scheduler: Scheduler | Mapping[str, Scheduler] | None, rate_given: bool) -> None:
    """Give a fit the callback for its torch schedulers, if it has any. Call this before the fit sets its rates."""
    run.cbs += [SteppedSchedulers(scheduler)] if scheduler else []
    if keep_rates := KeepScheduledRates(run, rate_given):
        run.cbs.append(keep_rates)
    if (keep_rates or scheduler) and any("lr" in getattr(cb, "schedules", ()) for cb in run.cbs):
        raise ValueError("Both a torch scheduler and a schedule of learnkit's would set the rate. Use plain fit.")


class SteppedSchedulers(Callback):
    """Steps each after its optimizer, or `ReduceLROnPlateau` after each epoch, by the loss."""

    predictable = training_only = in_run_signature = True

    def __init__(self, given: Scheduler | Mapping[str, Scheduler]) -> None:
        self._given = given
        self._schedulers: list[LRScheduler] = []

    def around_run(self, run: Run) -> Iterator[None]:
        with _groups_restored(run.opt, self._made_here()):
            yield

    def before_fit(self, run: Run) -> None:
        self._total, self._schedulers = total_steps(run), self._make(run)
        self._filters = [cb for cb in run.cbs if type(cb).filter_scheduled_lr is not Callback.filter_scheduled_lr]

    def after_step(self, run: Run) -> None:
        stepped = set(parts_of(run.opt))
        for scheduler in self._schedulers:
            is_over = self._made_here() and scheduler.last_epoch >= self._total  # The total may be an estimate.
            if stepped.isdisjoint(parts_of(scheduler.optimizer)) or is_over or isinstance(scheduler, ReduceLROnPlateau):
                continue
            groups = scheduler.optimizer.param_groups if self._filters else []
            for group, rate in zip(groups, scheduler.get_last_lr(), strict=False):  # It may go on from the group's.
                set_rate(group, float(rate))
            scheduler.step()
            for cb in self._filters:
                for group in groups:
                    set_rate(group, cb.filter_scheduled_lr(rate_of(group)))

    def after_epoch(self, run: Run) -> None:
        for scheduler in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(run.record.get("valid_loss", run.record["train_loss"]))

    def sample_schedules(self, run: Run) -> dict[str, list[Any]]:
        steps, rates = min(total_steps(run), SAMPLED_STEPS), []
        with _groups_restored(run.opt, True), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of stepping before the optimizer.
            for scheduler in self._make(run):
                state = copy.deepcopy(scheduler.state_dict())
                with suppress(ValueError):  # One that is in use may have fewer steps left.
                    for step in range(0 if isinstance(scheduler, ReduceLROnPlateau) else steps):
                        if step % -(-steps // 16) == 0:
                            rates.append([rate_of(group) for group in scheduler.optimizer.param_groups])
                        scheduler.step()
                scheduler.load_state_dict(state)
        return {"the scheduler's rates": rates}

    def state_dict(self) -> dict[str, Any]:
        return _states(self._schedulers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _load_states(self._schedulers or self.instances(), state)

    def instances(self) -> list[LRScheduler]:
        given = self._given.values() if isinstance(self._given, Mapping) else [self._given]
        return [scheduler for scheduler in given if isinstance(scheduler, LRScheduler)]

    def _made_here(self) -> bool:
        return not self.instances()

    def _make(self, run: Run) -> list[LRScheduler]:
        parts, given = named_parts(run.opt), self._given
        if isinstance(given, Mapping) and (unknown := given.keys() - parts.keys()):
            raise ValueError(f"scheduler= names {min(unknown)!r}, but the optimizers are {list(parts)}.")
        made: list[Any] = []
        for opt, each in (
            [(parts[n], s) for n, s in given.items()] if isinstance(given, Mapping) else [(run.opt, given)]
        ):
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


def _call(make: Callable[..., Any], opt: Optimizer, run: Run) -> Any:
    """A function gets the number of steps by position, and a class or a partial by name, if it needs them."""
    _, *rest = inspect.signature(make).parameters.values()
    required = [p.name for p in rest if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not isinstance(make, (partial, type)):
        return make(opt, total_steps(run)) if rest else make(opt)
    if not set(required) <= {"num_training_steps", "total_steps", "steps", "T_max"}:
        raise TypeError(f"The scheduler lacks {required[0]}. Pass a function: lambda opt, steps: Scheduler(opt, ...).")
    return make(opt, **dict.fromkeys(required, total_steps(run)))


class KeepScheduledRates(Callback):
    """A fit starts by setting the rates. This takes that back for schedulers that are already at work.

    It cannot tell sooner, since a callback may make a new scheduler in `before_fit`.
    """

    predictable = training_only = True

    def __init__(self, run: Run, rate_given: bool) -> None:
        self._schedulers, self._rate_given = schedulers_at_work(run), rate_given
        self._groups = [(s, [dict(group) for group in s.optimizer.param_groups]) for s in self._schedulers]

    def __bool__(self) -> bool:
        return bool(self._schedulers)

    def before_fit(self, run: Run) -> None:
        self._schedulers = schedulers_at_work(run)
        asked = {id(group): group["lr"] for group in run.opt.param_groups}
        for scheduler, saved in self._groups:
            for i, (group, old) in enumerate(zip(scheduler.optimizer.param_groups, saved, strict=True)):
                if scheduler in self._schedulers:
                    group.update({key: old[key] for key in ("lr", "initial_lr") if key in old})
                    if self._rate_given and "max_lr" not in group and not hasattr(scheduler, "max_lrs"):
                        _start_from(scheduler, i, float(asked[id(group)]))

    def state_dict(self) -> dict[str, Any]:
        return _states(self._schedulers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _load_states(self._schedulers, state)


def schedulers_at_work(run: Run) -> list[LRScheduler]:
    """Those of the run's optimizer that a callback or the step function holds or names."""
    own = [cb for cb in run.cbs if not isinstance(cb, (SteppedSchedulers, KeepScheduledRates))]
    code = [run.custom_step, *(hook for hooks in hook_table(own).values() for _, hook in hooks)]
    given = [s for cb in run.cbs if isinstance(cb, SteppedSchedulers) for s in cb.instances()]
    return [found for found in (*given, *reachable(code)) if _belongs_to(found, run.opt)]


def _belongs_to(scheduler: Any, opt: Optimizer) -> bool:
    return isinstance(scheduler, LRScheduler) and set(parts_of(scheduler.optimizer)) <= set(parts_of(opt))


def _start_from(scheduler: LRScheduler, i: int, rate: float) -> None:
    """Make it as if the scheduler had been made when group `i` had this rate."""
    group = scheduler.optimizer.param_groups[i]
    if (start := float(group.get("initial_lr", group["lr"]))) != rate:
        set_rate(group, rate_of(group) / start * rate if start else rate)
        group["initial_lr"] = rate
        for part in (parts := [scheduler]):  # It may be made of others, as `SequentialLR` is.
            parts += [inner for inner in reachable([vars(part)]) if isinstance(inner, LRScheduler)]
            if hasattr(part, "base_lrs"):
                part.base_lrs[i] = rate


@contextmanager
def _groups_restored(opt: Optimizer, restore: bool) -> Iterator[None]:
    """The hyper-parameters that a scheduler sets. Other keys may be the optimizer's own state."""
    keys = ("lr", "momentum", "betas", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
    before = [map_tensors(copy.deepcopy, {key: g[key] for key in keys if key in g}) for g in opt.param_groups]
    try:
        yield
    finally:
        for group, values in zip(opt.param_groups, before if restore else (), strict=False):
            for key in group.keys() & keys:
                del group[key]
            group.update(values)


def _states(schedulers: list[LRScheduler]) -> dict[str, Any]:
    return {"schedulers": [scheduler.state_dict() for scheduler in schedulers]}


def _load_states(schedulers: list[LRScheduler], state: Mapping[str, Any]) -> None:
    for scheduler, saved in zip(schedulers, state["schedulers"], strict=False):
        scheduler.load_state_dict(copy.deepcopy(saved))
