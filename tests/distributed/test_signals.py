"""What one process raises, all do, and none is left waiting."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import learnkit
from learnkit import CancelBatchException, CancelFitException, Learner, ProcessError
from learnkit.callbacks import EMA, TerminateOnNaNCallback
from learnkit.engine.events import EVENTS
from tests.distributed.shared import (
    SGD,
    accumulating,
    assert_alike,
    assert_in_step,
    in_order,
    learner,
    plain_torch,
    printed,
)
from tests.helpers import at, batches, blobs, exact_state, mlp, switch, throw

PASSES = EVENTS[EVENTS.index("before_batch") : EVENTS.index("after_backward") + 1]
STEP = ("prepare_grads", "before_step", "after_step")
BATCH = (*PASSES, *STEP, "after_batch", "batch_done")
PLACES = {
    "CancelBackwardException": ["before_backward"],
    "CancelStepException": STEP,
    "CancelBatchException": PASSES + STEP,
    "CancelTrainException": ("before_train", *BATCH),
    "CancelEpochException": ("before_epoch", "after_pred", "after_batch", "after_train", "after_validate"),
    "CancelFitException": EVENTS,
}


def once_at(event, error, leaving=False):
    """Raises at the event's first time; for a batch's event, in the second batch, which ends an accumulated step."""
    errors = [error]

    def hook(run):
        if errors and (event not in BATCH or (run.training and run.iter == 1)):
            raise errors.pop()
        return nullcontext()

    def around(run):
        yield
        hook(run)

    return at(**{event: around if leaving else hook})


def ways(events):
    return [(event, leaving) for event in events for leaving in (False, True)[: 1 + event.startswith("around")]]


@pytest.mark.parametrize(("precision", "n_acc"), [("fp16", 16), ("fp32", 32)])
@pytest.mark.parametrize("signal", PLACES)
def test_a_cancel_in_one_process_is_a_cancel_in_all(rank, signal, precision, n_acc):
    def outcome(*cbs):
        torch.manual_seed(0)
        learn, steps = learner(precision=precision, data=blobs(120)), []
        learn.fit(1, cbs=[*accumulating(n_acc), at(after_fit=lambda run: steps.append(run.step)), *cbs])
        weights = torch.cat([t.flatten() for t in exact_state(learn).values()]).tolist()
        return weights, steps, learn.pins, learn.recorder.loss_scales, learn.recorder.skipped

    outcomes = []
    for event, leaving in ways(PLACES[signal]):
        cancel = partial(once_at, event, getattr(learnkit, signal), leaving)
        outcomes.append(outcome(cancel()) if rank else outcome())  # Only the one that cancels has the callback at all.
        assert outcomes[-1] == outcome(cancel()), event
    assert_alike(outcomes)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_that_one_process_cancels_is_left_out(rank, precision):
    model, (x, y) = mlp(norm=False), blobs(96)
    expected = plain_torch(model, batches(x, y, 32)[::2])
    learn = switch(Learner(in_order(x, y, 16), model, nn.CrossEntropyLoss(), SGD), precision)
    learn.fit(1, 0.05, cbs=at(after_pred=throw(CancelBatchException, lambda run: rank == run.iter == 1)))
    torch.testing.assert_close(exact_state(learn), expected, atol=1e-5 if precision == "fp32" else 1e-3, rtol=0)
    assert_in_step(learn)


def test_of_two_cancels_at_once_the_wider_holds(rank):
    learn = learner()
    learn.fit(3, cbs=once_at("before_batch", [CancelBatchException, CancelFitException][rank]))
    assert len(learn.recorder.losses) == 1 and not learn.recorder.history


def test_one_process_may_set_stop(rank):
    learn = learner()
    learn.fit(4, cbs=at(after_epoch=lambda run: setattr(run, "stop", rank == run.epoch == 1)))
    assert len(learn.recorder.history) == 2


def test_cancels_in_validation(rank):
    learn, second = learner(bs=8), lambda run: not run.training and rank == run.iter == 1
    whole = learn.get_preds()[0]
    for signal in (CancelBatchException, learnkit.CancelValidException):  # Process 1's second batch is its last.
        assert learn.get_preds(cbs=at(before_batch=throw(signal, second)))[0].equal(whole[[*range(24), *range(32, 40)]])
    learn.fit(3, cbs=at(after_pred=throw(CancelFitException, second)))
    assert len(learn.recorder.losses) == 10
    assert_in_step(learn)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_error_in_one_process_reaches_the_other_and_both_can_go_on(rank, precision):
    learn = learner(mlp(), precision, data=blobs(80), cbs=EMA())
    for failing, (event, leaving) in enumerate(ways(EVENTS)):
        fails = rank == failing % 2
        with pytest.raises(KeyError if fails else ProcessError, match="the real cause"):
            learn.fit(1, cbs=[once_at(event, KeyError("the real cause"), leaving)] * fails)
        assert all(p.grad is None for p in learn.model.parameters())
    learn.fit(1)
    assert_in_step(learn)


class Fragile(nn.Module):
    """Raises in the middle of a backward pass, when the layers after it have sent their gradients."""

    error = None

    def forward(self, x):
        if self.error is not None and self.training:
            x.register_hook(throw(self.error))
        return x


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_error_in_the_backward_pass_of_one_process(rank, precision):
    def skip_if_out_of_memory(run):
        try:
            yield
        except torch.OutOfMemoryError:
            run.model.zero_grad()
            raise CancelBatchException from None

    def break_batch(run):
        run.model[1].error = torch.OutOfMemoryError("out of memory") if rank == run.iter == 1 else None

    learn = learner(nn.Sequential(nn.Linear(8, 600), Fragile(), nn.Linear(600, 600), nn.Linear(600, 3)), precision)
    with pytest.raises([ProcessError, torch.OutOfMemoryError][rank], match="out of memory"):
        learn.fit(1, 0.001, cbs=at(before_batch=break_batch))
    learn.fit(1, 0.001, cbs=at(before_batch=break_batch, around_batch=skip_if_out_of_memory))
    assert_in_step(learn)


class Unreadable(torch.utils.data.TensorDataset):
    def __getitem__(self, i):
        if i == 43:
            raise OSError("43.jpg is damaged")
        return super().__getitem__(i)


def test_an_item_that_cannot_be_read(rank):
    dls = learnkit.DataLoaders.from_dsets(Unreadable(*blobs(64)), Unreadable(*blobs(64)), bs=8, shuffle=False)
    learn = Learner(dls, mlp(), nn.CrossEntropyLoss())
    for verb in (lambda: learn.fit(1), learn.validate, learn.get_preds):
        with pytest.raises([ProcessError, OSError][rank], match=r"43\.jpg is damaged"):
            verb()


@pytest.mark.parametrize("n_acc", [16, 48])
def test_nan_in_one_process_terminates_both(rank, n_acc):
    x, y = blobs(160)
    x[65] = torch.nan
    learn = Learner(in_order(x, y, 16), mlp(), nn.CrossEntropyLoss())
    with printed() as output:
        learn.fit(2, cbs=[TerminateOnNaNCallback(), *accumulating(n_acc)])
    assert ("Stopped at batch 2" in output.getvalue()) == (rank == 0)
    assert all(t.isfinite().all() for t in exact_state(learn).values())
    assert_in_step(learn)


def test_calls_that_do_not_match_are_an_error(rank):
    learn = learner()
    with pytest.raises(ProcessError, match=r"process 0 is in a pass without training.*process 1 is in a fit.*alone"):
        learn.fit(1) if rank else learn.validate()
    validating = at(after_epoch=lambda run: learn.validate())
    with pytest.raises(ProcessError, match="out of step"):
        learn.fit(1, cbs=None if rank else validating)
    learn.fit(2, cbs=validating)
    assert_in_step(learn)
