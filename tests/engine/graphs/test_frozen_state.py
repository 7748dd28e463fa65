"""Whatever a graph would freeze keeps a module eager, or has it captured again."""

import gc
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import timm
import torch
from torch import nn

from learnkit import Callback, DataLoaders, Learner
from tests.engine.graphs.twins import Code, counting, data, net, same_as_eager
from tests.helpers import at, batches

pytestmark = pytest.mark.cuda

EAGER = 3  # The first batches of a phase.
CALLS = [0]


def counted(learn):
    CALLS[0] = 0
    learn.fit(1)


def scaled_by_count(x):
    CALLS[0] += 1
    return x * (1 + CALLS[0] / 100)


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m.forward_head(m.forward_features(x))])
def test_the_users_forward_runs_around_a_replayed_backbone(call):
    backbone = timm.create_model("test_resnet", num_classes=3)
    model = Code(lambda m, x: scaled_by_count(call(m.backbone, x)), backbone=backbone)
    dls = DataLoaders(batches(torch.randn(32, 3, 32, 32), torch.randint(3, (32,)), 4))
    assert same_as_eager(model, counted, dls).replays >= 2 * (8 - EAGER)


class Scaled(nn.Linear):
    def forward(self, x):
        return scaled_by_count(super().forward(x))


@pytest.mark.parametrize("how", ["subclass", "instance", "class", "attribute"])
def test_the_users_code_inside_a_librarys_module(how, monkeypatch):
    first = nn.TransformerEncoderLayer(8, 2, 8)
    if how == "subclass":
        first.linear1 = Scaled(8, 8)
    elif how == "instance":
        first.dropout.forward = scaled_by_count
    elif how == "class":
        monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: scaled_by_count(x))
    else:
        first.activation = scaled_by_count
    assert same_as_eager(nn.Sequential(first, net()), counted).replays >= 2 * (12 - EAGER - 1)


