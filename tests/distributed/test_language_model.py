"""The chunked loss of a language model, where each process has other answers of other lengths."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from learnkit.text import TextDataLoaders, language_model_learner
from tests.distributed.shared import assert_in_step, everyone
from tests.helpers import at, relative
from tests.text import tiny


@pytest.mark.parametrize("sharded", [False, True])
def test_each_scored_token_has_the_same_weight_in_the_gradient(rank, sharded):
    torch.manual_seed(0)
    dls = TextDataLoaders.from_df(tiny.questions(10), prompt_col="category", text_col="text", bs=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SIZES, intermediate_size=64))
    learn, found = language_model_learner(dls, model, tokenizer=tiny.tokenizer()), []
    reference, batch = copy.deepcopy(learn.model), learn.dls.train.take(range(8))
    reference(**batch).loss.backward()
    expected = torch.cat([p.grad.flatten() for p in reference.parameters()])
    with torch.no_grad():
        valid_loss = reference(**learn.dls.valid.first()).loss.item()

    def note(run):
        found.extend((p.grad.full_tensor() if sharded else p.grad).flatten().clone() for p in run.model.parameters())

    (learn.shard() if sharded else learn).to_fp16().fit(1, lr=0.0, cbs=at(before_step=note))
    assert relative(torch.cat(found), expected) < 1e-2
    assert everyone(learn.validate()["valid_loss"]) == pytest.approx([valid_loss] * 2, rel=2e-3)
    if not sharded:
        assert_in_step(learn)


@pytest.mark.parametrize("sharded", [False, True])
def test_every_process_finds_the_merged_model_and_the_same_metrics(rank, sharded):
    torch.manual_seed(0)
    dls = TextDataLoaders.from_df(tiny.questions(10), prompt_col="category", text_col="text", bs=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SIZES, intermediate_size=64))
    learn = language_model_learner(dls, model, tokenizer=tiny.tokenizer(), lora=2, metrics=F.cross_entropy)
    (learn.shard() if sharded else learn).to_fp16().fit(1, 1e-2)
    learn.save_pretrained("tuned")
    plain = transformers.AutoModelForCausalLM.from_pretrained(learn.save_pretrained("tuned", merge=True))
    expected = plain(**learn.dls.valid.first()).loss.item()
    assert everyone(learn.validate()["cross_entropy"]) == pytest.approx([expected] * 2, rel=1e-3)
