import cProfile
import math
import runpy
import sys
import warnings
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from learnkit import CheckpointError, Interpretation, load_learner
from learnkit.callbacks import EMA, Checkpoint, GradientAccumulation, SaveModelCallback
from learnkit.precision.switch import half_weights
from learnkit.text import TextDataLoaders, language_model_learner
from tests.helpers import assert_same_bits, at, exact_state, switch, throw
from tests.text import tiny

DF = tiny.questions(160)
ALL_LAYERS = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
PROMPTS = ["Please help with my card pin", "Hotel trip"]


def answering(folder, **options):
    torch.manual_seed(0)
    return language_model_learner(TextDataLoaders.from_df(DF, prompt_col="text", bs=16), folder, **options)


def continuing(folder, **options):
    torch.manual_seed(0)
    return language_model_learner(TextDataLoaders.from_df(DF, is_lm=True, seq_len=24), folder, **options)


@pytest.mark.parametrize("make", [answering, continuing])
def test_perplexity_is_over_all_tokens_whatever_the_batches(make):
    learn, losses = make(tiny.decoder(chat=True)), []
    for item in map(learn.dls.valid.dataset.__getitem__, range(learn.dls.valid.n_items)):
        scores, labels = learn.model.eval()(item["input_ids"][None]).logits[0, :-1], item["labels"][1:]
        losses += F.cross_entropy(scores, labels, reduction="none")[labels != -100].tolist()
    for learn.dls.bs in (3, 16):
        scores = learn.validate()
        assert scores["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)
        assert scores["perplexity"] == pytest.approx(math.exp(scores["valid_loss"]), rel=1e-5)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("llama", {"lora": replace(ALL_LAYERS)})])
def test_a_model_learns_to_answer_in_fp16_and_shows_it(family, options, device):
    learn = answering(tiny.decoder(family=family, chat=True), device=device, **options).to_fp16()
    learn.fine_tune(20, 5e-3)
    assert learn.generate(PROMPTS, max_new_tokens=1) == ["cards", "travel"] == [learn.predict(p)[0] for p in PROMPTS]
    table = learn.show_results(3).columns
    assert table["generated"] == table["target"] and set(table["prompt"]) <= set(DF.text)
    assert list(Interpretation.from_learner(learn).plot_top_losses(2).columns) == ["text", "category", "loss"]


def test_generate_is_that_of_transformers_in_a_batch_too():
    learn = continuing(tiny.decoder())
    model, expected = transformers.AutoModelForCausalLM.from_pretrained("decoder", use_kernels=False), []
    for prompt in PROMPTS:
        inputs = learn.tokenizer(prompt, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=6, num_beams=2)[0, inputs.input_ids.shape[1] :]
        expected.append(learn.tokenizer.decode(written, skip_special_tokens=True))
    assert (
        learn.generate(PROMPTS, 6, num_beams=2) == expected
        and learn.generate(PROMPTS[1], 6, num_beams=2) == expected[1]
    )
    assert list(learn.show_results(2).columns) == ["prompt", "target", "generated"]


def test_generate_makes_hardly_more_python_calls_for_a_token_than_transformers():
    learn = continuing(tiny.decoder(num_hidden_layers=4, dtype=torch.bfloat16), lora=2).to_bf16()
    plain = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("decoder"), peft.LoraConfig(r=2))
    inputs = learn.tokenizer("my card", return_tensors="pt")

    def calls_for_a_token(generate):
        counts = []
        for n in (2, 2, 6):
            with cProfile.Profile(builtins=False) as profile:
                generate(max_new_tokens=n, min_new_tokens=n)
            counts.append(sum(e.callcount for e in profile.getstats() if "cpu_kernels" not in e.code.co_filename))
        return counts[2] - counts[1]

    ours, theirs = partial(learn.generate, "my card"), partial(plain.eval().generate, **inputs)
    assert calls_for_a_token(ours) < 1.15 * calls_for_a_token(theirs)


def test_a_users_code_in_generate_runs_outside_autocast():
    learn, seen = continuing(tiny.decoder()).to_fp16(), []
    processors = [lambda ids, scores: seen.append(torch.is_autocast_enabled("cpu")) or scores]
    assert learn.generate("my card", 2, logits_processor=processors) == learn.generate("my card", 2)
    assert set(seen) == {False}


