"""A frozen body that arrives in half takes 2 bytes a parameter, at every moment of every verb."""

import copy
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from learnkit import DataLoaders, Learner, load_learner
from learnkit.callbacks import EMA
from learnkit.precision import exact_weights, masters, set_precision
from learnkit.precision.audit.weight_access import widened_on_use
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from tests.helpers import assert_same_bits, at, batches, blobs, relative, switch
from tests.precision.hard_models import Code

WIDTH, DEPTH = 256, 16
BODY = DEPTH * WIDTH**2
HALF = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def net(middle=None, dtype=torch.bfloat16):
    """The first layer is trained too, so that the backward pass goes through the body."""
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    body = nn.Sequential(*layers, middle or nn.Identity()).requires_grad_(False)
    return nn.Sequential(nn.Linear(8, WIDTH), body, nn.Linear(WIDTH, 3)).to(dtype)


def learner(model, **options):
    data = batches(*blobs(16), 8)
    return Learner(DataLoaders(data, data, vocab=["a", "b", "c"]), model, nn.CrossEntropyLoss(), **options)


@contextmanager
def fp32_bytes():
    """The peak of the fp32 storage that ops in the block make."""

    class Count(TorchDispatchMode):
        peak = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for t in tree_leaves(result):
                if isinstance(t, torch.Tensor) and t.dtype == torch.float32 and not t.is_meta:
                    if id(storage := t.untyped_storage()) not in alive:
                        alive[id(storage)] = storage.nbytes()
                        weakref.finalize(storage, alive.pop, id(storage))
                    self.peak = max(self.peak, sum(alive.values()))
            return result

    alive = {}
    with Count() as count:
        yield count


def bytes_held(model):
    """By the parameters and all that learnkit keeps on them."""
    found = [t for p in model.parameters() for t in (p, *tree_leaves(vars(p))) if isinstance(t, torch.Tensor)]
    return sum(t.nbytes for t in found)


def test_the_count_sees_a_model_that_is_widened():
    learn = learner(net())
    with fp32_bytes() as count, exact_weights(learn.model):
        assert count.peak >= 4 * BODY
    assert bytes_held(learn.model) < 2.1 * BODY


@HALF
def test_no_verb_widens_it(precision, device):
    model, fresh, x, sizes = net(), net(), blobs(1)[0][0], []
    body = copy.deepcopy(model[1].state_dict())
    with fp32_bytes() as count:
        learn = switch(learner(model, device=device, cbs=EMA()), precision)
        learn.lr_find(num_it=5, show_plot=False)
        learn.fit(1, cbs=at(after_step=lambda run: sizes.append(bytes_held(model))))
        learn.summary()
        learn.load(learn.save("model"))
        expected = learn.predict(x)[2]
        loaded = load_learner(learn.export(), model=fresh, precision=precision, device=device)
        found = loaded.predict(x)[2]
    assert count.peak < 1.5 * BODY
    assert max(*sizes, bytes_held(model), bytes_held(fresh)) < 2.15 * BODY
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    assert_same_bits(dict(model[1].state_dict()), dict(body))


def test_a_model_in_the_files_precision_stays_in_it():
    file = learner(net()).export()
    assert load_learner(file, model=net()).precision == "bf16"
    loaded = load_learner(file, model=net(dtype=torch.float32), precision="bf16")
    assert bytes_held(loaded.model) < 2.1 * BODY


@HALF
def test_it_trains_as_fp32_does(precision):
    model, grads = net(), []
    twin = copy.deepcopy(model).float()
    learn = switch(learner(model, device="cpu"), precision)
    learn.fit(1, 0.0, cbs=at(before_step=lambda run: grads.append(model[0].weight.grad)))
    x, y = learn.dls.train.first(8)
    F.cross_entropy(twin(x), y).backward()
    assert relative(grads[0], twin[0].weight.grad) < {"fp16": 0.005, "bf16": 0.03}[precision]


