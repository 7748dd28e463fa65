"""Add a model's adapters into its weights, on an fp32 copy in host memory."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from learnkit.precision.masters import can_be_half, exact_values
from learnkit.precision.switch import set_precision
from learnkit.text.backbone import adapted


def adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def merged(model: Any) -> Any:
    """A model with no adapters and the same outputs. It is in fp32, since half would round a small update away."""
    _check_mergeable(model)
    exact = {
        id(p): nn.Parameter(exact_values(p, spare_gpu=True).to("cpu", torch.float32, copy=True), requires_grad=False)
        for p in filter(can_be_half, model.parameters())
    }
    model = copy.deepcopy(model, exact)
    set_precision(model, "fp32")
    adapters = adapted(model.cpu())
    was_tied = is_tied(adapters.get_base_model())
    # An update to a tied head would otherwise reach the embeddings too.
    untie(adapters, (layer.get_base_layer() for layer in adapter_layers(adapters)))
    plain = adapters.merge_and_unload(safe_merge=True)
    if was_tied and not is_tied(plain):
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
        untie(plain, plain.modules())  # With that setting, BART's encoder and decoder each load their own embeddings.
    if adapters is model:
        return plain
    model.encoder = plain
    return model


def _check_mergeable(model: nn.Module) -> None:
    if (adapters := adapted(model)) is None:
        raise ValueError("merge=True needs adapters from lora= or peft.get_peft_model, not from add_adapter.")
    if adapters.active_peft_config.is_prompt_learning:
        raise ValueError("Virtual tokens cannot be merged into a model's weights. Save them with merge=False.")
    if getattr(adapters, "is_quantized", False) and adapter_layers(adapters):
        raise ValueError(
            "Merging into 4-bit weights would round the adapters away. Save them with merge=False, build a learner "
            "from that folder without load_in_4bit, and merge that one."
        )


def is_tied(model: Any) -> bool:
    """Whether the head's weight is the embeddings'."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def untie(model: nn.Module, layers: Iterable[Any]) -> None:
    """Give each of these layers a weight of its own."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in set(layers):
        if isinstance(weight := getattr(layer, "weight", None), nn.Parameter) and uses[weight] > 1:
            layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
