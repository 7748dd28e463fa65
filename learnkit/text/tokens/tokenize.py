"""From a raw text to the model's inputs, in the same way for training and for prediction."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from learnkit._utils.notices import say
from learnkit.data.tables.table import as_table, read_table
from learnkit.text.tokens.chat_template import ChatTemplate, PlainTemplate, check_one_exchange
from learnkit.text.tokens.conversation import Conversation
from learnkit.text.tokens.encodings import Tokens, added_ends, encodings, truncated, whole_ids
from learnkit.text.tokens.raw_text import Text, checked_row, checked_text, text_columns
from learnkit.text.tokens.stored_tokenizer import tokenizer_from_json, tokenizer_to_json
from learnkit.text.tokens.truncation import shortened

Task: TypeAlias = Literal["classify", "continue", "answer"]

IGNORED = -100
_NARROWEST = 16  # A narrower batch is no quicker on a GPU.


@dataclass(eq=False)
class Tokenize:
    """`columns` are those of the texts, for new items that come as a table.

    The tokenizer holds the chat template, the pad token and the side on which a text or a prompt is cut.
    """

    tokenizer: Any
    seq_len: int
    task: Task
    columns: list[str]
    n_embeddings: int = sys.maxsize  # The model's. A pad token that was added later has none.
    decoder_start: int | None = None  # The first token of an encoder-decoder's answer.
    after_prompt: str = "\n"  # Where there is no chat template.
    widths: Sequence[int] = ()  # What a GPU's batches are padded to,
    answer_widths: Sequence[int] = ()  # and an encoder-decoder's answers in them.
    reading: Mapping[str, Any] = field(default_factory=dict)  # How the training table was read.
    _mentioned: set[str] = field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        self._start, self._end = added_ends(self.tokenizer)
        if self.is_encoder_decoder and self.task == "continue":
            raise ValueError("An encoder-decoder model needs prompts and answers. Build the loaders with prompt_col=.")

    @property
    def is_encoder_decoder(self) -> bool:
        return self.decoder_start is not None

    @property
    def shifts(self) -> bool | None:
        """Whether each position is scored against the next label, as a causal model's is. None for a classifier."""
        return None if self.task == "classify" else not self.is_encoder_decoder

    @property
    def pads_left(self) -> bool:
        """For a classifier that reads the last position."""
        return self.task == "classify" and self.tokenizer.padding_side == "left"

    @property
    def template(self) -> ChatTemplate:
        if self.tokenizer.chat_template:
            return ChatTemplate(self.tokenizer)
        return PlainTemplate(self.tokenizer, self._start, self.after_prompt)

    def is_templated(self, text: Text) -> bool:
        return not self.is_encoder_decoder and (self.task == "answer" or isinstance(text, Conversation))

    def __call__(self, item: Any, where: str = "The text") -> dict[str, Tensor]:
        """A language model gets the item as a prompt."""
        if hasattr(item, "keys"):
            (item,) = self.new_items(item if getattr(item, "ndim", 1) == 2 else pd.DataFrame([dict(item)]), False)
        text = checked_text(item, where)
        (tokens,), (is_cut,) = self.texts([text]) if self.task == "classify" else self._prompt(text, where)
        if is_cut:
            self._mention(f"Texts are cut to {self.seq_len} tokens, and this one is longer.")
        inputs = {key: torch.tensor(ids, dtype=torch.int64, device="cpu") for key, ids in tokens.items()}
        return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}

    def _mention(self, line: str) -> None:
        if line not in self._mentioned:
            self._mentioned.add(line)
            say(line)

    def texts(self, texts: Sequence[Any]) -> tuple[list[Tokens], list[bool]]:
        """An encoder's tokens for each text or pair, and whether it was cut to `seq_len`."""
        n_parts = max(1, len(self.columns))
        if not all(isinstance(text, tuple if n_parts > 1 else str) for text in texts):
            expected = "a pair of texts" if n_parts > 1 else "one text"
            raise ValueError(f"The model takes {expected} for each item. For many, use predict_df.")
        start, end = ("".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in (self._start, self._end))
        sides = [texts] if n_parts == 1 else zip(*texts, strict=True)
        bare = [[text.removeprefix(start).removesuffix(end) for text in side] for side in sides]
        return truncated(self.tokenizer, bare, self.seq_len)

    def _prompt(self, text: Text, where: str) -> tuple[list[Tokens], list[bool]]:
        if isinstance(text, tuple) or (isinstance(text, Conversation) and text.messages[-1]["role"] != "user"):
            raise ValueError(f"{where} is no prompt. Pass one text, or messages of which the last is the user's.")
        if self.is_encoder_decoder:
            (tokens,), are_cut = self.texts(_prompt_and_answer(text))
            return [{"input_ids": tokens["input_ids"], "decoder_input_ids": [self.decoder_start]}], are_cut
        if self.is_templated(text):
            return self._conversations([text], where, prompting=True)
        ids, room = self._without_ends(next(whole_ids(self.tokenizer, [str(text)]))), self.seq_len - len(self._start)
        kept = ids[-room:] if self.tokenizer.truncation_side == "left" else ids[:room]
        if not len(kept) + len(self._start):
            raise ValueError(f"{where} has no tokens to continue from.")
        return [{"input_ids": [*self._start, *kept.tolist()]}], [len(ids) > room]

    def answered(self, texts: Sequence[Text]) -> tuple[list[Tokens], list[bool]]:
        """Conversations, or prompts with their answers. Only the answers and their end tokens have labels."""
        if not self.is_encoder_decoder:
            return self._conversations(texts, None, prompting=False)
        prompts, answers = zip(*map(_prompt_and_answer, texts), strict=True)
        (inputs, are_cut), end = self.texts(prompts), "".join(self.tokenizer.convert_ids_to_tokens(self._end))
        labels = self.tokenizer(text_target=[text.removesuffix(end) for text in answers], verbose=False)["input_ids"]
        rows = [
            {"input_ids": row["input_ids"], "labels": ids[: self.seq_len]}
            for row, ids in zip(inputs, labels, strict=True)
        ]
        return rows, [is_cut or len(ids) > self.seq_len for is_cut, ids in zip(are_cut, labels, strict=True)]

    def _conversations(
        self, texts: Sequence[Text], where: str | None, prompting: bool
    ) -> tuple[list[Tokens], list[bool]]:
        template, rows, are_cut = self.template, [], []
        chats = [template.as_conversation(text, where) for text in texts]
        rendered = [template.text(chat, prompting) for chat in chats]
        for chat, text, found in zip(chats, rendered, encodings(self.tokenizer, rendered), strict=True):
            for role in {m["role"] for m in chat.messages if m["content"].strip() not in text} - {"assistant"}:
                self._mention(f"The model's chat template leaves out the {role}'s turn. Put its words into another.")
            are_cut.append(len(template.start) + len(found) > self.seq_len)
            if are_cut[-1]:
                chat = shortened(chat, template, self.seq_len, prompting)
                text = template.text(chat, prompting)
                found = next(encodings(self.tokenizer, [text]))
            row = {"input_ids": np.array([*template.start, *found.ids][: self.seq_len])}
            if not prompting:
                is_scored = np.pad(template.scored_tokens(chat, text, found.offsets), (len(template.start), 0))
                row["labels"] = np.where(is_scored[: self.seq_len], row["input_ids"], IGNORED)
            rows.append(row)
        return rows, are_cut

    def packed(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Blocks of `seq_len`. Each starts with the last token of the one before, so every token is scored once."""
        eos, pieces = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id], []
        start = np.array(self._start, np.int32)
        for ids in map(self._without_ends, whole_ids(self.tokenizer, texts)):
            has_eos = (self._end or ids[-1:].tolist())[-1:] == eos
            pieces += [start, ids, np.array(self._end if has_eos else self._end + eos, np.int32)]
        stream = np.concatenate(pieces)
        for first in range(0, len(stream) - 1, self.seq_len - 1):
            yield dict.fromkeys(("input_ids", "labels"), stream[first : first + self.seq_len])

    def _without_ends(self, ids: Any) -> Any:
        """A text may already have the tokens that the tokenizer would add."""
        ids = ids[len(self._start) :] if ids[: len(self._start)].tolist() == self._start else ids
        return ids[: -len(self._end)] if self._end and ids[-len(self._end) :].tolist() == self._end else ids

    def collate(self, items: Sequence[Mapping[str, Any]], few_widths: bool = False) -> dict[str, Any]:
        longest = max(len(item["input_ids"]) for item in items)
        extra = self.width_for(longest) - longest if few_widths else 0
        batch: dict[str, Any] = {}
        for key in items[0]:
            column = [item[key] for item in items]
            if key == "labels" and self.task == "classify":
                batch[key] = default_collate(column)
            else:
                fill = self.fill_for(key)
                more = 0 if key == "decoder_input_ids" else extra
                padded = pad_sequence(column, True, fill, "left" if self.pads_left else "right")
                batch[key] = F.pad(padded, (more, 0) if self.pads_left else (0, more), value=fill)
        return batch

    def width_for(self, length: int, of_answers: bool = False) -> int:
        """The narrowest of `widths` that holds this many tokens. Past those, a power of two or `seq_len`."""
        longer = min(max(2 ** (length - 1).bit_length(), _NARROWEST), self.seq_len)
        widths = self.answer_widths if of_answers else self.widths
        return next((width for width in (*widths, longer) if width >= length), length)

    def fill_for(self, key: str) -> int:
        return self.pad_id if key == "input_ids" else IGNORED if key == "labels" else 0

    @property
    def pad_id(self) -> int:
        """Padding is masked, so any token that the model knows will do."""
        ids = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return next(int(i) for i in ids if i is not None and i < self.n_embeddings)

    def new_items(self, items: Any, with_labels: bool) -> Any:
        """For `test_dl`: the texts in a table or a list, having checked that none is empty."""
        if with_labels and self.task != "classify":
            raise ValueError("To score a language model on other texts, pass the `valid` of TextDataLoaders for those.")
        is_file = isinstance(items, (str, os.PathLike)) and os.path.isfile(items)
        if is_file or hasattr(items := as_table(items), "columns"):
            if with_labels:
                raise TypeError("With with_labels=True, pass (text, label) pairs, such as zip(df.text, df.label).")
            table = read_table(items, self.columns, like=self.reading)
            rows = zip(*map(table.texts, self.columns), strict=True)
            return [checked_row(row, table.place(i), self.task != "classify") for i, row in enumerate(rows)]
        if with_labels or isinstance(items, str):
            return items
        return [self._as_item(checked_text(item, f"Item {i}")) for i, item in enumerate(items)]

    @staticmethod
    def _as_item(text: Text) -> Any:
        return list(text) if isinstance(text, tuple) else text  # `test_dl` takes a tuple for an item with its label.

    def decode(self, ids: Tensor) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=True)).strip()

    def as_columns(self, items: Sequence[Any]) -> dict[str, list[str]]:
        return text_columns([checked_text(item, "The text") for item in items], self.columns)

    def to_json(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in ("seq_len", "task", "columns", "decoder_start", "after_prompt")}
        return {"kind": "text", **stored, "reading": dict(self.reading), **tokenizer_to_json(self.tokenizer)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Tokenize:
        if data["task"] not in ("classify", "continue", "answer") or not 1 < data["seq_len"] < 2**24:
            raise ValueError("Its task or its seq_len is of an unknown kind.")
        # 0.2.0 stored no sides. It cut a prompt's start, and put the tokenizer's end token after a prompt.
        sides = {"truncation_side": "right" if data["task"] == "classify" else "left", "padding_side": "right"}
        tokenizer = tokenizer_from_json({**sides, **data})
        end = "".join(tokenizer.convert_ids_to_tokens(added_ends(tokenizer)[1]))
        defaults: dict[str, Any] = {"decoder_start": None, "after_prompt": f"\n{end}", "reading": {}}
        options = {name: data.get(name, default) for name, default in defaults.items()}
        return cls(tokenizer, data["seq_len"], data["task"], list(data["columns"]), **options)

    def __repr__(self) -> str:
        return f"Tokenize({type(self.tokenizer).__name__}, seq_len={self.seq_len})"


def _prompt_and_answer(text: Text) -> Sequence[str]:
    if not isinstance(text, Conversation):
        return [text] if isinstance(text, str) else text
    check_one_exchange(text, "an encoder-decoder model takes no more. Join the earlier turns into the prompt")
    return [message["content"] for message in text.messages]
