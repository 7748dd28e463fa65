"""Small builds of common models end with eager code's weights, and most of them are replayed."""

import pytest
import timm
import torch
import torchvision
import transformers

from learnkit import DataLoaders
from tests.engine.graphs.twins import Code, same_as_eager
from tests.helpers import at, batches

pytestmark = pytest.mark.cuda

N_BATCHES = 6
WHOLE = 2 * (N_BATCHES - 3)  # Replays, if all of the model is one graph.

TINY = {"depths": (1, 1, 1, 1)}
VIT = {"img_size": 32, "embed_dim": 16, "depth": 2}
TIMM = {
    "test_resnet": {"drop_path_rate": 0.1},
    "test_efficientnet": {"drop_rate": 0.1},
    "test_efficientnet_evos": {},
    "test_byobnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "test_vit": {"img_size": 32, "depth": 2},
    "deit_tiny_distilled_patch16_224": VIT | {"num_heads": 2},
    "beit_base_patch16_224": VIT | {"num_heads": 2},
    "eva02_tiny_patch14_224": VIT | {"num_heads": 2, "patch_size": 16},
    "cait_xxs24_224": VIT | {"num_heads": 2},
    "swin_tiny_patch4_window7_224": TINY | {"img_size": 32, "embed_dim": 6, "window_size": 2},
    "xcit_nano_12_p16_224": VIT | {"num_heads": 2},
    "densenet121": {"block_config": (1, 1), "growth_rate": 4},
    "edgenext_xx_small": TINY | {"dims": (8, 16, 16, 16)},
}
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32, "head_dim": 8}
SEQ2SEQ = {"decoder_start_token_id": 0, "d_kv": 8, "d_ff": 16, "num_decoder_layers": 1}
BART = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
TRANSFORMERS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "electra"], ("SequenceClassification", {})),
    **dict.fromkeys(["deberta-v2", "mpnet"], ("SequenceClassification", {})),
    "distilbert": ("SequenceClassification", {"hidden_dim": 16}),
    "albert": ("SequenceClassification", {"embedding_size": 8}),
    "modernbert": ("MaskedLM", dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)),
    **dict.fromkeys(["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "phi", "phi3"], ("CausalLM", {})),
    **dict.fromkeys(["gemma", "gemma2", "olmo2", "bloom", "starcoder2"], ("CausalLM", {})),
    "t5": ("Seq2SeqLM", SEQ2SEQ),
}
NOT_WHOLE = {"edgenext_xx_small", "mpnet", "deberta-v2"}  # In some versions they read, or copy from the host.


def images(n_batches=N_BATCHES):
    return DataLoaders(batches(torch.randn(2 * n_batches, 3, 32, 32), torch.randint(3, (2 * n_batches,)), 2))


def texts(task, n_batches=N_BATCHES):
    found = []
    for i in range(n_batches):
        ids, mask = torch.randint(3, 20, (2, 6)), torch.ones(2, 6, dtype=torch.long)
        mask[0, 5 if task == "Seq2SeqLM" else 6 - i % 3 :] = 0  # With no padding, eager T5 sums in another order.
        labels = torch.arange(2) if task == "SequenceClassification" else ids
        found.append({"input_ids": ids * mask, "attention_mask": mask, "labels": labels})
    return DataLoaders(found)


def build(name, task, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def test_the_sweep_is_wide_and_mostly_replayed():
    families = {*TIMM, *TRANSFORMERS}
    assert len(families) >= 30 and len(NOT_WHOLE) <= 0.15 * len(families)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    counts = same_as_eager(timm.create_model(name, num_classes=3, **TIMM[name]), dls=images(N_BATCHES + 1))
    assert (counts.captures == 2 and counts.replays >= WHOLE) or name in NOT_WHOLE


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    task, options = TRANSFORMERS[name]
    counts = same_as_eager(build(name, task, **options), dls=texts(task, N_BATCHES + 1))
    assert (counts.captures == 2 and counts.replays >= WHOLE) or name in NOT_WHOLE


def test_torchvision():
    assert same_as_eager(torchvision.models.squeezenet1_1(num_classes=3), dls=images()).replays == WHOLE


@pytest.mark.parametrize("checkpointed", [False, True])
def test_lora(checkpointed):
    import peft

    model = peft.get_peft_model(build("llama", "CausalLM"), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert same_as_eager(model, dls=texts("CausalLM")).replays == WHOLE


@pytest.mark.parametrize("layerdrop", [0.0, 0.3])
def test_the_layers_under_layer_drop_are_replayed_one_by_one(layerdrop):
    model = build("bart", "Seq2SeqLM", **BART, encoder_layerdrop=layerdrop, decoder_layerdrop=layerdrop)
    assert same_as_eager(model, dls=texts("Seq2SeqLM", 16)).replays >= 2 * 2 * 4


def test_berts_unused_pooler_does_not_decay():
    def forward(m, x):
        output = m.bert(x, output_hidden_states=True)
        assert output.hidden_states[-1] is output.last_hidden_state
        return m.head(output.hidden_states[1][:, 0] + output.last_hidden_state.mean(1))

    model = Code(forward, bert=build("bert", "SequenceClassification").bert, head=torch.nn.Linear(16, 3))
    dls = DataLoaders(batches(torch.randint(20, (16, 6)), torch.randint(3, (16,)), 2))
    counts = same_as_eager(model, dls=dls, precision="fp32", wd=0.5)
    assert counts.replays >= 2 * (8 - 4) and counts.captures == 2
    assert counts.learn.model.bert.pooler.dense.weight.cpu().equal(model.bert.pooler.dense.weight)


def test_a_callback_edits_a_config():
    def edit(run):
        if run.iter == 5:
            run.model.config.final_logit_softcapping = 0.01

    def work(learn):
        learn.fit(1, cbs=at(before_batch=edit))

    assert same_as_eager(build("gemma2", "CausalLM"), work, texts("CausalLM", 9), "fp32").captures == 4
