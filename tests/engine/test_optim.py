import copy
from functools import partial

import pytest
import torch
from torch import nn

from learnkit import DataLoaders, Learner
from tests.helpers import batches, blobs, exact_state, learner, mlp, switch


def three_groups():
    return learner(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), nn.Linear(8, 3)))


def hyper_of_each_layer(learn, name):
    of = {p: group[name] for group in learn.opt.param_groups for p in group["params"]}
    return [of[p] for p in learn.model.parameters()]


@pytest.mark.parametrize(
    ("lr", "expected"),
    [
        (0.1, [0.1] * 3),
        (slice(1e-4, 1e-2), [1e-4, 1e-3, 1e-2]),
        (slice(0.1), [0.01, 0.01, 0.1]),
        ([1, 0, 2], [1, 0, 2]),
    ],
)
def test_rates_by_group(lr, expected):
    learn = three_groups()
    learn.fit(1, lr)
    assert hyper_of_each_layer(learn, "lr")[::3] == pytest.approx(expected)


@pytest.mark.parametrize("lr", [-1, float("nan"), "fast", [0.1, 0.2], slice(0, 1), slice(None)])
def test_bad_rates_are_refused(lr):
    with pytest.raises(ValueError, match=r"^lr "):
        three_groups().fit(1, lr)


def test_weight_decay_is_for_one_call_and_spares_norms_and_biases():
    learn = three_groups()
    learn.fit(1, wd=0.3)
    assert hyper_of_each_layer(learn, "weight_decay") == [0.3, 0, 0.3, 0, 0, 0, 0.3, 0]
    learn.fit(1)
    assert hyper_of_each_layer(learn, "weight_decay") == [0.01, 0, 0.01, 0, 0, 0, 0.01, 0]


def test_a_partial_keeps_its_own_settings():
    learn = learner(opt_func=partial(torch.optim.SGD, lr=0.2, weight_decay=0.05))
    learn.fit(1)
    assert {(group["lr"], group["weight_decay"]) for group in learn.opt.param_groups} == {(0.2, 0.05)}


def test_freezing_leaves_norms_training_unless_told_otherwise():
    learn = three_groups()

    def trains():
        return "".join("01"[p.requires_grad] for p in learn.model.parameters())

    assert (learn.freeze(), trains())[1] == "00001111"
    assert (learn.freeze_to(1), trains())[1] == "00111111"
    learn.train_bn = False
    assert (learn.freeze(), trains())[1] == "00000011"
    assert (learn.unfreeze(), trains())[1] == "11111111"
    with pytest.raises(ValueError, match="the model has 3"):
        learn.freeze_to(4)
    with pytest.raises(ValueError, match="unfreeze"):
        learn.freeze_to(3).fit(1)
    with pytest.warns(UserWarning, match="splitter"):
        learner(splitter=None).freeze()


def test_parameters_that_the_splitter_forgets_are_trained():
    learn = learner(splitter=lambda model: [model[0][0], [model[0][1]]])
    before = exact_state(learn)["1.weight"]
    learn.fit(1)
    assert not torch.equal(exact_state(learn)["1.weight"], before)


NAMES = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", NAMES)
def test_any_torch_optimizer_trains_in_half(name):
    model, losses = mlp(norm=False), []
    for precision in ("fp32", "fp16"):
        learn = Learner(DataLoaders(batches(*blobs(), 96)), copy.deepcopy(model), opt_func=getattr(torch.optim, name))
        switch(learn, precision).fit(4, 0.01)
        losses.append(learn.recorder.losses)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lbfgs_gets_its_closure_and_finds_the_least_squares_solution(precision):
    x, y = torch.randn(64, 4), torch.randn(64, 1)
    opt_func = partial(torch.optim.LBFGS, lr=1.0, line_search_fn="strong_wolfe")
    learn = switch(Learner(DataLoaders([(x, y)]), nn.Linear(4, 1, bias=False), opt_func=opt_func), precision)
    learn.fit(1)
    torch.testing.assert_close(exact_state(learn)["weight"].T, torch.linalg.lstsq(x, y).solution, atol=1e-2, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("options", [{}, {"opt_func": torch.optim.SparseAdam}, {"opt_func": torch.optim.SGD}])
def test_sparse_gradients(precision, options):
    x = torch.arange(6).repeat(8)
    learn = switch(Learner(DataLoaders(batches(x, x % 3)), nn.Embedding(9, 3, sparse=True), **options), precision)
    learn.fit(10, 0.5)
    assert learn.recorder.losses[-1] < 0.6 * learn.recorder.losses[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("how", ["by hand", "option"])
def test_channels_last_in_mid_training_changes_no_update(precision, how):
    """Fused optimizers ignore strides, so gradients and state must follow the weights'."""
    x, y = torch.randn(32, 3, 6, 6), torch.randint(3, (32,))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 4), nn.Flatten())
    states, layouts = [], []
    for reorder in (False, True):
        learn = switch(Learner(DataLoaders(batches(x, y)), copy.deepcopy(model), device="cpu"), precision)
        learn.fit(2, 1e-2)
        if reorder and how == "option" and precision == "fp16":
            learn.to_fp16(channels_last=True)
        elif reorder:
            learn.model.to(memory_format=torch.channels_last)
        outputs = []
        learn.model[0].register_forward_hook(lambda layer, args, out, outputs=outputs: outputs.append(out))
        learn.fit(2, 1e-2)
        layouts.append(outputs[-1].is_contiguous())
        states.append(exact_state(learn))
    assert layouts == [True, False]
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)
