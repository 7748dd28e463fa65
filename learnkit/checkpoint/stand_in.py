"""Models that hold a later fit's weights in place of a skipped fit's, whose end is no longer on disk.

The script's own `save` or `export` after that fit would replace the right weights, from the first run, with these.
"""

import warnings
from pathlib import Path
from weakref import WeakSet

from torch import nn

from learnkit._utils.notices import say

_models: WeakSet[nn.Module] = WeakSet()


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
