"""An edited script is refused, and the error names the difference. An unchanged one resumes."""

import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from learnkit import Callback, CheckpointError, DataLoaders, Learner
from learnkit.callbacks import Checkpoint
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, switch
from tests.resuming import Break, Crash, ctrl_c

X, Y = blobs(80)
SCALE = 1.0


class Net(nn.Module):
    def __init__(self, act=F.relu, p=0.1):
        super().__init__()
        self.hidden, self.norm, self.out = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)
        self.act = lambda x: F.dropout(act(x), p, self.training)

    def forward(self, x):
        return self.out(self.act(self.norm(self.hidden(x))))


def focal(pred, y, gamma=2.0):
    losses = F.cross_entropy(pred, y, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


class Focal(nn.Module):
    def __init__(self, gamma=2.0, alpha=(1.0, 1.0, 1.0)):
        super().__init__()
        self.gamma, self.alpha = gamma, torch.tensor(alpha)

    def forward(self, pred, y):
        return focal(pred, y, self.gamma) * self.alpha.to(y.device)[y].mean()


def arrays(x=X, y=Y, vocab="abc", tfm=None, valid_pct=0, **options):
    dls = DataLoaders.from_arrays(x, y, valid_pct=valid_pct, bs=8, vocab=list(vocab), **options)
    if tfm is not None:
        dls.train.add_tfm(tfm)
    return dls


def new(data=arrays, model=Net, loss=lambda: None, precision="fp32", device="cpu"):
    """Nothing is seeded, so each has other initial weights."""
    return switch(Learner(data(), model(), loss(), device=device), precision)


def interrupt(learn, n=6, cbs=()):
    with pytest.raises(Crash):
        learn.fit(2, cbs=[Checkpoint("run.pth", 4), Break(n), *cbs])


def assert_refused(learn, message):
    before, file = exact_state(learn), Path("run.pth").read_bytes()
    with pytest.raises(CheckpointError, match=f"from a different run: .*{re.escape(message)}"):
        learn.fit(2, cbs=Checkpoint("run.pth"))
    assert_same_bits(exact_state(learn), before)
    assert Path("run.pth").read_bytes() == file


def assert_resumed(learn):
    """The fit gets past its checks and trains a batch."""
    seen = []
    with pytest.raises(Crash):
        learn.fit(2, cbs=[Checkpoint("run.pth"), at(before_step=lambda run: seen.append(run.seen)), Break(2)])
    assert len(seen) == 1 and seen[0] > 0


def weights(*values):
    return torch.tensor(values, dtype=torch.float32)


def noise(size):
    return lambda batch: (batch[0] + size * torch.randn_like(batch[0]), batch[1])


EDITS = [
    ("loss", lambda v: nn.CrossEntropyLoss(label_smoothing=v), 0.0, 0.1, "label_smoothing was 0.0 and is now 0.1"),
    ("loss", lambda v: partial(F.cross_entropy, label_smoothing=v), 0.1, 0.11, "label_smoothing was 0.1 and is now"),
    ("loss", lambda v: lambda p, y: F.cross_entropy(p, y, label_smoothing=v), 0.0, 0.1, "loss function computes other"),
    ("loss", Focal, 2.0, 1.5, "the loss function's gamma was 2.0 and is now 1.5"),
    ("loss", lambda v: partial(focal, gamma=v), 2.0, 1.5, "gamma was 2.0 and is now 1.5"),
    ("loss", lambda v: Focal(alpha=(1.0, 1.0, v)), 1.0, 1.1, "the loss function's alpha differs"),
    ("loss", lambda v: nn.CrossEntropyLoss(weights(1, 1, v)), 2, 3, "the loss function's weight differs"),
    ("loss", lambda v: nn.CrossEntropyLoss(v), None, weights(1, 1, 2), "the loss function's weight differs"),
    ("loss", lambda v: partial(F.cross_entropy, weight=weights(1, v, 1)), 2, 3, "loss function computes other values"),
    ("model", Net, F.relu, F.gelu, "the model computes other values"),
    ("model", lambda v: Net(p=v), 0.1, 0.2, "the model computes other values in training mode"),
    ("data", lambda v: arrays(vocab=v), "abc", "acb", "other classes: number 1 was 'b' and is 'c'"),
    ("data", lambda v: arrays(normalize=v), True, False, "the normalization differs"),
    ("data", lambda v: arrays(tfm=noise(v)), 0.1, 0.2, "the training data's transforms or augmentation give other"),
]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("part, make, old, edit, message", EDITS)
def test_an_edit_of_the_code_is_named(part, make, old, edit, message, precision):
    interrupt(new(**{part: partial(make, old)}, precision=precision))
    assert_refused(new(**{part: partial(make, edit)}, precision=precision), message)
    assert_resumed(new(**{part: partial(make, old)}, precision=precision))


class Holds(Dataset):
    def __init__(self, x, y):
        self.data, self.targets, self.cache = x.numpy(), y.tolist(), {}

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, i):
        return self.cache.setdefault(i, (torch.tensor(self.data[i]), torch.tensor(self.targets[i])))