def test_the_audit_finds_a_fault_without_widening_it():
    def reads_a_childs_weight(m, h):
        h = F.linear(h.to(m.a.weight.dtype), m.a.weight.T) * 300
        return h / h.square().sum(-1, keepdim=True).sqrt()

    model, x = net(Code(reads_a_childs_weight, a=nn.Linear(WIDTH, WIDTH))), blobs(16)[0] * 10
    expected = copy.deepcopy(model).float()(x).detach()
    with fp32_bytes() as count:
        learn = learner(model, device="cpu").to_fp16()
        found, _ = learn.get_preds(learn.dls.test_dl(x), act=lambda pred: pred)
    assert set(learn.pins) <= {f"1.{DEPTH}", f"1.{DEPTH}.a"}
    assert relative(found, expected) < 0.005
    assert count.peak < 1.5 * BODY


def test_a_fault_that_no_pin_mends_does_not_widen_it():
    calls = iter(range(10**6))
    with fp32_bytes() as count:
        learn = learner(net(Code(lambda m, h: h + next(calls))), device="cpu")
        count.peak = 0
        learn.validate()
    assert learn.pins == {}
    assert count.peak < 1.5 * BODY


@pytest.mark.parametrize(("dtype", "other"), [(torch.bfloat16, "fp16"), (torch.float16, "bf16")])
def test_the_other_half_precision_loses_no_bit(dtype, other):
    model = net(dtype=dtype)
    model[1][0].weight.data[0, :2] = torch.tensor([1e-7, 3e-6])
    before = copy.deepcopy(model.state_dict())
    learn = switch(learner(model), other)
    assert model[1][0].weight.dtype == learn.dtype != dtype
    model[1][0].weight.data[1, 0] = before["1.0.weight"][1, 0] = 0.5
    assert_same_bits(dict(model.state_dict()), dict(before))
    assert_same_bits(dict(learn.to_fp32().model.state_dict()), {name: t.float() for name, t in before.items()})


@pytest.mark.parametrize("how", ["between fits", "in mid-fit"])
def test_a_layer_that_is_unfrozen_gets_a_master(how):
    model = net()
    learn, start = learner(model), model[1][0].weight.float()
    if how == "between fits":
        learn.fit(1)
        model[1][0].requires_grad_()
    learn.fit(2, 1e-6, cbs=at(after_batch=lambda run: model[1][0].requires_grad_()))
    assert (model.state_dict()["1.0.weight"].cpu() != start.cpu()).float().mean() > 0.99
    assert [model.state_dict()[f"1.{i}.weight"].dtype for i in (0, 1)] == [torch.float32, torch.bfloat16]


def test_running_out_of_memory_in_a_switch_leaves_one_precision():
    class RunsOut(TorchDispatchMode):
        widened = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.widened += (kwargs or {}).get("dtype") == torch.float32 and getattr(args[0], "ndim", 0) == 2
            if self.widened == 5:
                self.widened += 1
                raise torch.OutOfMemoryError("out of memory")
            return func(*args, **kwargs or {})

    learn = learner(net())
    before = copy.deepcopy(learn.model.state_dict())
    with pytest.raises(torch.OutOfMemoryError), RunsOut():
        learn.to_fp32()
    assert (learn.precision, {p.dtype for p in learn.model.parameters()}) == ("bf16", {torch.bfloat16})
    assert_same_bits(dict(learn.model.state_dict()), dict(before))
    learn.fit(1)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_audit_reads_a_large_weight_exactly_a_block_at_a_time(precision, monkeypatch):
    monkeypatch.setattr(masters, "_BLOCK", 40)
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30)).bfloat16().requires_grad_(False)
    model[0].weight[17, 3] = model[1].weight[22, 5] = 3e-9  # fp16 rounds these to 0.
    plain, ids = copy.deepcopy(model).float(), torch.arange(30)
    set_precision(model, precision)
    x, same = (torch.eye(8, requires_grad=True) for _ in range(2))
    with weight_mode(model, WeightMode.REFERENCE), widened_on_use(model.parameters()):
        found = model[0](ids), model[1](x)
        found[1][:, 22].sum().backward()
    plain[1](same)[:, 22].sum().backward()
    assert_same_bits((*found, x.grad), (plain[0](ids), plain[1](same), same.grad))
