"""torch_geometric's loaders, against a loop in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, Normalize, accuracy, load_learner
from learnkit.callbacks import Checkpoint
from tests.helpers import exact_state, switch

pytest.importorskip("torch_geometric")
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def graphs(by_node=False):
    sizes = [4 + i % 5 for i in range(30)]
    labels = [torch.full((n if by_node else 1,), i % 3) for i, n in enumerate(sizes)]
    return [Data(torch.randn(n, 4) + y[0], torch.randint(n, (2, 9)), y=y) for n, y in zip(sizes, labels, strict=True)]


class Net(nn.Module):
    def __init__(self, by_node=False):
        super().__init__()
        self.conv, self.head, self.by_node = GCNConv(4, 8), nn.Linear(8, 3), by_node

    def forward(self, data):
        data.x = self.conv(data.x, data.edge_index).tanh()
        return self.head(data.x if self.by_node else global_mean_pool(data.x, data.batch))


class WithOwnLoss(Net):
    def forward(self, data):
        return F.cross_entropy(super().forward(data), data.y)


def by_hand(model, loader, loss_of):
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for batch in [*loader, *loader]:
        opt.zero_grad()
        loss_of(model(batch), batch).backward()
        opt.step()
    return model


def assert_trained_alike(learn, reference):
    tolerance = 1e-5 if learn.precision == "fp32" else 2e-3
    torch.testing.assert_close(exact_state(learn), reference.state_dict(), atol=tolerance, rtol=0, check_device=False)


@PRECISIONS
@pytest.mark.parametrize("by_node", [False, True])
def test_it_trains_as_plain_torch_does(by_node, precision, device):
    data, model = graphs(by_node), Net(by_node)
    loader = DataLoader(data, 8)
    reference = by_hand(copy.deepcopy(model), loader, lambda pred, batch: F.cross_entropy(pred, batch.y))
    learn = Learner(DataLoaders(loader, loader), model, opt_func=torch.optim.SGD, metrics=accuracy, device=device)
    switch(learn, precision).fit(2, 0.1)
    assert_trained_alike(learn, reference)
    assert not learn.pins
    whole = next(iter(DataLoader(data, 30)))
    logits, (probs, y) = reference(whole), learn.get_preds(DataLoader(data, 7, shuffle=True, drop_last=True))
    torch.testing.assert_close((probs, y), (logits.softmax(1), whole.y), atol=2e-3, rtol=0)
    assert learn.validate()["valid_loss"] == pytest.approx(F.cross_entropy(logits, y).item(), abs=2e-3)


@PRECISIONS
def test_a_model_that_returns_its_loss(precision):
    loader, model = DataLoader(graphs(), 8), WithOwnLoss()
    reference = by_hand(copy.deepcopy(model), loader, lambda loss, batch: loss)
    learn = switch(Learner(DataLoaders(loader), model, opt_func=torch.optim.SGD), precision)
    learn.fit(2, 0.1)
    assert_trained_alike(learn, reference)


def test_the_labels_of_held_out_nodes_are_not_trained_on():
    graph = Data(torch.randn(30, 4), torch.randint(30, (2, 90)), y=torch.arange(30) % 3)
    graph.train_mask = kept = torch.arange(30) < 20
    loader, model = DataLoader([graph]), Net(by_node=True)
    reference = by_hand(copy.deepcopy(model), loader, lambda pred, batch: F.cross_entropy(pred[kept], batch.y[kept]))
    with pytest.raises(ValueError, match="only some nodes"):
        Learner(DataLoaders(loader), model, nn.CrossEntropyLoss()).fit(1)
    dls = DataLoaders(loader, n_inp=1)
    dls.train.add_tfm(lambda b: (b[0], b[0].y.where(b[0].train_mask, -100)))
    learn = Learner(dls, model, opt_func=torch.optim.SGD)
    learn.fit(2, 0.1)
    assert_trained_alike(learn, reference)


@PRECISIONS
def test_the_other_methods_take_graphs(precision):
    data = graphs()
    dls = DataLoaders(DataLoader(data, 8, shuffle=True), DataLoader(data, 8), vocab=["a", "b", "c"])
    learn = switch(Learner(dls, Net()), precision)
    assert learn.lr_find(num_it=20, show_plot=False).valley > 0
    learn.fit(1, cbs=Checkpoint("run.pth"))
    probs = learn.get_preds()[0]
    assert learn.summary().layers and learn.show_results(4).axes and len(learn.predict_df()) == 30
    unlabelled = DataLoader([Data(graph.x, graph.edge_index) for graph in data], 8)
    with pytest.warns(UserWarning, match="collate_fn"):
        served = load_learner(learn.export(), Net())
    torch.testing.assert_close(served.get_preds(unlabelled), (probs, None), atol=2e-3, rtol=0)
    torch.testing.assert_close(served.get_preds(DataLoader(data, 8))[0], probs, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="give get_preds a torch DataLoader"):
        learn.predict(data[0])


def test_normalize_refuses_a_graph():
    dls = DataLoaders(DataLoader(graphs(), 8), normalize=Normalize(1.0, 2.0))
    with pytest.raises(ValueError, match="cannot reach a graph's features"):
        Learner(dls, Net()).fit(1)
