"""A fastai-style Learner for PyTorch whose `to_fp16()` simply works."""

import os
from typing import TYPE_CHECKING

if not os.path.isdir(os.path.join(__path__[0], "callbacks")):  # In a clone on Windows, the link is a text file.
    __path__.append(os.path.dirname(__path__[0]))

from learnkit._utils.cancel import (
    CancelBackwardException,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelStepException,
    CancelTrainException,
    CancelValidException,
)
from learnkit._utils.collectives import ProcessError
from learnkit._utils.errors import NonFiniteError
from learnkit._utils.fastai_hints import missing_from
from learnkit.analysis.interpretation import ClassificationInterpretation, Interpretation, SegmentationInterpretation
from learnkit.checkpoint.file_format import CheckpointError
from learnkit.data import (
    Boxes,
    Category,
    DataLoaders,
    HeadsLoss,
    Mask,
    MultiCategory,
    Normalize,
    Number,
    Picture,
    Points,
    to_half,
)
from learnkit.distributed.launcher import notebook_launcher
from learnkit.engine.events import Callback, Run
from learnkit.export import ExportError
from learnkit.learner import Learner
from learnkit.metrics import (
    CohenKappa,
    Dice,
    DiceMulti,
    F1Score,
    F1ScoreMulti,
    MeanIoU,
    Precision,
    PrecisionMulti,
    R2Score,
    Recall,
    RecallMulti,
    RocAuc,
    accuracy,
    accuracy_multi,
    error_rate,
    mae,
    mse,
    on_head,
    rmse,
    skm_to_learnkit,
    top_k_accuracy,
)
from learnkit.serving import load_learner
from learnkit.state.seed import set_seed

__version__ = "0.3.0.dev0"

__all__ = [
    "Boxes",
    "Callback",
    "CancelBackwardException",
    "CancelBatchException",
    "CancelEpochException",
    "CancelFitException",
    "CancelStepException",
    "CancelTrainException",
    "CancelValidException",
    "Category",
    "CheckpointError",
    "ClassificationInterpretation",
    "CohenKappa",
    "DataLoaders",
    "Dice",
    "DiceMulti",
    "ExportError",
    "F1Score",
    "F1ScoreMulti",
    "HeadsLoss",
    "Interpretation",
    "Learner",
    "Mask",
    "MeanIoU",
    "MultiCategory",
    "NonFiniteError",
    "Normalize",
    "Number",
    "Picture",
    "Points",
    "Precision",
    "PrecisionMulti",
    "ProcessError",
    "R2Score",
    "Recall",
    "RecallMulti",
    "RocAuc",
    "Run",
    "SegmentationInterpretation",
    "accuracy",
    "accuracy_multi",
    "error_rate",
    "load_learner",
    "mae",
    "mse",
    "notebook_launcher",
    "on_head",
    "rmse",
    "set_seed",
    "skm_to_learnkit",
    "to_half",
    "top_k_accuracy",
]

if not TYPE_CHECKING:  # A type checker would take any name for present.
    __getattr__ = missing_from(__name__)
