"""What the text classifier and the language model have in common."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from learnkit.data import DataLoaders, Loader
from learnkit.data.model_limits import count_embeddings
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.graphs.scope import FEWEST_BATCHES
from learnkit.engine.loop import Loop
from learnkit.pretrained import PretrainedLearner
from learnkit.text import saving
from learnkit.text.backbone import adapted
from learnkit.text.data.text_loaders import TextDataLoaders, tokenized_loader
from learnkit.text.data.texts import Texts
from learnkit.text.data.token_batches import with_few_widths
from learnkit.text.tokens.tokenize import Tokenize
from learnkit.text.validation import SortValidation

Self = TypeVar("Self", bound="TextLearner")


class TextLearner(PretrainedLearner):
    """Its model is a Hugging Face one, or peft's wrapper of one. It tokenizes any TextDataLoaders that it is given."""

    def __init__(self, dls: DataLoaders, model: Any, loss_func: Any = None, **options: Any) -> None:
        # Whatever is unfrozen, a base under adapters stays as it is.
        self._base = {name for name, p in model.named_parameters() if not p.requires_grad and adapted(model)}
        if isinstance(dls.preprocess, Tokenize) and (n_embeddings := count_embeddings(model)):
            dls.preprocess.n_embeddings = n_embeddings  # An export does not store it.
        super().__init__(dls, model, loss_func, **options)
        self.add_cb(SortValidation())

    @property
    def tokenize(self) -> Tokenize:
        return self.dls.preprocess  # type: ignore[no-any-return]

    @property
    def tokenizer(self) -> Any:
        return self.tokenize.tokenizer

    def _accept(self, dls: DataLoaders) -> DataLoaders:
        if not isinstance(dls, TextDataLoaders):
            return dls
        own = self.tokenize
        if (dls.task == "classify") != (own.task == "classify"):
            raise ValueError("A classifier needs texts with labels, and a language model texts with is_lm=True.")
        seq_len, reading = dls.seq_len or own.seq_len, dls.reading or own.reading
        return dls.tokenized(replace(own, seq_len=seq_len, task=dls.task, columns=list(dls.columns), reading=reading))

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        if isinstance(dl, Loader) and isinstance(data := dl.dataset, Texts):
            own = self.tokenize
            task = own.task if data.labels is not None else "continue" if isinstance(data.texts[0], str) else "answer"
            dl = tokenized_loader(dl, replace(own, task=task)).within(dl.setting)
        loader = super().loader(dl)
        is_replayed = self.device.type == "cuda" and (loader.n_batches or 0) >= FEWEST_BATCHES
        return with_few_widths(loader) if is_replayed else loader

    def freeze_to(self: Self, n: int) -> Self:
        super().freeze_to(n)
        for name, p in self.model.named_parameters():
            p.requires_grad_(p.requires_grad and name not in self._base)
        return self

    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> Path:
        """Write the exact weights, or the adapters, and the tokenizer to `path / folder`, for `from_pretrained`.

        They replace an earlier model there all at once. The folder's other files stay.

        merge: write a plain fp32 model with the adapters added into its weights. The learner keeps its adapters.
        """
        path = (self.path / folder).expanduser()

        def write(loop: Loop) -> Path:
            def write_files() -> Path:
                with as_predicted(loop.run):
                    saving.save_pretrained(
                        path, loop.run.model, self.tokenizer, merge, self.tokenize.task == "classify"
                    )
                return path

            return loop.run.world.once(f"save_pretrained {folder}", write_files)

        return self._on_whole_model("save_pretrained", write)


def check_loaders(dls: Any, for_language_model: bool) -> None:
    if not isinstance(dls, TextDataLoaders):
        raise TypeError(f"The first argument is a TextDataLoaders, not a {type(dls).__name__}.")
    if for_language_model and dls.task == "classify":
        raise ValueError("These loaders have labels. Build them with is_lm=True, or use text_classifier_learner.")
    if not for_language_model and dls.task != "classify":
        raise ValueError("These loaders are for a language model. Use language_model_learner.")
