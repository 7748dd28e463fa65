"""The first comparison looks only at a deep model's blocks, and misses no fault inside one."""

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from tests.precision.audit.test_hard_models import probe_loss
from tests.precision.audit.test_thresholds import (
    audited,
    audited_with_gradients,
    gradient_off_by,
    in_half,
    learner_on_ones,
    noting_fp32_rows,
    off_by,
    residual,
)
from tests.precision.hard_models import CASES, Code, N, lin


def buried(inner, beside=40):
    """`inner` below a level of the module tree that has `beside` other modules."""
    others = {f"other{i}": nn.Identity() for i in range(beside)}
    return Code(lambda m, *x: m.block(*x), block=Code(lambda m, *x: m.inner(*x), inner=inner), **others)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.pins])
def test_a_hard_model_gets_the_same_pins_inside_a_block(name):
    def pins(beside):
        torch.manual_seed(0)
        model, x = buried((case := CASES[name]).model(), beside), case.x()
        data = [(*(x if isinstance(x, tuple) else (x,)), case.y() if case.y else torch.zeros(N))]
        learn = Learner(DataLoaders(data), model, case.loss or probe_loss, torch.optim.SGD, device="cpu").to_fp16()
        learn.fit(1, 0.0)
        return learn.pins, learn.recorder.loss_scales

    assert pins(beside=40) == pins(beside=0)


def test_a_wrong_branch_is_found_although_the_output_is_nearly_right():
    assert audited(buried(residual(0.0014))) == {}
    assert list(audited(buried(residual(0.003)))) == ["0.block.inner.branch"]


def test_a_wrong_gradient_is_found_although_the_output_is_right():
    assert list(audited_with_gradients(buried(gradient_off_by(0.45)))) == ["0.block.inner"]


def test_wrong_state_is_found_although_later_errors_are_as_large():
    def keep(m, h):
        m.mean = h.float().mean() * (1 + 0.08 * in_half())
        return h

    assert list(audited(buried(Code(keep)), off_by(0.0015), off_by(0.0025), off_by(0.007))) == ["0.block.inner"]


def test_a_regressions_last_layer_is_found_inside_a_block():
    assert list(audited(buried(lin(1, 1, 1.0)), y=torch.full((16, 1), 30_000.0))) == ["0.block.inner"]


@pytest.mark.parametrize(("beside", "passes"), [(20, 1), (40, 2)])
def test_only_a_large_model_is_compared_by_its_outline_first(beside, passes):
    rows = []
    assert list(audited(noting_fp32_rows(rows), buried(off_by(0.5), beside))) == ["1.block.inner"]
    assert len(rows) == passes


def test_an_error_that_proved_to_be_rounding_is_traced_again_only_when_it_has_grown():
    def fp32_passes():
        rows.clear()
        learn.fit(1, 0.0)
        return len(rows)

    rows, layer = [], Code(lambda m, h: h.float() * (1 + m.error * in_half()), error=0.01)
    learn = learner_on_ones(noting_fp32_rows(rows), buried(layer), lin(1, 1, 1.0)).to_fp16()
    learn.dls = DataLoaders(list(learn.dls.train))
    assert (fp32_passes(), fp32_passes(), learn.pins) == (2, 1, {})
    layer.error = 0.05
    assert (fp32_passes(), list(learn.pins)) == (2, ["1.block.inner"])
