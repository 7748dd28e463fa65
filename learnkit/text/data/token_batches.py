"""Batches of tokens for a GPU. They are gathered there, in a few widths so that CUDA graphs can replay them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnkit.data import Loader
from learnkit.data.sources.indexed import Indexed
from learnkit.data.sources.resident import Columns, Resident
from learnkit.data.sources.workers import Workers
from learnkit.text.data.texts import TokenizedTexts
from learnkit.text.tokens.tokenize import Tokenize

MOST_WIDTHS = 6  # With the short last batches of training and validation, a fit has 8 shapes.
ANSWER_WIDTHS = 2  # An encoder-decoder has a shape for each width of its prompts and each of its answers.
MULTIPLE = 4  # Short texts would be a quarter padding at multiples of 8.


def set_widths(tokenize: Tokenize, data: list[TokenizedTexts]) -> None:
    lengths = [torch.cat([part.lengths for part in parts]) for parts in zip(*(d.parts for d in data), strict=True)]
    if tokenize.is_encoder_decoder:
        tokenize.answer_widths = choose_widths(lengths[1], ANSWER_WIDTHS)
    tokenize.widths = choose_widths(lengths[0], MOST_WIDTHS // (len(tokenize.answer_widths) or 1))


def choose_widths(lengths: Tensor, most: int) -> list[int]:
    """A few widths that pad texts of these lengths little. The last is that of the longest text."""
    rounded = np.minimum(-(-lengths.numpy() // MULTIPLE) * MULTIPLE, int(lengths.max()))
    widths, counts = np.unique(rounded, return_counts=True)
    while len(widths) > most:
        cheapest = np.argmin(np.diff(widths) * counts[:-1])  # Its texts move to the next width.
        counts[cheapest + 1] += counts[cheapest]
        widths, counts = np.delete(widths, cheapest), np.delete(counts, cheapest)
    return list(map(int, widths))


@dataclass(eq=False)
class TokenBatches(Resident):
    """The source for `TokenizedTexts`. On other devices a batch is only as wide as its longest text."""

    @property
    def columns(self) -> Columns:
        data = self.data
        tokens = (column for part in data.parts for column in (part.starts, part.lengths, *part.tokens.values()))
        return *tokens, *([] if data.labels is None else [data.labels])

    def gather(self, columns: Columns, rows: Tensor, host_rows: Tensor) -> dict[str, Any]:
        data, tokenize, remaining = self.data, self.data.tokenize, iter(columns)
        # The rows that a shuffle leaves over would have another width in each epoch.
        is_rest = self.shuffle and len(host_rows) < self.size
        batch, masks = {}, []
        for part in data.parts:
            starts, lengths = next(remaining), next(remaining)
            longest = int((part.lengths if is_rest else part.lengths[host_rows]).max())
            steps = torch.arange(tokenize.width_for(longest, of_answers=part is not data.parts[0]), device=rows.device)
            own_lengths = lengths.index_select(0, rows)[:, None]
            if tokenize.pads_left:
                steps = steps + (own_lengths - len(steps))
            masks.append(is_padding := steps < 0 if tokenize.pads_left else steps >= own_lengths)
            places = (starts.index_select(0, rows)[:, None] + steps).masked_fill_(is_padding, 0)
            for key in part.tokens:
                batch[key] = next(remaining).take(places).long().masked_fill_(is_padding, tokenize.fill_for(key))
        batch["attention_mask"] = (~masks[0]).long()
        if data.labels is not None:
            batch["labels"] = columns[-1].index_select(0, rows)
        return batch

    def for_checks(self, batch: Any, host_rows: Tensor) -> dict[str, Any]:
        return self.gather(self.columns, host_rows, host_rows)


def with_few_widths(dl: Loader) -> Loader:
    """A loader from `test_dl`, which tokenizes its items as it reads them, with the widths of `TokenBatches`."""
    source, tokenize = dl.source, dl.setting.preprocess
    if type(source) is not Indexed or source.workers is None:
        return dl
    if not isinstance(tokenize, Tokenize) or source.collate != tokenize.collate:
        return dl
    reader = replace(source.workers.reader, collate=partial(Tokenize.collate, tokenize, few_widths=True))
    return dl.with_source(replace(source, workers=Workers(reader, source.workers.count)))
