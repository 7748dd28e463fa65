"""Scores and predictions are exact, and one process prints and writes."""

import copy
import csv
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import (
    ClassificationInterpretation,
    DataLoaders,
    F1Score,
    Learner,
    ProcessError,
    accuracy,
    load_learner,
)
from learnkit.callbacks import (
    EMA,
    Checkpoint,
    CSVLogger,
    EarlyStoppingCallback,
    MixUp,
    MLflowCallback,
    ReduceLROnPlateau,
    SaveModelCallback,
)
from tests.distributed.shared import accumulating, assert_alike, assert_in_step, everyone, learner, printed
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp, throw

LOADERS = {
    "own": lambda x, y, bs: DataLoaders.from_dsets(TensorDataset(x, y), TensorDataset(x, y), bs).valid,
    "torch": lambda x, y, bs: DataLoader(TensorDataset(x, y), bs, shuffle=True, drop_last=bs < 5),
    "list": batches,
}


@pytest.mark.parametrize("bs", [1, 2, 8])  # With 8, process 1 has no batch.
@pytest.mark.parametrize("kind", LOADERS)
def test_five_items_of_which_the_first_is_wrong(rank, kind, bs):
    x, y = torch.eye(5) * torch.arange(1, 6), torch.tensor([1, 1, 2, 3, 4])
    model = nn.Linear(5, 5, bias=False)
    nn.init.eye_(model.weight)
    dls = DataLoaders(batches(x, y, 2), LOADERS[kind](x, y, bs))
    learn = Learner(dls, model, nn.CrossEntropyLoss(), metrics=accuracy)
    expected = {"valid_loss": float(F.cross_entropy(x, y)), "accuracy": 0.8}
    for switched in (learn.to_fp32, learn.to_fp16):
        assert switched().validate() == pytest.approx(expected, rel=1e-6)
        torch.testing.assert_close(learn.get_preds(), (x.softmax(1), y))
        learn.fit(1, 0.0)
        assert learn.recorder.history[0]["accuracy"] == pytest.approx(0.8)


def test_every_kind_of_result_is_that_of_one_process(rank):
    from sklearn.metrics import f1_score

    def median_loss(pred, y):
        return F.cross_entropy(pred, y, reduction="none").median()

    def results():
        interpretation = ClassificationInterpretation(learn)
        found = (
            learn.validate(),
            learn.get_preds(),
            learn.tta(n=2),
            learn.get_preds(learn.dls.test_dl(blobs(7)[0], bs=2)),
        )
        return found, interpretation.top_losses(), torch.as_tensor(interpretation.confusion_matrix())

    learn = learner(mlp(), bs=7, metrics=[F1Score(average="macro"), median_loss])
    learn.dls.train.add_tfm(lambda batch: (batch[0] * 1.1, batch[1]))
    learn.fit(1)
    together = results()
    with learn.alone():
        torch.testing.assert_close(together, results())
    scores, (preds, y) = together[0][:2]
    assert scores["f1_score"] == pytest.approx(f1_score(y, preds.argmax(1), average="macro"))


def test_one_loss_falls_and_the_other_rises(rank):
    def loss_by_hand(run):
        if not run.training:
            run.loss = torch.tensor([[5.0, 3.0, 2.0, 1.0, 0.5], [1.0, 2.0, 4.0, 8.0, 9.0]][rank][run.epoch])

    learn, states = learner(mlp(), bs=20), []
    watch = at(after_loss=loss_by_hand, epoch_done=lambda run: states.append(exact_state(learn)))
    cbs = [watch, EarlyStoppingCallback(patience=2), SaveModelCallback(), ReduceLROnPlateau(), CSVLogger()]
    with printed() as output, patch("os.replace", wraps=os.replace) as replace:
        learn.fit(5, cbs=cbs)
    assert [record["valid_loss"] for record in learn.recorder.history] == [3.0, 2.5, 3.0, 4.5]
    written = [Path(call.args[1]).name for call in replace.call_args_list]
    assert written.count("model.pth") == 2 * (rank == 0) and bool(output.getvalue()) == (rank == 0)
    assert [row["epoch"] for row in csv.DictReader(Path("history.csv").read_text().splitlines())] == list("0123")
    assert_same_bits(exact_state(learn), states[1])
    assert_same_bits(exact_state(learner(mlp()).load("model")), states[1])
    assert_in_step(learn)


