"""A resumed fit ends with the bits of an unbroken one."""

import inspect
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from learnkit import Callback, DataLoaders, callbacks
from learnkit.callbacks import Checkpoint
from tests.helpers import assert_same_bits, at, blobs
from tests.resuming import Break, Crash, arrays, assert_resumes, ctrl_c, net, new_learner

EVERY_CALLBACK = {
    "CSVLogger": {},
    "CutMix": {},
    "EMA": {"decay": 0.9},
    "EarlyStoppingCallback": {"min_delta": 10, "patience": 2},
    "GradientAccumulation": {"n_acc": 24},
    "GradientClip": {"max_norm": 0.1},
    "MixUp": {},
    "ParamScheduler": {"schedules": {"wd": callbacks.SchedLin(0.0, 0.3)}},
    "ReduceLROnPlateau": {"min_delta": 10},
    "SaveModelCallback": {"min_delta": 10},
    "ShowGraphCallback": {},
    "TensorBoardCallback": {"log_dir": "board"},
    "TerminateOnNaNCallback": {},
    "TrackerCallback": {},
}
IN_EVERY_TEST = {"Checkpoint", "MixedPrecision", "ProgressCallback", "Recorder"}
IN_TEST_TRACKING = {"MLflowCallback", "WandbCallback"}


def one_cycle(learn, cbs):
    learn.fit_one_cycle(3, cbs=cbs)


def pictures():
    x, y = blobs(40, features=16)
    return DataLoaders.from_arrays(x.view(-1, 1, 4, 4), y, valid_pct=8 / 40, bs=8, seed=0)


def conv_net():
    return nn.Sequential(nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()), net())


def test_the_table_has_every_callback():
    classes = {name for name, c in vars(callbacks).items() if inspect.isclass(c) and issubclass(c, Callback)}
    assert classes == EVERY_CALLBACK.keys() | IN_EVERY_TEST | IN_TEST_TRACKING


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", EVERY_CALLBACK)
def test_resume_is_exact(name, precision):
    def script(learn, cbs):
        learn.fit_one_cycle(4, cbs=[getattr(callbacks, name)(**EVERY_CALLBACK[name]), *cbs])

    _, batches = assert_resumes(script, 11, ctrl_c, every=None, precision=precision, data=pictures, model=conv_net)
    assert batches == (1 if name == "EarlyStoppingCallback" else 5)


@pytest.mark.parametrize("how", [None, ctrl_c])
@pytest.mark.parametrize("n", [4, 5, 6, 10, 11, 15])
def test_resume_with_many_callbacks_at_the_edges_of_epochs(n, how):
    def script(learn, cbs):
        names = ["MixUp", "EMA", "GradientAccumulation", "ReduceLROnPlateau", "SaveModelCallback"]
        one_cycle(learn, [*cbs, *(getattr(callbacks, name)(**EVERY_CALLBACK[name]) for name in names)])

    assert_resumes(script, n, how, every=1, precision="fp16", data=lambda: arrays(40))


@pytest.mark.parametrize("every, repeated", [(1, 17), (4, 18), (None, 20)])
def test_a_crash_loses_only_the_steps_since_the_last_write(every, repeated):
    assert assert_resumes(one_cycle, 14, every=every)[1] == repeated


@pytest.mark.parametrize(
    "opt_func",
    [
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.NAdam,
        torch.optim.Adafactor,
        partial(torch.optim.LBFGS, max_iter=2),
    ],
)
def test_other_optimizers(opt_func):
    def script(learn, cbs):
        learn.fit(3, cbs=cbs)

    def groups(model):
        return [model]

    unbroken = new_learner(opt_func=opt_func, splitter=groups)
    script(unbroken, [])
    with pytest.raises(Crash):
        script(new_learner(opt_func=opt_func, splitter=groups), [Checkpoint("run.pth", 4), Break(14)])
    resumed = new_learner(seed=1, opt_func=opt_func, splitter=groups)
    script(resumed, Checkpoint("run.pth"))
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.carry, self.calls = net(), None, 0
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls, self.level = self.calls + 1, 0.9 * self.level + 0.1 * x.float().mean()
            self.carry = (x.mean(0) + (0 if self.carry is None else self.carry[0] / 2), None)
        return self.net(x + self.level + self.calls / 100 + (0 if self.carry is None else self.carry[0]))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_state_that_a_model_keeps_outside_its_state_dict(precision):
    assert_resumes(one_cycle, model=Remembers, precision=precision)


