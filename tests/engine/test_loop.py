import copy
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import learnkit
from learnkit import Callback, DataLoaders, Learner
from learnkit.engine.events import EVENTS
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, learner, mlp, switch, throw

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "rmsprop": partial(torch.optim.RMSprop, weight_decay=0.1),
}


def by_hand(model, opt, train, valid, epochs):
    losses = []
    for _ in range(epochs):
        model.train()
        for x, y in train:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            opt.zero_grad()
            losses.append(loss.item())
        model.eval()
        for x, _ in valid:
            model(x)
    return losses


def both_ways(opt_func, precision="fp32", **kwargs):
    data = TensorDataset(*blobs())
    train, valid = DataLoader(data, 16, shuffle=True), DataLoader(data, 32)
    model = nn.Sequential(mlp(), nn.Dropout(0.2))
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    losses = by_hand(twin, opt_func(twin.parameters(), lr=0.01), train, valid, 3)
    torch.manual_seed(1)
    learn = Learner(DataLoaders(train, valid), model, F.cross_entropy, device="cpu", **{"opt_func": opt_func, **kwargs})
    switch(learn, precision).fit(3, 0.01)
    return learn, dict(twin.state_dict()), losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fp32_gives_the_bits_of_a_hand_written_loop(name):
    learn, state, losses = both_ways(OPTIMIZERS[name])
    assert_same_bits(exact_state(learn), state)
    assert learn.recorder.losses == losses


def test_the_default_optimizer_is_fused_adamw_without_decay_on_norms_and_biases():
    def reference(params, lr):
        params = list(params)
        groups = [{"params": [p for p in params if p.ndim > 1]}, {"params": [p for p in params if p.ndim == 1]}]
        groups[1]["weight_decay"] = 0
        return torch.optim.AdamW(groups, lr, fused=True)

    default = learnkit.engine.optim.groups.default_optimizer
    torch.manual_seed(0)
    data, model = batches(*blobs()), mlp()
    twin = copy.deepcopy(model)
    learn = Learner(DataLoaders(data), model, device="cpu")
    learn.fit(2, 0.01)
    by_hand(twin, reference(twin.parameters(), 0.01), data, [], 2)
    assert learn.opt_func is default
    assert_same_bits(exact_state(learn), dict(twin.state_dict()))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 2e-2)])
def test_half_tracks_the_hand_written_loop(precision, tolerance):
    learn, state, losses = both_ways(OPTIMIZERS["sgd"], precision)
    torch.testing.assert_close(exact_state(learn), state, atol=tolerance, rtol=0)
    assert learn.recorder.losses == pytest.approx(losses, abs=tolerance)
    assert learn.recorder.losses != losses


class Spy(Callback):
    def __init__(self):
        self.seen = []
        for event in EVENTS:
            vars(self)[event] = partial(self._scope if event.startswith("around") else self._note, event)

    def _note(self, event, run):
        self.seen.append(event)

    def _scope(self, event, run):
        self.seen.append(f"({event}")
        try:
            yield
        finally:
            self.seen.append(")")


def one_batch_learner(**kwargs):
    data = batches(*blobs(16))
    return Learner(DataLoaders(data, data), mlp(), **kwargs)


FORWARD = "before_batch (around_batch (around_forward ) after_pred after_loss"
VALIDATE = f"(around_inference (around_phase before_validate {FORWARD} ) after_batch batch_done after_validate ) )"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_order_of_events(precision):
    learn, spy = switch(one_batch_learner(), precision), Spy()
    learn.fit(1, cbs=spy)
    step = "before_backward ) after_backward prepare_grads before_step after_step after_batch batch_done"
    train = f"(around_phase before_train {FORWARD} {step} after_train )"
    epoch = f"(around_epoch before_epoch {train} {VALIDATE} score_epoch after_epoch epoch_done )"
    assert " ".join(spy.seen) == f"(around_fit (around_run before_fit {epoch} after_fit ) )"
    spy.seen.clear()
    learn.validate(cbs=spy)
    assert " ".join(spy.seen) == f"(around_run {VALIDATE} )"
    assert spy not in learn.cbs