class Declares(Dataset):
    def __init__(self, x, y):
        self.pairs = list(zip(x, y, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, i):
        return self.pairs[i]

    def checkpoint_contents(self):
        return {"pairs": self.pairs}


def over(dataset):
    return DataLoaders.from_dsets(dataset, bs=8)


DATA = {
    "arrays": arrays,
    "items": lambda x, y: over(list(zip(x.numpy(), y.tolist(), strict=True))),
    "batches": lambda x, y: DataLoaders(batches(x, y, 8)),
    "subset": lambda x, y: over(Subset(Subset(Holds(x, y), range(79, 0, -1)), torch.arange(78))),
    "concat": lambda x, y: over(ConcatDataset([TensorDataset(x[:9], y[:9]), Holds(x[9:], y[9:])])),
    "sampler": lambda x, y: DataLoaders(DataLoader(TensorDataset(x, y), 8, sampler=SubsetRandomSampler(range(1, 80)))),
    "declared": lambda x, y: over(Declares(x, y)),
}


@pytest.mark.parametrize("kind", DATA)
def test_one_edited_value_is_found_and_other_last_bits_are_not(kind):
    x, y = X.clone(), Y.clone()
    x[17, 3], y[17] = x[17, 3] + 0.01, (y[17] + 1) % 3
    interrupt(new(partial(DATA[kind], X, Y)))
    assert_refused(new(partial(DATA[kind], x, Y)), "the training data holds other items: its")
    assert_refused(
        new(partial(DATA[kind], X, y)),
        {"declared": "its pairs", "subset": "its targets", "concat": "its targets in part 2"}.get(kind, "its labels"),
    )
    assert_resumed(new(partial(DATA[kind], X * (1 + 5e-7 * torch.randn_like(X)), Y)))


def test_a_column_of_small_values_counts_beside_one_of_timestamps():
    x = X.double() + torch.eye(8)[0] * 1e9
    interrupt(new(partial(arrays, x, normalize=True)))
    x[[17, 18], 3] = x[[18, 17], 3]
    assert_refused(new(partial(arrays, x, normalize=True)), "its inputs differ")


def picture(path, value, size=8):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((size, size), value, np.uint8)).save(path)


