import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner, rmse
from learnkit.precision import exact_weights
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, relative, switch
from tests.precision.hard_models import CASES, Code, lin, param, rms_norm


def test_a_pin_prints_one_message_and_gives_the_right_number(capsys, device):
    x = torch.full((8, 4), 170.0)
    learn = Learner(DataLoaders([(x, x)]), nn.Sequential(nn.ReLU(), lin(4, 4, 100.0)), F.mse_loss, device=device)
    assert learn.to_fp16().predict(x[0])[2].tolist() == [68_000] * 4
    learn.predict(x[0])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("fp16: keeping '1' (Linear) in fp32, because")


def test_a_pinned_parent_keeps_its_children_half():
    case = CASES["masked_fill -1e9"]
    learn = Learner(DataLoaders([(case.x(), case.x())]), case.model(), F.mse_loss).to_fp16()
    layers = {row["layer"]: row["computed in"] for row in learn.summary().layers}
    assert layers == {"(model)": "fp32", "qkv": "fp16", "out": "fp16"}


def test_masked_rows_are_as_in_fp32():
    model = Code(lambda m, x: m.a(x).masked_fill(x < 0, -1e9).softmax(-1), a=lin(4, 4, 0.0))
    x = torch.tensor([[1.0, 1, -1, -1], [-1, -1, -1, -1]])
    preds, _ = Learner(DataLoaders([(x, x)], [(x, x)]), model, F.mse_loss).to_fp16().get_preds()
    assert preds.tolist() == [[0.5, 0.5, 0, 0], [0.25] * 4]


def test_a_saturated_sigmoid_gives_bce_loss_9_not_100(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sigmoid())
    nn.init.constant_(model[0].weight, 9.0)
    data = [(torch.ones(4, 1), torch.zeros(4))]
    learn = Learner(DataLoaders(data, data), model, nn.BCELoss(), device=device).to_fp16()
    assert learn.validate()["valid_loss"] == pytest.approx(9.0, abs=1e-2)


@pytest.mark.parametrize("name", ["rotary table", "rotary by matmul"])
def test_rotary_tables_keep_their_bits(name):
    model, x = CASES[name].model(), CASES[name].x()
    twin = copy.deepcopy(model)
    preds, _ = Learner(DataLoaders([(x, x)], [(x, x)]), model, F.mse_loss).to_fp16().get_preds()
    assert relative(preds, twin(x).detach()) < 1e-3
    assert_same_bits(list(model.buffers()), list(twin.buffers()))


def test_tied_weights_stay_one_parameter_even_when_one_owner_is_pinned():
    case = CASES["tied weights"]
    learn = Learner(DataLoaders([(x := case.x(), x)]), case.model())
    for pins, size in (([], 2), (["2"], 4)):
        learn.to_fp16(keep_fp32=pins).fit(1)
        assert learn.model[0].weight is learn.model[2].weight
        assert learn.model[0].weight.element_size() == size


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls, self.history, self.state, self.total = mlp(), 0, [], None, torch.zeros(())

    def forward(self, x):
        out = self.net(F.dropout(x, 0.3, self.training) + random.random() + np.random.rand() + torch.randn_like(x))
        self.calls += 1
        self.history.append(len(x))
        self.total += 1
        previous, self.state = self.state, out.detach().mean(0)
        return out if previous is None else out + previous


def test_the_audit_has_no_side_effects(device):
    results = []
    for audit in (True, False):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        learn = learner(Stateful(), splitter=None, device=device).to_fp16(
            audit=audit, loss_scale=256, channels_last=False
        )
        learn.fit(2)
        model = learn.model
        assert learn.pins == {}
        results.append((exact_state(learn), model.calls, model.history, model.total, torch.rand(1), random.random()))
    assert_same_bits(*results)