class Restless(Callback):
    """Changes every kind of state as an epoch opens."""

    def __init__(self):
        self.epochs, self.total, self.seen = 0, torch.zeros(()), []

    def before_epoch(self, run):
        self.epochs += 1
        self._shift = self.epochs * torch.rand(())
        self.total.zero_()
        self.seen.append(run.seen)
        run.model[0][3].p += 0.1
        run.model[0].requires_grad_(run.epoch > 0)
        for group in run.opt.param_groups:
            group["lr"] *= 0.5

    def before_train(self, run):
        run.model[1].bias.data.add_(0.25)

    def before_batch(self, run):
        self.total += 0.01
        run.xb = (run.xb[0] + self._shift + self.total + sum(self.seen) / 100,)
        if run.training and run.iter == 1:
            run.model[0][1].eval()


@pytest.mark.parametrize("first", [True, False])
def test_the_events_that_open_an_epoch_count_once(first):
    assert_resumes(lambda learn, cbs: learn.fit(3, cbs=[Restless(), *cbs] if first else [*cbs, Restless()]))


class Borrows(Callback):
    """Keeps its state in a torch scheduler, a second model, and numpy's and the standard library's containers."""

    def before_fit(self, run):
        self.scheduler = torch.optim.lr_scheduler.StepLR(run.opt, 3, 0.9)
        self.model, self.teacher = run.model, nn.BatchNorm1d(8)
        self.recent, self.by_epoch, self.mean = deque(maxlen=5), defaultdict(list), np.float32(0)
        self.counts, self.rng = np.zeros(3), np.random.default_rng(0)

    def before_batch(self, run):
        self.teacher(run.xb[0])
        shift = self.mean + self.counts[0] / 100 + len(self.by_epoch[run.epoch]) / 10 + self.rng.random()
        run.xb = (run.xb[0] + self.teacher.running_mean + float(shift),)

    def after_step(self, run):
        self.scheduler.step()
        self.recent.append(np.float32(run.loss.item()))
        self.by_epoch[run.epoch].append(run.iter)
        self.mean = np.mean(self.recent)
        self.counts += np.bincount(run.yb[0], minlength=3)


def test_a_callback_needs_no_code_to_be_resumed():
    assert_resumes(lambda learn, cbs: learn.fit(3, cbs=[Borrows(), *cbs]))


def test_pins_and_skipped_batches_carry_over():
    def data():
        dls = arrays()
        dls.train.dataset.tensors[0][5] = torch.nan
        return dls

    def model():
        found = net()
        found[0][0].weight.data *= 2e5
        return found

    resumed, _ = assert_resumes(one_cycle, precision="fp16", data=data, model=model)
    assert "0.0" in resumed.pins
    assert resumed.recorder.skipped_steps >= 3


def test_precision_given_to_the_call():
    resumed, _ = assert_resumes(
        lambda learn, cbs: one_cycle(learn, [*cbs, callbacks.MixedPrecision(growth_interval=3)])
    )
    assert resumed.precision == "fp32"


def test_a_stop_asked_for_in_mid_epoch_still_holds():
    def script(learn, cbs):
        one_cycle(learn, [*cbs, at(after_batch=lambda run: setattr(run, "stop", run.stop or run.seen == 11))])

    assert len(assert_resumes(script)[0].recorder.history) == 2


def test_logs_have_each_row_once():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def script(learn, cbs):
        learn.fine_tune(2, cbs=[*cbs, callbacks.CSVLogger(), callbacks.TensorBoardCallback("board")])

    for n in (12, 27):  # Before the second fit's first write, and in its second epoch.
        with pytest.raises(Crash):
            script(new_learner(), [Checkpoint("run.pth", 4), Break(n if n == 12 else n - 10)])
    script(new_learner(), [Checkpoint("run.pth", 4)])
    assert callbacks.CSVLogger().read_log()["epoch"].tolist() == [0, 0, 1]
    for file in Path("board").iterdir():  # Those made within a second end in a count, which would be sorted as text.
        file.rename(file.with_suffix(f".{int(file.suffix[1:]):06}"))
    assert [event.step for event in EventAccumulator("board").Reload().Scalars("batch/loss")] == list(range(1, 31))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resume_on_a_gpu(precision):
    def script(learn, cbs):
        one_cycle(learn, [*cbs, callbacks.EMA(), callbacks.GradientAccumulation(16)])

    assert_resumes(script, precision=precision, model=Remembers, device="cuda")