def test_image_files_may_move_but_not_change():
    def learner(folder, labels=("a", "b") * 20, **options):
        names = [f"{i}.png" for i in range(40)]
        options = {"size": 16, "bs": 4, "valid_pct": 0, "num_workers": 0, **options}
        data = partial(ImageDataLoaders.from_lists, folder, names, labels, **options)
        return new(data, lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 2)))

    for i in range(40):
        picture(Path(f"here/{i}.png"), i)
    interrupt(learner("here", augment=lambda image: image // 2))
    shutil.copytree("here", "there/deeper")
    picture(Path("here/2.png"), 2, size=64)
    assert_refused(learner("here", augment=lambda image: image // 2), "its image files differ")
    assert_refused(
        learner("there/deeper", ["a", "b", "b", "b", *"ab" * 18], augment=lambda image: image // 2), "its labels"
    )
    assert_refused(learner("there/deeper", augment=lambda image: image // 3), "or augmentation give other batches")
    assert_resumed(learner("there/deeper", augment=lambda image: image // 2))


def test_a_mask_that_was_painted_over_is_found():
    for i in range(20):
        picture(Path(f"images/{i:02}.png"), i)
        picture(Path(f"masks/{i:02}.png"), 1)
    options = {"codes": list("abc"), "size": 8, "bs": 2, "valid_pct": 0, "num_workers": 0}
    parts = partial(SegmentationDataLoaders.from_folders, "images", "masks", **options), lambda: nn.Conv2d(3, 3, 1)
    interrupt(new(*parts))
    picture(Path("masks/01.png"), 2)
    assert_refused(new(*parts), "its masks differ")


class Unseeded(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("mask", torch.rand(8) > 0.2, persistent=False)
        self.projections, self.rng = [torch.randn(8, 8)], np.random.default_rng()

    def forward(self, x):
        return super().forward((x[:, self.order] * self.mask) @ self.projections[0] + self.rng.random())


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("centre", torch.randn(3))

    def forward(self, pred, y):
        self.centre.lerp_(pred.detach().mean(0), 0.1)
        return F.cross_entropy(pred + self.teacher(self.centre), y)


def unreachable_noise(batch):
    return batch[0] + np.random.default_rng().random() / 100, batch[1]


@pytest.mark.parametrize(
    "parts",
    [
        {"model": Unseeded},
        {"model": lambda: Net(lambda x: x + np.random.default_rng().random() / 1000)},
        {"model": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.LazyLinear(3))},
        {"model": lambda: Net().bfloat16(), "precision": "bf16"},
        {"loss": Centres},
        {"data": partial(arrays, tfm=unreachable_noise)},
    ],
)
def test_what_is_random_at_the_start_is_no_edit(parts):
    interrupt(new(**parts))
    assert_resumed(new(**parts))


@pytest.mark.parametrize("kind", ["batch sampler", "stream"])
def test_data_that_starts_with_other_items_is_no_edit_but_a_transform_of_the_same_ones_is(kind):
    def data(start, size=0.1):
        rows = torch.arange(80).roll(start).view(10, 8).tolist()
        loader = DataLoader(TensorDataset(X, Y), batch_sampler=rows)
        dls = DataLoaders(loader if kind == "batch sampler" else type("Stream", (), {"__iter__": loader.__iter__})())
        dls.train.add_tfm(noise(size))
        return dls

    interrupt(new(partial(data, 0)))
    assert_refused(new(partial(data, 0, 0.2)), "transforms or augmentation give other batches")
    assert_resumed(new(partial(data, 3)))


def test_random_buffers_do_not_hide_an_edit():
    interrupt(new(model=Unseeded))
    (learn := new(model=Unseeded)).model.act = torch.tanh
    assert_refused(learn, "the model computes other values")


def test_a_new_name_is_no_edit():
    def jitter(batch):
        return noise(0.1)(batch)

    interrupt(new(partial(arrays, tfm=noise(0.1)), Net, lambda: focal))
    assert_resumed(new(partial(arrays, tfm=jitter), type("Renamed", (Net,), {}), lambda: partial(focal)))


def test_another_machine_resumes_and_still_finds_an_edit(monkeypatch):
    data = partial(arrays, tfm=noise(0.1), valid_pct=0.2)
    interrupt(new(data))
    # There, the same seed gives other numbers.
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    monkeypatch.setattr(torch, "randn_like", torch.rand_like)
    assert_refused(new(data, partial(Net, F.silu)), "the model computes other values")
    assert_resumed(new(data))
    assert_resumed(new(data, partial(Net, lambda x: x.relu() + torch.rand_like(x))))  # Random, so not comparable.


@pytest.mark.cuda
@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_another_device_resumes_and_still_finds_an_edit(first, second):
    parts = {"data": partial(arrays, tfm=noise(0.1), valid_pct=0.2), "loss": Focal, "precision": "fp16"}
    interrupt(new(**parts, device=first))
    assert_refused(new(**parts, model=partial(Net, torch.tanh), device=second), "the model computes other values")
    assert_refused(new(**parts | {"loss": partial(Focal, 1.0)}, device=second), "gamma was 2.0")
    assert_resumed(new(**parts, device=second))


@pytest.mark.parametrize("same_learner", [False, True])
@pytest.mark.parametrize("n", [6, 16])
def test_what_a_fit_changes_as_it_goes_is_no_edit(n, same_learner):
    def build():
        torch.manual_seed(0)
        outside, module = {"beta": 0.0}, Focal()
        learn = new(
            partial(arrays, y=Y.clone()), loss=lambda: lambda pred, y: module(pred, y) + outside["beta"] * pred.mean()
        )

        def anneal(run):
            outside["beta"] = run.seen / 100
            run.dls.train.dataset.tensors[1][0] = (Y[0] + 1) % 3

        return learn.add_cb(at(before_batch=anneal))

    def script(learn, *cbs):
        for rate in (1e-2, 1e-3):
            learn.fit(1, rate, cbs=[Checkpoint("run.pth", 4), *cbs])

    with pytest.raises(KeyboardInterrupt):
        script(learn := build(), Break(n, ctrl_c))
    script(learn if same_learner else build(), counter := Break(1000))
    assert 1000 - counter._left == 20 - n


def test_the_annealed_attributes_of_a_loss_come_back():
    def anneal(run):
        run.loss_func.gamma *= 0.9
        run.loss_func.alpha[0] += 0.1

    def seeded():
        torch.manual_seed(0)
        return new(loss=Focal).add_cb(at(after_step=anneal))

    (unbroken := seeded()).fit(2)
    interrupt(seeded())
    (resumed := seeded()).fit(2, cbs=Checkpoint("run.pth"))
    assert_same_bits(exact_state(resumed), exact_state(unbroken))


class Settings:
    scale = 1.0


@pytest.mark.parametrize("place", ["global", "class", "namespace", "module"])
@pytest.mark.parametrize("n", [6, 11])
def test_a_number_that_forward_reads_and_a_callback_anneals_is_restored(place, n, monkeypatch):
    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.config, self.scale = SimpleNamespace(scale=1.0), 1.0

        def forward(self, x):
            return super().forward(x) * SCALE * Settings.scale * self.config.scale * self.scale

    def anneal(run):
        owner = {"global": sys.modules[__name__], "class": Settings, "namespace": run.model.config}.get(
            place, run.model
        )
        setattr(owner, name := "SCALE" if place == "global" else "scale", getattr(owner, name) * np.float64(0.9))

    def fit(*cbs):
        monkeypatch.setattr(Settings, "scale", 1.0)
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        torch.manual_seed(0)
        (learn := new(model=Scaled)).fit(2, cbs=[at(after_step=anneal), *cbs])
        return exact_state(learn)

    with pytest.raises(Crash):
        fit(Checkpoint("run.pth", 4), Break(n))
    assert_same_bits(fit(Checkpoint("run.pth")), fit())


CHANGES = {
    "function": lambda model: setattr(model, "act", torch.tanh),
    "layer": lambda model: setattr(model, "act", nn.Tanh()),
    "hook": lambda model: model.out.register_forward_hook(lambda module, args, out: out.clamp(max=0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_that_a_callback_swaps_in_is_no_edit(change):
    def learner():
        return new().add_cb(at(before_epoch=lambda run: CHANGES[change](run.model)))

    interrupt(learner(), 11)
    assert_resumed(learner())


def test_a_callbacks_hook_hides_no_edit_and_sees_only_the_fit():
    def learner(act):
        def watch(run):
            run.model.out.register_forward_hook(lambda *_: calls.append("hook"))

        watcher = at(before_fit=watch, after_pred=lambda run: calls.append("batch"))
        return new(model=lambda: Net(lambda x: act(x))).add_cb(watcher)

    calls = []
    interrupt(learner(torch.relu))
    assert calls.count("hook") == calls.count("batch") > 0
    assert_refused(learner(torch.tanh), "the model computes other values")


def test_a_model_that_a_callback_prunes_resumes():
    def learner():
        return new().add_cb(at(before_fit=lambda run: prune.l1_unstructured(run.model.out, "weight", 0.5)))

    interrupt(learner(), 11)
    assert_resumed(learner())


def test_a_callback_can_restore_what_a_checkpoint_cannot_reach(monkeypatch):
    class Anneal(Callback):
        def after_step(self, run):
            os.environ["SCALE"] = self.scale = str(0.9**run.step)

    class Restores(Anneal):
        def load_state_dict(self, state):
            os.environ["SCALE"] = self.scale = state["scale"]

    def learner(cb):
        monkeypatch.setenv("SCALE", "1")
        return new(model=lambda: Net(lambda x: x * float(os.environ["SCALE"]))).add_cb(cb)

    interrupt(learner(Anneal))
    assert_refused(learner(Anneal), "a callback may set a value that the code reads: restore it in load_state_dict")
    assert_resumed(learner(type("Anneal", (Restores,), {})))


def test_an_edit_after_an_interrupt_is_found_on_the_same_learner():
    interrupt(learn := new(loss=Focal))
    learn.loss_func.gamma = 1.0
    assert_refused(learn, "gamma was 2.0 and is now 1.0")


class Grows(Dataset):
    size = 4

    def __len__(self):
        return 80

    def __getitem__(self, i):
        return X[i, :, None].expand(8, self.size), Y[i]


@pytest.mark.parametrize("same_learner", [False, True])
@pytest.mark.parametrize("n", [16, 36])
def test_progressive_resizing_resumes(n, same_learner):
    def build():
        learn = new(lambda: over(Grows()), lambda: nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), Net()))
        return learn.add_cb(at(before_epoch=lambda run: setattr(run.dls.train.dataset, "size", 4 + run.epoch)))

    def script(learn, counter):
        for rate in (1e-2, 1e-3):
            learn.fit(2, rate, cbs=[Checkpoint("run.pth"), counter])

    with pytest.raises(KeyboardInterrupt):
        script(learn := build(), Break(n, ctrl_c))
    script(learn if same_learner else build(), counter := Break(1000))
    assert 1000 - counter._left == 40 - n


class SometimesNoisy(Dataset):
    def __init__(self, size, p):
        self.noisy = lambda x: x + size * torch.randn_like(x) if torch.rand(()) < p else x

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return self.noisy(X[i]), Y[i]


@pytest.mark.parametrize("in_dataset", [False, True])
@pytest.mark.parametrize("edit", [(10.0, 0.3), (0.1, 0.7)])
def test_an_edit_of_augmentation_that_acts_only_now_and_then_is_refused(in_dataset, edit):
    def fit(size, p):
        items = SometimesNoisy(size, p)
        dls = DataLoaders.from_dsets(items) if in_dataset else arrays(tfm=lambda b: (items.noisy(b[0]), b[1]))
        new(lambda: dls).fit(1, cbs=Checkpoint("run.pth"))

    fit(0.1, 0.3)
    fit(0.1, 0.3)
    with pytest.raises(CheckpointError, match="training"):
        fit(*edit)


GENERATOR = np.random.default_rng(0)


def add_noise(x):
    return x + torch.from_numpy(GENERATOR.normal(size=x.shape)).float()


class Noisy(TensorDataset):
    def __getitem__(self, i):
        return add_noise(X[i]), Y[i]


@pytest.mark.parametrize("in_dataset", [False, True])
def test_a_global_generator_of_the_scripts_own_is_restored(in_dataset):
    def data():
        global GENERATOR
        GENERATOR = np.random.default_rng(0)
        return DataLoaders.from_dsets(Noisy(X), bs=8) if in_dataset else arrays(tfm=lambda b: (add_noise(b[0]), b[1]))

    def fit(path, *cbs):
        torch.manual_seed(0)
        (learn := new(data, loss=nn.CrossEntropyLoss)).fit(3, cbs=[Checkpoint(path, every=4), *cbs])
        return exact_state(learn)

    with pytest.raises(Crash):
        fit("broken.pth", Break(17))
    assert_same_bits(fit("broken.pth"), fit("whole.pth"))
