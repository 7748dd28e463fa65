"""A loss's own parameters train with the model, and are saved and restored with it."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import CheckpointError, DataLoaders, HeadsLoss, Learner, load_learner
from learnkit.callbacks import Checkpoint, SaveModelCallback
from tests.engine.test_class_scores import ArcFace
from tests.fixtures import released_outputs as released
from tests.helpers import assert_same_bits, at, exact_state, switch

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def learner(precision="fp32", loss=ArcFace, vocab="abcd", **options):
    torch.manual_seed(0)
    y = torch.arange(64) % 4
    batches = list(zip((torch.randn(64, 4) + 2 * F.one_hot(y)).split(16), y.split(16), strict=True))
    dls, model = DataLoaders(batches, batches, vocab=list(vocab)), nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 16))
    return switch(Learner(dls, model, loss(), lr=0.01, **options), precision)


def weights(learn):
    return exact_state(learn) | copy.deepcopy(learn.loss_func.state_dict())


@PRECISIONS
def test_they_train_as_in_plain_torch(precision, device, capsys):
    plain = learner(device="cpu")
    opt = torch.optim.SGD([*plain.model.parameters(), *plain.loss_func.parameters()], 0.01)
    for x, y in [*plain.dls.train] * 2:
        opt.zero_grad()
        plain.loss_func(plain.model(x), y).backward()
        opt.step()
    learn = learner(precision, opt_func=torch.optim.SGD, device=device)
    before = learn.loss_func.centres.detach().clone()
    learn.fit(2)
    tolerance = 1e-5 if precision == "fp32" else 1e-3
    torch.testing.assert_close(weights(learn), weights(plain), atol=tolerance, rtol=0, check_device=False)
    assert (plain.loss_func.centres - before).abs().max() > 0.01
    assert "not being trained" not in capsys.readouterr().out


def test_they_have_the_rate_of_the_head_also_in_a_loss_that_is_set_later():
    learn = learner(loss=nn.CrossEntropyLoss, splitter=list)
    learn.fit(1)
    learn.loss_func = ArcFace()
    before = weights(learn)
    learn.fit(1, [0.0, 0.01])
    changed = [name for name, t in weights(learn).items() if not t.equal(before[name])]
    assert changed == ["1.weight", "1.bias", "centres"]


@PRECISIONS
def test_lr_find_restores_them(precision, device):
    before = weights(learn := learner(precision, device=device))
    learn.lr_find(num_it=20, show_plot=False)
    torch.testing.assert_close(weights(learn), before, atol=0, rtol=0, check_device=False)


@PRECISIONS
@pytest.mark.parametrize("with_opt", [True, False])
def test_they_are_saved_and_loaded(with_opt, precision, device):
    (learn := learner(precision, device=device)).fit(1)
    loaded = learner(precision, device=device).load(learn.save("one", with_opt), with_opt)
    assert loaded.validate() == learn.validate()
    if with_opt:
        learn.fit(1)
        loaded.fit(1)
    assert_same_bits(weights(loaded), weights(learn))


def test_a_failed_load_leaves_them():
    (learn := learner()).fit(1)
    before = weights(other := learner(vocab="dcba"))
    with pytest.raises(CheckpointError, match="other classes"):
        other.load(learn.save("one"))
    assert_same_bits(weights(other), before)


def interrupt(run):
    if run.step == 6:
        raise released.Interrupted


@PRECISIONS
def test_a_run_resumes_to_the_same_bits(precision, device):
    (whole := learner(precision, device=device)).fit(2)
    with pytest.raises(released.Interrupted):
        learner(precision, device=device).fit(2, cbs=[Checkpoint("run.pth", every=1), at(after_batch=interrupt)])
    (learn := learner(precision, device=device)).fit(2, cbs=Checkpoint("run.pth", every=1))
    assert_same_bits(weights(learn), weights(whole))


def test_the_best_weights_come_back_with_those_of_the_loss():
    (learn := learner()).fit(3, cbs=SaveModelCallback(comp=lambda new, best: new > best))
    worst = learn.recorder.history[0]["valid_loss"]
    assert learn.validate()["valid_loss"] == learner().load("model").validate()["valid_loss"] == worst


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.classes, self.teacher = ArcFace(), nn.Linear(16, 4), nn.Sequential(*learner().model)
        self.filter, self.fixed = nn.Conv1d(1, 1, 3), nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, pred, y):
        features = self.filter(self.teacher(pred[:, :4])[:, None])
        return self.inner(pred, y) + F.cross_entropy(self.classes(pred), y) + self.fixed * features.square().mean()


@pytest.mark.parametrize("in_heads", [False, True])
def test_a_network_in_a_loss_is_not_trained(in_heads, capsys):
    before = copy.deepcopy((loss := Mixed()).state_dict())
    learner(loss=lambda: HeadsLoss([loss]) if in_heads else loss).fit(1)
    changed = [name for name, t in loss.state_dict().items() if not t.equal(before[name])]
    assert changed == ["inner.centres", "classes.weight", "classes.bias"]
    assert "has parameters which are not being trained" in capsys.readouterr().out


@pytest.fixture
def expected():
    """Of a release that did not train the loss, and put its embeddings through a softmax."""
    shutil.unpack_archive(Path(released.__file__).with_name("outputs-0.2.0.zip"))
    return torch.load("expected.pt")["centres"]


def test_a_released_state_and_export_give_what_they_did(expected):
    learn, served = released.learner("centres"), load_learner("centres.safetensors", released.TwoInputs())
    torch.testing.assert_close(learn.load("centres.pth").get_preds()[0], expected["outputs"])
    torch.testing.assert_close(served.get_preds(learn.dls.valid)[0], expected["probs"])
    learn.fit(1)
    assert learn.loss_func.log_scale != 1


@pytest.mark.parametrize("frozen", [True, False])
def test_a_released_run_resumes(frozen, expected):
    learn, steps = released.learner("centres"), []
    learn.loss_func.requires_grad_(not frozen)
    outputs = released.train(learn, "centres", at(after_batch=lambda run: run.training and steps.append(run.step)))
    assert steps == [7, 8]
    assert learn.recorder.losses[:7] == pytest.approx(expected["losses"][:7])
    assert outputs.allclose(expected["outputs"], atol=1e-6) == bool(learn.loss_func.log_scale == 1) == frozen
