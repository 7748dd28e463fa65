import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from learnkit import DataLoaders, Learner
from learnkit.callbacks import GradientAccumulation
from tests.helpers import at, batches, blobs, exact_state, mlp, relative, switch
from tests.precision.hard_models import CASES


@pytest.fixture
def graphs():
    """Compiles through autograd as inductor does, without the C++ compiler, and lists the graphs."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def pair(model, data, **options):
    return [Learner(DataLoaders(data), copy.deepcopy(model), opt_func=torch.optim.SGD, lr=0.1, **options) for _ in "ab"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_fit_is_one_graph(precision, graphs, device):
    eager, compiled = (switch(learn, precision) for learn in pair(mlp(), batches(*blobs()), device=device))
    compiled.compile(backend=graphs.backend, fullgraph=True)
    for learn in (eager, compiled):
        learn.fit(2)
        learn.fit(1)
    assert len(graphs) == 1
    torch.testing.assert_close(exact_state(compiled), exact_state(eager), atol=1e-3, rtol=0)


def bert(layers=1, **options):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=layers, num_attention_heads=2, intermediate_size=8, **options
    )
    config.problem_type = "single_label_classification"  # Its first pass would set that, and so compile again.
    return BertForSequenceClassification(config), {"input_ids": torch.randint(9, (4, 5)), "labels": torch.arange(4) % 2}


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = nn.Sequential(nn.Embedding(9, 8), layers, nn.RMSNorm(8), nn.Flatten(), nn.Linear(40, 2))
    return model, (torch.randint(9, (4, 5)), torch.arange(4) % 2)


def convnet():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    return model, (torch.randn(4, 3, 6, 6), torch.arange(4) % 2)


@pytest.mark.parametrize("make", [bert, encoder, convnet])
def test_usual_models_are_one_graph_for_training_and_one_for_validation(make, graphs):
    model, batch = make()
    learn = Learner(DataLoaders([batch] * 3, [batch] * 2), model).to_bf16(channels_last=True)
    learn.compile(backend=graphs.backend).fit(2)
    assert len(graphs) == 2 and not learn.pins


def blocks(width):
    return [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(5)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_equal_blocks_share_their_compiled_code(precision, graphs, device):
    model = nn.Sequential(nn.Linear(8, 8), *blocks(8), nn.Linear(8, 4), *blocks(4), nn.Linear(4, 3))
    eager, compiled = (switch(learn, precision) for learn in pair(model, batches(*blobs()), device=device))
    for learn in (eager, compiled.compile(backend=graphs.backend, fullgraph=True)):
        learn.fit(1)
    # CUDA's LayerNorm gives fp32, so only the first of each run of blocks gets half.
    assert len(graphs) == (4 if device.type == "cuda" and precision == "fp16" else 2)
    assert all(vars(a).keys() == vars(b).keys() for a, b in zip(eager.model, compiled.model, strict=True))
    torch.testing.assert_close(exact_state(compiled), exact_state(eager), atol=1e-2, rtol=0)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_transformers_layers_are_compiled_once(checkpointed, graphs, device):
    model, batch = bert(layers=4, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    learn = Learner(DataLoaders([batch | {"attention_mask": torch.ones(4, 5)}] * 6), model, device=device).to_fp16()
    learn.compile(backend=graphs.backend, fullgraph=True).fit(1)
    # On CUDA the first layer gets another dtype than the rest.
    assert 1 <= len(graphs) <= 2 and not any("embedding" in graph.code for graph in graphs)


def test_a_block_may_have_more_variants_than_torch_allows_a_function(graphs):
    learn = Learner(DataLoaders(batches(*blobs(16))), nn.Sequential(*blocks(8), nn.Linear(8, 3)))
    learn.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    learn.get_preds([blobs(n) for n in range(2, 12)])
    assert len(graphs) == 10 and torch.compiler.config.recompile_limit == 8


def test_it_follows_switches_freezing_and_loading(graphs):
    eager, compiled = pair(mlp(), batches(*blobs()), splitter=list)
    compiled.compile(backend=graphs.backend, fullgraph=True)
    for learn in (eager, compiled):
        learn.freeze().to_fp16().fit(1)
        learn.save("half")
        learn.unfreeze().fit(1)
        learn.to_fp32().load("half").fit(1)
        learn.to_fp16(keep_fp32=["0.0"]).fit(1)
    assert len(graphs) == 4
    torch.testing.assert_close(exact_state(compiled), exact_state(eager), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["masked_fill -1e9", "rms norm of x300"])
def test_pins_are_inside_the_one_graph(name, graphs):
    x = CASES[name].x()
    eager, compiled = (learn.to_fp16() for learn in pair(CASES[name].model(), [(x, x)] * 3))
    for learn in (eager, compiled.compile(backend=graphs.backend, fullgraph=True)):
        learn.fit(1)
    assert len(graphs) == len(compiled.pins) == 1
    torch.testing.assert_close(exact_state(compiled), exact_state(eager), atol=1e-3, rtol=0)


class Body(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


@pytest.mark.parametrize("how", ["learner", "in place", "by hand"])
@pytest.mark.parametrize("size", [1e-8, 1e6])
def test_a_pinned_layers_compiled_backward_pass_is_fp32(size, how, graphs, device):
    (x, y), body = blobs(32), Body(nn.Linear(8, 8, bias=False), nn.LayerNorm(8))
    body[0].weight.data /= size
    model, x, y, found = nn.Sequential(body, nn.Linear(8, 3)).to(device), x.to(device) * size, y.to(device), []
    (expected,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), body[0].weight)
    learn = Learner(DataLoaders([(x, y)]), model).to_fp16(keep_fp32="0.0")
    (learn if how == "learner" else body).compile(backend=graphs.backend)
    if how == "by hand":
        nn.functional.cross_entropy(model(x), y).backward()
        found.append(body[0].weight.grad)
    else:
        learn.fit(1, cbs=at(before_step=lambda run: found.append(body[0].weight.grad)))
    assert graphs and relative(found[0], expected) < 0.01


@pytest.mark.parametrize("how", ["wrapped", "in place", "a part"])
def test_a_model_that_arrives_compiled(how, graphs):
    data, model = batches(*blobs()), mlp()
    eager = pair(model, data)[0].to_fp16()
    if how == "in place":
        model.compile(backend=graphs.backend)
    elif how == "wrapped":
        model = torch.compile(model, backend=graphs.backend)
    else:
        model = nn.Sequential(torch.compile(model[0], backend=graphs.backend), model[1])
    compiled = Learner(DataLoaders(data), model, opt_func=torch.optim.SGD, lr=0.1).to_fp16()
    for learn in (eager, compiled):
        learn.fit(1)
    assert len(graphs) == 1
    found = {name.replace("_orig_mod.", ""): t for name, t in exact_state(compiled).items()}
    torch.testing.assert_close(found, exact_state(eager), atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])])
def test_inductor_in_half(device):
    torch.compiler.reset()
    x, y = torch.randn(32, 3, 6, 6), torch.randint(3, (32,))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
    eager, compiled = (learn.to_fp16() for learn in pair(model, batches(x, y), device=device))
    for learn in (eager, compiled.compile(fullgraph=True)):
        learn.fit(2)
    torch.testing.assert_close(exact_state(compiled), exact_state(eager), atol=2e-3, rtol=0)


def test_learners_do_not_use_up_each_others_graphs(graphs):
    for width in range(1, 11):
        learn = Learner(DataLoaders(batches(*blobs(16))), nn.Sequential(nn.Linear(8, width), nn.Linear(width, 3)))
        learn.to_fp16().compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True).fit(1)
    assert len(graphs) == 10


class WithItsLoss(nn.Sequential):
    def forward(self, x, y=None):
        logits = super().forward(x)
        return {"logits": logits} | ({} if y is None else {"loss": nn.functional.cross_entropy(logits, y)})


def replaying(graph, inputs, **options):
    """As CUDA graphs do, forward and backward each write their results to the same memory at every call."""

    def with_static_outputs(part, inputs):
        memory = {}

        def replay(args):
            outputs = part(*args)
            own = {i: t for i, t in enumerate(outputs) if torch.is_tensor(t) and not any(t is arg for arg in args)}
            for i, t in own.items():
                memory.setdefault((i, t.shape), torch.empty_like(t)).data.copy_(t)
            return [memory[i, t.shape].data if i in own else t for i, t in enumerate(outputs)]

        replay._boxed_call = True
        return replay

    return aot_autograd(fw_compiler=with_static_outputs)(graph, inputs)


ON_A_GPU = pytest.param("cuda", "inductor", marks=[pytest.mark.cuda, pytest.mark.real_gpu])


@pytest.mark.parametrize("device, backend", [("cpu", replaying), ON_A_GPU])
@pytest.mark.parametrize("precision, n_acc", [("fp32", 16), ("fp32", 48), ("fp16", 48)])
def test_reduce_overhead_overwrites_no_loss_prediction_or_gradient(precision, n_acc, device, backend, graphs):
    data, results = batches(*blobs()), []
    for learn, compiles in zip(pair(WithItsLoss(*mlp(norm=False)), data, device=device), (False, True), strict=True):
        if compiles:
            learn.compile(backend=backend, mode="reduce-overhead")
        switch(learn, precision).fit(2, cbs=GradientAccumulation(n_acc))
        results.append((learn.recorder.losses, exact_state(learn), learn.get_preds(data), learn.validate(data)))
    torch.testing.assert_close(*results, atol=3e-3, rtol=0)
