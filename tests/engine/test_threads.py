"""One learner serves any number of threads, and threads that do something else notice nothing of it."""

import copy
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learnkit import DataLoaders, Learner, accuracy, load_learner
from learnkit.callbacks import EMA
from tests.helpers import assert_same_bits, at, blobs, exact_state, learner, switch
from tests.precision.hard_models import Code

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
TIMEOUT = 30  # Only a test that fails waits for this.
X, Y = blobs(24, seed=1)


@pytest.fixture(autouse=True)
def _switch_threads_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def net():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))


def trained(precision, **options):
    torch.manual_seed(0)
    learn = switch(learner(net(), splitter=None, metrics=accuracy, device="cpu", **options), precision)
    learn.fit(1, 0.02)
    return learn


def loaded(precision, model=None):
    learn = trained("fp32") if model is None else learner(model, splitter=None, device="cpu")
    file = learn.export("served.safetensors")
    return load_learner(file, copy.deepcopy(learn.model), precision=precision, metrics=accuracy)


def in_train_mode(precision):
    learn = trained(precision)
    learn.model.train()
    return learn


def call(learn, i):
    if i % 10 == 0:
        return learn.validate(learn.dls.test_dl((X, Y), with_labels=True, bs=8))
    if i % 10 == 1:
        return learn.get_preds(learn.dls.test_dl(X, bs=8))[0]
    return learn.predict(X[i % 20])[2]


@PRECISIONS
@pytest.mark.parametrize(
    "make", [loaded, in_train_mode, lambda p: trained(p, cbs=EMA(0.9))], ids=["loaded", "train mode", "EMA"]
)
def test_eight_threads_from_a_cold_start_get_one_threads_answers(make, precision):
    alone, learn = make(precision), make(precision)
    expected = [call(alone, i) for i in range(20)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda i: call(learn, i), range(1000)))
    assert_same_bits(found, expected * 50)
    assert_same_bits(exact_state(learn), exact_state(alone))
    assert_same_bits(call(learn, 2), expected[2])
    assert [m.training for m in learn.model.modules()] == [m.training for m in alone.model.modules()]
    assert (learn.precision, learn.pins, len(learn.cbs)) == (precision, {}, len(alone.cbs))


@pytest.mark.parametrize("by_hand", [False, True])
def test_threads_that_need_a_pin_in_mid_service_all_get_right_answers(by_hand):
    normalize = Code(lambda m, h: h / (h * h).sum(1, keepdim=True).sqrt())
    model = nn.Sequential(nn.Linear(8, 32, bias=False), normalize, nn.Linear(32, 3))
    rows = torch.cat([X, X * 100, X])
    truth = model(rows).softmax(1)
    learn = Learner(DataLoaders.from_arrays(X, Y), model.eval(), device="cpu").to_fp16()
    answer = (lambda row: model(row[None]).softmax(1)[0]) if by_hand else lambda row: learn.predict(row)[2]
    with ThreadPoolExecutor(8) as pool:
        found = torch.stack(list(pool.map(answer, rows)))
    assert (found - truth).abs().max() < 0.002
    assert list(learn.pins) == ["1"]


class Gate(nn.Module):
    """Calls `Gate.action` in mid-pass."""

    action = None

    def forward(self, x):
        if Gate.action is not None:
            Gate.action()
        return x


@pytest.fixture
def gate():
    yield Gate
    Gate.action = None


@PRECISIONS
def test_a_slow_call_holds_up_no_other_thread(precision, gate):
    learn, inside, done = loaded(precision, nn.Sequential(Gate(), net())), threading.Event(), threading.Event()
    learn.predict(X[0])

    def stall():
        gate.action = None
        inside.set()
        assert done.wait(TIMEOUT)

    gate.action = stall
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(learn.predict, X[0])
        assert inside.wait(TIMEOUT)
        answers = [learn.predict(X[0])[2] for _ in range(110)]  # A routine audit falls due among these.
        done.set()
        assert_same_bits(answers, [slow.result()[2]] * 110)


@PRECISIONS
def test_a_model_in_train_mode_stays_so_at_every_moment(precision, gate):
    learn, modes = switch(learner(nn.Sequential(Gate(), net()), device="cpu"), precision), []
    gate.action = lambda: modes.extend(module.training for module in learn.model.modules())
    found = [call(learn, i) for i in range(3)]
    gate.action = None
    learn.model.eval()
    assert set(modes) == {True}
    assert_same_bits(found, [call(learn, i) for i in range(3)])


DROPOUT = nn.Dropout(0.5)


class ByAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = DROPOUT.train()

    def forward(self, x):
        return DROPOUT(x)


class OwnTrain(nn.Module):
    offset = 1

    def train(self, mode=True):
        self.offset = int(mode)
        return super().train(mode)

    def forward(self, x):
        return x + self.offset


def by_a_hook(drop):
    drop.register_forward_hook(lambda module, args, output: output + (module is not drop))
    return drop


ROUNDABOUT = {
    "closure": lambda drop: Code(lambda m, x: drop(x), drop=drop),
    "list": lambda drop: Code(lambda m, x: m.plain[0](x), drop=drop, plain=[drop]),
    "method": lambda drop: Code(lambda m, x: m.call(x), drop=drop, call=drop.forward),
    "object": lambda drop: Code(lambda m, x: m.box.drop(x), drop=drop, box=SimpleNamespace(drop=drop)),
    "weak reference": lambda drop: Code(lambda m, x: m.ref()(x), drop=drop, ref=weakref.ref(drop)),
    "global": lambda drop: ByAGlobal(),
    "train": lambda drop: OwnTrain(),
    "hook": by_a_hook,
}