@pytest.mark.parametrize(
    ("signal", "event", "goes_on_at", "steps"),
    [
        (learnkit.CancelBackwardException, "before_backward", "after_backward", False),
        (learnkit.CancelStepException, "before_step", "after_batch", False),
        (learnkit.CancelBatchException, "after_loss", "after_batch", False),
        (learnkit.CancelTrainException, "after_pred", "after_train", False),
        (learnkit.CancelValidException, "before_validate", "after_validate", True),
        (learnkit.CancelEpochException, "before_step", "score_epoch", False),
        (learnkit.CancelFitException, "after_backward", "after_fit", False),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_cancel_skips_what_it_names(signal, event, goes_on_at, steps, precision):
    learn, spy = switch(one_batch_learner(), precision), Spy()
    before = exact_state(learn)["1.weight"]
    learn.fit(1, cbs=[spy, at(**{event: throw(signal, lambda run: run.training != steps)})])
    assert next(name for name in spy.seen[spy.seen.index(event) + 1 :] if name != ")") == goes_on_at
    assert torch.equal(exact_state(learn)["1.weight"], before) != steps
    assert all(p.grad is None for p in learn.model.parameters())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cancelled_batches_add_up_their_gradients(precision):
    x, y = blobs(32)
    model, states = mlp(norm=False), []
    for data, cbs, lr in (
        (batches(x, y, 16), at(before_step=throw(learnkit.CancelBatchException, lambda run: run.iter == 0)), 0.5),
        (batches(x, y, 32), (), 1.0),
    ):
        learn = switch(Learner(DataLoaders(data), copy.deepcopy(model), opt_func=torch.optim.SGD), precision)
        learn.fit(1, lr, cbs=cbs)
        states.append(exact_state(learn))
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("signal", [learnkit.CancelBatchException, learnkit.CancelTrainException])
def test_a_cancel_after_the_step_does_not_use_its_gradients_again(signal, precision):
    states = []
    for cbs in ((), at(after_step=throw(signal))):
        torch.manual_seed(0)
        (learn := switch(one_batch_learner(), precision)).fit(2, cbs=cbs)
        states.append(exact_state(learn))
    assert_same_bits(*states)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_whose_error_a_scope_catches_is_not_taken_for_an_overflow(precision):
    def around_batch(run):
        with suppress(torch.OutOfMemoryError):
            yield

    run_out = throw(torch.OutOfMemoryError, lambda run: run.training and run.iter == 2)
    (learn := switch(learner(), precision)).fit(1, cbs=at(around_batch=around_batch, after_pred=run_out))
    assert learn.recorder.skipped == [] and len(learn.recorder.losses) == 4


def test_stop_ends_the_fit_after_the_epoch_is_recorded():
    learn = learner()
    learn.fit(5, cbs=at(after_epoch=lambda run: setattr(run, "stop", run.epoch == 1)))
    assert len(learn.recorder.history) == 2
    learn.fit(5, cbs=at(after_epoch=throw(learnkit.CancelFitException)))
    assert len(learn.recorder.history) == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("call", [1, 2, 3, 5])  # In half, the first two are the audit's.
def test_ctrl_c_inside_forward_leaves_the_process_as_it_was(precision, call, device):
    class Interrupted(nn.Identity):
        calls = 0

        def forward(self, x):
            Interrupted.calls += 1
            if Interrupted.calls == call:
                raise KeyboardInterrupt
            return x

    learn = switch(learner(nn.Sequential(mlp(), Interrupted()), device=device), precision)
    with pytest.raises(KeyboardInterrupt) as kept:  # A notebook keeps the exception too.
        learn.fit(1)
    assert not torch.is_autocast_enabled(device.type)
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()
    assert all(p.grad is None for p in learn.model.parameters())
    assert learn.precision == precision
    assert learn.model[0][1].weight.element_size() == (4 if precision == "fp32" else 2)
    assert learn.pins == {}
    unrelated = mlp()
    losses = by_hand(unrelated, torch.optim.SGD(unrelated.parameters(), 0.1), batches(*blobs()), [], 3)
    assert losses[-1] < losses[0]
    learn.fit(3, 1e-2)
    assert learn.recorder.history[-1]["train_loss"] < learn.recorder.history[0]["train_loss"]
    assert kept.type is KeyboardInterrupt


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("on_batch_end", "after_batch"),
        ("on_epoch_begin", "before_epoch"),
        ("on_train_start", "before_train"),
        ("after_bacth", "after_batch"),
        ("aftr_epoch", "after_epoch"),
        ("begin_fit", "before_fit"),
        ("before_validation", "before_validate"),
        ("after_cancel_batch", "after_batch"),
        ("before_forward", "before_backward"),
    ],
)
def test_a_hook_with_a_wrong_name_is_refused(wrong, right):
    with pytest.raises(TypeError, match=f"Mine.{wrong} .* Did you mean {right}"):
        type("Mine", (Callback,), {wrong: lambda self, run: None})


