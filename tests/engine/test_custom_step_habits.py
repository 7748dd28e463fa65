"""Steps as people write them: with guards, counters, second loaders, and mistakes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, ReduceLROnPlateau, StepLR

from learnkit import CheckpointError, DataLoaders, Learner, Normalize, accuracy
from learnkit.callbacks import EMA, Checkpoint, GradientAccumulation
from tests.custom_steps import DATA, SGD, Gan, Sam, learner_for, mlp
from tests.helpers import assert_same_bits, at, blobs, exact_state, switch, throw
from tests.precision.hard_models import CASES


def stepping(step, precision="fp32", **options):
    torch.manual_seed(0)
    learn = Learner(DataLoaders(DATA, DATA[:2]), mlp(8, 3), nn.CrossEntropyLoss(), step=step, device="cpu", **options)
    return switch(learn, precision)


def plain_loss(run):
    return run.compute_loss(run.forward())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_that_zeroes_its_gradients_keeps_those_that_were_accumulated(precision):
    learn = learner_for(Sam(), precision, DATA[:4], opt_func=torch.optim.SGD, lr=0.5)
    model, total = learner_for(Sam()).model, {}
    for x, y in DATA[:4]:
        F.cross_entropy(model(x), y).backward()
        come_back = Sam.climb(model)
        F.cross_entropy(model(x), y).backward()
        come_back()
        total = {name: total.get(name, 0) + p.grad for name, p in model.named_parameters()}
        model.zero_grad()
    learn.fit(1, cbs=GradientAccumulation(64))
    expected = {name: p.detach() - 0.5 * total[name] / 4 for name, p in model.named_parameters()}
    torch.testing.assert_close(exact_state(learn), expected, rtol=0, atol=1e-6 if precision == "fp32" else 5e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_audits_and_checkpoints_draw_nothing_from_a_second_loader(precision):
    unlabelled, drawn = iter(enumerate(DATA)), []

    def step(run):
        loss = plain_loss(run)
        if run.training:
            i, (x, _) = next(unlabelled)
            drawn.append(i)
            loss = loss + run.model(x).square().mean()
        run.update(loss)

    with pytest.raises(TypeError, match="state_dict"):
        stepping(step, precision).fit(1, cbs=Checkpoint("run.pth"))
    step.state_dict, step.load_state_dict = dict, lambda state: None
    stepping(step, precision).fit(1, cbs=Checkpoint("run.pth"))
    assert drawn == list(range(10))


def test_the_audit_leaves_the_rates_of_a_scheduler_that_the_step_steps():
    def step(run):
        run.update(plain_loss(run))
        scheduler.step()

    learn = stepping(step, "fp16")
    scheduler = ExponentialLR(learn.opt, 0.5)
    learn.fit(1)
    assert learn.recorder.lrs == pytest.approx([1e-3 * 0.5**i for i in range(10)])


def test_a_step_that_does_nothing_in_validation_is_audited_all_the_same(capsys):
    def step(run):
        if run.training:
            run.update(run.model(*run.xb).square().mean())

    case = CASES["rms norm of x300"]
    learn = Learner(DataLoaders([(case.x(),)] * 2, [(case.x(),)]), case.model(), step=step).to_fp16()
    learn.fit(2)
    assert len(learn.pins) == 1 and capsys.readouterr().out.count("no loss in validation") == 1


def test_an_update_behind_a_guard_still_gives_validation_its_scores():
    def step(run):
        loss = plain_loss(run)
        if run.training:
            run.update(loss)

    guarded, default = stepping(step, metrics=accuracy), stepping(None, metrics=accuracy)
    for learn in (guarded, default):
        learn.fit(1)
    assert guarded.validate() == default.validate()


def test_an_error_in_validation_is_not_taken_for_a_need_of_gradients():
    errors = [RuntimeError("once")]

    def step(run):
        if errors:
            raise errors.pop()
        run.update(plain_loss(run))

    with pytest.raises(RuntimeError, match="once"):
        stepping(step).validate()


def test_the_function_sees_one_step_number_for_a_batch():
    seen, after = [], []

    def step(run):
        for _ in range(2):
            run.update(plain_loss(run))
            seen.extend([run.step] * run.training)

    stepping(step).fit(steps=3, cbs=at(after_step=lambda run: after.append(run.step)))
    assert seen == [0, 0, 1, 1, 2, 2] and after == [1, 1, 2, 2, 3, 3]


def annealed(kind, beta=1.0):
    count, state, centre = 0, {"count": 0}, torch.zeros(3)

    def loss(run, n):
        return plain_loss(run) + beta * min(1, n / 20) * (run.pred - centre).square().mean()

    def by_run(run):
        run.update(loss(run, run.step))

    def by_nonlocal(run):
        nonlocal count
        count += run.update(loss(run, count))

    def by_dict_and_tensor(run):
        if run.update(loss(run, state["count"])):
            state["count"] += 1
            centre.lerp_(run.pred.detach().mean(0), 0.1)

    class ByAttribute:
        def __init__(self):
            self.count = 0

        def __call__(self, run):
            self.count += run.update(loss(run, self.count))

    return stepping([by_run, by_nonlocal, by_dict_and_tensor, ByAttribute()][kind])


def interrupt(learn):
    with pytest.raises(ZeroDivisionError):
        learn.fit(
            3, cbs=[Checkpoint("run.pth", every=5), at(after_step=throw(ZeroDivisionError, lambda r: r.step > 15))]
        )


@pytest.mark.parametrize("kind", range(4))
def test_a_steps_own_counters_resume(kind):
    interrupt(annealed(kind))
    (resumed := annealed(kind)).fit(3, cbs=Checkpoint("run.pth", every=5))
    (unbroken := annealed(kind)).fit(3)
    assert_same_bits(exact_state(resumed), exact_state(unbroken))


def test_an_edit_to_a_term_that_starts_at_zero_is_refused():
    interrupt(annealed(0))
    with pytest.raises(CheckpointError, match="step function"):
        annealed(0, beta=4.0).fit(3, cbs=Checkpoint("run.pth", every=5))


def test_the_average_follows_networks_that_are_frozen_in_turn():
    def after_two_fits(freezes):
        def step(run):
            for name, sign in (("generator", -1), ("critic", 1)):
                run.model.requires_grad_(not freezes)[name].requires_grad_()
                run.update(sign * run.model.critic(run.model.generator(run.xb[0][:, :4])).mean(), name)

        learn = learner_for(Gan())
        learn.step = step
        for _ in range(2):
            learn.fit(2, cbs=EMA())
        return exact_state(learn)

    torch.testing.assert_close(after_two_fits(True), after_two_fits(False), atol=1e-5, rtol=0)


OUTSIDE = nn.Linear(1, 1)


def fake_score(run):
    return run.model.critic(run.model.generator(run.xb[0][:, :4])).mean()


@pytest.mark.parametrize(
    "step, line",
    [
        (lambda run: run.update(run.model.critic(run.xb[0]).mean(), "generator"), "'generator' depends on none"),
        (lambda run: run.update(fake_score(run), "critic"), "has not updated 'generator'"),
        (lambda run: run.update(OUTSIDE(fake_score(run)[None])), "a Linear that is not in the model"),
    ],
)
def test_what_a_step_leaves_untrained_gets_one_message(step, line, capsys):
    learn = learner_for(Gan())
    learn.fit(1)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Training", "epoch", "0"]
    learn.step = step
    learn.fit(2)
    assert capsys.readouterr().out.count(line) == 1


def test_a_single_parameter_can_have_an_optimizer():
    model = nn.ModuleDict({"net": mlp(8, 3)})
    model.log_alpha = nn.Parameter(torch.zeros(()))

    def step(run):
        run.update(F.cross_entropy(model.net(*run.xb), *run.yb), "net")
        run.update((model.log_alpha - 1).square(), "log_alpha")

    plain = partial(torch.optim.SGD, lr=0.25)
    Learner(DataLoaders(DATA[:2]), model, step=step, opt_func={"net": SGD, "log_alpha": plain}).fit(1)
    assert model.log_alpha == 0.75


@pytest.mark.parametrize(
    "given, function",
    [
        (partial(StepLR, step_size=3), lambda opt, steps: StepLR(opt, 3)),
        (CosineAnnealingLR, lambda opt, steps: CosineAnnealingLR(opt, steps)),
        (lambda opt: StepLR(opt, 2), lambda opt, steps: StepLR(opt, 2)),
    ],
)
def test_a_scheduler_may_be_a_class_or_a_partial(given, function):
    (ours := stepping(None)).fit(1, scheduler=given)
    (theirs := stepping(None)).fit(1, scheduler=function)
    assert ours.recorder.lrs == theirs.recorder.lrs and len(set(ours.recorder.lrs)) > 2


def test_mistakes_are_refused_before_training():
    learn = stepping(None)
    with pytest.raises(TypeError, match="lacks gamma"):
        learn.fit(1, scheduler=ExponentialLR)
    with pytest.raises(ValueError, match="mode='min'"):
        learn.fit(1, scheduler=partial(ReduceLROnPlateau, mode="max"))
    assert not learn.recorder.losses
    with pytest.raises(TypeError, match="def step"):
        stepping(lambda model, batch: None)
    with pytest.raises(TypeError, match=r"learn\.opt"):
        stepping(None, opt_func=SGD(learn.model.parameters())).fit(1)
    with pytest.raises(TypeError, match="n_inp="):
        Learner(DataLoaders([(*DATA[0], DATA[0][1])]), mlp(8, 3), nn.CrossEntropyLoss()).fit(1)


def test_a_total_among_the_parts_of_a_loss_is_not_added_to_them():
    def loss(pred, y):
        fit, size = F.cross_entropy(pred, y), pred.square().mean()
        return {"total": fit + 0.1 * size, "fit": fit, "size": size}

    scores = Learner(DataLoaders(DATA, DATA), mlp(8, 3), loss).validate()
    assert scores["valid_loss"] == pytest.approx(scores["valid_fit"] + 0.1 * scores["valid_size"])


@pytest.mark.parametrize("n_targets", [1, 2])
def test_a_loss_over_several_outputs_does_not_broadcast(n_targets):
    class TwoHeads(nn.Linear):
        def forward(self, x):
            return super().forward(x).split([3, 1], 1)

    x, y = blobs(16)
    dls = DataLoaders(*[[(x, *(y, x[:, 0])[-n_targets:])]] * 2, n_inp=1)
    learn = Learner(dls, model := TwoHeads(8, 4), lambda pred, *yb: (pred[1] - yb[-1]).square().mean(), device="cpu")
    assert learn.validate()["valid_loss"] == pytest.approx(F.mse_loss(model(x)[1][:, 0], x[:, 0]).item())


def test_two_views_are_both_normalized_or_are_a_question():
    x, y = blobs(16)
    (views, _), *_ = DataLoaders([([x, 2 * x], y)], normalize=Normalize(1.0, 2.0, input=0)).train
    assert_same_bits(list(views), [(x - 1) / 2, (2 * x - 1) / 2])
    with pytest.raises(ValueError, match=r"input=\[0\].*pairs=False"):
        list(DataLoaders([([x, 2 * x], y)], normalize=Normalize(1.0, 2.0)).train)
