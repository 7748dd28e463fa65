"""Datasets of texts, before and after a tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.text.tokenize import Text, Tokenize, Tokens, text_columns

_AT_A_TIME = 10_000  # Python's lists of ints take ten times the memory of the arrays that are kept.


@dataclass
class Texts:
    """`labels` is None for a language model."""

    texts: list[Text]
    labels: Tensor | None
    titles: Sequence[str]

    def as_columns(self, indices: list[int]) -> dict[str, list[str]]:
        return text_columns([self.texts[i] for i in indices], self.titles)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        text = self.texts[index]
        return *([text] if isinstance(text, str) else text), *([] if self.labels is None else [self.labels[index]])


class TokenizedTexts:
    """All tokens in one array for each of the model's inputs."""

    independent_items = True

    def __init__(self, raw: Texts, tokenize: Tokenize) -> None:
        self.raw, self.labels, self.n_cut, self.is_packed = raw, raw.labels, 0, tokenize.task == "continue"
        self.tokenize = tokenize
        pieces: dict[str, list[Any]] = {}
        lengths, texts = [], iter(raw.texts)
        while part := list(islice(texts, _AT_A_TIME)):
            rows = self._tokens(part, tokenize)
            lengths += [len(row["input_ids"]) for row in rows]
            for key in rows[0] if rows else ():
                pieces.setdefault(key, []).append(np.fromiter(chain.from_iterable(row[key] for row in rows), np.int32))
        self.tokens = {key: torch.from_numpy(np.concatenate(arrays)) for key, arrays in pieces.items()}
        self.lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        self.starts = self.lengths.cumsum(0) - self.lengths

    def _tokens(self, texts: Sequence[Any], tokenize: Tokenize) -> list[Tokens]:
        if self.is_packed:
            return tokenize.packed(texts)
        rows, n_cut = tokenize.texts(texts) if tokenize.task == "classify" else tokenize.answered(texts)
        self.n_cut += n_cut
        return rows

    @property
    def item_names(self) -> list[str] | None:
        return None if self.is_packed else [t if isinstance(t, str) else " / ".join(t) for t in self.raw.texts]

    def as_columns(self, indices: list[int]) -> dict[str, list[str]]:
        if self.is_packed:
            return {"text": [self.tokenize.decode(self[i]["input_ids"]) for i in indices]}
        return self.raw.as_columns(indices)

    def checkpoint_contents(self) -> dict[str, Any]:
        return {"texts": self.tokens["input_ids"], **({} if self.labels is None else {"labels": self.labels})}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = int(self.starts[index])
        span = slice(start, start + int(self.lengths[index]))
        item = {key: tokens[span].long() for key, tokens in self.tokens.items()}
        item["attention_mask"] = torch.ones_like(item["input_ids"])
        return item if self.labels is None else item | {"labels": self.labels[index]}
