"""A language model's metrics are those of the logits that predict each label."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torchmetrics.classification import MulticlassAccuracy

from learnkit import DataLoaders, Interpretation, Learner, accuracy
from learnkit.callbacks import GradientAccumulation
from learnkit.text import Perplexity, TextDataLoaders, language_model_learner, text_classifier_learner
from tests.helpers import exact_state
from tests.text import test_encoder_decoder, tiny

DF = tiny.questions(40)
METRICS = {
    "perplexity": Perplexity(),
    "accuracy": accuracy,
    "torchmetrics": MulticlassAccuracy(len(tiny.WORDS), average="micro"),
    "median": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").median(),
}


@torch.no_grad()
def expected_scores(model, batches, shifts):
    losses, hits = [], []
    for batch in batches:
        rows = zip(model.eval()(**batch).logits, batch["labels"], strict=True)
        for logits, labels in ((logits[-len(labels) :], labels.tolist()) for logits, labels in rows):
            pairs = [(logits[t - shifts], label) for t, label in enumerate(labels) if t >= shifts and label != -100]
            losses += [-scores.log_softmax(0)[label].item() for scores, label in pairs]
            hits += [scores.argmax().item() == label for scores, label in pairs]
    losses, share = torch.tensor(losses), sum(hits) / len(hits)
    perplexity, median = losses.mean().exp().item(), losses.median().item()
    return {"perplexity": perplexity, "accuracy": share, "torchmetrics": share, "median": median}


def assert_scores(learn, shifts):
    found, expected = learn.validate(), expected_scores(learn.model, learn.dls.valid, shifts)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4) and found["accuracy"] > 0


def next_token_loss(pred, y):
    return F.cross_entropy(pred.logits[:, :-1].transpose(1, 2), y[:, 1:], label_smoothing=0.1)


CAUSAL = {
    "plain": ({}, {}),
    "a router's loss": ({"family": "mixtral", "output_router_logits": True, "router_aux_loss_coef": 0.1}, {}),
    "the user's loss": ({}, {"loss_func": next_token_loss}),
    "virtual tokens": ({}, {"lora": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}),
}


@pytest.mark.parametrize("case", CAUSAL)
def test_a_causal_models_metrics_are_of_the_shifted_logits_alone(case):
    config, options = CAUSAL[case]
    dls = TextDataLoaders.from_df(DF, prompt_col="category", text_col="text", bs=3)
    learn = language_model_learner(dls, tiny.decoder(**config), **options)
    learn.fit(steps=4, lr=1e-2)
    alone, learn.metrics = learn.validate()["perplexity"], METRICS
    assert_scores(learn, shifts=True)
    assert learn.validate()["perplexity"] == pytest.approx(alone, rel=1e-5)


def test_a_plain_learner_shifts_as_its_model_does(device):
    ids = torch.randint(4, 8, (12, 7))
    batches = [{"input_ids": x, "labels": x.where(x != 4, -100)} for x in ids.split(5)]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.decoder(), use_kernels=False)
    learn = Learner(DataLoaders(batches, batches), model, metrics=METRICS, device=device)
    learn.fit(1, 1e-2)
    assert_scores(learn, shifts=True)


def test_an_encoder_decoders_metrics_are_not_shifted():
    learn = test_encoder_decoder.answering(test_encoder_decoder.saved(), metrics=METRICS)
    learn.fit(1, 1e-2)
    assert_scores(learn, shifts=False)


def test_an_encoder_decoders_labels_all_count_and_are_not_shifted():
    ids, labels = torch.randint(4, 20, (12, 7)), torch.randint(4, 7, (12, 4))
    labels[torch.arange(4) > torch.randint(4, (12, 1))] = -100
    found = []
    for bs in (3, 12):
        batches = [{"input_ids": x, "labels": y} for x, y in zip(ids.split(bs), labels.split(bs), strict=True)]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(test_encoder_decoder.saved())
        learn = Learner(DataLoaders(batches, batches), model, metrics=Perplexity(), opt_func=torch.optim.SGD)
        learn.fit(1, 0.1, cbs=GradientAccumulation(12))
        found.append(exact_state(learn))
        expected = expected_scores(learn.model, batches, shifts=False)["perplexity"]
        assert learn.validate()["perplexity"] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)
    each = [learn.model(input_ids=x[None], labels=y[None]).loss.item() for x, y in zip(ids, labels, strict=True)]
    assert Interpretation.from_learner(learn).losses.tolist() == pytest.approx(each, rel=1e-5)


def test_a_function_gets_a_classifiers_logits():
    metrics = {"accuracy": accuracy, "own": lambda logits, y: (logits.argmax(1) == y).float().mean()}
    found = text_classifier_learner(TextDataLoaders.from_df(DF, bs=3), tiny.encoder(), metrics=metrics).validate()
    assert found["own"] == pytest.approx(found["accuracy"])
