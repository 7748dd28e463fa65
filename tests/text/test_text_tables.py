"""Texts come out of a table as they went in, and no row is lost."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from learnkit import load_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from tests.text import tiny

DF = pd.DataFrame({"c1": [f"note {chr(97 + i % 26) * (1 + i // 26)}" for i in range(100)], "c2": ["no", "yes"] * 50})


def texts_in(file_text, **options):
    Path("data.csv").write_bytes(file_text.encode())
    return TextDataLoaders.from_csv("data.csv", valid_pct=0, **options).train.dataset.texts


@pytest.mark.parametrize("sep", [",", "\t"])
def test_a_text_keeps_its_spaces_its_accents_and_its_length(sep):
    answers = ["    return 1", "cafe\u0301 \n", "x" * 140_000, 'say "NA"', "NA"]
    df = pd.DataFrame({"prompt": list("abcde"), "answer": answers})
    expected = list(zip(df.prompt, answers, strict=True))
    assert TextDataLoaders.from_df(df, prompt_col="prompt", valid_pct=0).train.dataset.texts == expected
    assert texts_in(df.to_csv(index=False, sep=sep), prompt_col="prompt") == expected


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("row", [0, 1, 15])
def test_a_text_that_looks_like_a_heading_loses_no_row(header, row):
    df = DF.assign(c1=DF.c1.mask(DF.index == row, "review"))
    assert texts_in(df.to_csv(index=False, header=header), text_col=0, label_col=1) == df.c1.tolist()


@pytest.mark.parametrize("quoted", [{9: '"so good'}, {9: '"so good', 60: 'a 5" screen'}, {9: '"So" good', 60: '"'}])
def test_a_tsv_file_that_quotes_nothing_keeps_every_row(quoted):
    texts = [quoted.get(i, text) for i, text in enumerate(DF.c1)]
    assert texts_in("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in zip(texts, DF.c2, strict=True))) == texts


def test_quotes_that_may_have_swallowed_rows_are_named():
    with pytest.raises(ValueError, match="lines 3 to 5 may be rows with stray quotes"):
        texts_in('text\tlabel\na\tno\n"b\tyes\nc\tno\nd"\tyes\ne\tno\n')
    with pytest.raises(ValueError, match=r"line 3 is not CSV.*unclosed quote"):
        texts_in('text,label\na,no\n"b,yes\nc,no\n5" d,yes\ne,no\n')


def test_a_file_of_one_column_keeps_its_commas():
    assert texts_in("text\nWell, yes\nNo, not so\nOne, two\n", is_lm=True) == ["Well, yes", "No, not so", "One, two"]


def test_duplicates_and_groups_stay_on_one_side():
    df = pd.concat([DF, DF.assign(c2=DF.c2[::-1].to_numpy())]).assign(author=np.arange(200) % 100 // 5)
    for groups, values in ((None, df.c1), ("author", df.author), (df.author.tolist(), df.author)):
        dls = TextDataLoaders.from_df(df, text_col="c1", label_col="c2", groups=groups)
        train, valid = (set(values.iloc[rows.numpy()]) for rows in dls.splits)
        assert not train & valid and dls.valid.n_items == 40


def test_a_text_that_every_author_wrote_does_not_join_them():
    texts = [f"message {i}" if i % 10 else "Thanks!" for i in range(100)]
    df = pd.DataFrame({"text": [*texts[:-1], "total"], "label": ["a", "b"] * 50, "author": np.arange(100) // 10})
    assert TextDataLoaders.from_df(df, groups="author").valid.n_items == 20


def test_texts_that_are_all_the_same_are_still_split():
    assert TextDataLoaders.from_lists(["a b"] * 5).valid.n_items == 1


def test_predictions_keep_the_index_and_a_test_file_is_read_as_the_training_file_was():
    df = tiny.questions().sample(frac=0.5, random_state=0)
    df["text"] += " café"
    learn = text_classifier_learner(TextDataLoaders.from_df(df), tiny.encoder())
    for found in (learn.predict_df(), learn.predict_df(df[:7]), learn.predict_df(df.text[:7])):
        assert found.item.tolist() == df.text[found.index].tolist()
    df.to_csv("data.csv", sep="~", encoding="cp1252", index=False)
    learn = text_classifier_learner(TextDataLoaders.from_csv("data.csv", delimiter="~", encoding="cp1252"), "encoder")
    assert load_learner(learn.export()).predict_df("data.csv").item.tolist() == df.text.tolist()


def test_too_many_tags_for_memory_are_refused_before_any_is_stored():
    df = pd.DataFrame({"text": "a", "tags": [f"t{i} all" for i in range(40_000)]})
    with pytest.raises(ValueError, match="40,000 items with 40,001 different labels would take 6 GB"):
        TextDataLoaders.from_df(df, label_delim=" ")
