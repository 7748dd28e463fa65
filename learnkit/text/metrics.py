"""Perplexity."""

import math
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
    main_target,
    read_labels,
)


class Perplexity(Metric):
    """e to the mean loss over all tokens that count, of a model that scores each token against the next label."""

    name = "perplexity"

    def tally(self, pred: Any, y: Any) -> Tally:
        if (loss := getattr(pred, "loss", None)) is None:
            return super().tally(pred, y)
        count = (main_target(y)[:, 1:] != PADDING).sum().to(loss.device)
        return {"tokens": in_float64(torch.stack([(loss.detach() * count).where(count > 0, 0.0), count]))}

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        labels, kept, bad = read_labels(y[:, 1:], pred.shape[-1], None)
        rows = zip(pred, labels.where(kept, PADDING), strict=True)  # One at a time, since the scores are large.
        losses = [F.cross_entropy(scores[:-1].float(), row, reduction="sum") for scores, row in rows]
        return {"tokens": in_float64(torch.stack([torch.stack(losses).sum(), kept.sum()])), BAD_LABEL: bad}

    def finish(self, tally: Tally) -> float:
        if (bad := tally.get(BAD_LABEL, NO_BAD_LABEL)) != NO_BAD_LABEL:
            raise ValueError(bad_label_message(self.name, bad))
        total, count = tally["tokens"]
        return float((total / count).exp()) if count else math.nan
