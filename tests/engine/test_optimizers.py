"""Optimizers and schedulers as people have them, each against a hand-written loop."""

import copy
import warnings
from functools import partial

import pytest
import schedulefree
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.optim import lr_scheduler as sched

from learnkit import Callback, CheckpointError, DataLoaders, Learner
from learnkit.callbacks import Checkpoint, GradientAccumulation, GradientClip, ReduceLROnPlateau
from tests.custom_steps import DATA, SGD, Gan, gap, learner_for, mlp
from tests.helpers import assert_same_bits, at, exact_state, switch
from tests.resuming import Break, Crash, assert_resumes


class Polyak(torch.optim.Optimizer):
    """Its step needs the loss."""

    def __init__(self, params, lr=1.0):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        loss, params = closure().detach(), [p for group in self.param_groups for p in group["params"]]
        rate = self.param_groups[0]["lr"] * loss / (sum(p.grad.square().sum() for p in params) + 1)
        for p in params:
            p.data -= rate * p.grad


class LooksAhead(torch.optim.SGD):
    """It takes the gradients that there are, and calls its closure, which it declares as optional, at other weights."""

    def step(self, closure=None):
        assert closure is not None, "This optimizer requires a closure."
        moves = {p: 0.1 * p.grad for group in self.param_groups for p in group["params"]}
        for p, move in moves.items():
            p.data += move
        closure()
        for p, move in moves.items():
            p.data -= move
        super().step()


class NeedsATensorRate(torch.optim.Adam):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, torch.tensor(lr), foreach=False)

    def step(self):
        assert all(isinstance(group["lr"], torch.Tensor) for group in self.param_groups)
        super().step()


OPTIMIZERS = {
    "lbfgs": partial(torch.optim.LBFGS, lr=0.05, max_iter=3),
    "polyak": partial(Polyak, lr=0.1),
    "looks ahead": partial(LooksAhead, lr=0.05),
    "tensor rate": partial(NeedsATensorRate, lr=0.01),
    "no rate": transformers.Adafactor,
    "schedule-free": partial(schedulefree.AdamWScheduleFree, lr=0.01, warmup_steps=3),
}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Dropout(0.1), *mlp(8, 3))


def new(precision="fp32", valid=None, **options):
    return switch(Learner(DataLoaders(DATA, valid), net(), nn.CrossEntropyLoss(), device="cpu", **options), precision)


def plain_loop(model, opts, epochs=2, scheduler=None):
    """Returns the rates that were used."""
    rates = []

    def closure():
        model.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for _ in range(epochs):
        getattr(opts[0], "train", int)()
        for x, y in DATA:  # noqa: B007
            rates.append(opts[-1].param_groups[-1]["lr"])
            if not isinstance(opts[0], (Polyak, torch.optim.LBFGS)):
                closure()
            for opt in opts:
                opt.step(closure) if isinstance(opt, (Polyak, LooksAhead, torch.optim.LBFGS)) else opt.step()
            if scheduler is not None:
                scheduler.step()
        getattr(opts[0], "eval", int)()
    return rates


@pytest.mark.parametrize("given_as", ["opt_func", "opt", "a step's"])
@pytest.mark.parametrize("precision, within", [("fp32", 0), ("fp16", 0.02)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_trains_as_by_hand(name, precision, within, given_as):
    before = copy.deepcopy((model := net()).state_dict())
    plain_loop(model, [OPTIMIZERS[name](model.parameters())])
    learn = new(precision, opt_func=OPTIMIZERS[name])
    if given_as == "opt":
        learn.opt = OPTIMIZERS[name](learn.model.parameters())
    elif given_as == "a step's":
        learn.opt = {"only": OPTIMIZERS[name](learn.model.parameters())}
        learn.step = lambda run: run.update(F.cross_entropy(run.model(*run.xb), *run.yb), "only")
    learn.fit(2)
    assert gap(exact_state(learn), before, model.state_dict()) <= within


def muon_with_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=1e-3)]


@pytest.mark.parametrize("precision, within", [("fp32", 0), ("fp16", 0.1)])
def test_a_list_is_stepped_as_one(precision, within):
    before = copy.deepcopy((model := net()).state_dict())
    plain_loop(model, muon_with_adamw(model))
    learn = new(precision)
    learn.opt = muon_with_adamw(learn.model)
    learn.fit(2)
    assert gap(exact_state(learn), before, model.state_dict()) <= within


