"""What `save_pretrained` writes, as plain transformers and peft read it."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from learnkit import load_learner
from learnkit.callbacks import EMA
from learnkit.precision import exact_weights
from learnkit.text import TextDataLoaders, language_model_learner, text_classifier_learner
from tests.helpers import assert_same_bits, exact_state, switch
from tests.text import test_encoder_decoder, tiny

DF = tiny.questions(24)
IDS = torch.tensor([[2, 6, 17, 8, 20, 3]])


def classifier(model=None, **options):
    return text_classifier_learner(TextDataLoaders.from_df(DF, bs=8), model or tiny.encoder(), **options)


def language_model(model=None, **options):
    return language_model_learner(TextDataLoaders.from_df(DF, prompt_col="text"), model or tiny.decoder(), **options)


def trained(learn):
    learn.fit(1, 1e-2)
    return learn


@torch.no_grad()
def scores(model):
    ids = IDS.to(next(model.parameters()).device)
    others = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    output = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), **others)
    return getattr(output, "logits", output).cpu()


def exact_scores(learn):
    with exact_weights(learn.model):
        return scores(learn.model)


def assert_same_scores(model, expected):
    torch.testing.assert_close(scores(model), expected, atol=1e-5, rtol=1e-5)


def contents(folder):
    return {str(f.relative_to(folder)): f.is_file() and f.read_bytes() for f in Path(folder).rglob("*")}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("published", [torch.float32, torch.bfloat16])
def test_a_merged_model_has_the_exact_outputs_and_the_learner_stays_as_it_was(published, precision, device):
    learn = trained(switch(language_model(tiny.decoder(dtype=published), lora=4, device=device), precision))
    before, dtypes = exact_state(learn), [p.dtype for p in learn.model.parameters()]
    plain = AutoModelForCausalLM.from_pretrained(learn.save_pretrained("merged", merge=True))
    assert [p.dtype for p in learn.model.parameters()] == dtypes and learn.precision == precision
    assert_same_bits(exact_state(learn), before)
    assert_same_scores(plain, exact_scores(learn))
    assert not list(Path("merged").glob("adapter*")) and not any("lora" in name for name in plain.state_dict())
    trained(learn)


ON_TIED_WEIGHTS = {
    "neither": {"target_modules": ["q_proj"], "use_dora": True},
    "the head": {"target_modules": ["lm_head"]},
    "the embeddings": {"target_modules": ["embed_tokens"]},
    "a whole head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "some tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [6, 17]},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", ON_TIED_WEIGHTS)
def test_merging_unties_embeddings_only_if_they_were_adapted(case):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", **ON_TIED_WEIGHTS[case])
    learn = trained(language_model(tiny.decoder(tie_word_embeddings=True), lora=lora).to_fp16())
    plain = AutoModelForCausalLM.from_pretrained(learn.save_pretrained("merged", merge=True))
    assert_same_scores(plain, exact_scores(learn))
    assert plain.config.tie_word_embeddings == (case == "neither")


def with_own_head(model):
    """As flan-t5 has, though its configuration ties it."""
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "edit", "targets"),
    [("bart", id, ["lm_head"]), ("bart", id, ["q_proj"]), ("t5", id, ["lm_head"]), ("t5", with_own_head, ["q"])],
)
def test_an_encoder_decoder_is_the_same_in_every_saved_form(family, edit, targets):
    lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=targets)
    learn = trained(language_model(test_encoder_decoder.saved(family, edit), lora=lora))
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(learn.save_pretrained("merged", merge=True))
    for model in (plain, language_model(learn.save_pretrained("adapters")).model, load_learner(learn.export()).model):
        assert_same_scores(model, scores(learn.model))


def test_a_merged_classifier_has_its_head_its_classes_and_the_averaged_weights():
    learn = trained(classifier(lora=4, cbs=EMA(0.5)).to_fp16())
    plain = AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("merged", merge=True))
    again = classifier(learn.save_pretrained("adapters"))
    with learn.as_predicted():
        assert_same_scores(plain, exact_scores(learn))
        assert_same_scores(again.model, exact_scores(learn))
    assert plain.config.id2label == dict(enumerate(tiny.TOPICS))


def test_a_merged_mean_pooled_model_is_a_plain_encoder_and_its_head():
    learn = trained(classifier(lora=4, mean_pooled=True).to_fp16())
    folder = learn.save_pretrained("merged", merge=True)
    head, states = load_file(folder / "2_Dense/model.safetensors"), transformers.AutoModel.from_pretrained(folder)(IDS)
    found = states.last_hidden_state.mean(1) @ head["linear.weight"].T + head["linear.bias"]
    torch.testing.assert_close(found, exact_scores(learn))
    assert_same_scores(classifier(folder).model, exact_scores(learn))


def test_what_cannot_be_merged_is_refused_and_4_bit_adapters_merge_into_the_whole_base():
    folder = tiny.decoder(hidden_size=64, head_dim=32, intermediate_size=128)
    prompted = language_model(folder, lora=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    quantized = trained(language_model(folder, lora=4, load_in_4bit=True))
    for learn, message in ((prompted, "Virtual tokens"), (quantized, "without load_in_4bit")):
        with pytest.raises(ValueError, match=message):
            learn.save_pretrained("merged", merge=True)
    assert not Path("merged").exists()
    prompted.save_pretrained("prompt")
    assert_same_scores(peft.AutoPeftModelForCausalLM.from_pretrained("prompt"), scores(prompted.model))
    language_model(quantized.save_pretrained("adapters")).save_pretrained("merged", merge=True)
    expected = scores(peft.AutoPeftModelForCausalLM.from_pretrained("adapters"))
    assert_same_scores(AutoModelForCausalLM.from_pretrained("merged"), expected)


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("make", [classifier, language_model])
def test_after_the_users_own_merge_the_trained_model_is_written(make, assigned):
    learn = trained(make(lora=4).to_fp16())
    expected = exact_scores(learn)
    learn.save_pretrained("tuned")
    plain = learn.model.merge_and_unload()
    if assigned:
        learn.model = plain
    saved = type(plain).from_pretrained(learn.save_pretrained("tuned"))
    assert_same_scores(saved, exact_scores(learn))
    torch.testing.assert_close(scores(saved), expected, atol=5e-3, rtol=0)  # peft merged in fp16.


def test_changes_to_the_base_are_not_lost_silently():
    learn = trained(language_model(lora=4))
    learn.model.merge_adapter()
    with pytest.raises(ValueError, match=r"lose the changes.*q_proj.*merge=True"):
        learn.save_pretrained("tuned")
    with pytest.warns(UserWarning, match="already merged"):
        learn.save_pretrained("tuned", merge=True)
    assert_same_scores(AutoModelForCausalLM.from_pretrained("tuned"), exact_scores(learn))


def by_transformers(folder):
    AutoModelForCausalLM.from_pretrained(tiny.decoder()).save_pretrained(folder, max_shard_size="20KB")
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    tokenizer.chat_template = {"default": tiny.CHAT, "tools": tiny.CHAT}
    tokenizer.save_pretrained(folder)
    Path(folder, "special_tokens_map.json").write_text('{"pad_token": "<unk>"}')
    torch.save({}, Path(folder, "pytorch_model.bin"))


def by_peft(folder):
    base = AutoModelForCausalLM.from_pretrained(tiny.decoder())
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(folder, safe_serialization=False)


def by_release(name):
    def write(folder):
        shutil.unpack_archive(Path(__file__).parents[1] / f"fixtures/runs-0.2.0/{name}.zip", "released")
        shutil.move("released/pretrained", folder)

    return write


EARLIER = {
    "adapters": lambda folder: classifier(lora=2).save_pretrained(folder),
    "mean-pooled": lambda folder: classifier(mean_pooled=True).save_pretrained(folder),
    "shards and templates": by_transformers,
    "peft": by_peft,
    "0.2.0": by_release("text"),
    "0.2.0's adapters": by_release("adapters"),
}
USERS = {"README.md": b"Mine", "vocab.txt": b"words", "model-best.safetensors": b"x", "checkpoint-5/config.json": b"{}"}


@pytest.mark.parametrize("earlier", EARLIER)
@pytest.mark.parametrize(("make", "lora"), [(classifier, None), (language_model, 2)])
def test_a_used_folder_holds_the_new_model_and_the_users_files_and_nothing_else(make, lora, earlier):
    EARLIER[earlier]("used")
    Path("used/checkpoint-5").mkdir()
    for name, data in USERS.items():
        Path("used", name).write_bytes(data)
    learn = make(lora=lora)
    expected = contents(learn.save_pretrained("fresh")) | USERS | {"checkpoint-5": False}
    assert contents(learn.save_pretrained("used")) == expected
    assert AutoTokenizer.from_pretrained("used").get_vocab() == learn.tokenizer.get_vocab()


@pytest.mark.parametrize("name", ["config.json", "classes.json", "model.safetensors", "chat_template.jinja"])
def test_a_file_of_the_users_with_a_models_name_is_an_error(name):
    Path("work").mkdir()
    Path("work", name).write_text('{"model_type": "bert", "lr": 0.1}')
    before = contents("work")
    with pytest.raises(FileExistsError, match=f"{name} is no part of a saved model"):
        classifier().save_pretrained("work")
    assert contents("work") == before


def test_the_working_directory_a_link_and_the_models_own_folder_can_be_saved_to():
    learn = trained(classifier(classifier().save_pretrained("own")))
    Path("link").symlink_to("own")
    for folder in (".", "link", "own"):
        assert_same_scores(classifier(trained(learn).save_pretrained(folder)).model, exact_scores(learn))
    assert Path("link").is_symlink() and Path("encoder/model.safetensors").exists()


@pytest.mark.parametrize("merge", [False, True])
def test_adapters_do_not_replace_their_base(merge):
    learn, before = language_model(lora=2), contents("decoder")
    Path("link").symlink_to("decoder")
    with pytest.raises(ValueError, match="holds the base model"):
        learn.save_pretrained("link", merge=merge)
    assert contents("decoder") == before


def test_transformers_loads_the_old_model_or_the_new_one_after_a_kill(monkeypatch):
    by_transformers("used")
    learn, killed, replace = language_model(tiny.decoder("new", hidden_size=16)), [], os.replace

    def copy_and_replace(*paths):
        killed.append(shutil.copytree("used", f"killed{len(killed)}", symlinks=True))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        learn.save_pretrained("used")
    found = {
        (
            AutoModelForCausalLM.from_pretrained(folder).lm_head.in_features,
            AutoTokenizer.from_pretrained(folder).pad_token,
        )
        for folder in killed
    }
    assert found == {(32, "<unk>"), (16, "<pad>")}


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_full_disk_leaves_the_old_model(size):
    learn = classifier()
    before = contents(learn.save_pretrained("tuned"))
    trained(learn)
    with pytest.raises(Exception, match="too large"), files_limited_to(size):
        learn.save_pretrained("tuned")
    assert contents("tuned") == before


@pytest.mark.parametrize("make", [classifier, language_model])
def test_adapters_notice_a_changed_base_but_not_another_dtype(make):
    learn = trained(make(lora=4).to_fp16())
    folder, base = learn.save_pretrained("adapters"), learn.model.config.name_or_path
    for dtype in (torch.float16, torch.bfloat16):
        torch.testing.assert_close(exact_scores(make(folder, dtype=dtype)), exact_scores(learn), atol=0.05, rtol=0)
    tuned = make(base)
    tuned.fit(1, 1e-5)
    tuned.save_pretrained(base)
    with pytest.raises(ValueError, match=f"trained on other weights than {base} has now"):
        make(folder)
    (folder / "base_samples.json").unlink()
    make(folder)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("merge", [False, True])
def test_added_tokens_come_back_with_the_adapters(merge, tied):
    base = AutoModelForCausalLM.from_pretrained(tiny.decoder(tie_word_embeddings=tied))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["iban", "swift", "sepa"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    learn = trained(language_model(base, tokenizer=tokenizer, lora=4).to_fp16())
    again = language_model(learn.save_pretrained("first", merge=merge))
    assert_same_scores(again.model, exact_scores(learn))
    assert again.tokenizer("sepa")["input_ids"] == [len(tokenizer) - 1]
    auto = AutoModelForCausalLM if merge else peft.AutoPeftModelForCausalLM
    assert_same_scores(auto.from_pretrained(again.save_pretrained("second")), exact_scores(learn))


def test_every_saved_form_keeps_the_tokens_that_end_and_pad_an_answer():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    learn = language_model(lora=2, tokenizer=tokenizer)
    learn.model.generation_config.eos_token_id = [3, 4]
    folders = learn.save_pretrained("adapters"), learn.save_pretrained("merged", merge=True)
    found = [transformers.GenerationConfig.from_pretrained(folder) for folder in folders]
    found += [again.model.generation_config for again in (*map(language_model, folders), load_learner(learn.export()))]
    assert [(config.eos_token_id, config.pad_token_id) for config in found] == [([3, 4], 1)] * 5


def test_the_folder_keeps_the_side_that_texts_are_cut_on():
    tokenizer = tiny.tokenizer(is_encoder=True)
    tokenizer.truncation_side = "left"
    folder = classifier(tokenizer=tokenizer).save_pretrained("tuned")
    assert json.loads((folder / "tokenizer_config.json").read_text())["truncation_side"] == "left"
    assert classifier(folder).tokenizer.truncation_side == "left"
