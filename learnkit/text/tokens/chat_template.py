"""A conversation's text under a chat template, and which parts of it are the assistant's.

Few templates mark those parts, and many write a turn differently once another follows it. So each is found by
rendering the conversation again with a mark in its place, and seeing what changes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from learnkit.text.tokens.conversation import Conversation, Message, is_scored
from learnkit.text.tokens.encodings import encodings

MARK = "\ue000"  # A private-use character.
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": MARK} for role in ("system", "user", "assistant"))


@dataclass
class ChatTemplate:
    """`start` has the tokens that go before the text. A tokenizer's own template writes those itself."""

    tokenizer: Any
    start: Sequence[int] = ()

    def render(self, messages: list[Message], prompting: bool = False) -> str:
        """With `prompting`, it ends with the header of the assistant's turn."""
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompting))

    def text(self, chat: Conversation, prompting: bool = False) -> str:
        """After a last answer there is an end token, even if the template has none."""
        try:
            text = self.render(chat.messages, prompting)
        except TemplateError as error:
            raise ValueError(f"{chat.place}: the model's chat template refuses it. {error}") from error
        return text + self._missing_end if chat.messages[-1]["role"] == "assistant" else text

    def count_tokens(self, chat: Conversation) -> int:
        text = self.text(chat, prompting=chat.messages[-1]["role"] != "assistant")
        return len(self.start) + len(next(encodings(self.tokenizer, [text])))

    def scored_tokens(self, chat: Conversation, text: str, offsets: list[tuple[int, int]]) -> Any:
        """For each token of `text`, whether it counts in the loss. One that has a part of the header does not."""
        (starts, ends), counts = np.array(offsets).T, np.zeros(len(offsets), bool)
        for start, stop in self._scored_spans(chat, text):
            counts |= (ends > start) & (starts < stop) & (starts >= len(text[:start].rstrip()))
        return counts

    def _scored_spans(self, chat: Conversation, text: str) -> list[tuple[int, int]]:
        """In `text`, each answer that counts: from the end of its header through its end token."""
        messages, spans, stop = chat.messages, [], 0
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            marked = self.text(Conversation([*messages[:i], _ANSWER, *messages[i + 1 :]], chat.place))
            if marked == text:
                raise ValueError(f"{chat.place}: the model's chat template leaves out turn {i + 1}.")
            start, end = _count_shared(text, marked), len(text) - _count_shared(text[::-1], marked[::-1])
            # What the template puts between the header and the answer, the model has to write too.
            if (header := text.rfind(self._before_answer, stop, start)) >= 0:
                start = header + len(self._before_answer)
            stop = closing.end() if (closing := self._closing.match(text, end)) else end
            if is_scored(messages[i]):
                spans.append((start, stop))
        return spans

    @cached_property
    def end_token(self) -> str | None:
        """The token that ends a conversation's last answer."""
        return found[0] if (found := self._control_token.search(self._after_answer)) else self.tokenizer.eos_token

    def answer_in(self, written: str, prompt_ids: list[int], ids: list[int]) -> str:
        """`written` is the text of `ids`. The result lacks what the template puts around an answer."""
        if written.startswith(" "):  # SentencePiece drops a text's first space, which here is part of an indent.
            before, both = self.tokenizer.batch_decode([prompt_ids, prompt_ids + ids], skip_special_tokens=True)
            written = both[len(before) :] if both.startswith(before) else written
        prompt, whole = self.render([_USER], prompting=True), self.render([_USER, _ANSWER])
        opening = whole[_count_shared(prompt, whole) : whole.rfind(MARK)]
        for token in self.tokenizer.added_tokens_decoder.values() if opening else ():
            opening = opening.replace(token.content, "") if token.special else opening
        written, closing = written.removeprefix(opening), self._before_end_token
        # With no end token, only the last answer was followed by one, so the model may go on after the closing words.
        return written.partition(closing)[0] if self._missing_end and closing.strip() else written.removesuffix(closing)

    def as_conversation(self, text: Any, place: str | None) -> Conversation:
        """For a prompt, or a prompt and its answer. What either already has of the template is not added again."""
        if isinstance(text, Conversation):
            return text
        prompt, *answers = [text] if isinstance(text, str) else text
        place = place or f"The prompt {prompt!r:.60}"
        messages = self._unwrapped(prompt.removeprefix(self.tokenizer.bos_token or ""), place)
        messages += [{"role": "assistant", "content": self._own_ending.sub("", answer)} for answer in answers]
        return Conversation(messages, place)

    def _unwrapped(self, prompt: str, place: str) -> list[Message]:
        header = self._before_answer.strip()
        has_header = bool(header) and prompt.rstrip().endswith(header)
        is_marked_up = has_header or (header and self._control_token.search(prompt))
        for marks in ([_USER], [_SYSTEM, _USER]) if is_marked_up else ():
            with suppress(TemplateError):
                text = self.render(marks, prompting=has_header).removeprefix(self.tokenizer.bos_token or "")
                if found := re.fullmatch(re.escape(text.strip()).replace(MARK, "(.*?)"), prompt.strip(), re.DOTALL):
                    return [mark | {"content": content} for mark, content in zip(marks, found.groups(), strict=True)]
        if has_header:
            raise ValueError(f"{place} already has part of the chat template. Pass the plain prompt, or its messages.")
        return [{"role": "user", "content": prompt}]

    @cached_property
    def _before_answer(self) -> str:
        """From the end of the user's words through the assistant's header."""
        return self.render([_USER], prompting=True).rpartition(MARK)[2]

    @cached_property
    def _after_answer(self) -> str:
        return self.render([_USER, _ANSWER]).rpartition(MARK)[2]

    @cached_property
    def _before_end_token(self) -> str:
        return self._control_token.split(self._after_answer)[0]

    @cached_property
    def _missing_end(self) -> str:
        return "" if self._control_token.search(self._after_answer) else self.tokenizer.eos_token or ""

    @cached_property
    def _own_ending(self) -> re.Pattern[str]:
        ends = (self._after_answer.strip(), self.end_token, self.tokenizer.eos_token)
        return re.compile("|".join(rf"{re.escape(end)}\s*\Z" for end in ends if end) or "(?!)")

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """An earlier turn may end with another token than the last does."""
        before, token = re.escape(self._before_end_token), re.escape(self._missing_end) or self._control_token.pattern
        return re.compile(rf"({before}|\s*)({token})|{before}")

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        """Any token that was added to the vocabulary, but for runs of white space."""
        added = sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, added)) or "(?!)")


@dataclass
class PlainTemplate(ChatTemplate):
    """For a tokenizer that has no template: the prompt, a line break, and the answer."""

    after_prompt: str = "\n"

    def render(self, messages: list[Message], prompting: bool = False) -> str:
        prompt, *answer = (message["content"] for message in messages)
        return f"{prompt}{self.after_prompt}{''.join(answer)}"

    def text(self, chat: Conversation, prompting: bool = False) -> str:
        check_one_exchange(chat, "the tokenizer has no chat template. Use a chat model, or set its chat_template")
        return super().text(chat, prompting)


def check_one_exchange(chat: Conversation, reason: str) -> None:
    if [message["role"] for message in chat.messages] not in (["user"], ["user", "assistant"]):
        raise ValueError(f"{chat.place} has more than a user's prompt and its answer, but {reason}.")


def _count_shared(text: str, marked: str) -> int:
    """The number of characters that both start with."""
    before = marked.partition(MARK)[0]
    is_usual = text.startswith(before) and not text.startswith(MARK, len(before))
    return len(before if is_usual else os.path.commonprefix([text, marked]))  # noqa: RUF071 (texts, not paths)
