"""Perplexity."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from learnkit.metrics.tally import PADDING, Metric, Tally, main_target


class Perplexity(Metric):
    """e to the mean loss over all tokens that count, of a model that scores each token against the next label."""

    name = "perplexity"

    def tally(self, pred: Any, y: Any) -> Tally:
        if (loss := getattr(pred, "loss", None)) is None:
            return super().tally(pred, y)
        count = (main_target(y)[:, 1:] != PADDING).sum().to(loss.device)
        return {"tokens": torch.stack([(loss.detach() * count).where(count > 0, 0.0), count]).cpu().double()}

    def _tally(self, pred: Tensor, y: Tensor) -> Tally:
        rows = (
            F.cross_entropy(scores[:-1].float(), labels[1:], reduction="sum")
            for scores, labels in zip(pred, y, strict=True)
        )
        return {"tokens": torch.stack([torch.stack(list(rows)).sum(), (y[:, 1:] != PADDING).sum()]).cpu().double()}

    def finish(self, tally: Tally) -> float:
        total, count = tally["tokens"]
        return float((total / count).exp()) if count else math.nan
