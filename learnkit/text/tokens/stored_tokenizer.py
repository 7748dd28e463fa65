"""A tokenizer as JSON for an export, and back. That needs no network, and no class of the model's own."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SETTINGS = ("chat_template", "truncation_side", "padding_side")


def tokenizer_to_json(tokenizer: Any) -> dict[str, Any]:
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    special = {name: str(token) for name in _SPECIAL if (token := getattr(tokenizer, name)) is not None}
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS}
    return {
        "tokenizer": json.dumps(backend),
        "special": special,
        "inputs": list(tokenizer.model_input_names),
        **settings,
    }


def tokenizer_from_json(data: Mapping[str, Any]) -> Any:
    try:
        backend = Tokenizer.from_str(data["tokenizer"])
    except Exception as error:  # tokenizers raises no narrower one.
        raise ValueError(f"Its tokenizer cannot be read: {error}") from error
    special = {name: data["special"].get(name) for name in _SPECIAL}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=data["inputs"], **special)  # type: ignore[no-untyped-call]
    for name in _SETTINGS:
        setattr(tokenizer, name, data[name])
    return tokenizer
