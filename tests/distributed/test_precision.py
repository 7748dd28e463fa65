"""The loss scale, skipped batches and pins are the same in every process, whichever of them meets the trouble."""

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner, NonFiniteError
from learnkit.callbacks import GradientAccumulation
from learnkit.distributed.batchnorm import synchronize
from learnkit.precision.audit.trace import Job, Spot, trace
from tests.distributed.shared import (
    SGD,
    accumulating,
    assert_alike,
    assert_in_step,
    in_order,
    late_all_reduces,
    learner,
    plain_torch,
    printed,
)
from tests.engine.graphs.twins import net, same_as_eager
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp


def ordered_learner(model, x, y, **options):
    return Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD, 0.05).to_fp16(**options)


@pytest.mark.parametrize("n_acc", [16, 32])
def test_an_overflow_in_one_process_is_skipped_in_both(rank, n_acc):
    def overflow(run):
        states.append(exact_state(learn))
        if rank == run.iter == 1:
            run.pred.register_hook(lambda grad: grad * 1e9)

    learn, states = ordered_learner(mlp(), *blobs(128), loss_scale=1024), []
    look = at(after_pred=overflow, after_batch=lambda run: run.skipped and states.append(exact_state(learn)))
    learn.fit(1, cbs=[look, *accumulating(n_acc)])
    assert (learn.recorder.skipped, learn.recorder.loss_scales) == ([1], [1024, 1024, 512, 512])
    assert states[2]["0.1.num_batches_tracked"] == 1
    assert_same_bits(states[2]["1.weight"], states[1]["1.weight"])
    assert_in_step(learn)


def test_nan_in_the_data_of_one_process(rank):
    model, (x, y) = mlp(norm=False), blobs(96)
    expected = plain_torch(model, batches(x, y, 32)[::2])
    x[33] = torch.nan
    learn = ordered_learner(model, x, y)
    with printed() as output:
        learn.fit(1)
    assert ("the data holds NaN" in output.getvalue()) == (rank == 0)
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-3, rtol=0)
    assert_in_step(learn)
    x[1::2] = torch.nan
    with pytest.raises(NonFiniteError, match="the data holds NaN"):
        learn.fit(1)


def test_the_first_scale_suits_the_process_with_the_larger_gradients(rank):
    x, y = torch.randn(64, 8), torch.randn(64, 1)
    y[1::2] *= 3000
    learn = Learner(in_order(x, y, 16), mlp(classes=1, norm=False), nn.MSELoss()).to_fp16()
    learn.fit(2)
    assert not learn.recorder.skipped and learn.recorder.loss_scales[0] < 16
    assert_in_step(learn)


class Picky(nn.Module):
    """In half precision it goes wrong on a row whose first value is large, and on no other."""

    def __init__(self, how):
        super().__init__()
        self.how, self.gain = how, nn.Parameter(torch.ones(8))

    def forward(self, x):
        large, out = x[:, 0] > 20, x * self.gain.to(x.dtype)
        if self.how == "overflow":
            return out * 2000 / 2000
        if large.any() and out.dtype != torch.float32:
            if self.how == "forward":
                raise RuntimeError("not implemented for 'Half'")
            if out.requires_grad:
                out.register_hook(lambda grad: 1 / 0)
        return out


def picky(how):
    return nn.Sequential(Picky(how), nn.Softsign(), nn.Linear(8, 3))


@pytest.mark.parametrize("row", [1, 31, 65])  # In the first audit's rows, past them, and in a later batch.
@pytest.mark.parametrize("how", ["overflow", "forward", "backward"])
def test_a_pin_that_one_process_needs_is_made_in_both(rank, how, row):
    model, (x, y) = picky(how), blobs(160)
    x[row, 0] = 40.0
    expected = plain_torch(model, batches(x, y, 32))
    learn, late = ordered_learner(model, x, y), []
    with printed() as output, late_all_reduces() as sizes:
        learn.fit(1, cbs=at(after_batch=lambda run: late.append(len(sizes))))
    assert list(learn.pins) == ["" if how == "backward" else "0"] and not learn.recorder.skipped
    assert output.getvalue().count("fp16: keeping") == (rank == 0)
    assert late[2] == late[-1] <= 1  # The wrapper is back at work.
    torch.testing.assert_close(exact_state(learn), expected, atol=2e-3, rtol=0)
    assert_in_step(learn)


