"""Published architectures, pretrained weights and real data in half precision."""

import copy
import csv

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner, accuracy, rmse
from tests.helpers import relative, switch

TEXTS = [
    "The cat sat on the mat and looked out of the window.",
    "Translate to German: How old are you?",
    "Answer the question: which planet is the largest?",
    "A short one.",
]


@pytest.mark.parametrize(
    ("name", "options", "independent_rows"),
    [
        ("resnet18", {}, False),
        pytest.param("resnet18", {"pretrained": True}, True, marks=pytest.mark.pretrained),
        ("vit_tiny_patch16_224", {"img_size": 64}, True),
        ("deit3_small_patch16_224", {"img_size": 64, "depth": 4, "embed_dim": 96}, False),
        ("convnext_atto", {}, True),
        ("efficientnet_b0", {}, True),
    ],
    ids=str,
)
def test_healthy_image_models_get_no_pins(name, options, independent_rows, device):
    """Some have a layer scale of 1e-6, or running means near zero."""
    import timm

    data = [(torch.randn(8, 3, 64, 64), torch.randint(8, (8,)))]
    model = timm.create_model(name, num_classes=8, **options)
    for precision in ("fp16", "bf16"):
        learn = Learner(DataLoaders(data, data), copy.deepcopy(model), device=device, independent_rows=independent_rows)
        switch(learn, precision).validate()
        learn.fit(1, 1e-4)
        assert (learn.pins, learn.recorder.skipped) == ({}, [])


def from_hub(kind, name):
    """Its vocabulary is cut to 2,000 tokens and those of the texts. The rest are up to half of the weights."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    kept = torch.cat([torch.arange(2000), batch["input_ids"].flatten()]).unique()
    for p in model.parameters():
        if len(p) == model.config.vocab_size:
            p.data = p.data[kept]
    model.config.vocab_size = model.get_input_embeddings().num_embeddings = len(kept)
    batch["input_ids"] = torch.searchsorted(kept, batch["input_ids"])
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model, batch


@pytest.mark.pretrained
def test_distilbert_learns_by_its_own_loss_with_no_pins(device):
    model, batch = from_hub("SequenceClassification", "distilbert/distilbert-base-uncased")
    batch["labels"] = torch.tensor([0, 1, 1, 0])
    learn = Learner(DataLoaders([batch] * 6, [batch]), model, metrics=accuracy, device=device).to_fp16()
    learn.fit(1, 1e-4)
    assert (learn.pins, learn.recorder.history[0]["accuracy"]) == ({}, 1.0)
    item = {key: batch[key][1] for key in ("input_ids", "attention_mask")}
    assert learn.predict(item)[0] == 1
    torch.testing.assert_close(learn.get_preds()[0].sum(1), torch.ones(4))


@pytest.mark.pretrained
def test_distilgpt2_trains_and_generates_with_no_pins(device):
    model, batch = from_hub("CausalLM", "distilbert/distilgpt2")
    with torch.no_grad():
        loss = model(**batch).loss.item()
    learn = Learner(DataLoaders([batch] * 2, [batch]), model, device=device).to_fp16()
    assert learn.validate()["valid_loss"] == pytest.approx(loss, rel=2e-3)
    learn.fit(1, 1e-4)
    assert learn.recorder.history[0]["valid_loss"] < loss - 0.2
    assert learn.pins == {}
    assert model.generate(batch["input_ids"][:1].to(device), max_new_tokens=2, min_new_tokens=2).shape[1] == 2 + len(
        batch["labels"][0]
    )


@pytest.mark.pretrained
def test_flan_t5_fine_tunes_in_fp16(device):
    model, batch = from_hub("Seq2SeqLM", "google/flan-t5-small")
    with torch.no_grad():
        exact = model(**batch)
    learn = Learner(DataLoaders([batch] * 4, [batch]), model, device=device).to_fp16()
    assert relative(learn.get_preds(act=lambda out: out.logits)[0], exact.logits) < 2e-3
    learn.fit(1, 3e-4)
    assert learn.recorder.skipped == []
    assert learn.recorder.history[0]["valid_loss"] < 0.8 * exact.loss.item()
    half = learn.get_preds(act=lambda out: out.logits)[0]
    assert sum(p.numel() for p in model.parameters() if p.element_size() == 4) <= 0.05 * 76_961_152  # Its full size.
    assert relative(half, learn.to_fp32().get_preds(act=lambda out: out.logits)[0]) < 2e-3


@pytest.mark.real_data
def test_house_prices_in_fp16_are_as_good_as_in_fp32(real_data, device):
    with real_data("housing.csv").open(newline="") as file:
        rows = [row[:9] for row in list(csv.reader(file))[1:] if all(row)]
    table = torch.tensor([[float(cell) for cell in row] for row in rows])
    dls, scores = DataLoaders.from_arrays(table[:, :8], table[:, 8], bs=256, normalize=True), {}
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        learn = switch(Learner(dls, model, metrics=rmse, wd=0.0, device=device), precision)
        learn.fit_one_cycle(10, 0.2)
        scores[precision] = learn.validate()["rmse"]
    assert scores["fp16"] == pytest.approx(scores["fp32"], rel=0.03)
    assert scores["fp16"] < 70_000
    assert [layer.weight.element_size() for layer in model[::2]] == [2, 2, 4]
    assert learn.get_preds()[0].max() > 400_000
