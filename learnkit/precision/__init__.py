"""Half precision for any torch model, with or without a Learner."""

from learnkit._utils.errors import NonFiniteError
from learnkit.precision import old_pickles
from learnkit.precision.audit.inference import call_by_hand
from learnkit.precision.autocast import HalfForward
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.record import DTYPES, INPUT, LAYOUT, Precision, WeightMode, lock_of
from learnkit.precision.scaling.scaler import LossScaler
from learnkit.precision.switch import (
    exact_weights,
    half_weights,
    precision_held,
    precision_of,
    set_precision,
    weight_mode,
)
from learnkit.precision.training.mixed_training import MixedTraining

HalfForward.call_by_hand = call_by_hand
old_pickles.register()

__all__ = [
    "DTYPES",
    "INPUT",
    "LAYOUT",
    "LossScaler",
    "MixedTraining",
    "NonFiniteError",
    "Precision",
    "WeightMode",
    "exact_weights",
    "half_weights",
    "lock_of",
    "pins_of",
    "precision_held",
    "precision_of",
    "set_pins",
    "set_precision",
    "weight_mode",
]
