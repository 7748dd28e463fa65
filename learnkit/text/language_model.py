"""Fine-tuning a causal or an encoder-decoder language model, and generating with it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from learnkit.data import DataLoaders
from learnkit.data.model_limits import count_positions
from learnkit.display.results import check_count
from learnkit.display.text_table import TextTable
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Callbacks
from learnkit.engine.loop import Loop
from learnkit.learner import take_options
from learnkit.text import backbone
from learnkit.text.data.text_loaders import TextDataLoaders
from learnkit.text.data.texts import TokenizedTexts
from learnkit.text.generation import count_given, declare_special_tokens, generated_ids
from learnkit.text.loss_only import DropLogits as DropLogits
from learnkit.text.loss_only import LossOnlyCall
from learnkit.text.metrics import Perplexity
from learnkit.text.text_learner import TextLearner, check_loaders
from learnkit.text.tokenizer_choice import most_positions, tokenize_for
from learnkit.text.tokens.conversation import Conversation, is_messages
from learnkit.text.tokens.raw_text import Text, checked_text
from learnkit.text.tokens.tokenize import IGNORED, Tokenize

NEW_TOKENS, SHOWN_TOKENS, MOST_SHOWN_TOKENS = 40, 32, 128


class LanguageModelLearner(TextLearner):
    def __init__(self, dls: DataLoaders, model: Any, loss_func: Any = None, **options: Any) -> None:
        super().__init__(
            dls,
            model,
            loss_func or ModelLoss(shifts=not getattr(dls.preprocess, "is_encoder_decoder", False)),
            **options,
        )
        self.add_cb(DropLogits())
        declare_special_tokens(model, self.tokenize)

    def new_loop(self, cbs: Callbacks = (), **options: Any) -> Loop:
        loop = super().new_loop(cbs, **options)
        run = loop.run
        drops_logits = any(isinstance(cb, DropLogits) for cb in run.cbs)
        if drops_logits and isinstance(run.loss_func, ModelLoss) and run.custom_step is None:
            loop.objective = copy.copy(loop.objective)
            loop.objective.call = LossOnlyCall(run)
        return loop

    def fine_tune(self, epochs: int, base_lr: float | None = None, cbs: Callbacks = (), **options: Any) -> None:  # type: ignore[override]
        """One cycle that peaks at `base_lr`, or at `learn.lr`. There is no new head to train first."""
        self.fit_one_cycle(epochs, base_lr, cbs=cbs, **{"pct_start": 0.1, "div": 10.0, "moms": None, **options})

    def predict(self, item: Any, *, full_size: bool = False) -> tuple[str, Tensor, Tensor]:
        """The likeliest next token: its text, its id, and every token's probability."""
        probs = super().predict(item)[2][-1]
        return self.tokenizer.decode([int(probs.argmax())]), probs.argmax(), probs

    def predict_df(self, items: Any = None, tta: Any = False) -> Any:
        raise ValueError("A language model has no table of predictions. Use generate, which takes a list of prompts.")

    def generate(self, prompt: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """What the model writes after a text or a list of messages; or a list, for a list of those.

        The options are those of transformers. Unless they set a length, it writes up to 40 tokens.
        """
        if hasattr(prompt, "keys") and getattr(prompt, "ndim", 2) != 1:
            raise TypeError("generate takes a text, a list of messages, or a list of texts or of such lists.")
        is_one = isinstance(prompt, str) or is_messages(prompt)
        prompts = [checked_text(item, f"Prompt {i}") for i, item in enumerate([prompt] if is_one else prompt)]
        if max_new_tokens is not None or not options.keys() & {"max_length", "generation_config"}:
            options["max_new_tokens"] = NEW_TOKENS if max_new_tokens is None else max_new_tokens
        tokenize = self._for_prompts(options.get("max_new_tokens", NEW_TOKENS))
        rows = [tokenize(text, f"Prompt {i}")["input_ids"] for i, text in enumerate(prompts)]
        texts = self._written(prompts, rows, **options) if rows else []
        return texts[0] if is_one and len(texts) == 1 else texts

    def _for_prompts(self, n_new: int) -> Tokenize:
        """A causal model's prompt may be longer than training's rows, as far as the model has room."""
        own, positions = self.tokenize, most_positions(self.model)
        return own if own.is_encoder_decoder else replace(own, seq_len=max(own.seq_len, positions - n_new))

    def _written(
        self, prompts: list[Text], rows: list[Tensor], skip_special_tokens: bool = True, **options: Any
    ) -> list[str]:
        written, template, texts = generated_ids(self, rows, **options), self.tokenize.template, []
        for i, ids in enumerate(written):
            at = i * len(rows) // len(written)
            text = self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
            is_answer = skip_special_tokens and self.tokenize.is_templated(prompts[at])
            texts.append(template.answer_in(text, rows[at].tolist(), ids) if is_answer else text)
        return texts

    def show_results(self, max_n: int = 4, dl: Iterable[Any] | None = None, **layout: Any) -> TextTable:
        """Each prompt, or the start of each block, with what really follows and what the model writes.

        A conversation's prompt is its turns before the last answer.
        """
        check_count(max_n)
        loader = self.dls.train if dl is None and self.dls.valid is None else self.loader(dl)
        if isinstance(data := loader.dataset, TokenizedTexts) and not data.is_packed:
            prompts, targets = map(
                list, zip(*(_last_exchange(data.raw.texts[i]) for i in loader.showcased(max_n)), strict=True)
            )
            rows = [data.tokenize(prompt)["input_ids"] for prompt in prompts]
            longest = max(map(len, self.tokenizer(targets, verbose=False)["input_ids"]))
            n_new = min(longest + SHOWN_TOKENS // 2, MOST_SHOWN_TOKENS)  # So that it shows if the model fails to stop.
        else:
            rows, answers = map(list, zip(*_starts_and_rests(loader.showcase(max_n)), strict=True))
            prompts, targets = list(map(self.tokenize.decode, rows)), list(map(self.tokenize.decode, answers))
            n_new = max(map(len, answers)) or SHOWN_TOKENS
            if self.tokenize.task == "answer" and (raw := loader.describe(loader.showcased(max_n))):
                prompts = next(iter(raw.values()))  # Without the chat template.
        if limit := count_positions(self.model):
            n_new = min(n_new, limit + 1 - count_given(self.tokenize, rows))
        written = self._written(prompts, rows, max_new_tokens=n_new, do_sample=False)
        shown = [prompt.shown() if isinstance(prompt, Conversation) else prompt for prompt in prompts]
        return TextTable({"prompt": shown, "target": targets, "generated": written}).show()


def _last_exchange(text: Any) -> tuple[Text, str]:
    if not isinstance(text, Conversation):
        return text  # type: ignore[no-any-return]
    last = text.last_answer()
    asked = max(i for i, message in enumerate(text.messages[:last]) if message["role"] == "user")
    return replace(text, messages=text.messages[: asked + 1]), text.messages[last]["content"]


def _starts_and_rests(batch: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for i, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"], strict=True)):
        ids = ids[mask > 0]
        unscored = int((batch["labels"][i, : len(ids)] == IGNORED).sum()) if "labels" in batch else len(ids)
        cut = unscored or min(SHOWN_TOKENS, len(ids) // 2)
        yield ids[:cut], ids[cut : cut + (MOST_SHOWN_TOKENS if unscored else SHOWN_TOKENS)]


def language_model_learner(
    dls: TextDataLoaders,
    model: Any = "HuggingFaceTB/SmolLM2-135M-Instruct",
    *,
    tokenizer: Any = None,
    lora: Any = None,
    checkpointing: bool = False,
    load_in_4bit: bool = False,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> LanguageModelLearner:
    """A Learner for a Hugging Face language model, causal or encoder-decoder.

        learn = language_model_learner(dls, "HuggingFaceTB/SmolLM2-135M-Instruct", lora=8).to_fp16()
        learn.fine_tune(1)
        learn.generate([{"role": "user", "content": "Hello"}])

    The arguments are as for `text_classifier_learner`.
    """
    check_loaders(dls, for_language_model=True)
    config = take_options(options)
    net, _ = backbone.load("language_model", model, lora, load_in_4bit, dtype, options.get("device"), **config)
    tokenized = dls.tokenized(tokenize_for(dls, model, net, tokenizer))
    net = backbone.prepared("language_model", model, net, lora, checkpointing, [])
    return LanguageModelLearner(tokenized, net, **{"lr": backbone.usual_rate(net), "metrics": Perplexity(), **options})
