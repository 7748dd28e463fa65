"""Scripts with several fits, notebooks, and checkpoints of other runs."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from learnkit import Callback, CancelFitException, CheckpointError
from learnkit.callbacks import EMA, Checkpoint, EarlyStoppingCallback, GradientAccumulation, MixUp, SaveModelCallback
from tests.helpers import assert_same_bits, at, exact_state, throw
from tests.resuming import Break, Crash, arrays, assert_resumes, ctrl_c, net, new_learner, outcome


def trained_batches(learn, *args, cbs=(), **options):
    counter = Break(1000)
    learn.fit(*args, cbs=[*cbs, counter], **options)
    return 1000 - counter._left


@pytest.mark.parametrize("n, repeated", [(6, 26), (12, 20), (15, 16), (30, 4)])
def test_fine_tune(n, repeated, capsys):
    assert assert_resumes(lambda learn, cbs: learn.fine_tune(2, cbs=cbs), n)[1] == repeated
    assert ("skipping fit 1" in capsys.readouterr().out) == (n > 10)


@pytest.mark.parametrize("shared", ["one", "new", "on the learner"])
@pytest.mark.parametrize("n", [7, 15])
def test_the_code_between_fits_sees_what_it_saw(shared, n):
    views = []

    def script(learn, cbs):
        own = [cb for cb in cbs if isinstance(cb, Checkpoint)]
        if shared == "on the learner":
            learn.add_cbs(own)

        def given():
            return [Checkpoint("run.pth", 2) if cb in own and shared == "new" else cb for cb in cbs]

        views.append(seen := [])
        learn.add_cb(EMA(0.8)).freeze().fit(1, cbs=[SaveModelCallback(), *given()])
        seen.append([learn.validate(), exact_state(learn), list(learn.recorder.losses)])
        rate = learn.unfreeze().to_fp16().lr_find(1e-4, 1, num_it=10, show_plot=False).valley
        learn.fit_one_cycle(2, rate, cbs=given())
        seen.append([learn.validate(), exact_state(learn), list(learn.recorder.losses)])
        learn.model[1] = nn.Linear(16, 4)
        learn.to_bf16().fit(1, cbs=given())

    assert_resumes(script, n, every=2, data=lambda: arrays(32))
    assert_same_bits(views[2], views[0])


def test_lr_find_never_checkpoints():
    new_learner(cbs=Checkpoint("run.pth", every=1)).lr_find(num_it=30, show_plot=False)
    assert not os.listdir()


def test_a_finished_script_trains_nothing_and_says_so(capsys):
    first = new_learner()
    first.fit(
        3, cbs=[Checkpoint("run.pth"), EarlyStoppingCallback(min_delta=10), SaveModelCallback(min_delta=10), EMA()]
    )
    expected, again = outcome(first), new_learner(seed=1)
    capsys.readouterr()
    assert trained_batches(again, 3, cbs=[Checkpoint("run.pth"), EMA()]) == 0
    assert_same_bits(outcome(again), expected)
    assert re.fullmatch(r"Checkpoint: skipping fit 1, .*run\.pth.*resume=False\.\n", capsys.readouterr().out)


def test_the_same_fit_again_trains_further_and_a_fit_may_be_added():
    learn = new_learner()
    assert [trained_batches(learn, 1, cbs=[Checkpoint("run.pth")]) for _ in range(2)] == [10, 10]
    learn = new_learner()
    assert [trained_batches(learn, 1, cbs=[Checkpoint("run.pth")]) for _ in range(3)] == [0, 0, 10]
    assert sorted(os.listdir()) == ["run.fit1.pth", "run.fit2.pth", "run.pth"]


def test_one_checkpoint_serves_the_learners_of_a_loop():
    def script(cbs):
        found = []
        for seed in range(3):
            (learn := new_learner(seed=seed)).fit(1, cbs=cbs)
            found.append(exact_state(learn))
        return found

    with pytest.raises(Crash):
        script([Checkpoint("run.pth", 4), Break(26)])
    assert_same_bits(script([Checkpoint("run.pth", 4)]), script([]))


def test_a_fit_whose_file_is_missing_is_trained_again_and_the_later_one_still_resumes(capsys):
    (unbroken := new_learner()).fine_tune(2)
    expected = outcome(unbroken)
    with pytest.raises(Crash):
        new_learner().fine_tune(2, cbs=[Checkpoint("run.pth", 4), Break(16)])
    Path("run.fit1.pth").unlink()
    with pytest.raises(Crash):
        new_learner().fine_tune(2, cbs=[Checkpoint("run.pth", 4), Break(6)])
    assert "training fit 1 again, since run.fit1.pth is missing" in capsys.readouterr().out
    (resumed := new_learner(seed=1)).fine_tune(2, cbs=[Checkpoint("run.pth", 4), counter := Break(1000)])
    assert_same_bits(outcome(resumed), expected)
    assert 1000 - counter._left == (10 - 4) + (20 - 4)


@pytest.mark.parametrize(
    ("first", "second", "trained"),
    [
        ({"n_epoch": 2}, {"n_epoch": 4}, 20),
        ({"steps": 7, "valid_every": 5}, {"steps": 9, "valid_every": 5}, 2),
        ({"steps": 10}, {"steps": 13}, 3),
    ],
)
def test_a_finished_fit_at_a_constant_rate_can_be_made_longer(first, second, trained):
    (unbroken := new_learner("fp16")).fit(**second)
    new_learner("fp16").fit(**first, cbs=Checkpoint("run.pth"))
    for expected in (trained, 0):
        learn = new_learner("fp16", seed=1)
        assert trained_batches(learn, **second, cbs=[Checkpoint("run.pth")]) == expected
        assert_same_bits((exact_state(learn), learn.recorder.losses), (exact_state(unbroken), unbroken.recorder.losses))
    with pytest.raises(CheckpointError, match="the number of"):
        new_learner("fp16").fit(**first, cbs=Checkpoint("run.pth"))


@pytest.mark.parametrize("why", ["a later fit", "a callback's schedule", "stopped early"])
def test_other_fits_are_not_made_longer(why):
    def script(n_epoch):
        decay = at(after_step=lambda run: run.opt.param_groups[-1].update(lr=0.01 * (1 - run.progress)))
        cbs = {"a callback's schedule": [decay], "stopped early": [EarlyStoppingCallback(min_delta=10)]}.get(why, [])
        learn = new_learner(data=lambda: arrays(16))
        return [
            trained_batches(learn, n, cbs=[Checkpoint("run.pth"), *cbs]) for n in [n_epoch, 1][: 1 + ("later" in why)]
        ]

    script(3)
    if why == "stopped early":
        assert script(4) == [0]
    else:
        with pytest.raises(CheckpointError, match="the number of epochs was 3 and is now 4"):
            script(4)


def test_of_two_equal_fits_a_retry_continues_the_interrupted_one():
    learn = new_learner()
    learn.fit(1, cbs=Checkpoint("run.pth"))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=[Checkpoint("run.pth"), Break(6, ctrl_c)])
    assert trained_batches(learn, 1, cbs=[Checkpoint("run.pth")]) == 4


class Unfreezes(Callback):
    def __init__(self, batches=0):
        self.batches = batches

    def after_step(self, run):
        self.batches += 1
        run.model.requires_grad_(True)
        run.model[0][3].p = 1 / (1 + self.batches)


@pytest.mark.parametrize("how", [None, ctrl_c])
@pytest.mark.parametrize("n", [6, 16])
def test_a_notebook_cell_run_again_on_the_same_learner(n, how):
    unbroken = new_learner("fp16")
    unbroken.fine_tune(2, cbs=Unfreezes())
    expected = outcome(unbroken)
    learn = new_learner("fp16", cbs=[Unfreezes(), Break(n, how)])
    with pytest.raises((Crash, KeyboardInterrupt)):
        learn.fine_tune(2, cbs=Checkpoint("run.pth", 4))
    learn.validate()
    learn.fine_tune(2, cbs=Checkpoint("run.pth", 4))
    assert_same_bits(outcome(learn), expected)


class StopAt(Callback):
    def __init__(self, step):
        self.limit = step

    def after_batch(self, run):
        if run.step == self.limit:
            raise CancelFitException


def test_a_fit_cancelled_in_mid_epoch_continues_with_the_new_setting():
    unbroken = new_learner()
    unbroken.fit(3)
    expected = outcome(unbroken)
    new_learner().fit(3, cbs=[Checkpoint("run.pth", 4), StopAt(14)])
    resumed = new_learner(seed=1)
    assert trained_batches(resumed, 3, cbs=[Checkpoint("run.pth", 4), StopAt(None)]) == 18
    assert_same_bits(outcome(resumed), expected)


@pytest.mark.parametrize("limit", [2, 6])
def test_a_cancelled_fit_is_over_once_another_has_followed(limit):
    def script(learn, cbs):
        learn.fit(1, cbs=[*cbs, StopAt(limit)])
        learn.fit(1, cbs=cbs)

    assert assert_resumes(script, limit + 6)[1] == 6


def test_a_crash_after_the_last_epoch_repeats_only_after_fit():
    with pytest.raises(Crash):
        new_learner().fit(2, cbs=[Checkpoint("run.pth"), at(after_fit=throw(Crash))])
    ends = []
    cbs = [Checkpoint("run.pth"), at(after_fit=lambda run: ends.append((run.resumed, run.record["epoch"])))]
    assert (trained_batches(new_learner(), 2, cbs=cbs), ends) == (0, [(True, 1)])


def test_resume_false_or_deleting_the_file_starts_afresh():
    new_learner().fit(2, cbs=Checkpoint("run.pth"))
    learn = new_learner()
    assert trained_batches(learn, 1, cbs=[Checkpoint("run.pth", resume=False)]) == 10
    os.remove("run.pth")
    assert trained_batches(learn, 3, cbs=[Checkpoint("run.pth")]) == 30
    assert trained_batches(new_learner(), 3, cbs=[Checkpoint("run.pth")]) == 0


def gelu():
    model = net()
    model[0][2] = nn.GELU()
    return model


OTHER_RUNS = {
    "the number of epochs was 3 and is now 4": ({}, {"n_epoch": 4}),
    "the learning rate was 0.01 and is now 0.02": ({}, {"lr_max": 2e-2}),
    "the schedule of the learning rate differs": ({}, {"pct_start": 0.5}),
    "the weight decay was": ({}, {"wd": 0.3}),
    "the callback MixUp is new": ({}, {"cbs": [MixUp]}),
    "GradientAccumulation: n_acc was 8 and is now 16": ({}, {"n_acc": 16}),
    "the number of training items was 80 and is now 88": ({"data": lambda: arrays(88)}, {}),
    "the batch size was 8 and is now 4": ({"data": lambda: arrays(bs=4)}, {}),
    "the training data holds other items": ({"data": lambda: arrays(seed=1)}, {}),
    "layer '0.0': out_features was 16 and is now 32": ({"model": lambda: net(32)}, {}),
    "layer '0.3': p was 0.3 and is now 0.5": ({"model": lambda: net(dropout=0.5)}, {}),
    "layer '0.2': class was ReLU and is now GELU": ({"model": gelu}, {}),
    "the precision was fp32 and is now fp16": ({"precision": "fp16"}, {}),
    "the optimizer was AdamW and is now SGD": ({"opt_func": torch.optim.SGD}, {}),
}


@pytest.mark.parametrize("finished", [False, True])
def test_another_run_is_refused_with_the_difference_named(finished):
    def fit(learn, n_epoch=3, n_acc=8, cbs=(), **options):
        learn.fit_one_cycle(n_epoch, cbs=[Checkpoint("run.pth"), GradientAccumulation(n_acc), *cbs], **options)

    fit(new_learner(), cbs=[] if finished else [StopAt(14)])
    for difference, (learner_options, fit_options) in OTHER_RUNS.items():
        learn, file = new_learner(seed=1, **learner_options), Path("run.pth").read_bytes()
        before = exact_state(learn)
        message = f"run.pth is from a different run: .*{re.escape(difference)}.*resume=False"
        with pytest.raises(CheckpointError, match=message):
            fit(learn, **fit_options)
        assert_same_bits(exact_state(learn), before)
        assert Path("run.pth").read_bytes() == file
        learn.fit(steps=1)


def test_files_that_hold_no_fit_are_refused_and_kept():
    learn = new_learner()
    learn.save("weights.pth")
    Path("notes.txt").write_text("mine")
    for name, message in [("weights.pth", "no fit to resume"), ("notes.txt", "not a checkpoint")]:
        content = Path(name).read_bytes()
        with pytest.raises(CheckpointError, match=message):
            learn.fit(1, cbs=Checkpoint(name))
        assert Path(name).read_bytes() == content


def test_learn_load_takes_a_checkpoint():
    first = new_learner("fp16", path="project")
    first.fit(1, cbs=Checkpoint("runs/a.pth"))
    assert_same_bits(exact_state(new_learner(seed=1).load("project/runs/a.pth")), exact_state(first))


def test_mistakes_are_named_before_any_training():
    for every in (0, -1, 2.5, "epoch"):
        with pytest.raises(ValueError, match="every is a number of optimizer steps"):
            Checkpoint("run.pth", every)
    Path("file").touch()
    unsavable = at(state_dict=lambda: {"when": Path()})
    learn = new_learner()
    before = exact_state(learn)
    for cbs, error, message in [
        ([Checkpoint(".")], ValueError, "the name of a file"),
        ([Checkpoint("file/run.pth")], OSError, "Could not write"),
        ([Checkpoint("a.pth"), Checkpoint("b.pth")], ValueError, "two Checkpoint callbacks"),
        ([Checkpoint("a.pth"), unsavable], TypeError, r"Callback.state_dict\(\) holds a \w*Path"),
    ]:
        with pytest.raises(error, match=message):
            learn.fit(1, cbs=cbs)
        assert_same_bits(exact_state(learn), before)
