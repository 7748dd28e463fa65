import math
import pickle
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from learnkit import CancelBatchException, CheckpointError, DataLoaders, Learner, ProcessError, load_learner
from learnkit._utils import shards
from learnkit._utils.collectives import own_device
from learnkit.callbacks import (
    EMA,
    Checkpoint,
    GradientAccumulation,
    GradientClip,
    SaveModelCallback,
    TerminateOnNaNCallback,
)
from learnkit.distributed import half_gather
from learnkit.engine.optim.groups import default_optimizer
from tests.distributed.sharded import Transformer, assert_matches_one_process, learner, weights
from tests.distributed.shared import assert_alike, everyone
from tests.helpers import assert_same_bits, at, throw

ADAM = {"opt_func": default_optimizer, "lr": 1e-2, "rows": 36}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sharded_fit_matches_one_process(rank, precision, device):
    learn = assert_matches_one_process(precision)
    held = [*learn.model.parameters(), *(state["momentum_buffer"] for state in learn.opt.state.values())]
    assert sum(shards.local(t).numel() for t in held) < 0.55 * sum(t.numel() for t in held)
    assert {t.dtype for t in held} == {torch.float32}


def test_clipping_accumulation_and_an_average_match_one_process(rank):
    def cbs(size):
        return [GradientClip(0.3), GradientAccumulation(12 * size), EMA(0.7)]

    assert_matches_one_process(cbs=cbs)


