"""Metrics that are exact over a whole epoch. Pass them as `metrics=`, or call one as `metric(pred, y)`."""

from learnkit.metrics.builtin import (
    Dice,
    DiceMulti,
    F1Score,
    JaccardCoeffMulti,
    MeanIoU,
    Precision,
    Recall,
    accuracy,
    accuracy_multi,
    confusion,
    error_rate,
    mae,
    mse,
    rmse,
    top_k_accuracy,
)
from learnkit.metrics.heads import on_head
from learnkit.metrics.scorer import Scorer
from learnkit.metrics.tally import main_output, main_target

__all__ = [
    "Dice",
    "DiceMulti",
    "F1Score",
    "JaccardCoeffMulti",
    "MeanIoU",
    "Precision",
    "Recall",
    "Scorer",
    "accuracy",
    "accuracy_multi",
    "confusion",
    "error_rate",
    "mae",
    "main_output",
    "main_target",
    "mse",
    "on_head",
    "rmse",
    "top_k_accuracy",
]
