"""A case on each side of every threshold of the audit, so that none can move far unnoticed.

The errors are injected, in fp32 arithmetic on inputs that half holds exactly, so they do not depend on a CPU's kernels.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, NonFiniteError
from learnkit.precision import MixedTraining
from tests.helpers import at
from tests.precision.hard_models import Code, lin, param


def in_half():
    """False in the audit's fp32 pass, and in a pinned module's own code."""
    return torch.is_autocast_enabled("cpu")


def off_by(error):
    """A module whose output has this relative error in half."""
    return Code(lambda m, h: h.float() * (1 + error * in_half()))


def gradient_off_by(error, size=1.0):
    """A module that changes nothing. Its weight's gradient is `size`, and `size + error` in half."""

    def f(m, h):
        weight = m.weight.float()
        return h.float() + (weight - weight.detach()) * (size + error * in_half())

    return Code(f, weight=param(1, value=1.0))


def audited(*layers, x=None, y=None, loss_func=None, precision="fp16"):
    """The pins, with their reasons, that an audit gives these layers in sequence."""
    model = nn.Sequential(*layers)
    half = MixedTraining(model, torch.optim.SGD([*model.parameters(), param(1)]), precision)
    return half.audit(torch.ones(16, 1) if x is None else x, y, loss_func)


def audited_with_gradients(*layers, **options):
    return audited(*layers, y=torch.zeros(16), loss_func=lambda pred, y: pred.mean(), **options)


def learner_on_ones(*layers, n_batches=3, loss_func=lambda pred, y: pred.mean(), **options):
    data = [(torch.ones(4, 1), torch.zeros(4))] * n_batches
    return Learner(DataLoaders(data, data), nn.Sequential(*layers), loss_func, device="cpu", **options)


# What counts as a fault.


@pytest.mark.parametrize(("precision", "small", "large"), [("fp16", 0.014, 0.03), ("bf16", 0.07, 0.15)])
def test_only_a_large_error_in_a_result_is_pinned(precision, small, large):
    assert audited(off_by(small), precision=precision) == {}
    assert audited(off_by(large), precision=precision) == {"0": f"in {precision} a result is off by {large:.0%}"}


@pytest.mark.parametrize(("precision", "small", "large"), [("fp16", 0.2, 0.45), ("bf16", 0.35, 0.75)])
def test_only_a_large_error_in_a_gradient_is_pinned(precision, small, large):
    assert audited_with_gradients(gradient_off_by(small), precision=precision) == {}
    pins = audited_with_gradients(gradient_off_by(large), precision=precision)
    assert list(pins) == ["0"]
    assert "the gradient is off by" in pins["0"]


def test_an_error_that_builds_up_passes_and_one_that_jumps_is_pinned():
    assert audited(off_by(0.01), off_by(0.06)) == {}
    assert list(audited(off_by(0.01), off_by(0.14))) == ["1"]


def test_a_gradient_error_that_builds_up_passes_and_one_that_jumps_is_pinned():
    # The backward pass meets the last layer first.
    assert audited_with_gradients(gradient_off_by(0.55), gradient_off_by(0.2)) == {}
    assert list(audited_with_gradients(gradient_off_by(1.2), gradient_off_by(0.2))) == ["0"]


def test_a_gradient_that_should_be_zero_may_hold_rounding_noise():
    def pins(noise):
        return list(audited_with_gradients(gradient_off_by(noise, size=0.0), gradient_off_by(0.0)))

    assert pins(2e-4) == []
    assert pins(4.5e-4) == ["0"]


def test_a_loss_of_zero_may_be_a_little_off():
    def pins(loss_in_half):
        # The loss magnifies an error that is not a fault in the prediction.
        loss_func = lambda pred, y: (pred.mean() - 1) * 10  # noqa: E731
        return audited(off_by(loss_in_half / 10), y=torch.zeros(16), loss_func=loss_func)

    assert pins(0.0014) == {}
    assert pins(0.003) == {"0": "in fp16 the loss is off by 3%"}


def test_a_result_of_zero_may_be_off_by_next_to_nothing():
    def pins(result_in_half):
        return list(audited(Code(lambda m, h: h.float() * result_in_half * in_half()), precision="bf16"))

    assert pins(7e-32) == []
    assert pins(1.5e-31) == ["0"]


def test_a_pin_that_leaves_the_error_only_just_under_the_limit_is_not_enough():
    def pins(from_child):
        """The parent has an error of its own, and magnifies one of its child's that is not a fault by itself."""

        def f(m, h):
            return h.float() * (1 + 0.1 * in_half()) + (m.child(h) - h) * from_child / 1e-4

        return set(audited(Code(f, child=off_by(1e-4))))

    assert pins(0.0035) == {"0"}
    assert pins(0.0075) == {"0", "0.child"}


