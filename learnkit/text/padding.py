"""Keep padding out of a classifier's scores, so that a text gets the same ones alone and in any batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.engine.calls.model_call import ModelCall
from learnkit.state.modules import device_of, in_mode
from learnkit.state.rng import seeded
from learnkit.text.data.texts import TokenizedTexts
from learnkit.text.head import output_layer, reading_features
from learnkit.text.tokens.tokenize import Tokenize

TRIAL_PADDING = 7
# The relative change in a text's features that rounding may explain. A GPU may use TF32, which rounds as fp16 does.
FP32_ON_CPU, FP32_ON_GPU, HALF = 1e-4, 1e-2, 0.25


def share_padding(model: Any, tokenize: Tokenize) -> None:
    """Give the tokenizer and the model one pad token. A decoder scores the last token that is not its own pad token.

    The model's is preferred, since adapters are saved without a configuration and get their base's.
    """
    tokenizer, text_config = tokenize.tokenizer, model.config.get_text_config()
    special = {i: str(token) for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    own: Any = getattr(text_config, "pad_token_id", None)
    pad_id = own if own in special and own < tokenize.n_embeddings else tokenize.pad_id
    if pad_id in special:  # An ordinary token would become a special one, and split words.
        tokenizer.pad_token = special[pad_id]
    # XLNet scores the last position, whatever it holds. Other models count their positions from the first.
    side = "left" if getattr(text_config, "summary_type", None) == "last" else "right"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side  # The second is what gets saved.
    if not _counts_positions_from_pad_id(model):
        model.config.pad_token_id = text_config.pad_token_id = tokenize.pad_id


def _counts_positions_from_pad_id(model: nn.Module) -> bool:
    """As RoBERTa does. Another id in its saved configuration would shift every position."""
    tables = (m for name, m in model.named_modules() if name.endswith("position_embeddings"))
    return any(getattr(table, "padding_idx", None) is not None for table in tables)


def padding_changes_scores(model: nn.Module, texts: TokenizedTexts) -> bool:
    """Tried on the shortest text. Features are compared rather than scores, which may all be near 0."""
    item = {key: t for key, t in texts[int(texts.lengths.argmin())].items() if key != "labels"}
    length, tokenize = len(item["input_ids"]), texts.tokenize
    alone, padded = (
        _features(model, replace(tokenize, widths=[width]).collate([item], few_widths=True))
        for width in (length, min(length + TRIAL_PADDING, tokenize.seq_len))
    )
    is_fp32 = all(p.dtype == torch.float32 for p in model.parameters())
    rounding = HALF if not is_fp32 else FP32_ON_CPU if alone.is_cpu else FP32_ON_GPU
    return bool((padded - alone).norm() > rounding * alone.norm())


@torch.no_grad()
def _features(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    device = device_of(model)
    with in_mode(model, False), seeded(0, device=device), reading_features(model, output_layer(model)) as features_of:
        return features_of(ModelCall(model)(model, ({key: t.to(device) for key, t in batch.items()},), ()))
