"""`summary` and `show_results` where a batch cannot be cut, or an output is not laid out as its target is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, Picture
from tests.any_batch import BOTH, close, texts
from tests.helpers import switch


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(7, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 7)
        self.state = None

    def forward(self, ids):
        hidden, state = self.lstm(self.embed(ids), self.state)
        self.state = tuple(t.detach() for t in state)
        return self.out(hidden)


@BOTH
def test_an_lstm_that_carries_its_state(precision):
    ids = torch.randint(7, (80, 6))
    learn = switch(Learner(DataLoaders.from_arrays(ids[:, :-1], ids[:, 1:], bs=16), Stateful()), precision)
    learn.fit(1)
    state = learn.model.state
    assert learn.summary().layers[-1]["output"] == "16×5×7"
    assert learn.model.state is state
    assert "prediction" in texts(learn.show_results(3))
    learn.model.state = tuple(t[:, :5] for t in state)
    for verb in learn.summary, learn.show_results:
        with pytest.raises(RuntimeError, match=r"If `state` is state .* Reset it"):
            verb()


class Graph:
    def __init__(self, x, edges):
        self.x, self.edges = x, edges

    def to(self, device):
        return Graph(self.x.to(device), self.edges.to(device))


class GraphNet(nn.Linear):
    def forward(self, x, edges=None, graph_of_node=None):
        x, edges = (x.x, x.edges) if edges is None else (x, edges)
        hidden = super().forward(x)
        nodes = hidden.index_add(0, edges[1], hidden[edges[0]])
        return nodes if graph_of_node is None else nodes.new_zeros(120, 3).index_add(0, graph_of_node, nodes)


NODES, EDGES, LABELS = torch.randn(240, 4), torch.randint(240, (2, 500)), torch.arange(240) % 3
GRAPHS = {
    "nodes": (NODES, EDGES, LABELS),
    "graphs": (NODES, EDGES, torch.arange(240) // 2, LABELS[:120]),
    "an object": (Graph(NODES, EDGES), LABELS),
}


@BOTH
@pytest.mark.parametrize("form", GRAPHS)
def test_a_graph_model(form, precision):
    batch = GRAPHS[form]
    learn = switch(Learner(DataLoaders([batch], [batch], vocab=list("abc")), GraphNet(4, 3)), precision)
    learn.fit(1)
    assert learn.summary().layers[0]["output"] == f"{len(batch[-1])}×3"
    top, index = learn.get_preds()[0][3].max(0)
    assert any(text.endswith(f"{'abc'[index]} ({top:.2f})") for text in texts(learn.show_results(4)))
    assert "target" in texts(learn.dls.show_batch(4))


class VAE(nn.Module):
    def __init__(self, own_loss=False):
        super().__init__()
        self.encode, self.decode, self.own_loss = nn.Linear(64, 8), nn.Linear(4, 64), own_loss

    def forward(self, x):
        mean, log_var = self.encode(x.flatten(1)).chunk(2, 1)
        made = self.decode(mean + self.training * torch.randn_like(mean) * (log_var / 2).exp()).sigmoid()
        return {"made": made, **elbo((made, mean, log_var), x)} if self.own_loss else (made, mean, log_var)


def elbo(pred, x):
    made, mean, log_var = pred
    return {"error": F.mse_loss(made, x.flatten(1)), "kl": (mean.square() + log_var.exp() - log_var - 1).mean() / 200}


IMAGES = torch.rand(20, 1, 8, 8)
VAES = {
    "images": lambda: Learner(DataLoaders.from_arrays(IMAGES, IMAGES), VAE(), elbo),
    "flat": lambda: Learner(DataLoaders.from_arrays(*[IMAGES.flatten(1)] * 2, target=Picture()), VAE(), elbo),
    "no target": lambda: Learner(DataLoaders.from_arrays(IMAGES), VAE(own_loss=True)),
}


@BOTH
@pytest.mark.parametrize("form", VAES)
def test_a_vae_with_flat_output_is_drawn_as_images(form, precision):
    learn = switch(VAES[form](), precision)
    learn.fit(1)
    assert learn.summary().layers
    last = learn.show_results(1).axes[-1]
    assert last.get_title().startswith("prediction")
    made = learn.get_preds(act=lambda out: out["made"] if form == "no target" else out[0])[0][0]
    close(torch.tensor(last.images[0].get_array().data)[..., 0], made.view(8, 8))
