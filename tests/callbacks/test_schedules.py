import math
from functools import partial

import pytest
import torch

from learnkit import DataLoaders, Learner
from learnkit.callbacks import (
    ParamScheduler,
    SchedCos,
    SchedExp,
    SchedLin,
    SchedNo,
    SchedPoly,
    combine_scheds,
    combined_cos,
)
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch

both = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def watch(key, found):
    return at(before_step=lambda run: found.append([group[key] for group in run.opt.param_groups]))


def ten_batches(**options):
    return Learner(DataLoaders(batches(*blobs(40), 4)), mlp(), **options)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (SchedLin(1, 5), [1, 2, 3, 5]),
        (SchedCos(1, 5), [1, 3 - math.sqrt(2), 3, 5]),
        (SchedExp(1, 16), [1, 2, 4, 16]),
        (SchedPoly(1, 17, 2), [1, 2, 5, 17]),
        (SchedNo(3), [3, 3, 3, 3]),
        (combined_cos(0.5, 1, 5, 0), [1, 3, 5, 0]),
        (combined_cos(0, 1, 4, 0), [4, 2 + math.sqrt(2), 2, 0]),
        (combined_cos(1, 1, 5, 0), [1, 3 - math.sqrt(2), 3, 5]),
        (combine_scheds([0.25, 0.5, 0.25], [SchedNo(9), SchedLin(0, 2), SchedLin(7, 8)]), [9, 0, 1, 8]),
    ],
)
def test_shapes(schedule, values):
    assert [schedule(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx(values)


@both
def test_one_cycle_is_torchs(precision):
    learn = switch(ten_batches(), precision)
    learn.fit_one_cycle(4, 0.01)
    # Torch's ends at its last step, and this one just after.
    opt = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    truth = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 41, pct_start=11 / 41, final_div_factor=1e5 / 25)
    for found in zip(learn.recorder.lrs, learn.recorder.moms, strict=True):
        assert found == pytest.approx((opt.param_groups[0]["lr"], opt.param_groups[0]["betas"][0]))
        opt.step(), truth.step()


@both
def test_flat_cos(precision):
    learn = switch(ten_batches(), precision)
    learn.fit_flat_cos(2, 0.01, pct_start=0.5, div_final=math.inf)
    assert learn.recorder.lrs == pytest.approx(
        [0.01] * 10 + [0.005 * (1 + math.cos(math.pi * i / 10)) for i in range(10)]
    )
    assert learn.recorder.plot_sched().axes[0].lines[0].get_ydata().tolist() == learn.recorder.lrs


@both
def test_fine_tune_trains_the_head_and_then_all(precision, device):
    learn, states, rates = switch(ten_batches(splitter=list, device=device), precision), [], []
    start = exact_state(learn)
    learn.fine_tune(1, 0.02, cbs=[at(after_fit=lambda run: states.append(exact_state(learn))), watch("lr", rates)])
    frozen, thawed = states
    assert_same_bits(frozen["0.0.weight"], start["0.0.weight"])
    assert not torch.equal(frozen["1.weight"], start["1.weight"])
    assert not torch.equal(thawed["0.0.weight"], start["0.0.weight"])
    assert rates[0] == pytest.approx([0.002 / 25] * 2 + [0.02 / 25] * 2)
    assert rates[13] == pytest.approx([1e-4] * 2 + [0.01] * 2)


def test_fine_tune_checks_its_arguments_before_the_first_stage():
    learn = learner()
    before = exact_state(learn)
    for options in ({"epochs": 1e-3}, {"epochs": 1, "pct_start": 30}, {"epochs": 1, "lr_mult": -1}):
        with pytest.raises(ValueError, match=r"epochs|pct_start|lr"):
            learn.fine_tune(**options)
    assert_same_bits(exact_state(learn), before)


def test_any_hyper_parameter_follows_its_schedule_and_is_restored():
    learn, eps, decays, betas = ten_batches(splitter=list), [], [], []
    before = [{**group, "params": None} for group in learn.opt.param_groups]
    schedules = {
        "eps": [SchedNo(1e-8), lambda t: 1e-3 + t],
        "wd": SchedLin(0, 1),
        "betas": lambda t: (0.5, 0.6 + t / 10),
    }
    learn.fit(
        1, cbs=[ParamScheduler(schedules), watch("eps", eps), watch("weight_decay", decays), watch("betas", betas)]
    )
    assert (eps[5], decays[5], betas[5]) == ([1e-8] * 2 + [0.501] * 2, [0.5, 0, 0.5, 0], [(0.5, 0.65)] * 4)
    assert [{**group, "params": None} for group in learn.opt.param_groups] == before


def test_momentum_means_sgds_too():
    learn = ten_batches(opt_func=partial(torch.optim.SGD, momentum=0.9))
    learn.fit(1, cbs=ParamScheduler({"mom": SchedLin(0.5, 0.6)}))
    assert learn.recorder.moms == pytest.approx([0.5 + i / 100 for i in range(10)])


def test_a_schedule_passed_as_a_callback_overrides_that_of_the_method():
    learn = ten_batches()
    learn.fit_one_cycle(1, cbs=ParamScheduler({"mom": SchedNo(0.5)}))
    assert set(learn.recorder.moms) == {0.5} and len(set(learn.recorder.lrs)) == 10
    assert learn.opt.param_groups[0]["betas"][0] == 0.9


def test_skipped_batches_do_not_hold_a_schedule_back():
    rates = []
    learn = ten_batches().to_fp16(loss_scale=2.0**21)
    learn.fit(1, cbs=[ParamScheduler({"lr": SchedLin(0.01, 0)}), watch("lr", rates)])
    assert len(rates) < 10 and rates[-1][0] == pytest.approx(0.001)


class Stream:
    def __iter__(self):
        return iter(batches(*blobs(40), 4))


def test_a_loader_without_a_length_is_scheduled_by_steps():
    learn = Learner(DataLoaders(Stream()), mlp())
    learn.fit(steps=10, cbs=ParamScheduler({"lr": SchedLin(0.01, 0)}))
    assert learn.recorder.lrs == pytest.approx([0.01 - i / 1000 for i in range(10)])


def test_a_torch_scheduler_that_needs_no_total_works_without_a_length():
    learn = Learner(DataLoaders(Stream()), mlp())
    learn.fit(2, 0.01, scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    assert learn.recorder.lrs == pytest.approx([0.01 / 2**i for i in range(20)])


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"learning_rate": SchedNo(1)}, r"'learning_rate'.*lr, betas"),
        ({"lr": lambda t: -1.0}, "not negative"),
        ({"lr": lambda t: math.nan}, "finite"),
        ({"lr": 0.1}, "function"),
    ],
)
def test_a_bad_schedule_is_refused_before_it_moves_a_weight(schedules, message):
    learn = ten_batches()
    before = exact_state(learn)
    with pytest.raises((ValueError, TypeError), match=message):
        learn.fit(1, cbs=ParamScheduler(schedules))
    assert_same_bits(exact_state(learn), before)
