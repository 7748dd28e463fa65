"""Faults that a check of the first rows of a batch would miss, and pins that the audit must not make."""

import copy
import queue
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import timm.utils
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, stack_module_state, vmap
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from learnkit import DataLoaders, Learner, rmse
from learnkit.precision import MixedTraining, pins_of, set_precision
from tests.helpers import assert_same_bits, at, batches, blobs, learner, needs_real_kernels, relative, switch
from tests.precision.hard_models import Code, lin

HALF = pytest.mark.parametrize("precision", ["fp16", "bf16"])
TOLERANCE = {"fp16": 0.005, "bf16": 0.04}


def unit_length(eps=0.0):
    """Its sum of squares leaves fp16's range for large and for small rows, and the result stays finite."""
    normalize = Code(lambda m, h: h / ((h * h).sum(1, keepdim=True).to(h.dtype).sqrt() + eps))
    return nn.Sequential(nn.Linear(8, 32, bias=False), normalize, nn.Linear(32, 3))


# Rows that are unlike the first ones.


@pytest.mark.parametrize("odd", [slice(11, 12), slice(70, None), slice(90, 91)], ids=["first batch", "later", "one"])
@pytest.mark.parametrize(("factor", "eps"), [(100, 0), (1e-4, 1e-7)], ids=["larger", "smaller"])
@pytest.mark.parametrize("independent_rows", [False, True], ids=["whole batches", "independent rows"])
def test_rows_of_another_size_are_right_wherever_they_come(odd, factor, eps, independent_rows, device):
    (x, _), model = blobs(), unit_length(eps)
    x[odd] *= factor
    truth = model(x).softmax(1)
    learn = Learner(DataLoaders.from_arrays(*blobs(), bs=16), model, device=device, independent_rows=independent_rows)
    found, _ = learn.to_fp16().get_preds(learn.dls.test_dl(x))
    assert (found - truth).abs().max() < 0.002


def test_inputs_that_grow_little_by_little_are_right_too():
    model, x = unit_length(), torch.ones(8)
    twin, learn = copy.deepcopy(model), Learner(DataLoaders.from_arrays(*blobs()), model, device="cpu").to_fp16()
    for size in 1.15 ** torch.arange(45):
        assert relative(learn.predict(x * size)[2], twin(x[None] * size).softmax(1)[0]) < 0.005


def test_a_training_batch_of_larger_rows_is_audited(device):
    data, model = batches(*blobs()), unit_length()
    data[3] = data[3][0] * 100, data[3][1]
    losses = []
    for precision in ("fp32", "fp16"):
        learn = Learner(DataLoaders(data), copy.deepcopy(model), opt_func=torch.optim.SGD, device=device)
        switch(learn, precision).fit(1, 0.1)
        losses.append(learn.recorder.losses)
    assert losses[1] == pytest.approx(losses[0], rel=0.003)
    assert list(learn.pins) == ["1"]


def test_a_bad_first_request_does_not_use_up_the_audit():
    model, x = unit_length(), torch.ones(1, 8) * 200
    truth = model(x)
    set_precision(model, "fp16")
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 5) * 200)
    assert relative(model(x), truth) < 0.005


# What `forward` keeps.


class Codebook(nn.Module):
    """Codes that follow the mean of their rows. `kept` says how it writes to its sums."""

    def __init__(self, kept):
        super().__init__()
        self.kept, self.layer = kept, lin(8, 4, 1.0)
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        if kept == "attribute":
            self.sums = torch.zeros(2, 4)
        else:
            self.register_buffer("sums", torch.zeros(2, 4))

    def forward(self, x):
        h = self.layer(x)
        total = F.one_hot((x[:, 0] > 1).long(), 2).to(h).T @ h.detach()
        if self.kept == "data":
            self.sums.data.mul_(0.9).add_(total, alpha=0.1)
        else:
            self.sums = 0.9 * self.sums.to(x.device) + 0.1 * total
        return h / 1000


