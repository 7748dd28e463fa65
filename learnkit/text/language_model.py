"""Fine-tuning a causal language model, and generating with it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from learnkit._utils.attention_backends import without_cudnn_attention
from learnkit._utils.errors import NonFiniteError
from learnkit._utils.memory import giving_way
from learnkit._utils.shards import refuse_if_sharded
from learnkit._utils.storable import is_storable
from learnkit._utils.torch_private import all_modules
from learnkit.data import DataLoaders, Loader
from learnkit.data.model_limits import check_ids, count_positions
from learnkit.display.results import check_count
from learnkit.display.text_table import TextTable
from learnkit.engine.calls.model_loss import ModelLoss
from learnkit.engine.events import Callbacks
from learnkit.engine.inference import each_batch
from learnkit.engine.loop import Loop
from learnkit.learner import take_options
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.bypass import Bypass
from learnkit.precision.record import lock_of
from learnkit.state.modules import in_mode
from learnkit.text import backbone
from learnkit.text.loss_only import DropLogits as DropLogits
from learnkit.text.loss_only import LossOnlyCall
from learnkit.text.metrics import Perplexity
from learnkit.text.text_learner import TextLearner, check_loaders
from learnkit.text.text_loaders import TextDataLoaders
from learnkit.text.tokenize import IGNORED, checked_text
from learnkit.text.tokenizer_choice import tokenize_for

SHOWN_TOKENS = 32


class _NotFinite(Exception):
    """Its argument is the tokens so far."""


class LanguageModelLearner(TextLearner):
    def __init__(self, dls: DataLoaders, model: Any, loss_func: Any = None, **options: Any) -> None:
        super().__init__(dls, model, loss_func or ModelLoss(shifts=True), **options)
        self.add_cb(DropLogits())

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

    def generate(self, prompt: str | Sequence[str], max_new_tokens: int = 40, **options: Any) -> Any:
        """What the model writes after a prompt, or a list for several. The options are those of transformers."""
        if hasattr(prompt, "keys") and getattr(prompt, "ndim", 2) != 1:
            raise TypeError("generate takes a text, or a list of texts. It adds the chat template itself.")
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        rows = [self.tokenize(checked_text(text, f"Prompt {i}"))["input_ids"] for i, text in enumerate(prompts)]
        texts = self._continued(rows, max_new_tokens=max_new_tokens, **options)
        return texts[0] if isinstance(prompt, str) and len(texts) == 1 else texts

    def _continued(self, prompts: list[Tensor], **options: Any) -> list[str]:
        refuse_if_sharded(self.model, "Generating", "Write the model with save_pretrained, and load it in one process.")
        has_users_code = not is_storable(options)  # Such as a logits processor, or an assistant model.
        options = {"pad_token_id": self.tokenize.pad_id, "use_cache": True, **options, "return_dict_in_generate": False}
        options |= {"tokenizer": self.tokenizer} if "stop_strings" in options else {}
        options["logits_processor"] = [_check_finite, *options.get("logits_processor", ())]
        fills = ((prompts, self.tokenize.pad_id), (list(map(torch.ones_like, prompts)), 0))
        ids, mask = (pad_sequence(rows, True, fill, "left") for rows, fill in fills)
        check_ids(self.model, {"input_ids": ids})
        if options["pad_token_id"] is not None:  # A row that has ended is fed this.
            check_ids(self.model, {"input_ids": torch.as_tensor(options["pad_token_id"]).view(1, 1)})
        if limit := count_positions(self.model):
            options["stopping_criteria"] = [partial(_is_past, limit), *options.get("stopping_criteria", ())]
        model: Any = self.model
        write = partial(model.generate, input_ids=ids.to(self.device), attention_mask=mask.to(self.device), **options)
        with lock_of(model).writing(), in_mode(model, training=False), without_cudnn_attention(self.device):
            written = giving_way(self._generate, write, prompts, has_users_code)[:, ids.shape[1] :]
        if limit and ids.shape[1] + written.shape[1] > limit and written.shape[1] != options["max_new_tokens"]:
            raise ValueError(
                f"The model has only {limit} positions, and had not finished after a prompt of {ids.shape[1]} tokens. "
                f"Shorten the prompt, or pass max_new_tokens={written.shape[1]} or less."
            )
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in written.tolist()]

    def _generate(self, write: Callable[[], Tensor], prompts: list[Tensor], has_users_code: bool) -> Tensor:
        """After an overflow, it audits the tokens so far and starts again."""
        model, width = self.model, max(map(len, prompts))
        bypass = Bypass(model, all_modules(model), replayed=())
        bypass(partial(self._audit, prompts))  # Which also shows what `bypass` can leave out.
        while True:
            try:
                with self.as_predicted():
                    return write() if has_users_code or self.precision == "fp32" else self._in_half(write, bypass)
            except _NotFinite as error:
                pins, so_far = self.pins, error.args[0]
                starts = [width - len(prompt) for prompt in prompts for _ in range(len(so_far) // len(prompts))]
                self._audit([row[start:] for row, start in zip(so_far, starts, strict=True)])
                if self.pins == pins:
                    raise NonFiniteError("The model's scores for the next token are not finite.") from None

    def _in_half(self, write: Callable[[], Tensor], bypass: Bypass) -> Tensor:
        """As one long forward pass. For each token on its own, the modules' wrappers would double the Python time."""
        with half_scope(self.model, self.device.type, self.dtype, backward=False):
            return half_forward(self.model, self.device.type, lambda _: bypass(write), ())  # type: ignore[no-any-return]

    def _audit(self, rows: list[Tensor]) -> None:
        """transformers calls the model by itself, so learnkit's own pass comes first and pins what it must."""
        if self.precision != "fp32":
            batch = self.tokenize.collate([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in rows])
            if "logits_to_keep" in inspect.signature(backbone.unwrapped(self.model).forward).parameters:
                batch["logits_to_keep"] = 1
            each_batch(self.new_loop(loss=False, single=True), self.loader(Loader([batch])), lambda run: None)

    def show_results(self, max_n: int = 4, dl: Iterable[Any] | None = None) -> TextTable:
        """Each prompt, or the start of each block, with what really follows and what the model writes."""
        check_count(max_n)
        loader = self.dls.train if dl is None and self.dls.valid is None else self.loader(dl)
        prompts, answers = zip(*_prompts_and_answers(loader.showcase(max_n)), strict=True)
        n_new = max(map(len, answers)) or SHOWN_TOKENS
        if limit := count_positions(self.model):
            n_new = min(n_new, limit + 1 - max(map(len, prompts)))
        written = self._continued(list(prompts), max_new_tokens=n_new, do_sample=False)
        columns = {"prompt": prompts, "target": answers}
        texts = {title: list(map(self.tokenize.decode, rows)) for title, rows in columns.items()}
        if self.tokenize.task == "answer" and (raw := loader.describe(loader.showcased(max_n))):
            texts["prompt"] = next(iter(raw.values()))  # Without the chat template.
        return TextTable(texts | {"generated": written}).show()


