import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from tests.helpers import at, needs_real_kernels, relative
from tests.precision.hard_models import CASES, N

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
TOLERANCE = {"fp16": 1e-2, "bf16": 8e-2}
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have", "ignore:The PyTorch API of nested")


def probe_loss(pred, y):
    """Weighs each output differently, so that no error in the gradient cancels."""
    weights = torch.arange(pred[0].numel(), device=pred.device).view(pred.shape[1:]).cos()
    return (pred * weights + pred.square() / 2).mean()


def flat(grads):
    dense = (g.to_dense() for g in grads)
    return torch.cat([(torch.view_as_real(g) if g.is_complex() else g).flatten() for g in dense])


def half_share(model):
    params = {p for m in model.modules() if not isinstance(m, NORMS) for p in m.parameters(recurse=False)}
    return sum(p.numel() for p in params if p.element_size() == 2) / sum(p.numel() for p in params)


def prepare(name, device):
    if name.startswith(("sparse", "packed", "transformer with padding", "torch's rms norm")):
        needs_real_kernels(device)
    case = CASES[name]
    model, x = case.model(), case.x()
    xs = x if isinstance(x, tuple) else (x,)
    y = case.y() if case.y else torch.zeros(N)
    batch = [(*xs, y)]
    learn = Learner(DataLoaders(batch, batch), model, case.loss or probe_loss, torch.optim.SGD, device=device)
    xs = [t.to(device, torch.float32 if t.is_floating_point() else None) for t in xs]
    return case, learn, xs, y.to(device)


def check_little_was_pinned(case, learn, precision):
    assert len(learn.pins) <= case.pins, learn.pins
    assert half_share(learn.model) >= case.half[precision == "bf16"], learn.pins


def test_there_are_enough():
    assert len(CASES) >= 50


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", CASES)
def test_training_matches_fp32(name, precision, device):
    case, learn, xs, y = prepare(name, device)
    reference = copy.deepcopy(learn.model)
    truth = reference(*xs)
    loss = learn.loss_func(truth, y)
    loss.backward()

    found = {}

    def note(run):
        found.update(pred=run.pred, loss=run.loss, grads=flat(p.grad for p in run.model.parameters()))

    getattr(learn, f"to_{precision}")()
    learn.fit(1, lr=0.0, cbs=at(before_step=note))

    close = partial(pytest.approx, 0, abs=TOLERANCE[precision])
    assert relative(found["pred"].detach(), truth.detach()) == close()
    assert relative(found["grads"], flat(p.grad for p in reference.parameters())) == close()
    assert found["loss"].item() == pytest.approx(loss.item(), rel=TOLERANCE[precision], abs=TOLERANCE[precision] / 10)
    assert learn.recorder.skipped == []
    check_little_was_pinned(case, learn, precision)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", CASES)
def test_inference_matches_fp32(name, precision, device):
    case, learn, xs, _ = prepare(name, device)
    with torch.no_grad():
        truth = copy.deepcopy(learn.model).eval()(*xs)
    preds, _ = getattr(learn, f"to_{precision}")().get_preds(act=lambda pred: pred)
    assert preds.dtype == torch.float32
    assert relative(preds, truth) < TOLERANCE[precision]
    check_little_was_pinned(case, learn, precision)


def test_the_table_is_hard_without_the_audit():
    def survives(name):
        _, learn, xs, _ = prepare(name, "cpu")
        with torch.no_grad():
            truth = copy.deepcopy(learn.model).eval()(*xs)
        with suppress(RuntimeError, TypeError):
            preds, _ = learn.to_fp16(audit=False).get_preds(act=lambda pred: pred)
            return relative(preds, truth) < TOLERANCE["fp16"]
        return False

    assert sum(not survives(name) for name in CASES) >= 15
