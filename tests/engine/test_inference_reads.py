"""Validation and prediction wait for a GPU once a batch, and give what they would with a read for everything."""

import pickle
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from learnkit import DataLoaders, F1Score, Learner, RocAuc, accuracy
from learnkit._utils import to_host
from learnkit._utils.tree import map_tensors
from learnkit.engine.linear_probe import solve
from tests.helpers import assert_same_bits, at, batches, blobs, mlp, relative, switch


class Reads(TorchFunctionMode):
    """Counts the calls that bring values from a GPU to the host."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "equal", "cpu", "to"):
            self.count += args[0].is_cuda and (name not in ("cpu", "to") or result.is_cpu)
        return result


def share_right(pred, y):
    return (pred.argmax(1) == y).float().mean()


def image_learner(precision, n_batches):
    x, y = torch.rand(4 * n_batches, 1, 4, 4), torch.arange(4 * n_batches) % 3
    x[::4] = 0  # A row of zeros has no size, and is no reason for an audit.
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    dls = DataLoaders(batches(x, y, 4)[:2], batches(x, y, 4), vocab=["a", "b", "c"])
    return switch(Learner(dls, model, metrics=[accuracy, F1Score, RocAuc, share_right]), precision)


CALLS = {
    "validate": (lambda learn: learn.validate(), 1),
    "fit": (lambda learn: learn.fit(1), 1),
    "get_preds": (lambda learn: learn.get_preds(), 1),
    "tta": (lambda learn: learn.tta(flips="horizontal"), 2),
    "predict_df": (lambda learn: learn.predict_df(), 1),
}


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 0), ("fp16", 1)])
@pytest.mark.parametrize("name", CALLS)
def test_each_further_batch_adds_at_most_one_read(name, precision, allowed):
    (call, passes), stats = CALLS[name], getattr(sys.modules.get("stand_in_gpu"), "stats", Counter())

    def reads(n_batches):
        torch.manual_seed(0)
        learn = image_learner(precision, n_batches)
        before = stats["reads"]  # A simulated GPU also counts the reads inside torch's own ops.
        with Reads() as seen:
            call(learn)
        return max(seen.count, stats["reads"] - before)

    assert reads(10) - reads(4) == 6 * passes * allowed


@pytest.mark.cuda
def test_a_small_head_is_solved_with_a_few_reads_for_each_pass_over_its_features():
    (x, y), passes = blobs(), []

    def loss(pred):
        passes.append(pred.device.type)
        return nn.functional.cross_entropy(pred, y.to(pred.device))

    features = x.cuda()
    with Reads() as seen:
        found = solve(features, 3, loss)
    assert set(passes) == {"cuda"} and seen.count <= len(passes) + 1
    torch.testing.assert_close(found, solve(x, 3, loss), check_device=False, atol=0.02, rtol=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("most_waiting", [1, 3000, 2**24])
def test_predictions_that_wait_on_the_device_are_copies_and_in_order(most_waiting, monkeypatch):
    class Refills(nn.Linear):
        def forward(self, x):
            return output[: len(x)].copy_(super().forward(x))

    monkeypatch.setattr(to_host, "MOST_WAITING", most_waiting)
    (x, y), model, output = blobs(30), Refills(8, 3), torch.empty(4, 3, device="cuda")
    expected = nn.functional.linear(x, model.weight, model.bias).detach()
    learn = Learner(DataLoaders(*[batches(x, y, 4)] * 2), model, nn.CrossEntropyLoss(), metrics=share_right)
    torch.testing.assert_close(learn.get_preds(), (expected.softmax(1), y))
    assert learn.validate()["share_right"] == pytest.approx(float(share_right(expected, y)))


@pytest.mark.cuda
def test_large_predictions_do_not_pile_up_on_the_device(monkeypatch):
    monkeypatch.setattr(to_host, "MOST_WAITING", 2**16)
    in_use, data = [], batches(*blobs(320))
    learn = Learner(DataLoaders(data, data), nn.Linear(8, 512), nn.CrossEntropyLoss(), cuda_graphs=False)
    learn.get_preds(cbs=at(before_batch=lambda run: in_use.append(torch.cuda.memory_allocated())))
    assert max(in_use[1:]) - min(in_use[1:]) <= 2**16


def test_a_tree_comes_to_the_host_as_it_is(device):
    big, small = torch.randn(2**20 + 1), torch.randn(2, 3, 4)
    tree = {"a": (small.transpose(0, 2), torch.tensor(7), "text"), "b": [small > 0, torch.empty(0, 3), big, big[:999]]}
    found = to_host.to_host(map_tensors(lambda t: t.to(device), tree))
    assert found["a"][2] == "text" and found["b"][2].is_cpu
    assert_same_bits((found["a"][:2], found["b"]), (tree["a"][:2], tree["b"]))
    assert len(pickle.dumps(found["a"][0])) < 1000  # Ranks send these to each other.


class Variance(nn.Module):
    """In fp16, the squares of large inputs overflow, and the output is a finite 0."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x *= 4
        return x / (x * x).mean(1, keepdim=True).sqrt()


@pytest.mark.parametrize("first_size", [1, 3000])
def test_a_batch_of_a_new_size_is_audited_after_its_pass_and_run_again(first_size, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Linear(8, 8, bias=False), Variance()

        def forward(self, x):
            x /= first_size  # The model writes to its input.
            return self.norm(self.embed(x))

    x, model = torch.randn(20, 8) * first_size, Net()
    x[12:16] *= 300
    with torch.no_grad():
        expected = model(x.clone())
    data = [(part.clone(), part[:, :1]) for part in x.split(4)]
    learn = Learner(DataLoaders(data, data), model, nn.MSELoss(), device=device).to_fp16()
    assert relative(learn.get_preds()[0], expected) < 2e-3
    assert set(learn.pins) - {"<input>"} and model.norm.calls == 1 + len(data)


@pytest.mark.cuda
def test_predict_is_guarded_again_once_the_model_has_a_new_kind_of_layer():
    class LooksUp(nn.Module):
        def forward(self, x):
            return x[:, x[0].long()]

    learn = Learner(DataLoaders.from_arrays(*blobs()), mlp().eval())
    learn.predict(torch.zeros(8))
    learn.model.insert(0, LooksUp()).eval()
    with pytest.raises(ValueError, match="index 99"):
        learn.predict(torch.full((8,), 99.0))
    assert torch.ones(1, device="cuda").item() == 1
