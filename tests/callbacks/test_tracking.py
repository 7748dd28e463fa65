"""The experiment trackers' real clients, offline or on a SQLite file, and what can be read back from them."""

import json
import random
import shutil
import struct
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.tensorboard import SummaryWriter
from wandb.proto.wandb_internal_pb2 import Record

from learnkit import DataLoaders, accuracy
from learnkit.callbacks import (
    EMA,
    Checkpoint,
    GradientClip,
    MLflowCallback,
    TensorBoardCallback,
    WandbCallback,
    experiment_logger,
)
from learnkit.state import rng
from learnkit.vision import vision_learner
from tests.engine.test_inference_reads import Reads
from tests.helpers import assert_same_bits, at, exact_state, learner, switch, throw

BATCHES = 5  # In an epoch of `learner()`.


def logged_run(scalars, settings, pins, files=()):
    """Settings are compared as text, which is all that MLflow and TensorBoard keep."""
    settings = {name: str(value) for name, value in settings.items()}
    return SimpleNamespace(scalars=scalars, settings=settings, pins=pins, files=list(files))


class MLflow:
    callback, start_run, active_run = MLflowCallback, staticmethod(mlflow.start_run), staticmethod(mlflow.active_run)

    def runs(self):
        found = mlflow.search_runs(search_all_experiments=True, output_format="list", order_by=["start_time"])
        return [self._read(run) for run in found]

    def _read(self, run):
        client, run_id = mlflow.MlflowClient(), run.info.run_id
        history = {name: client.get_metric_history(run_id, name) for name in run.data.metrics}
        scalars = {name: sorted((m.step, m.value) for m in metrics) for name, metrics in history.items()}
        files = [client.download_artifacts(run_id, file.path) for file in client.list_artifacts(run_id)]
        return logged_run(scalars, run.data.params, json.loads(run.data.tags.get("pins", "null")), files)


