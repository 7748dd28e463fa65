"""What must hold for each callback in the package."""

import inspect
import re
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from learnkit import Callback, DataLoaders, Learner, callbacks
from learnkit.callbacks import EMA, ParamScheduler, SchedCos
from learnkit.engine.events import EVENTS
from tests.helpers import assert_same_bits, at, batches, blobs, exact_state, switch

OPTIONS = {
    callbacks.Checkpoint: ["run.pth"],
    ParamScheduler: [{"lr": SchedCos(0.01, 0.001), "wd": SchedCos(0.3, 0.2), "mom": SchedCos(0.7, 0.6)}],
}
ALL = [cb for cb in vars(callbacks).values() if inspect.isclass(cb) and issubclass(cb, Callback)]
ADDED = [cb for cb in ALL if cb.__name__ not in ("Recorder", "ProgressCallback", "Distributed")]

# These change what the others see, or which weights a fit ends with. The rest can be tested in one fit.
ALONE = [callbacks.Checkpoint, callbacks.GradientAccumulation, callbacks.MixedPrecision, callbacks.SaveModelCallback]
GROUPS = {cb.__name__: [cb] for cb in ALONE} | {"the rest": [cb for cb in ADDED if cb not in ALONE]}


def image_learner(precision):
    torch.manual_seed(0)
    x, y = blobs(24, features=16)
    data = batches(x.view(-1, 1, 4, 4), y, 8)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    return switch(Learner(DataLoaders(data, data[:1]), model, nn.CrossEntropyLoss()), precision)


def failing(event, error, learn, trained):
    """Raises once, in the second epoch where the event allows, and notes the weights that training left."""
    errors = [error]

    def hook(run):
        if errors and (run.epoch > 0 or event in ("around_fit", "around_run", "before_fit")):
            raise errors.pop()
        return nullcontext()

    def note(run):
        try:
            yield
        finally:
            if run.training:
                trained[:] = [exact_state(learn)]

    return [at(around_phase=note), at(**{event: hook})]


@pytest.mark.parametrize(("precision", "error"), [("fp32", KeyError), ("fp16", KeyboardInterrupt)])
@pytest.mark.parametrize("kinds", GROUPS.values(), ids=GROUPS)
def test_an_error_at_any_event_leaves_the_learner_usable(kinds, precision, error):
    for event in EVENTS:
        Path(event).mkdir()
        learn = image_learner(precision)
        learn.path = Path(event)
        trained, threads = [exact_state(learn)], set(threading.enumerate())
        hypers = [(group["betas"], group["weight_decay"]) for group in learn.opt.param_groups]
        cbs = [*(kind(*OPTIONS.get(kind, ())) for kind in kinds), *failing(event, error, learn, trained)]
        with pytest.raises(error):
            learn.fit(2, cbs=cbs)
        assert learn.precision == precision and not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
        assert all(p.grad is None for p in learn.model.parameters())
        assert hypers == [(group["betas"], group["weight_decay"]) for group in learn.opt.param_groups]
        assert set(threading.enumerate()) <= threads
        if (kinds, event) != ([callbacks.SaveModelCallback], "after_fit"):
            assert_same_bits(exact_state(learn), trained[0])
        plain = image_learner(precision)
        plain.model.load_state_dict(exact_state(learn))
        assert learn.validate() == plain.validate()
        learn.fit(2, cbs=cbs)
        assert learn.validate()["valid_loss"] < 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "event", ["around_phase", "before_validate", "around_forward", "after_batch", "after_validate"]
)
def test_an_interrupted_prediction_leaves_no_average_in_the_model(precision, event):
    learn = image_learner(precision).add_cb(EMA)
    learn.fit(2)
    state, preds = exact_state(learn), learn.get_preds()[0]

    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learn.get_preds(cbs=at(**{event: interrupt}))
    assert_same_bits((exact_state(learn), learn.get_preds()[0]), (state, preds))


@pytest.mark.parametrize("kind", ADDED)
def test_each_can_stay_on_the_learner_for_every_method(kind):
    learn = image_learner("fp16").add_cb(kind(*OPTIONS.get(kind, ())))
    learn.load(learn.save("untrained")).validate()
    learn.lr_find(num_it=6, show_plot=False)
    assert [file.name for file in Path().rglob("*") if file.is_file()] == ["untrained.pth"]
    learn.fit(2)
    preds = learn.get_preds()[0]
    learn.load(learn.save("trained"))
    torch.testing.assert_close(learn.predict(learn.dls.valid.first(1)[0][0])[2], preds[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ALL)
def test_no_callback_names_another(kind):
    others = [other.__name__ for other in ALL if not issubclass(kind, other)]
    assert not re.findall(rf"\b({'|'.join(others)})\b", inspect.getsource(kind))


def test_the_outline_has_every_event_with_its_callbacks(capsys):
    image_learner("fp16").add_cb(EMA).show_training_loop(cbs=callbacks.GradientClip)
    lines = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()]
    acting = {event: names for event, *names in lines}
    assert set(acting) == set(EVENTS)
    assert (acting["before_step"], acting["after_step"], acting["after_pred"]) == (["GradientClip"], ["EMA"], [])
    assert "MixedPrecision" in acting["around_forward"]


def test_the_outline_is_in_the_order_of_the_loop(capsys):
    fired = []

    def hook(event):
        def around(run):
            fired.append(event)
            yield

        return around if event.startswith("around") else lambda run: fired.append(event)

    data = batches(*blobs(4))
    learn = Learner(DataLoaders(data, data), nn.Linear(8, 3))
    learn.show_training_loop()
    shown = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    learn.fit(1, cbs=at(**{event: hook(event) for event in EVENTS}))
    assert shown == fired


@pytest.mark.parametrize("event", EVENTS)
def test_an_error_names_the_callback_and_the_event(event):
    culprit = type("Culprit", (Callback,), {event: lambda self, run: 1 / 0})
    with pytest.raises(ZeroDivisionError, match=f"Culprit, at {event}"):
        image_learner("fp32").fit(1, cbs=culprit)
