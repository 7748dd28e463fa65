"""Interpretation takes rows out of their batch. Where those refer to each other, it raises and the GPU stays usable."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Interpretation, Learner

X, Y, EDGES = torch.randn(12, 4), torch.arange(12) % 3, torch.arange(24).view(2, 12) % 12


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("edges", EDGES.clone())

    def forward(self, x):
        return super().forward(x.index_add(0, self.edges[1], x[self.edges[0]]))


class GraphWithLoss(Graph):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


class PairLookup(nn.Embedding):
    """Each row's two columns add up to a valid index."""

    def forward(self, pairs):
        return super().forward(pairs.sum(1))


def in_batch_loss(embeddings, partner):
    return F.cross_entropy(embeddings @ embeddings.T, partner)


PAIRS = torch.stack([torch.arange(12), 11 - torch.arange(12)], 1)
CASES = {
    "loss": (lambda: nn.Linear(4, 3), in_batch_loss, X, torch.arange(12), Interpretation),
    "model's loss": (GraphWithLoss, None, X, Y, Interpretation),
    "plot": (Graph, None, X, Y, lambda learn: Interpretation(learn).plot_top_losses(2)),
    "importance": (lambda: PairLookup(12, 3), None, PAIRS, Y, lambda learn: Interpretation(learn).plot_importance()),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", CASES)
def test_the_error_explains_itself_and_the_learner_still_works(case, precision, device):
    make_model, loss_func, x, y, interpret = CASES[case]
    data = torch.utils.data.TensorDataset(x, y)
    learn = Learner(DataLoaders.from_dsets(data, data, bs=12, shuffle=False), make_model(), loss_func, device=device)
    before = getattr(learn, f"to_{precision}")().validate()
    with pytest.raises((IndexError, ValueError) if device.type == "cpu" else ValueError, match="refer to each other"):
        interpret(learn)
    assert learn.validate() == before and not learn.pins


def test_a_graph_has_a_loss_for_each_node(device):
    learn = Learner(DataLoaders([(X, Y)], [(X, Y)]), Graph(), device=device)
    expected = F.cross_entropy(learn.model(X.to(device)).cpu(), Y, reduction="none")
    torch.testing.assert_close(Interpretation(learn).losses, expected)
