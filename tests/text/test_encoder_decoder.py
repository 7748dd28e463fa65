import math

import pandas as pd
import peft
import pytest
import torch
import transformers

from learnkit import load_learner
from learnkit.callbacks import Checkpoint
from learnkit.text import TextDataLoaders, language_model_learner
from tests.helpers import assert_same_bits, at, exact_state, switch, throw
from tests.text import tiny

DF = tiny.questions(80).assign(answer=lambda df: df.category.replace({"loans": "new loans today"}))
PROMPTS, ANSWERS = ["Please help with my card pin", "Loan rate"], ["cards", "new loans today"]
SIZES = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0},
    "bart": {"d_model": 32, "max_position_embeddings": 32, "dropout": 0.0, "init_std": 0.1, "forced_eos_token_id": None}
    | {
        f"{part}_{size}": n
        for part in ("encoder", "decoder")
        for size, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    },
}


def saved(family="t5", edit=lambda model: None):
    torch.manual_seed(0)
    start = {"t5": 0, "bart": 3}[family]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tiny.WORDS), decoder_start_token_id=start, **SIZES[family], **tiny.IDS
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        edit(model)
    model.save_pretrained(family)
    tiny.tokenizer(is_encoder=True).save_pretrained(family)
    return family


def answering(folder, seq_len=None, **options):
    torch.manual_seed(0)
    dls = TextDataLoaders.from_df(DF, prompt_col="text", text_col="answer", bs=16, seq_len=seq_len)
    return language_model_learner(dls, folder, **options)


@pytest.mark.parametrize("family", SIZES)
def test_the_loss_and_generate_are_those_of_transformers_one_item_at_a_time(family, device):
    learn = answering(saved(family), device=device)
    model, total, count = transformers.AutoModelForSeq2SeqLM.from_pretrained(family), 0.0, 0
    for prompt, answer in learn.dls.valid.dataset.raw:
        inputs = learn.tokenizer(prompt, text_target=answer, return_tensors="pt", return_token_type_ids=False)
        total, count = total + model(**inputs).loss.item() * inputs.labels.numel(), count + inputs.labels.numel()
    learn.dls.bs = 5
    assert learn.validate() == pytest.approx({"valid_loss": total / count, "perplexity": math.exp(total / count)}, 1e-4)
    rows = (learn.tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS)
    written = (model.generate(ids, max_new_tokens=5, num_beams=2)[0] for ids in rows)
    assert learn.generate(PROMPTS, 5, num_beams=2) == [learn.tokenizer.decode(ids, True) for ids in written]


@pytest.mark.parametrize(("family", "lora"), [("t5", None), ("bart", None), ("t5", 16)])
def test_it_learns_in_fp16_shows_it_and_is_the_same_from_its_files(family, lora, device):
    config = lora and peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=lora, lora_alpha=32, target_modules="all-linear")
    learn = answering(saved(family), lora=config, device=device).to_fp16()
    learn.fine_tune(20, 1e-2)
    messages = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    assert learn.generate(PROMPTS) == ANSWERS == load_learner(learn.export()).generate(messages)
    table = learn.show_results(3).columns
    assert table["generated"] == table["target"] and set(table["prompt"]) <= set(DF.text)
    assert learn.predict(PROMPTS[0])[0] == "<s>"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(learn.save_pretrained("tuned", merge=True))
    inputs = learn.tokenizer(PROMPTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    assert learn.tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=9), skip_special_tokens=True) == ANSWERS


@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_activations_past_65504_are_not_left_to_t5s_own_clamp(part, device):
    def overflowing(model):
        getattr(model, part).block[0].layer[-1].DenseReluDense.wo.weight *= 1e5

    full, half = (switch(answering(saved(edit=overflowing), device=device), name) for name in ("fp32", "fp16"))
    options = {"min_new_tokens": 6, "no_repeat_ngram_size": 1}
    assert half.generate(PROMPTS, 6, **options) == full.generate(PROMPTS, 6, **options) and half.pins
    assert half.validate() == pytest.approx(full.validate(), rel=0.01)


def test_a_long_prompt_loses_its_end_and_a_cut_answer_has_no_end_token():
    dls = TextDataLoaders.from_lists([("my " + "card " * 9, "new " * 9)], valid_pct=0, seq_len=4)
    learn = language_model_learner(dls, saved())
    item = learn.dls.train.dataset[0]
    assert [learn.tokenizer.decode(item[key]) for key in ("input_ids", "labels")] == [
        "<s> my card </s>",
        "<s> new new new",
    ]


def test_plain_texts_and_several_exchanges_are_refused():
    with pytest.raises(ValueError, match="needs prompts and answers"):
        language_model_learner(TextDataLoaders.from_df(DF, text_col="text", is_lm=True), saved())
    turns = [{"role": role, "content": "card"} for role in ("user", "assistant") * 2]
    with pytest.raises(ValueError, match=r"row 0 has more than.*encoder-decoder"):
        language_model_learner(TextDataLoaders.from_df(pd.DataFrame({"messages": [turns]}), valid_pct=0), "t5")


def test_an_interrupted_fit_resumes_to_the_same_bits_in_few_shapes(device):
    (whole := answering(saved(), device=device).to_fp16()).fit(2)
    cut = at(after_step=throw(RuntimeError("power cut"), lambda run: run.step > 5))
    with pytest.raises(RuntimeError, match="power cut"):
        answering("t5", device=device).to_fp16().fit(2, cbs=[Checkpoint("run.pth", every=2), cut])
    (resumed := answering("t5", device=device).to_fp16()).fit(2, cbs=Checkpoint("run.pth", every=2))
    assert_same_bits(exact_state(resumed), exact_state(whole))
    assert len({(batch["input_ids"].shape, batch["labels"].shape) for _ in range(5) for batch in whole.dls.train}) <= 8