@pytest.mark.parametrize("kept", ["buffer", "data", "attribute"])
def test_a_sum_that_overflows_on_its_way_into_the_models_state_is_pinned(kept, device):
    data = [(torch.rand(256, 8) * 100, torch.randint(4, (256,))) for _ in range(4)]
    sums = []
    for precision in ("fp32", "fp16"):
        learn = switch(Learner(DataLoaders(data), Codebook(kept), F.cross_entropy, device=device), precision)
        learn.fit(1)
        sums.append(learn.model.sums)
    assert relative(sums[1], sums[0]) < 0.005
    assert (list(learn.pins), learn.recorder.skipped) == ([""], [])


def test_state_that_is_finite_but_wrong_is_pinned():
    def track(m, h):
        m.variance = (h * h).mean(0).detach() - h.mean(0).detach() * h.mean(0).detach()
        return h

    model = nn.Sequential(nn.Linear(8, 3), Code(lambda m, h: h + 100), Code(track))
    truth, half = (switch(learner(copy.deepcopy(model), splitter=None), p) for p in ("fp32", "fp16"))
    truth.validate(), half.validate()
    assert relative(half.model[2].variance, truth.model[2].variance) < 0.1


def test_state_that_is_infinite_in_fp32_too_costs_no_pin_and_no_batch():
    def track(m, h):
        m.scores = h.detach().masked_fill(h < 0, -torch.inf)
        return h

    learn = learner(nn.Sequential(nn.Linear(8, 3), Code(track)), splitter=None).to_fp16()
    learn.fit(1)
    assert (learn.pins, learn.recorder.skipped) == ({}, [])


# Calls by hand.


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("first", [None, 1.0, 7000.0])
def test_a_call_by_hand_with_outputs_past_fp16s_range(mode, first, device):
    learn = learner(nn.Sequential(lin(8, 8, 0.125), lin(8, 3, 1.0)), device=device).to_fp16()
    with mode():
        if first:
            learn.model(torch.full((2, 8), first, device=device))
        found = learn.model(input=torch.full((2, 8), 8750.0, device=device))
    assert found.flatten().tolist() == pytest.approx([70_000] * 6, rel=1e-3)


def test_a_call_by_hand_is_audited_under_the_users_own_autocast_but_not_with_the_audit_off():
    model, x = unit_length(), torch.ones(2, 8) * 200
    truth = model(x)
    learn, unaudited = learner(copy.deepcopy(model)).to_fp16(), learner(model).to_fp16(audit=False)
    with torch.autocast("cpu", torch.float16):
        assert relative(learn.model(x), truth) < 0.005
    assert relative(unaudited.model(x), truth) > 0.1


def test_the_audit_of_a_call_by_hand_leaves_its_arguments_alone():
    class Cache:
        def __init__(self):
            self.rows = []

    def forward(m, x, cache, notes):
        cache.rows.append(x)
        notes["calls"] = notes.get("calls", 0) + 1
        return m.net(torch.cat(cache.rows))

    model, cache, notes, x = Code(forward, net=unit_length()), Cache(), {}, torch.ones(1, 8) * 200
    truth = model.net(x)
    set_precision(model, "fp16")
    assert relative(model(x, cache, notes), truth) < 0.005
    assert (len(cache.rows), notes) == (1, {"calls": 1})


