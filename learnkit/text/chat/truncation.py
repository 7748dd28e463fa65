"""Shorten a conversation so that its template stays whole."""

import math
from bisect import bisect_left
from itertools import takewhile
from typing import Any

from learnkit.text.chat.conversation import Conversation, Message
from learnkit.text.chat.template import ChatTemplate
from learnkit.text.encodings import encodings


def shortened(chat: Conversation, template: ChatTemplate, seq_len: int, prompting: bool) -> Conversation:
    """First the oldest turns go, but not the system prompt. Then the prompt's contents are cut.

    The last answer stays whole, so it may end past `seq_len`. It is left at least half of the room, if it needs that.
    """
    messages = chat.messages if prompting else chat.messages[: chat.last_answer() + 1]
    system = list(takewhile(lambda message: message["role"] == "system", messages))

    def count(kept: list[Message]) -> int:
        return template.count_tokens(Conversation(kept, chat.place))

    starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
    oldest = bisect_left(starts[:-1], True, key=lambda start: count(system + messages[start:]) <= seq_len)
    kept = system + messages[starts[oldest] :]
    if (n_tokens := count(kept)) <= seq_len:
        return Conversation(kept, chat.place)

    prompt, answer = (kept, []) if prompting else (kept[:-1], kept[-1:])
    offsets = [found.offsets for found in encodings(template.tokenizer, (message["content"] for message in prompt))]
    n_prompt, lengths = n_tokens if prompting else count(prompt), list(map(len, offsets))
    room = max(seq_len - (n_tokens - n_prompt), (seq_len + n_prompt - sum(lengths)) // 2)
    most, cut, side = max(lengths), prompt, template.tokenizer.truncation_side
    while n_prompt > room:  # The longest contents lose tokens first.
        shorter = [length for length in lengths if length < most]
        most = max([most - math.ceil((n_prompt - room) / (len(lengths) - len(shorter))), *shorter])
        if most < 1:
            raise ValueError(f"{chat.place}: seq_len={seq_len} leaves no room beside the chat template. Raise it.")
        cut = [_cut(message, spans, most, side) for message, spans in zip(prompt, offsets, strict=True)]
        n_prompt = count(cut)
    return Conversation(cut + answer, chat.place)


def _cut(message: Message, offsets: list[Any], n_tokens: int, side: str) -> Message:
    if len(offsets) <= n_tokens:
        return message
    kept = slice(offsets[-n_tokens][0], None) if side == "left" else slice(offsets[n_tokens - 1][1])
    return message | {"content": message["content"][kept], "weight": 0}
