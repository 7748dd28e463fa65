"""Choose a model's tokenizer and the most tokens in an item, and check that they suit the model."""

from __future__ import annotations

import os
from typing import Any

import transformers

from learnkit.data.model_limits import RESIZE, count_embeddings, count_positions
from learnkit.text.saved_folder import file_in
from learnkit.text.text_loaders import TextDataLoaders
from learnkit.text.tokenize import Tokenize

LONGEST, BLOCK = 512, 128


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
    trained_on = getattr(model.config.get_text_config(), "max_position_embeddings", 2**24)
    limit = min(tokenizer.model_max_length, count_positions(model) or trained_on)
    if (dls.seq_len or 0) > limit:
        raise ValueError(f"seq_len={dls.seq_len} is past this model's limit of {limit} tokens.")
    seq_len = dls.seq_len or min(limit, BLOCK if dls.task == "continue" else LONGEST)
    return Tokenize(tokenizer, seq_len, dls.task, list(dls.columns), n_rows)
