"""Loading a model of transformers, and storing its configuration in an export. Text and vision share this."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

# With these, a configuration could name code or weights to fetch.
_LEFT_OUT = ("auto_map", "custom_pipelines", "quantization_config", "transformers_weights", "use_kernels", "backbone")


def config_to_json(config: Any) -> dict[str, Any]:
    return inert(json.loads(config.to_json_string(use_diff=False)))


def config_from_json(data: Mapping[str, Any]) -> Any:
    """One of transformers' own configurations, made with no network and none of a model's own code."""
    return transformers.AutoConfig.for_model(**inert(data))


def inert(config: Mapping[str, Any]) -> dict[str, Any]:
    if str(config.get("model_type")).startswith("timm"):
        raise ValueError("A model with a timm backbone cannot be rebuilt without a network.")
    kept = (key for key in config if not (key.startswith("_") or key.endswith("_implementation") or key in _LEFT_OUT))
    return {key: inert(config[key]) if isinstance(config[key], Mapping) else config[key] for key in kept}


def from_pretrained(kind: Any, source: Any, has_new_head: bool, **options: Any) -> tuple[Any, set[str]]:
    """The model of the class `kind`, and the names of its weights that `source` lacks.

    Those may only be a pooler's, which many checkpoints lack, or what a new head adds to the base model.
    """
    options.setdefault("use_kernels", False)  # On a GPU, transformers would download code that ignores autocast.
    with _no_load_report():
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    needed = (key for key in new if not has_new_head or key.startswith(f"{model.base_model_prefix}."))
    if lost := sorted(key for key in needed if "pooler." not in key):
        name = source or "The model"
        raise ValueError(f"{name} lacks weights that a {type(model).__name__} needs, such as {lost[0]}.")
    return model, new


@contextmanager
def _no_load_report() -> Iterator[None]:
    """transformers would warn of the new head, which is expected. Other missing weights are refused."""
    logging: Any = transformers.logging
    level = logging.get_verbosity()
    try:
        logging.set_verbosity_error()
        yield
    finally:
        logging.set_verbosity(level)
