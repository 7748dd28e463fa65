"""The loss of a language model is computed from its hidden states, and equals the one that transformers computes."""

import copy
import math

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

from learnkit.callbacks import Checkpoint, GradientAccumulation
from learnkit.text import Perplexity, TextDataLoaders, chunked_loss, language_model_learner
from learnkit.text.language_model import DropLogits
from tests.helpers import at, exact_state, relative, switch
from tests.text import tiny

DF = tiny.questions(40)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """A batch's answers then make several blocks of several chunks."""
    monkeypatch.setattr(chunked_loss, "BLOCK", 7 * len(tiny.WORDS))
    monkeypatch.setattr(chunked_loss, "CHUNK", 3 * len(tiny.WORDS))


def answering(model, bs=8, **options):
    torch.manual_seed(0)
    return language_model_learner(TextDataLoaders.from_df(DF, prompt_col="text", bs=bs), model, **options)


def first_step(learn):
    """The batch, the loss and the gradients of one step, and those of transformers for the same weights, in fp32."""
    plain, seen = copy.deepcopy(learn.model).float().train(), {}

    def note(run):
        seen.update(batch={**run.xb[0], "labels": run.yb[0]}, loss=run.loss.item())
        seen["grads"] = torch.cat([p.grad.flatten() for p in run.model.parameters() if p.grad is not None])

    learn.fit(steps=1, lr=0.0, cbs=at(before_step=note))
    (loss := plain(**seen["batch"]).loss).backward()
    grads = torch.cat([p.grad.flatten() for p in plain.parameters() if p.grad is not None])
    return abs(seen["loss"] / loss.item() - 1), relative(seen["grads"], grads)


class HeadInputs(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and len(args[1]) == len(tiny.WORDS):
            self.shapes.append(args[0].shape[:-1])
        return func(*args, **(kwargs or {}))


def rows_of_logits(call):
    """The shape of each input of the head, without its width."""
    with HeadInputs() as mode:
        mode.shapes = []
        call()
    return mode.shapes


ON_THE_HEAD = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("gpt2", None), ("llama", ON_THE_HEAD)])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_loss_and_its_gradients_are_those_of_transformers(family, lora, precision, tolerance, device):
    learn = answering(tiny.decoder(family=family), lora=lora and peft.LoraConfig(**lora), device=device)
    assert max(first_step(switch(learn, precision))) < tolerance


def test_the_head_gets_only_the_scored_positions_a_block_at_a_time(device):
    learn = answering(tiny.decoder(), device=device)
    shapes = rows_of_logits(learn.validate)[1:]  # The first is the comparison with the whole model.
    n_scored = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in learn.dls.valid)
    assert sum(n for (n,) in shapes) == n_scored and max(shapes) == (7,)


def test_labels_that_a_transform_made_on_the_device_give_the_same_loss(device):
    learn = answering(tiny.decoder(), device=device)
    learn.dls.train.add_tfm(lambda batch: batch | {"labels": batch["labels"].where(batch["labels"] != 3, -100)})
    assert max(first_step(learn)) < 1e-5
    learn.dls.train.add_tfm(lambda batch: batch | {"labels": batch["labels"].where(batch["labels"] < 0, 99)})
    with pytest.raises((ValueError, IndexError), match="99"):
        learn.fit(1)
    assert math.isfinite(learn.validate()["valid_loss"])


def test_the_loss_scale_protects_the_gradients_of_a_large_vocabulary(monkeypatch, device):
    """Before the scale, nearly all of the logits' gradients are below fp16's smallest value."""
    monkeypatch.setattr(chunked_loss, "BLOCK", 2**22)
    monkeypatch.setattr(chunked_loss, "CHUNK", 2**20)
    folder, rare = tiny.decoder(vocab_size=50_000, hidden_size=8, head_dim=4, tie_word_embeddings=False), {}
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        dls = TextDataLoaders.from_df(tiny.questions(60), is_lm=True, seq_len=64, bs=4, valid_pct=0)
        learn = switch(language_model_learner(dls, folder, device=device), precision)
        note = at(
            before_step=lambda run, key=precision: rare.update({key: run.model.lm_head.weight.grad[100:].clone()})
        )
        learn.fit(steps=1, lr=0.0, cbs=note)
    assert relative(rare["fp16"], rare["fp32"]) < 5e-3


