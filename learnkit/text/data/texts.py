"""Datasets of texts, before and after a tokenizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.text.tokens.conversation import Conversation
from learnkit.text.tokens.encodings import Tokens, in_batches
from learnkit.text.tokens.raw_text import Text, joined, text_columns
from learnkit.text.tokens.tokenize import IGNORED, Tokenize

_PACKED_TOGETHER = 10_000  # Texts. It bounds the stream that is held beside its blocks.


@dataclass
class Texts:
    """`labels` is None for a language model."""

    texts: list[Text]
    labels: Tensor | None
    titles: Sequence[str]

    @property
    def items(self) -> list[Text]:
        return self.texts

    def as_columns(self, indices: list[int]) -> dict[str, list[str]]:
        return text_columns([self.texts[i] for i in indices], self.titles)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        text = self.texts[index]
        parts = text if isinstance(text, tuple) else [text.messages if isinstance(text, Conversation) else text]
        return *parts, *([] if self.labels is None else [self.labels[index]])


class Ragged:
    """Rows of any length, end to end in one array for each of the model's inputs that have those lengths."""

    def __init__(self, tokens: dict[str, bytearray], lengths: list[int]) -> None:
        self.tokens = {key: torch.from_numpy(np.frombuffer(ids, np.int32)) for key, ids in tokens.items()}
        self.lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        self.starts = self.lengths.cumsum(0) - self.lengths

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = int(self.starts[index])
        return {key: ids[start : start + int(self.lengths[index])].long() for key, ids in self.tokens.items()}


class TokenizedTexts:
    """`parts` has the inputs; and for an encoder-decoder the answers, whose lengths are their own."""

    independent_items = True

    def __init__(self, raw: Texts, tokenize: Tokenize) -> None:
        self.raw, self.labels, self.n_cut, self.is_packed = raw, raw.labels, 0, tokenize.task == "continue"
        self.tokenize = tokenize
        tokens: dict[str, bytearray] = defaultdict(bytearray)
        lengths = defaultdict(list)
        for row in self._rows():
            for key, ids in row.items():
                tokens[key] += np.asarray(ids, np.int32).tobytes()
                lengths[key].append(len(ids))
        answers = [Ragged({"labels": tokens.pop("labels")}, lengths["labels"])] if tokenize.is_encoder_decoder else []
        self.parts = [Ragged(tokens, lengths["input_ids"]), *answers]
        self.lengths = self.parts[0].lengths

    def _rows(self) -> Iterator[Tokens]:
        texts: Any = self.raw.texts
        if self.is_packed:
            for start in range(0, len(texts), _PACKED_TOGETHER):
                yield from self.tokenize.packed(texts[start : start + _PACKED_TOGETHER])
            return
        for part in in_batches(self.raw.texts, lambda text: len(joined(text))):
            rows, are_cut = (self.tokenize.texts if self.tokenize.task == "classify" else self.tokenize.answered)(part)
            self.n_cut += sum(are_cut)
            yield from rows

    def count_unknown_answers(self) -> int:
        """Those that hold the unknown token, which T5 has for braces, for one."""
        tokenizer, rows = self.tokenize.tokenizer, self.parts[-1]
        if self.tokenize.task != "answer" or tokenizer.unk_token in (None, tokenizer.eos_token):
            return 0
        places = (rows.tokens["labels"] == tokenizer.unk_token_id).nonzero()[:, 0]
        return len(set(torch.searchsorted(rows.starts, places, right=True).tolist()))

    @property
    def items(self) -> list[Text]:
        return self.raw.texts

    @property
    def item_names(self) -> list[str] | None:
        return None if self.is_packed else [joined(text, " / ") for text in self.raw.texts]

    def as_columns(self, indices: list[int]) -> dict[str, list[str]]:
        if self.is_packed:
            return {"text": [self.tokenize.decode(self[i]["input_ids"]) for i in indices]}
        return self.raw.as_columns(indices)

    def checkpoint_contents(self) -> dict[str, Any]:
        labels = self.parts[1].tokens["labels"] if self.tokenize.is_encoder_decoder else self.labels
        is_chat = self.tokenize.task == "answer" and not self.tokenize.is_encoder_decoder
        ids = _through_last_label(self.parts[0]) if is_chat else self.parts[0].tokens["input_ids"]
        return {"texts": ids, **({} if labels is None else {"labels": labels})}

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        item = {key: ids for part in self.parts for key, ids in part[index].items()}
        item["attention_mask"] = torch.ones_like(item["input_ids"])
        return item if self.labels is None else item | {"labels": self.labels[index]}


def _through_last_label(rows: Ragged) -> Tensor:
    """Each row's ids without those after its last answer, which change no result."""
    ids, scored = rows.tokens["input_ids"].numpy(), (rows.tokens["labels"] != IGNORED).nonzero()[:, 0]
    stops = scored[torch.searchsorted(scored, rows.starts + rows.lengths) - 1] + 1
    spans = zip(rows.starts.tolist(), stops.tolist(), strict=True)
    return torch.from_numpy(np.concatenate([ids[start:stop] for start, stop in spans]))
