"""What a script does with a model between two checkpointed fits, which a rerun skips.

The end of a fit stays on disk if the script went on to use it. Where an end is gone, a later fit's weights stand in,
and the script's own `save` or `export` must not replace the first run's files with those.
"""

import warnings
from pathlib import Path
from weakref import WeakSet

from torch import nn

from learnkit._utils.notices import say

_models: WeakSet[nn.Module] = WeakSet()
unused: WeakSet[nn.Module] = WeakSet()
"""Models that no learner has predicted with, or loaded a file into, since their last checkpointed fit."""


def mark(model: nn.Module) -> None:
    _models.add(model)


def clear(model: nn.Module) -> None:
    _models.discard(model)


def may_write(model: nn.Module, path: Path) -> bool:
    if model not in _models:
        return True
    if path.exists():
        say(f"Left {path} as it is, since the learner does not have the weights of the fit that was skipped.")
        return False
    warnings.warn(f"{path} does not get the weights of the fit that was skipped, whose end is gone.", stacklevel=2)
    return True
