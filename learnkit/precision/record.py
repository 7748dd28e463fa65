"""What learnkit notes on each module of a model, so that a part can be copied, pickled or reused as a whole can."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import own_parameters, recheck_when_compiled
from learnkit.precision import masters
from learnkit.precision.device_rules import keep_flat
from learnkit.state.lock import ModelLock

Precision = Literal["fp32", "fp16", "bf16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

RECORD = "_learnkit"
OWNER = "_learnkit_owner"  # On a half model's weights: its `Record.owner`. 0 on those that were half before.
INPUT, LAYOUT = "<input>", "<channels_last>"  # Pins that are not modules.

half_modules: WeakSet[nn.Module] = WeakSet()
checked_owners: set[int] = set()
"""The half models whose gradients all come from backward passes that learnkit has made and found finite."""


class WeightMode(IntEnum):
    """What the parameters of a half model hold, and how its modules compute."""

    HALF = 0  # Half copies.
    MASTER = 1  # The masters, and a half copy is made for each op. Frozen weights that arrived in half stay half.
    REFERENCE = 2  # The masters, and the modules compute in fp32. No weight that arrived in half is widened for this.
    EXACT = 3  # A plain fp32 model.


# The names in pickled models of 0.2.0.
Form = WeightMode
_RENAMED = {"form": "mode", "inferred": "inference_batches", "covered": "audited_ranges"}


@dataclass(eq=False)
class Record:
    dtype: torch.dtype = torch.float32
    device_type: str = "cpu"
    mode: WeightMode = WeightMode.HALF
    in_scope: bool = False  # A `with` block has set the mode, and only its end changes that.
    owner: int = 0  # The id of the model that this module was last switched with. A copy keeps its original's.
    pins: dict[str, str] = field(default_factory=dict)  # Why the module (""), or a root's INPUT or LAYOUT, is pinned.
    model_has_pins: bool = False  # On this module or another.
    lock: ModelLock = field(default_factory=ModelLock)  # One for all the modules of a model.

    # Only a root's are read.
    is_root: bool = False
    in_a_fit: bool = False
    audited: bool = True  # Whether calls by hand are.
    masks: bool = False  # The model's output holds -inf in fp32 too.
    channels_last: bool = False
    pin_changes: int = 0
    memory_notices: tuple[str, ...] = ()  # What the audit has told the user about a lack of memory.
    inference_batches: int = 0  # Since the weights last changed. Audits are due by this count.
    audited_ranges: list[tuple[float, float]] = field(default_factory=list)  # The input sizes that those audits cover.

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_RENAMED.get(key, key): value for key, value in state.items()}
        vars(self).update(vars(Record()) | state, in_scope=False, in_a_fit=False, channels_last=False)


def record(module: nn.Module) -> Record:
    """The module's record, made on first use."""
    found: Record = module.__dict__.get(RECORD) or module.__dict__.setdefault(RECORD, Record())
    return found


def lock_of(model: nn.Module) -> ModelLock:
    return record(model).lock


def weights_of(module: nn.Module) -> list[Tensor]:
    """A module's own parameters."""
    return [p for p in own_parameters(module).values() if p is not None]


@torch.inference_mode(False)
def begin_training(owner: int) -> None:
    """Put the masters into a half model, and into its deep copies: a teacher may follow it by very small steps."""
    for module in list(half_modules):
        if (own := record(module)).owner == owner and own.mode <= WeightMode.MASTER:
            own.mode = WeightMode.MASTER
            for p in weights_of(module):
                if p.requires_grad or not masters.arrived_half(p):
                    masters.widen(p)
            recheck_when_compiled(module)
            keep_flat(module)


def refresh_half_copies(modules: list[nn.Module]) -> None:
    """Bring edits that were made through a `state_dict` to the half weights."""
    for module in modules:
        for p in own_parameters(module).values():
            if p is not None and masters.is_stale(p):
                with lock_of(module).writing():
                    masters.exact_values(p)
