"""What can be known about GPUs without one."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from learnkit import DataLoaders, F1Score, Learner, accuracy
from learnkit.callbacks import EMA, CutMix, GradientAccumulation, GradientClip, MixUp
from learnkit.precision import set_pins, set_precision
from tests.helpers import at, batches, blobs, exact_state, mlp, switch
from tests.other_device import other_device


def test_the_other_device_catches_a_stray_tensor():
    with other_device() as device:
        assert (torch.arange(3).to(device) * 2).tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(3, device=device) + torch.ones(3)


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
    # On the meta device, torch resets BatchNorm's count of batches when a state_dict lacks it.
    weights = [t for t in exact_state(learn).values() if t.is_floating_point()]
    return learn.validate(), learn.get_preds(), learn.predict(x[0])[2], weights


@pytest.mark.filterwarnings("ignore:for 1.num_batches_tracked")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_tensor_is_left_on_the_wrong_device(precision):
    with other_device() as device:
        found = every_verb(device, precision)
    assert found[1][0].is_cpu
    assert found[2].is_cpu
    torch.testing.assert_close(found, every_verb(torch.device("cpu"), precision), atol=2e-3, rtol=0)


@pytest.fixture
def fake_cuda(monkeypatch):
    """CUDA's rules for dtypes, on tensors that hold no values."""
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    # Fake parameters are tensor subclasses, which learnkit otherwise leaves fp32; and they cannot move.
    monkeypatch.setattr("learnkit.precision.masters.can_be_half", lambda p: p is not None)
    monkeypatch.setattr("learnkit.precision.masters._parked", lambda values: values)
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_norm_layers_take_any_float_under_cudas_rules(dtype, fake_cuda):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.LayerNorm(5), nn.Linear(5, 2))
    set_precision(model, "fp16")
    assert [layer.weight.element_size() for layer in model] == [2, 4, 4, 4, 2]
    seen = []
    for layer in model:
        layer.register_forward_hook(lambda layer, args, out: seen.append(out.dtype))
    assert model(torch.ones(2, 3, 5, 5, dtype=dtype)).dtype == torch.float32
    assert [t.itemsize for t in seen] == [2, 4, 4, 4, 2]  # CUDA's autocast widens these norms; the CPU's does not.
    for norm in model[1:4]:
        assert norm(torch.ones(2, 4, 5, 5, dtype=dtype)).dtype == torch.float32


def test_a_pin_mends_what_cudas_autocast_refuses(fake_cuda):
    class OwnBCE(nn.Sequential):
        def forward(self, x):
            return nn.functional.binary_cross_entropy(super().forward(x), torch.ones(2, 1))

    model = OwnBCE(nn.Linear(4, 1), nn.Sigmoid())
    set_precision(model, "fp16")
    with pytest.raises(RuntimeError, match="unsafe to autocast"):
        model(torch.ones(2, 4))
    set_pins(model, {"": "it raises"})
    assert model(torch.ones(2, 4)).dtype == torch.float32
    assert model[0].weight.dtype == torch.float16


class Reads:
    """Counts what would make the host wait for a GPU. Neither kind of mode sees them all."""

    def __init__(self):
        reads = self.names = []

        class Scalars(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                reads.extend([func] * (func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")))
                return func(*args, **(kwargs or {}))

        class Copies(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                reads.extend([func] * (func.__name__ in ("tolist", "cpu", "numpy")))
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
