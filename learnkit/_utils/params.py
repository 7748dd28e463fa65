"""The parameters of an optimizer."""

from torch import Tensor
from torch.optim import Optimizer


def params_of(opt: Optimizer) -> list[Tensor]:
    return [p for group in opt.param_groups for p in group["params"]]