@pytest.mark.parametrize("make", ROUNDABOUT.values(), ids=ROUNDABOUT)
def test_a_module_predicts_in_eval_mode_however_it_is_reached(make):
    model = nn.Sequential(make(nn.Dropout(0.5)), nn.Linear(8, 3))
    learn = Learner(DataLoaders.from_arrays(X, Y), model, device="cpu")
    assert_same_bits(learn.predict(X[0])[2], model[1](X[:1]).softmax(1)[0])
    assert all(module.training for module in model.modules())


def test_what_forward_keeps_in_a_prediction_is_on_the_model():
    model = nn.Sequential(Code(lambda m, x: setattr(m, "seen", x) or x), nn.Linear(8, 3))
    Learner(DataLoaders.from_arrays(X, Y), model, device="cpu").predict(X[0])
    assert_same_bits(model[0].seen, X[:1])
    assert model[0].training


def in_another_thread(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result(TIMEOUT)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_plain_torch_in_another_thread_is_unaffected_at_every_moment(precision, dtype, gate):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    padded, ones, seen = torch.arange(4) >= torch.tensor([[2], [3]]), torch.ones(3000).to(dtype), []

    @torch.no_grad()
    def plain():
        total = ones.new_zeros(1).index_put_((torch.zeros(3000).long(),), ones, accumulate=True)
        return encoder(X[:8].view(2, 4, 8), src_key_padding_mask=padded), total

    learn, expected = loaded(precision, nn.Sequential(Gate(), net())), plain()
    gate.action = lambda: seen.append(in_another_thread(plain))
    learn.predict(X[0])
    assert len(seen) == 3  # The audit's two passes too.
    assert_same_bits(seen, [expected] * 3)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return Gate()(X[i]), Y[i]


LOADERS = {
    "arrays": lambda: DataLoaders.from_arrays(X, Y),
    "dataset": lambda: DataLoaders.from_dsets(Rows(), Rows(), bs=8),
    "torch": lambda: DataLoaders(DataLoader(Rows(), 8, shuffle=True), DataLoader(Rows(), 8)),
}


@PRECISIONS
@pytest.mark.parametrize("dls", LOADERS.values(), ids=LOADERS)
def test_another_threads_random_numbers_are_those_of_its_seed(dls, precision, gate):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    learn, drawn = switch(Learner(dls(), nn.Sequential(Gate(), net()), device="cpu"), precision), []
    with ThreadPoolExecutor(1) as pool:
        gate.action = lambda: drawn.append(pool.submit(draw).result())
        seed()
        drawn.append(pool.submit(draw).result())
        learn.predict(X[0]), learn.get_preds(), learn.validate()
    seed()
    assert len(drawn) > 3
    assert drawn == [draw() for _ in drawn]


def test_a_model_and_data_that_draw_numbers_stay_repeatable_beside_an_idle_thread():
    noisy = Code(lambda m, x: x + torch.randn(x.shape) + random.random())
    dls = DataLoaders.from_dsets(Rows(), TensorDataset(X, Y), collate_fn=lambda items: noisy_batch(items))

    def noisy_batch(items):
        x, y = torch.utils.data.default_collate(items)
        return x + torch.randn_like(x), y

    def predictions(precision):
        torch.manual_seed(0), random.seed(0)
        learn = switch(Learner(dls, nn.Sequential(noisy, net()), device="cpu"), precision)
        return learn.get_preds()[0], learn.pins

    truth = predictions("fp32")[0]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        found, pins = predictions("fp16")
    assert ((found - truth).abs().max() < 0.005, pins) == (True, {})


@PRECISIONS
def test_a_prediction_waits_for_a_fit_in_another_thread_and_does_not_disturb_it(precision):
    undisturbed, waiting = trained(precision), []
    with ThreadPoolExecutor(1) as pool:
        torch.manual_seed(0)
        learn = switch(learner(net(), splitter=None, device="cpu"), precision)
        learn.fit(1, 0.02, cbs=at(after_step=lambda run: waiting.append(pool.submit(learn.predict, X[0]))))
        answers = [each.result(TIMEOUT)[2] for each in waiting]
    assert_same_bits(exact_state(learn), exact_state(undisturbed))
    assert_same_bits(answers, [undisturbed.predict(X[0])[2]] * 5)


@pytest.mark.parametrize("shares_the_list", [False, True])
def test_an_audit_takes_back_nothing_that_another_thread_wrote(shares_the_list):
    class Service:
        def __init__(self):
            self.learn, self.seen, self.answers = loaded("fp16"), [], []
            self.answers = self.seen if shares_the_list else self.answers
            next(self.learn.model.children()).register_forward_hook(self.note)

        def note(self, module, args, output):
            self.seen.append(None)
            time.sleep(1e-4)

        def handle(self, i):
            self.learn.predict(X[i % len(X)] * 1.05**i)
            time.sleep(1e-3)
            self.answers.append(i)

    service = Service()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(service.handle, range(120)))
    assert sorted(i for i in service.answers if i is not None) == list(range(120))