def test_a_model_that_the_user_has_sharded_is_taken_as_it_is(rank):
    def by_hand(model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(own_device().type, (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    dist.is_initialized() or learner()
    assert_matches_one_process(prepare=by_hand)


def test_matrices_are_gathered_in_half_unless_they_are_pinned(rank):
    def bytes_gathered(learn):
        learn.fit(1)
        sizes, gather = [], half_gather.all_gather
        with patch.object(half_gather, "all_gather", lambda out, *args: sizes.append(out.nbytes) or gather(out, *args)):
            learn.model(torch.zeros(1, 5, dtype=torch.int64))
        return sizes

    full, half = (
        bytes_gathered(learn.shard())
        for learn in (learner("fp32", rows=12), learner(rows=12).to_fp16(keep_fp32="blocks.1"))
    )
    assert len(half) == 4 and half[2] == full[2] and all(half[i] < 0.56 * full[i] for i in (0, 1, 3))


def test_an_overflow_that_only_one_processs_batch_brings_is_pinned_in_both(rank):
    class Squares(nn.Linear):
        def forward(self, x):
            return super().forward((x * x).sqrt())

    torch.manual_seed(0)
    x, y = torch.rand(32, 4), torch.arange(32) % 2
    x[21] = 300
    data = torch.utils.data.TensorDataset(x, y)
    for verb in (lambda learn: learn.fit(1, 1e-4), lambda learn: learn.validate()):
        model = nn.Sequential(Squares(4, 4), nn.Linear(4, 2))
        learn = Learner(DataLoaders.from_dsets(data, data, bs=4, shuffle=False), model).to_fp16().shard()
        verb(learn)
        assert "0" in learn.pins and learn.get_preds()[0].isfinite().all()
        assert_alike(learn.pins)


def test_a_layer_that_raises_in_half_is_pinned(rank):
    class Strict(nn.Linear):
        def forward(self, x):
            assert x.dtype == torch.float32
            return super().forward(x)

    dls = DataLoaders.from_arrays(torch.ones(32, 4), torch.arange(32) % 2, bs=4)
    learn = Learner(dls, nn.Sequential(nn.Linear(4, 4), Strict(4, 2))).to_fp16().shard()
    learn.fit(1)
    assert "1" in learn.pins


def test_saved_files_and_exports_load_in_one_process_and_back(rank):
    learn = learner(cbs=EMA(0.5), **ADAM).shard()
    learn.fit(1)
    saved, exported, (preds, _) = learn.save("tuned"), learn.export(), learn.get_preds()
    alone, again = learner(cbs=EMA(0.5), **ADAM).load(saved), learner(cbs=EMA(0.5), **ADAM).shard().load(saved)
    assert_same_bits(weights(alone), weights(learn))
    with alone.alone():
        torch.testing.assert_close(alone.get_preds()[0], preds, atol=3e-3, rtol=0)
    served = load_learner(exported, Transformer())
    torch.testing.assert_close(served.predict(learn.dls.valid.dataset[0][0])[2], preds[0], atol=3e-3, rtol=0)
    torch.testing.assert_close(learn.predict(learn.dls.valid.dataset[rank][0])[2], preds[rank], atol=3e-3, rtol=0)
    for each in (learn, again):
        torch.manual_seed(2)
        each.fit(1)
    assert_same_bits((weights(again), again.get_preds()), (weights(learn), learn.get_preds()))


def test_sharding_keeps_the_first_processs_weights_and_the_optimizers_state(rank):
    plain, learn = learner(**ADAM), learner(**ADAM)
    with torch.no_grad():
        learn.model.head.bias += rank
    for each, then in ((plain, lambda: None), (learn, learn.shard)):
        torch.manual_seed(1)
        each.fit(1)
        then()
        each.fit(1)
    torch.testing.assert_close(weights(learn)["head.weight"], weights(plain)["head.weight"], atol=2e-3, rtol=0)


def test_lr_find_leaves_the_shards_as_they_were(rank):
    learn = learner(**ADAM).shard()
    learn.fit(1)
    before = weights(learn), shards.whole(learn.opt.state_dict()["state"])
    learn.lr_find(num_it=12, show_plot=False)
    assert_same_bits((weights(learn), shards.whole(learn.opt.state_dict()["state"])), before)


def script(*cbs):
    learn = learner(cbs=[EMA(0.9), Checkpoint("run.pth", every=2), *cbs], **ADAM).shard()
    learn.fit(1)
    learn.fit_one_cycle(2)
    return learn


def test_a_checkpoint_resumes_to_the_same_bits_and_no_process_holds_the_whole(rank, device):
    whole = learner(cbs=EMA(0.9), **ADAM).shard()
    whole.fit(1)
    whole.fit_one_cycle(2)
    with pytest.raises(RuntimeError, match="power cut"):
        script(at(after_step=throw(RuntimeError("power cut"), lambda run: run.step == 5)))
    steps = []
    resumed = script(at(after_step=lambda run: steps.append(run.step)))
    assert steps == [5, 6]
    assert_same_bits((weights(resumed), resumed.get_preds()), (weights(whole), whole.get_preds()))
    assert not any(isinstance(t, torch.Tensor) for t in torch.load("run.pth")["model"].values())
    assert [len(list(folder.glob("*.distcp"))) for folder in Path("run.pth.shards").iterdir()] == [2, 2]
    assert_same_bits(weights(learner().load(Path("run.pth").absolute(), with_opt=False)), weights(whole))


def test_a_checkpoints_metadata_runs_no_code(rank):
    class Touch:
        def __reduce__(self):
            return open, ("ran", "w")

    learner("fp32", rows=12).shard().fit(1, cbs=Checkpoint("run.pth"))
    if rank == 0:
        next(Path("run.pth.shards").glob("*/.metadata")).write_bytes(pickle.dumps(Touch()))
    everyone(None)
    with pytest.raises(CheckpointError, match="is damaged"):
        learner().load(Path("run.pth").absolute())
    assert not Path("ran").exists()


@pytest.mark.parametrize("case", ["summary", "SaveModelCallback", "A custom step", "closure", "alone", "compile"])
def test_what_cannot_work_is_refused_before_training(rank, case):
    options = {"A custom step": {"step": lambda run: None}, "closure": {"opt_func": torch.optim.LBFGS}}
    learn = learner(**options.get(case, {})).shard()
    before = weights(learn)
    verbs = {"summary": learn.summary, "alone": lambda: learn.alone().__enter__(), "compile": learn.compile}
    with pytest.raises(ValueError, match=f"{case}.* cannot work on a sharded model"):
        verbs.get(case, lambda: learn.fit(1, cbs=SaveModelCallback() if case.startswith("Save") else ()))()
    assert_same_bits(weights(learn), before)


def test_a_pass_that_one_process_leaves_out_is_an_error_and_not_a_hang(rank):
    learn = learner().shard()
    with pytest.raises(ProcessError, match="out of step"):
        learn.save("first") if rank else learn.validate()
    with pytest.raises(ProcessError, match="out of step"):
        learn.validate(cbs=at(before_batch=throw(CancelBatchException(), lambda run: rank == 1)))
    learn.fit(1, cbs=at(before_batch=throw(CancelBatchException(), lambda run: run.training and run.iter == rank)))
    assert len(learn.recorder.losses) == 4


def test_in_one_process_shard_does_nothing():
    assert not shards.is_sharded(learner().shard().model)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_output_batchnorm_ties_and_in_place_layers_train_as_unsharded_and_resume(rank, precision):
    def fitted(shard, *cbs):
        torch.manual_seed(0)
        body = [nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4), nn.BatchNorm1d(3)]
        body[4].weight = body[2].weight
        dls = DataLoaders.from_arrays(torch.randn(40, 3, 4), torch.randn(40), bs=8)
        model = nn.Sequential(*body, nn.Flatten(), nn.Linear(12, 1))
        learn = getattr(Learner(dls, model, opt_func=torch.optim.SGD, lr=0.1), f"to_{precision}")()
        (learn.shard() if shard else learn).fit(
            2, cbs=[EMA(0.5), GradientClip(0.1, math.inf), TerminateOnNaNCallback(), *cbs]
        )
        return weights(learn)

    first = fitted(True, Checkpoint("run.pth"))
    torch.testing.assert_close(first, fitted(False), atol=1e-5 if precision == "fp32" else 2e-3, rtol=0)
    assert_same_bits(fitted(True, Checkpoint("run.pth")), first)
