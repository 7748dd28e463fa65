"""Models whose rows refer to each other, or whose inputs have a limited range, through every verb of the Learner.

Sliced rows, invented inputs or invented weights would give these a bad index, which on CUDA ends the context.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, load_learner
from learnkit.callbacks import Checkpoint
from tests.helpers import exact_state, relative
from tests.precision.hard_models import Code, lin

N, D, LR = 12, 8, 0.05


def rows():
    return torch.randn(N, D)


def amounts():
    return torch.randn(N, 3)


def months():
    return torch.arange(1, N + 1)[torch.randperm(N)]


@dataclass
class Case:
    model: Callable
    batch: Callable  # The inputs, and last the target.
    loss: Callable = F.mse_loss


def two_layers(f, n_out=3, buffers=dict):
    return lambda: Code(f, buffers(), a=lin(D, D), b=lin(D, n_out))


def lookup(f, size):
    return lambda: Code(f, table=nn.Embedding(size, D), b=lin(D, 3))


def sum_of_neighbours(m, x, edges=None):
    h, (source, target) = m.a(x), m.edges if edges is None else edges
    return m.b(torch.zeros_like(h).index_add(0, target, h[source]).tanh())


def mean_of_each_graph(m, x, graph):
    h = m.a(x)
    totals = torch.zeros_like(h).scatter_add(0, graph[:, None].expand_as(h), h)
    return m.b(h + totals.index_select(0, graph) / 4)


def similarities(m, x, other):
    return m.a(x) @ m.b(other).T / 4


def triplet_loss(pred, partners):
    return (pred - pred[partners]).square().mean() + F.softplus(-pred).mean()


def pointer(m, x, places):
    return m.b(m.a(x).gather(1, places[:, None, None].expand(-1, 1, D))[:, 0])


def detector(m, x):
    kept = x[x[:, 0] > 0]
    return m.b(m.a(x) + m.a(kept[kept[:, 0].topk(4).indices]).mean(0))


def candidates():
    x = rows()
    x[:, 0] = torch.linspace(-1, 1, N)[torch.randperm(N)]
    return x


def bags():
    return torch.randint(20, (30,)), torch.arange(0, 2 * N, 2)


def stored_order(m, x):
    """The order is a parameter, so invented weights would be invalid indices."""
    return m.b(m.a(x)[:, m.order])


def with_order():
    return Code(stored_order, a=lin(D, D), b=lin(D, 3), order=nn.Parameter(torch.randperm(D), requires_grad=False))


CASES = {
    "graph, edges in the batch": Case(
        two_layers(sum_of_neighbours), lambda: (rows(), torch.randint(N, (2, 30)), amounts())
    ),
    "graph, as many edges as nodes": Case(
        two_layers(lambda m, x, edges: sum_of_neighbours(m, x, edges.T)),
        lambda: (rows(), torch.randint(N, (N, 2)), amounts()),
    ),
    "graph, edges in a buffer": Case(
        two_layers(sum_of_neighbours, buffers=lambda: {"edges": torch.randint(N, (2, 30))}), lambda: (rows(), amounts())
    ),
    "several graphs in a batch": Case(
        two_layers(mean_of_each_graph), lambda: (rows(), (torch.arange(N) // 4 * 4 + 3), amounts())
    ),
    "tree of parent rows": Case(
        two_layers(lambda m, x, parent: m.b(m.a(x) + m.a(x)[parent])), lambda: (rows(), months() - 1, amounts())
    ),
    "in-batch labels": Case(
        two_layers(similarities, D), lambda: (rows(), rows(), torch.arange(N).flip(0)), F.cross_entropy
    ),
    "partners chosen by the loss": Case(lambda: lin(D, 3), lambda: (rows(), months() - 1), triplet_loss),
    "months as integers": Case(lookup(lambda m, x: m.b(m.table(x - 1)), 12), lambda: (months(), amounts())),
    "months as floats": Case(
        lookup(lambda m, x: m.b(m.table(x[:, 0].long() - 1)), 12), lambda: (months()[:, None].float(), amounts())
    ),
    "years": Case(
        lookup(lambda m, x: m.b(m.table(x[:, 0].long() - 2041)), 12),
        lambda: (2040.0 + months()[:, None], amounts()),
    ),
    "buckets of a fraction": Case(
        lookup(lambda m, x: m.b(m.table((x[:, 0] * N).long())), N),
        lambda: (months()[:, None] / N - 1e-4, amounts()),
    ),
    "one-hot weekdays": Case(
        lambda: Code(lambda m, x: m.b(F.one_hot(x - 1, 7).float()), b=lin(7, 3)),
        lambda: (months() % 7 + 1, amounts()),
    ),
    "sigmoid and BCELoss": Case(
        lambda: nn.Sequential(lin(D, 3), nn.Sigmoid()), lambda: (rows(), torch.rand(N, 3)), nn.BCELoss()
    ),
    "probabilities as inputs": Case(
        two_layers(lambda m, x, p: m.b(m.a(x) * torch.bernoulli(p))),
        lambda: (rows(), (rows() > 0).float(), amounts()),
    ),
    "sampled from weights": Case(
        lookup(lambda m, p: m.b(m.table(p.multinomial(1)[:, 0])), N),
        lambda: (F.one_hot(months() - 1).float(), amounts()),
    ),
    "pointer": Case(two_layers(pointer), lambda: (torch.randn(N, 5, D), torch.randint(5, (N,)), amounts())),
    "last step by length": Case(
        two_layers(lambda m, x, lengths: pointer(m, x, lengths - 1)),
        lambda: (torch.randn(N, 5, D), torch.randint(1, 6, (N,)), amounts()),
    ),
    "topk detector": Case(two_layers(detector), lambda: (candidates(), amounts())),
    "embedding bags": Case(
        lambda: Code(lambda m, offsets, ids: m.b(m.bag(ids, offsets)), bag=nn.EmbeddingBag(20, D), b=lin(D, 3)),
        lambda: (*bags()[::-1], amounts()),
    ),
    "indices in a parameter": Case(with_order, lambda: (rows(), amounts())),
}


def plain_torch(model, data, loss_func):
    """Two epochs of SGD in fp32, on the CPU. Returns the losses."""
    opt, losses = torch.optim.SGD(model.parameters(), LR), []
    for *xs, y in data * 2:
        loss = loss_func(model(*xs), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", CASES)
def test_every_verb_matches_plain_fp32_torch(name, device):
    case = CASES[name]
    model, data = case.model(), [case.batch() for _ in range(2)]
    truth, fresh = copy.deepcopy(model), copy.deepcopy(model)
    losses = plain_torch(truth, data, case.loss)
    expected = torch.cat([truth(*xs) for *xs, _ in data]).detach()

    def learner(model):
        return Learner(DataLoaders(data, data), model, case.loss, torch.optim.SGD, wd=0.0, device=device).to_fp16()

    learn = learner(model)
    learn.lr_find(1e-4, 1e-1, num_it=5, show_plot=False)
    assert len(learn.summary().layers) >= 1
    learn.fit(2, LR, cbs=Checkpoint("run.pth", every=3))
    assert learn.recorder.losses == pytest.approx(losses, rel=0.005)
    torch.testing.assert_close(exact_state(learn), dict(truth.state_dict()), atol=2e-3, rtol=0)
    assert relative(learn.get_preds(act=lambda pred: pred)[0], expected) < 0.005

    resumed = learner(copy.deepcopy(fresh))
    resumed.fit(2, LR, cbs=Checkpoint("run.pth", every=3))
    torch.testing.assert_close(exact_state(resumed), exact_state(learn), atol=0, rtol=0)

    loaded = load_learner(learn.export(), model=fresh, device=device)
    assert relative(loaded.get_preds(data, act=lambda pred: pred)[0], expected) < 0.005
