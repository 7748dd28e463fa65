"""Models that cannot take made-up inputs or a part of a batch. On a GPU, either would trip a device-side assert."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, load_learner
from tests.export.models import VOCAB, assert_agree, description_of, mlp, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*preprocessing collate_fn"),
    pytest.mark.usefixtures("one_onnx_registry"),
]

NODES = 24


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.head = torch.randn(4, 8), nn.Linear(8, 3)

    def forward(self, x, edges):
        hidden = x @ self.projection.to(x.device)
        return self.head(hidden.index_add(0, edges[1], hidden[edges[0]]))


class FixedGraph(Graph):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.randint(NODES, (2, 50)))

    def forward(self, x):
        return super().forward(x, self.edges)


class Adjacency(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("links", torch.rand(NODES, NODES) / NODES)

    def forward(self, x):
        return self.links @ super().forward(x)


class Months(nn.Embedding):
    def __init__(self):
        super().__init__(12, 3)

    def forward(self, months):
        return super().forward(months.long() - 1).mean(1)


class HiddenTable(nn.Linear):
    """It moves its own inputs, to a table that is no parameter, buffer or tensor attribute."""

    def __init__(self):
        super().__init__(12, 3)
        self.tables = None

    def forward(self, months):
        self.tables = self.tables or [torch.eye(12, device=self.device)]
        return super().forward(F.embedding(months.to(self.device) - 1, self.tables[0])).mean(1)


class TimeFirst(nn.Embedding):
    def __init__(self):
        super().__init__(12, 3)

    def forward(self, months):
        return super().forward(months - 1).mean(0)


def graph(nodes=NODES, edges=50):
    return torch.randn(nodes, 4), torch.randint(nodes, (2, edges))


CASES = {
    "edges in the batch": (Graph, graph),
    "edges in a buffer": (FixedGraph, lambda: graph()[:1]),
    "adjacency matrix": (Adjacency, lambda: graph()[:1]),
    "months": (Months, lambda: (torch.randint(1, 13, (NODES, 4)),)),
    "months as floats": (Months, lambda: (torch.randint(1, 13, (NODES, 4)).float(),)),
    "hidden table": (HiddenTable, lambda: (torch.randint(1, 13, (NODES, 4)),)),
    "time first": (TimeFirst, lambda: (torch.randint(1, 13, (5, NODES)),)),
}


def build(case, device):
    model = CASES[case][0]().to(device)
    model.device = device
    return model


def learner(case, device):
    """With its inputs, and the probabilities that plain torch gives for them."""
    xb = CASES[case][1]()
    batches = [(*xb, torch.arange(NODES) % 3)]
    learn = Learner(DataLoaders(batches, batches, vocab=VOCAB), build(case, device), device=device)
    learn.fit(2)
    return learn, xb, learn.model(*(x.to(device) for x in xb)).softmax(1).detach().cpu()


def run_onnx(file, xb):
    names = [value.name for value in onnx.load(file).graph.input]
    return onnxruntime.InferenceSession(file).run(None, {name: x.numpy() for name, x in zip(names, xb, strict=True)})[0]


@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-5), ("fp16", 1e-2)])
@pytest.mark.parametrize("case", CASES)
def test_an_export_loads_and_exports_again(case, precision, within, device):
    learn, xb, expected = learner(case, device)
    file = learn.export(precision=precision)
    assert not any(x.numpy().tobytes() in file.read_bytes() for x in xb)
    for _ in range(2):
        loaded = load_learner(file, build(case, device), device=device)
        assert_agree(loaded.get_preds([xb])[0], expected, within)
        file = loaded.export("again.safetensors", precision)


@pytest.mark.parametrize("case", ["edges in the batch", "edges in a buffer", "adjacency matrix", "months as floats"])
def test_an_onnx_graph_predicts_as_the_model_does(case, device):
    learn, xb, expected = learner(case, device)
    file = learn.export_onnx(precision="fp16")
    assert_agree(run_onnx(file, xb), expected, 1e-2)
    if case == "edges in the batch":
        other = graph(nodes=9, edges=13)
        assert_agree(run_onnx(file, other), learn.get_preds([other])[0], 1e-2)


def test_onnx_asks_for_data_if_the_model_refuses_a_made_up_batch(device):
    learn, xb, expected = learner("months", device)
    loaded = load_learner(learn.export(), Months(), device=device)
    with pytest.raises(IndexError, match="dl="):
        loaded.export_onnx()
    assert_agree(run_onnx(loaded.export_onnx(dl=[xb]), xb), expected, 1e-5)


def test_a_model_that_refuses_the_files_test_input_is_refused_and_stays_usable(device):
    class FromZero(Months):
        def forward(self, months):
            return super().forward(months + 1)

    months, model = torch.randint(1, 12, (8, 4)), Months().to(device)
    file = Learner(DataLoaders([(months, months[:, 0] % 3)]), FromZero(), device=device).export()
    before = model(months.to(device))
    with pytest.raises(ValueError, match="on a test input it raises IndexError"):
        load_learner(file, model, device=device)
    assert model(months.to(device)).equal(before)


@pytest.mark.cuda
def test_the_fingerprint_is_the_same_on_every_device_and_takes_no_gpu_memory():
    def wide(act=nn.ReLU):
        return nn.Sequential(mlp(n_out=600, act=act), *(nn.Linear(600, 600) for _ in range(4)), nn.Linear(600, 3))

    learn, _ = trained(wide)
    expected = description_of(learn.export())["fingerprint"]
    learn, size = Learner(learn.dls, learn.model, device="cuda"), sum(p.nbytes for p in learn.model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    file = learn.export()
    assert description_of(file)["fingerprint"] == expected and torch.cuda.max_memory_allocated() - before < 0.1 * size
    load_learner(file, wide().cuda(), device="cuda")
    with pytest.raises(ValueError, match="on a test input its output is off by"):
        load_learner(file, wide(nn.Tanh).cuda(), device="cuda")


def test_the_test_input_edits_no_weight(device):
    ids = torch.randint(2, 9000, (8,))
    learn = Learner(DataLoaders([(ids, ids % 8)]), nn.Embedding(9000, 8, max_norm=0.1), device=device)
    before = learn.model.weight.clone()
    loaded = load_learner(learn.export(), nn.Embedding(9000, 8, max_norm=0.1).to(device), device=device)
    assert learn.model.weight.equal(before) and loaded.model.weight.equal(before)


def test_a_model_that_constrains_its_weights_in_forward_has_one_fingerprint(device):
    class MaxNorm(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.renorm(2, 0, 0.1)
            return super().forward(x)

    x, model = torch.randn(8, 6), MaxNorm(6, 3)
    file = Learner(DataLoaders([(x, torch.arange(8) % 3)]), model, device=device).export()
    assert model.weight.norm(dim=1).min() > 0.2
    rows = ((torch.arange(12) * 618 + 700) % 997 + 1).view(2, 6) / 998
    assert_agree(description_of(file)["fingerprint"], model.cpu()(rows).flatten().detach(), 1e-6)


def test_a_torchscript_model_still_loads(device):
    learn, x = trained()
    scripted = torch.jit.script(mlp()).to(device)
    loaded = load_learner(learn.export(), scripted, device=device)
    assert_agree(loaded.predict(x[0])[2], learn.predict(x[0])[2], 1e-5)
