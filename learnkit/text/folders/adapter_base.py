"""What a folder of adapters notes about their base model, which it does not hold, and how loading uses that."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from learnkit.checkpoint.state_dicts import some
from learnkit.data.model_limits import count_embeddings
from learnkit.precision.masters import can_be_half, exact_values
from learnkit.text.folders.saved_folder import (
    ADAPTER_WEIGHTS,
    BASE_SAMPLES,
    GENERATION_CONFIG,
    base_of,
    file_in,
    json_in,
)

_N_SAMPLES = 16
_ROUNDING = torch.finfo(torch.bfloat16).eps  # A checksum would refuse the same base in another dtype.
_NEAR_ZERO = 1e-6  # fp16 keeps few digits of smaller values.


def write_base(adapters: Any, folder: Path) -> None:
    """`adapters` is peft's wrapper of the model."""
    (folder / BASE_SAMPLES).write_text(json.dumps(_samples(adapters)), "utf-8")
    if (base := adapters.get_base_model()).can_generate():
        base.generation_config.to_json_file(folder / GENERATION_CONFIG)


def is_resized(adapters: Any) -> bool:
    """Whether the vocabulary has another size than the base's. peft's own test fails offline."""
    published = json_in(adapters.config.name_or_path or None, "config.json")
    size = (published.get("text_config") or published).get("vocab_size")
    return size not in (None, getattr(adapters.config.get_text_config(), "vocab_size", size))


def restore_base(base: Any, source: Any) -> None:
    """Give a newly loaded base the vocabulary's size and the generation settings that its adapters were saved with."""
    name = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    shapes = (shape for key, shape in saved_shapes(source).items() if f".{name}." in key and key.endswith(".weight"))
    if (n_rows := next(shapes, [None])[0]) not in (None, count_embeddings(base)):
        base.resize_token_embeddings(n_rows, mean_resizing=False)
    if base.can_generate() and file_in(source, GENERATION_CONFIG):
        base.generation_config = transformers.GenerationConfig.from_pretrained(source)


def load_adapters(base: Any, source: Any) -> Any:
    """Raises if the base is not the one that they were trained on."""
    adapters = peft.PeftModel.from_pretrained(base, source, is_trainable=True)
    if saved := json_in(source, BASE_SAMPLES):
        own = _samples(adapters)
        if changed := [name for name in saved if name in own and not _agree(saved[name], own[name])]:
            raise ValueError(
                f"The adapters in {source} were trained on other weights than {base_of(source)} has now: "
                f"{some(changed)}. Put that base back, or name its place in adapter_config.json. To use them on this "
                f"one anyway, delete {BASE_SAMPLES}."
            )
    return adapters


def saved_shapes(source: Any) -> dict[str, list[int]]:
    """The shape of each tensor in a folder of adapters."""
    if (file := file_in(source, ADAPTER_WEIGHTS)) is None:
        return {}
    with safe_open(file, "pt") as saved:
        return {key: saved.get_slice(key).get_shape() for key in saved.keys()}  # noqa: SIM118


def _samples(adapters: Any) -> dict[str, list[float]]:
    """Of the base's weights, but for 4-bit ones, and for heads and poolers, which may be new at each load."""
    left_out = (".original_module.", "pooler.", *(f".{name}." for name in adapters.peft_config))
    weights = adapters.get_base_model().named_parameters()
    return {
        name: _sample(exact_values(p, spare_gpu=True))
        for name, p in weights
        if can_be_half(p) and p.numel() and not any(part in f".{name}." for part in left_out)
    }


def _sample(weight: Tensor) -> list[float]:
    """Its extremes, and evenly spaced values."""
    flat = weight.flatten()
    spaced = flat[:: len(flat) // _N_SAMPLES + 1]
    return [float(f"{value:.5g}") for value in torch.cat([torch.stack(flat.aminmax()), spaced]).tolist()]


def _agree(saved: list[float], own: list[float]) -> bool:
    a, b = (torch.tensor(values, device="cpu") for values in (saved, own))
    return a.shape == b.shape and torch.allclose(a, b, _ROUNDING, _NEAR_ZERO, equal_nan=True)
