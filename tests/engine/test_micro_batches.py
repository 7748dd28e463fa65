"""A batch of independent rows that does not fit in the GPU's memory is split, and gives the whole batch's results."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from learnkit import CancelBatchException, DataLoaders, HeadsLoss, Learner, accuracy
from learnkit._utils.tree import map_tensors
from learnkit.callbacks import Checkpoint, GradientAccumulation, GradientClip, MixUp
from tests.helpers import assert_same_bits, at, exact_state, relative, switch, throw
from tests.memory_limit import limited_to, peak_of

pytestmark = pytest.mark.cuda

ROWS = 250  # Which four micro-batches do not share evenly.
ACTIVATIONS = ROWS * 256 * 4 * 9  # Of `deep`, in bytes.
WEIGHT = torch.tensor([0.2, 1.0, 5.0])


def deep(*layers, n_out=3):
    """Its memory is its activations."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 256), *layers, *(nn.Tanh() for _ in range(8)), nn.Linear(256, n_out))


def batch(seed=0):
    """The labels are sorted, and the first third are ignored. So each micro-batch has a weight of its own."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (ROWS,), generator=generator).sort().values
    y[: ROWS // 3] = -100
    return torch.randn(ROWS, 8, generator=generator), y


def learner(model, data, loss_func, precision="fp32", valid=None, **options):
    options = {"opt_func": torch.optim.SGD, "device": "cuda", **options}
    return switch(Learner(DataLoaders(data, valid), model, loss_func, independent_rows=True, **options), precision)


def room(precision="fp32"):
    return limited_to(ACTIVATIONS * (0.45 if precision == "fp32" else 0.25))


class Seen:
    """The rows of each forward pass, the gradients of each step, and what `after_batch` finds in the run."""

    def __init__(self):
        self.rows, self.gradients, self.batches = [], [], []
        self.cb = at(after_pred=self.after_pred, before_step=self.before_step, after_batch=self.after_batch)

    def after_pred(self, run):
        self.rows.append(len(run.yb[0]))

    def before_step(self, run):
        self.gradients.append(torch.cat([p.grad.flatten().cpu() for p in run.params]))

    def after_batch(self, run):
        self.batches.append((run.xb[0].cpu(), [y.cpu() for y in run.yb], run.loss_func, run.pred))


def gradient(loss, model):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


LOSSES = {
    "ignored labels": {},
    "class weights": {"weight": WEIGHT, "label_smoothing": 0.1},
    "sum": {"reduction": "sum"},
}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("kind", LOSSES)
def test_the_gradient_loss_and_predictions_are_the_whole_batchs(kind, precision, tolerance, capsys):
    (x, y), plain, seen = batch(), deep(), Seen()
    learn = learner(deep(), [(x, y)] * 2, nn.CrossEntropyLoss(**LOSSES[kind]), precision)
    with room(precision):
        learn.fit(1, 0.0, cbs=seen.cb)
    loss = F.cross_entropy(plain(x), y, **LOSSES[kind])
    assert max(seen.rows[-2:]) < ROWS and len(seen.gradients) == 2 and learn.recorder.skipped == []
    assert relative(seen.gradients[1], gradient(loss, plain)) < tolerance
    assert relative(seen.batches[1][-1], plain(x)) < tolerance
    assert learn.recorder.losses == pytest.approx([loss.item()] * 2, rel=tolerance)
    said = capsys.readouterr().out
    assert said.count("micro-batches of") == 1 and "BatchNorm" not in said


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_with_accumulation_clipping_and_a_penalty(precision, tolerance):
    def after_loss(run):
        run.loss = run.loss + 0.01 * run.params[0].square().sum()
        run.log(mean=run.xb[0].mean())

    (x, y), (x2, y2), plain, seen = batch(), batch(1), deep(), Seen()
    learn = learner(deep(), [(x[:50], y[-50:]), (x2, y2)], nn.CrossEntropyLoss(WEIGHT.clone()), precision)
    with room(precision):  # The first batch fits, so there are gradients to keep when the second does not.
        learn.fit(1, 1.0, cbs=[GradientAccumulation(300), GradientClip(0.1), at(after_loss=after_loss), seen.cb])
    xs, ys = torch.cat([x[:50], x2]), torch.cat([y[-50:], y2])
    expected = gradient(F.cross_entropy(plain(xs), ys, WEIGHT) + 0.01 * plain[0].weight.square().sum(), plain)
    step = nn.utils.parameters_to_vector(plain.parameters()) - torch.cat(
        [t.flatten() for t in exact_state(learn).values()]
    )
    assert expected.norm() > 0.1 and max(seen.rows) < ROWS
    assert relative(step, 0.1 * expected / expected.norm()) < 10 * tolerance
    assert learn.recorder.history[0]["mean"] == pytest.approx(xs.mean().item(), abs=1e-6)


def test_each_side_of_a_mix_counts_its_own_targets():
    plain, seen, mixes = deep(), Seen(), []
    learn = learner(deep(), [batch()], nn.CrossEntropyLoss(WEIGHT.clone()))
    with room():
        learn.fit(
            1,
            cbs=[seen.cb, MixUp(8.0), GradientAccumulation(1), at(after_loss=lambda run: mixes.append(run.loss_func))],
        )
    (x, (own, other), *_), share = seen.batches[0], mixes[0].share
    loss = share * F.cross_entropy(plain(x), own, WEIGHT) + (1 - share) * F.cross_entropy(plain(x), other, WEIGHT)
    assert max(seen.rows) < ROWS and relative(seen.gradients[0], gradient(loss, plain)) < 1e-5
    assert learn.recorder.losses == pytest.approx([loss.item()])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = deep(n_out=4)

    def forward(self, x):
        return self.net(x).split([3, 1], 1)


def test_each_head_counts_its_own_targets():
    (x, y), plain, seen = batch(), TwoHeads(), Seen()
    dls = DataLoaders([(x, y, x[:, :1])], n_inp=1)
    loss_func = HeadsLoss([nn.CrossEntropyLoss(), nn.MSELoss()], [1, 0.5])
    learn = Learner(dls, TwoHeads(), loss_func, torch.optim.SGD, device="cuda", independent_rows=True)
    with room():
        learn.fit(1, cbs=seen.cb)
    first, second = F.cross_entropy(plain(x)[0], y), F.mse_loss(plain(x)[1], x[:, :1])
    assert max(seen.rows) < ROWS and relative(seen.gradients[0], gradient(first + 0.5 * second, plain)) < 1e-5
    assert [learn.recorder.history[0][f"loss_{i}"] for i in (0, 1)] == pytest.approx([first.item(), second.item()])


def test_batch_norm_sees_each_micro_batch_once_and_the_split_is_remembered(capsys):
    (x, y), plain, tries = batch(), deep(nn.BatchNorm1d(256)), []
    learn = learner(deep(nn.BatchNorm1d(256)), [(x, y), (x, y), (x[-20:], y[-20:])], F.cross_entropy)
    learn.model[0].register_forward_pre_hook(lambda module, inputs: tries.append(len(inputs[0])))
    with room():
        learn.fit(1, 0.0)
    assert tries == [250, 125, *[62, 63] * 4, 20]
    for rows in (*x.split([62, 63] * 2), *x.split([62, 63] * 2), x[-20:]):
        plain(rows)
    torch.testing.assert_close(exact_state(learn), plain.state_dict())
    assert capsys.readouterr().out.count("micro-batches of 63, whose gradients are accumulated. BatchNorm") == 1


@pytest.mark.parametrize("cause", ["cancel", "not finite"])
def test_a_batch_is_dropped_whole(cause):
    (x, y), (bad, _), plain, seen = batch(), batch(), deep(), Seen()
    bad[-1] = 7.0 if cause == "cancel" else torch.nan
    learn = learner(deep(), [(x, y), (bad, y.flip(0)), (x, y)], F.cross_entropy, "fp16")
    cancel = at(after_loss=throw(CancelBatchException, lambda run: run.xb[0][-1, 0] == 7))
    with room("fp16"):
        learn.fit(1, cbs=[GradientAccumulation(2 * ROWS), cancel, seen.cb])
    assert max(seen.rows[-2:]) < ROWS and len(seen.gradients) == 1 and len(seen.batches[1][0]) == ROWS
    assert relative(seen.gradients[0], gradient(F.cross_entropy(plain(x), y), plain)) < 3e-3


def test_an_optimizers_closure_is_split_too():
    (x, y), plain = batch(), deep()
    learn = learner(deep(), [(x, y)], F.cross_entropy, opt_func=partial(torch.optim.LBFGS, max_iter=3))
    with room():
        learn.fit(1, 0.5)
    opt = torch.optim.LBFGS(plain.parameters(), 0.5, max_iter=3)
    opt.step(lambda: (opt.zero_grad(), (loss := F.cross_entropy(plain(x), y)).backward(), loss)[-1])
    torch.testing.assert_close(exact_state(learn), plain.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_validation_and_predictions(precision, tolerance):
    (x, y), plain, seen = batch(), deep(), Seen()
    learn = learner(
        deep(), [(x, y)], nn.CrossEntropyLoss(WEIGHT.clone()), precision, [(x, y)], metrics=accuracy, cbs=seen.cb
    )
    with limited_to(ACTIVATIONS / 16):
        scores, (probs, targets) = learn.validate(), learn.get_preds()
    assert max(seen.rows) < ROWS and targets.equal(y) and relative(probs, plain(x).softmax(1)) < tolerance
    assert scores["valid_loss"] == pytest.approx(F.cross_entropy(plain(x), y, WEIGHT).item(), rel=tolerance)
    assert scores["accuracy"] == pytest.approx((probs.argmax(1) == y)[y >= 0].float().mean().item())


def test_lr_find_gives_the_same_curve():
    whole, split = (learner(deep(), [batch(), batch(1)], F.cross_entropy) for _ in range(2))
    options = {"start_lr": 1e-3, "end_lr": 1, "num_it": 12, "show_plot": False}
    with room():
        found = split.lr_find(**options)
    assert list(found.losses) == pytest.approx(list(whole.lr_find(**options).losses), rel=1e-4)


def test_a_resume_with_the_same_memory_ends_with_the_same_bits():
    def fit(*cbs):
        learn = learner(deep(nn.BatchNorm1d(256), nn.Dropout()), [batch(), batch(1)], F.cross_entropy)
        with room():
            learn.fit(2, 0.1, cbs=cbs)
        return exact_state(learn)

    with pytest.raises(KeyboardInterrupt):
        fit(Checkpoint("run.pth"), at(before_batch=throw(KeyboardInterrupt, lambda run: run.epoch == 1)))
    resumed = []
    assert_same_bits(fit(Checkpoint("run.pth"), at(before_fit=lambda run: resumed.append(run.resumed))), fit())
    assert resumed == [True]


def test_where_the_smallest_micro_batches_do_not_fit_the_error_says_so():
    x, y = batch()
    model = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Linear(512, 512), nn.Linear(512, 3))
    learn, seen = learner(model, [(x[-7:], y[-7:])], F.cross_entropy), Seen()
    before = exact_state(learn)
    with limited_to(2**19), pytest.raises(torch.OutOfMemoryError, match=r"batch of 7 .* even in the smallest"):
        learn.fit(1, cbs=seen.cb)
    assert min(seen.rows) == 2
    assert_same_bits(exact_state(learn), before)


# The applications.


def segmentation():
    from learnkit.vision import SegmentationDataLoaders, unet_learner

    draw = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path(folder).mkdir(exist_ok=True)
    for i in range(10):
        mask = draw.integers(3, size=(64, 64), dtype=np.uint8)
        mask[: 6 * i] = 255
        Image.fromarray(draw.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(f"images/{i}.png")
        Image.fromarray(mask).save(f"masks/{i}.png")
    dls = SegmentationDataLoaders.from_folders(
        "images", "masks", codes=list("abc"), size=64, bs=8, ignore=255, num_workers=0
    )
    return partial(unet_learner, dls, "test_resnet", False), lambda net, xb, y: F.cross_entropy(
        net(*xb), y, ignore_index=255
    )


def table():
    from learnkit.tabular import TabularDataLoaders, tabular_learner

    draw = np.random.default_rng(0)
    df = pd.DataFrame(
        {
            "size": draw.normal(size=1280),
            "town": draw.choice(list("abc"), 1280),
            "sold": draw.choice(["no", "yes"], 1280),
        }
    )
    dls = TabularDataLoaders.from_df(df, "sold", bs=1024)
    return partial(tabular_learner, dls), lambda net, xb, y: F.cross_entropy(net(*xb), y)


def text_classifier():
    from learnkit.text import TextDataLoaders, text_classifier_learner
    from tests.text import tiny

    dls = TextDataLoaders.from_df(tiny.questions(80), bs=64)
    return partial(text_classifier_learner, dls, tiny.encoder()), lambda net, xb, y: F.cross_entropy(
        net(**xb[0]).logits, y
    )


def language_model():
    from learnkit.text import TextDataLoaders, language_model_learner
    from tests.text import tiny

    def loss(net, xb, y):
        return F.cross_entropy(net(**xb[0]).logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    df = tiny.questions(80).rename(columns={"text": "category", "category": "text"})  # The answers differ in length.
    dls = TextDataLoaders.from_df(df, prompt_col="text", bs=64)
    return partial(language_model_learner, dls, tiny.decoder(chat=True)), loss


@pytest.mark.parametrize("application", [segmentation, table, text_classifier, language_model])
def test_the_applications_split_by_themselves(application):
    make, plain_loss = application()
    learn, seen, kept = make(device="cuda").unfreeze(), Seen(), []
    learn.lr, learn.keep_eval = 0.0, type(learn.model)  # With no dropout, and fixed statistics.
    scores, needed = learn.validate(), peak_of(lambda: learn.fit(steps=1))
    keep = at(after_backward=lambda run: kept.append(map_tensors(torch.Tensor.cpu, (run.xb, *run.yb))))
    with limited_to(0.6 * needed):
        learn.fit(steps=1, cbs=[at(after_pred=seen.after_pred, before_step=seen.before_step), keep])
    plain = copy.deepcopy(learn.model).cpu().eval()
    loss = plain_loss(plain, *kept[0])
    loss.backward()
    by_parameter = dict(zip(learn.model.parameters(), plain.parameters(), strict=True))
    expected = [by_parameter[p].grad for group in learn.opt.param_groups for p in group["params"]]
    assert seen.rows[-2] < len(kept[0][1]) and learn.recorder.losses == pytest.approx([loss.item()], rel=1e-4)
    assert relative(seen.gradients[0], torch.cat([grad.flatten() for grad in expected])) < 1e-4
    with limited_to(0.7 * peak_of(learn.validate)):
        assert learn.validate() == pytest.approx(scores, rel=1e-4)


class Branches(nn.Module):
    """Its backward pass runs out in one branch, while the other waits in autograd's queue."""

    def __init__(self):
        super().__init__()
        self.waiting, self.failing = deep(), nn.Linear(8, 3)

    def forward(self, x):
        waiting, failing = self.waiting(x), self.failing(x)
        failing.register_hook(throw(torch.OutOfMemoryError, lambda grad: len(grad) == ROWS))
        return waiting + failing


def test_a_backward_pass_that_runs_out_leaves_no_activations():
    learn, in_use = learner(Branches(), [batch()], F.cross_entropy), []
    learn.model.register_forward_pre_hook(lambda *call: in_use.append(torch.cuda.memory_allocated()))
    learn.fit(1)
    before, retried, _ = in_use
    assert retried - before < ACTIVATIONS / 10