def test_a_fit_audits_few_independent_rows_and_seldom():
    rows = []
    model = nn.Sequential(mlp(), Code(lambda m, h: (rows.append(len(h)), h)[1]))
    learn = Learner(DataLoaders(batches(*blobs(32), 32) * 1000), model, independent_rows=True).to_fp16()
    learn.fit(1, 1e-4)
    extra = [n for n in rows if n != 32]
    assert rows.count(32) == 1000
    assert 0 < len(extra) <= 4
    assert max(extra) <= 4


def growing(factor, when):
    def grow(run):
        if run.training and run.seen == when:
            run.model[1].factor = factor

    return at(before_batch=grow)


def scaled_then(tail):
    return nn.Sequential(lin(8, 16), Code(lambda m, h: h * m.factor, factor=1.0), tail, lin(16, 3))


def test_a_forward_pass_that_overflows_in_mid_fit_is_replayed(device):
    data, model = batches(*blobs()), scaled_then(nn.LayerNorm(16))
    half, full = (
        Learner(DataLoaders(data), copy.deepcopy(model), opt_func=torch.optim.SGD, device=device) for _ in "ab"
    )
    half.to_fp16().fit(1, 0.1, cbs=growing(1e5, when=3))
    full.fit(1, 0.1, cbs=growing(1e5, when=3))
    assert (list(half.pins), half.recorder.skipped) == (["1"], [])
    assert half.recorder.losses == pytest.approx(full.recorder.losses, abs=5e-3)
    torch.testing.assert_close(exact_state(half), exact_state(full), atol=2e-3, rtol=0)


def test_a_fault_that_stays_finite_is_found_by_a_later_audit():
    learn = Learner(DataLoaders(batches(*blobs()) * 20), scaled_then(Code(rms_norm, weight=param(16, value=1.0))))
    learn.to_fp16().fit(1, 1e-4, cbs=growing(3e3, when=50))
    assert list(learn.pins) == ["2"]


def test_gradients_that_overflow_at_every_scale_are_replayed(device):
    root = Code(lambda m, h: (h * h).sum(-1, keepdim=True).sqrt() * 1e4 + h)
    learn = Learner(DataLoaders(batches(*blobs())), scaled_then(root), opt_func=torch.optim.SGD, device=device)
    root.f = lambda m, h: h if learn.model[1].factor == 1 else (h * h).sum(-1, keepdim=True).sqrt() + h
    learn.to_fp16().fit(1, 0.01, cbs=growing(1e-4, when=3))
    assert (list(learn.pins), learn.recorder.skipped) == (["2"], [])


def test_a_branch_that_raises_only_later_is_replayed():
    tail = Code(lambda m, h: h.masked_fill(h > 99, -1e9) if m.on else h, on=False)
    learn = learner(scaled_then(tail)).to_fp16()
    learn.fit(1, cbs=at(before_batch=lambda run: setattr(tail, "on", run.seen > 2)))
    assert (list(learn.pins), len(learn.recorder.losses)) == (["2"], 5)


def test_a_large_id_in_a_late_batch_is_not_rounded(device):
    model = CASES["ids as floats"].model()
    twin, ids = copy.deepcopy(model), torch.tensor([[5.0]] * 8 + [[8191.0]] * 8)
    data = batches(ids, torch.zeros(16, 16), 8)
    learn = Learner(DataLoaders(data, data), copy.deepcopy(model), F.mse_loss, device=device).to_fp16()
    assert relative(learn.get_preds()[0], twin(ids).detach()) < 2e-3
    seen = []
    learn = Learner(DataLoaders(data), model, F.mse_loss, device=device).to_fp16()
    learn.fit(1, 0.0, cbs=at(after_batch=lambda run: seen.append(run.pred.detach())))
    assert relative(torch.cat(seen), twin(ids).detach()) < 2e-3


