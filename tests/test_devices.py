"""What differs on an accelerator. The `cuda` tests also run on a simulated GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from learnkit import DataLoaders, F1Score, Learner, accuracy
from learnkit.callbacks import EMA, Checkpoint, CutMix, GradientAccumulation, GradientClip, MixUp
from learnkit.precision import device_rules, hardware, pins_of, set_precision
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, mlp, relative, switch
from tests.resuming import Break, Crash


def every_verb(device, precision):
    torch.manual_seed(0)
    x, y = torch.rand(40, 1, 4, 4), torch.randint(3, (40,))
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    dls = DataLoaders.from_arrays(x, y, bs=8, normalize=True, vocab=["a", "b", "c"])
    loss_func = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    learn = Learner(dls, model, loss_func, torch.optim.SGD, metrics=[accuracy, F1Score], device=device)
    switch(learn, precision).fit_one_cycle(1, 0.1, cbs=[GradientAccumulation(16), GradientClip(), EMA(0.9)])
    for mix in (MixUp(), CutMix()):
        learn.fit(1, cbs=mix)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert learn.show_results().axes
    assert learn.summary().layers
    assert all(p.device == device for p in learn.model.parameters())
    return learn.validate(), learn.get_preds(), learn.predict(x[0])[2], exact_state(learn)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_tensor_is_left_on_the_wrong_device(precision):
    found = every_verb(torch.device("cuda", 0), precision)
    assert found[1][0].is_cpu
    assert found[2].is_cpu
    torch.testing.assert_close(found, every_verb(torch.device("cpu"), precision), atol=2e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_norm_layers_take_any_float_under_cudas_rules(dtype):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.LayerNorm(5), nn.Linear(5, 2)
    ).cuda()
    set_precision(model, "fp16")
    assert [layer.weight.element_size() for layer in model] == [2, 4, 4, 4, 2]
    seen = []
    for layer in model:
        layer.register_forward_hook(lambda layer, args, out: seen.append(out.dtype))
    assert model(torch.ones(2, 3, 5, 5, dtype=dtype).cuda()).dtype == torch.float32
    assert [t.itemsize for t in seen] == [2, 4, 4, 4, 2]  # CUDA's autocast widens these norms; the CPU's does not.
    for norm in model[1:4]:
        assert norm(torch.ones(2, 4, 5, 5, dtype=dtype).cuda()).dtype == torch.float32


@pytest.mark.cuda
def test_a_pin_allows_what_cudas_autocast_refuses():
    class OwnBCE(nn.Sequential):
        def forward(self, x):
            return nn.functional.binary_cross_entropy(super().forward(x), torch.ones(2, 1).cuda())

    model = OwnBCE(nn.Linear(4, 1), nn.Sigmoid()).cuda()
    set_precision(model, "fp16")
    assert model(torch.ones(2, 4).cuda()).dtype == torch.float32
    assert "autocast" in pins_of(model)[""]
    assert model[0].weight.dtype == torch.float16


class Reads:
    """Counts what would make the host wait for a GPU. Neither kind of mode sees them all."""

    def __init__(self, device="cpu"):
        reads = self.names = []

        def note(func, is_read, args):
            if is_read and args[0].device.type == device:
                reads.append(func)

        class Scalars(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                note(func, func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal"), args)
                return func(*args, **(kwargs or {}))

        class Copies(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                note(func, func.__name__ in ("tolist", "cpu", "numpy"), args)
                return func(*args, **(kwargs or {}))

        self.modes = Scalars(), Copies()


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 0), ("fp16", 1), ("bf16", 1)])
def test_host_reads_per_step(precision, allowed):
    learn = switch(Learner(DataLoaders(batches(*blobs()) * 3), mlp(), device="cpu"), precision)
    reads, counts = Reads(), []
    with reads.modes[0], reads.modes[1]:
        cbs = [GradientClip(), EMA(0.9), at(batch_done=lambda run: counts.append(len(reads.names)))]
        learn.fit_one_cycle(1, cbs=cbs)
    assert counts[-1] - counts[0] == allowed * 17


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn, self.head = kind(4, 8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        state = self.rnn(x)[1]
        return self.head((state[0] if isinstance(state, tuple) else state)[-1])


def sequences(packed):
    x, y = torch.randn(6, 5, 4), torch.randint(3, (6,))
    return [(pack_padded_sequence(x, [2, 5, 3, 1, 4, 5], True, False) if packed else x, y)] * 3


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-3), ("fp16", 0.01), ("bf16", 0.05)])
def test_a_recurrent_layer_trains_in_the_precision_that_was_asked_for(precision, within, kind, packed, device):
    data, model, dtypes = sequences(packed), Recurrent(kind), set()
    plain, start = copy.deepcopy(model), model.rnn.weight_hh_l0.detach().clone()
    opt = torch.optim.SGD(plain.parameters(), 0.5)
    for x, y in data:
        nn.functional.cross_entropy(plain(x), y).backward()
        opt.step()
        opt.zero_grad()
    learn = Learner(DataLoaders(data, data), model, nn.CrossEntropyLoss(), torch.optim.SGD, device=device)
    switch(learn, precision).fit(1, 0.5)
    assert relative(exact_state(learn)["rnn.weight_hh_l0"] - start, plain.rnn.weight_hh_l0 - start) < within
    model.head.register_forward_pre_hook(lambda head, args: dtypes.add(args[0].dtype))
    assert learn.get_preds()[0].shape == (18, 3) and dtypes == {learn.dtype} and not learn.pins


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.filterwarnings("error:.*contiguous chunk")
def test_recurrent_weights_stay_one_buffer(precision, monkeypatch):
    def flatten(rnn):
        """As cuDNN does, which a simulated GPU lacks."""
        weights = list(rnn.parameters())
        if not torch.backends.cudnn.CUDNN_TENSOR_DTYPES.issuperset(w.dtype for w in weights):
            return
        flat = torch.cat([w.data.flatten() for w in weights]).split([w.numel() for w in weights])
        for w, values in zip(weights, flat, strict=True):
            w.data = values.view_as(w)

    def count(run):
        buffers.add(len({p.untyped_storage().data_ptr() for p in run.model.rnn.parameters()}))

    if not torch.backends.cudnn.enabled:
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    data, buffers = sequences(False), set()
    learn = switch(Learner(DataLoaders(data, data), Recurrent(), cbs=[EMA(), at(after_pred=count)]), precision)
    learn.fit(2)
    learn.load(learn.save("model")).validate()
    assert buffers == {1}


@pytest.mark.parametrize("keep_fp32", [None, "2"])
def test_channels_last_is_not_seen_outside_the_model(keep_fp32, device):
    def flat_accuracy(pred, y):
        return (pred.view(len(y), 2, -1).argmax(1) == y.view(len(y), -1)).float().mean()

    def look(run):
        seen.extend([run.pred, *run.xb, *run.model.parameters(), *(p.grad for p in run.params)])

    data, seen, inside = [(torch.randn(4, 3, 6, 6), torch.randint(2, (4, 6, 6)))] * 2, [], []
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))
    learn = Learner(DataLoaders(data, data), model, nn.CrossEntropyLoss(), metrics=flat_accuracy, device=device)
    model[1].register_forward_pre_hook(lambda relu, args: inside.append(args[0].is_contiguous()))
    learn.to_fp16(channels_last=True, keep_fp32=keep_fp32).fit(1, cbs=at(before_step=look))
    assert not any(inside) and all(t.is_contiguous() for t in seen)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_norms_that_must_compute_in_fp32_still_save_half(norm, monkeypatch):
    def trained(precision):
        torch.manual_seed(0)
        blocks = [layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 1), norm(8, affine=True), nn.ReLU())]
        model, x, saved = nn.Sequential(*blocks), torch.randn(8, 8, 16, 16), {}
        set_precision(model, precision)
        model(x)  # The audit.
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t).detach(), lambda t: t),
            Dtypes() as mode,
        ):
            loss = model(x).square().mean()
        loss.backward()
        return sum(t.nbytes for t in saved.values() if t.ndim == 4), model[1].weight.grad, mode.found

    class Dtypes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (nn.functional.batch_norm, nn.functional.instance_norm):
                self.found = args[0].dtype
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(device_rules, "NORMS_NEED_FP32", {"cpu"})
    full, half = trained("fp32"), trained("fp16")
    assert half[0] < 0.7 * full[0] and relative(half[1], full[1]) < 0.02 and half[2] is torch.float32


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_optimizer_is_launched_before_the_read_and_leaves_a_bad_batch_out(precision, device, monkeypatch):
    def trained(*cbs):
        torch.manual_seed(0)
        data = batches(*blobs(192))
        data[3], data[6] = (data[3][0] * torch.nan, data[3][1]), (data[6][0] * 40, data[6][1])
        learn = switch(Learner(DataLoaders(data), mlp(), nn.CrossEntropyLoss(), device=device), precision)
        learn.fit_one_cycle(1, cbs=[*cbs, at(before_batch=lambda run: order.clear())])
        return exact_state(learn), learn.opt.state_dict()["state"], learn.recorder.skipped, list(order)

    def noted(label, f):
        def call(first, *args, **kwargs):
            if label == "step" or first.device.type == device.type:
                order.append(label)
            return f(first, *args, **kwargs)

        return call

    order = []
    monkeypatch.setattr(torch, "_fused_adamw_", noted("step", torch._fused_adamw_))
    for read in ("item", "tolist"):
        monkeypatch.setattr(torch.Tensor, read, noted("read", getattr(torch.Tensor, read)))
    ahead, behind = trained(), trained(at(before_step=lambda run: None))
    assert ahead[3][:3] == ["step", "step", "read"] and behind[3][:3] == ["read", "step", "step"]
    assert ahead[2] == behind[2] == [3]
    torch.testing.assert_close(ahead[:2], behind[:2], rtol=0, atol=0 if device.type == "cpu" else 1e-5)


@pytest.mark.parametrize(
    ("capability", "precision", "ending"),
    [
        ((7, 5), "fp16", "(A card)."),
        ((7, 5), "bf16", "saves memory, not time. to_fp16() saves both."),
        ((6, 1), "fp16", "saves memory, not time."),
        ((6, 1), "fp32", "(A card)."),
        ((9, 0), "bf16", "(A card)."),
    ],
)
def test_a_card_with_no_fast_arithmetic_is_named(capability, precision, ending, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    assert hardware.plan(torch.device("cuda", 0), precision, 1).endswith(ending)


def test_the_first_fit_in_each_precision_says_where_it_runs(device, capsys):
    learn = Learner(DataLoaders(batches(*blobs())), mlp(), device=device)
    for precision in ("fp32", "fp32", "fp16", "fp16"):
        switch(learn, precision).fit(1)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Training in")]
    where = "the CPU" if device.type == "cpu" else "cuda:0"
    assert len(lines) == 2 and f"fp32 on {where}" in lines[0] and f"fp16 on {where}" in lines[1]


class CudasRules(TorchDispatchMode):
    """Refuses what CUDA's kernels refuse, which a simulated GPU computes all the same."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in ("put_", "take"), "Deterministic mode and MPS lack it."
        assert not name.startswith("_amp_foreach") or args[0][0].dtype != torch.bfloat16
        return func(*args, **(kwargs or {}))