def test_only_the_first_process_logs_to_a_tracker(rank):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{Path(f'{rank}.db').resolve()}")
    learn, cb = learner(mlp(), bs=20), MLflowCallback(log_model=True)
    learn.fit(2, cbs=[cb, EMA()])
    assert not Path("1.db").exists() and (cb.run_id is None) == (rank == 1)
    if rank == 0:
        data = mlflow.get_run(cb.run_id).data
        assert (data.params["processes"], data.metrics["valid_loss"]) == ("2", learn.recorder.history[1]["valid_loss"])
        assert [file.path for file in mlflow.MlflowClient().list_artifacts(cb.run_id)] == ["model.pth"]


def test_a_score_of_the_user_s_own_is_the_first_process_s(rank):
    def score(run):
        run.record["mine"] = run.epoch * (1 - 2 * rank)

    learn, mine = learner(), at(before_fit=lambda run: run.names.append("mine"), score_epoch=score)
    learn.fit(3, cbs=[mine, SaveModelCallback("mine"), EarlyStoppingCallback("mine")])
    assert [record["mine"] for record in learn.recorder.history] == [0, 1, 2]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lr_find_agrees_and_leaves_no_trace(rank, precision):
    states = []
    for finds in (False, True):
        torch.manual_seed(0)
        learn = learner(nn.Sequential(mlp(), nn.Dropout(0.2)), precision)
        if finds:
            found = learn.lr_find(1e-3, 1e4, num_it=20, show_plot=False)
            assert_alike((found.valley, found.losses))
        learn.fit(1)
        states.append(exact_state(learn))
    assert_same_bits(*states)


def test_benchmark_and_summary(rank):
    learn = learner(mlp())
    learn.benchmark(steps=2, precisions=["fp32", "fp16"])
    assert rank or "Linear" in str(learn.to_fp16().summary())


@pytest.mark.parametrize("callers", [(0,), (0, 1)])
def test_files_are_written_once_whoever_asks(rank, callers):
    learn = learner(mlp(), "fp16")
    learn.fit(1)
    item = learn.dls.valid.first(1)[0][0]
    if rank in callers:
        with patch("os.replace", wraps=os.replace) as replace:
            assert_same_bits(exact_state(learner(mlp()).load(learn.save("stage"))), exact_state(learn))
            loaded = load_learner(learn.export(), mlp())
        assert replace.call_count == 2 * (rank == 0)
        torch.testing.assert_close(loaded.predict(item)[2], learn.predict(item)[2], atol=1e-2, rtol=0)
        learn.show_results(2)
    learn.fit(1)
    assert_in_step(learn)


def test_a_failed_write_is_an_error_in_all_that_asked(rank):
    learn = learner()
    Path("models").touch()
    with pytest.raises([OSError, ProcessError][rank], match="models"):
        learn.save("stage")


def test_what_one_process_did_alone_reaches_the_other(rank):
    learn = learner(mlp(), "fp16", opt_func=torch.optim.AdamW, lr=0.01)
    if rank == 0:
        with learn.alone():
            learn.fit(1)
    alone = everyone(exact_state(learn))[0]
    learn.validate()
    assert_same_bits(exact_state(learn), alone)
    learn.to_fp32().fit(1)
    assert_in_step(learn)
    assert copy.deepcopy(learn.world).rank == rank


class PowerCut(Exception):
    pass


@pytest.mark.parametrize(("precision", "n_acc"), [("fp32", 16), ("fp16", 16), ("fp16", 32)])
def test_a_fit_resumes_to_the_same_bits(rank, precision, n_acc):
    def script(name, *cbs):
        torch.manual_seed(0)
        learn = learner(nn.Sequential(mlp(), nn.Dropout(0.2)), precision, splitter=lambda model: model[0], cbs=EMA())
        cbs = [*cbs, MixUp(), Checkpoint(name, every=1), *accumulating(n_acc)]
        learn.fine_tune(2, 0.05, cbs=cbs)
        return exact_state(learn), learn.get_preds()[0], learn.recorder.losses, torch.rand(3)

    expected = script("unbroken.pth")
    for stage, seen in ((False, 3), (True, 5), (True, 8)):
        cut = at(
            after_pred=throw(PowerCut, lambda run, now=(stage, seen): rank and (run.second_stage, run.seen) == now)
        )
        with pytest.raises([ProcessError, PowerCut][rank]):
            script("run.pth", cut)
    with printed() as output:
        assert_same_bits(script("run.pth"), expected)
    assert ("resuming fit 2" in output.getvalue()) == (rank == 0)


def test_one_process_can_summarize_a_model_with_synchronized_batch_norm(rank):
    learn = learner(nn.Sequential(nn.Linear(8, 3), nn.SyncBatchNorm(3)))
    assert rank or [layer["type"] for layer in learn.summary().layers][-1] == "SyncBatchNorm"
