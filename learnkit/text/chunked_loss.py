"""A language model's loss from its last hidden states, without ever holding all of the logits in fp32."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from learnkit._utils.host_copies import host_copy
from learnkit.text.tokens.tokenize import IGNORED

BLOCK = 2**27  # Logits that the head makes at a time. Smaller blocks would have most batches run the head twice.
CHUNK = 2**24  # Of those, how many are widened at a time. At 128,000 tokens that is a row for each of an H100's SMs.


def next_token_loss(hidden: Tensor, head: nn.Module, labels: Tensor, n_tokens: int) -> Tensor:
    """The mean cross-entropy of `head(hidden)` against each position's next label, over a vocabulary of `n_tokens`.

    No gradient is computed before the backward pass, so the loss scale protects all of them.
    """
    hidden, targets = hidden.flatten(0, 1), _next_labels(labels)
    if (scored := _scored_positions(labels)) is not None:
        hidden, targets = hidden.index_select(0, scored), targets.index_select(0, scored)

    def block_losses(states: Tensor, wanted: Tensor) -> Tensor:
        return _CrossEntropy.apply(head(states), wanted)  # type: ignore[no-any-return]

    *earlier, last = _in_parts(BLOCK // n_tokens, hidden, targets)
    losses = []
    for block in earlier:  # The last block's logits are kept, since the backward pass starts with them.
        losses.append(checkpoint(block_losses, *block, use_reentrant=False))
        torch.clear_autocast_cache()  # With one half copy of the head, the blocks' gradients would add up in half.
    return torch.cat([*losses, block_losses(*last)]).sum() / (targets != IGNORED).sum()


def _next_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()


def _scored_positions(labels: Tensor) -> Tensor | None:
    """None where finding them would take a read from the device. The others are then computed, and count as 0."""
    if (known := labels if labels.is_cpu else host_copy(labels)) is None:
        return None
    scored = (_next_labels(known) != IGNORED).nonzero()[:, 0]
    return scored if labels.is_cpu else scored.pin_memory().to(labels.device, non_blocking=True)


def _in_parts(n_rows: int, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(torch.split(column, max(n_rows, 1)) for column in columns), strict=True)


class _CrossEntropy(torch.autograd.Function):
    """Each row's loss, in fp32. It saves the logits as they are, where torch's holds three fp32 copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.dtype = dtype = torch.promote_types(logits.dtype, torch.float32)
        chunks = _in_parts(CHUNK // logits.shape[1], logits, targets)
        return torch.cat([F.nll_loss(x.log_softmax(1, dtype=dtype), y, reduction="none") for x, y in chunks])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        weights, result = grad.where(targets != IGNORED, 0.0)[:, None], torch.empty_like(logits)
        places = targets.clamp(0, logits.shape[1] - 1)[:, None]  # The forward pass has reported a bad label.
        minus_one = weights.new_full((1, 1), -1.0)
        for x, place, weight, out in _in_parts(CHUNK // logits.shape[1], logits, places, weights, result):
            errors = x.softmax(1, dtype=ctx.dtype).scatter_add_(1, place, minus_one.expand(place.shape))
            torch.mul(errors, weight, out=out)
        return result, None
