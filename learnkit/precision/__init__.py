"""Half precision for any torch model, with or without a Learner."""

from learnkit.precision.convert import Precision, exact_weights, masters, precision_of, set_precision
from learnkit.precision.mixed_training import MixedTraining
from learnkit.precision.pins import pins_of, set_pins
from learnkit.precision.scaler import LossScaler, NonFiniteError

__all__ = [
    "LossScaler",
    "MixedTraining",
    "NonFiniteError",
    "Precision",
    "exact_weights",
    "masters",
    "pins_of",
    "precision_of",
    "set_pins",
    "set_precision",
]