def residual(error):
    """A block whose branch is all wrong in half, but so small that it adds only `error` to the block's output."""
    return Code(lambda m, h: h.float() * (1 - error) + m.branch(h) * error, branch=off_by(1.0))


def test_a_wrong_branch_passes_if_its_block_is_off_by_a_few_roundings():
    assert audited(residual(0.0014)) == {}
    assert list(audited(residual(0.003))) == ["0.branch"]


def test_a_wrong_branch_passes_if_its_block_is_not_much_worse_than_its_input():
    assert audited(off_by(0.01), residual(0.01)) == {}
    assert list(audited(off_by(0.01), residual(0.035))) == ["1.branch"]


def test_after_a_wrong_branch_a_larger_error_passes():
    assert audited(residual(0.0014), off_by(0.07)) == {}
    assert list(audited(residual(0.0014), off_by(0.15))) == ["1"]


def test_state_that_should_be_zero_may_hold_a_little_of_the_inputs_size():
    def pins(noise):
        def keep(m, h):
            m.mean = torch.tensor(noise * in_half())
            return h

        return audited(Code(keep))

    assert pins(0.014) == {}
    assert pins(0.03) == {"0": "in fp16 its state is off by 3%"}


def test_after_an_overflow_that_the_audit_cannot_repeat_a_result_near_the_limit_is_pinned():
    def overflow_once(run):  # Stands in for an unlucky dropout mask.
        if run.training and run.seen == 1 and not learn.pins:
            run.loss = run.loss * math.inf

    outcomes = []
    for peak in (11_000, 24_000):
        up, down = Code(lambda m, h: h * m.peak, peak=peak), Code(lambda m, h: h.float() / m.peak, peak=peak)
        learn = learner_on_ones(up, down, lin(1, 1, 1.0)).to_fp16()
        learn.fit(1, cbs=at(after_loss=overflow_once))
        outcomes.append((learn.pins, learn.recorder.skipped))
    assert outcomes == [({}, [1]), ({"0": "in fp16 a result is close to overflow"}, [])]


# What is not a fault.


def masked(in_fp32, in_fp16):
    """The pins for a module that masks one of two scores, with a value that depends on the precision."""
    layer = Code(lambda m, h: F.pad(h.float(), (0, 1), value=in_fp16 if in_half() else in_fp32))
    return list(audited(layer, y=torch.zeros(16)))


def test_only_a_huge_negative_may_overflow_as_a_mask():
    assert masked(-1.5e8, -math.inf) == []
    assert masked(-7e7, -math.inf) == ["0"]


def test_a_mask_may_shrink_in_half_so_long_as_it_stays_huge():
    assert masked(-1e12, -15_000) == []
    assert masked(-1e12, -7_000) == ["0"]


@pytest.mark.parametrize(("prediction", "cause"), [(7e14, "the loss function gives"), (1.5e15, "probably diverged")])
def test_an_infinite_loss_is_blamed_on_the_model_only_if_its_predictions_are_huge(prediction, cause):
    learn = learner_on_ones(lin(1, 1, prediction), loss_func=lambda pred, y: pred.pow(3).mean())
    with pytest.raises(NonFiniteError, match=cause):
        learn.to_bf16().fit(1)


# Pins that are made before anything has failed.


def around(centre, spread):
    return centre + spread * torch.tensor([[-1.0], [1.0]]).repeat(8, 1)


def test_targets_that_may_be_classes_do_not_pin_the_last_layer():
    assert audited(lin(1, 1, 1.0), y=around(11, 0)) == {}
    assert audited(lin(1, 1, 1.0), y=around(24, 0)) == {"0": "fp16 cannot hold results near 24 well enough"}


def test_predictions_that_may_be_logits_do_not_pin_the_last_layer():
    assert audited(lin(1, 1, 350.0)) == {}
    assert audited(lin(1, 1, 750.0)) == {"0": "fp16 cannot hold results near 750 well enough"}


@pytest.mark.parametrize(("precision", "wide", "narrow"), [("fp16", 72, 33), ("bf16", 700, 270)])
def test_the_last_layer_is_pinned_if_rounding_would_blur_the_targets(precision, wide, narrow):
    assert audited(lin(1, 1, 1.0), y=around(1000, wide), precision=precision) == {}
    assert list(audited(lin(1, 1, 1.0), y=around(1000, narrow), precision=precision)) == ["0"]


def test_the_last_layer_is_pinned_if_the_targets_are_near_overflow():
    assert audited(lin(1, 1, 1.0), y=around(0, 11_000)) == {}
    assert audited(lin(1, 1, 1.0), y=around(0, 24_000)) == {"0": "fp16 cannot hold results near 24,000 well enough"}


