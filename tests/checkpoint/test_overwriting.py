"""No default destroys a file that an earlier fit, another run or another program wrote."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from learnkit import CheckpointError
from learnkit.callbacks import Checkpoint, CSVLogger, SaveModelCallback
from tests.helpers import assert_same_bits, at, exact_state, learner, mlp
from tests.resuming import Break, Crash, arrays, assert_resumes, hold_with_a_worker, new_learner

small_learner = partial(new_learner, data=lambda: arrays(16))  # Two batches an epoch.


def files(folder="."):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("options", [{}, {"at_end": True}])
@pytest.mark.parametrize("one_callback", [False, True])
def test_each_fit_keeps_the_model_of_the_one_before(options, one_callback, capsys):
    shared, states = SaveModelCallback(**options), []
    for _ in range(3):
        (learn := learner()).fit(2, 1e-2, cbs=shared if one_callback else SaveModelCallback(**options))
        states.append(exact_state(learn))
    assert files("models") == ["model.1.pth", "model.2.pth", "model.pth"]
    assert_same_bits([exact_state(learner().load(name)) for name in ("model.1", "model.2", "model")], states)
    assert capsys.readouterr().out.count("Kept the earlier") == 2


def test_every_epoch_of_both_stages_of_fine_tune_is_kept():
    learn, states = learner(), []
    learn.fine_tune(
        2, cbs=[SaveModelCallback(every_epoch=True), at(epoch_done=lambda _: states.append(exact_state(learn)))]
    )
    assert_same_bits([exact_state(learner().load(name)) for name in ("model_0.1", "model_0", "model_1")], states)


@pytest.mark.parametrize("n", [6, 16, 26])
def test_a_resumed_fit_replaces_its_own_files(n):
    assert_resumes(lambda learn, cbs: learn.fine_tune(2, 1e-2, cbs=[SaveModelCallback(), CSVLogger(), *cbs]), n)
    assert (files("models"), list(map(str, Path().glob("*.csv")))) == (["model.pth"], ["history.csv"])


def test_a_resumed_fit_keeps_what_another_wrote_meanwhile():
    def cbs():
        return [SaveModelCallback(min_delta=10), CSVLogger()]

    with pytest.raises(Crash):
        new_learner().fit(2, cbs=[*cbs(), Checkpoint("run.pth"), Break(14)])
    (other := new_learner(seed=5)).fit(3, cbs=cbs())
    log = Path("history.csv").read_text()
    (resumed := new_learner()).fit(2, cbs=[*cbs(), Checkpoint("run.pth")])
    assert_same_bits(exact_state(new_learner().load("model.1")), exact_state(other))
    assert_same_bits(exact_state(new_learner().load("model")), exact_state(resumed))
    assert Path("history.2.csv").read_text() == log


@pytest.mark.parametrize("links", [True, False])
def test_a_second_logger_keeps_the_first_log(links, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    logs = []
    for epochs in (2, 3, 1):
        learner().fit(epochs, cbs=CSVLogger())
        logs.append(Path("history.csv").read_text())
    assert [Path(name).read_text() for name in files()] == logs


def test_two_loggers_at_once_do_not_mix_their_rows():
    learn, intrude = learner(), at(before_epoch=lambda run: run.epoch == 1 and learner().fit(3, cbs=CSVLogger()))
    learn.fit(2, cbs=[logger := CSVLogger(), intrude])
    assert logger.read_log()["epoch"].tolist() == [0, 1]
    assert len(Path("history.2.csv").read_text().splitlines()) == 1 + 3


def test_a_file_that_is_no_log_is_refused_before_training():
    Path("labels.csv").write_text("id,label\n1,cat\n")
    with pytest.raises(ValueError, match=r"Cannot log to labels\.csv"):
        learner().fit(1, cbs=[CSVLogger("labels.csv"), Break(1)])
    assert (files(), Path("labels.csv").read_text()) == (["labels.csv"], "id,label\n1,cat\n")


@pytest.mark.parametrize("verb, suffix", [("export", "safetensors"), ("export_onnx", "onnx")])
def test_an_export_replaces_only_an_export_that_was_named(verb, suffix):
    first = getattr(learner(), verb)().read_bytes()
    getattr(learner(), verb)()
    getattr(learner(), verb)(f"export.{suffix}")
    assert (files(), Path(f"export.1.{suffix}").read_bytes()) == ([f"export.1.{suffix}", f"export.{suffix}"], first)


WRITERS = {
    "save": lambda learn: learn.save("a.pth"),
    "export": lambda learn: learn.export("a.pth"),
    "checkpoint": lambda learn: learn.fit(1, cbs=Checkpoint("a.pth", resume=False)),
    "torch": lambda learn: torch.save(learn.model.state_dict(), "a.pth"),
}


@pytest.mark.parametrize("first", WRITERS)
@pytest.mark.parametrize("second", ["save", "export", "checkpoint"])
def test_a_file_of_another_kind_is_kept(first, second):
    WRITERS[first](learner())
    content = Path("a.pth").read_bytes()
    WRITERS[second](learner())
    assert Path("a.pth").read_bytes() != content
    assert files() == ["a.pth"] if first == second else Path("a.1.pth").read_bytes() == content


def test_a_checkpoint_keeps_a_file_that_has_the_name_of_an_earlier_fits():
    content = learner().save("run.fit1.pth").read_bytes()
    new_learner().fine_tune(1, cbs=Checkpoint("run.pth"))
    assert Path("run.fit1.1.pth").read_bytes() == content


@pytest.mark.parametrize("options", [{}, {"at_end": True}, {"every_epoch": True}])
def test_a_folder_that_cannot_be_written_fails_before_training(options, monkeypatch):
    def mkdir(path, *args, mkdir=os.mkdir, **kwargs):  # Permission bits do not stop root.
        if Path(path).parent.name == "models":
            raise PermissionError(13, "Permission denied", path)
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(os, "mkdir", mkdir)
    with pytest.raises(PermissionError, match=r"Could not write models.model\.pth"):
        learner().fit(1, cbs=[SaveModelCallback(**options), Break(1)])


@pytest.mark.parametrize("resume", [True, False])
def test_a_second_fit_on_a_checkpoint_in_use_is_refused(resume):
    def intrude():
        with pytest.raises(CheckpointError, match="Another fit is writing"):
            new_learner().fit(2, cbs=Checkpoint("run.pth", resume=resume))
        refused.append(True)

    refused = []
    new_learner().fit(2, cbs=[Checkpoint("run.pth"), Break(1, intrude), Break(14, intrude)])
    assert (len(refused), files()) == (2, ["run.pth"])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_lock_dies_with_its_process_though_a_worker_lives_on():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (holder := context.Process(target=hold_with_a_worker, args=(Path.cwd(), theirs))).start()
    assert ours.poll(60)
    worker = ours.recv()
    try:
        with pytest.raises(CheckpointError, match="Another fit is writing"):
            new_learner().fit(2, cbs=Checkpoint("run.pth"))
        holder.kill()
        while holder.is_alive():
            time.sleep(0.01)
        new_learner().fit(2, cbs=[Checkpoint("run.pth"), counter := Break(1000)])
    finally:
        holder.kill()
        os.kill(worker, signal.SIGKILL)
    assert (1000 - counter._left, files()) == (10, ["run.pth"])


@pytest.mark.parametrize("resume", [True, False])
def test_a_run_whose_file_was_taken_between_two_fits_is_refused(resume):
    (first := new_learner()).fit(1, cbs=Checkpoint("run.pth", resume=resume))
    new_learner(seed=1).fit(1, cbs=Checkpoint("run.pth", resume=False))
    content = Path("run.pth").read_bytes()
    with pytest.raises(CheckpointError, match="Another run has written"):
        first.fit(1, cbs=Checkpoint("run.pth", resume=resume))
    assert Path("run.pth").read_bytes() == content


@pytest.mark.parametrize("keep, kept", [(0, []), (2, [3, 4]), (None, range(1, 5))])
def test_keep_limits_the_files_of_earlier_fits(keep, kept):
    learn = small_learner(cbs=Checkpoint("run.pth", keep=keep))
    for _ in range(5):
        learn.fit(1)
    assert files() == [*(f"run.fit{i}.pth" for i in kept), "run.pth"]
    assert len(torch.load("run.pth")["fits"][-1]) < 3  # A fit like the previous one adds almost nothing.


def test_a_rerun_past_deleted_fits_is_exact_and_has_their_tables():
    def script(learn, cbs):
        rate, anneal = 1e-2, at(after_train=lambda run: setattr(run.model[0][3], "p", run.model[0][3].p * 0.9))
        cbs = [Checkpoint("run.pth", 1, keep=1) if isinstance(cb, Checkpoint) else cb for cb in cbs]
        for _ in range(4):
            learn.fit(1, rate, cbs=[anneal, *cbs])
            rate = learn.recorder.history[-1]["valid_loss"] / 100

    assert assert_resumes(script, 8, data=lambda: arrays(16))[1] == 1
    assert not Path("run.fit1.pth").exists()


USES = {
    "save": lambda learn: learn.save("first.pth"),
    "export": lambda learn: learn.export("first.pth"),
    "get_preds": lambda learn: learn.get_preds(),
    "forward": lambda learn: learn.model(torch.ones(2, 8)),
    "state_dict": lambda learn: learn.model.state_dict(),
}


def test_a_fit_that_was_skipped_without_its_weights_cannot_be_saved_or_predict():
    first = small_learner(cbs=Checkpoint("run.pth", keep=0))
    first.fit(1)
    content, preds = first.save("first.pth").read_bytes(), first.get_preds()
    first.fit(1)
    (rerun := small_learner(cbs=Checkpoint("run.pth", keep=0))).fit(1)
    with pytest.raises(CheckpointError, match="another model"):
        rerun.load(learner(mlp(norm=False)).save("other.pth"))
    for use in USES.values():
        with pytest.raises(CheckpointError, match=r"lacks the weights of fit 1.*Remove keep="):
            use(rerun)
    assert Path("first.pth").read_bytes() == content
    assert_same_bits(rerun.load("first.pth").get_preds(), preds)
    (retrained := small_learner(cbs=Checkpoint("run.pth"))).fit(1)
    assert_same_bits(retrained.get_preds(), preds)


@pytest.mark.parametrize("folds", [False, True])
def test_a_rerun_of_many_fits_saves_and_predicts_as_the_first_run_did(folds):
    def script(counter):
        checkpoint, learn, learners, found = Checkpoint("run.pth"), small_learner(), [], []
        for i in range(6):
            learners.append(learn := small_learner(seed=i) if folds else learn)
            learn.fit(1, cbs=[checkpoint, counter])
            found.append(torch.load(learn.save(f"after-{i}"))["model"])
            found += [] if folds else [learn.get_preds()[0]]
        return found + [each.get_preds()[0] for each in learners]

    assert_same_bits(script(Break(None)), script(Break(1)))


def test_the_same_export_again_leaves_no_copies():
    learn = learner()
    for _ in range(4):
        learn.export()
    assert files() == ["export.safetensors"]


@pytest.mark.parametrize("options", [{}, {"at_end": True}, {"every_epoch": True}])
@pytest.mark.parametrize("broken_at", [None, 11])
def test_after_a_skipped_fit_its_own_best_model_is_loaded(options, broken_at):
    def script(folder, cbs=()):
        states = []
        for fold in range(3):
            learn = small_learner(seed=fold, path=folder)
            learn.fit(2, cbs=[SaveModelCallback(**options), Checkpoint(f"fold{fold}.pth"), *cbs])
            states.append(exact_state(learn.load("model_0" if "every_epoch" in options else "model")))
        return states

    with pytest.raises(Crash) if broken_at else contextlib.nullcontext():
        script("again", [Break(broken_at)])
    assert_same_bits([script("again"), script("again")], [script("once")] * 2)
    assert files("again/models") == files("once/models")


def test_a_resumed_tracker_forgets_the_best_of_another_score():
    with pytest.raises(Crash):
        new_learner().fit(3, cbs=[SaveModelCallback("accuracy"), Checkpoint("run.pth"), Break(14)])
    (learn := new_learner()).fit(3, cbs=[saver := SaveModelCallback("train_loss"), Checkpoint("run.pth")])
    assert saver.best == min(row["train_loss"] for row in learn.recorder.history[1:])
