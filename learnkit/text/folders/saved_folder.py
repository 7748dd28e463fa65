"""What a folder from `save_pretrained` holds beside a model's own weights: adapters, a head, and its classes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from learnkit.data.targets.kinds import brief

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION_CONFIG, POOLING_CONFIG = "generation_config.json", "1_Pooling/config.json"
BASE_SAMPLES = "base_samples.json"
CLASSES = "classes.json"  # peft writes no configuration, which is where transformers has them.


def file_in(source: Any, name: str) -> str | None:
    """From a folder or from the Hugging Face Hub."""
    try:
        return cached_file(source, name) if isinstance(source, (str, os.PathLike)) else None
    except OSError:
        return None


def json_in(source: Any, name: str) -> Any:
    return json.loads(Path(file).read_text("utf-8")) if (file := file_in(source, name)) else {}


def base_of(source: Any) -> str | None:
    """The model that these adapters are for, if they are adapters."""
    return json_in(source, ADAPTER_CONFIG).get("base_model_name_or_path")  # type: ignore[no-any-return]


def embeds_by_mean(source: Any) -> bool:
    """Whether this is a sentence-transformers model that says so."""
    pooling = json_in(source, POOLING_CONFIG)
    return bool(pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean")


def has_head_for(source: Any, names: list[str]) -> bool:
    """Raises if it is for these classes in another order."""
    config = source.config.to_dict() if hasattr(source, "config") else json_in(source, "config.json")
    labels = json_in(source, CLASSES) or config.get("id2label") or {}
    saved = [str(labels[key]) for key in sorted(labels, key=int)]
    theirs, ours = ([name.casefold() for name in side] for side in (saved, names))
    if theirs != ours and sorted(theirs) == sorted(ours):
        order = [names[ours.index(name)] for name in theirs]
        raise ValueError(
            f"This model numbers its classes in another order. Build the loaders with vocab={brief(order)}."
        )
    return theirs == ours
