"""The settings in which servers and notebooks export and load."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from learnkit import load_learner
from tests.export.models import CASES, assert_agree, mlp, probs, trained


@pytest.mark.parametrize("case", ["mlp", "constants"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_inside_inference_mode(case, precision):
    learn, x = trained(*CASES[case])
    with torch.inference_mode():
        file = learn.export(precision="fp16")
        found = probs(load_learner(file, model=CASES[case][0](), precision=precision), x)
    assert_agree(found, probs(learn, x), 1e-2)
    learn.fit(1)


def test_threads_share_a_loaded_learner():
    learn, x = trained()
    loaded = load_learner(learn.export(), model=mlp())
    with ThreadPoolExecutor(4) as pool:
        found = [answer[2] for answer in pool.map(loaded.predict, x)]
    assert_agree(torch.stack(found), probs(learn, x), 1e-5)


def test_plain_datasets_and_loaders_are_told_from_their_labels():
    learn, x = trained(*CASES["two_inputs"])
    loaded, expected = load_learner(learn.export(), model=CASES["two_inputs"][0]()), probs(learn, x)
    for dataset in (TensorDataset(*x), TensorDataset(*x, torch.arange(60) % 3)):
        assert_agree(probs(loaded, dataset), expected, 1e-6)
        assert_agree(loaded.get_preds(DataLoader(dataset, 7))[0], expected, 1e-6)


def test_the_file_can_be_overwritten_under_a_loaded_learner():
    learn, x = trained(*CASES["constants"])
    loaded = load_learner(file := learn.export(), model=CASES["constants"][0]())
    file.write_bytes(bytes(file.stat().st_size))
    assert_agree(probs(loaded, x), probs(learn, x), 1e-6)


@pytest.mark.parametrize("call", range(4))
def test_ctrl_c_in_an_export_leaves_the_learner_as_it_was(call, tmp_path):
    learn, x = trained(*CASES["overflowing"])
    before, calls = probs(learn, x), itertools.count(1)  # The audit would take back what a list collects.

    def interrupt(module, args):
        if next(calls) > call:
            raise KeyboardInterrupt

    with learn.model.head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        learn.export(precision="fp16")
    assert (learn.precision, learn.pins, list(tmp_path.iterdir())) == ("fp32", {}, [])
    assert torch.equal(probs(learn, x), before) and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
