"""An audit of a sound model, or of a bad batch, costs a few steps."""

import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from learnkit import DataLoaders, Learner
from learnkit.precision.audit import search
from tests.helpers import assert_same_bits, at, exact_state
from tests.text import tiny

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif("stand_in_gpu" not in sys.modules, reason="only a simulated GPU counts ops and reads"),
]
EAGER = {"device": "cuda", "cuda_graphs": False}


def images(name, independent_rows=True, **options):
    import timm

    data = [(torch.randn(8, 3, 32, 32), torch.randint(10, (8,))) for _ in range(3)]
    model = timm.create_model(name, num_classes=10, **options)
    return Learner(DataLoaders(data), model, independent_rows=independent_rows, **EAGER)


def lora():
    from learnkit.text import TextDataLoaders, language_model_learner

    dls = TextDataLoaders.from_df(tiny.questions(40), prompt_col="text", bs=8)
    return language_model_learner(dls, tiny.decoder(num_hidden_layers=4, dtype=torch.bfloat16), lora=4, **EAGER)


def bert():
    from learnkit.text import TextDataLoaders, text_classifier_learner

    return text_classifier_learner(
        TextDataLoaders.from_df(tiny.questions(40), bs=8), tiny.encoder(), **EAGER
    ).unfreeze()


def table():
    from learnkit.tabular import TabularDataLoaders, tabular_learner

    a, b = np.random.randn(2, 100)
    df = pd.DataFrame({"a": a, "b": b, "c": np.random.choice(list("xyz"), 100), "price": 2e5 + 1e5 * a})
    return tabular_learner(TabularDataLoaders.from_df(df, y_names="price", bs=16), **EAGER)


LEARNERS = {
    "resnet18": lambda: images("resnet18"),
    "resnet18, whole batches": lambda: images("resnet18", independent_rows=False),
    "ViT": lambda: images("vit_tiny_patch16_224", img_size=32, depth=4, embed_dim=48),
    "LoRA": lora,
    "BERT": bert,
    "table": table,
}


def counts():
    return Counter(sys.modules["stand_in_gpu"].stats)


@pytest.fixture
def audits(monkeypatch):
    """What the simulated GPU counted in each audit."""
    found, run = [], search._Audit.run

    def counted(audit, depth):
        before, findings = counts(), run(audit, depth)
        found.append(counts() - before)
        return findings

    monkeypatch.setattr(search._Audit, "run", counted)
    return found


def steady_step(learn, *cbs):
    """What the simulated GPU counted in the third training batch."""
    marks = []
    mark = lambda run: run.training and marks.append(counts())  # noqa: E731
    learn.to_fp16().fit(steps=3, lr=1e-4, cbs=[at(before_batch=mark, after_batch=mark), *cbs])
    return marks[5] - marks[4]


@pytest.mark.parametrize("name", LEARNERS)
def test_a_clean_audit_takes_at_most_6_steps_ops_and_10_reads(name, audits):
    step = steady_step(LEARNERS[name]())
    assert 2 * step["ops"] < audits[0]["ops"] <= 6 * step["ops"]
    assert audits[0]["reads"] <= 10


def test_the_audit_of_a_prediction_reads_no_weight_back_and_sees_edits_of_the_half_copies(audits):
    expected = exact_state(learn := LEARNERS["resnet18"]())
    learn.to_fp16().model.fc.weight.data[0] = expected["fc.weight"][0] = 0.5  # The masters do not have this yet.
    learn.get_preds(learn.dls.train)
    assert audits[0]["reads"] <= 10 and audits[0]["d2h"] < 2**21
    assert learn.pins == {} and learn.model.fc.weight.dtype == torch.float16
    assert_same_bits(exact_state(learn), expected)


@pytest.mark.parametrize("row", [0, 7])
def test_a_batch_with_nan_in_it_takes_one_pass(row, audits):
    def spoil(run):
        if run.seen == 1:
            run.xb = (run.xb[0].index_fill(0, torch.tensor([row], device="cuda"), torch.nan),)

    step = steady_step(learn := LEARNERS["ViT"](), at(before_batch=spoil))
    assert (len(audits), learn.recorder.skipped) == (2, [1])
    assert audits[1]["ops"] <= 3 * step["ops"] and audits[1]["reads"] <= 10


def test_an_overflow_takes_the_quick_comparison_of_each_half(audits):
    def overflow(run):
        if run.seen == 1:
            run.loss.register_hook(lambda grad: grad * 1e9)

    step = steady_step(learn := lora(), at(after_loss=overflow))
    assert (learn.recorder.skipped, learn.pins) == ([1], {})
    assert audits[1]["ops"] <= 8 * step["ops"] and audits[1]["reads"] <= 20
