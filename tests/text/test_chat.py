"""Conversations: the tokens are the template's, only the assistant's count, and answers end where training's did."""

import ast
import json
import re
from itertools import groupby
from pathlib import Path

import datasets
import pandas as pd
import peft
import pytest
import torch
import transformers

from learnkit import load_learner
from learnkit.text import TextDataLoaders, language_model_learner
from tests.text import templates, tiny
from tests.text.templates import KINDS, NO_END, STYLES

pytestmark = pytest.mark.filterwarnings("error::UserWarning:learnkit")


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def small_model(tokenizer):
    torch.manual_seed(0)
    sizes = tiny.SIZES | {"vocab_size": len(tokenizer), "intermediate_size": 64, "initializer_range": 0.1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tiny.IDS))


def learner(items, tokenizer, seq_len=None, **options):
    dls = TextDataLoaders.from_lists(items, valid_pct=0, seq_len=seq_len)
    return language_model_learner(dls, small_model(tokenizer), tokenizer=tokenizer, **options)


def text_of(tokenizer, ids):
    """With every space, which a decoder may drop at the start."""
    return tokenizer.decode([0, *ids]).removeprefix("<pad>")


def scored(learn, index=0):
    item = learn.dls.train.dataset[index]
    assert all(label in (-100, token) for token, label in zip(item["input_ids"], item["labels"], strict=True))
    runs = groupby(item["labels"].tolist(), lambda label: label != -100)
    return [text_of(learn.tokenizer, run) for counts, run in runs if counts]


def ids_of(learn, index=0):
    return learn.dls.train.dataset[index]["input_ids"].tolist()


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STYLES)
def test_the_tokens_are_the_templates_and_only_the_assistants_count(name, kind):
    style, tokenizer = STYLES[name], templates.tokenizer(kind, STYLES[name])
    system = "You are brief." if style.has_system else None
    chats = [
        chat("What colour is the grass?", "green"),
        chat("green", "green", "The sky?", "blue é", "assistant\nuser", "42", system=system),
        chat("Write one", "def one():\n    return 1\n", f"Say {style.end}", "no"),
    ]
    learn = learner(chats, tokenizer)
    for i, messages in enumerate(chats):
        *earlier, last = (
            m["content"].strip() if style.trims else m["content"] for m in messages if m["role"] == "assistant"
        )
        opening = "" if name == "qwen3" else style.opening
        expected = [f"{opening}{answer}{style.earlier_end or style.end}" for answer in earlier]
        assert ids_of(learn, i) == template_ids(tokenizer, messages)
        assert scored(learn, i) == [*expected, f"{style.opening}{last}{style.end}"]
        prompt = learn.tokenize(messages[:-1])["input_ids"].tolist()
        assert prompt == template_ids(tokenizer, messages[:-1], add_generation_prompt=True)
    assert tokenizer.convert_tokens_to_ids(style.end.strip()) in torch.tensor(
        learn.model.generation_config.eos_token_id
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_labels_are_transformers_own_mask_where_a_template_has_one(kind):
    tokenizer, messages = templates.tokenizer(kind, STYLES["marked"]), chat("a", "The sky", "b", "is blue", system="Be")
    mask = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)["assistant_masks"]
    assert (learner([messages], tokenizer).dls.train.dataset[0]["labels"] != -100).tolist() == list(map(bool, mask))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STYLES)
def test_a_prompt_and_its_answer_are_one_exchange_and_get_the_template_once(name, kind):
    tokenizer, messages = templates.tokenizer(kind, STYLES[name]), chat("The grass?", "    return 1")
    formatted = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    pairs = [
        ("The grass?", "    return 1"),
        (formatted, f"    return 1{STYLES[name].end}"),
        ("<s>The grass?", "    return 1</s>"),
    ]
    learn = learner(pairs, tokenizer)
    for i, (prompt, _) in enumerate(pairs):
        assert ids_of(learn, i) == template_ids(tokenizer, messages)
        assert learn.tokenize(prompt)["input_ids"].tolist() == template_ids(
            tokenizer, messages[:1], add_generation_prompt=True
        )


