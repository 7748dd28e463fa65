"""Metrics that are exact over a whole epoch. Pass them as `metrics=`, or call one as `metric(pred, y)`."""

from learnkit.metrics.builtin import (
    CohenKappa,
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
    top_k_accuracy,
)
from learnkit.metrics.heads import on_head
from learnkit.metrics.multi_label import F1ScoreMulti, PrecisionMulti, RecallMulti
from learnkit.metrics.regression import R2Score, mae, mse, rmse
from learnkit.metrics.roc import RocAuc
from learnkit.metrics.scorer import Scorer
from learnkit.metrics.sklearn_style import skm_to_learnkit
from learnkit.metrics.tally import main_output, main_target

__all__ = [
    "CohenKappa",
    "Dice",
    "DiceMulti",
    "F1Score",
    "F1ScoreMulti",
    "JaccardCoeffMulti",
    "MeanIoU",
    "Precision",
    "PrecisionMulti",
    "R2Score",
    "Recall",
    "RecallMulti",
    "RocAuc",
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
    "skm_to_learnkit",
    "top_k_accuracy",
]