def test_training_keeps_no_logits_and_validation_does():
    learn, seen = continuing(tiny.decoder()).to_fp16(), set()
    learn.fit(1, cbs=at(after_pred=lambda run: seen.add((run.training, "logits" in run.pred))))
    assert seen == {(True, False), (False, True)}


def overflowing(model):
    """As in the real models, a few layers write values past fp16's range into the residual stream."""
    layer = model.model.layers[0]
    if hasattr(layer, "post_feedforward_layernorm"):
        layer.post_feedforward_layernorm.weight.fill_(5e4)
    else:
        layer.mlp.down_proj.weight *= 1e5


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_residual_stream_past_65504_trains_and_generates_as_in_fp32(family, device):
    folder = tiny.decoder(family=family, edit=overflowing, num_hidden_layers=6, dtype=torch.bfloat16)
    full, half = (
        switch(continuing(folder, lora=replace(ALL_LAYERS, r=4, lora_alpha=8), device=device), precision)
        for precision in ("fp32", "fp16")
    )
    states = full.model(**full.dls.valid.first(), output_hidden_states=True).hidden_states
    assert states[2].abs().max() > 65504
    untrained = continuing(folder, lora=4, device=device).to_fp16()
    assert untrained.generate(PROMPTS, 8) == full.generate(PROMPTS, 8)
    before = full.validate()["perplexity"]
    for learn in (full, half):
        torch.manual_seed(1)
        learn.fine_tune(2, 3e-3)
    assert half.validate()["perplexity"] == pytest.approx(full.validate()["perplexity"], rel=0.01)
    assert full.validate()["perplexity"] < 0.98 * before and half.generate(PROMPTS, 8) == full.generate(PROMPTS, 8)
    assert sum(p.numel() for p in half_weights(half.model)) >= 0.95 * sum(p.numel() for p in half.model.parameters())


def test_an_overflow_that_only_a_generated_token_brings_is_pinned():
    full = continuing(tiny.decoder())
    written = full.tokenizer(full.generate("my card", 2))["input_ids"]

    def one_huge_token(model):
        model.model.embed_tokens.weight[written[0]] = 6e4
        model.model.layers[0].mlp.down_proj.weight[0] *= 2e4

    tiny.decoder("huge", edit=one_huge_token)
    full, half = continuing("huge"), continuing("huge").to_fp16()
    force = {"sequence_bias": [[[written[0]], 100.0]]}
    assert half.generate("my card", 3, **force) == full.generate("my card", 3, **force)


def test_activation_checkpointing_changes_no_result(device):
    found = []
    for checkpointing in (False, True):
        learn = continuing(
            tiny.decoder() if not found else "decoder", lora=4, checkpointing=checkpointing, device=device
        )
        calls = []
        learn.model.base_model.model.model.layers[0].mlp.register_forward_pre_hook(
            lambda *_, calls=calls: calls.append(1)
        )
        learn.to_fp16().fit(1, 1e-2, cbs=GradientAccumulation(16))
        found.append((exact_state(learn), len(calls)))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-3, rtol=0)
    assert found[1][1] > found[0][1]


def test_4_bit_layers_and_an_8_bit_optimizer_follow_the_switch():
    from bitsandbytes.optim import AdamW8bit

    folder, scores = tiny.decoder(hidden_size=64, head_dim=32, intermediate_size=128), []

    def quantized():
        return continuing(folder, lora=64, load_in_4bit=True, opt_func=AdamW8bit)

    for precision in ("fp32", "fp16"):
        learn = switch(quantized(), precision)
        before = learn.validate()["perplexity"]
        learn.fine_tune(2, 2e-3, cbs=Checkpoint(f"{precision}.pth"))
        scores.append(learn.validate()["perplexity"])
    assert scores[1] == pytest.approx(scores[0], rel=0.01) and scores[1] < 0.8 * before and not learn.pins
    assert {p.dtype for p in learn.model.parameters()} >= {torch.uint8, torch.float16}
    assert any(state["state1"].dtype == torch.uint8 for state in learn.opt.state.values())
    assert quantized().to_fp16().load(learn.save("adapters")).validate()["perplexity"] == scores[1]
    assert len(learn.generate("my card", 3, min_new_tokens=3).split()) == 3
    with pytest.raises(TypeError, match="save_pretrained"):
        learn.export()


