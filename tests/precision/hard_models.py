"""Small models that half weights and autocast alone get wrong, and their healthy neighbours."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

N, T, D = 16, 6, 16


class Code(nn.Module):
    """A module whose forward is `f(self, *inputs)`. Parameters and modules are registered; other parts stay plain."""

    def __init__(self, f, buffers=None, **parts):
        super().__init__()
        self.f = f
        for name, part in parts.items():
            setattr(self, name, part)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.f(self, *inputs)


def lin(n_in=D, n_out=D, weight=None):
    layer = nn.Linear(n_in, n_out)
    if weight is not None:
        nn.init.constant_(layer.weight, weight)
        nn.init.zeros_(layer.bias)
    return layer


def param(*shape, value=None):
    return nn.Parameter(torch.randn(*shape) if value is None else torch.full(shape, value))


def between(hard, n_out=D):
    return nn.Sequential(lin(), hard, nn.Linear(n_out, D))


def op(f, n_out=D):
    """`f` of the activations, between two healthy layers."""
    return lambda: between(Code(lambda m, h: f(h)), n_out)


def rows():
    return torch.randn(N, D)


def sequences():
    return torch.randn(N, T, D)


def images():
    return torch.randn(N, 3, 8, 8)


def tokens():
    return torch.randint(50, (N, T))


@dataclass
class Case:
    model: Callable
    x: Callable = rows
    half: tuple[float, float] = (1.0, 1.0)  # The least share of the non-norm weights that stay half, in fp16 and bf16.
    pins: int = 0  # At most.
    loss: Callable | None = None
    y: Callable | None = None


def attention(fill):
    def f(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        mask = torch.arange(T, device=x.device) >= torch.arange(T, device=x.device)[:, None]  # Row 0 is all masked.
        scores = q @ k.mT / math.sqrt(D)
        return m.out(fill(scores, mask).softmax(-1) @ v)

    return lambda: Code(f, qkv=lin(D, 3 * D), out=lin())


def rms_norm(m, h):
    return m.weight * h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-12)


def layer_norm(m, h):
    centred = h - h.mean(-1, keepdim=True)
    return m.weight * centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-12).sqrt()


def scaled_norm(norm, factor):
    return lambda: nn.Sequential(lin(), Code(lambda m, h: h * factor), Code(norm, weight=param(D, value=1.0)), lin())


def rotary(by_matmul):
    def f(m, x):
        h, positions = m.a(x), torch.arange(2048 - T, 2048, device=x.device).float()
        angles = positions[:, None] @ m.freq[None] if by_matmul else m.table[-T:]
        return m.b(torch.cat([h[..., :8] * angles.cos(), h[..., 8:] * angles.sin()], -1))

    freq = 10_000 ** -(torch.arange(8) / 8.3 + 0.01)
    return lambda: Code(f, {"freq": freq.clone(), "table": torch.arange(2048)[:, None] * freq}, a=lin(), b=lin())


def assign(m, x):
    out = torch.zeros(len(x), 2 * D, device=x.device)
    out[:, torch.arange(0, 2 * D, 2, device=x.device)] = m.a(x)
    return m.b(out)


def graph(m, x, edges):
    h = m.a(x)
    return m.b(torch.zeros(len(x), D, device=x.device).index_add_(0, edges[1], h[edges[0]]))


def sparse_product(m, x):
    ring = torch.eye(len(x), device=x.device).roll(1, 0).to_sparse()
    return m.b(torch.sparse.mm(ring, m.a(x)))


def tied():
    model = nn.Sequential(nn.Embedding(50, D), lin(), nn.Linear(D, 50, bias=False))
    model[2].weight = model[0].weight
    return model


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer = nn.utils.weight_norm(lin())
    layer.weight = layer.weight.detach()  # So that it can be copied.
    return between(layer)


def checkpointed(reentrant):
    def f(m, x):
        return m.b(checkpoint(m.block, m.a(x), use_reentrant=reentrant))

    return lambda: Code(f, a=lin(), block=nn.Sequential(lin(), nn.LayerNorm(D), nn.GELU(), lin()), b=lin())


def encoder(m, x):
    return m.encoder(x, src_key_padding_mask=torch.arange(T, device=x.device).expand(len(x), T) >= 4)[:, :4]


def transformer():
    layer = nn.TransformerEncoderLayer(D, 2, 32, dropout=0.0, activation="gelu", batch_first=True)
    return Code(encoder, encoder=nn.TransformerEncoder(layer, 2))


def packed(m, x):
    lengths = torch.arange(len(x)) % T + 1
    out, _ = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return m.out(pad_packed_sequence(out, batch_first=True, total_length=T)[0])


def own_state(m, x):
    state = torch.zeros(2, len(x), D, device=x.device)
    return m.out(m.rnn(x, (state, state))[0])


def cell(m, x):
    h = torch.zeros(len(x), D, device=x.device)
    for step in x.unbind(1):
        h = m.cell(step, h)
    return h


def conv_rnn(m, x):
    h = torch.tanh(m.conv(torch.cat([x, m.state.to(x.device)], 1)))
    m.state = h.detach()
    return h


def spectral(m, x):
    spectrum = torch.fft.rfft(m.a(x)) * m.filter
    return m.b(torch.fft.irfft(spectrum, D))


def experts(m, x):
    weights, chosen = m.router(x).softmax(-1).topk(2)
    every = torch.stack([expert(x) for expert in m.experts], 1)
    return (every.gather(1, chosen[..., None].expand(-1, -1, D)) * weights[..., None]).sum(1)


def own_fp32(m, x):
    h = m.a(x)
    with torch.autocast(x.device.type, enabled=False):
        return m.b(h.float())


def sharp_sigmoid():
    model = nn.Sequential(lin(), nn.Linear(D, 1), nn.Sigmoid())
    nn.init.constant_(model[1].bias, 9.0)
    return model


def conv_net(norm):
    return lambda: nn.Sequential(nn.Conv2d(3, 8, 3), norm(), nn.GELU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(2))


def eye(h):
    return torch.eye(4, device=h.device)


CASES = {
    "mlp": Case(lambda: between(nn.Tanh())),
    "masked_fill -1e9": Case(attention(lambda s, mask: s.masked_fill(mask, -1e9)), sequences, pins=1),
    "added mask -1e9": Case(attention(lambda s, mask: s + mask.triu(1).to(s.dtype) * -1e9), sequences, pins=1),
    "where -1e30": Case(attention(lambda s, mask: torch.where(mask, -1e30, s)), sequences, pins=1),
    "mask by finfo": Case(attention(lambda s, mask: s.masked_fill(mask, torch.finfo(s.dtype).min)), sequences),
    "mask -inf": Case(attention(lambda s, mask: s.masked_fill(mask.triu(1), -math.inf)), sequences),
    "product of 68,000": Case(
        lambda: nn.Sequential(lin(4, 4, 100.0), Code(lambda m, h: h / 68_000), lin(4, 64)),
        lambda: torch.full((N, 4), 170.0),
        half=(0.9, 1.0),
        pins=1,
    ),
    "rms norm of x300": Case(scaled_norm(rms_norm, 300), half=(0.95, 1.0), pins=1),
    "rms norm of x0.01": Case(scaled_norm(rms_norm, 0.01), half=(0.95, 1.0), pins=1),
    "layer norm of x300": Case(scaled_norm(layer_norm, 300), half=(0.95, 1.0), pins=1),
    "layer norm of x0.01": Case(scaled_norm(layer_norm, 0.01), half=(0.95, 1.0), pins=1),
    "rms norm of x0.0001": Case(scaled_norm(rms_norm, 1e-4), half=(0.95, 1.0), pins=2),
    "normalize a zero row": Case(op(lambda h: F.normalize(h * (torch.arange(len(h)) > 0).to(h)[:, None])), pins=1),
    "sigmoid, then BCELoss": Case(sharp_sigmoid, loss=nn.BCELoss(), y=lambda: torch.zeros(N, 1), pins=1),
    "softmax, then log": Case(op(lambda h: (h * 12).softmax(-1).log()), pins=1),
    "exp": Case(op(lambda h: (h + 12).exp() / 1e5), pins=1),
    "softplus by hand": Case(op(lambda h: (1 + (h + 11).exp()).log()), pins=1),
    "sum of squares": Case(op(lambda h: h / (h * 200).square().sum(-1, keepdim=True).sqrt() * 200), pins=1),
    "variance by moments": Case(op(lambda h: ((h + 100) ** 2 - 100**2) / 100), pins=1),
    "tiny product": Case(op(lambda h: h * 1e-4 * 1e-4 * 1e4 * 1e4), pins=1),
    "rotary table": Case(rotary(by_matmul=False), sequences),
    "rotary by matmul": Case(rotary(by_matmul=True), sequences, pins=1),
    "inputs of 1e5": Case(
        lambda: nn.Sequential(Code(lambda m, x: (x - 1e5) / 1e3), lin(), lin()), lambda: 1e5 + 1e3 * rows(), pins=1
    ),
    "inputs near 1,000": Case(
        lambda: nn.Sequential(Code(lambda m, x: x - 1e3), lin(), lin()), lambda: 1e3 + rows(), pins=1
    ),
    "raw columns into BatchNorm": Case(
        lambda: nn.Sequential(nn.BatchNorm1d(D), lin()), lambda: 200 + rows() / 8, pins=1
    ),
    "ids as floats": Case(
        lambda: Code(lambda m, x: m.b(m.ids(x[:, 0].long())), ids=nn.Embedding(9001, D), b=lin()),
        lambda: torch.randint(9001, (N, 1)).float(),
        pins=1,
    ),
    "assignment by index": Case(lambda: Code(assign, a=lin(), b=lin(2 * D)), pins=1),
    "index_add_": Case(lambda: Code(graph, a=lin(), b=lin()), lambda: (rows(), torch.randint(N, (2, 40))), pins=1),
    "lerp": Case(op(lambda h: torch.lerp(h, torch.ones(D, device=h.device), 0.3)), pins=1),
    "scatter_add": Case(op(lambda h: torch.zeros(h.shape, device=h.device).scatter_add(1, (h > 9).long(), h)), pins=1),
    "einsum with fp32": Case(op(lambda h: torch.einsum("nd,de->ne", h, torch.eye(D, device=h.device)))),
    "cat with fp32": Case(op(lambda h: torch.cat([h, torch.ones(len(h), 2, device=h.device)], 1), D + 2)),
    "inverse": Case(op(lambda h: torch.linalg.inv(h.view(-1, 4, 4) + 5 * eye(h)).flatten(1)), pins=1),
    "logdet": Case(op(lambda h: torch.linalg.slogdet(h.view(-1, 4, 4) + 5 * eye(h))[1][:, None], 1), pins=1),
    "quantile": Case(op(lambda h: h - h.quantile(1.0, 1, keepdim=True) / 100), pins=1),
    "cdist": Case(op(lambda h: torch.cdist(h, torch.eye(D, device=h.device))), pins=1),
    "through numpy": Case(op(lambda h: h + torch.from_numpy(h.detach().cpu().numpy()).to(h.device)), pins=1),
    "spectral norm": Case(lambda: between(parametrizations.spectral_norm(lin())), half=(0.6, 0.6), pins=2),
    "spectral norm by hook": Case(lambda: between(nn.utils.spectral_norm(lin())), half=(0.6, 0.6), pins=2),
    "weight norm": Case(lambda: between(parametrizations.weight_norm(lin()))),
    "weight norm by hook": Case(old_weight_norm),
    "orthogonal": Case(lambda: between(parametrizations.orthogonal(lin())), half=(0.6, 0.6), pins=3),
    "tied weights": Case(tied, tokens),
    "checkpointed": Case(checkpointed(reentrant=False)),
    "checkpointed, reentrant": Case(checkpointed(reentrant=True)),
    "transformer with padding": Case(transformer, sequences),
    "lazy": Case(lambda: nn.Sequential(nn.LazyLinear(D), nn.LazyBatchNorm1d(), nn.LazyLinear(D))),
    "complex weights": Case(
        lambda: Code(spectral, a=lin(), b=lin(), filter=nn.Parameter(torch.randn(9, dtype=torch.cfloat))),
        half=(0.95, 0.95),
        pins=1,
    ),
    "packed sequences": Case(lambda: Code(packed, rnn=nn.GRU(D, D, batch_first=True), out=lin()), sequences),
    "lstm with its own state": Case(
        lambda: Code(own_state, rnn=nn.LSTM(D, D, 2, batch_first=True), out=lin()), sequences
    ),
    "time first": Case(lambda: Code(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(D, D)), lambda: torch.randn(T, N, D)),
    "gru cell": Case(lambda: Code(cell, cell=nn.GRUCell(D, D)), sequences),
    "conv-rnn": Case(lambda: Code(conv_rnn, conv=nn.Conv2d(7, 4, 3, padding=1), state=torch.randn(N, 4, 8, 8)), images),
    "sparse.mm": Case(lambda: Code(sparse_product, a=lin(), b=lin()), pins=1),
    "sparse input": Case(
        lambda: Code(lambda m, x: m.b(x @ m.w), w=param(D, D), b=lin(D, 64)),
        lambda: rows().relu().to_sparse(),
        half=(0.8, 0.8),
        pins=2,
    ),
    "sparse gradients": Case(lambda: nn.Sequential(nn.Embedding(50, D, sparse=True), lin()), tokens),
    "embedding bag": Case(lambda: nn.Sequential(nn.EmbeddingBag(50, D), lin()), tokens),
    "weights of 1e6": Case(
        lambda: between(Code(lambda m, h: h * (m.w / 1e6), w=param(D, value=1e6))), half=(0.95, 1.0), pins=1
    ),
    "weights of 1e-9": Case(
        lambda: between(Code(lambda m, h: h * (m.w * 1e9), w=param(D, value=1e-9))), half=(0.95, 1.0), pins=1
    ),
    "mixture of experts": Case(lambda: Code(experts, router=lin(D, 4), experts=nn.ModuleList(lin() for _ in range(4)))),
    "its own fp32 block": Case(lambda: Code(own_fp32, a=lin(), b=lin())),
    "a child's weight": Case(lambda: Code(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.T), a=lin())),
    "bilinear": Case(lambda: Code(lambda m, x: m.b(m.a(x), x), a=lin(), b=nn.Bilinear(D, D, 4))),
    "prelu": Case(lambda: between(nn.PReLU(D, init=0.9))),
    "torch's rms norm": Case(lambda: between(nn.RMSNorm(D))),
    "batch norm": Case(conv_net(lambda: nn.BatchNorm2d(8)), images),
    "group norm": Case(conv_net(lambda: nn.GroupNorm(2, 8)), images),
    "instance norm": Case(conv_net(lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True)), images),
    "float64 input": Case(lambda: between(nn.Tanh()), lambda: rows().double()),
}
