"""Perplexity."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from learnkit.metrics.tally import (
    BAD_LABEL,
    NO_BAD_LABEL,
    PADDING,
    Metric,
    Tally,
    bad_label_message,
    in_float64,
    main_output,
    main_target,
    read_labels,
)
from learnkit.metrics.tokens import scored_labels, scored_tokens

_TOKENS = 256  # Scored at a time, since the logits are large.


@dataclass(frozen=True, kw_only=True)
class Perplexity(Metric):
    """e to the mean cross-entropy of all tokens that count.

    shifts: whether position `t` of a row predicts label `t + 1`. None is as the learner declares, or else True.
    """

    name = "perplexity"
    shifts: bool | None = None

    def tally(self, pred: Any, y: Any) -> Tally:
        if main_output(pred).ndim or (loss := getattr(pred, "loss", None)) is None:
            return super().tally(pred, y)
        # Validation leaves the logits out only where the loss is the plain cross-entropy.
        count = (scored_labels(main_target(y), self.shifts is not False) != PADDING).sum().to(loss.device)
        return {"tokens": in_float64(torch.stack([(loss.detach() * count).where(count > 0, 0.0), count]))}

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        if y.ndim > 1:
            pred, y = scored_tokens(pred, y, self.shifts is not False)
        labels, kept, bad = read_labels(y, pred.shape[-1], None)
        parts = zip(torch.split(pred, _TOKENS), torch.split(labels.where(kept, PADDING), _TOKENS), strict=True)
        losses = [F.cross_entropy(scores.float(), targets, reduction="sum") for scores, targets in parts]
        return {"tokens": in_float64(torch.stack([torch.stack(losses).sum(), kept.sum()])), BAD_LABEL: bad}

    def finish(self, tally: Tally) -> float:
        if (bad := tally.get(BAD_LABEL, NO_BAD_LABEL)) != NO_BAD_LABEL:
            raise ValueError(bad_label_message(self.name, bad))
        total, count = tally["tokens"]
        return float((total / count).exp()) if count else math.nan
