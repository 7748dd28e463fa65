"""A real Ctrl-C can land between any two lines."""

import random
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch

from learnkit import DataLoaders, Learner
from tests.helpers import at, blobs, exact_state, learner, mlp


def interrupted(work, at_line):
    """Run `work`, with Ctrl-C at its `at_line`th line of Python. Returns the count and the exception."""
    lines = 0

    def tracer(frame, event, arg):
        nonlocal lines
        lines += event == "line"
        if event == "line" and lines == at_line:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        work()
    except KeyboardInterrupt as error:
        return lines, error
    finally:
        sys.settrace(before)
    return lines, None


@pytest.mark.parametrize("seed", range(4))
def test_ctrl_c_at_any_line_leaves_torch_and_the_masters_whole(seed):
    dls = DataLoaders.from_arrays(*blobs(40), bs=16, normalize=True)  # Two training batches and one to validate.
    learn, rng, kept = Learner(dls, mlp(), splitter=list, device="cpu").to_fp16(), random.Random(seed), []
    originals = list(learn.model.parameters())
    learn.fit(1)
    total, _ = interrupted(lambda: learn.fit(1), -1)
    for _ in range(60):
        kept.append(interrupted(lambda: learn.fit(1), rng.randrange(1, total))[1])  # As a notebook keeps it.
        assert not torch.is_autocast_enabled("cpu")
        assert torch.is_grad_enabled()
        assert torch.backends.mha.get_fastpath_enabled()
        assert not torch.overrides.has_torch_function((torch.ones(1),)), "a torch function mode was left on"
        weight = exact_state(learn)["0.0.weight"]
        assert (weight != weight.half()).float().mean() > 0.95, "the masters were rounded"
        assert learn.precision == "fp16"
        assert torch.equal(learn.model[0][0].weight, weight.half())
        assert all(a is b for a, b in zip(learn.model.parameters(), originals, strict=True))
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in learn.model.modules())
        assert learn.pins == {}
    before = exact_state(learn)["1.weight"]
    learn.fit(1)
    assert not torch.equal(exact_state(learn)["1.weight"], before)
    assert sum(error is not None for error in kept) > 50
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_does_not_wait_for_slow_user_code():
    def slow(run):
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        time.sleep(60)
        finished.append(True)

    finished = []
    with pytest.raises(KeyboardInterrupt):
        learner().to_fp16().fit(1, cbs=at(after_pred=slow))
    assert not finished


def test_a_step_that_is_cut_off_before_the_half_weights_follow_is_not_lost():
    class CutOff(torch.optim.AdamW):
        def step(self):
            torch.optim.AdamW.step.__wrapped__(self)  # Without the hooks, which the subclass runs.
            stepped.append(self.param_groups[-1]["params"][0].detach().clone())
            raise KeyboardInterrupt

    stepped = []
    torch.optim.AdamW([torch.ones(1)])  # Wraps `step` in its hooks.
    learn = learner(opt_func=partial(CutOff, fused=True), device="cpu").to_fp16()
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, 0.1)
    assert torch.equal(learn.model[1].weight, stepped[0].half())
    assert torch.equal(exact_state(learn)["1.weight"], stepped[0])