def _prompts_and_answers(batch: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for i, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"], strict=True)):
        ids = ids[mask > 0]
        unscored = int((batch["labels"][i, : len(ids)] == IGNORED).sum()) if "labels" in batch else len(ids)
        cut = unscored or min(SHOWN_TOKENS, len(ids) // 2)
        yield ids[:cut], ids[cut : cut + (4 if unscored else 1) * SHOWN_TOKENS]


def _check_finite(ids: Tensor, scores: Tensor) -> Tensor:
    if not scores.amax(-1).isfinite().all():
        raise _NotFinite(ids)
    return scores


def _is_past(n_positions: int, ids: Tensor, scores: Any, **_: Any) -> Tensor:
    """The last token is never fed to the model, so it needs no position."""
    return ids.new_full((len(ids),), ids.shape[1] > n_positions, dtype=torch.bool)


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
    """A Learner for a Hugging Face causal language model. The arguments are as for `text_classifier_learner`.

    learn = language_model_learner(dls, "HuggingFaceTB/SmolLM2-135M-Instruct", lora=8).to_fp16()
    learn.fine_tune(1)
    learn.generate("A prompt")
    """
    check_loaders(dls, for_language_model=True)
    config = take_options(options)
    net, _ = backbone.load("language_model", model, lora, load_in_4bit, dtype, options.get("device"), **config)
    tokenized = dls.tokenized(tokenize_for(dls, model, net, tokenizer))
    net = backbone.prepared("language_model", model, net, lora, checkpointing, [])
    return LanguageModelLearner(tokenized, net, **{"lr": backbone.usual_rate(net), "metrics": Perplexity(), **options})
