"""Check a batch on the host against the sizes of tables inside the model. On a GPU, an index past one is fatal.

These are the tables of Hugging Face models and of torchvision's detectors. The step guards all other embeddings, but
only on a GPU, and not in `generate` or in compiled code.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

RESIZE = "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."

_MOST_RESERVED = 2  # Rows of a position table that RoBERTa, BART and OPT do not use for positions.
_DETECTOR_CLASSES: tuple[Callable[[Any], int], ...] = (
    attrgetter("roi_heads.box_predictor.cls_score.out_features"),
    attrgetter("head.classification_head.num_classes"),
    attrgetter("head.classification_head.num_columns"),
)


def has_tables(model: nn.Module | None) -> bool:
    """Whether any of these checks may apply."""
    return any(hasattr(model, name) for name in ("config", "anchor_generator", "roi_heads"))


def check_ids(model: nn.Module, inputs: Any) -> None:
    """Raise if a batch's inputs hold a token that has no embedding, or too long a text."""
    if not isinstance(inputs, Mapping):
        return
    ids, config = inputs.get("input_ids"), _text_config(model)
    # Beside images or audio, ids past the table are placeholders that the model replaces.
    has_media = any(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 for x in inputs.values())
    if not isinstance(ids, Tensor) or config is None or has_media:
        return
    _check_range(ids, count_embeddings(model), "token id", RESIZE)
    n_types = getattr(config, "type_vocab_size", None)
    _check_range(inputs.get("token_type_ids"), n_types, "token type", "Use the model's own tokenizer.")
    is_long = ids.shape[-1] > (getattr(config, "max_position_embeddings", None) or ids.shape[-1]) - _MOST_RESERVED
    if is_long and "position_ids" not in inputs and (limit := count_positions(model)) and ids.shape[-1] > limit:
        raise ValueError(f"A text has {ids.shape[-1]} tokens, but the model only {limit} positions. Lower seq_len.")


def check_labels_for_own_loss(y: Any, n_classes: int) -> None:
    """Raise if a model that computes its own loss has no class for one of these labels."""
    if isinstance(y, (list, tuple)) and y and isinstance(y[0], Mapping):
        advice = "A detector needs num_classes=len(dls.vocab), which counts the background as class 0."
        for boxes in y:
            _check_range(boxes.get("labels"), n_classes, "label", advice, "classes")
    elif isinstance(y, Tensor) and y.is_cpu and not y.is_floating_point():
        advice = "Number the classes from 0, set num_labels to their count, and give unlabelled targets the label -100."
        _check_range(y[y.long() != -100], n_classes, "label", advice, "classes")


def count_classes(model: Any) -> int | None:
    """The classes of the loss that a detector or a Hugging Face model computes. None if its labels go unchecked."""
    name, lookups = type(model).__name__, list(_DETECTOR_CLASSES)
    if _text_config(model) is not None and name.endswith("Classification") and model.config.num_labels > 1:
        lookups = [attrgetter("config.num_labels")]
    elif _text_config(model) is not None and name.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
        lookups = [lambda model: model.get_output_embeddings().out_features]
    for lookup in lookups:
        with suppress(AttributeError):
            return int(lookup(model))
    return None


def count_embeddings(model: Any) -> int | None:
    """The number of tokens that a Hugging Face model knows."""
    with suppress(AttributeError, NotImplementedError):
        return len(model.get_input_embeddings().weight)
    return None


def count_positions(model: nn.Module) -> int | None:
    """The most tokens that a Hugging Face model can take, if it looks positions up in a table rather than computing."""
    most: int = getattr(_text_config(model), "max_position_embeddings", None) or 0
    for name, module in model.named_modules() if most else ():
        tables = dict(module.named_buffers(recurse=False))
        if isinstance(module, nn.Embedding):
            tables[name.rpartition(".")[2]] = module.weight
        for key, table in tables.items():
            if ("pos" in key or key == "wpe") and table.ndim == 2 and most <= len(table) <= most + _MOST_RESERVED:
                padding = getattr(module, "padding_idx", None)  # RoBERTa's positions start after it.
                return int(most if padding is None else min(most, len(table) - padding - 1))
    return None


def _text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None


def _check_range(ids: Any, count: int | None, what: str, advice: str, table: str = "embeddings for those") -> None:
    if not (count and isinstance(ids, Tensor) and ids.is_cpu and ids.numel()):
        return
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= count:
        raise ValueError(
            f"The batch holds the {what} {low if low < 0 else high}, but the model has only {count} {table} "
            f"(0 to {count - 1}). {advice}"
        )
