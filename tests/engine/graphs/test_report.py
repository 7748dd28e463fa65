"""What the user is told about CUDA graphs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from learnkit import Learner
from tests.engine.graphs.twins import Code, counting, data, net
from tests.helpers import assert_same_bits, exact_state

pytestmark = pytest.mark.cuda


def reading():
    first = net(out=8)
    first[1].momentum = None
    return nn.Sequential(first, net())


def hooked():
    model = net()
    model[0].register_forward_hook(lambda *call: None)
    return model


def checkpointed():
    return Code(lambda m, x: checkpoint(m.body, m.stem(x), use_reentrant=False), stem=nn.Linear(8, 8), body=net())


def keeps_an_output():
    def forward(m, x):
        m.kept = m.body(x)
        return m.kept * 2

    return Code(forward, body=net())


CASES = [
    (keeps_an_output, ["replay 'body'"]),
    (net, ["CUDA graphs replay the whole Sequential."]),
    (lambda: nn.Linear(8, 3), ["replay nothing, since no module that is called holds 4 layers"]),
    (reading, ["replay '1' (Sequential): 50% of the layers", "eager, since it could not be captured at batchnorm.py"]),
    (hooked, ["replay nothing.", "has a hook"]),
    (lambda: Code(lambda m, x: m.body(x), body=net()), ["replay 'body'", "is your own code", "cuda_graphs=True"]),
    (
        lambda: Code(lambda m, x: m.body(x) + m.body(x), body=net()),
        ["'body' (Sequential) is eager, since it is called"],
    ),
]


@pytest.mark.parametrize("make, expected", CASES)
def test_summary_and_benchmark_say_what_is_replayed_and_why_not(make, expected):
    learn = Learner(data(), make(), device="cuda").to_fp16()
    before = exact_state(learn), torch.cuda.get_rng_state(), torch.get_rng_state()
    for text in (repr(learn.summary()), repr(learn.benchmark(3, "fp16"))):
        assert all(words in text for words in expected), text
    assert_same_bits((exact_state(learn), torch.cuda.get_rng_state(), torch.get_rng_state()), before)


def test_summary_sees_what_only_the_backward_pass_shows():
    assert "checkpoints layers" in repr(Learner(data(), checkpointed(), device="cuda", cuda_graphs=True).summary())


def test_with_graphs_off_summary_says_so_and_captures_nothing():
    with counting() as counts:
        assert "CUDA graphs are off" in repr(Learner(data(), net(), device="cuda", cuda_graphs=False).summary())
    assert not counts.captures


@pytest.mark.parametrize(
    "wraps, cuda_graphs, told", [(False, None, 1), (True, None, 0), (False, True, 0), (False, False, 0)]
)
def test_the_first_fit_says_what_vouching_would_ask(wraps, cuda_graphs, told, capsys):
    layers = net()
    model = Code(lambda m, x: m.body(x) if wraps else m.head(m.body[0](x)), body=layers, head=nn.Linear(16, 3))
    learn = Learner(data(4), model, device="cuda", cuda_graphs=cuda_graphs)
    learn.fit(1), learn.fit(1)
    assert sum("cuda_graphs=True" in line for line in capsys.readouterr().out.splitlines()) == told
