"""A Llama with random weights, frozen in fp16, and fp32 LoRA adapters on its attention. It needs only torch."""

import torch
import torch.nn.functional as F
from torch import nn

HEAD = 64  # The width of an attention head.


class LoRA(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=1e-5).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, False)

    def forward(self, x, angles):
        h = self.attention_norm(x)
        q, k, v = (layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(rotated(q, angles), rotated(k, angles), v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def rotated(x, angles):
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Llama(nn.Module):
    """Gives a row of scores for each token of the batch."""

    def __init__(self, width, depth, vocab, rank=8):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(vocab, width), RMSNorm(width), nn.Linear(width, vocab, False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.half().requires_grad_(False)
        for block in self.blocks:
            block.q, block.v = LoRA(block.q, rank), LoRA(block.v, rank)

    def forward(self, tokens):
        rates = 1e4 ** (-torch.arange(0, HEAD, 2, device=tokens.device) / HEAD)
        x, angles = self.embed(tokens), torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x)).flatten(0, 1)
