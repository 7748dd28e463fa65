import pytest
import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from learnkit.callbacks import CutMix, GradientAccumulation, MixUp
from tests.helpers import assert_same_bits, at, exact_state, learner, switch

both = pytest.mark.parametrize("precision", ["fp32", "fp16"])
either = pytest.mark.parametrize("mixer", [MixUp, CutMix])


def marked(n=6):
    """Image i is 1 in channel i, so a mixed image's channel means tell what it is made of."""
    return torch.eye(n)[:, :, None, None].repeat(1, 1, 8, 10)


def classifier(outputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, outputs))


def seen(data, model, loss_func, cbs, precision="fp32", device="cpu"):
    """(x, yb, pred, loss) of each training batch."""
    found = []

    def note(run):
        if run.training:
            found.append((run.xb[0].cpu(), [y.cpu() for y in run.yb], run.pred.detach().cpu(), run.loss.item()))

    learn = Learner(DataLoaders([data] * 8), model, loss_func, device=device)
    switch(learn, precision).fit(1, cbs=[*cbs, at(after_batch=note)])
    assert len(found) == 8
    return found


LABELS = torch.tensor([0, 1, 2, 0, 2, 1])
SOFT, MULTI = torch.arange(18.0).view(6, 3).sin().softmax(1), (torch.arange(18).view(6, 3) % 4 == 0).float()
NUMBERS = torch.tensor([[2049.0], [1000.3], [70000], [1], [2], [3]])
CASES = {
    "labels": (LABELS, nn.CrossEntropyLoss(), F.one_hot(LABELS).float(), F.cross_entropy),
    "usual loss": (LABELS, None, F.one_hot(LABELS).float(), F.cross_entropy),
    "own function": (LABELS, lambda p, y: F.nll_loss(p.log_softmax(1), y), F.one_hot(LABELS).float(), F.cross_entropy),
    "soft": (SOFT, nn.CrossEntropyLoss(), SOFT, F.cross_entropy),
    "multi-label": (MULTI, nn.BCEWithLogitsLoss(), MULTI, F.binary_cross_entropy_with_logits),
    "numbers": (NUMBERS[:, 0], nn.MSELoss(), NUMBERS, F.mse_loss),
}


@both
@pytest.mark.parametrize("mixers", [[MixUp], [CutMix], [MixUp, CutMix], [CutMix, MixUp]])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_that_of_targets_mixed_as_the_inputs_are(precision, mixers, case, device):
    y, loss_func, rows, reference = CASES[case]
    data = marked(), y.clone()
    found = seen(data, classifier(rows.shape[1]), loss_func, mixers, precision, device)
    for x, _, pred, loss in found:
        assert loss == pytest.approx(reference(pred, x.mean((2, 3)) @ rows).item(), rel=1e-4)
    assert any(not torch.equal(x, marked()) for x, *_ in found)
    assert_same_bits(data, (marked(), y))


@both
def test_cutmix_pastes_the_same_box_into_masks(precision, device):
    masks = marked().argmax(1)
    found = seen(
        (marked(), masks), nn.Conv2d(6, 6, 1), nn.CrossEntropyLoss(ignore_index=5), [CutMix], precision, device
    )
    for x, (y,), pred, loss in found:
        assert torch.equal(y, x.argmax(1))
        assert loss == pytest.approx(F.cross_entropy(pred, y, ignore_index=5).item(), rel=1e-5)
    assert any(not torch.equal(y, masks) for _, (y,), *_ in found)


@both
def test_mixup_leaves_ignored_pixels_out(precision):
    found = seen(
        (marked(), marked().argmax(1)), nn.Conv2d(6, 6, 1), nn.CrossEntropyLoss(ignore_index=5), [MixUp], precision
    )
    for x, _, pred, loss in found:
        assert loss == pytest.approx((-(x * pred.log_softmax(1))[:, :5].sum() / x[:, :5].sum()).item(), rel=1e-4)


def test_before_or_after_the_switch_is_the_same():
    losses = []
    for first in (True, False):
        torch.manual_seed(0)
        learn = learner()
        (learn.add_cb(MixUp).to_fp16() if first else learn.to_fp16().add_cb(MixUp)).fit(2)
        losses.append(learn.recorder.losses)
    assert losses[0] == losses[1]


@both
def test_before_or_after_accumulation_is_the_same(precision):
    states = []
    for order in (1, -1):
        torch.manual_seed(0)
        learn = switch(learner(loss_func=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]), ignore_index=0)), precision)
        learn.fit(2, cbs=[MixUp(), GradientAccumulation(32)][::order])
        states.append(exact_state(learn))
    assert_same_bits(*states)