@HALF
@pytest.mark.parametrize("spectral_norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_trains_by_hand(spectral_norm, precision):
    def train(half):
        torch.manual_seed(0)
        model = nn.Sequential(spectral_norm(nn.Linear(8, 16)), nn.Tanh(), nn.Linear(16, 3))
        set_precision(model, half)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in batches(*blobs()):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            opt.zero_grad()
        return model(x)

    assert relative(train(precision), train("fp32")) < TOLERANCE[precision]


def test_a_loop_under_mixed_training_is_audited_without_being_asked():
    model = unit_length()
    MixedTraining(model, torch.optim.SGD(model.parameters()))
    model(torch.ones(2, 8) * 200)
    assert list(pins_of(model)) == ["1"]


# Targets of a narrow spread.


@HALF
@pytest.mark.parametrize(("centre", "spread"), [(1, 0.002), (7.4, 0.05)])
def test_a_regression_on_narrow_targets_is_as_good_as_in_fp32(centre, spread, precision):
    x = torch.randn(1500, 4)
    y = centre + spread * (0.95 * x[:, 0] + 0.3 * torch.randn(1500))

    def error(precision):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        learn = switch(Learner(DataLoaders.from_arrays(x, y), model, wd=0, metrics=rmse, device="cpu"), precision)
        learn.fit_one_cycle(20, 0.3)
        return learn.validate()["rmse"]

    assert error(precision) < 1.05 * error("fp32") < spread


# The fused path of torch's transformer.


@HALF
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(16)], ids=["plain", "final norm"])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_transformer_encoder_gives_what_it_gives_in_fp32(padding, norm, precision, device):
    if padding == "right":
        needs_real_kernels(device)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, copy.deepcopy(norm))
    if norm is not None:
        nn.init.normal_(encoder.norm.bias)

    def pooled(m, x, padded):
        return m.encoder(x, src_key_padding_mask=padded).sum(1) / (~padded).sum(1, keepdim=True)

    x, padded = torch.randn(40, 6, 16), torch.arange(6) >= torch.randint(1, 7, (40, 1))
    dls = DataLoaders([(x, padded if padding == "right" else padded.flip(1), torch.randn(40, 16))])
    learn = Learner(dls, Code(pooled, encoder=encoder), F.mse_loss, device=device)
    truth = learn.get_preds(learn.dls.train)[0]
    assert relative(switch(learn, precision).get_preds(learn.dls.train)[0], truth) < TOLERANCE[precision]
    assert learn.pins == {}


# torch.func.

TRANSFORMS = {
    "vmap": lambda net, x: vmap(net)(x),
    "jacobian": lambda net, x: vmap(jacrev(net))(x).sum(2),
    "forward mode": lambda net, x: torch.func.jvp(net, (x,), (torch.ones_like(x),))[1],
    "hessian": lambda net, x: vmap(torch.func.hessian(net))(x).sum((2, 3)),
}


@HALF
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_a_function_transform_inside_forward(transform, precision):
    model = Code(lambda m, x: transform(m.net, x), net=nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))
    truth, half = (switch(learner(copy.deepcopy(model), splitter=None), p) for p in ("fp32", precision))
    for learn in (truth, half):
        torch.manual_seed(0)
        learn.fit(1)
    assert half.recorder.losses == pytest.approx(truth.recorder.losses, rel=TOLERANCE[precision])
    assert half.validate() == pytest.approx(truth.validate(), rel=TOLERANCE[precision])
    assert half.pins == {}


def test_a_fault_inside_vmap_is_pinned():
    model, x = Code(lambda m, x: vmap(m.net)(x[:, None])[:, 0], net=unit_length()), torch.ones(2, 8) * 200
    truth = model(x)
    assert relative(learner(model, splitter=None).to_fp16().model(x), truth) < 0.005


@HALF
def test_an_ensemble_and_gradients_for_each_row_through_functional_call(precision):
    def results(models):
        base, (x, y) = copy.deepcopy(models[0]).to("meta"), blobs(5)
        state = stack_module_state(models)

        def loss(params, row, label):
            return F.cross_entropy(functional_call(models[0], params, row[None]), label[None])

        params = {name: p.detach() for name, p in models[0].named_parameters()}
        each = vmap(grad(loss), (None, 0, 0))(params, x, y)["1.weight"]
        other = functional_call(base, dict(models[1].named_parameters()), x)
        return vmap(lambda *parts: functional_call(base, parts, x))(*state), each, other

    models = [nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 3)) for _ in range(3)]
    truths = results(models)
    for model in models:
        set_precision(model, precision)
    for found, truth in zip(results(models), truths, strict=True):
        assert relative(found, truth) < TOLERANCE[precision]


