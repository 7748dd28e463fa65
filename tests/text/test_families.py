"""Small random builds of transformers' sequence classifiers. With LEARNKIT_ALL_FAMILIES=1, every one of them."""

import os
import re
from itertools import product

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from learnkit import load_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from tests.text import families, tiny

DF = tiny.questions(15).assign(stars=lambda df: 200.0 + 70 * (df.index % 3) + df.index / 7)
TEXTS = ["my card", "please help with my lost hotel visa today", "a new loan"]

ENCODERS = ["xlm-roberta", "electra", "deberta-v2", "modernbert", "eurobert", "xlnet"]
DOZEN = [*ENCODERS, "gpt2", "mixtral", "gemma3", "bart", "t5", "fnet"]
if os.environ.get("LEARNKIT_ALL_FAMILIES"):
    CASES = list(product(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, [None, 2], ["category", "stars"]))
else:
    CASES = [(family, *other) for family in DOZEN for other in ((None, "stars"), (2, "category"))]

SEE_PADDING = ["canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "t5gemma", "t5gemma2", "yoso"]
REFUSED = dict.fromkeys(SEE_PADDING, "Padding changes") | {"perceiver": "lacks weights"}
NO_LINEAR_LAYERS = dict.fromkeys(["ibert", "squeezebert"], "No modules were targeted")


def published(family):
    """Saves a base model with no head to "base", and returns its weights."""
    try:
        model = families.build(family).eval()
        logits = model(**families.tokenizer()(TEXTS, padding=True, return_tensors="pt")).logits
        assert not logits[0].equal(logits[1]), "its scores ignore the text"
    except Exception as error:
        if family in DOZEN:
            raise
        pytest.skip(f"{family} does not work in plain torch: {error!r:.100}")
    with torch.no_grad():
        for p in model.parameters():
            p += 0.05 * torch.randn_like(p)  # Unlike any that a new layer starts with.
    model.base_model.save_pretrained("base")
    return {name: p.detach() for name, p in model.base_model.named_parameters()}


def changed(weights, model, copies):
    """The names of the base's `weights` that differ in `model`, with or without the copies that peft trains."""
    plain = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    own = {
        re.sub(r"\.(base_layer|original_module|modules_to_save\.default)", "", name): p
        for name, p in plain.base_model.state_dict().items()
        if (".original_module" if copies else ".modules_to_save") not in name
    }
    return [name for name, p in weights.items() if not torch.equal(own[name].cpu(), p)]


def scores(learn, texts):
    return learn.get_preds(learn.dls.test_dl(texts), act=lambda pred: pred.logits)[0]


def assert_close(found, expected, share=1e-3):
    """To a share of how much the texts' scores differ, beside their rounding."""
    spread = float(expected.std(0).max())
    assert spread > 0
    torch.testing.assert_close(found, expected, atol=share * spread, rtol=1e-5)


@pytest.mark.parametrize(("family", "lora", "label"), CASES)
def test_a_family_trains_and_scores_the_same_in_any_batch_and_from_its_folder(family, lora, label):
    weights, dls = published(family), TextDataLoaders.from_df(DF, label_col=label, bs=6)
    options = {"tokenizer": families.tokenizer(), "lora": lora}
    if reason := REFUSED.get(family) or (lora and NO_LINEAR_LAYERS.get(family)):
        with pytest.raises(ValueError, match=reason):
            text_classifier_learner(dls, "base", **options)
        return
    learn = text_classifier_learner(dls, "base", **options)
    assert not changed(weights, learn.model, copies=True)
    learn.fine_tune(1, 2e-3)
    assert bool(changed(weights, learn.model, copies=False)) == (lora is None)
    assert not lora or any(p.any() for name, p in learn.model.named_parameters() if "lora_B" in name)
    together = scores(learn, TEXTS)
    assert_close(torch.cat([scores(learn, [text]) for text in TEXTS]), together)

    folder = learn.save_pretrained("tuned")
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained("base" if lora else folder, num_labels=together.shape[1])
    model = peft.PeftModel.from_pretrained(model, folder) if lora else model
    batch = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    assert_close(model.eval()(**batch).logits, together)
    if label == "category":
        assert_close(scores(load_learner(learn.export()), TEXTS), together)


@pytest.mark.parametrize(("family", "lora"), [("xlnet", None), ("roberta", 2), ("qwen3", 2), ("bart", None)])
def test_a_family_trains_in_fp16(family, lora, device):
    published(family)
    dls = TextDataLoaders.from_df(tiny.questions(60), bs=6)
    learn = text_classifier_learner(dls, "base", tokenizer=families.tokenizer(), lora=lora, device=device).to_fp16()
    learn.fine_tune(1, 2e-3)
    texts = [text for text, _ in dls.valid.dataset]
    in_half = learn.get_preds(act=lambda pred: pred.logits)[0]
    assert_close(in_half, scores(learn.to_fp32(), texts), 0.05)