def test_an_overflow_in_a_late_row_of_inference_is_rescued_beside_a_nan_row(device):
    x, model = blobs(64)[0], nn.Sequential(lin(8, 8, 10.0), nn.LayerNorm(8), lin(8, 3))
    x[50], x[60] = torch.arange(8) * 280.0, torch.nan
    expected = model(x).detach()
    learn = Learner(DataLoaders(batches(x, x[:, :3]), batches(x, x[:, :3])), model, F.mse_loss, device=device)
    torch.testing.assert_close(learn.to_fp16().get_preds()[0], expected, atol=1e-2, rtol=0, equal_nan=True)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), ValueError("mine")], ids=repr)
def test_errors_that_are_not_about_precision_reach_the_user_unchanged(error):
    def fail(m, h):
        if m.on and (h.dtype == torch.float16 or isinstance(error, ValueError)):
            raise error
        return h

    message, tail = str(error), Code(fail, on=False)
    learn = learner(scaled_then(tail)).to_fp16()
    with pytest.raises(type(error)) as caught:
        learn.fit(1, cbs=at(before_batch=lambda run: setattr(tail, "on", run.seen > 1)))
    assert (caught.value, str(caught.value), learn.pins) == (error, message, {})


def test_pins_that_do_not_help_are_removed():
    generator = torch.Generator()  # The audit cannot know of it, so its two passes always differ.
    learn = learner(scaled_then(Code(lambda m, h: h + torch.rand(h.shape, generator=generator))), device="cpu")
    learn.to_fp16().fit(1)
    assert learn.pins == {}


def test_a_view_that_channels_last_breaks_costs_only_the_memory_format():
    x, y = torch.randn(8, 3, 6, 6), torch.randint(3, (8,))
    model = Code(lambda m, x: m.b(m.a(x).view(len(x), -1)), a=nn.Conv2d(3, 4, 3), b=nn.Linear(64, 3))
    learn = Learner(DataLoaders([(x, y)] * 2), model).to_fp16(channels_last=True)
    before = exact_state(learn)["a.weight"]
    learn.fit(1)
    assert list(learn.pins) == ["<channels_last>"]
    assert not torch.equal(model.a.weight.cpu(), before.half())


@pytest.mark.parametrize(
    ("selector", "pinned"),
    [("1", ["1"]), (["0"], ["0", "0.0", "0.1", "0.2"]), (nn.Linear, ["0.0", "1"]), (["*.0", "ReLU"], ["0.0", "0.2"])],
)
def test_keep_fp32(selector, pinned):
    learn = learner().to_fp16(keep_fp32=selector, audit=False)
    learn.fit(1)
    assert list(learn.pins) == pinned
    for name in ("0.0", "1"):
        assert learn.model.get_submodule(name).weight.element_size() == (4 if name in pinned else 2)


def test_keep_fp32_refuses_a_name_that_is_not_there():
    learn = learner()
    with pytest.raises(ValueError, match=r"'Lienar'.*nearest names are \['Linear'"):
        learn.to_fp16(keep_fp32=["Lienar"])
    assert learn.precision == "fp32"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("centre", "spread"), [(450_000, 100_000), (2_000, 10)])
def test_regression_on_raw_targets(precision, centre, spread, device):
    x = torch.randn(512, 4)
    dls, model = DataLoaders.from_arrays(x, centre + spread * x[:, 0]), mlp(4, 1, norm=False)
    nn.init.constant_(model[1].bias, centre)
    scores = []
    for each in ("fp32", precision):
        torch.manual_seed(0)
        learn = switch(Learner(dls, copy.deepcopy(model), metrics=rmse, wd=0.0, device=device), each)
        learn.fit_one_cycle(30, spread**0.5 / 30)
        scores.append(learn.validate()["rmse"])
    assert max(scores) < 0.1 * spread
    assert scores[1] < scores[0] + 0.01 * spread
    assert learn.model[0][0].weight.element_size() == 2
    with exact_weights(learn.model):
        expected = learn.model(x[:1].to(device)).item()
    assert learn.predict(x[0])[0] == pytest.approx(expected, abs=0.02 * spread)