@HALF
def test_lbfgs_solves_a_differential_equation_as_in_fp32(precision, capsys):
    def residual(m, t):
        with torch.enable_grad():
            u = m.net(t := t.detach().requires_grad_())
            slope = torch.autograd.grad(u.sum(), t, create_graph=True)[0]
        return slope + u, m.net(t[:1] * 0) - 1

    def loss(precision):
        torch.manual_seed(0)
        model = Code(residual, net=nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)))
        dls = DataLoaders([(torch.linspace(0, 2, 32)[:, None], torch.zeros(32))])
        opt_func = partial(torch.optim.LBFGS, lr=1, line_search_fn="strong_wolfe")
        learn = Learner(dls, model, lambda pred, y: sum(t.square().mean() for t in pred), opt_func, device="cpu")
        switch(learn, precision).fit(4)
        return learn.recorder.losses[-1]

    assert loss(precision) == loss("fp32") < 1e-3
    assert capsys.readouterr().out.count("in fp32, because LBFGS") == 1


# Terms that callbacks add to the loss.


def gradient_penalty(weight):
    def penalize(run):
        if run.training:
            x = run.xb[0].clone().requires_grad_()
            slope = torch.autograd.grad(run.model(x).sum(), x, create_graph=True)[0]
            run.loss = run.loss + weight * (slope.norm(dim=1) - 1).square().mean()

    return penalize


def scaled_loss(factor):
    return lambda run: setattr(run, "loss", run.loss * factor)


@pytest.mark.parametrize(
    ("after_loss", "lr"),
    [(gradient_penalty(10), 1e-3), (gradient_penalty(1e4), 1e-6), (scaled_loss(1e6), 1e-7), (scaled_loss(1e-9), 1e8)],
    ids=["penalty", "large penalty", "large loss", "small loss"],
)
def test_the_loss_scale_suits_what_callbacks_make_of_the_loss(after_loss, lr, device):
    model, changes = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)), []
    for precision in ("fp32", "fp16"):
        learn = Learner(DataLoaders(batches(*blobs())), copy.deepcopy(model), opt_func=torch.optim.SGD, device=device)
        switch(learn, precision).fit(20, lr, cbs=at(after_loss=after_loss))  # Past the audit at batch 100.
        changes.append(learn.model.state_dict()["0.weight"].cpu() - model[0].weight)
    assert learn.recorder.skipped == []
    assert relative(changes[1], changes[0]) < 0.005


# The user's hooks.

ROWS = 0


def count_in_a_global(module, args, output):
    global ROWS
    ROWS += len(output)


class Collector:
    def __init__(self):
        self.by_module, self.total, self.array = defaultdict(list), torch.zeros(()), np.zeros(1)

    def __call__(self, module, args, output):
        self.by_module[module] += list(output)

    def add(self, module, args, output):
        self.total += len(output)
        self.array += len(output)


def test_hooks_collect_each_item_once(device):
    learn = Learner(DataLoaders.from_arrays(*blobs(), bs=16), unit_length(), device=device).to_fp16()
    layer, features, given, collector, count, start = learn.model[0], [], [], Collector(), 0, ROWS

    def count_in_a_closure(module, args):
        nonlocal count
        count += len(args[0])

    layer.register_forward_pre_hook(count_in_a_closure)
    learn.model.register_forward_hook(lambda module, args, output: features.append(output))
    for hook in (count_in_a_global, collector, collector.add, partial(lambda to, m, a, out: to.extend(out), given)):
        layer.register_forward_hook(hook)
    x, _ = blobs(30)
    x[20:] *= 100
    learn.get_preds(learn.dls.test_dl(x))
    assert list(learn.pins) == ["1"]
    counts = len(torch.cat(features)), len(given), len(collector.by_module[layer]), count, ROWS - start
    assert (*counts, collector.total, collector.array) == (30,) * 7


