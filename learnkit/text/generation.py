"""Run transformers' `generate` in the learner's precision."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from learnkit._utils.attention_backends import without_cudnn_attention
from learnkit._utils.errors import NonFiniteError
from learnkit._utils.memory import giving_way
from learnkit._utils.notices import say
from learnkit._utils.shards import refuse_if_sharded
from learnkit._utils.storable import is_storable
from learnkit._utils.torch_private import all_modules
from learnkit.data import Loader
from learnkit.data.model_limits import check_ids, count_positions
from learnkit.engine.inference import each_batch
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.bypass import Bypass
from learnkit.precision.record import lock_of
from learnkit.state.modules import in_mode
from learnkit.text.backbone import adapted, unwrapped
from learnkit.text.merging import is_tied
from learnkit.text.text_learner import TextLearner
from learnkit.text.tokens.tokenize import Tokenize


class _NotFinite(Exception):
    """Its argument is the tokens so far."""


def declare_special_tokens(model: Any, tokenize: Tokenize) -> None:
    """Name training's end tokens and pad token in the generation config, which every saved form has too."""
    if (config := getattr(unwrapped(model), "generation_config", None)) is None:
        return
    ends = [tokenize.tokenizer.eos_token]
    with suppress(TemplateError):  # Plain texts need no template that works.
        ends += [] if tokenize.is_encoder_decoder else [tokenize.template.end_token]
    ids = [*_listed(config.eos_token_id), *tokenize.tokenizer.convert_tokens_to_ids(list(filter(None, ends)))]
    if tokenize.task == "answer" and len(ends) > 1 and ids and ids[-1] not in _listed(config.eos_token_id):
        _check_can_learn_to_write(model, ends[-1], ids[-1])
    if (ids := list(dict.fromkeys(ids))) != _listed(config.eos_token_id):
        config.eos_token_id = ids
    config.pad_token_id = tokenize.pad_id


def _check_can_learn_to_write(model: Any, token: str, index: int) -> None:
    head = unwrapped(model).get_output_embeddings()
    if adapted(model) and head is not None and not any(p.requires_grad for p in head.parameters()):
        layers = (unwrapped(model).get_input_embeddings(), head)[: 1 if is_tied(unwrapped(model)) else 2]
        rows = {name: [index] for name, layer in unwrapped(model).named_modules() if layer in layers}
        say(
            f"This model was not trained to end its turn with {token}, and its adapters cannot change that token's "
            f"embedding. If its answers do not end, pass lora=peft.LoraConfig(trainable_token_indices={rows})."
        )


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


def generated_ids(learn: TextLearner, prompts: list[Tensor], **options: Any) -> list[list[int]]:
    """What the model writes after each prompt, up to its end token."""
    model: Any = learn.model
    refuse_if_sharded(model, "Generating", "Write the model with save_pretrained, and load it in one process.")
    tokenize, has_users_code = learn.tokenize, not is_storable(options)  # Such as a logits processor.
    options = {"pad_token_id": tokenize.pad_id, "use_cache": True, **options, "return_dict_in_generate": False}
    options |= {"tokenizer": learn.tokenizer} if "stop_strings" in options else {}
    options["logits_processor"] = [_check_finite, *options.get("logits_processor", ())]
    fills = ((prompts, tokenize.pad_id), (list(map(torch.ones_like, prompts)), 0))
    side = "right" if tokenize.is_encoder_decoder else "left"
    ids, mask = (pad_sequence(rows, True, fill, side) for rows, fill in fills)
    check_ids(model, {"input_ids": ids})
    if options["pad_token_id"] is not None:  # A row that has ended is fed this.
        check_ids(model, {"input_ids": torch.as_tensor(options["pad_token_id"]).view(1, 1)})
    if limit := count_positions(model):
        options["stopping_criteria"] = [partial(_is_past, limit), *options.get("stopping_criteria", ())]
    write = partial(model.generate, input_ids=ids.to(learn.device), attention_mask=mask.to(learn.device), **options)
    n_given = count_given(tokenize, prompts)
    with lock_of(model).writing(), in_mode(model, training=False), without_cudnn_attention(learn.device):
        written = giving_way(_generate, learn, write, prompts, has_users_code)[:, n_given:]
    if limit and n_given + written.shape[1] > limit and written.shape[1] != options.get("max_new_tokens"):
        raise ValueError(
            f"The model has only {limit} positions, and had not finished after a prompt of {ids.shape[1]} tokens. "
            f"Shorten the prompt, or pass max_new_tokens={written.shape[1]} or less."
        )
    ends = _listed(
        options.get("eos_token_id", (options.get("generation_config") or model.generation_config).eos_token_id)
    )
    return [list(takewhile(lambda token: token not in ends, row)) for row in written.tolist()]


def count_given(tokenize: Tokenize, prompts: list[Tensor]) -> int:
    """The decoder's positions that are taken before it writes."""
    return 1 if tokenize.is_encoder_decoder else max(map(len, prompts))


def _generate(learn: TextLearner, write: Callable[[], Tensor], prompts: list[Tensor], has_users_code: bool) -> Tensor:
    """After an overflow, it audits the tokens so far and starts again."""
    bypass = Bypass(learn.model, all_modules(learn.model), replayed=())
    bypass(partial(_audit, learn, prompts, None))  # Which also shows what `bypass` can leave out.
    while True:
        try:
            with learn.as_predicted():
                return write() if has_users_code or learn.precision == "fp32" else _in_half(learn, write, bypass)
        except _NotFinite as error:
            pins = learn.pins
            _audit(learn, prompts, error.args[0])
            if learn.pins == pins:
                raise NonFiniteError("The model's scores for the next token are not finite.") from None


def _in_half(learn: TextLearner, write: Callable[[], Tensor], bypass: Bypass) -> Tensor:
    """As one long forward pass. For each token on its own, the modules' wrappers would double the Python time."""
    with half_scope(learn.model, learn.device.type, learn.dtype, backward=False):
        return half_forward(learn.model, learn.device.type, lambda _: bypass(write), ())  # type: ignore[no-any-return]


def _audit(learn: TextLearner, prompts: list[Tensor], so_far: Tensor | None) -> None:
    """transformers calls the model by itself, so learnkit's own pass comes first and pins what it must.

    so_far: the decoder's tokens, with a row for each beam or sample of each prompt.
    """
    if learn.precision == "fp32":
        return
    tokenize, rows = learn.tokenize, prompts
    if so_far is not None:
        rows = [prompt for prompt in prompts for _ in range(len(so_far) // len(prompts))]
        if not tokenize.is_encoder_decoder:
            width = max(map(len, prompts))
            rows = [ids[width - len(prompt) :] for ids, prompt in zip(so_far, rows, strict=True)]
    batch = tokenize.collate([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in rows])
    if tokenize.decoder_start is not None:
        batch["decoder_input_ids"] = torch.full((len(rows), 1), tokenize.decoder_start) if so_far is None else so_far
    if "logits_to_keep" in inspect.signature(unwrapped(learn.model).forward).parameters:
        batch["logits_to_keep"] = 1
    each_batch(learn.new_loop(loss=False, single=True), learn.loader(Loader([batch])), lambda run: None)


def _check_finite(ids: Tensor, scores: Tensor) -> Tensor:
    if not scores.amax(-1).isfinite().all():
        raise _NotFinite(ids)
    return scores


def _is_past(n_positions: int, ids: Tensor, scores: Any, **_: Any) -> Tensor:
    """The last token is never fed to the model, so it needs no position."""
    return ids.new_full((len(ids),), ids.shape[1] > n_positions, dtype=torch.bool)
