"""A classifier's head: the layers that its class adds to its base model, and the base's pooler if it has one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils import shards
from learnkit._utils.outputs import head_outputs
from learnkit.precision import masters
from learnkit.text.backbone import unwrapped

FARTHEST_MEAN = 20  # In standard deviations. With no bias, the error was some 4% of the mean.


def head_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that hold weights. A model that names no base, or adds nothing to it, has its last linear layer."""
    plain = unwrapped(model)
    # peft trains a copy of each of its `modules_to_save`, and keeps the original beside it.
    modules = {name: m for name, m in plain.named_modules() if "original_module" not in name and "lora_" not in name}
    base = getattr(plain, "base_model", plain)
    in_base = set(base.modules())
    added = {name: m for name, m in modules.items() if m not in in_base and list(m.parameters(recurse=False))}
    if not added:
        return dict([(name, m) for name, m in modules.items() if isinstance(m, nn.Linear)][-1:])
    in_pooler = set(base.pooler.modules()) if isinstance(getattr(base, "pooler", None), nn.Module) else set()
    return {name: m for name, m in modules.items() if m in in_pooler and type(m) is nn.Linear} | added


def output_layer(model: nn.Module) -> nn.Linear:
    """The layer of the head that gives the scores."""
    n_out = getattr(getattr(model, "config", None), "num_labels", None)  # A user's wrapper may have no config.
    fitting = [m for m in head_layers(model).values() if isinstance(m, nn.Linear) and n_out in (None, m.out_features)]
    if not fitting:
        raise TypeError(
            f"This {type(unwrapped(model)).__name__} has no linear head with {n_out} outputs. Pass the model's name "
            "or folder, or load it with AutoModelForSequenceClassification."
        )
    return fitting[-1]


def body_and_head(model: nn.Module) -> list[list[nn.Parameter]]:
    head = dict.fromkeys(p for layer in head_layers(model).values() for p in layer.parameters(recurse=False))
    return [[p for p in model.parameters() if p not in head], list(head)]


def layers_to_save(model: nn.Module, new: Collection[str]) -> list[str]:
    """What adapters must train and save whole: the head's linear layers, and any layer that has `new` weights."""
    linear = [name for name, layer in head_layers(model).items() if type(layer) is nn.Linear]
    return sorted({*linear, *(key.rpartition(".")[0] for key in new)})


def hidden_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The head's square linear layers before the output layer."""
    output = output_layer(model)
    linear = {name: m for name, m in head_layers(model).items() if type(m) is nn.Linear and m is not output}
    return {name: m for name, m in linear.items() if m.in_features == m.out_features}


@torch.no_grad()
def make_identity(layer: nn.Linear) -> None:
    """The layers after it then get the encoder's own features."""
    masters.assign(layer.weight, shards.like(torch.eye(layer.in_features, device=layer.weight.device), layer.weight))
    if layer.bias is not None:
        masters.assign(layer.bias, shards.like(torch.zeros(layer.in_features, device=layer.bias.device), layer.bias))


@torch.no_grad()
def start_from_the_mean(output: nn.Linear, amounts: Tensor) -> None:
    mean, std = amounts.mean(0), amounts.std(0, correction=0)
    if output.bias is None and (mean.abs() > FARTHEST_MEAN * std)[std > 0].any():
        raise ValueError(
            "This model's head has no bias, so it cannot fit numbers that lie this far from zero for their spread. "
            "Subtract their mean, or pass mean_pooled=True."
        )
    output.weight *= std[:, None].to(output.weight)
    if output.bias is not None:
        output.bias.copy_(mean)


@contextmanager
def reading_features(model: nn.Module, output: nn.Linear) -> Iterator[Callable[[Any], Tensor]]:
    """Yields a function from the model's result to what `output` scored for each text.

    A decoder scores every token and then picks one. It is handed their features instead, and picks among those.
    """
    seen: list[Tensor] = []

    def read(layer: nn.Module, inputs: tuple[Tensor], scores: Tensor) -> Tensor:
        if scores.ndim > 2:
            return inputs[0]
        seen.append(inputs[0])
        return scores

    def drop_labels(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {key: value for key, value in kwargs.items() if key != "labels"}

    with output.register_forward_hook(read), model.register_forward_pre_hook(drop_labels, with_kwargs=True):
        yield lambda pred: (seen.pop() if seen else head_outputs(pred)[0]).float()