def in_a_class_attribute():
    class Store:
        items = []  # noqa: RUF012

    return lambda module, args, output: Store.items.extend(output), lambda: len(Store.items)


def in_an_inherited_counter():
    class Base:
        rows = 0

        @classmethod
        def add(cls, output):
            cls.rows += len(output)

    class Counter(Base):
        def __call__(self, module, args, output):
            self.add(output)

    return Counter(), lambda: Counter.rows


def down_a_long_path():
    a = SimpleNamespace(b=SimpleNamespace(c={"d": [SimpleNamespace(e=SimpleNamespace(items=[]))]}))
    return lambda module, args, output: a.b.c["d"][0].e.items.extend(output), lambda: len(a.b.c["d"][0].e.items)


def behind_a_property_and_slots():
    @dataclass(slots=True)
    class Totals:
        rows: int = 0

    @dataclass
    class Stats:
        _totals: Totals = field(default_factory=Totals)

        @property
        def totals(self):
            return self._totals

    def hook(module, args, output):
        stats.totals.rows += len(output)

    stats = Stats()
    return torch.no_grad()(hook), lambda: stats.totals.rows


def in_a_python_module():
    config = ModuleType("config")
    config.items = deque()
    return lambda module, args, output: config.items.extend(output), lambda: len(config.items)


def through_a_bound_method():
    extend = (items := []).extend
    return lambda module, args, output: extend(output), lambda: len(items)


def in_a_librarys_object():
    meters = SimpleNamespace(first=timm.utils.AverageMeter())
    return lambda module, args, output: meters.first.update(1.0, len(output)), lambda: meters.first.count


def in_a_module_outside_the_model():
    outside = Code(None, {"rows": torch.zeros(())})

    def hook(module, args, output):
        outside.rows += len(output)

    return hook, lambda: outside.rows


@pytest.mark.parametrize(
    "collect",
    [
        in_a_class_attribute,
        in_an_inherited_counter,
        down_a_long_path,
        behind_a_property_and_slots,
        in_a_python_module,
        through_a_bound_method,
        in_a_librarys_object,
        in_a_module_outside_the_model,
    ],
)
def test_a_hook_collects_each_item_once_wherever_it_keeps_them(collect):
    learn, (hook, count) = learner().to_fp16(), collect()
    learn.model[1].register_forward_hook(hook)
    learn.get_preds(learn.dls.test_dl(blobs(51)[0]))
    assert count() == 51


def test_backward_hooks_see_each_training_batch_once():
    learn, sizes = learner().to_fp16(), []
    learn.model[1].register_full_backward_hook(lambda module, at_input, at_output: sizes.append(len(at_output[0])))
    learn.fit(1)
    assert sizes == [16, 16, 16, 16, 13]


def test_a_hook_that_is_part_of_the_model_is_audited_with_it():
    kept, x = {}, torch.ones(2, 8)
    model = Code(lambda m, x: m.net[1:](m.net[0](x) * 0 + kept["h"]), net=unit_length())
    model.net[0].register_forward_hook(lambda module, args, output: kept.update(h=output * 200))
    truth = model(x)
    set_precision(model, "fp16")
    assert relative(model(x), truth) < 0.005


def test_what_a_hook_hands_to_another_thread_is_not_undone():
    learn, outbox = learner().to_fp16(), queue.Queue()
    learn.model.register_forward_hook(lambda module, args, output: outbox.put(1))
    learn.predict(torch.ones(8))
    assert outbox.qsize() == outbox.unfinished_tasks


# No needless pin.


