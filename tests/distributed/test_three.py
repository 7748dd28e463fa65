"""With more than two processes, the order in which gradients are added shows in the last bit."""

import pytest
import torch
from torch import nn

from learnkit import Learner, ProcessError
from learnkit.callbacks import Checkpoint
from tests.distributed import sharded
from tests.distributed.shared import SGD, assert_in_step, in_order, plain_torch
from tests.distributed.test_gradients import Routed
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, throw

PROCESSES = 3


def test_three_processes_match_one_and_resume_exactly(rank):
    def new_learner():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))
        return Learner(in_order(*blobs(118), 8), model, nn.CrossEntropyLoss(), SGD, 0.01)

    learn = new_learner()
    expected = plain_torch(learn.model, batches(*blobs(118), 24), lr=0.01)
    learn.fit(1)
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-5, rtol=0)
    assert_in_step(learn)

    cut = at(after_pred=throw(KeyError, lambda run: rank == run.iter == 2))
    with pytest.raises(KeyError if rank == 2 else ProcessError):
        new_learner().fit(1, cbs=[Checkpoint("run.pth", every=1), cut])
    resumed = new_learner()
    resumed.fit(1, cbs=Checkpoint("run.pth", every=1))
    assert_same_bits(exact_state(resumed), exact_state(learn))


def test_a_model_whose_batches_use_different_layers_resumes_exactly(rank):
    def fit(*cbs):
        torch.manual_seed(0)
        x, y = blobs(144)
        x[[3, 72, 73, 74, 121], 0] = 7.0
        learn = Learner(in_order(x, y, 8), Routed(), nn.CrossEntropyLoss(), SGD, 0.05)
        learn.fit(1, cbs=cbs)
        return exact_state(learn)

    with pytest.raises(KeyError):
        fit(Checkpoint("run.pth", every=1), at(after_pred=throw(KeyError, lambda run: run.iter == 3)))
    assert_same_bits(fit(Checkpoint("run.pth", every=1)), fit())


def test_a_sharded_fp16_fit_that_needs_a_pin_matches_one_process(rank):
    sharded.assert_matches_one_process()
