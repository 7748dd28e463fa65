"""Shorten a conversation so that its template stays whole."""

import math
from bisect import bisect_left
from typing import Any

from learnkit.text.tokens.chat_template import ChatTemplate
from learnkit.text.tokens.conversation import Conversation, Message
from learnkit.text.tokens.encodings import encodings


def shortened(chat: Conversation, template: ChatTemplate, seq_len: int, prompting: bool) -> Conversation:
    """First the oldest exchanges go, but no system message. Then the prompt's contents are cut.

    The last answer stays whole, so it may end past `seq_len`. It is left at least half of the room, if it needs that.
    """
    messages = chat.messages if prompting else chat.messages[: chat.last_answer() + 1]

    def count(kept: list[Message]) -> int:
        return template.count_tokens(Conversation(kept, chat.place))

    def since(start: int) -> list[Message]:
        return [message for i, message in enumerate(messages) if i >= start or message["role"] == "system"]

    starts, last_role = [], None
    for i, message in enumerate(messages):
        if message["role"] == "user" != last_role:
            starts.append(i)
        last_role = last_role if message["role"] == "system" else message["role"]
    kept = since(starts[bisect_left(starts[:-1], True, key=lambda start: count(since(start)) <= seq_len)])
    prompt, answer = (kept, []) if prompting else (kept[:-1], kept[-1:])
    offsets = [found.offsets for found in encodings(template.tokenizer, (message["content"] for message in prompt))]

    def cut_to(n_tokens: int) -> list[Message]:
        side = template.tokenizer.truncation_side
        return [_cut(message, spans, n_tokens, side) for message, spans in zip(prompt, offsets, strict=True)]

    lengths = [min(len(spans), seq_len) for spans in offsets]
    cut = cut_to(most := max(lengths))
    n_prompt = count(cut)
    n_answer, n_template = count(cut + answer) - n_prompt if answer else 0, n_prompt - sum(lengths)
    room = max(seq_len - n_answer, (seq_len + n_template) // 2)
    while n_prompt > room:  # The longest contents lose tokens first.
        shorter = [length for length in lengths if length < most]
        most = max([most - math.ceil((n_prompt - room) / (len(lengths) - len(shorter))), *shorter])
        if most < 1:
            raise ValueError(f"{chat.place}: seq_len={seq_len} leaves no room beside the chat template. Raise it.")
        n_prompt = count(cut := cut_to(most))
    return Conversation(cut + answer, chat.place)


def _cut(message: Message, offsets: list[Any], n_tokens: int, side: str) -> Message:
    if len(offsets) <= n_tokens:
        return message
    kept = slice(offsets[-n_tokens][0], None) if side == "left" else slice(offsets[n_tokens - 1][1])
    return message | {"content": message["content"][kept], "weight": 0}