def detector(boxes):
    def forward(m, x):
        h = m.body(x)
        return boxes(m.boxes(h)), m.classes(h)

    return Code(forward, body=nn.Linear(8, 16), boxes=nn.Linear(16, 4), classes=nn.Linear(16, 3))


@HALF
@pytest.mark.parametrize(
    ("boxes", "pins"),
    [(lambda raw: raw.relu() * 10, ["boxes"]), (lambda raw: raw + torch.full((4,), 22.0), [])],
    ids=["absolute", "from anchors"],
)
def test_a_detectors_box_layer_is_pinned_only_if_it_predicts_absolute_boxes(boxes, pins, precision):
    x, labels = blobs()
    targets = {"boxes": 22 + torch.randn(96, 4) / 2, "labels": labels}

    def loss(pred, y):
        return F.l1_loss(pred[0], y["boxes"]) + F.cross_entropy(pred[1], y["labels"])

    learn = switch(Learner(DataLoaders([(x, targets)]), detector(boxes), loss, device="cpu"), precision)
    learn.fit(1)
    assert list(learn.pins) == pins


@HALF
def test_a_branch_that_a_callback_switches_on_is_audited_before_its_first_step(precision, device):
    def trained(precision):
        torch.manual_seed(0)
        model = Code(lambda m, x: m.out(m.first(x) + 5000 - 5000 if m.on else m.first(x)), first=nn.Linear(8, 8))
        model.out, model.on, x = nn.Linear(8, 2), False, torch.randn(128, 8)
        data = list(zip(x.split(16), (x[:, 0] > 0).long().split(16), strict=True))
        learn = switch(Learner(DataLoaders(data), model, nn.CrossEntropyLoss(), device=device), precision)
        learn.fit(3, 1e-2, cbs=at(before_epoch=lambda run: setattr(model, "on", run.epoch > 0)))
        return torch.tensor(learn.recorder.losses), list(learn.pins)

    (found, pins), (truth, _) = trained(precision), trained("fp32")
    assert pins == [""] and relative(found, truth) < 0.01


def test_dropout_in_a_checkpointed_block_causes_no_pin(device):
    block = nn.Sequential(lin(), nn.Dropout(0.5), lin())
    model = Code(lambda m, x: m.b(checkpoint(m.block, m.a(x), use_reentrant=False)), a=lin(), block=block, b=lin())
    learn = Learner(DataLoaders([(torch.randn(16, 16), torch.randn(16, 16))]), model, F.mse_loss, device=device)
    learn.to_fp16().fit(1)
    assert learn.pins == {}


# Positions that an attention mask hides every key from.


@pytest.fixture
def other_kernel_in_half(monkeypatch):
    """A GPU has different attention kernels for half and fp32, and they fill such positions differently."""
    real = F.scaled_dot_product_attention

    def attention(q, k, v, attn_mask=None, **options):
        out = real(q, k, v, attn_mask=attn_mask, **options)
        if out.dtype == torch.float32 or attn_mask is None or attn_mask.is_floating_point():
            return out
        return out + ~attn_mask.any(-1, keepdim=True) * v.mean().detach().exp().to(out.dtype)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)


def left_padded(as_mask=lambda allowed: allowed, pool=lambda h, real: h):
    def attend(m, h, real):
        q, k, v = m.qkv(h)[:, None].chunk(3, -1)
        allowed = torch.ones(6, 6, dtype=torch.bool, device=h.device).tril() & real[:, None, None]
        return m.out(F.scaled_dot_product_attention(q, k, v, attn_mask=as_mask(allowed))[:, 0])

    def forward(m, x, real):
        return pool(m.head(x + m.attention(x, real)), real)

    model = Code(forward, attention=Code(attend, qkv=lin(8, 24), out=lin(8, 8)), head=lin(8, 3))
    return model, torch.randn(8, 6, 8), torch.arange(6) >= torch.arange(8)[:, None] % 5