def test_a_formatted_prompt_keeps_its_system_prompt_and_half_a_template_is_refused():
    tokenizer, messages = templates.tokenizer(KINDS[0], STYLES["smollm"]), chat("The sky?", system="You are brief.")
    formatted = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    learn = learner([("a", "b")], tokenizer)
    assert tokenizer.decode(learn.tokenize(formatted)["input_ids"]) == formatted
    with pytest.raises(ValueError, match="already has part of the chat template"):
        learn.generate(formatted[3:])


def test_reasoning_counts_once():
    answer = "<think>\nThe sky\n</think>\n\nblue"
    opens = templates.Style(
        templates.turns(templates.CHATML, "{{ '<|im_start|>assistant\\n<think>\\n' }}"), STYLES["qwen3"].tokens, ""
    )
    learn = learner([("Why?", answer)], templates.tokenizer(KINDS[0], opens))
    assert learn.tokenizer.decode(ids_of(learn)).count("<think>") == 1 and scored(learn) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_with_no_end_token_gets_one_after_the_last_answer(kind):
    tokenizer, messages = templates.tokenizer(kind, NO_END), chat("a", "green", "b", "blue")
    learn = learner([messages], tokenizer)
    assert ids_of(learn) == [*template_ids(tokenizer, messages), 3] and scored(learn) == ["green", "blue</s>"]


