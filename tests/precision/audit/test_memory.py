"""The audit never makes a fit or a prediction run out of GPU memory that fits without it."""

import gc
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit._utils.memory import caches
from tests.helpers import assert_same_bits, exact_state
from tests.precision.hard_models import Code

pytestmark = pytest.mark.cuda


@contextmanager
def limited_to(extra):
    """Only this many more bytes can be allocated. A real allocator's limit counts whole cached blocks instead."""
    if "stand_in_gpu" not in sys.modules:
        pytest.skip("only a simulated GPU can be limited to the byte")
    stats = sys.modules["stand_in_gpu"].stats
    stats["limit"] = stats["now"] + extra
    try:
        yield
    finally:
        stats["limit"] = 0


def deep():
    """Its memory is the activations that wait for the backward pass."""
    return nn.Sequential(nn.Linear(8, 64), *(nn.Tanh() for _ in range(8)), nn.Linear(64, 1))


def wide():
    """Its memory is one large activation, which the forward pass alone needs too."""
    return nn.Sequential(
        nn.Linear(8, 8), Code(lambda m, h: h + h.detach().repeat(1, 256).amax(1, True)), nn.Linear(8, 1)
    )


def heavy():
    """Its memory is its weights. As in a language model, one of the first is far larger than the rest."""
    layers = nn.Linear(8, 1024), nn.Linear(1024, 64), *(nn.Linear(64, 64) for _ in range(24))
    return nn.Sequential(*layers, nn.Linear(64, 1))


def learner(make, rows=1024, independent_rows=False, **options):
    torch.manual_seed(0)
    data = [(torch.randn(rows, 8), torch.randn(rows, 1)) for _ in range(2)]
    learn = Learner(DataLoaders(data, data), make(), F.mse_loss, device="cuda", independent_rows=independent_rows)
    return learn.to_fp16(**options)


def run_unaudited(call, make, **options):
    """The learner, the result, and the most memory that the call took."""
    learn = learner(make, audit=False, **options)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), call(learn)
    return learn, result, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("make", "message"), [(deep, "auditing only the forward pass"), (wide, "skipping the audit")])
def test_a_fit_that_only_just_fits_trains_to_the_same_bits_and_says_so_once(make, message, capsys):
    unaudited, _, peak = run_unaudited(lambda learn: learn.fit(2), make, loss_scale=256)
    learn = learner(make, loss_scale=256)
    with limited_to(1.02 * peak):
        learn.fit(2)
    assert_same_bits(exact_state(learn), exact_state(unaudited))
    output = capsys.readouterr().out
    assert output.count(message) == output.count("does not fit in memory") == 1


@pytest.mark.parametrize("make", [deep, wide])
def test_a_loss_scale_is_found_without_the_audits_gradients(make):
    unaudited, _, peak = run_unaudited(lambda learn: learn.fit(1), make)
    learn = learner(make)
    with limited_to(1.02 * peak):
        learn.fit(1)
    assert (learn.recorder.loss_scales, learn.recorder.skipped) == (unaudited.recorder.loss_scales, [])


def test_a_custom_step_that_only_just_fits_trains_to_the_same_bits(capsys):
    def fit(learn):
        learn.step = lambda run: run.update(F.mse_loss(run.model(*run.xb), *run.yb))
        learn.fit(1)

    unaudited, _, peak = run_unaudited(fit, deep, loss_scale=256)
    learn = learner(deep, loss_scale=256)
    with limited_to(1.02 * peak):
        fit(learn)
    assert_same_bits(exact_state(learn), exact_state(unaudited))
    assert capsys.readouterr().out.count("does not fit in memory") == 1


def test_the_forward_pass_is_still_audited():
    def faulty():
        return deep().insert(0, Code(lambda m, x: x + 5000 - 5000))

    _, _, peak = run_unaudited(lambda learn: learn.fit(1), faulty, keep_fp32="0")
    learn = learner(faulty)
    with limited_to(1.02 * peak):
        learn.fit(1)
    assert list(learn.pins) == ["0"]


def test_independent_rows_are_audited_in_full_within_the_fits_memory(capsys):
    _, _, peak = run_unaudited(lambda learn: learn.fit(1), deep)
    learn = learner(deep, independent_rows=True)
    with limited_to(1.02 * peak):
        learn.fit(1)
    assert "memory" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "call", [lambda learn: learn.get_preds()[0], lambda learn: learn.model(torch.ones(4, 8).cuda()).detach().cpu()]
)
def test_predictions_need_no_room_for_fp32_weights(call):
    unaudited, expected, peak = run_unaudited(call, heavy, rows=4)
    weights = sum(p.nbytes for p in unaudited.model.parameters())
    for room in (0.01, 0.5, 0.9, 1.0, 1.05, 2.0):  # Memory runs out at another step each time.
        learn = learner(heavy, rows=4)
        gc.collect()
        with limited_to(peak + room * weights):
            assert_same_bits(call(learn), expected)
        assert {p.dtype for p in learn.model.parameters()} == {torch.float16}
        assert_same_bits(exact_state(learn), exact_state(unaudited))


def test_a_batch_that_is_too_large_for_half_too_raises():
    _, _, peak = run_unaudited(lambda learn: learn.fit(1), deep)
    learn = learner(deep)
    with limited_to(peak / 2), pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    learn.fit(1)
    assert (learn.pins, learn.recorder.skipped) == ({}, [])


def test_memory_that_is_held_for_speed_is_given_up_before_any_of_the_audit(capsys):
    class Held:
        def release(self):
            held, self.values = self.values, None
            return held is not None

    _, _, peak = run_unaudited(lambda learn: learn.fit(1), deep)
    learn, cache = learner(deep), Held()
    cache.values = torch.empty(2 * peak, dtype=torch.uint8, device="cuda")
    caches.add(cache)
    with limited_to(1.02 * peak):
        learn.fit(1)
    assert cache.values is None and "memory" not in capsys.readouterr().out


def test_independent_rows_are_audited_in_smaller_slices_where_half_of_them_do_not_fit(capsys):
    def faulty():
        return deep().insert(0, Code(lambda m, x: x + 5000 - 5000))

    _, _, peak = run_unaudited(lambda learn: learn.fit(1), faulty, keep_fp32="0")
    learn = learner(faulty, independent_rows=True)
    with limited_to(0.8 * peak):
        learn.fit(1)
    assert list(learn.pins) == ["0"] and "fp32 does not fit" not in capsys.readouterr().out
