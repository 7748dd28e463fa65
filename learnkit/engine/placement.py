"""Which device a learner's model goes to, and what its loaders follow."""

from dataclasses import dataclass

import torch
from torch import nn

from learnkit._utils import shards
from learnkit._utils.collectives import own_device
from learnkit._utils.memory import giving_way
from learnkit._utils.shards import is_sharded
from learnkit._utils.torch_private import prepare_fsdp
from learnkit.data import DataLoaders
from learnkit.engine.calls.objective import LossFunc
from learnkit.engine.world import World
from learnkit.precision import precision_of
from learnkit.precision.record import DTYPES
from learnkit.state.modules import device_of


@dataclass(eq=False)
class Placement:
    """What a learner's loaders follow. They do not refer to the learner, so a dropped one is freed at once."""

    model: nn.Module
    loss_func: LossFunc | None
    has_custom_step: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[precision_of(self.model)]

    @property
    def device(self) -> torch.device:
        return device_of(self.model)


def on_device(model: nn.Module, device: torch.device | str) -> nn.Module:
    """A model that the user has sharded stays where it is."""
    if is_sharded(model):
        prepare_fsdp(model)
        return model
    if any(map(shards.is_shard, model.parameters())):
        raise ValueError("Only parts of this model are sharded. Call fully_shard on the whole model too.")
    return giving_way(model.to, device)


def default_device(model: nn.Module, dls: DataLoaders, world: World) -> torch.device:
    """Where the user put the data or the model, or else the best there is."""
    if world.size > 1 and dls.device != torch.device("cpu"):  # A script's `.cuda()` would put all on one GPU.
        return own_device()
    if dls.device is not None or device_of(model).type != "cpu":
        return dls.device or device_of(model)
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