def test_files_leave_out_the_base_and_check_it_at_load():
    folder = tiny.decoder(hidden_size=128, intermediate_size=512, dtype=torch.bfloat16)
    learn = continuing(folder, lora=1).to_fp16()
    learn.fit(1, 1e-2, cbs=[SaveModelCallback(), Checkpoint("run.pth"), EMA()])
    whole = learn.save("whole", with_frozen=True).stat().st_size
    for file in (learn.save("small"), learn.path / "models/model.pth", learn.path / "run.pth"):
        assert file.stat().st_size < 0.4 * whole
    assert_same_bits(exact_state(continuing(folder, lora=1).to_fp32().load("small")), exact_state(learn))
    other = continuing(tiny.decoder("other", hidden_size=128, intermediate_size=512, edit=overflowing), lora=1)
    with pytest.raises(CheckpointError, match="leaves out the frozen weights, and this model's are not"):
        other.load("small")
    assert_same_bits(exact_state(other.load("whole")), exact_state(learn))


def test_a_base_that_was_edited_is_saved_after_all():
    learn = continuing(tiny.decoder(), lora=2)
    with torch.no_grad():
        learn.model.get_input_embeddings().weight[5] += 1
    assert_same_bits(exact_state(continuing("decoder", lora=2).load(learn.save("edited"))), exact_state(learn))


def test_an_interrupted_fit_of_adapters_resumes_to_the_same_bits():
    folder = tiny.decoder(dtype=torch.bfloat16)
    whole = answering(folder, lora=2).to_fp16()
    whole.fine_tune(2)
    cut = at(after_step=throw(RuntimeError("power cut"), lambda run: run.step > 10))
    with pytest.raises(RuntimeError, match="power cut"):
        answering(folder, lora=2).to_fp16().fine_tune(2, cbs=[Checkpoint("run.pth", every=3), cut])
    resumed = answering(folder, lora=2).to_fp16()
    resumed.fine_tune(2, cbs=Checkpoint("run.pth", every=3))
    assert_same_bits(exact_state(resumed), exact_state(whole))


@pytest.mark.parametrize("lora", [None, 4])
def test_an_export_and_save_pretrained_give_the_same_model(lora):
    learn = answering(tiny.decoder(chat=True), lora=lora).to_fp16()
    learn.fine_tune(2, 1e-2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        served = load_learner(learn.export())
    assert served.generate(PROMPTS, 4) == learn.generate(PROMPTS, 4)
    auto = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model, ids = auto.from_pretrained(learn.save_pretrained("tuned")), torch.tensor([[4, 6, 7, 8]])
    assert torch.equal(model.eval()(ids).logits, learn.to_fp32().model(ids).logits)


def test_the_example_script(pytestconfig, monkeypatch, capsys):
    DF.to_csv("pairs.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["lora.py", "pairs.csv", "--prompt-col", "text", "--model", tiny.decoder()])
    runpy.run_path(str(pytestconfig.rootpath / "examples/lora.py"), run_name="__main__")
    assert "perplexity" in capsys.readouterr().out and peft.PeftConfig.from_pretrained("adapters").r == 8


def test_training_continues_from_saved_adapters_and_from_a_peft_model():
    learn = continuing(tiny.decoder(), lora=4)
    learn.fit(1, 1e-2)
    folder, loss = learn.save_pretrained("first"), learn.validate()["valid_loss"]
    given = peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)
    for again in (continuing(folder), continuing(folder, lora=4), continuing(given)):
        assert again.validate()["valid_loss"] == loss
        again.unfreeze().fit(1, 1e-2)
        assert continuing(again.save_pretrained("second")).validate() == again.validate()


def test_generate_stops_at_a_string_and_refuses_a_table():
    learn = continuing(tiny.decoder())
    learn.tokenizer.add_tokens(["abcdef"])  # transformers' stop strings need a tokenizer that can write this.
    first = learn.generate("my card", 1)
    assert learn.generate("my card", 5, stop_strings=[first], return_dict_in_generate=True) == first
    with pytest.raises(TypeError, match="list of texts"):
        learn.generate(DF)