MASKS = {
    "bool": lambda allowed: allowed,
    "finfo": lambda allowed: ~allowed * torch.finfo(torch.float32).min,
    "-1e9": lambda allowed: ~allowed * -1e9,
}


@pytest.mark.parametrize("as_mask", MASKS.values(), ids=MASKS)
def test_padded_positions_cause_no_pin(as_mask, other_kernel_in_half, device):
    def loss(pred, real):
        return pred[real.bool()].square().mean()

    model, x, real = left_padded(as_mask)
    truth, data = model(x, real), [(x, real, real)]
    learn = Learner(DataLoaders(data, data), model, loss, device=device).to_fp16()
    assert relative(learn.get_preds(act=lambda pred: pred)[0][real], truth[real]) < 0.005
    learn.fit(1)
    assert learn.pins == {}


@pytest.mark.parametrize("as_mask", MASKS.values(), ids=MASKS)
def test_padded_positions_that_reach_the_result_are_as_in_fp32(as_mask, other_kernel_in_half):
    model, x, real = left_padded(as_mask, pool=lambda h, real: h.mean(1))
    truth = model(x, real)
    set_precision(model, "fp16")
    assert relative(model(x, real), truth) < 0.005


def test_a_fault_beside_padded_positions_is_pinned_alone(other_kernel_in_half):
    model, x, real = left_padded()
    model.head = nn.Sequential(model.head, Code(lambda m, h: h + 5000 - 5000))
    set_precision(model, "fp16")
    model(x, real)
    assert list(pins_of(model)) == ["head.1"]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_mistral_with_a_sliding_window_generates_for_left_padded_prompts_with_no_pin(other_kernel_in_half, device):
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, sliding_window=4, pad_token_id=0)
    model = MistralForCausalLM(config).to(device).eval()
    model.gradient_checkpointing_enable()
    mask = (torch.arange(8) >= torch.tensor([[0], [5], [3]])).long().to(device)
    prompts = {"input_ids": torch.randint(3, 50, (3, 8)).to(device) * mask, "attention_mask": mask}
    truth = model(**prompts).logits
    set_precision(model, "fp16")
    assert relative(model(**prompts).logits[mask > 0], truth[mask > 0]) < 0.005
    assert model.generate(**prompts, max_new_tokens=1)[:, -1].equal(truth[:, -1].argmax(1))
    assert (config._attn_implementation, pins_of(model)) == ("sdpa", {})


# Weights that are rearranged by their first call.


@pytest.mark.parametrize("double_quantized", [False, True])
def test_4_bit_layers_that_repack_in_eval_mode_give_what_they_do_without_the_audit(double_quantized):
    """bitsandbytes does that on a CPU with AVX-512 bf16, and records it in an object that the weight holds."""
    from bitsandbytes.nn import Linear4bit

    def predictions(audit):
        torch.manual_seed(0)
        layer = Linear4bit(64, 64, bias=False, quant_type="nf4", compress_statistics=double_quantized).to("cpu")
        data = [(torch.randn(8, 64), torch.zeros(8, 3))] * 2
        learn = Learner(DataLoaders(data, data), nn.Sequential(layer, lin(64, 3)), F.mse_loss, device="cpu")
        return learn.to_fp16(audit=audit).get_preds()[0], layer.weight.data, learn.pins

    assert_same_bits(predictions(audit=True), predictions(audit=False))


def test_what_a_weight_records_about_its_layout_is_restored_with_its_bytes():
    class Packed(nn.Parameter):
        pass

    def forward(m, x):
        if not m.codes.layout_state.flipped:
            m.codes.data, m.codes.layout_state.flipped = m.codes.flip(0), True
        return x * m.codes

    model = Code(forward, codes=Packed(torch.arange(4, dtype=torch.uint8), requires_grad=False))
    model.codes.layout_state = SimpleNamespace(flipped=False)
    set_precision(model, "fp16")
    assert model(torch.ones(1, 4)).tolist() == [[3, 2, 1, 0]]
