"""The callbacks that come with learnkit, one in each file."""

from learnkit.callbacks.checkpoint import Checkpoint
from learnkit.callbacks.csv_logger import CSVLogger
from learnkit.callbacks.cutmix import CutMix
from learnkit.callbacks.early_stopping import EarlyStoppingCallback
from learnkit.callbacks.ema import EMA
from learnkit.callbacks.gradient_accumulation import GradientAccumulation
from learnkit.callbacks.gradient_clip import GradientClip
from learnkit.callbacks.mixed_precision import MixedPrecision
from learnkit.callbacks.mixup import MixUp
from learnkit.callbacks.mlflow_logger import MLflowCallback
from learnkit.callbacks.progress import ProgressCallback
from learnkit.callbacks.recorder import Recorder
from learnkit.callbacks.reduce_lr import ReduceLROnPlateau
from learnkit.callbacks.save_model import SaveModelCallback
from learnkit.callbacks.schedule import (
    ParamScheduler,
    SchedCos,
    SchedExp,
    SchedLin,
    SchedNo,
    SchedPoly,
    combine_scheds,
    combined_cos,
)
from learnkit.callbacks.show_graph import ShowGraphCallback
from learnkit.callbacks.tensorboard_logger import TensorBoardCallback
from learnkit.callbacks.terminate_on_nan import TerminateOnNaNCallback
from learnkit.callbacks.tracker import TrackerCallback
from learnkit.callbacks.wandb_logger import WandbCallback

__all__ = [
    "EMA",
    "CSVLogger",
    "Checkpoint",
    "CutMix",
    "EarlyStoppingCallback",
    "GradientAccumulation",
    "GradientClip",
    "MLflowCallback",
    "MixUp",
    "MixedPrecision",
    "ParamScheduler",
    "ProgressCallback",
    "Recorder",
    "ReduceLROnPlateau",
    "SaveModelCallback",
    "SchedCos",
    "SchedExp",
    "SchedLin",
    "SchedNo",
    "SchedPoly",
    "ShowGraphCallback",
    "TensorBoardCallback",
    "TerminateOnNaNCallback",
    "TrackerCallback",
    "WandbCallback",
    "combine_scheds",
    "combined_cos",
]