@pytest.mark.parametrize("mixers", [[MixUp], [MixUp, MixUp]])
def test_mixed_and_unmixed_batches_accumulate_by_their_counted_targets(mixers):
    """All rows of a batch are alike, so mixing them changes nothing."""
    data = []
    for count in (80, 5, 40, 1, 60, 20) * 3:
        y = torch.randint(6, (80,))
        y[count:] = -100
        data.append((torch.randn(1, 6, 8, 10).repeat(2, 1, 1, 1), y.view(1, 8, 10).repeat(2, 1, 1)))
    model, found = nn.Conv2d(6, 6, 1), []
    x, y = map(torch.cat, zip(*data, strict=True))
    (truth,) = torch.autograd.grad(F.cross_entropy(model(x), y), model.weight)
    spies = at(
        after_loss=lambda run: found.append(len(run.yb)), before_step=lambda run: found.append(run.params[0].grad)
    )
    cbs = [*(mixer(p=0.5) for mixer in mixers), GradientAccumulation(36), spies]
    Learner(DataLoaders(data), model, nn.CrossEntropyLoss()).fit(1, 0.0, cbs=cbs)
    assert set(found[:-1]) == {2**n for n in range(len(mixers) + 1)}
    torch.testing.assert_close(found[-1], truth)


class WithExtra(nn.Module):
    """Takes an input that does not have a row for each image."""

    def __init__(self, use):
        super().__init__()
        self.net, self.use = classifier(6), use

    def forward(self, x, extra):
        return self.use(self.net(x), extra)


EXTRAS = {
    "edges": (torch.tensor([[0, 1, 5, 3], [5, 4, 0, 2]]), lambda out, edges: out.index_add(0, edges[1], out[edges[0]])),
    "shared grid": (torch.arange(160.0).view(2, 8, 10) / 160, lambda out, grid: out * grid.mean()),
    "support images": (marked()[:3], lambda out, support: out * support.mean()),
}


@either
@pytest.mark.parametrize("name", EXTRAS)
def test_inputs_that_the_batch_shares_are_left_whole(mixer, name, device):
    (extra, use), found = EXTRAS[name], []
    data = [(marked(), extra, torch.arange(6))] * 4  # Each label is a row's number, as in a contrastive loss.
    learn = Learner(DataLoaders(data), WithExtra(use), nn.CrossEntropyLoss(), device=device)
    learn.fit(1, cbs=[mixer, at(after_batch=lambda run: found.append([t.detach().cpu() for t in (*run.xb, run.pred)]))])
    for (x, given, pred), loss in zip(found, learn.recorder.losses, strict=True):
        assert torch.equal(given, extra)
        assert loss == pytest.approx(F.cross_entropy(pred, x.mean((2, 3))).item(), rel=1e-4)
    assert any(not torch.equal(x, marked()) for x, *_ in found)


@pytest.mark.cuda
@both
@either
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("bad_batch", [0, 2])
def test_a_bad_label_is_named_before_a_kernel_sees_it(precision, mixer, masks, bad_batch):
    y, model = (marked().argmax(1), nn.Conv2d(6, 6, 1)) if masks else (LABELS, classifier(6))
    data = [(marked(), y.where(y != 1, 9) if i == bad_batch else y) for i in range(4)]
    learn = Learner(DataLoaders(data), model, nn.CrossEntropyLoss(torch.arange(1.0, 7)), device="cuda")
    with pytest.raises(ValueError, match=r"\b9\b"):
        switch(learn, precision).fit(1, cbs=[mixer, GradientAccumulation(12)])
    assert torch.ones(2, device="cuda").sum().item() == 2


@either
def test_validation_is_not_mixed(mixer):
    data = [(marked(), LABELS)]
    learn = Learner(DataLoaders(data, data), classifier(3), cbs=mixer)
    learn.fit(1)
    assert learn.recorder.history[0]["valid_loss"] == pytest.approx(
        F.cross_entropy(learn.model(marked()), LABELS).item()
    )


@either
def test_p_is_the_probability_of_mixing(mixer):
    assert all(torch.equal(x, marked()) for x, *_ in seen((marked(), LABELS), classifier(3), None, [mixer(p=0)]))


@pytest.mark.parametrize(
    ("mixer", "data", "message"),
    [
        (MixUp, (LABELS[:, None], LABELS), "Token ids"),
        (CutMix, (torch.rand(6, 4), LABELS), "needs images"),
        (CutMix, (marked(), torch.zeros(6, 4, 5)), "images' size"),
        (MixUp, (marked(), ["a"] * 6), "a row for each item"),
        (MixUp, (torch.eye(6).to_sparse(), LABELS), "sparse"),
    ],
)
def test_what_cannot_be_mixed_is_refused(mixer, data, message):
    with pytest.raises(ValueError, match=message):
        Learner(DataLoaders([data]), classifier(3), lambda pred, y: pred.sum()).fit(1, cbs=mixer)


def test_partners_are_copied_without_waiting_only_to_cuda(monkeypatch):
    """MPS may read a temporary after it has been freed."""
    to, unwaited = torch.Tensor.to, []
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: unwaited.append(k.get("non_blocking")) or to(*a, **k))
    learner(device="cpu").fit(1, cbs=MixUp())
    assert unwaited and not any(unwaited)
