"""No pass of the audit hands a kernel a bad index or probability, which on CUDA would end the context."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.precision import MixedTraining, pins_of, set_precision
from tests.helpers import relative
from tests.precision.hard_models import Code, lin

N = 16


def graph(edges_in):
    """Each node adds up its neighbours, so a slice of the rows would leave edges that lead nowhere."""

    def forward(m, x, edges=None):
        h, (source, target) = m.a(x), m.edges if edges is None else edges
        return m.b(torch.zeros_like(h).index_add(0, target, h[source]))

    x, edges = torch.randn(N, 8), torch.randint(N, (2, 40))
    model = Code(forward, {"edges": edges} if edges_in == "buffer" else {}, a=lin(8, 8), b=lin(8, 1))
    return model, (x,) if edges_in == "buffer" else (x, edges), F.mse_loss, []


def overflowing():
    """In half, the squares are infinite and their ratio is NaN."""
    ratio = Code(lambda m, h: (h * h) / (h * h + 1))
    return nn.Sequential(lin(8, 8, 1.0), ratio, lin(8, 1)), (torch.rand(N, 8) * 100,)


def nan_into_bce():
    model, xs = overflowing()
    return model.append(nn.Sigmoid()), xs, F.binary_cross_entropy, ["1"]


def nan_into(op):
    model, xs = overflowing()
    return model.append(Code(lambda m, h: h + 0 * op(h.detach().sigmoid()))), xs, F.mse_loss, ["1"]


def rounded_into_embedding():
    """Half rounds 0.9999 to 1, which has no bucket."""
    x = (torch.arange(N)[:, None] % 10 + 0.5) / 10
    x[9] = 0.9999
    model = Code(lambda m, x: m.buckets((x[:, 0] * 10).long()), buckets=nn.Embedding(10, 1))
    return model, (x,), F.mse_loss, ["<input>"]


def detector():
    """Half rounds the first score down to the threshold, so `topk` gets one score fewer. The best one is the last."""

    def forward(m, x):
        scores = m.score(x)[:, 0]
        kept = scores > 0.5
        best = scores[kept].topk(3).indices
        return m.box(x[kept][best]).mean(0).expand(len(x), 1)

    x = torch.linspace(0.5, 2, N)[:, None]
    x[0] = 0.5001
    return Code(forward, score=lin(1, 1, 1.0).requires_grad_(False), box=lin(1, 1, 1.0)), (x,), F.mse_loss, []


CASES = {
    "edges in the batch": lambda: graph("batch"),
    "edges in a buffer": lambda: graph("buffer"),
    "NaN into BCELoss": nan_into_bce,
    "NaN into bernoulli": lambda: nan_into(torch.bernoulli),
    "NaN into multinomial": lambda: nan_into(lambda p: p.multinomial(1)),
    "NaN into gather": lambda: nan_into(lambda p: p.gather(1, (p / 2).long())),
    "rounded into an embedding": rounded_into_embedding,
    "topk over a threshold": detector,
}


def prepare(name, device):
    model, xs, loss_func, pins = CASES[name]()
    y = torch.rand(N, 1)
    truth = copy.deepcopy(model)(*xs).detach()
    data = [(*xs, y)]
    learn = Learner(DataLoaders(data, data), model, loss_func, device=device).to_fp16()
    return learn, [x.to(device) for x in xs], truth, loss_func(truth, y).item(), pins


@pytest.mark.parametrize("name", CASES)
def test_training_matches_fp32(name, device):
    learn, _, _, loss, pins = prepare(name, device)
    learn.fit(1, 0.0)
    assert learn.recorder.losses == pytest.approx([loss], rel=0.005)
    assert (list(learn.pins), learn.recorder.skipped) == (pins, [])


@pytest.mark.parametrize("name", CASES)
def test_inference_matches_fp32(name, device):
    learn, _, truth, _, pins = prepare(name, device)
    assert relative(learn.get_preds(act=lambda pred: pred)[0], truth) < 0.005
    assert list(learn.pins) == pins


@pytest.mark.parametrize("name", CASES)
def test_a_call_by_hand_matches_fp32(name, device):
    learn, xs, truth, _, pins = prepare(name, device)
    assert relative(learn.model(*xs), truth) < 0.005
    assert list(learn.pins) == [name for name in pins if name != "<input>"]  # Such a call's inputs are not rounded.


def test_an_index_that_half_computes_in_a_call_by_hand_is_pinned(device):
    model = Code(lambda m, x: m.buckets((m.a(x)[:, 0] * 10).long()), a=lin(1, 1, 1.0), buckets=nn.Embedding(10, 4))
    x = torch.tensor([[0.25], [0.9999]], device=device)
    truth = model.to(device)(x)
    set_precision(model, "fp16")
    assert relative(model(x), truth) < 0.005
    assert "a" in pins_of(model)


def test_rows_that_were_wrongly_declared_independent_are_audited_together(device):
    model, xs, loss_func, _ = graph("batch")
    data = [(*xs, torch.rand(N, 1))]
    loss = loss_func(model(*xs), data[0][-1]).item()
    learn = Learner(DataLoaders(data), model, loss_func, device=device, independent_rows=True).to_fp16()
    learn.fit(1)
    assert learn.recorder.losses == pytest.approx([loss], rel=0.005)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        lambda learn, x: learn.fit(1),
        lambda learn, x: learn.validate(),
        lambda learn, x: learn.get_preds(),
        lambda learn, x: learn.summary(),
        lambda learn, x: learn.model(x.cuda()),
    ],
    ids=["fit", "validate", "get_preds", "summary", "by hand"],
)
def test_an_index_that_is_bad_in_fp32_too_raises_and_leaves_the_gpu_usable(call):
    months = torch.arange(N) % 12 + 1
    data, model = [(months, torch.rand(N, 1))], Code(lambda m, x: m.months(x * 1), months=nn.Embedding(12, 1))
    learn = Learner(DataLoaders(data, data), model, F.mse_loss, device="cuda").to_fp16()
    with pytest.raises(ValueError, match=r"(?s)the id 12, but its size is 12.*Raised in 'months' \(Embedding\)"):
        call(learn, months)
    assert learn.pins == {}
    assert learn.model(months.cuda() - 1).isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("x", "y", "loss_func", "message"),
    [
        (1.0, torch.arange(N) % 3 + 1, F.cross_entropy, "the label 3, but the model has 3 outputs"),
        (math.nan, torch.rand(N, 3), F.binary_cross_entropy, "the probability nan"),
    ],
)
def test_a_loss_that_would_assert_in_fp32_too_raises_from_the_audit(x, y, loss_func, message):
    model = nn.Sequential(lin(8, 3), nn.Sigmoid()).cuda()
    half = MixedTraining(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=message):
        half.audit(torch.full((N, 8), x).cuda(), y.cuda(), loss_func)
    assert half.audit(torch.ones(N, 8).cuda()) == {}
