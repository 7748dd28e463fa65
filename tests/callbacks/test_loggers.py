import csv
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from learnkit import accuracy
from learnkit.callbacks import Checkpoint, CSVLogger, TensorBoardCallback
from tests.helpers import at, learner, switch, throw


def rows(file="history.csv"):
    with open(file, newline="", encoding="utf-8") as opened:
        return list(csv.DictReader(opened))


def column(name, file="history.csv"):
    return [row[name] for row in rows(file)]


def scalars(folder):
    # Files that one process makes within a second end in a count, which TensorBoard would sort as text.
    for file in Path(folder).iterdir():
        file.rename(file.with_suffix(f".{int(file.suffix[1:]):06}"))
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_file_holds_the_history_to_the_last_digit(precision):
    learn, logger = switch(learner(metrics=accuracy, path="out"), precision), CSVLogger("logs/a.csv")
    learn.fit(3, cbs=logger)
    assert [
        {name: float(cell) for name, cell in row.items()} for row in rows("out/logs/a.csv")
    ] == learn.recorder.history
    assert logger.read_log()["epoch"].tolist() == [0, 1, 2]


def test_rows_are_on_disk_when_their_epoch_is_done():
    counts = []
    learner().fit(3, cbs=[CSVLogger, at(before_epoch=lambda run: counts.append(len(rows())))])
    assert counts == [0, 1, 2]


def test_one_logger_keeps_all_its_fits_and_a_new_one_starts_over():
    learn = learner(cbs=CSVLogger)
    learn.fine_tune(2)
    learn.save("early")
    learn.lr_find(num_it=8, show_plot=False)
    learn.validate()
    learn.fit(1)
    learn.load("early").fit(1)
    assert column("epoch") == ["0", "0", "1", "0", "0"]
    learner().fit(1, cbs=CSVLogger)
    assert column("epoch") == ["0"]


def test_a_fit_that_fails_at_once_leaves_the_old_log():
    learner().fit(2, cbs=CSVLogger)
    with pytest.raises(KeyError):
        learner().fit(1, cbs=[CSVLogger, at(after_batch=throw(KeyError))])
    assert column("epoch") == ["0", "1"]


def test_appending_keeps_old_columns_and_adds_new_ones():
    Path("history.csv").write_bytes("\ufeffepoch,valid_loss,café\r\n7,-0.5,x".encode())
    learner(metrics=accuracy).fit(2, cbs=CSVLogger(append=True))
    assert (column("epoch"), column("café")) == (["7", "0", "1"], ["x", "", ""])
    assert column("valid_loss")[0] == "-0.5" and [bool(cell) for cell in column("accuracy")] == [False, True, True]


@pytest.mark.parametrize("content", [b"epoch;loss\n0;1,5\n", "epoch,loss\n0,1\n".encode("utf-16"), b"epoch\n0,1\n"])
def test_a_file_of_another_kind_is_refused_and_kept(content):
    Path("history.csv").write_bytes(content)
    with pytest.raises(ValueError, match=r"history\.csv: it is not a UTF-8 table"):
        learner().fit(1, cbs=CSVLogger(append=True))
    assert Path("history.csv").read_bytes() == content


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", '=A("b, c")'])
def test_text_that_looks_like_a_formula_stays_text(name):
    note = at(score_epoch=lambda run: run.record.update(note=name, low=-1.5))
    for _ in range(2):
        learner(metrics={name: accuracy}).fit(1, cbs=[CSVLogger(append=True), note])
    assert (column("note"), column("low")) == ([f"'{name}"] * 2, ["-1.5"] * 2)
    assert all(column(f"'{name}")) and len(rows()[0]) == 7


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorboard_reads_back_what_was_recorded(precision):
    learn = switch(learner(metrics=accuracy, cbs=TensorBoardCallback("board")), precision)
    learn.lr_find(num_it=8, show_plot=False)
    assert not Path("board").exists()
    expected = {"batch/loss": [], "batch/lr": [], "batch/loss_scale": [], "accuracy": []}
    for _ in range(2):
        learn.fit_one_cycle(2)
        recorder = learn.recorder
        new = recorder.losses, recorder.lrs, recorder.loss_scales, [row["accuracy"] for row in recorder.history]
        expected = {tag: values + more for (tag, values), more in zip(expected.items(), new, strict=True)}
    found, n = scalars("board"), len(learn.dls.train)
    for tag, values in expected.items():
        assert [value for _, value in found[tag]] == pytest.approx(values)
    assert [step for step, _ in found["batch/loss"]] == list(range(1, 4 * n + 1))
    assert [step for step, _ in found["accuracy"]] == [n, 2 * n, 3 * n, 4 * n]


def test_tensorboard_keeps_the_batches_before_an_interrupt_and_runs_apart():
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            stop = at(batch_done=throw(KeyboardInterrupt, lambda run: run.seen == 3))
            learner().fit(1, cbs=[TensorBoardCallback, stop])
    assert [len(scalars(folder)["batch/loss"]) for folder in Path("runs").iterdir()] == [3, 3]


def test_a_missing_tensorboard_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        TensorBoardCallback()


@pytest.mark.parametrize("append", [False, True])
def test_a_resumed_script_neither_loses_nor_repeats_what_it_logged(append):
    def script(path, event="after_fit", crash_at=None):
        torch.manual_seed(0)
        crash = throw(KeyError, lambda run: (1 + run.second_stage, run.epoch) == crash_at)
        cbs = [CSVLogger(append=append), TensorBoardCallback(), Checkpoint("run.pth", every=2), at(**{event: crash})]
        learner(path=path).fine_tune(2, cbs=cbs)

    def logged(path):
        (folder,) = Path(path, "runs").iterdir()
        found = scalars(folder)
        return column("train_loss", f"{path}/history.csv"), found["batch/loss"], found["valid_loss"]

    script("whole")
    expected = logged("whole")
    crashes = [
        ("epoch_done", 1, 0),
        ("before_epoch", 2, 0),
        ("after_train", 2, 0),
        ("epoch_done", 2, 1),
        ("after_fit", 2, 2),
    ]
    for event, stage, epoch in crashes:
        with pytest.raises(KeyError):
            script(path := f"{event}-{stage}-{epoch}", event, (stage, epoch))
        script(path, event)
        assert logged(path) == expected, path