def test_small_targets_pin_the_last_layer_only_if_they_are_narrow():
    assert audited(lin(1, 1, 1.0), y=around(1, 0.014)) == {}
    assert audited(lin(1, 1, 1.0), y=around(1, 0.007)) == {"0": "fp16 cannot hold results near 1 well enough"}


def test_an_error_of_a_few_percent_of_a_narrow_spread_is_a_fault():
    assert list(audited(off_by(0.02 * 0.005), lin(1, 1, 1.0), y=around(1, 0.005))) == ["1"]
    assert list(audited(off_by(0.045 * 0.005), lin(1, 1, 1.0), y=around(1, 0.005))) == ["0", "1"]


def test_one_narrow_column_counts_in_a_table_and_not_in_an_image():
    def pins(width):
        return list(audited(lin(1, width, 1.0), y=torch.cat([around(1, 0.005), around(0, 1).expand(16, width - 1)], 1)))

    assert (pins(48), pins(96)) == (["0"], [])


def test_weights_with_only_two_bits_left_are_pinned():
    smallest = 2.0**-24  # fp16's least subnormal number.
    assert audited(lin(1, 1, 0b110 * smallest)) == {}
    assert audited(lin(1, 1, 0b11 * smallest)) == {"0": "its weights are outside the range of fp16"}


# When it runs, and on how much.


def noting_fp32_rows(rows):
    """A module that notes the size of each of the audit's fp32 passes."""

    def f(m, h):
        if not in_half():
            rows.append(len(h))
        return h

    return Code(f)


def rows_audited(batch_size, *layers, independent_rows=True):
    """The number of rows in each fp32 pass of a routine audit, and the pins."""
    rows, data = [], [(torch.ones(batch_size, 1), torch.zeros(batch_size, 1))]
    model = nn.Sequential(noting_fp32_rows(rows), *layers)
    learn = Learner(DataLoaders(data, data), model, F.mse_loss, device="cpu", independent_rows=independent_rows)
    learn.to_fp16().get_preds()
    return rows, list(learn.pins)


@pytest.mark.parametrize(("batch_size", "expected"), [(64, 4), (6, 3), (1, 1)])
def test_a_routine_audit_of_independent_rows_takes_a_few_and_at_most_half(batch_size, expected):
    assert rows_audited(batch_size) == ([expected], [])


@pytest.mark.parametrize(("batch_size", "expected"), [(6, [3, 6]), (12, [4, 6, 6])])
def test_a_fault_is_confirmed_on_all_of_a_small_batch_and_on_halves_of_a_larger_one(batch_size, expected):
    assert rows_audited(batch_size, off_by(0.5)) == (expected, ["1"])


def test_rows_that_are_not_declared_independent_are_audited_together():
    assert rows_audited(64, independent_rows=False) == ([64], [])
    assert rows_audited(64, off_by(0.5), independent_rows=False) == ([64], ["1"])


def test_a_large_tensor_is_sampled_so_a_long_run_of_wrong_values_is_always_seen_and_a_short_one_is_not():
    x = torch.zeros(1, 100_000)
    x[0, -2:] = torch.tensor([-1, 1])  # The extremes are always compared, so the wrong values must not be those.

    def seen(start, length):
        wrong = torch.zeros_like(x)
        wrong[0, start : start + length] = 0.5
        return bool(audited(Code(lambda m, h: h + wrong * in_half()), x=x))

    assert all(seen(start, 70) for start in range(0, 700, 70))
    assert not all(seen(start, 30) for start in range(0, 300, 30))


def test_audits_come_early_and_then_seldom():
    def audited_batches(call, n_batches):
        rows, found = [], []

        def note(run):
            found.append(bool(rows))
            rows.clear()

        learn = learner_on_ones(noting_fp32_rows(rows), lin(1, 1), n_batches=n_batches, cbs=at(batch_done=note))
        call(learn.to_fp16())
        return [i for i in range(n_batches) if found[i]]

    assert audited_batches(lambda learn: learn.fit(1), 101) == [0, 100]
    assert audited_batches(Learner.get_preds, 3001) == [0, 100, 1000, 2000]


@pytest.mark.parametrize(
    ("gain", "size", "is_audited"),
    [(1, 1.5, False), (1, 3.0, True), (1, 1 / 12, False), (1, 1 / 24, True), (3000, 1.5, False), (6000, 1.5, True)],
)
def test_rows_of_another_size_are_audited_and_sooner_near_overflow(gain, size, is_audited):
    rows = []
    model = learner_on_ones(noting_fp32_rows(rows), Code(lambda m, h: h.half() * gain / gain)).to_fp16().model
    model(torch.ones(1, 1))
    model(torch.full((1, 1), size))
    assert len(rows) == 1 + is_audited
