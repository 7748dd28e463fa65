"""`AssertGuard` keeps values that would trip a device-side assert away from the kernels."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit._utils.asserts import AssertGuard, NonFiniteProbabilityError, OutOfRangeError
from learnkit._utils.host_copies import note_host_copy

pytestmark = pytest.mark.cuda


def assigned(x, i):
    y = x * 1
    y[:, i] = x[:, :3] * 2
    return y


def offsets(x, *values):
    return torch.tensor(values, device=x.device)


# Each takes `x` of shape (3, 5) and three indices, which are valid from 0 to 4.
INDEXED = {
    "subscript": lambda x, i: x.T[i],
    "after a slice": lambda x, i: x[:, i],
    "after an ellipsis": lambda x, i: x[None, ..., i],
    "after a number and None": lambda x, i: x[1, None, i],
    "after a mask": lambda x, i: x.expand(1, 3, 5)[torch.ones(1, 3, dtype=torch.bool, device=x.device), i],
    "beside another": lambda x, i: x[torch.arange(3, device=x.device), i.int()],
    "assignment": assigned,
    "index_put": lambda x, i: x[0].index_put((i,), x[1, :3], accumulate=True),
    "index_select": lambda x, i: torch.index_select(input=x, dim=-1, index=i),
    "index_add_": lambda x, i: (x * 1).index_add_(1, i, x[:, :3]),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :3]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "gather": lambda x, i: x.gather(1, i.expand(3, 3)),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1.0),
    "scatter_add": lambda x, i: torch.scatter_add(x, 1, i[:, None], x[:, :1]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x[:, :1] * 2, "amax"),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[1, :3]),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], dim=1),
    "one_hot": lambda x, i: F.one_hot(i, 5) * x,
    "embedding": lambda x, i: F.embedding(i, x.T),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x.T.contiguous(), offsets(x, 0, 2)),
    "cross_entropy": lambda x, i: nn.CrossEntropyLoss(label_smoothing=0.1)(x, i),
    "cross_entropy of pixels": lambda x, i: F.cross_entropy(x.T[None, :, :, None], i[None, :, None]),
    "cross_entropy of bytes": lambda x, i: F.cross_entropy(x, i.byte()),
    "nll_loss": lambda x, i: F.nll_loss(x, target=i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x, F.pad(i[:, None], (0, 4), value=-1)),
}
if hasattr(F, "linear_cross_entropy"):
    INDEXED["linear_cross_entropy"] = lambda x, i: F.linear_cross_entropy(x[:, :3], x.T, i)

DRAWN = {
    "BCELoss": lambda x, p: nn.BCELoss()(p * x[0, :3].sigmoid().pow(0), x[0, :3].detach().sigmoid()),
    "bernoulli": lambda x, p: torch.bernoulli(p) * x[0, :3],
    "bernoulli_": lambda x, p: torch.full_like(p, math.nan).bernoulli_(p) * x[0, :3],
    "multinomial": lambda x, p: x[0, p.multinomial(1)],
    "poisson": lambda x, p: torch.poisson(p) * x[0, :3],
}


def result_and_gradient(op, values, guard=None):
    torch.manual_seed(0)
    x, values = torch.randn(3, 5).cuda().requires_grad_(), torch.tensor(values).cuda()
    with guard or torch.enable_grad():
        result = op(x, values)
    result.square().sum().backward()
    return result, x.grad


@pytest.mark.parametrize("name", [*INDEXED, *DRAWN])
def test_valid_values_give_the_same_bits(name):
    op, values = (INDEXED[name], [4, 0, 2]) if name in INDEXED else (DRAWN[name], [0.0, 0.3, 1.0])
    guard = AssertGuard()
    torch.testing.assert_close(result_and_gradient(op, values, guard), result_and_gradient(op, values), rtol=0, atol=0)
    assert guard.tripped().is_cuda and guard.tripped().shape == ()
    assert guard.error() is None


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_is_named_and_reaches_no_kernel(name):
    for bad in (5, 200) if "bytes" in name else (5, -6):
        result_and_gradient(INDEXED[name], [1, bad, 2], guard := AssertGuard())
        error = guard.error()
        assert type(error) is OutOfRangeError
        assert f" {bad}, " in str(error) and "to 4" in str(error)


@pytest.mark.parametrize("name", DRAWN)
def test_a_bad_probability_is_named_and_reaches_no_kernel(name):
    for bad in (math.nan, math.inf, -0.25):
        result_and_gradient(DRAWN[name], [0.5, bad, 0.1], guard := AssertGuard())
        assert type(guard.error()) is (OutOfRangeError if math.isfinite(bad) else NonFiniteProbabilityError)
        assert f" {bad}, " in str(guard.error())


@pytest.mark.parametrize(
    ("op", "values", "message"),
    [
        (lambda x, p: x[0, p.multinomial(1)], [0.0, 0.0], "a row whose sum is 0"),
        (lambda x, t: F.binary_cross_entropy(x[0, :2].sigmoid(), t), [0.0, 2.0], "the target 2, "),
        (lambda x, i: F.embedding_bag(i, x, offsets(x, 0, 7)), [0, 1], "the offset 7, but there are only 2"),
        (lambda x, i: F.cross_entropy(x, i, ignore_index=255), [0, 255, -100], "label -100, but the model has 5 out"),
        (lambda x, i: x.index_select(1, i), [-1], "the index -1, "),
    ],
)
def test_other_bad_values(op, values, message):
    result_and_gradient(op, values, guard := AssertGuard())
    assert message in str(guard.error())


@pytest.mark.parametrize(
    ("op", "values"),
    [
        (lambda x, i: F.cross_entropy(x, i), [0, -100, 4]),
        (lambda x, i: nn.NLLLoss(ignore_index=255)(x, i), [0, 255, 4]),
        (lambda x, p: F.cross_entropy(x[0], p), [0.1, 0.2, 0.3, 0.4, 0.0]),
        (lambda x, i: x[:, i], [-5, -1]),
        (lambda x, i: x[i[:0], i[:1]], [9]),
        (lambda x, i: x[i[0], 1:], [2]),
        (lambda x, mask: x[mask, [0, 4]], [True, False, True]),
        (lambda x, i: F.one_hot(i) * x[0, 0], [7, 0]),
    ],
)
def test_what_torch_allows_is_not_flagged(op, values):
    guard = AssertGuard()
    torch.testing.assert_close(result_and_gradient(op, values, guard), result_and_gradient(op, values), rtol=0, atol=0)
    assert guard.error() is None


@pytest.mark.parametrize("index", [[0, 3], range(4), np.array([3]), torch.tensor([3])])
def test_a_bad_index_on_the_host_raises_at_once(index):
    with AssertGuard(), pytest.raises(OutOfRangeError, match="the index 3, "):
        torch.zeros(3, 5, device="cuda")[index]


def test_labels_that_came_from_the_host_are_checked_there():
    good, bad = (note_host_copy(labels.cuda(), labels) for labels in torch.tensor([[0, -100], [0, 5]]))
    with AssertGuard() as guard:
        F.cross_entropy(scores := torch.zeros(2, 5).cuda(), good)
        with pytest.raises(OutOfRangeError, match="the label 5, "):
            F.cross_entropy(scores, bad)
    assert guard.tripped() is None


def test_take_moves_the_record_to_a_new_guard():
    (guard := AssertGuard()).embedding_ids(torch.tensor([7]).cuda(), 7)
    assert "the id 7, " in str(guard.take().error())
    assert guard.take() is None


def test_code_compiles_to_one_graph_under_the_guard():
    def loss(x, labels):
        return F.cross_entropy(x[labels], labels)

    x, labels = torch.randn(3, 5).cuda(), torch.arange(3).cuda()
    with AssertGuard() as guard:
        found = torch.compile(loss, backend="eager", fullgraph=True)(x, labels)
    assert found == loss(x, labels) and guard.error() is None


def test_ops_on_the_cpu_raise_their_own_errors():
    with AssertGuard() as guard, pytest.raises(IndexError):
        F.cross_entropy(torch.zeros(1, 2), torch.tensor([2]))
    assert guard.tripped() is None and guard.error() is None


def test_it_reads_nothing_and_keeps_no_large_tensor():
    x, labels = torch.randn(4096, 5).cuda(), torch.randint(6, (4096,)).cuda()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with AssertGuard() as guard:
            F.cross_entropy(x, labels)
            F.binary_cross_entropy(x, x)
        tripped = guard.tripped()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() - before <= 4096
    assert tripped and "the label 5, " in str(guard.error())
