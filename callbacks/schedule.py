"""Change hyper-parameters with the progress of a fit."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

from torch.optim import Optimizer

from learnkit.engine.events import Callback, Run
from learnkit.engine.feed import total_steps
from learnkit.engine.optim.groups import PerGroup, per_group, set_rate

Schedule = Callable[[float], Any]
"""From the fit's progress, 0 to 1, to a value or to one for each parameter group."""


class ParamScheduler(Callback):
    """Before each training batch, set hyper-parameters from their schedules:

        learn.fit(3, cbs=ParamScheduler({"lr": SchedCos(1e-3, 1e-5), "wd": lambda progress: 0.1 * progress}))

    A name is a key of the optimizer's groups, or "mom" (momentum, or Adam's first beta) or "wd".
    """

    predictable = training_only = in_run_signature = True

    def __init__(self, schedules: Mapping[str, Schedule | Sequence[Schedule]]) -> None:
        self.schedules = {name: _as_one(name, schedule) for name, schedule in schedules.items()}

    def around_run(self, run: Run) -> AbstractContextManager[None]:
        if not run.fitting:
            return nullcontext()
        self._keys = {name: _keys(run.opt, name) for name in self.schedules}
        self._filters = lr_filters(run)
        total_steps(run)  # Progress needs the length of the data.
        return hypers_restored(run.opt, {key for keys in self._keys.values() for key in keys if key})

    def before_batch(self, run: Run) -> None:
        if not run.training:
            return
        progress, groups = run.progress, run.opt.param_groups
        for name, schedule in self.schedules.items():
            values = _for_each_group(run.opt, name, schedule(progress))
            for group, key, value in zip(groups, self._keys[name], values, strict=True):
                if key == "lr":
                    set_scheduled_lr(group, value, self._filters)
                elif key:
                    group[key] = (value, *group[key][1:]) if (name, key) == ("mom", "betas") else value

    def sample_schedules(self, run: Run) -> dict[str, list[Any]]:
        return {name: [schedule(i / 16) for i in range(17)] for name, schedule in self.schedules.items()}


def lr_filters(run: Run) -> list[Callback]:
    """The callbacks that define `filter_scheduled_lr`."""
    return [cb for cb in run.cbs if type(cb).filter_scheduled_lr is not Callback.filter_scheduled_lr]


def set_scheduled_lr(group: dict[str, Any], lr: float, filters: list[Callback]) -> None:
    for cb in filters:
        lr = cb.filter_scheduled_lr(lr)
    set_rate(group, lr)


@contextmanager
def hypers_restored(opt: Optimizer, keys: Set[str]) -> Iterator[None]:
    """Afterwards, each group has its old values for these keys, and none that it did not have."""
    before = [{key: copy.deepcopy(group[key]) for key in group.keys() & keys} for group in opt.param_groups]
    try:
        yield
    finally:
        for group, values in zip(opt.param_groups, before, strict=False):
            for key in keys - values.keys():
                group.pop(key, None)
            group.update(values)


def _as_one(name: str, schedule: Schedule | Sequence[Schedule]) -> Schedule:
    if callable(schedule):
        return schedule
    if not isinstance(schedule, Sequence) or not all(map(callable, schedule)):
        raise TypeError(f"The schedule for {name!r} must be a function, or one for each group, not {schedule!r}.")
    return lambda progress: [part(progress) for part in schedule]


def _keys(opt: Optimizer, name: str) -> list[str]:
    """Each group's key for a hyper-parameter, or "" for a group that is left alone."""
    groups = opt.param_groups
    keys = [{"wd": "weight_decay", "mom": "betas" if "betas" in g else "momentum"}.get(name, name) for g in groups]
    if name == "params" or not any(key in group for key, group in zip(keys, groups, strict=True)):
        known = ", ".join(key for key, value in opt.defaults.items() if type(value) in (int, float, tuple))
        raise ValueError(f"{type(opt).__name__} has no hyper-parameter {name!r} to schedule. It has {known}.")

    def applies(key: str, group: Mapping[str, Any]) -> bool:
        if name == "mom" and any(map(_has_momentum, groups)):  # Plain SGD beside another optimizer stays plain.
            return _has_momentum(group)
        return key in group and (key != "weight_decay" or group.get("decays", True))

    return [key if applies(key, group) else "" for key, group in zip(keys, groups, strict=True)]


