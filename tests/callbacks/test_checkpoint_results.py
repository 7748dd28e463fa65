"""A resume runs the saved weights on a real, whole batch, and compares what they give."""

import contextlib
import io
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import CheckpointError, DataLoaders, Learner
from learnkit.callbacks import Checkpoint
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state
from tests.resuming import Break, Crash


class Clamped(nn.Linear):
    def __init__(self, largest):
        super().__init__(8, 1)
        self.clamp = lambda x: x.clamp(max=largest)

    def forward(self, x):
        return self.clamp(super().forward(x))


@pytest.mark.parametrize("stop", [None, 10, 11, 12], ids=["finished", "mid-epoch", "mid-epoch too", "between epochs"])
@pytest.mark.parametrize("custom_step", [False, True])
def test_an_edit_that_only_trained_weights_reach_is_refused_and_changes_nothing(stop, custom_step, device):
    def fit(largest, *cbs):
        x = blobs(32)[0] / 10
        step = (lambda run: run.update(run.compute_loss(run.forward()))) if custom_step else None
        dls, model = DataLoaders(batches(x, 100 + x[:, :1], 8)), Clamped(largest)
        learn = Learner(dls, model, nn.MSELoss(), torch.optim.SGD, lr=0.2, step=step, device=device)
        before, rng_state = exact_state(learn), torch.get_rng_state()
        try:
            learn.fit(4, cbs=[Checkpoint("run.pth", 1), *cbs])
        except CheckpointError:
            assert_same_bits((exact_state(learn), torch.get_rng_state()), (before, rng_state))
            assert not learn.recorder.losses
            raise

    if stop is None:
        fit(1000.0)
    else:
        with pytest.raises(Crash):
            fit(1000.0, Break(stop + 1))
    content = Path("run.pth").read_bytes()
    with pytest.raises(CheckpointError, match="the model computes other values"):
        fit(50.0)
    assert Path("run.pth").read_bytes() == content
    fit(1000.0)


