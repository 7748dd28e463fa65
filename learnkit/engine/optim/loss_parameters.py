"""Which of a loss's parameters train with the model."""

from typing import Any

from torch import nn

from learnkit.data import HeadsLoss
from learnkit.state.modules import is_stock


def loss_parameters(loss_func: Any, model: nn.Module) -> dict[str, nn.Parameter]:
    """By name: its own, such as class centres or a temperature, but not those of a perceptual network or a teacher."""
    if not isinstance(loss_func, nn.Module) or not (own := _own(loss_func)):
        return {}
    own -= set(model.parameters())
    return {name: p for name, p in loss_func.named_parameters() if p in own and p.requires_grad}


def _own(loss_func: nn.Module) -> set[nn.Parameter]:
    if isinstance(loss_func, HeadsLoss):
        return {p for part in loss_func.held for p in _own(part)}
    parts = [child for child in loss_func.children() if not _is_network(child)]
    return {*loss_func.parameters(recurse=False), *(p for part in parts for p in part.parameters())}


def _is_network(module: nn.Module) -> bool:
    """Whether it has layers with weights, other than one that could hold a row for each class."""
    stock = (m for m in module.modules() if is_stock(m) and not isinstance(m, (nn.ParameterList, nn.ParameterDict)))
    layers = [type(m) for m in stock if list(m.parameters(recurse=False))]
    return layers not in ([], [nn.Linear], [nn.Embedding])
