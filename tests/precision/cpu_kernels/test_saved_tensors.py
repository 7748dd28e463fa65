import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from learnkit._utils.tree import tensors
from learnkit.precision.cpu_kernels.overrides import cpu_kernels

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
layers = pytest.mark.parametrize(
    "layer", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu"), partial(nn.LSTM, proj_size=5)]
)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@contextmanager
def half(dtype=torch.float16):
    with cpu_kernels(dtype), torch.autocast("cpu", dtype):
        yield


@contextmanager
def counting_bytes():
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes.values()


def results(f, x, weights=()):
    """Outputs and gradients, with the same dropout masks at each call."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    outputs = [t for t in tensors(f(x)) if t.is_floating_point()]
    loss = sum((t.float() * torch.randint(-2, 3, t.shape)).sum() for t in outputs)
    return [*outputs, *torch.autograd.grad(loss, [x, *weights])]


def assert_near(found, exact, dtype):
    for a, b in zip(found, exact, strict=True):
        assert a.dtype == dtype
        assert (a - b).abs().max() <= 2 * torch.finfo(dtype).eps * b.abs().max()


def twins(module, dtype=torch.float16):
    module = module.to(dtype)
    return module, copy.deepcopy(module).float()


@halves
@layers
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers_match_fp32_with_dropout(layer, packed, dtype):
    model, reference = twins(layer(6, 8, num_layers=2, dropout=0.5, bidirectional=True), dtype)
    x = torch.randn(20, 3, 6).to(dtype)
    pack = partial(pack_padded_sequence, lengths=[7, 20, 1], enforce_sorted=False) if packed else lambda x: x
    exact = results(lambda x: reference(pack(x)), x.float(), reference.parameters())
    random_state = torch.get_rng_state()
    with half(dtype):
        found = results(lambda x: model(pack(x)), x, model.parameters())
    assert_near(found, exact, dtype)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_weight_gradients_of_a_long_sequence_are_added_up_in_fp32():
    model, reference = twins(nn.GRU(1, 2), torch.bfloat16)
    x = torch.ones(1000, 1, 1)
    reference(x)[0].sum().backward()
    with half(torch.bfloat16):
        model(x)[0].float().sum().backward()
    assert_near([model.weight_hh_l0.grad], [reference.weight_hh_l0.grad], torch.bfloat16)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_fp32_input_and_state_meet_half_weights(mode):
    model, reference = twins(nn.LSTM(6, 8))
    x, state = torch.randn(5, 3, 6), (torch.randn(1, 3, 8), torch.randn(1, 3, 8))
    with half(), mode():
        found = tensors(model(x, state))
    assert_near(found, tensors(reference(x, state)), torch.float16)


@pytest.mark.parametrize("changed", ["state", "weights"])
def test_a_change_in_place_before_backward_raises_as_in_fp32(changed):
    model, state = nn.LSTM(6, 8).half(), (torch.ones(1, 3, 8), torch.ones(1, 3, 8))
    with half():
        out, _ = model(torch.randn(5, 3, 6), state)
        (state[0] if changed == "state" else model.weight_hh_l0).detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def pooling(x):
    return F.max_pool2d(x, 3, 2, padding=1, ceil_mode=True)


def attention_with_dropout(x):
    return F.scaled_dot_product_attention(x, x.flip(0), x.flip(1), dropout_p=0.25, is_causal=True)


def recurrent(x):
    weights = [torch.randn(shape).bfloat16().to(x.dtype) / 4 for shape in [(24, 8), (24, 8)]]
    return torch.gru(x[0], x.new_zeros(1, 16, 8), weights, False, 1, 0.0, True, False, False)[0]


bulky = pytest.mark.parametrize("f", [pooling, attention_with_dropout, recurrent])


@halves
@bulky
def test_at_most_half_the_bytes_are_saved(f, dtype):
    x = torch.randn(2, 4, 16, 8).to(dtype)
    exact = results(f, x.float())
    with half(dtype):
        assert_near(results(f, x), exact, dtype)
    with counting_bytes() as full:
        f(x.float().requires_grad_())
    with half(dtype), counting_bytes() as halved:
        f(x.requires_grad_())
    assert 0 < sum(halved) <= sum(full) / 2


@bulky
def test_fp32_keeps_its_bits(f):
    x = torch.randn(2, 4, 16, 8)
    before = results(f, x)
    with cpu_kernels(torch.float16):
        torch.testing.assert_close(results(f, x), before, rtol=0, atol=0)


@bulky
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_bits_and_saves_only_its_input(f, reentrant):
    x = torch.randn(2, 4, 16, 8).half().requires_grad_()
    grads = []
    for wrapped in (f, partial(checkpoint, f, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with half():
            with counting_bytes() as saved:
                out = wrapped(x)
            out.square().sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert torch.equal(*grads) and sum(saved) == x.nbytes


@bulky
def test_second_derivatives(f):
    x = torch.randn(2, 4, 16, 8).half()

    def slope(x):
        return torch.autograd.grad(f(x).float().square().sum(), x, create_graph=True)

    exact = results(slope, x.float())
    with half():
        found = results(slope, x)
    assert_near([t.bfloat16() for t in found], exact, torch.bfloat16)


@bulky
def test_torch_func(f):
    x, found = torch.randn(2, 4, 16, 8).half(), []
    for dtype, scope in [(torch.float16, half()), (torch.float32, nullcontext())]:
        torch.manual_seed(1)
        with scope:
            found.append(torch.func.grad(lambda x: f(x).float().sum())(x.to(dtype)))
    assert_near(found[:1], found[1:], torch.float16)
