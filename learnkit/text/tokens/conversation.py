"""A conversation as users give it: a list of messages, each with a role and its content."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learnkit.display.captions import clip
from learnkit.display.text_table import MOST_CHARACTERS

Message = dict[str, Any]
"""A `role` and its `content`. An assistant's message with a `weight` of 0 does not count in the loss."""

ROLES = ("system", "user", "assistant")
SHOWN_TURNS = 7
_WRITTEN_OUT = re.compile(r"""(?s)\s*\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""")


@dataclass
class Conversation:
    """`place` names it in an error."""

    messages: list[Message]
    place: str = field(compare=False)

    def __str__(self) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)

    def shown(self) -> str:
        """A line for each turn, short enough for a table's cell. A long one shows its first and its last turns."""
        lines = [f"{message['role']}: {message['content']}" for message in self.messages]
        if len(lines) > SHOWN_TURNS:
            lines[1 : 2 - SHOWN_TURNS] = ["…"]
        return "\n".join(clip(line, MOST_CHARACTERS // len(lines) - 1) for line in lines)

    def last_answer(self) -> int:
        """The position of the last message that counts in the loss."""
        first = next((i for i, message in enumerate(self.messages) if message["role"] == "user"), len(self.messages))
        if answers := [i for i, message in enumerate(self.messages) if i > first and is_scored(message)]:
            return answers[-1]
        raise ValueError(f"{self.place} has no assistant's answer to a user's turn, so there is nothing to learn.")


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def is_messages(item: Any) -> bool:
    return isinstance(item, (list, tuple, np.ndarray)) and len(item) > 0 and isinstance(item[0], Mapping)


def read_messages(cell: Any, place: str | None) -> Any:
    """The list that a CSV file's cell spells out, in JSON or as Python prints it. Any other cell stays as it is.

    With a `place`, a cell that only starts like such a list is an error.
    """
    if not (isinstance(cell, str) and _WRITTEN_OUT.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(cell.strip().replace("}\n {", "}, {"))  # NumPy prints no commas.
    if place is None:
        return cell
    raise ValueError(f"{place} looks like a list of messages, but is not valid JSON. Save them as JSON Lines.")


def check_characters(text: str, place: str) -> None:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise ValueError(f"{place} has half of a character, {half[0]!a}, as when an emoji was cut. Remove it.")


def checked_messages(messages: Any, place: str) -> list[Message]:
    return [_checked(message, f"{place}, turn {i}") for i, message in enumerate(messages, 1)]


def _checked(message: Any, place: str) -> Message:
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"{place} should be like {{'role': 'user', 'content': 'Hello'}}; got {message!r:.80}.")
    role, content = str(message["role"]).strip().lower(), message.get("content")
    # A `datasets.Dataset` gives each message the keys of all others, with None.
    given = {key: value for key, value in message.items() if value is not None}
    if role == "tool" or len(given.get("tool_calls", ())):
        raise ValueError(f"{place} calls a tool or answers for one. Write that into the content of a turn.")
    if role not in ROLES:
        raise ValueError(f"{place} has the role {message['role']!r}. The roles are {', '.join(ROLES)}.")
    if content is None or (isinstance(content, str) and not content.strip()):
        raise ValueError(f"{place} is empty. Fill it in, or leave it out.")
    if not isinstance(content, str):
        raise TypeError(f"{place}: its content should be a text, but is {content!r:.60}.")
    check_characters(content, place)
    if given.get("weight", 1) not in (0, 1):
        raise ValueError(f"{place} has the weight {given['weight']!r}. A turn counts with 1, and does not with 0.")
    return given | {"role": role}


def from_prompt_and_answer(prompt: Any, answer: Any, place: str) -> Conversation:
    """Each is a text or a list of messages. The assistant's turns inside the prompt do not count."""
    before = checked_messages([{"role": "user", "content": prompt}] if not is_messages(prompt) else prompt, place)
    after = checked_messages(
        answer if is_messages(answer) else [{"role": "assistant", "content": answer}], f"{place}, answer"
    )
    if after[: len(before)] == before:  # As in preference data, whose answers are whole conversations.
        after = after[len(before) :]
    return Conversation([*(message | {"weight": 0} for message in before), *after], place)