def _has_momentum(group: Mapping[str, Any]) -> bool:
    return "betas" in group or bool(group.get("momentum"))


class _GroupValues(list[float]):
    """A value for each of `opt.param_groups`, where a plain list has one for each of the splitter's groups."""


def _for_each_group(opt: Optimizer, name: str, value: Any) -> list[Any]:
    if type(value) is _GroupValues:
        return value
    groups = opt.param_groups
    is_valid_float = type(value) is float and 0 <= value < math.inf  # The usual case, in which `per_group` is slow.
    takes_tuple = type(groups[0].get(name)) is tuple  # Such as Adam's betas.
    return [value] * len(groups) if is_valid_float or takes_tuple else per_group(opt, value, name)


def SchedLin(start: float, end: float) -> Schedule:
    return lambda progress: start + (end - start) * progress


def SchedCos(start: float, end: float) -> Schedule:
    return lambda progress: start + (end - start) * (1 - math.cos(math.pi * progress)) / 2


def SchedExp(start: float, end: float) -> Schedule:
    if not (start > 0 and end > 0):
        raise ValueError(f"SchedExp moves by equal ratios, so both ends must be above 0, not {start} and {end}.")
    return lambda progress: start * (end / start) ** progress


def SchedPoly(start: float, end: float, power: float) -> Schedule:
    return lambda progress: start + (end - start) * progress**power


def SchedNo(start: float, end: float | None = None) -> Schedule:
    """Stay at `start`."""
    return lambda progress: start


def combine_scheds(pcts: Sequence[float], schedules: Sequence[Schedule]) -> Schedule:
    """One schedule after another, each for its share of the fit."""
    if len(pcts) != len(schedules) or not math.isclose(sum(pcts), 1, abs_tol=1e-6) or min(pcts) < 0:
        raise ValueError(f"Give each of the {len(schedules)} schedules a share, adding up to 1, not {list(pcts)}.")
    starts = [0.0, *accumulate(pcts[:-1])]
    parts = [part for part in zip(starts, pcts, schedules, strict=True) if part[1]][::-1]

    def schedule(progress: float) -> Any:
        for start, share, part in parts:
            if progress >= start:
                return part(min((progress - start) / share, 1.0))
        raise ValueError(f"Progress runs from 0 to 1, and cannot be {progress}.")

    return schedule


def combined_cos(pct: float, start: float, middle: float, end: float) -> Schedule:
    """A cosine from `start` to `middle` over the first `pct` of the fit, and another from there to `end`."""
    if not 0 <= pct <= 1:
        raise ValueError(f"pct_start is a share of the fit, from 0 to 1, not {pct}.")
    return combine_scheds([pct, 1 - pct], [SchedCos(start, middle), SchedCos(middle, end)])


def _scaled(opt: Optimizer, peak: PerGroup | None, shape: Schedule) -> Schedule:
    """Each group's `peak`, times `shape`."""
    peaks = per_group(opt, peak)

    def schedule(progress: float) -> list[float]:
        factor = shape(progress)
        return _GroupValues([value * factor for value in peaks])

    return schedule


def one_cycle(
    opt: Optimizer,
    lr_max: PerGroup | None,
    div: float,
    div_final: float,
    pct_start: float,
    moms: tuple[float, ...] | None,
) -> ParamScheduler:
    """The schedule of `fit_one_cycle`. An optimizer without momentum does not get any."""
    if not (div > 0 and div_final > 0):
        raise ValueError(f"The rate is divided by div and div_final, which cannot be {div} and {div_final}.")
    schedules = {"lr": _scaled(opt, lr_max, combined_cos(pct_start, 1 / div, 1.0, 1 / div_final))}
    if moms is not None and any(map(_has_momentum, opt.param_groups)):
        schedules["mom"] = combined_cos(pct_start, *moms)
    return ParamScheduler(schedules)


def flat_cos(opt: Optimizer, lr: PerGroup | None, div_final: float, pct_start: float) -> ParamScheduler:
    return ParamScheduler({"lr": _scaled(opt, lr, combined_cos(pct_start, 1.0, 1.0, 1 / div_final))})
