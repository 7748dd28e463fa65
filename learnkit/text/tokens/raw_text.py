"""One item of text before a tokenizer: its kinds, its checks, and how it is shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from learnkit.text.tokens.conversation import (
    Conversation,
    check_characters,
    checked_messages,
    from_prompt_and_answer,
    is_messages,
    read_messages,
)

Text: TypeAlias = "str | tuple[str, str] | Conversation"
"""A text; a pair of texts to classify, or a prompt and its answer; or a conversation."""

_LISTS = (tuple, list, np.ndarray)


def checked_text(item: Any, where: str) -> Any:
    """One text as itself, two as a tuple, and messages as a `Conversation`."""
    if isinstance(item, Conversation):
        return item
    parts = tuple(item) if isinstance(item, _LISTS) and not is_messages(item) else (item,)
    if len(parts) == 1 and is_messages(parts[0]):
        return Conversation(checked_messages(parts[0], where), where)
    if len(parts) == 2 and any(map(is_messages, parts)):
        return from_prompt_and_answer(parts[0], parts[1], where)
    if len(parts) > 2 or any(isinstance(part, _LISTS) and len(part) for part in parts[:1]):
        raise TypeError(
            f"{where} is a list of tokens, not a text. To classify it whole, join them with spaces. For a tag on each "
            "token, give transformers' AutoModelForTokenClassification and your own batches to the plain Learner."
        )
    for part in parts or (None,):
        is_blank = not part or part.isspace() if isinstance(part, str) else isinstance(part, _LISTS) and not len(part)
        if is_blank or part is None or (isinstance(part, float) and part != part):
            raise ValueError(f"{where} is empty or has no text. Fill it in, or leave it out.")
        if not isinstance(part, str):
            raise TypeError(f"{where}: expected a text, but got {part!r:.60}.")
        check_characters(part, where)
    return parts[0] if len(parts) == 1 else parts


def checked_row(cells: Sequence[Any], where: str, is_lm: bool) -> Any:
    """A table's cells as one item. A number there is a text too."""
    texts = [str(cell) if not isinstance(cell, (*_LISTS, Mapping)) else cell for cell in cells]
    if is_lm:
        texts[0] = read_messages(texts[0], where if len(texts) == 1 else None)
    if is_lm and isinstance(cells[0], str) and is_messages(texts[0]):  # Otherwise an answer in JSON is a text.
        texts[1:] = [read_messages(text, None) for text in texts[1:]]
    return checked_text(texts, where)


def joined(text: Text, separator: str = "\n") -> str:
    return separator.join(text) if isinstance(text, tuple) else str(text)


def text_columns(texts: Sequence[Text], titles: Sequence[str]) -> dict[str, list[str]]:
    if any(isinstance(text, Conversation) for text in texts):
        return {"messages": [text.shown() if isinstance(text, Conversation) else joined(text) for text in texts]}
    rows: Any = ([text] if isinstance(text, str) else text for text in texts)
    return dict(zip(titles, map(list, zip(*rows, strict=True)), strict=False))
