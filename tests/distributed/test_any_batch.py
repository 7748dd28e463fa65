"""Two processes on batches with several targets, or with a model's own loss."""

import pytest
import torch

from learnkit import DataLoaders, Learner, accuracy, mae
from learnkit.callbacks import GradientAccumulation
from tests.any_batch import TwoHeads, assert_trains_as_by_hand, close, language_model, padded, two_targets


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_causal_language_models_own_loss_gives_the_big_batchs_step(rank, precision, accumulate):
    rows = [torch.randint(2, 20, (n,)) for n in (3, 2, 7, 16)]
    data = [padded([row]) for row in rows]
    steps = [padded(rows)] if accumulate else [padded(rows[:2]), padded(rows[2:])]
    learn = Learner(DataLoaders(data, data), language_model("causal"), opt_func=torch.optim.SGD)
    cbs = [GradientAccumulation(2)] if accumulate else []
    plain = assert_trains_as_by_hand(learn, precision, steps, lambda m, b: m(**b).loss, cbs=cbs)
    assert learn.recorder.history[0]["valid_loss"] == pytest.approx(plain(**padded(rows)).loss.item(), 1e-3)


@pytest.mark.parametrize("bs", [16, 64])
def test_every_head_is_scored_and_predicted_even_if_a_rank_has_no_batch(rank, bs):
    x, y, z = two_targets()
    learn = Learner(DataLoaders.from_arrays(x, (y, z), bs=bs), TwoHeads(), metrics=[accuracy, mae])
    learn.fit(1)
    scores, sizes = (t.detach() for t in learn.model(x))
    dl = learn.dls.test_dl((x, y, z), with_labels=True)
    close(learn.get_preds(dl), ((scores.softmax(1), sizes), (y, z)))
    found = learn.validate(dl)
    assert (found["accuracy"], found["mae"]) == pytest.approx((accuracy(scores, y).item(), mae(sizes, z).item()))
