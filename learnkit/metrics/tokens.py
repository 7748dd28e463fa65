"""Pair a language model's logits with the labels that they predict."""

from torch import Tensor

from learnkit.metrics.tally import PADDING


def scored_labels(labels: Tensor, shifts: bool) -> Tensor:
    """A causal model predicts each label from the position before, so no position predicts a row's first."""
    return labels[..., 1:] if shifts else labels


def scored_tokens(logits: Tensor, labels: Tensor, shifts: bool) -> tuple[Tensor, Tensor]:
    """From `(N, T, vocabulary)` and `(N, T)` to `(tokens, vocabulary)` and `(tokens,)`, without ignored labels."""
    n_virtual = max(logits.shape[1] - labels.shape[1], 0)  # Prompt tuning puts its tokens in front.
    labels = scored_labels(labels, shifts).to(logits.device)
    kept = labels != PADDING
    return logits[:, n_virtual : n_virtual + labels.shape[1]][kept], labels[kept]