def test_a_hook_without_the_run_is_refused_and_helpers_are_not():
    with pytest.raises(TypeError, match=r"def after_batch\(self, run\)"):
        type("Mine", (Callback,), {"after_batch": lambda self: None})
    assert type("Mine", (Callback,), {"plot": lambda self: 1, "_after_all": lambda self: 2})().plot() == 1


def test_a_helper_may_be_named_like_an_event():
    class Warm(Callback):
        def after_batch(self, run):
            if run.training and run.step == 2:
                self.after_warmup(run)

        def after_warmup(self, run):
            self.warm_at = run.iter

    learner().fit(1, cbs=(cb := Warm()))
    assert cb.warm_at == 1


def test_an_error_in_a_callback_names_it_and_one_passing_through_does_not():
    class Broken(Callback):
        def after_loss(self, run):
            raise ValueError("no good")

    class Bystander(Callback):
        @contextmanager
        def around_batch(self, run):
            yield

    with pytest.raises(ValueError, match="no good") as caught:
        learner().fit(1, cbs=[Bystander, Broken])
    assert str(caught.value) == "no good\nRaised by the callback Broken, at after_loss."


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_callback_can_predict_in_mid_fit(precision):
    states = []
    for predicts in (False, True):
        torch.manual_seed(0)
        learn = switch(learner(), precision)
        hook = lambda run, learn=learn: learn.predict(blobs(1)[0][0])  # noqa: E731
        learn.fit(2, cbs=[at(after_backward=hook, after_epoch=hook)] * predicts)
        states.append(exact_state(learn))
    assert_same_bits(*states)


def test_a_loader_without_a_length_gets_its_schedule_by_steps():
    class Stream:
        def __iter__(self):
            return iter(batches(*blobs()))

    learn, sized = Learner(DataLoaders(Stream(), Stream()), mlp()), Learner(DataLoaders(batches(*blobs())), mlp())
    with pytest.raises(ValueError, match="Pass steps="):
        learn.fit_one_cycle(2, 0.1)
    learn.fit_one_cycle(steps=12, lr_max=0.1)
    sized.fit_one_cycle(2, 0.1)
    assert learn.recorder.lrs == sized.recorder.lrs


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_bad_input_names_the_fix_and_leaves_the_learner_usable(precision):
    class Dry:
        def __iter__(self):
            return iter(data)

    x, y = blobs()
    data = batches(x, y)
    learn = switch(Learner(DataLoaders(Dry()), mlp(), device="cpu"), precision)
    data[1] = (x[:16], torch.full((16,), 7))
    with pytest.raises(ValueError, match=r"label 7 .* only 3 classes"):
        learn.fit(1)
    data.clear()
    with pytest.raises(ValueError, match="training loader gave no batches"):
        learn.fit(1)
    with pytest.raises(ValueError, match="no validation data"):
        learn.validate()
    with pytest.raises(ValueError, match="whole number"):
        learn.fit(1e-3)
    with pytest.raises(TypeError, match="not a callback"):
        learn.fit(1, cbs=[print])
    data += batches(x, y)
    learn.fit(1)
    assert len(learn.recorder.losses) == 6
