"""Choose a model's tokenizer and the most tokens in an item, and check that they suit the model."""

from __future__ import annotations

import copy
import os
from typing import Any

import transformers

from learnkit.data.model_limits import RESIZE, count_embeddings, count_positions
from learnkit.text.data.text_loaders import TextDataLoaders
from learnkit.text.folders.saved_folder import file_in
from learnkit.text.tokens.tokenize import Tokenize

LONGEST, BLOCK, NO_LIMIT = 512, 128, 2**24


def tokenize_for(dls: TextDataLoaders, source: Any, model: Any, tokenizer: Any) -> Tokenize:
    tokenizer = source if tokenizer is None and file_in(source, "tokenizer_config.json") else tokenizer
    if tokenizer is None and not model.name_or_path:
        raise ValueError("This model was not loaded by name, so pass its tokenizer=.")
    if tokenizer is None or isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer or model.name_or_path)
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(f"learnkit needs a tokenizer that is backed by `tokenizers`, not a {type(tokenizer).__name__}.")
    # One more is let through, since it is usually a pad token or an image's placeholder, which needs no embedding.
    if len(tokenizer) > (n_rows := count_embeddings(model) or len(tokenizer)) + 1:
        raise ValueError(f"The tokenizer has {len(tokenizer):,} tokens, but the model knows only {n_rows:,}. {RESIZE}")
    limit = min(tokenizer.model_max_length, most_positions(model))
    if (dls.seq_len or 0) > limit:
        raise ValueError(f"seq_len={dls.seq_len} is past this model's limit of {limit} tokens.")
    seq_len = dls.seq_len or min(limit, BLOCK if dls.task == "continue" else LONGEST)
    is_lm = dls.task != "classify"
    start = _decoder_start(model) if is_lm and model.config.is_encoder_decoder else None
    tokenize = Tokenize(_own_copy(tokenizer), seq_len, dls.task, list(dls.columns), n_rows, start, reading=dls.reading)
    own = tokenize.tokenizer
    if own.pad_token_id != tokenize.pad_id == own.eos_token_id:
        own.pad_token = own.eos_token
    if is_lm and not tokenize.is_encoder_decoder:  # It continues from the prompt's end.
        own.truncation_side = "left"
    return tokenize


def most_positions(model: Any) -> int:
    """Those in its table, or else as many as it was trained on."""
    trained_on: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return count_positions(model) or (trained_on if trained_on > 0 else NO_LIMIT)  # XLNet says -1.


def _own_copy(tokenizer: Any) -> Any:
    """With its own settings, and the same vocabulary."""
    return copy.deepcopy(tokenizer, {id(tokenizer.backend_tokenizer): tokenizer.backend_tokenizer})


def _decoder_start(model: Any) -> int:
    config = model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int):
        raise ValueError("Set the model's generation_config.decoder_start_token_id to the first token of an answer.")
    return start
