import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import Callback, DataLoaders, Learner, NonFiniteError
from learnkit.callbacks import EMA, EarlyStoppingCallback, GradientAccumulation, MixUp, ParamScheduler, SchedNo
from learnkit.lr_find import minimum, steep, valley
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch, throw

both = pytest.mark.parametrize("precision", ["fp32", "fp16"])


class Noisy(nn.Module):
    """Draws from every global generator, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        noise = random.random() + np.random.rand() + self.calls % 7 / 7
        return nn.functional.dropout(x, 0.2) + noise / 10 if self.training else x


class Private(Callback):
    """State that its `state_dict` does not show."""

    def __init__(self):
        self._generator, self._seen = torch.Generator().manual_seed(0), [torch.zeros(())]

    def before_batch(self, run):
        self._seen[0] += 0.001
        self._seen.append(self._seen[0].item())
        run.xb = (run.xb[0] + torch.rand((), generator=self._generator).item() + self._seen[-1] / len(self._seen),)


class Jittered(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + torch.randn(8) / 10, y


def busy_learner(precision, device="cpu", **loader):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    train = DataLoader(Jittered(*blobs()), 16, shuffle=True, **loader)
    cbs = [EMA(0.9), MixUp(), GradientAccumulation(32), EarlyStoppingCallback(patience=9), Private()]
    learn = Learner(DataLoaders(train, batches(*blobs(16))), nn.Sequential(Noisy(), mlp()), cbs=cbs, device=device)
    return learn.to_fp16(growth_interval=2) if precision == "fp16" else learn


def outcome(learn):
    learn.fit_one_cycle(2, 0.01)
    return exact_state(learn), learn.get_preds()[0], learn.recorder.losses, learn.recorder.loss_scales


@both
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("ending", [None, "before_fit", "after_pred", "before_step", "after_step", "after_fit"])
def test_a_fit_has_the_same_bits_after_it(precision, trained, ending, device):
    results = []
    for find in (False, True):
        learn = busy_learner(precision, device, generator=torch.Generator().manual_seed(1))
        if trained:
            learn.fit(1)
        recorded = copy.deepcopy((learn.recorder.losses, learn.recorder.history))
        if find and ending:
            with pytest.raises(KeyboardInterrupt):
                stop = throw(KeyboardInterrupt, lambda run: run.step > 8 or ending == "before_fit")
                learn.lr_find(end_lr=1e4, num_it=20, cbs=at(**{ending: stop}))
        elif find:
            learn.lr_find(end_lr=1e9, num_it=30, stop_div=False, show_plot=False)
        assert (learn.recorder.losses, learn.recorder.history) == recorded
        results.append(outcome(learn))
    assert_same_bits(*results)


@pytest.mark.parametrize("trained", [False, True])
def test_workers_that_persist_are_left_as_they_were(trained):
    results = []
    for find in (False, True):
        learn = busy_learner("fp32", num_workers=1, persistent_workers=True)
        if trained:
            learn.fit(1)
        if find:
            learn.lr_find(num_it=8, show_plot=False)
        results.append(outcome(learn))
        vars(learn.dls.train.source.loader).clear()  # The cycle collector would wait 5 s for each worker.
    assert_same_bits(*results)


def test_custom_callbacks_are_restored_in_place():
    class Stepper(Callback):
        def __init__(self, opt, log):
            self.scheduler, self.log = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9), log

        def after_step(self, run):
            self.scheduler.step()
            self.log.append(run.step)
            self.latest = run.loss

    class Late(Callback):
        def before_fit(self, run):
            self.count = 0

        def state_dict(self):
            return {"count": self.count}

    learn, log = learner(), []
    learn.add_cb(stepper := Stepper(learn.opt, log)).fit(1)
    before = list(log), stepper.scheduler.state_dict(), stepper.latest.item()
    learn.add_cb(late := Late()).lr_find(num_it=8, show_plot=False)
    assert (log, stepper.scheduler.state_dict(), stepper.latest.item()) == before
    assert stepper.log is log and not vars(late)


@pytest.mark.parametrize("stepped_in", ["step", "callback"])
def test_a_scheduler_in_a_closure_is_restored(stepped_in):
    def step(run):
        if run.update(run.compute_loss(run.forward())):
            scheduler.step()

    learn = learner(step=step) if stepped_in == "step" else learner(cbs=at(after_step=lambda run: scheduler.step()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(learn.opt, lambda i: 0.5**i)
    learn.lr_find(num_it=8, show_plot=False)
    learn.fit(1)
    assert learn.recorder.lrs == pytest.approx([1e-3 / 2**i for i in range(5)])


def test_divergence_leaves_no_pins_and_says_nothing(capsys):
    learn, pins = learner(mlp(norm=False), opt_func=torch.optim.SGD).to_fp16(), []
    learn.lr_find(end_lr=1e12, stop_div=False, show_plot=False, cbs=at(after_batch=lambda run: pins.extend(learn.pins)))
    assert pins and not learn.pins and learn.model[1].weight.dtype == torch.float16
    assert capsys.readouterr().out == ""


@both
@pytest.mark.parametrize("opt_func", [torch.optim.SGD, torch.optim.AdamW])
def test_the_suggestion_trains_about_as_well_as_the_best_rate(precision, opt_func):
    def fresh():
        torch.manual_seed(0)
        return switch(Learner(DataLoaders.from_arrays(*blobs(640), bs=32), mlp(), opt_func=opt_func), precision)

    def loss_at(lr):
        learn = fresh()
        learn.fit_one_cycle(4, lr)
        return learn.recorder.history[-1]["valid_loss"]

    assert loss_at(fresh().lr_find(show_plot=False).valley) < 1.25 * min(map(loss_at, (1e-3, 1e-2, 1e-1, 1.0)))


@both
def test_each_step_has_its_own_rate_whatever_else_is_on(precision):
    learn, used = switch(learner(cbs=[GradientAccumulation(32), ParamScheduler({"lr": SchedNo(5.0)})]), precision), []
    spy = at(
        after_step=lambda run: used.append({group["lr"] for group in run.opt.param_groups}),
        after_validate=throw(KeyError),
    )
    found = learn.lr_find(1e-6, 1e-2, 21, show_plot=False, cbs=spy)
    assert found.lrs == pytest.approx(np.geomspace(1e-6, 1e-2, 21))
    assert used == [{lr} for lr in found.lrs[:-1]]


def test_it_stops_once_the_loss_diverges():
    learn = learner(mlp(norm=False))
    assert 30 < len(learn.lr_find(end_lr=1e4).lrs) < 80 < len(learn.lr_find(end_lr=1e4, stop_div=False).lrs)


def test_it_says_so_when_the_loss_does_not_fall(capsys):
    learn = learner()
    learn.lr_find(show_plot=False)
    assert capsys.readouterr().out == ""
    learn.lr_find(end_lr=1e-6, show_plot=False)
    assert "fell at none" in capsys.readouterr().out


def test_a_negative_loss_is_no_divergence():
    found = learner(loss_func=lambda pred, y: nn.functional.cross_entropy(pred, y) - 100).lr_find(show_plot=False)
    assert len(found.lrs) > 80 and found.valley == pytest.approx(0.01, abs=0.09) and found.valley > 1e-3


def test_the_suggestions_on_a_known_curve():
    lrs = np.geomspace(1e-6, 10, 71).tolist()
    losses = [2 - 1 / (1 + 1e-3 / lr) + lr / 10 for lr in lrs]
    assert steep(lrs, losses) == pytest.approx(1e-3)
    assert minimum(lrs, losses) == pytest.approx(1e-2, rel=0.3)
    assert valley(lrs, losses) == pytest.approx(2e-3, rel=0.3)


def test_the_result_unpacks_and_plots():
    found = learner().lr_find(suggest_funcs=(minimum, steep, valley))
    assert tuple(found) == (found.minimum, found.steep, found.valley)
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found) and "steep=" in repr(found)
    (ax,) = found.plot().axes
    assert ax.get_xscale() == "log" and ax.lines[0].get_ydata().tolist() == found.losses
    assert [line.get_xdata()[0] for line in ax.lines[1:]] == list(found)


@both
def test_a_loss_that_is_never_finite_is_an_error(precision):
    learn = switch(learner(loss_func=lambda pred, y: pred.sum() * torch.nan), precision)
    before = exact_state(learn)
    with pytest.raises((ValueError, NonFiniteError), match="NaN"):
        learn.lr_find()
    assert_same_bits(exact_state(learn), before)


class Probability(nn.Module):
    """Gives NaN once a step has made `scale` negative."""

    def __init__(self, loss_inside):
        super().__init__()
        self.scale, self.loss_inside = nn.Parameter(torch.ones(())), loss_inside

    def forward(self, x):
        p = (x[:, 0] * 0 + self.scale.sqrt()).sigmoid()
        return nn.functional.binary_cross_entropy(p, torch.zeros_like(p)) if self.loss_inside else p


@pytest.mark.cuda
@both
@pytest.mark.parametrize("loss_inside", [False, True])
def test_a_nan_probability_ends_the_search_and_not_the_process(precision, loss_inside):
    loss_func = (lambda loss, y: loss) if loss_inside else nn.BCELoss()
    data = DataLoaders([(torch.ones(4, 1), torch.zeros(4))] * 40)
    learn = switch(Learner(data, Probability(loss_inside), loss_func, torch.optim.SGD, device="cuda"), precision)
    found = learn.lr_find(1e-3, 1e3, 30, show_plot=False)
    scale, steps = torch.ones((), requires_grad=True), 0
    while scale > 0:
        gradient = torch.autograd.grad(nn.functional.softplus(scale.sqrt()), scale)[0]
        scale, steps = scale - np.geomspace(1e-3, 1e3, 30)[steps] * gradient, steps + 1
    assert len(found.lrs) == steps and learn.model.scale.item() == 1


@pytest.mark.cuda
def test_an_index_from_diverged_weights_is_an_error_that_leaves_the_gpu_usable():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.place, self.table = nn.Parameter(torch.zeros(())), nn.Embedding(4, 1)

        def forward(self, x):
            return self.table(self.place.long().expand(len(x))).detach() * 0 + self.place

    data = DataLoaders([(torch.ones(4, 1), torch.full((4, 1), 100.0))] * 40)
    learn = Learner(data, Lookup(), nn.L1Loss(), torch.optim.SGD, device="cuda")
    with pytest.raises(ValueError, match="embedding was given the id"):
        learn.lr_find(num_it=20, show_plot=False)
    assert learn.model.place.item() == 0


@pytest.mark.parametrize("options", [{"start_lr": 0}, {"start_lr": 1, "end_lr": 0.1}, {"num_it": 1}])
def test_an_invalid_range_is_refused(options):
    with pytest.raises(ValueError, match="0 < start_lr < end_lr"):
        learner().lr_find(**options)
