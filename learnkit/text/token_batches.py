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
from learnkit.text.tokenize import Tokenize

MOST_WIDTHS = 6  # With the short last batches of training and validation, a fit has 8 shapes.
MULTIPLE = 4  # Short texts would be a quarter padding at multiples of 8.


def choose_widths(lengths: Tensor) -> list[int]:
    """A few widths that pad texts of these lengths little. The last is that of the longest text."""
    rounded = np.minimum(-(-lengths.numpy() // MULTIPLE) * MULTIPLE, int(lengths.max()))
    widths, counts = np.unique(rounded, return_counts=True)
    while len(widths) > MOST_WIDTHS:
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
        return data.starts, data.lengths, *data.tokens.values(), *([] if data.labels is None else [data.labels])

    def gather(self, columns: Columns, rows: Tensor, host_rows: Tensor) -> dict[str, Any]:
        data, tokenize = self.data, self.data.tokenize
        starts, lengths, *tokens = columns
        # The rows that a shuffle leaves over would have another width in each epoch.
        is_rest = self.shuffle and len(host_rows) < self.size
        width = tokenize.width_for(int((data.lengths if is_rest else data.lengths[host_rows]).max()))
        steps = torch.arange(width, device=rows.device)
        is_padding = steps >= lengths.index_select(0, rows)[:, None]
        places = (starts.index_select(0, rows)[:, None] + steps).masked_fill_(is_padding, 0)
        batch = {
            key: column.take(places).long().masked_fill_(is_padding, tokenize.fill_for(key))
            for key, column in zip(data.tokens, tokens, strict=False)
        }
        batch["attention_mask"] = (~is_padding).long()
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
