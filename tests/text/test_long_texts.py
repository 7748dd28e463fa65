"""Long texts are tokenized in parts, and get the tokens that they would get whole."""

import random

import pytest
import transformers

from learnkit.text import TextDataLoaders, language_model_learner, text_classifier_learner
from learnkit.text.tokens import encodings
from tests.text import templates, tiny
from tests.text.test_chat import small_model

PIECES = ["The grass", " is green", ". ", "\n\n", "    return 1", " é", "😀", "  ", "12345", " sky"]


@pytest.fixture
def sizes(monkeypatch):
    """The number of characters in each call of a tokenizer."""
    found, call = [], transformers.PreTrainedTokenizerFast.__call__

    def noting(tokenizer, text, *args, **options):
        found.append(len("".join(text)))
        return call(tokenizer, text, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", noting)
    return found


@pytest.mark.parametrize("kind", templates.KINDS)
def test_a_book_is_packed_with_the_tokens_of_one_call(kind, sizes):
    book, tokenizer = "".join(random.Random(0).choices(PIECES, k=120_000)), templates.tokenizer(kind)
    dls = TextDataLoaders.from_lists(["green", book, "blue"], valid_pct=0, seq_len=2000)
    data = language_model_learner(dls, small_model(tokenizer), tokenizer=tokenizer).dls.train.dataset
    assert max(sizes) < 1.2 * encodings.AT_A_TIME < 0.6 * len(book)
    stream = [token for text in ("green", book, "blue") for token in (*tokenizer(text)["input_ids"], 3)]
    assert [token for i in range(len(data)) for token in data[i]["input_ids"][1:].tolist()] == stream[1:]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_that_is_cut_is_read_only_as_far_as_needed(side, sizes):
    draw, tokenizer = random.Random(0), tiny.tokenizer(is_encoder=True)
    texts = [" ".join(draw.choices(tiny.FILLER, k=2000)) for _ in range(20)] + [(" " * 500).join(tiny.FILLER * 2)]
    tokenizer.truncation_side = side
    dls = TextDataLoaders.from_lists(texts, ["a", "b", "c"] * 7, valid_pct=0, seq_len=16)
    learn = text_classifier_learner(dls, tiny.encoder(), tokenizer=tokenizer)
    assert sum(sizes) < 0.25 * sum(map(len, texts))
    expected = tokenizer(texts, truncation=True, max_length=16)["input_ids"]
    assert [learn.dls.train.dataset[i]["input_ids"].tolist() for i in range(21)] == expected
    assert learn.tokenize("<s> my card </s>")["input_ids"].tolist() == tokenizer("my card")["input_ids"]