@pytest.mark.parametrize("name", ["tensor rate", "no rate", "schedule-free", "list"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_resumes_to_the_same_bits(name, precision):
    def script(learn, cbs):
        learn.opt = muon_with_adamw(learn.model) if name == "list" else OPTIMIZERS[name](learn.model.parameters())
        for _ in range(2):
            (learn.fit if name in ("no rate", "schedule-free") else learn.fit_one_cycle)(2, cbs=cbs)

    assert_resumes(script, 35, precision=precision)


def test_a_rate_in_a_tensor_is_scheduled_searched_and_lowered():
    learn = new(opt_func=NeedsATensorRate, splitter=list, valid=DATA[:1])
    assert learn.lr_find(show_plot=False).valley > 1e-4
    learn.fit_one_cycle(2, slice(1e-4, 1e-2))
    assert max(learn.recorder.lrs) == pytest.approx(1e-2)
    learn.fit(3, 1e-2, cbs=ReduceLROnPlateau(min_delta=10))
    assert learn.recorder.lrs[-1] == pytest.approx(1e-3)


def test_an_optimizer_with_no_rate_says_what_it_cannot_do():
    learn = new(opt_func=transformers.Adafactor)
    for call in (lambda: learn.fit_one_cycle(1), lambda: learn.fit(1, 1e-3), learn.lr_find):
        with pytest.raises(ValueError, match="sets its own rate"):
            call()


@pytest.mark.parametrize("name", ["polyak", "looks ahead"])
@pytest.mark.parametrize("cb", [GradientClip, GradientAccumulation])
def test_a_closures_gradients_are_not_half_clipped(name, cb):
    with pytest.raises(ValueError, match="computes its own gradients"):
        new(opt_func=OPTIMIZERS[name]).fit(1, cbs=cb())


def test_an_error_in_an_optimizers_step_is_raised_and_the_step_is_not_repeated():
    learn, steps = new(opt_func=SGD), []
    learn.opt.register_step_post_hook(lambda *call: steps.append(1) or int("no number"))
    with pytest.raises(ValueError, match="no number"):
        learn.fit(1)
    assert steps == [1]


def test_a_dict_of_optimizers_with_the_default_step():
    model = net()
    plain_loop(model, [SGD(model[1].parameters()), torch.optim.Adam(model[3].parameters())])
    (learn := new(opt_func={"1": SGD, "3": torch.optim.Adam})).fit(2)
    assert_same_bits(exact_state(learn), model.state_dict())


SCHEDULERS = {
    "linear": lambda opt, steps: sched.LinearLR(opt, 0.01),
    "one cycle": lambda opt, steps: sched.OneCycleLR(opt, 0.1, total_steps=steps),
    "cosine": lambda opt, steps: sched.CosineAnnealingLR(opt, steps),
    "restarts": lambda opt, steps: sched.CosineAnnealingWarmRestarts(opt, 7),
    "milestones": lambda opt, steps: sched.MultiStepLR(opt, [3, 16]),
    "cyclic": lambda opt, steps: sched.CyclicLR(opt, 1e-3, 0.1, step_size_up=4),
    "sequence": lambda opt, steps: sched.SequentialLR(
        opt, [sched.LinearLR(opt, 0.1, total_iters=4), sched.ExponentialLR(opt, 0.9)], [4]
    ),
    "transformers": lambda opt, steps: transformers.get_cosine_schedule_with_warmup(opt, 4, steps),
}


class Stepping(Callback):
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def after_step(self, run):
        self.scheduler.step()


@pytest.mark.parametrize("how", ["function", "object", "callback", "closure", "rate given again", "another rate"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_the_rates_and_weights_of_a_hand_written_loop(name, how):
    opt = SGD((model := net()).parameters(), lr=1e-2)
    rates = plain_loop(model, [opt], scheduler=SCHEDULERS[name](opt, 20))
    learn = new(opt_func=SGD, lr=1e-3 if how == "another rate" else 1e-2)
    scheduler = SCHEDULERS[name] if how == "function" else SCHEDULERS[name](learn.opt, 20)
    cb = at(after_batch=lambda run: scheduler.step()) if how == "closure" else Stepping(scheduler)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if how in ("function", "object"):
            learn.fit(2, scheduler=scheduler)
        else:
            for _ in range(2):
                learn.fit(1, 1e-2 if "rate" in how else None, cbs=cb)
    assert learn.recorder.lrs == pytest.approx(rates[-len(learn.recorder.lrs) :], rel=1e-12)
    torch.testing.assert_close(exact_state(learn), model.state_dict(), rtol=0, atol=1e-6 * (how == "another rate"))


def test_a_callback_that_makes_a_scheduler_for_each_fit_starts_from_that_fits_rate():
    class Anew(Stepping):
        def before_fit(self, run):
            self.scheduler = sched.LambdaLR(run.opt, lambda step: 0.5**step)

    learn, cb = new(opt_func=SGD), Anew(None)
    for rate in (0.1, 0.2):
        learn.fit(1, rate, cbs=cb)
        assert learn.recorder.lrs[:2] == [rate, rate / 2]


def test_the_scheduler_of_one_fit_is_gone_in_the_next():
    learn = new(opt_func=SGD)
    before = dict(learn.opt.param_groups[0])
    learn.fit(1, scheduler=SCHEDULERS["one cycle"])
    assert learn.opt.param_groups[0] == before


def test_a_scheduler_counts_optimizer_steps():
    totals = []
    learn = new(opt_func=SGD)
    learn.fit(2, cbs=GradientAccumulation(64), scheduler=lambda opt, n: totals.append(n) or sched.StepLR(opt, 1, 0.5))
    assert totals == [6] and sorted(set(learn.recorder.lrs))[0] == 0.05 / 2**5


def test_each_optimizer_of_a_gan_gets_its_scheduler():
    learn, rates = learner_for(Gan(n_critic=5)), {}
    note = at(before_step=lambda run: rates.update({run.opt_name: run.opt.param_groups[0]["lr"]}))
    learn.fit(1, cbs=note, scheduler=lambda opt, steps: sched.StepLR(opt, 1, 0.5))
    assert rates == {"generator": 2e-3 / 2, "critic": 2e-3 / 2**9}
    learn.fit(1, cbs=note, scheduler={"critic": lambda opt, steps: sched.StepLR(opt, 1, 0.5)})
    assert rates == {"generator": 2e-3, "critic": 2e-3 / 2**9}


def test_plateaus_lower_the_rate_either_way():
    learn = new(opt_func=SGD, valid=DATA[:1])
    learn.fit(3, scheduler=lambda opt, steps: sched.ReduceLROnPlateau(opt, patience=0, threshold=0.99))
    assert learn.recorder.lrs[-1] == pytest.approx(0.005)
    for make in (
        lambda opt, steps: sched.LambdaLR(opt, lambda i: 0.9**i),
        lambda opt, n: sched.ExponentialLR(opt, 0.9),
    ):
        learn.fit(3, scheduler=make, cbs=ReduceLROnPlateau(min_delta=10))
        assert learn.recorder.lrs[-1] == pytest.approx(0.005 * 0.9**29)


@pytest.mark.parametrize("how", ["function", "object", "closure"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_resumes(name, how):
    def script(learn, cbs):
        scheduler = SCHEDULERS[name] if how == "function" else SCHEDULERS[name](learn.opt, 40)
        for _ in range(2):
            if how == "closure":
                learn.fit(2, cbs=[at(after_step=lambda run: scheduler.step()), *cbs])
            else:
                learn.fit(2, scheduler=scheduler, cbs=cbs)

    assert_resumes(script, 35)


def test_an_edited_scheduler_is_refused():
    with pytest.raises(Crash):
        new().fit(2, scheduler=SCHEDULERS["transformers"], cbs=[Checkpoint("run.pth"), Break(15)])
    with pytest.raises(CheckpointError, match="scheduler"):
        new().fit(2, scheduler=SCHEDULERS["cosine"], cbs=Checkpoint("run.pth"))


def test_mistakes_with_schedulers_are_named():
    learn = new()
    with pytest.raises(TypeError, match="lacks step_size"):
        learn.fit(1, scheduler=sched.StepLR)
    for wrong in (sched.StepLR(new().opt, 1), lambda opt, steps: None):
        with pytest.raises(TypeError, match=r"no scheduler of learn\.opt"):
            learn.fit(1, scheduler=wrong)
    with pytest.raises(ValueError, match="Use plain fit"):
        learn.fit_one_cycle(1, cbs=Stepping(sched.StepLR(learn.opt, 1)))
