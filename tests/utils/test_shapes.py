"""A column of predictions meets flat targets row by row, in any elementwise op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.metrics import Scorer

OPS = {
    **{name: getattr(torch, name) for name in ("subtract", "hypot", "true_divide", "logaddexp", "atan2", "fmax")},
    **{name: getattr(torch, name) for name in ("dist", "isclose", "copysign", "remainder", "floor_divide")},
    "method": lambda p, y: y.multiply(other=p),
    "in place": lambda p, y: (p * 1).subtract_(y),
    "clamp": lambda p, y: p.clamp(min=y),
    "lerp": lambda p, y: torch.lerp(p, y, 0.25),
    "mask": lambda p, y: p.masked_fill(y > 1, 0),
    "select": lambda p, y: p.masked_select(y > 1),
    "cosine": lambda p, y: F.cosine_similarity(p, y, dim=0),
    "huber": lambda p, y: F.huber_loss(p, y),
    "bce": lambda p, y: F.binary_cross_entropy_with_logits(p, y / 2),
    "log_prob": lambda p, y: torch.distributions.Normal(p, 1.0).log_prob(y),
}
AS_WRITTEN = {
    "matmul": lambda p, y: y @ p,
    "view_as": lambda p, y: p.view_as(y)[:, None] * y[None],
    "index_select": lambda p, y: p.index_select(0, y.argsort()).cumsum(0),
    "column_stack": lambda p, y: torch.column_stack([p, y]).prod(1),
}


def problem():
    x, model = torch.randn(9, 4), nn.Linear(4, 1)
    return x, torch.rand(9) + 0.5, model, model(x).detach()


def as_loss(op):
    return lambda pred, y: op(pred, y).float().square().sum()


def valid_loss(x, y, model, loss, device="cpu"):
    return Learner(DataLoaders([(x, y)], [(x, y)]), model, loss, device=device).validate()["valid_loss"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", OPS)
def test_any_elementwise_op_pairs_the_rows(name, device):
    (x, y, model, pred), loss = problem(), as_loss(OPS[name])
    expected = pytest.approx(loss(pred[:, 0], y).item(), rel=1e-5)
    assert valid_loss(x, y, model, loss, device) == expected
    scorer = Scorer({"f": loss})
    scorer.update(pred, y)
    assert scorer.result() == {"f": expected}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_other_ops_get_the_shapes_as_they_are(name):
    (x, y, model, pred), loss = problem(), as_loss(AS_WRITTEN[name])
    assert valid_loss(x, y, model, loss) == pytest.approx(loss(pred, y).item(), rel=1e-5)


def test_a_random_op_draws_what_it_would_on_paired_rows():
    (x, y, model, pred), loss = problem(), as_loss(torch.normal)
    torch.manual_seed(1)
    expected = loss(pred[:, 0], y).item()
    torch.manual_seed(1)
    assert valid_loss(x, y, model, loss) == pytest.approx(expected)