@pytest.mark.parametrize("appends_eos", [False, True])
def test_with_no_template_the_start_and_end_tokens_come_once_and_never_after_a_prompt(appends_eos):
    tokenizer = templates.tokenizer("sentencepiece", appends_eos=appends_eos)
    learn = learner([("The grass?", "green"), ("<s>The grass?", "green</s>")], tokenizer)
    assert [tokenizer.decode(ids_of(learn, i)) for i in (0, 1)] == ["<s> The grass?\ngreen</s>"] * 2
    assert (
        scored(learn) == ["green</s>"] and tokenizer.decode(learn.tokenize("The sky?")["input_ids"]) == "<s> The sky?\n"
    )
    plain = learner(["<s>green</s>", "blue"], tokenizer)
    assert tokenizer.decode(ids_of(plain)) == "<s>green</s><s> blue</s>"
    assert [tokenizer.decode(plain.tokenize(text)["input_ids"]) for text in ("blue", "<s>blue")] == [
        "<s> blue",
        "<s>blue",
    ]
    with pytest.raises(ValueError, match=r"Item 0 has more than a user's prompt.*no chat template"):
        learner([chat("a", "b", "c", "d")], tokenizer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3"])
def test_a_long_conversation_loses_its_oldest_turns_and_then_the_start_of_its_contents(name, kind, capsys):
    tokenizer, style, system = templates.tokenizer(kind, STYLES[name]), STYLES[name], "You are brief."
    many = chat(*(f"grass {i}" for i in range(400)), system=system)
    long_prompt, long_answer = chat("sky " * 300 + "card", "blue", system=system), chat("The sky?", "blue " * 300)
    learn = learner([many, long_prompt, long_answer], tokenizer, seq_len=64)
    assert "3 of 3 texts were cut to 64" in capsys.readouterr().out
    endings = (template_ids(tokenizer, many[:1] + many[-n:]) for n in range(2, 40, 2))
    assert ids_of(learn, 0) == [ids for ids in endings if len(ids) <= 64][-1]
    for ids, prompting in ((ids_of(learn, 1), False), (learn.tokenize(long_prompt[:-1])["input_ids"].tolist(), True)):
        text = tokenizer.decode(ids)
        content = text[text.index("sky") : text.index("card") + 4]
        kept = chat(content, *([] if prompting else ["blue"]), system=system)
        same = [
            template_ids(
                tokenizer,
                [m | {"content": space * (m["role"] == "user") + m["content"]} for m in kept],
                add_generation_prompt=prompting,
            )
            for space in ("", " ")
        ]
        assert ids in same and 61 <= len(ids) <= 64
    assert ids_of(learn, 2) == template_ids(tokenizer, long_answer)[:64] and style.end not in scored(learn, 2)[0]
    with pytest.raises(ValueError, match="Item 0: seq_len=3 leaves no room"):
        learner([long_prompt], tokenizer, seq_len=3)


def test_a_long_system_prompt_and_a_long_question_share_the_room():
    tokenizer = templates.tokenizer("byte-level", STYLES["chatml"])
    text = tokenizer.decode(ids_of(learner([chat(" sky" * 300, "blue", system=" grass" * 400)], tokenizer, seq_len=64)))
    assert text.count("sky") == text.count("grass") > 15 and text.endswith("assistant\nblue<|im_end|>\n")


COLOURS = {"grass": "green", "sky": "blue", "card": "def one():\n    return 1"}
CHATS = [chat("help", "Please", f"The {thing}?", colour, system="Be kind.") for thing, colour in COLOURS.items()]


@pytest.mark.parametrize(
    ("name", "kind", "lora"),
    [("chatml", KINDS[0], None), ("llama2", KINDS[1], None), ("qwen3", KINDS[0], None), ("harmony", KINDS[1], 16)],
)
def test_a_base_model_learns_to_stop_at_the_end_of_its_turn_in_every_saved_form(name, kind, lora, device):
    tokenizer = templates.tokenizer(kind, STYLES[name])
    small_model(tokenizer).save_pretrained("base")
    tokenizer.save_pretrained("base")
    config = lora and peft.LoraConfig(task_type="CAUSAL_LM", r=lora, lora_alpha=32, target_modules="all-linear")
    learn = language_model_learner(TextDataLoaders.from_lists(CHATS, valid_pct=0), "base", lora=config, device=device)
    learn.to_fp16().fine_tune(100, 1e-2)
    prompts, answers = [messages[:-1] for messages in CHATS], list(COLOURS.values())
    assert learn.generate(prompts) == answers == load_learner(learn.export()).generate(prompts)
    table = learn.show_results(3).columns
    assert table["generated"] == table["target"] == answers and learn.generate(prompts[0]) == "green"
    assert table["prompt"][0] == "system: Be kind.\nuser: help\nassistant: Please\nuser: The grass?"
    folder = learn.save_pretrained("tuned", merge=True)
    model, saved = (
        auto.from_pretrained(folder) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    inputs = saved.apply_chat_template(prompts[0], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    assert text_of(saved, written.tolist()) == f"{STYLES[name].opening}green{STYLES[name].end}"
    assert saved.truncation_side == learn.tokenizer.truncation_side == "left"


def test_an_indent_survives_training_and_generate_with_sentencepiece():
    learn = learner([("The card?", "    return 1")], templates.tokenizer("sentencepiece", STYLES["chatml"]))
    learn.fine_tune(30, 2e-2)
    assert learn.generate("The card?") == "    return 1"


def contents(dls):
    return [messages for dl in (dls.train, dls.valid) if dl for (messages,) in dl.dataset]


def test_every_source_gives_the_same_conversations():
    df, rows = pd.DataFrame({"id": range(3), "messages": CHATS}), [{"messages": messages} for messages in CHATS]
    Path("a.jsonl").write_text("\n\n".join(map(json.dumps, rows)) + "\n", "utf-8-sig", newline="\r\n")
    Path("b.json").write_text(json.dumps(rows, indent=2))
    Path("c.jsonl").write_text("\n".join(json.dumps([m | {"role": m["role"].title()} for m in c]) for c in CHATS))
    df.to_csv("python.csv")
    datasets.Dataset.from_list(rows).to_csv("numpy.csv")
    df.assign(messages=df.messages.map(json.dumps)).to_csv("json.csv", sep=";")
    made = [
        TextDataLoaders.from_df(df, valid_pct=0),
        TextDataLoaders.from_df(df.rename(columns={"messages": "log"}), messages_col="log", valid_pct=0),
        TextDataLoaders.from_df(df, text_col="messages", is_lm=True, valid_pct=0),
        TextDataLoaders.from_df(datasets.Dataset.from_list(rows), valid_pct=0),
        TextDataLoaders.from_lists(CHATS, valid_pct=0),
        *(TextDataLoaders.from_json(file, valid_pct=0) for file in ("a.jsonl", "b.json", "c.jsonl")),
        *(TextDataLoaders.from_csv(file, valid_pct=0) for file in ("python.csv", "numpy.csv", "json.csv")),
    ]
    assert [contents(dls) for dls in made] == [CHATS] * len(made)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_prompt_and_its_completion_score_only_the_completion(as_dataset):
    tokenizer, messages = templates.tokenizer(KINDS[0], STYLES["chatml"]), CHATS[0]
    weighted = [*messages[:2], messages[2] | {"weight": 0}, *messages[3:]]
    for row, expected in (
        ({"prompt": messages[:-1], "completion": messages[-1:]}, messages),
        ({"prompt": messages[:-1], "completion": "green"}, messages),
        ({"prompt": "The grass?", "completion": "green"}, messages[-2:]),
        ({"messages": weighted}, messages),
    ):
        dls = TextDataLoaders.from_df((datasets.Dataset.from_list if as_dataset else pd.DataFrame)([row]), valid_pct=0)
        learn = language_model_learner(dls, small_model(tokenizer), tokenizer=tokenizer)
        assert ids_of(learn) == template_ids(tokenizer, expected) and scored(learn) == ["green<|im_end|>"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([{"role": "human", "content": "a"}], ", turn 1 has the role 'human'"),
        ([{"from": "human", "value": "a"}], ", turn 1 should be like"),
        (chat("a", " "), ", turn 2 is empty"),
        (chat("a", None), ", turn 2 is empty"),
        (chat("a", [{"type": "text", "text": "b"}]), ", turn 2: its content should be a text"),
        ([*chat("a"), {"role": "assistant", "tool_calls": [{}]}], ", turn 2 calls a tool"),
        (chat("a"), " has no assistant's answer"),
        (chat("a", "cut \ud83d"), ", turn 2 has half of a character"),
        ([], " is empty"),
        (None, " is empty"),
        ("Hello", " is one text"),
    ],
)
def test_a_bad_conversation_is_named_by_its_row(bad, message):
    rows = [{"messages": messages} for messages in (CHATS[0], bad)]
    Path("chats.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    with pytest.raises((ValueError, TypeError), match=f"row 70{message}"):
        TextDataLoaders.from_df(pd.DataFrame(rows, index=[5, 70]))
    with pytest.raises((ValueError, TypeError), match=rf"chats.jsonl, \w+ 3{message}"):
        TextDataLoaders.from_json("chats.jsonl")


def test_what_a_template_or_a_classifier_or_generate_cannot_take_is_named():
    df = pd.DataFrame({"messages": [chat("a", "b"), CHATS[0]], "label": ["x", "y"]}, index=[5, 70])
    tokenizer = templates.tokenizer(KINDS[0], STYLES["gemma"])
    with pytest.raises(ValueError, match=r"row 70: the model's chat template refuses it. No system role"):
        language_model_learner(TextDataLoaders.from_df(df, valid_pct=0), small_model(tokenizer), tokenizer=tokenizer)
    with pytest.raises(ValueError, match="row 5 is a conversation, but a classifier"):
        TextDataLoaders.from_df(df, text_col="messages", label_col="label")
    with pytest.raises(ValueError, match="the last is the user's"):
        learner([("a", "b")], tokenizer).generate(chat("a", "b"))
    Path("cut.jsonl").write_text('{"text": "a"}\n{"text": "b\n')
    with pytest.raises(ValueError, match="starts on line 2"):
        TextDataLoaders.from_json("cut.jsonl")


def test_token_tags_are_refused_with_a_pointer():
    rows = {"tokens": [["my", "card"], ["a", "new", "loan"]], "tags": [[0, 1], [0, 0, 1]]}
    for build in (
        lambda: TextDataLoaders.from_df(pd.DataFrame(rows), text_col="tokens"),
        lambda: TextDataLoaders.from_df(datasets.Dataset.from_dict(rows), text_col="tokens", label_col="tags"),
        lambda: TextDataLoaders.from_lists(*rows.values()),
    ):
        with pytest.raises(TypeError, match=r"list of tokens.*plain Learner"):
            build()


def test_a_table_shows_a_line_for_each_turn_and_the_last_of_many():
    table = TextDataLoaders.from_lists(
        [chat(*(f"<b>{i} " * 99 for i in range(40)), system="Be kind.")], valid_pct=0
    ).show_batch()
    lines = table.columns["messages"][0].splitlines()
    assert lines[:2] == ["system: Be kind.", "…"] and lines[-1].startswith("assistant: <b>39") and len(lines) == 7
    assert "\nassistant: &lt;b&gt;39" in table._repr_html_() and "\nassistant: <b>39" in repr(table)


def test_json_keeps_its_numbers_and_an_answer_in_json_stays_text(capsys):
    answers = [2, 0.5, 10**20, '[{"from": "Paris", "value": 3}]', json.dumps(chat("a", "b"))]
    rows = [{"prompt": f"q{i}", "completion": a, "category": "x", "system": "Be kind."} for i, a in enumerate(answers)]
    Path("pairs.json").write_text(json.dumps(rows))
    dls = TextDataLoaders.from_json("pairs.json", valid_pct=0)
    assert [answer for _, answer in dls.train.dataset] == list(map(str, answers))
    assert "The model will not see ['system']" in capsys.readouterr().out


def test_a_prompt_comes_once_though_the_answer_repeats_it_or_it_has_the_template_without_a_header():
    tokenizer, messages = templates.tokenizer(KINDS[0], STYLES["chatml"]), chat("The sky?", "blue")
    for pair in (("The sky?", messages), (tokenizer.apply_chat_template(messages[:1], tokenize=False), "blue")):
        assert ids_of(learner([pair], tokenizer)) == template_ids(tokenizer, messages)


def test_a_document_before_the_question_is_cut_rather_than_dropped_and_generate_keeps_it():
    tokenizer = templates.tokenizer(KINDS[0], STYLES["chatml"])
    messages = [*chat("a", "b"), *chat(" sky" * 99, system="Be kind."), *chat("The grass?", "green")]
    learn, seen = learner([messages], tokenizer, seq_len=64), []
    text = tokenizer.decode(ids_of(learn))
    assert (
        text.startswith("<|im_start|>system\nBe kind.")
        and text.count("sky") > 9
        and scored(learn) == ["green<|im_end|>"]
    )
    watch = [lambda ids, scores: seen.append(ids[0].tolist()) or scores]
    learn.generate(
        messages[:-1], generation_config=transformers.GenerationConfig(max_new_tokens=2), logits_processor=watch
    )
    assert seen[0] == template_ids(tokenizer, messages[:-1], add_generation_prompt=True) and len(seen) == 2


def test_what_the_template_or_the_tokenizer_loses_is_mentioned(capsys):
    forgetful = STYLES["mistral"]._replace(
        template=STYLES["mistral"].template.replace("loop.revindex <= 2", "loop.last")
    )
    learner([chat("a", "{😀}", system="Be kind."), CHATS[0]], templates.tokenizer("sentencepiece", forgetful))
    said = capsys.readouterr().out
    assert said.count("leaves out the system's turn") == 1 and "1 of 2 answers have characters" in said


def test_adapters_that_cannot_learn_the_end_token_give_a_config_that_can_and_exports(capsys):
    tokenizer = templates.tokenizer(KINDS[0], STYLES["chatml"])
    learner([("The sky?", "blue")], tokenizer, lora=4)
    rows = ast.literal_eval(re.search(r"trainable_token_indices=(.*)\)", capsys.readouterr().out)[1])
    learn = learner([("The sky?", "blue")], tokenizer, lora=peft.LoraConfig(trainable_token_indices=rows)).to_fp16()
    learn.fine_tune(40, 5e-2)
    assert "end its turn" not in capsys.readouterr().out
    assert load_learner(learn.export()).generate("The sky?") == learn.generate("The sky?") == "blue"
