"""Call a tokenizer on little text at a time, since its results take some 50 times the memory of the text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from tokenizers import Encoding

T = TypeVar("T")
Tokens = dict[str, Any]
"""A list or an array of ints for each of the model's inputs."""

AT_A_TIME = 2**18  # Characters.
WINDOW = 2**15  # A longer text is tokenized in windows, and
CONTEXT = 2**9  # this much on both sides of each gives it the tokens that it has in the whole text.
CHARACTERS_PER_TOKEN = 16  # Four times the usual number.


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= AT_A_TIME:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encodings(tokenizer: Any, texts: Iterable[str]) -> Iterator[Encoding]:
    """With no special tokens added."""
    for batch in in_batches(texts, len):
        yield from tokenizer(batch, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings


def whole_ids(tokenizer: Any, texts: Sequence[str]) -> Iterator[Any]:
    """An array for each text of any length, with no special tokens added."""
    spans = ((text, start) for text in texts for start in range(0, len(text), WINDOW))
    found = encodings(tokenizer, (text[max(start - CONTEXT, 0) : start + WINDOW + CONTEXT] for text, start in spans))
    for text in texts:
        if len(text) <= WINDOW:
            yield np.array(next(found).ids, np.int32)
        else:
            yield np.concatenate([_in_window(next(found), start) for start in range(0, len(text), WINDOW)])


def _in_window(found: Encoding, start: int) -> Any:
    ends = np.array([end for _, end in found.offsets]).clip(1) - min(start, CONTEXT)
    return np.array(found.ids, np.int32)[(ends > 0) & (ends <= WINDOW)]


def truncated(tokenizer: Any, sides: list[list[str]], seq_len: int) -> tuple[list[Tokens], list[bool]]:
    """The tokens of texts, or of pairs if there are two `sides`; and for each, whether it was cut."""

    def tokens(*texts: list[str]) -> list[tuple[Tokens, int]]:
        batch = tokenizer(*texts, truncation=True, max_length=seq_len, return_attention_mask=False)
        rows = (dict(zip(batch.keys(), row, strict=True)) for row in zip(*batch.values(), strict=True))
        return [(row, len(found.overflowing)) for row, found in zip(rows, batch.encodings, strict=True)]

    if len(sides) > 1:
        found = tokens(*sides)
    else:  # Most of a long text need not be read, if its first part already has tokens to spare.
        most = CHARACTERS_PER_TOKEN * seq_len + 2 * CONTEXT
        found = tokens([text[-most:] if tokenizer.truncation_side == "left" else text[:most] for text in sides[0]])
        for i, text in enumerate(sides[0]):
            if len(text) > most and found[i][1] < 2:
                (found[i],) = tokens([text])
    return [row for row, _ in found], [n_more > 0 for _, n_more in found]


def added_ends(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    found = tokenizer("a", return_special_tokens_mask=True)
    own = [i for i, is_added in enumerate(found["special_tokens_mask"]) if not is_added] or [0, len(found["input_ids"])]
    return found["input_ids"][: own[0]], found["input_ids"][own[-1] + 1 :]
