from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch

from learnkit.text import TextDataLoaders, language_model_learner, text_classifier_learner
from tests.text import tiny

DF = tiny.questions()


def contents(dls):
    return [(text, dls.vocab[y]) for dl in (dls.train, dls.valid) for text, y in dl.dataset]


@pytest.mark.parametrize("save", [{}, {"sep": ";"}, {"sep": "\t", "index": False}, {"encoding": "utf-8-sig"}])
def test_a_file_gives_what_its_dataframe_does(save):
    df = DF.assign(text=DF.text + ', "so";\nthen')
    df.to_csv("data.csv", **save)
    Path("titled.csv").write_text("Questions, March\n\n" + Path("data.csv").read_text("utf-8-sig"))
    for file in ("data.csv", "titled.csv"):
        assert contents(TextDataLoaders.from_csv(file)) == contents(TextDataLoaders.from_df(df))


def test_a_dataset_gives_its_class_names_and_a_folder_its_folders():
    expected = contents(TextDataLoaders.from_df(DF))
    assert (
        contents(TextDataLoaders.from_df(datasets.Dataset.from_pandas(DF).class_encode_column("category"))) == expected
    )
    for i, row in DF.iterrows():
        file = Path("data", "valid" if i < 6 else "train", row.category, f"{i}.txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(row.text)
    dls = TextDataLoaders.from_folder("data")
    assert sorted(contents(dls)) == sorted(expected) and dls.valid.n_items == 6


@pytest.mark.parametrize("cell", ["", "  ", None])
def test_an_empty_text_is_named_by_its_row(cell):
    df = DF.assign(text=DF.text.where(DF.index != 7, cell))
    with pytest.raises(ValueError, match="row 7 is empty"):
        TextDataLoaders.from_df(df)
    learn = text_classifier_learner(TextDataLoaders.from_df(DF), tiny.encoder())
    for items, message in ((df, "row 7 is empty"), (df.text.tolist(), "Item 7 is empty")):
        with pytest.raises(ValueError, match=message):
            learn.predict_df(items)


def test_truncation_is_counted_in_one_message(capsys):
    learn = text_classifier_learner(TextDataLoaders.from_df(DF, seq_len=8), tiny.encoder())
    n_long = (DF.text.str.split().str.len() + 2 > 8).sum()
    assert capsys.readouterr().out == f"{n_long} of 120 texts were cut to 8 tokens. To keep more, raise seq_len.\n"
    assert max(batch["input_ids"].shape[1] for batch in learn.dls.train) == 8
    with pytest.raises(ValueError, match="limit of 64"):
        text_classifier_learner(TextDataLoaders.from_df(DF, seq_len=100), "encoder")


def test_training_batches_hold_each_text_once_with_little_padding_and_differ_by_epoch():
    dls = text_classifier_learner(TextDataLoaders.from_df(tiny.questions(403), bs=8), tiny.encoder()).dls

    def rows(batches):
        return [tuple(ids[ids > 0].tolist()) for batch in batches for ids in batch["input_ids"]]

    def padding(batches):
        return torch.cat([1 - batch["attention_mask"].flatten() for batch in batches]).float().mean()

    first, second, in_order = list(dls.train), list(dls.train), list(dls.train.ordered())
    assert sorted(rows(first)) == sorted(rows(in_order)) and rows(first) != rows(second)
    assert padding(first) < 0.05 < 0.4 < padding(in_order)
    widths = [batch["input_ids"].shape[1] for batch in first[:-1]]
    assert widths != sorted(widths)


def test_packed_blocks_score_every_token_but_the_first_once():
    raw = TextDataLoaders.from_df(DF, text_col="text", is_lm=True, seq_len=16)
    learn = language_model_learner(raw, tiny.decoder())
    stream = [i for text in raw.valid.dataset.texts for i in [*learn.tokenizer(text)["input_ids"], 3]]
    labels = torch.cat([batch["labels"][:, 1:].flatten() for batch in learn.dls.valid])
    assert labels[labels != -100].tolist() == stream[1:]


def test_one_file_has_its_end_held_out():
    Path("book.txt").write_text("\n".join(DF.text))
    dls = TextDataLoaders.from_folder("book.txt", is_lm=True, valid_pct=0.1)
    (train,), (valid,) = dls.train.dataset.texts, dls.valid.dataset.texts
    assert train + valid == "\n".join(DF.text) and len(valid) / len(train) == pytest.approx(1 / 9, abs=0.03)


@pytest.mark.parametrize(("chat", "prompt"), [(True, "<user> my card </s> <bot>"), (False, "my card")])
def test_only_the_answer_and_its_end_count(chat, prompt):
    df = pd.DataFrame({"question": ["My card", "help " * 30], "answer": ["new pin", "loan"]})
    dls = TextDataLoaders.from_df(df, prompt_col="question", valid_pct=0, seq_len=16)
    learn = language_model_learner(dls, tiny.decoder(chat=chat))
    batch = learn.dls.train.first(2)
    ids, labels = batch["input_ids"][0], batch["labels"]
    assert learn.tokenizer.decode(ids[ids > 0]) == f"{prompt} new pin </s>"
    assert [learn.tokenizer.decode(row[row != -100]) for row in labels] == ["new pin </s>", "loan </s>"]


def test_a_table_of_texts_stays_text():
    df = pd.DataFrame({"text": ["<script>x</script> $a$ \x1b[2J Card", "Loan"] * 2, "label": ["<b>", "a"] * 2})
    dls = TextDataLoaders.from_df(df, valid=[0, 1])
    for table in (dls.show_batch(), text_classifier_learner(dls, tiny.encoder()).show_results()):
        page = table._repr_html_()
        assert "&lt;script&gt;x&lt;/script&gt; $a$ [2J Card" in page and "<b>" not in page and "mathjax_ignore" in page
        assert "\x1b" not in repr(table) and "Loan" in repr(table)


def test_questions_and_answers_with_no_prompt_col_get_an_error_or_a_message(capsys):
    df = pd.DataFrame({"question": [f"q {i}" for i in range(30)], "answer": [f"a {i}" for i in range(30)]})
    with pytest.raises(ValueError, match="prompt_col="):
        TextDataLoaders.from_df(df)
    TextDataLoaders.from_df(df, is_lm=True)
    assert "prompt_col='question'" in capsys.readouterr().out