def test_fp16_on_a_frozen_bf16_base_is_deterministic_and_resumes(device):
    def trained(*cbs):
        torch.manual_seed(0)
        base = nn.Linear(8, 16).bfloat16().requires_grad_(False)
        base.weight[0, :3] = 1e-7  # fp16 rounds these, so their exact values are kept aside.
        learn = Learner(DataLoaders(batches(*blobs())), nn.Sequential(base, nn.Linear(16, 3)), device=device)
        learn.to_fp16().fit(2, cbs=cbs)
        return exact_state(learn)

    try:
        torch.use_deterministic_algorithms(True)
        with CudasRules():
            with pytest.raises(Crash):
                trained(Checkpoint("run.pth"), Break(8))
            resumed, unbroken = trained(Checkpoint("run.pth")), trained()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(resumed, unbroken)
    assert resumed["0.weight"][0, 0] == torch.tensor(1e-7).bfloat16()


@pytest.mark.parametrize("scale", [256.0, 2.0**40])
def test_a_loss_with_bf16_parameters_gets_true_gradients(scale, device):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones((), dtype=torch.bfloat16))

        def forward(self, pred, y):
            return nn.functional.cross_entropy(pred * self.temperature, y)

    data, model = batches(*blobs(16)), mlp()

    def stepped_with(options):
        found, learn = [], Learner(DataLoaders(data), copy.deepcopy(model), loss := Tempered(), device=device)
        note = at(before_step=lambda run: found.append(loss.temperature.grad.clone()))
        with CudasRules():
            (learn.to_fp16(**options) if options else learn).fit(1, cbs=note)
        assert loss.temperature.grad is None
        return found

    half = stepped_with({"loss_scale": scale})
    assert half == [] if scale > 256 else relative(torch.stack(half), torch.stack(stepped_with(None))) < 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_recurrent_layer_that_is_kept_in_eval_mode_trains_without_dropout(precision):
    class CudnnsRule(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func is not torch.lstm or args[6] or not torch.is_grad_enabled(), "No backward pass in eval mode."
            return func(*args, **(kwargs or {}))

    data, model, states = sequences(False), Recurrent(), []
    for dropout, keep_eval in ((0.0, ()), (0.5, "rnn")):
        model.rnn.dropout = dropout
        learn = Learner(DataLoaders(data, data), copy.deepcopy(model), keep_eval=keep_eval)
        with CudnnsRule():
            switch(learn, precision).fit(2)
        states.append(exact_state(learn))
    assert_same_bits(*states)
    assert learn.model.rnn.dropout == 0.5 and not learn.model.rnn.training
