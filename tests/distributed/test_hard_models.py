"""The models that half precision is hard on, with another batch in each process."""

import copy

import pytest
import torch

from learnkit import DataLoaders, Learner
from tests.distributed.shared import assert_in_step, everyone
from tests.helpers import at, relative
from tests.precision.audit.test_hard_models import flat, probe_loss
from tests.precision.hard_models import CASES, N


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_the_mean_of_the_fp32_ones(rank, name):
    case, found = CASES[name], []
    xs = [x if isinstance(x := case.x(), tuple) else (x,) for _ in range(2)]
    data = [(*x, case.y() if case.y else torch.zeros(N)) for x in xs]
    learn = Learner(DataLoaders(data), case.model(), case.loss or probe_loss, torch.optim.SGD)

    reference, (*x, y) = copy.deepcopy(learn.model), data[rank]
    learn.loss_func(reference(*(t.float() if t.is_floating_point() else t for t in x)), y).backward()
    expected = sum(everyone(flat(p.grad for p in reference.parameters()))) / 2

    note = at(before_step=lambda run: found.append(flat(p.grad for p in run.model.parameters())))
    learn.to_fp16().fit(1, lr=0.0, cbs=note)
    assert relative(found[0], expected) < 1e-2
    assert_in_step(learn)