DRAWS = {
    "torch": lambda m: torch.rand(()),
    "python": lambda m: random.random(),
    "numpy": lambda m: np.random.rand(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_on_the_host(draw):
    model = Code(lambda m, x: m.net(x) * (1 + draw(m)), net=net())
    assert same_as_eager(model, cuda_graphs=True).replays == 2 * (12 - EAGER - 2)


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_generator_of_the_modules_own(make):
    model = Code(lambda m, x: m.net(x) * (1 + m.rng.random()), net=net(), rng=make(0))
    assert same_as_eager(model, precision="fp32", cuda_graphs=True).replays == 2 * (12 - EAGER)


def count_calls(m, x):
    m.calls += 1
    return m.net(x) * (1 + m.calls / 100)


def rebind_buffer(m, x):
    m.mean = 0.9 * m.mean + 0.1 * x.mean()
    return m.net(x - m.mean)


def append(m, x):
    m.sizes.append(len(x))
    return m.net(x) * (1 + len(m.sizes) / 100)


@pytest.mark.parametrize("forward", [count_calls, rebind_buffer, append, lambda m, x: m.net(x.mul_(2))])
def test_a_forward_that_writes_python_state_or_its_input(forward):
    model = Code(forward, net=net(), calls=0, sizes=[], mean=nn.Buffer(torch.zeros(())))
    assert same_as_eager(model, dls=data(16), precision="fp32", cuda_graphs=True).replays >= 2 * (16 - EAGER - 5)


def set_p(run):
    run.model[3].p = 0.7


def replace_head(run):
    run.model[4] = nn.Linear(16, 3).cuda()
    run.opt.add_param_group({"params": list(run.model[4].parameters())})


def rebind_statistics(run):
    run.model[1].running_mean = torch.ones(16, device="cuda")


def swap_data(run):
    run.model[0].weight.data = run.model[0].weight.data * 0.5


def replace_weight(run):
    run.model[4].bias = nn.Parameter(torch.ones(3, device="cuda"))


EDITS = [set_p, replace_head, rebind_statistics, swap_data, replace_weight]
EDITS += [lambda run: run.model[1].eval(), lambda run: run.model[0].requires_grad_(False), lambda run: run.model.eval()]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_callback_edits_the_model_in_mid_epoch(edit, precision):
    def work(learn):
        learn.fit(1, cbs=at(before_batch=lambda run: run.iter == 6 and edit(run)))

    counts = same_as_eager(net(), work, precision=precision)
    assert counts.captures == 4 and counts.replays >= 2 * (12 - EAGER - 3)


class Decorated(Callback):
    @torch.no_grad()
    def before_batch(self, run):
        run.model[3].p = 0.2 if run.iter < 6 else 0.7


def test_a_decorator_does_not_make_a_callback_a_librarys():
    assert same_as_eager(net(), lambda learn: learn.fit(1, cbs=Decorated)).captures == 4


@pytest.mark.parametrize("event", ["after_epoch", "before_train"])
def test_an_edit_between_epochs(event):
    def work(learn):
        learn.fit(2, cbs=at(**{event: lambda run: setattr(run.model[3], "p", 0.1 + run.seen / 20)}))

    assert same_as_eager(net(), work, data(6)).captures == 4


@pytest.mark.parametrize("p, captures", [(lambda run: run.iter / 50, 0), (lambda run: float("0.25"), 2)])
def test_a_schedule_on_an_attribute(p, captures):
    def work(learn):
        learn.fit(1, cbs=at(before_batch=lambda run: setattr(run.model[3], "p", p(run))))

    assert same_as_eager(net(), work).captures == captures


def test_the_loss_function_edits_the_model():
    def work(learn):
        calls = []

        def loss(pred, y):
            calls.append(None)
            learn.model[3].p = 0.2 if len(calls) < 7 else 0.7
            return nn.functional.cross_entropy(pred, y)

        learn.loss_func = loss
        learn.fit(1)

    assert same_as_eager(net(), work, precision="fp32").captures == 4


@dataclass
class Config:
    scales: dict


@pytest.mark.parametrize("kind", [float, torch.tensor, np.array])
def test_a_number_deep_in_a_config_is_edited(kind):
    def edit(run):
        if run.iter == 6:
            run.model.config.scales["out"] *= 3

    model = Code(lambda m, x: m.net(x) * float(m.config.scales["out"]), net=net(), config=Config({"out": kind(1.0)}))
    counts = same_as_eager(model, lambda learn: learn.fit(1, cbs=at(before_batch=edit)), cuda_graphs=True)
    assert counts.captures == 4


def test_the_users_forward_sets_a_childs_mode():
    def forward(m, x):
        CALLS[0] += 1
        return m.net.train(CALLS[0] < 7)(x)

    assert same_as_eager(Code(forward, net=net()), counted, precision="fp32").captures == 4


HOOKS = {
    "forward": lambda m, log: m[2].register_forward_hook(lambda m, x, y: log(y) or y * 2),
    "pre": lambda m, log: m.register_forward_pre_hook(lambda m, x: log(x[0])),
    "backward": lambda m, log: m[4].register_full_backward_hook(lambda m, x, y: log(y[0])),
    "global": lambda m, log: nn.modules.module.register_module_forward_hook(lambda m, x, y: log(y)),
}


@pytest.mark.parametrize("add", HOOKS.values(), ids=HOOKS)
@pytest.mark.parametrize("first, last, replayed", [(5, 8, 24 - EAGER - 3), (0, 8, 12 - EAGER)])
def test_a_hook_is_added_and_later_removed(first, last, replayed, add):
    def work(learn):
        seen, handles = [], []

        def switch_hook(run):
            if run.seen == first:
                handles.append(add(run.model, lambda t: seen.append(t.detach().clone())))
            elif run.seen == last:
                handles.pop().remove()

        learn.fit(2, cbs=at(before_batch=switch_hook))
        assert len(seen) >= last - first
        return seen

    assert same_as_eager(net(), work).replays >= 2 * (replayed - 2)


def test_a_gradient_hook_needs_no_eager_call():
    def work(learn):
        learn.model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        learn.fit(1)

    assert same_as_eager(net(), work).replays == 2 * (12 - EAGER)


REFUSED = {
    "item": lambda x: x * (1 + x.abs().max().item()),
    "mask": lambda x: x + x[x > 0].mean(),
    "copy": lambda x: x + torch.arange(8.0).to(x.device),
}


@pytest.mark.parametrize("code", REFUSED.values(), ids=REFUSED)
def test_a_capture_that_fails_costs_one_eager_batch(code):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        counts = same_as_eager(Code(lambda m, x: code(m.net(x))[:, :3], net=net(out=8)), cuda_graphs=True)
    assert counts.captures == 1 + 2 and counts.replays == 2 * (12 - 1 - 2 * EAGER)
    assert torch.cuda.get_sync_debug_mode() == 0


class Timed(Code):
    def forward(self, x):
        torch.cuda.synchronize()
        return self.net(x)


def test_a_forward_that_waits_for_the_device_is_not_captured():
    counts = same_as_eager(Timed(None, net=net()), cuda_graphs=True)
    assert counts.captures == 2 and "waits for the device" in repr(counts.learn.summary())


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("cuda_graphs", [None, True])
def test_torchscript_stays_eager_and_the_rest_is_replayed(cuda_graphs):
    def work(learn):
        learn.model[0] = torch.jit.script(learn.model[0])  # A deep copy of a scripted module cannot be trained.
        learn.fit(1)

    assert same_as_eager(nn.Sequential(Listed(), net()), work, precision="fp32", cuda_graphs=cuda_graphs).captures == 2


def test_a_librarys_own_read():
    first = net(out=8)
    first[1].momentum = None
    assert same_as_eager(nn.Sequential(first, net())).replays == 2 * (12 - 1 - 2 * EAGER)


def test_a_trained_tensor_that_is_not_a_parameter():
    def work(learn):
        bias = learn.model.held["bias"] = torch.zeros(3, device="cuda", requires_grad=True)
        learn.fit(1)
        return bias.grad

    model = Code(lambda m, x: m.net(x) + m.held["bias"], net=net(), held={})
    assert same_as_eager(model, work, precision="fp32", cuda_graphs=True).replays == 2 * (12 - 1 - 2 * EAGER)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_ctrl_c_in_a_capture(where):
    def interrupt(_=None):
        if torch.cuda.is_current_stream_capturing() and not CALLS[0]:
            CALLS[0] = 1
            raise KeyboardInterrupt

    def forward(m, x):
        out = m.net(x)
        interrupt() if where == "forward" else out.register_hook(interrupt)
        return out

    def work(learn):
        CALLS[0], params = 0, list(learn.model.parameters())
        stop = at(before_batch=lambda run: run.iter == EAGER and learn.cuda_graphs is False and interrupted())
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=stop)
        assert not torch.cuda.is_current_stream_capturing() and not torch.cuda.get_sync_debug_mode() and gc.isenabled()
        assert all(a is b for a, b in zip(params, learn.model.parameters(), strict=True))
        learn.fit(1)

    def interrupted():
        raise KeyboardInterrupt

    assert same_as_eager(Code(forward, net=net()), work, cuda_graphs=True).replays == 2 * (12 - EAGER)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.layer(x).tanh()


@pytest.mark.parametrize("vouched, n", [(None, 0), (True, 1), ("a", 1), ("[ab]", 2), (Block, 2), (["b"], 1)])
def test_vouching_for_modules(vouched, n):
    model = Code(lambda m, x: m.b(m.a(x))[:, :3], a=Block(), b=Block())
    assert same_as_eager(model, cuda_graphs=vouched).replays == n * 2 * (12 - EAGER)


def test_a_wrong_name_is_refused():
    with pytest.raises(ValueError, match="cuda_graphs names 'haed'"):
        Learner(data(), Code(None, head=net()), cuda_graphs="haed")


def test_the_model_is_left_as_it_was():
    learn = Learner(data(), net().eval(), device="cuda").to_fp16()
    before = [dict(vars(m)) for m in learn.model.modules()]
    with counting() as counts:
        learn.fit(1)
    assert counts.replays and before == [vars(m) for m in learn.model.modules()]
