"""From a raw text to the model's inputs, in the same way for training and for prediction."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import pandas as pd
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from transformers import PreTrainedTokenizerFast

from learnkit._utils.notices import say
from learnkit.data.tables.table import as_table, read_table

Text: TypeAlias = "str | tuple[str, str]"
"""A text; a pair of texts to classify; or a prompt and its answer."""
Task: TypeAlias = Literal["classify", "continue", "answer"]
Tokens = dict[str, list[int]]

IGNORED = -100
_NARROWEST = 16  # A narrower batch is no quicker on a GPU.
_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(eq=False)
class Tokenize:
    """`columns` are those of the texts, for new items that come as a table."""

    tokenizer: Any
    seq_len: int
    task: Task
    columns: list[str]
    n_embeddings: int = sys.maxsize  # The model's. A pad token that was added later has none.
    widths: Sequence[int] = ()  # What a GPU's batches are padded to.
    _mentioned: bool = field(default=False, repr=False)

    def __call__(self, item: Any) -> dict[str, Tensor]:
        """A language model gets the item as a prompt."""
        if hasattr(item, "keys"):
            (item,) = self.new_items(item if getattr(item, "ndim", 1) == 2 else pd.DataFrame([dict(item)]), False)
        text = checked_text(item, "The text")
        (tokens,), n_cut = self.texts([text]) if self.task == "classify" else self.prompts([text])
        if n_cut and not self._mentioned:
            self._mentioned = True
            say(f"Texts are cut to {self.seq_len} tokens, and this one is longer.")
        return {key: torch.tensor(ids) for key, ids in tokens.items()} | _mask(tokens)

    def texts(self, texts: Sequence[Any]) -> tuple[list[Tokens], int]:
        """Each text's or pair's tokens, and how many of them were cut to `seq_len`."""
        if (n_parts := max(1, len(self.columns))) != (1 if isinstance(texts[0], str) else len(texts[0])):
            expected = "a pair of texts" if n_parts > 1 else "one text"
            raise ValueError(f"The model takes {expected} for each item. For many, use predict_df.")
        sides = [list(texts)] if n_parts == 1 else list(map(list, zip(*texts, strict=True)))
        batch = self.tokenizer(*sides, truncation=True, max_length=self.seq_len, return_attention_mask=False)
        rows = [dict(zip(batch.keys(), row, strict=True)) for row in zip(*batch.values(), strict=True)]
        return rows, sum(bool(encoding.overflowing) for encoding in batch.encodings)

    def plain(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        ids: list[list[int]] = self.tokenizer(list(texts), add_special_tokens=special, verbose=False)["input_ids"]
        return ids

    def prompts(self, prompts: Sequence[Any]) -> tuple[list[Tokens], int]:
        """A long prompt loses its start, since the model continues from its end."""
        rows = self.plain([self._prompt(prompt) for prompt in prompts], special=not self._chats)
        return [{"input_ids": ids[-self.seq_len :]} for ids in rows], sum(len(ids) > self.seq_len for ids in rows)

    def answered(self, pairs: Sequence[Any]) -> tuple[list[Tokens], int]:
        """Prompts with their answers, and labels for the answers alone. Each keeps at least half of `seq_len`."""
        prompts = self.plain([self._prompt(prompt) for prompt, _ in pairs], special=not self._chats)
        answers = self.plain([self._answer(*pair) for pair in pairs], special=False)
        rows, n_cut = [], 0
        for prompt, answer in zip(prompts, answers, strict=True):
            n_cut += len(prompt) + len(answer) > self.seq_len
            kept = prompt[-max(self.seq_len - len(answer), self.seq_len // 2) :]
            ids, labels = (start + answer[: self.seq_len - len(kept)] for start in (kept, [IGNORED] * len(kept)))
            rows.append({"input_ids": ids, "labels": labels})
        return rows, n_cut

    def packed(self, texts: Sequence[str]) -> list[Tokens]:
        """Blocks of `seq_len`. Each starts with the last token of the one before, so every token is scored once."""
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        stream = [token for ids in self.plain(texts) for token in (ids if ids[-1:] == end else ids + end)]
        blocks = (stream[start : start + self.seq_len] for start in range(0, len(stream) - 1, self.seq_len - 1))
        return [{"input_ids": block, "labels": block} for block in blocks]

    @property
    def _chats(self) -> bool:
        return self.task == "answer" and bool(self.tokenizer.chat_template)

    def _prompt(self, prompt: str) -> str:
        if not self._chats:
            return f"{prompt}\n" if self.task == "answer" else prompt
        turn = [{"role": "user", "content": prompt}]
        return str(self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))

    def _answer(self, prompt: str, answer: str) -> str:
        """With the token that ends it."""
        if self._chats:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            whole, start = str(self.tokenizer.apply_chat_template(turns, tokenize=False)), self._prompt(prompt)
            if whole.startswith(start):
                return whole[len(start) :].rstrip("\n")
        return f"{answer}{self.tokenizer.eos_token or ''}"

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
                batch[key] = F.pad(pad_sequence(column, True, fill), (0, extra), value=fill)
        return batch

    def width_for(self, length: int) -> int:
        """The narrowest of `widths` that holds this many tokens. Past those, a power of two or `seq_len`."""
        longer = min(max(2 ** (length - 1).bit_length(), _NARROWEST), self.seq_len)
        return next((width for width in (*self.widths, longer) if width >= length), length)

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
            table = read_table(items, self.columns)
            rows = zip(*map(table.cells, self.columns), strict=True)
            return [checked_text(row, table.place(i)) for i, row in enumerate(rows)]
        if with_labels or isinstance(items, str):
            return items
        return [self._as_item(checked_text(item, f"Item {i}")) for i, item in enumerate(items)]

    @staticmethod
    def _as_item(text: Text) -> Any:
        return text if isinstance(text, str) else list(text)  # `test_dl` takes a tuple for an item with its label.

    def decode(self, ids: Tensor) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=True)).strip()

    def as_columns(self, items: Sequence[Any]) -> dict[str, list[str]]:
        return text_columns([checked_text(item, "The text") for item in items], self.columns)

    def to_json(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        special = {name: str(token) for name in _SPECIAL if (token := getattr(tokenizer, name)) is not None}
        return {
            **{"kind": "text", "seq_len": self.seq_len, "task": self.task, "columns": self.columns},
            "tokenizer": json.dumps(backend),
            "special": special,
            "chat_template": tokenizer.chat_template,
            "inputs": list(tokenizer.model_input_names),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Tokenize:
        if data["task"] not in ("classify", "continue", "answer") or not 1 < data["seq_len"] < 2**24:
            raise ValueError("Its task or its seq_len is of an unknown kind.")
        try:
            backend = Tokenizer.from_str(data["tokenizer"])
        except Exception as error:  # tokenizers raises no narrower one.
            raise ValueError(f"Its tokenizer cannot be read: {error}") from error
        special = {name: data["special"].get(name) for name in _SPECIAL}
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=data["inputs"], **special)  # type: ignore[no-untyped-call]
        tokenizer.chat_template = data["chat_template"]
        return cls(tokenizer, data["seq_len"], data["task"], list(data["columns"]))

    def __repr__(self) -> str:
        return f"Tokenize({type(self.tokenizer).__name__}, seq_len={self.seq_len})"


def _mask(tokens: Mapping[str, Any]) -> dict[str, Tensor]:
    return {"attention_mask": torch.ones(len(tokens["input_ids"]), dtype=torch.int64, device="cpu")}


def text_columns(texts: Sequence[Text], titles: Sequence[str]) -> dict[str, list[str]]:
    rows = ([text] if isinstance(text, str) else text for text in texts)
    return dict(zip(titles, map(list, zip(*rows, strict=True)), strict=False))


def checked_text(item: Any, where: str) -> Any:
    """One text as itself, and two as a tuple."""
    parts = tuple(item) if isinstance(item, (tuple, list)) else (item,)
    for part in parts:
        if part is None or part != part or (isinstance(part, str) and not part.strip()):
            raise ValueError(f"{where} is empty or has no text. Fill it in, or leave it out.")
        if not isinstance(part, str):
            raise TypeError(f"{where}: expected a text, but got {part!r:.60}.")
    return parts[0] if len(parts) == 1 else parts
