"""The callbacks that come with learnkit, one feature a file."""

from learnkit.callbacks.mixed_precision import MixedPrecision
from learnkit.callbacks.progress import ProgressCallback
from learnkit.callbacks.recorder import Recorder
from learnkit.callbacks.schedule import ParamScheduler, SchedCos, SchedExp, SchedLin, combined_cos

__all__ = [
    "MixedPrecision",
    "ParamScheduler",
    "ProgressCallback",
    "Recorder",
    "SchedCos",
    "SchedExp",
    "SchedLin",
    "combined_cos",
]
