"""`set_seed` repeats a whole job, and another seed gives another run on the same split."""

import os
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from learnkit import set_seed
from learnkit.tabular import TabularDataLoaders, tabular_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from learnkit.vision import ImageDataLoaders, aug_transforms, vision_learner
from tests.helpers import assert_same_bits, exact_state
from tests.text import tiny


@pytest.fixture(autouse=True)
def _settings_restored(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield
    torch.use_deterministic_algorithms(False)


def images():
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for i in range(20):
        Image.fromarray(rng.integers(256, size=(40, 48, 3), dtype=np.uint8)).save(f"photos/{i}.png")

    def make():
        options = {"size": 32, "bs": 8, "augment": aug_transforms()}
        dls = ImageDataLoaders.from_path_func("photos", lambda file: "ab"[int(file.stem) % 2], **options)
        return vision_learner(dls, "test_resnet", pretrained=False)

    return make


def texts():
    df, encoder = tiny.questions(48), tiny.encoder()
    return lambda: text_classifier_learner(TextDataLoaders.from_df(df, bs=16), encoder, lora=4)


def table():
    df = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("aby"))
    return lambda: tabular_learner(TabularDataLoaders.from_df(df, "y"), dropout=0.1)


@pytest.mark.parametrize("job", [images, texts, table])
def test_a_seed_repeats_a_job(job, device):
    make = job()

    def run(seed):
        set_seed(seed, reproducible=True)
        (learn := make().to_fp16()).fine_tune(1)
        assert next(learn.model.parameters()).device.type == torch.device(device).type
        return learn

    first, other, again = run(1), run(2), run(1)
    assert_same_bits(exact_state(again), exact_state(first))
    assert other.recorder.losses != first.recorder.losses
    assert other.dls.splits[1].equal(first.dls.splits[1])


def test_it_seeds_each_library_as_its_own_call_does():
    set_seed(np.int64(7))
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert np.random.rand() == np.random.RandomState(7).rand()
    assert random.random() == random.Random(7).random()


@pytest.mark.parametrize("reproducible", [False, True])
def test_only_reproducible_changes_the_kernels(reproducible):
    torch.backends.cudnn.benchmark = True
    set_seed(0, reproducible)
    assert torch.are_deterministic_algorithms_enabled() is reproducible
    assert torch.backends.cudnn.benchmark is not reproducible


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (2**32, ValueError), (0.5, TypeError)])
def test_a_bad_seed_changes_nothing(seed, error):
    state = torch.get_rng_state()
    with pytest.raises(error):
        set_seed(seed)
    assert torch.get_rng_state().equal(state)