def test_accumulated_batches_count_by_their_scored_tokens():
    folder, df = tiny.decoder(), DF.rename(columns={"text": "answer"})
    found = []
    for bs in (4, 32):
        dls = TextDataLoaders.from_df(df, prompt_col="category", text_col="answer", bs=bs, valid=range(8))
        learn = language_model_learner(dls, folder, opt_func=torch.optim.SGD)
        learn.fit(1, 0.1, cbs=GradientAccumulation(32))
        found.append(exact_state(learn))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


CHANGED = {
    "soft-capping": ("gemma2", {"final_logit_softcapping": 30.0, "attn_logit_softcapping": None}),
    "scaled logits": ("granite", {"logits_scaling": 1.01}),
    "a router's loss": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1e-4}),
}


@pytest.mark.parametrize("case", CHANGED)
def test_a_model_that_changes_its_logits_or_its_loss_is_called_whole(case):
    family, config = CHANGED[case]
    learn = answering(tiny.decoder(family=family, **config))
    assert max(first_step(learn)) < 1e-6
    assert {len(shape) for shape in rows_of_logits(lambda: learn.fit(1))} == {2}


def test_the_comparison_decides_and_follows_an_edit_of_the_configuration():
    learn = answering(tiny.decoder(family="granite", logits_scaling=1.0))
    assert len(rows_of_logits(learn.validate)[-1]) == 1
    learn.model.config.logits_scaling = 4.0
    assert max(first_step(learn)) < 1e-6


def test_the_users_own_code_around_the_head_is_run():
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.loss = output.loss * (1 if kwargs["labels"].shape[0] == 1 else 2)
            return output

    folder, virtual = tiny.decoder(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    hooked, prompted = answering(folder), answering(folder, lora=virtual)
    hooked.model.register_forward_hook(
        lambda _, x, output: output.__setattr__("loss", output.loss * len(output.logits))
    )
    for learn in (hooked, prompted, answering(Doubled.from_pretrained(folder))):
        assert max(first_step(learn)) < 1e-6


def test_whatever_may_read_the_logits_gets_them():
    folder, seen = tiny.decoder(), set()
    loss = answering(folder).validate()["valid_loss"]
    scores = answering(folder, metrics=[Perplexity(), F.cross_entropy]).validate()
    assert [scores["cross_entropy"], math.log(scores["perplexity"])] == pytest.approx([loss, loss], rel=1e-5)
    learn = answering(folder).remove_cb(DropLogits)
    learn.fit(1, cbs=at(after_pred=lambda run: seen.add(run.pred.logits.shape[:2] == run.yb[0].shape)))
    assert seen == {True}


def peak_beside_weights(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.cuda
def test_lora_with_a_large_vocabulary_peaks_well_below_a_plain_loop(monkeypatch, tmp_path):
    """A sixteenth of `benchmarks/lora.py`'s job, in blocks and chunks of a sixteenth too."""
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)  # That was undone too.
    monkeypatch.setattr(chunked_loss, "BLOCK", chunked_loss.BLOCK // 16)
    monkeypatch.setattr(chunked_loss, "CHUNK", chunked_loss.CHUNK // 16)
    folder = tiny.decoder(vocab_size=32_000, hidden_size=16, head_dim=8, dtype=torch.float16)
    dls = TextDataLoaders.from_df(tiny.questions(160), is_lm=True, seq_len=128, bs=4, valid_pct=0.5)
    learn = language_model_learner(dls, folder, lora=2).to_fp16()
    base, config = transformers.AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(r=2)
    model, batch, losses = peft.get_peft_model(base, config).cuda(), learn.dls.valid.first(), []

    def plain_step():
        with torch.autocast("cuda", torch.float16):
            losses.append(model(**batch).loss)
        losses[0].backward()

    plain = peak_beside_weights(plain_step)
    assert peak_beside_weights(lambda: learn.fit(steps=1, lr=0.0, cbs=Checkpoint("run.pth"))) <= 0.6 * plain
    assert learn.validate([batch])["valid_loss"] == pytest.approx(losses[0].item(), rel=1e-4)


@pytest.mark.cuda
def test_saving_makes_no_copy_of_a_frozen_base_on_the_gpu():
    folder = tiny.decoder(vocab_size=8000, dtype=torch.bfloat16, initializer_range=0.01)
    learn = answering(folder, lora=2).to_fp16()
    size = sum(p.nbytes for p in learn.model.parameters())
    for call in (lambda: learn.save("adapters"), lambda: learn.save("whole", with_frozen=True)):
        assert peak_beside_weights(call) < 0.1 * size
    saved, published = torch.load("models/whole.pth")["model"], transformers.AutoModel.from_pretrained(folder)
    assert saved["base_model.model.model.embed_tokens.weight"].equal(published.embed_tokens.weight)