class Wandb:
    callback, start_run, active_run = WandbCallback, staticmethod(wandb.init), staticmethod(lambda: wandb.run)

    def runs(self):
        wandb.finish()
        records = defaultdict(list)  # A resumed run has a second file.
        for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
            records[file.name] += wandb_records(file)
        return [self._read(each) for each in records.values()]

    def _read(self, records):
        def values(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        scalars, settings, summary, files = defaultdict(list), {}, {}, []
        axes = {record.metric.name: record.metric.step_metric for record in records}
        for record in records:
            row = values(record.history.item)
            for name in filter(axes.get, row):
                scalars[name].append((row[axes[name]], row[name]))
            settings |= values(record.run.config.update) | values(record.config.update)
            summary |= values(record.summary.update)
            files += [entry.local_path for entry in record.artifact.manifest.contents]
        return logged_run(dict(scalars), settings, json.loads(summary.get("pins", "null")), files)


def wandb_records(file):
    """wandb has no reader for its offline log, which is in LevelDB's format after a header of 7 bytes."""
    data, position, record, block = file.read_bytes(), 7, b"", 2**15
    while position < len(data):
        if block - position % block < 7:
            position += block - position % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record, position = record + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(record)
            record = b""


class TensorBoard:
    callback = TensorBoardCallback

    def runs(self):
        return [self._read(folder) for folder in sorted(Path("runs").glob("*"))]

    def _read(self, folder):
        for file in list(folder.iterdir()):  # Those made within a second end in a count, which would be sorted as text.
            file.rename(file.with_suffix(f".{int(file.suffix[1:]):06}"))
        events = EventAccumulator(str(folder)).Reload()

        def texts(tag):
            found = [event.tensor_proto.string_val[0].decode() for event in events.Tensors(f"{tag}/text_summary")]
            return [dict(line.strip().split(": ", 1) for line in text.splitlines() if ": " in line) for text in found]

        scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        return logged_run(scalars, {k: v for text in texts("settings") for k, v in text.items()}, texts("pins")[-1])


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making MLflow's tables takes a second."""
    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    mlflow.MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture(scope="module")
def wandb_service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.fixture
def on_mlflow(empty_store, tmp_path, monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):  # The calls below set them.
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    mlflow.set_experiment("tests")
    yield MLflow()
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


@pytest.fixture
def on_wandb(wandb_service, tmp_path):
    wandb.setup().settings.root_dir = str(tmp_path)
    yield Wandb()
    wandb.finish()


@pytest.fixture
def on_tensorboard():
    return TensorBoard()


@pytest.fixture(params=["mlflow", "wandb", "tensorboard"])
def tracker(request):
    return request.getfixturevalue(f"on_{request.param}")


with_runs = pytest.mark.parametrize("tracker", ["mlflow", "wandb"], indirect=True)


def steps(run, name="batch/loss"):
    return [step for step, _ in run.scalars[name]]


def values(run, name):
    return [value for _, value in run.scalars[name]]


def test_one_run_has_all_that_its_fits_recorded(tracker):
    recorded = defaultdict(list)

    def record(run):
        recorder = learn.recorder
        new = {"batch/loss": recorder.losses, "batch/lr": recorder.lrs, "batch/loss_scale": recorder.loss_scales}
        new |= {name: [row[name] for row in recorder.history] for name in ("train_loss", "valid_loss", "accuracy")}
        for name, more in new.items():
            recorded[name] += more

    learn = learner(metrics=accuracy, cbs=tracker.callback(every=1, config={"seed": 7})).to_fp16(keep_fp32="1")
    learn.lr_find(num_it=8, show_plot=False)
    assert tracker.runs() == []
    learn.fine_tune(2, 0.02, cbs=[GradientClip(0.5), at(after_fit=record)])
    learn.lr_find(num_it=8, show_plot=False)
    learn.validate()
    learn.fit(steps=BATCHES, lr=0.003, wd=0.2, cbs=at(after_fit=record))
    (run,) = tracker.runs()
    for name, expected in recorded.items():
        assert values(run, name) == pytest.approx(expected), name
    assert steps(run) == list(range(1, 21)) and steps(run, "accuracy") == [5, 10, 15, 20]
    expected = {"seed": "7", "precision": "fp16", "batch_size": "16", "optimizer": "AdamW", "parameters": "227"}
    expected |= {"frozen/epochs": "1", "frozen/lr": "[0.002, 0.02]", "frozen/trained_parameters": "83"}
    expected |= {"epochs": "2", "lr": "[0.0001, 0.01]", "trained_parameters": "227", "GradientClip/max_norm": "0.5"}
    expected |= {"fit_2/steps": "5", "fit_2/lr": "0.003", "fit_2/wd": "0.2"}
    assert {name: run.settings.get(name) for name in expected} == expected
    assert run.pins == learn.pins != {}
    assert run.files == []


@with_runs
def test_by_default_a_fit_logs_its_first_batch_and_every_tenth(tracker):
    learn = learner()
    learn.fit(5, cbs=tracker.callback())
    (run,) = tracker.runs()
    assert run.scalars["batch/loss"] == [(step, learn.recorder.losses[step - 1]) for step in (1, 10, 20)]
    assert steps(run, "valid_loss") == [5, 10, 15, 20, 25]


def test_each_new_callback_has_a_run_of_its_own(tracker):
    for epochs in (1, 2):
        learner().fit(epochs, cbs=tracker.callback(every=1))
    assert [(steps(run)[-1], run.settings["epochs"]) for run in tracker.runs()] == [(5, "1"), (10, "2")]


def test_two_learners_may_take_turns(tracker):
    for learn in [learner(cbs=tracker.callback(every=1)) for _ in range(2)] * 2:
        learn.fit(1)
    assert [steps(run) for run in tracker.runs()] == [list(range(1, 11))] * 2


@with_runs
def test_the_users_own_run_is_used_and_left_open(tracker):
    with tracker.start_run():
        learn = learner()
        learn.fit(1, 0.01, cbs=tracker.callback(every=1, config={"batch_size": "mine"}))
        learn.fit(1, 0.02, cbs=tracker.callback(every=1, config={"batch_size": "another"}))
        assert tracker.active_run() is not None
    (run,) = tracker.runs()
    assert steps(run) == list(range(1, 11))
    assert [run.settings[name] for name in ("batch_size", "lr", "fit_2/lr")] == ["mine", "0.01", "0.02"]


@with_runs
def test_one_callback_starts_over_in_each_of_the_users_runs(tracker):
    learn = learner(cbs=tracker.callback(every=1))
    for lr in (0.01, 0.02):
        with tracker.start_run():
            learn.fit(1, lr)
    learn.fit(1, 0.03)
    assert [(steps(run)[-1], run.settings["lr"]) for run in tracker.runs()] == [(5, "0.01"), (5, "0.02"), (5, "0.03")]


@pytest.mark.parametrize("crash_at", [(1, 4), (2, 1), (2, 7)])
def test_a_resumed_script_continues_its_run(tracker, crash_at):
    def script(*cbs):
        torch.manual_seed(0)
        learn = learner().to_fp16()
        learn.fine_tune(2, cbs=cbs)
        return learn

    crash = at(batch_done=throw(KeyError, lambda run: (1 + run.second_stage, run.seen) == crash_at))
    with pytest.raises(KeyError):
        script(tracker.callback(every=1), Checkpoint("run.pth", every=2), crash)
    tracker.runs()  # As at the end of the process.
    resumed = script(tracker.callback(every=1), Checkpoint("run.pth", every=2))
    script(tracker.callback(every=1))
    run, unbroken = tracker.runs()
    for name in ("batch/loss", "batch/lr", "valid_loss"):  # Batches after the checkpoint may be there twice.
        assert sorted(set(run.scalars[name])) == unbroken.scalars[name]
    assert run.settings == unbroken.settings | {name: run.settings[name] for name in ("callbacks", "frozen/callbacks")}
    assert_same_bits(exact_state(resumed), exact_state(script()))


def test_a_callback_and_a_hook_may_log_to_a_wandb_run_that_they_name(on_wandb):
    own, learn = wandb.init(), learner().to_fp16()
    learn.model.register_forward_hook(lambda *_: own.log({"passes": 1}))
    learn.fit(2, cbs=[at(after_epoch=lambda run: own.log({"mine": run.epoch})), Checkpoint("run.pth")])
    assert own.summary["mine"] == 1


def test_the_learners_tracker_goes_with_a_checkpoint_of_a_solved_head(on_wandb):
    dls = DataLoaders.from_arrays(torch.rand(24, 3, 32, 32), torch.arange(24) % 2, bs=8, vocab=["a", "b"])
    learn = vision_learner(dls, "test_resnet", pretrained=False, cbs=on_wandb.callback())
    learn.pretrained = True
    learn.fine_tune(1, cbs=Checkpoint("run.pth"))
    assert steps(on_wandb.runs()[0], "valid_loss") == [0, len(dls.train)]


def test_a_seeded_fit_is_the_same_with_a_tracker(tracker):
    def fit(make_callback):
        rng.seed_globals(0)
        noise = at(before_batch=lambda run: run.xb[0].add_(random.random()))
        learn = learner()
        learn.fine_tune(1, cbs=[noise, make_callback()])
        return exact_state(learn), rng.global_state(rng.CPU)

    weights, state = fit(at)
    assert_same_bits(fit(tracker.callback)[0], weights)
    assert not rng.moved(state, rng.CPU)


def test_seeded_mlflow_runs_get_different_names(on_mlflow):
    for _ in range(2):
        rng.seed_globals(0)
        learner().fit(1, cbs=MLflowCallback())
    assert mlflow.search_runs()["tags.mlflow.runName"].nunique() == 2


# What each callback calls at the start of a fit, in its middle and at its end.
CALLS = {
    MLflowCallback: [(mlflow, "start_run"), (mlflow.MlflowClient, "log_batch"), (mlflow, "log_artifact")],
    WandbCallback: [(wandb, "init"), (wandb.Run, "log"), (wandb.Run, "log_artifact")],
    TensorBoardCallback: [(SummaryWriter, "__init__"), (SummaryWriter, "add_scalar"), (SummaryWriter, "close")],
}


@pytest.mark.parametrize("when", range(3), ids=["start", "middle", "end"])
def test_a_tracker_that_fails_is_reported_once_and_ends_no_fit(tracker, when, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise ConnectionError("The server is away.")

    learn = learner(cbs=tracker.callback(**({} if tracker.callback is TensorBoardCallback else {"log_model": True})))
    with monkeypatch.context() as patch:
        patch.setattr(*CALLS[tracker.callback][when], fail)
        learn.fine_tune(2)
    assert len(learn.recorder.history) == 2
    assert capsys.readouterr().out.count("fit goes on without it. ConnectionError: The server is away.") == 1
    learn.fit(1)
    assert "failed" not in capsys.readouterr().out
    assert values(tracker.runs()[-1], "valid_loss")[-1] == pytest.approx(learn.recorder.history[0]["valid_loss"])


@pytest.mark.parametrize("error, status", [(None, "FINISHED"), (KeyError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_an_mlflow_run_ends_as_its_fit_did(on_mlflow, error, status):
    learn, cb = learner(), MLflowCallback("pets", every=1, run_name="first")
    if error is None:
        learn.fit(steps=3, cbs=cb)
    else:
        with pytest.raises(error):
            learn.fit(1, cbs=[cb, at(batch_done=throw(error, lambda run: run.seen == 3))])
    info = mlflow.get_run(cb.run_id).info
    assert (info.status, info.run_name, mlflow.get_experiment(info.experiment_id).name) == (status, "first", "pets")
    assert mlflow.active_run() is None and steps(on_mlflow.runs()[0]) == [1, 2, 3]


def test_mlflow_takes_any_name_and_any_number(on_mlflow, capsys):
    odd = at(score_epoch=lambda run: run.record.update({"recall@5": 0.5, "none": float("nan"), "note": "text"}))
    learner().fit(1, cbs=[cb := MLflowCallback(), odd])
    metrics = mlflow.get_run(cb.run_id).data.metrics
    assert (metrics["recall_5"], str(metrics["none"])) == (0.5, "nan") and "failed" not in capsys.readouterr().out


def test_wandb_is_not_given_the_code_or_what_is_printed(on_wandb):
    learner().fit(1, cbs=WandbCallback("pets", name="first"))
    assert (wandb.run.project, wandb.run.name) == ("pets", "first")
    assert (wandb.run.settings.save_code, wandb.run.settings.console) == (False, "off")


@with_runs
def test_the_uploaded_model_is_the_one_that_predicts(tracker):
    learn = learner(cbs=EMA(0.9)).to_fp16()
    learn.fit(2, 0.01, cbs=tracker.callback(log_model=True))
    (file,) = tracker.runs()[0].files
    loaded = learner().to_fp16().load(shutil.copy(file, "uploaded.pth"), with_opt=False)
    assert_same_bits(loaded.get_preds()[0], learn.get_preds()[0])


def test_the_rate_of_a_torch_scheduler_is_logged(on_tensorboard):
    learner().fit(1, scheduler=lambda opt, steps: OneCycleLR(opt, 0.05, steps), cbs=TensorBoardCallback())
    assert on_tensorboard.runs()[0].settings["lr"] == "0.05"


def test_a_solved_head_is_the_frozen_stage_of_a_named_architecture(on_tensorboard):
    dls = DataLoaders.from_arrays(torch.rand(24, 3, 32, 32), torch.arange(24) % 2, bs=8, vocab=["a", "b"])
    learn = vision_learner(dls, "test_resnet", pretrained=False)
    learn.pretrained = True
    learn.fine_tune(2, cbs=TensorBoardCallback())
    (run,) = on_tensorboard.runs()
    assert [run.settings[name] for name in ("architecture", "frozen/epochs", "epochs")] == ["test_resnet", "1", "2"]
    assert steps(run, "valid_loss") == [0, len(dls.train), 2 * len(dls.train)]


def test_an_encoder_of_transformers_is_named_by_its_family(on_tensorboard):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    dls = DataLoaders.from_arrays(torch.rand(24, 3, 32, 32), torch.arange(24) % 2, bs=8, vocab=["a", "b"])
    vision_learner(dls, transformers.ViTModel(config), pretrained=False).fit(1, cbs=TensorBoardCallback())
    assert on_tensorboard.runs()[0].settings["architecture"] == "vit"


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_further_batches_add_no_read_from_the_device(on_tensorboard, precision):
    def reads(n_steps, *cbs):
        torch.manual_seed(0)
        learn = switch(learner(device="cuda"), precision)
        with Reads() as seen:
            learn.fit(steps=n_steps, valid_every=n_steps, cbs=cbs)
        return seen.count

    assert [reads(n, TensorBoardCallback()) - reads(n) for n in (5, 20)] == [1, 1]


def test_a_slow_fit_is_written_before_its_epoch_ends(on_mlflow, monkeypatch):
    counts = []
    count = at(batch_done=lambda run: run.training and counts.append(len(on_mlflow.runs()[-1].scalars)))
    learner().fit(steps=2, cbs=[MLflowCallback(every=1), count])
    monkeypatch.setattr(experiment_logger, "FLUSH_SECONDS", -1)
    learner().fit(steps=2, cbs=[MLflowCallback(every=1), count])
    assert counts == [0, 0, 3, 3]


@with_runs
def test_mistakes_show_before_the_fit(tracker, monkeypatch):
    with pytest.raises(TypeError, match="log_preds is an option of neither"):
        tracker.callback(log_preds=True)
    with pytest.raises(ValueError, match="every is a number of batches"):
        tracker.callback(every=0)
    monkeypatch.setitem(sys.modules, name := tracker.callback.client_module, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        tracker.callback()
