import copy

import pytest
import torch
import torch.nn.functional as F

from learnkit.precision import MixedTraining, NonFiniteError, set_precision
from tests.helpers import assert_same_bits, batches, blobs, mlp, relative
from tests.precision.hard_models import CASES


def train(model, data, half, size=1.0, every=1, zero="opt"):
    opt = torch.optim.SGD(model.parameters(), 0.1 / size, momentum=0.9)
    mixed = MixedTraining(model, opt, half) if half else None
    computed_in = set()
    model[1].register_forward_hook(lambda layer, args, out: computed_in.add(out.element_size()))
    for i, (x, y) in enumerate(data, 1):
        loss = F.cross_entropy(model(x), y) * size
        mixed.backward(loss) if mixed else loss.backward()
        if i % every == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), size)
            opt.step()
            (opt if zero == "opt" else model).zero_grad()
    assert computed_in == {2 if half else 4}
    set_precision(model, "fp32")
    return dict(model.state_dict()), mixed


@pytest.mark.parametrize(
    "options", [{}, {"size": 1e-6}, {"size": 1e6}, {"every": 3}, {"every": 2, "zero": "model"}], ids=str
)
@pytest.mark.parametrize(("half", "tolerance"), [("fp16", 3e-3), ("bf16", 3e-2)])
def test_a_plain_loop_tracks_fp32(half, tolerance, options, device):
    model, data = mlp().to(device), batches(*(t.to(device) for t in blobs()))
    found, mixed = train(copy.deepcopy(model), data, half, **options)
    torch.testing.assert_close(found, train(model, data, None, **options)[0], atol=tolerance, rtol=0)
    assert mixed.skipped == 0


def test_a_bad_batch_changes_nothing_and_many_are_an_error():
    model, data = mlp(), batches(*blobs())
    bad = (data[0][0] * torch.nan, data[0][1])
    found, mixed = train(copy.deepcopy(model), [*data[:2], bad, *data[2:]], "fp16")
    assert_same_bits(found, train(copy.deepcopy(model), data, "fp16")[0])
    assert mixed.skipped == 1
    with pytest.raises(NonFiniteError, match="10 batches in a row"):
        train(model, [bad] * 20, "fp16")


def test_the_audit_works_without_a_learner():
    model, x = CASES["rms norm of x300"].model(), torch.randn(16, 16)
    expected = model(x).detach()
    assert relative(copy.deepcopy(model).half()(x.half()), expected) > 0.5
    mixed = MixedTraining(model, torch.optim.SGD(model.parameters()))
    assert list(mixed.audit(x, x, F.mse_loss)) == ["2"]
    assert relative(model(x).detach(), expected) < 2e-3