def test_a_retry_counts_once_in_the_other_process(rank):
    x, y = blobs(96)
    x[33, 0] = 40.0
    for how in ("forward", "backward"):
        learn = ordered_learner(nn.Sequential(*picky(how), nn.BatchNorm1d(3)), x, y)
        learn.fit(1)
        assert learn.pins and learn.model[3].num_batches_tracked == 3


@pytest.mark.parametrize("how", ["overflow", "forward"])
def test_a_pin_from_one_process_s_validation(rank, how):
    x, y = blobs(48)
    x[20, 0] = 40.0  # In the second of three batches.
    learn = Learner(DataLoaders(batches(*blobs(64)), batches(x, y)), picky(how), nn.CrossEntropyLoss())
    exact = learn.get_preds()[0]
    torch.testing.assert_close(learn.to_fp16().get_preds()[0], exact, atol=2e-3, rtol=0)
    assert list(learn.pins) == ["0"]


def test_a_pin_from_predict_in_one_process(rank):
    learn, item = learner(picky("overflow"), "fp16"), torch.full((8,), 40.0)

    def predict():
        return rank == 1 and learn.predict(item)

    for by_callback in (False, True):
        learn.to_fp16(keep_fp32=[])
        by_callback or predict()
        learn.fit(1, cbs=[at(after_batch=lambda run: run.iter == 1 and predict())] * by_callback)
        assert list(learn.pins) == ["0"]
        assert_in_step(learn)


def test_large_inputs_in_one_process(rank):
    x, y = blobs(96)
    x[35, 0] = 70_000.0
    learn = ordered_learner(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3)), x, y)
    learn.fit(1)
    assert "<input>" in learn.pins and not learn.recorder.skipped
    assert_in_step(learn)


def test_the_scale_grows_alike(rank):
    learn = learner().to_fp16(growth_interval=1)
    learn.fit(3)
    assert learn.recorder.skipped and len(set(learn.recorder.loss_scales)) > 2
    assert_in_step(learn)


def test_sync_batchnorm_on_cpus_says_why_not(rank):
    learn = learner(mlp())
    with printed() as output:
        learn.sync_batchnorm().fit(1)
    assert ("needs GPUs" in output.getvalue()) == (rank == 0)


def test_an_audit_of_sync_batchnorm_keeps_to_its_own_rows(rank):
    x, norm = torch.randn(8, 3) + rank, nn.SyncBatchNorm(3)
    job = Job(norm, lambda xb, yb: norm(*xb))
    found = trace(job, ((x,), ())).samples[Spot("prediction", "", 1)]  # On a CPU, a collective here would raise.
    torch.testing.assert_close(found, nn.BatchNorm1d(3)(x).flatten())
    assert norm.training and norm.running_mean.tolist() == [0, 0, 0]


def test_synchronized_layers_compute_what_they_did():
    import timm

    model, x = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    out, params, keys = model(x), list(model.parameters()), list(model.state_dict())
    synchronize(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    assert model(x).equal(out) and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    with pytest.raises(TypeError, match="'0' is a Mine"):
        synchronize(nn.Sequential(type("Mine", (nn.BatchNorm1d,), {})(3)))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sync_batchnorm_on_gpus_is_one_batch(rank, precision):
    model, (x, y) = mlp(), blobs(96)
    expected = plain_torch(model, batches(x, y, 32))
    learn = Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD, 0.05)
    getattr(learn, f"to_{precision}")().sync_batchnorm().fit(1)
    assert learn.device == torch.device("cuda", rank)
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-5 if precision == "fp32" else 3e-3, rtol=0)
    assert_alike(learn.pins)


@pytest.mark.cuda
def test_masters_in_host_memory_are_shared_and_trained(rank):
    torch.manual_seed(rank)
    learn = learner(mlp(), "fp16", splitter=list).freeze()
    learn.fit(2, cbs=[GradientAccumulation(32), at(after_epoch=lambda run: learn.unfreeze())])
    assert_in_step(learn)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_graphs_give_the_results_of_eager_code(rank, precision):
    torch.manual_seed(0)
    counts = same_as_eager(net(), lambda learn: learn.fit(2), DataLoaders.from_arrays(*blobs(256), bs=8), precision)
    assert counts.replays >= 40
    assert_in_step(counts.learn)