class Graph(nn.Module):
    """Its rows are nodes, and its edges are an input or a buffer."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.register_buffer("edges", ring(12))

    def forward(self, x, edges=None):
        source, target = self.edges if edges is None else edges
        return self.linear(x.index_add(0, target, x[source]))


def ring(n):
    return torch.stack([torch.arange(n), torch.arange(n).roll(1)])


class Months(nn.Embedding):
    def __init__(self):
        super().__init__(12, 3)

    def forward(self, month):
        return super().forward((month - 1).long())


class TimeFirst(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)

    def forward(self, x):
        return super().forward(x.mean(0))


def partner_loss(pred, y):
    return F.mse_loss(pred, pred[y])


X, Y = blobs(12)
MONTHS = torch.arange(1, 13)
UNSLICEABLE = {
    "edges in the batch": (Graph, [(X, ring(12), Y)] * 3, F.cross_entropy),
    "edges in a buffer": (Graph, DataLoader(TensorDataset(X.repeat(3, 1), Y.repeat(3)), 12), F.cross_entropy),
    "integer months": (Months, DataLoader(TensorDataset(MONTHS, Y), 4), F.cross_entropy),
    "float months": (Months, DataLoader(TensorDataset(MONTHS.float(), Y), 4), F.cross_entropy),
    "time first": (TimeFirst, [(X.expand(5, 12, 8), Y)] * 3, F.cross_entropy),
    "labels that are rows": (partial(nn.Linear, 8, 3), [(X, ring(12)[1])] * 3, partner_loss),
}


@pytest.mark.parametrize("kind", UNSLICEABLE)
def test_models_that_need_real_whole_batches_resume_as_plain_torch_trains(kind, device):
    make, data, loss_func = UNSLICEABLE[kind]
    torch.manual_seed(0)
    opt = torch.optim.SGD((plain := make()).parameters(), 0.1)
    for *xb, y in [*data, *data]:
        opt.zero_grad()
        loss_func(plain(*xb), y).backward()
        opt.step()

    def fit(*cbs, edit=None):
        torch.manual_seed(0)
        (model := make()).register_forward_hook(edit or (lambda *args: None))
        learn = Learner(DataLoaders(data), model, loss_func, torch.optim.SGD, lr=0.1, device=device)
        learn.fit(2, cbs=[Checkpoint("run.pth", 2), *cbs])
        return exact_state(learn)

    with pytest.raises(Crash):
        fit(Break(5))
    with pytest.raises(CheckpointError, match="the model computes other values"):
        fit(edit=lambda module, args, output: 2 * output)
    torch.testing.assert_close(fit(), dict(plain.state_dict()))


def test_the_model_and_the_transforms_see_only_whole_batches_of_the_data():
    data, seen = batches(*blobs(24), 8), []
    for _ in range(2):
        (model := nn.Linear(8, 3)).register_forward_pre_hook(lambda _, args: print("model", args[0].sum().item()))
        dls = DataLoaders(data[:2], data[2:])
        dls.train.add_tfm(lambda batch: print("transform", batch[0].sum().item()) or batch)
        with contextlib.redirect_stdout(out := io.StringIO()):
            Learner(dls, model, F.cross_entropy).fit(1, cbs=Checkpoint("run.pth", 1))
        seen += [float(line.split()[1]) for line in out.getvalue().splitlines() if line.startswith(("model", "transf"))]
    assert set(seen) == {x.sum().item() for x, _ in data}


def as_tf32(t):
    """With 10 bits of mantissa, cut off as tensor cores do. The gradient passes through."""
    return t + ((t.detach().view(torch.int32) & ~0x1FFF).view(torch.float32) - t.detach())


@pytest.mark.parametrize("offset", [0.0, 100.0])
def test_a_checkpoint_resumes_where_convolutions_round_to_tf32(offset, device, monkeypatch):
    """With the offset, the loss is tiny beside the outputs, and rounding changes it by far more than 2%."""

    def fit(device, *cbs, weight=1.0):
        torch.manual_seed(0)
        x, model, features = torch.rand(16, 2, 6, 6) + offset, nn.Conv2d(2, 2, 1), torch.randn(4, 2, 3, 3)
        model.load_state_dict(
            {"weight": torch.eye(2).view(2, 2, 1, 1) * (1.0001 if offset else 0.5), "bias": x.new_zeros(2)}
        )

        def perceptual(pred, y):
            return weight * F.mse_loss(F.conv2d(pred, features.to(y.device)), F.conv2d(y, features.to(y.device)))

        learn = Learner(DataLoaders(batches(x, x, 4)), model, perceptual, lr=1e-7, device=device)
        learn.fit(2, cbs=[Checkpoint("run.pth", 1), *cbs])

    with pytest.raises(Crash):
        fit("cpu", Break(3))
    monkeypatch.setattr(F, "conv2d", lambda x, w, *args, conv=F.conv2d: conv(as_tf32(x), as_tf32(w), *args))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    if not offset:
        with pytest.raises(CheckpointError, match="the loss function computes other values"):
            fit(device, weight=1.2)
    steps = []
    fit(device, at(after_step=lambda run: steps.append(run.step)))
    assert steps == [3, 4, 5, 6, 7, 8]


def test_a_pass_that_runs_out_of_memory_is_left_out():
    class Hungry(nn.Linear):
        def forward(self, x):
            if not torch.is_grad_enabled():
                raise torch.OutOfMemoryError
            return super().forward(x)

    def fit(*cbs):
        torch.manual_seed(0)
        (learn := Learner(DataLoaders(batches(*blobs(24), 8)), Hungry(8, 3), F.cross_entropy)).fit(2, cbs=cbs)
        return exact_state(learn)

    with pytest.raises(Crash):
        fit(Checkpoint("run.pth", 1), Break(5))
    assert_same_bits(fit(Checkpoint("run.pth")), fit())
